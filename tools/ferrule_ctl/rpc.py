"""Finds a server, and calls it."""

import json
import os
import pwd
import socket
from typing import Any

# Those of the packaged service and of a server started by hand.
USUAL_SOCKETS = ("/run/ferrule/rpc.sock", "/var/tmp/spdk.sock")
METHOD_NOT_FOUND = -32601

Json = dict[str, Any]


class Failure(Exception):
    """Its message names the object, the cause and the remedy."""


class Misuse(Failure):
    """The command line is wrong, whatever the server has."""


class NoServer(Failure):
    pass


class Refused(Failure):
    """The server answered with an error."""


class UnknownMethod(Refused):
    pass


def candidates(given: str | None) -> list[str]:
    if path := given or os.environ.get("FERRULE_RPC_SOCKET"):
        return [path]
    return list(USUAL_SOCKETS)


def _owner(path: str) -> str:
    """Of the socket, or else of the folder that hides it."""
    while not os.path.exists(path):
        path = os.path.dirname(os.path.abspath(path))
    uid = os.stat(path).st_uid
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


class Client:
    """A connection to the first of `paths` that takes one."""

    def __init__(self, paths: list[str], timeout: float) -> None:
        self._timeout = timeout
        denied = None
        for self.path in paths:
            connection = socket.socket(socket.AF_UNIX)
            connection.settimeout(timeout)
            try:
                connection.connect(self.path)
            except OSError as error:
                connection.close()
                if isinstance(error, PermissionError):
                    denied = denied or self.path
                cause = error.strerror or error
            else:
                self._socket, self._replies = connection, connection.makefile("rb")
                return
        if denied:
            raise Failure(
                f"{denied}: Permission denied; only root and the server's user, {_owner(denied)}, "
                "may connect; use sudo"
            )
        raise NoServer(
            f"no server answers at {' or '.join(paths)} ({cause}); start one, as with "
            "`systemctl start ferrule`, or name its RPC socket with -r"
        )

    def server_pid(self) -> int | None:
        """None if it is outside our pid namespace."""
        credentials = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        return memoryview(credentials).cast("i")[0] or None

    def call(self, method: str, /, **params: object) -> Any:
        request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        try:
            self._socket.sendall(json.dumps(request, ensure_ascii=False).encode())
            reply = json.loads(self._replies.readline())
        except UnicodeEncodeError as error:
            raise Failure(f"{method}: an argument is not UTF-8; rename it") from error
        except TimeoutError as error:
            raise Failure(
                f"{self.path}: no answer to {method} in {self._timeout:g} s, and it may yet take "
                "effect; see the server's log, or raise --timeout"
            ) from error
        except (OSError, ValueError) as error:
            raise NoServer(
                f"{self.path}: the server hung up during {method}; see its log, and check that "
                "this is its RPC socket"
            ) from error
        if refusal := reply.get("error"):
            kind = UnknownMethod if refusal["code"] == METHOD_NOT_FOUND else Refused
            raise kind(refusal.get("data") or refusal["message"])
        return reply["result"]
