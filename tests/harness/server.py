"""Runs the real ferrule program and calls it over its RPC socket."""

import json
import os
import socket
import subprocess
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / os.environ.get("FERRULE_BUILD", "build")
FERRULE = BUILD / "app" / "ferrule"
TIMEOUT = 60


def wait_for(condition, what="the condition", timeout=TIMEOUT):
    """Returns the first true value of condition()."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.005)
    return value


class RpcError(Exception):
    def __init__(self, error):
        super().__init__(error)
        self.code = error["code"]
        self.message = error["message"]
        self.data = error.get("data")


class RpcClient:
    """One connection to an RPC socket."""

    def __init__(self, path):
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(TIMEOUT)
        try:
            self.sock.connect(str(path))
        except OSError:
            self.sock.close()
            raise
        self._replies = self.sock.makefile("rb")

    def send(self, request):
        """Sends bytes as they are, and anything else as JSON."""
        self.sock.sendall(request if isinstance(request, bytes) else json.dumps(request).encode())

    def receive(self):
        """Returns the next reply, or None once the server has closed the connection."""
        try:
            line = self._replies.readline()
        except ConnectionResetError:
            return None
        return json.loads(line) if line else None

    def call(self, method, /, **params):
        self.send({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
        reply = self.receive()
        if reply is None:
            raise ConnectionResetError(f"no reply to {method}")
        if "error" in reply:
            raise RpcError(reply["error"])
        return reply["result"]

    def close(self):
        self._replies.close()
        self.sock.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


class Server:
    """A running ferrule, with its sockets, log and working directory in `directory`.

    `prefix` is a command to run it under; other keywords go to subprocess.Popen.
    """

    def __init__(self, directory, *args, prefix=(), program=FERRULE, timeout=TIMEOUT, **popen):
        self.directory = Path(directory).absolute()
        self.rpc_path = self.directory / "rpc.sock"
        self._log = self.directory / "ferrule.log"
        self._output = self.directory / "ferrule.out"
        self._ended = False
        self._prefix, self._args = prefix, args
        command = self._command(program, args)
        # The log is appended to, so that it keeps what a server's predecessors said.
        with self._log.open("ab") as log, self._output.open("wb") as output:
            self._log_start = log.tell()
            defaults = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": log}
            defaults["cwd"] = self.directory
            self.process = subprocess.Popen(command, **defaults | popen)
        self.pid = self.process.pid
        try:
            wait_for(self._ready, "ferrule to start", timeout)
            # It asks QEMU's version beside its work, and tests count its threads and descriptors.
            if "these arguments" in self.log() and "stdout" not in popen:
                wait_for(lambda: self.output().endswith("\n"), "QEMU's arguments", timeout)
        except BaseException:
            self.kill()
            raise

    def _command(self, program, args):
        words = *self._prefix, program, "-S", self.directory, "-r", self.rpc_path, *args
        return [str(word) for word in words]

    def start_successor(self, *args, program=FERRULE, **popen):
        """Returns the process of a takeover, with this server's flags unless others are given."""
        command = self._command(program, [*(args or self._args), "--takeover"])
        with self._log.open("ab") as log:
            defaults = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": log}
            return subprocess.Popen(command, cwd=self.directory, **defaults | popen)

    def follow(self, successor):
        """Waits for a takeover to succeed. This object then stands for the successor."""
        try:
            wait_for(lambda: {self.process.poll(), successor.poll()} != {None}, "the takeover")
            assert (self.process.poll(), successor.poll()) == (0, None), self.log()
        except BaseException:
            successor.kill()
            successor.wait()
            raise
        self.process, self.pid = successor, successor.pid
        wait_for(self._ready, "the successor to answer")

    def take_over(self, *args, **options):
        self.follow(self.start_successor(*args, **options))

    def _ready(self):
        status = self.process.poll()
        assert status is None, f"ferrule exited with {status}:\n{self.log()}"
        try:
            return self.rpc("spdk_get_version")
        except (FileNotFoundError, ConnectionError):
            return False

    def wait_until_started(self):
        """RPC answers after a second, and an emulated drive can take longer than that."""

        def started():
            calls = self.rpc("ferrule_state_get")["unrestored"]
            return all(call["error"] != "it is still starting" for call in calls)

        wait_for(started, "the storage to start")

    def connect(self):
        return RpcClient(self.rpc_path)

    def rpc(self, method, /, **params):
        with self.connect() as client:
            return client.call(method, **params)

    def socket(self, name):
        return self.directory / name

    def log(self):
        return self._log.read_bytes()[self._log_start :].decode(errors="replace")

    def output(self):
        return self._output.read_text()

    def kill(self):
        self._ended = True
        self.process.kill()
        self.process.wait()

    def stop(self):
        """Ends it with SIGTERM. A crash or a sanitizer's report shows as a non-zero status."""
        if self._ended:
            return
        try:
            self.process.terminate()
            status = self.process.wait(TIMEOUT)
        finally:
            self.kill()
        assert status == 0, f"ferrule exited with {status}:\n{self.log()}"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
