"""Another server, and whether its disks are ours."""

import contextlib
import json
import secrets
import subprocess
import sys
from typing import Any

from ferrule_ctl import disks
from ferrule_ctl.command import Run
from ferrule_ctl.rpc import Client, Failure, Json, Refused

SAMPLES = 64
SHOWN = {"size": "size", "block_size": "block size", "serial": "serial", "read_only": "mode"}


class OverSsh(Client):
    """Calls through the host's `ferrulectl relay`. One login serves all calls, while it lasts."""

    def __init__(self, host: str, timeout: float) -> None:
        self.path, self._timeout = host, timeout
        self._ssh = self._log_in()

    def _log_in(self) -> subprocess.Popen[bytes]:
        remote = ["ferrulectl", "--timeout", f"{self._timeout:g}", "relay"]
        # It is idle during a copy, which may take hours.
        command = ["ssh", "-oServerAliveInterval=30", "--", self.path, *remote]
        pipe = subprocess.PIPE
        return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe)

    def call(self, method: str, /, **params: object) -> Any:
        if self._ssh.poll() is not None:
            self._ssh = self._log_in()
        assert self._ssh.stdin and self._ssh.stdout
        with contextlib.suppress(BrokenPipeError):
            self._ssh.stdin.write(f"{json.dumps({'method': method, 'params': params})}\n".encode())
            self._ssh.stdin.flush()
        if not (line := self._ssh.stdout.readline()):
            last = self._ssh.communicate()[1].decode(errors="replace").strip().rpartition("\n")[2]
            raise Failure(f"{self.path}: {last.removeprefix('ferrulectl: ') or 'ssh has ended'}")
        match _parse(line):
            case {"result": result}:
                return result
            case {"refusal": cause}:
                raise Refused(f"{self.path}: {cause}")
        raise Failure(f"{self.path}: its shell prints more than the reply; quiet it")


def _parse(line: bytes) -> object:
    try:
        return json.loads(line)
    except ValueError:
        return None


def relay(run: Run) -> None:
    """Each call has a connection of its own, since the server may restart between them."""
    for line in sys.stdin.buffer:
        match _parse(line):
            case {"method": str(method), "params": dict(params)}:
                try:
                    reply = {"result": run.connect().call(method, **params)}
                except Refused as error:
                    reply = {"refusal": str(error)}
                print(json.dumps(reply), flush=True)
            case _:
                raise Failure("relay is for another host's --peer; call a method with `rpc`")


def connect(peer: str, timeout: float) -> Client:
    """The path of an RPC socket, or else a host for ssh."""
    return Client([peer], timeout) if "/" in peer else OverSsh(peer, timeout)


def _is_beside(one: Json, other: Json) -> bool:
    return one["offset"] == other["offset"] and bool({*one["marks"]} & {*other["marks"]})


def _uuid(storage: Json) -> str | None:
    """Of a namespace that has more to go by than its drive's serial number."""
    ids = dict(word.split("=", 1) for word in (storage["namespace"] or "").split() if "=" in word)
    return None if "serial" in ids else ids.get("uuid") or ids.get("nguid") or ids.get("eui64")


def _serves(client: Client, storage: Json, remote: Json) -> bool:
    """Whether this server exports `storage` as the namespace that `remote` is."""
    if not (uuid := _uuid(remote)) or remote["offset"]:
        return False
    for subsystem in client.call("nvmf_get_subsystems"):
        for namespace in subsystem.get("namespaces", ()):
            if namespace.get("uuid", "").replace("-", "").lower() == uuid:
                served = client.call("ferrule_get_samples", name=namespace["bdev_name"])
                place = served["storage"], served["offset"]
                if place == (storage["storage"], storage["offset"]) or _is_beside(served, storage):
                    return True
    return False


def _link(here: Client, ours: Json, there: Client, theirs: Json) -> str | None:
    if _is_beside(ours, theirs):
        return "both servers have one image open"
    if _uuid(ours) and (_uuid(ours), ours["offset"]) == (_uuid(theirs), theirs["offset"]):
        return "both servers use one namespace"
    if _serves(there, theirs, ours):
        return "this server uses the peer's export of it"
    if _serves(here, ours, theirs):
        return "the peer uses this server's export of it"
    return None


def prove(here: Client, there: Client, name: str, their_name: str) -> str:
    """Returns why the two disks are one, or fails. A copy does not pass, however exact."""

    def refuse(why: str) -> Failure:
        return Failure(f"disk {name} is NOT the peer's {their_name}: {why}; do not migrate")

    try:
        [their_disk] = disks.fetch(there, [their_name])
    except Failure as error:
        raise refuse(str(error).partition(";")[0]) from error
    [disk] = disks.fetch(here, [name])
    if not (disk["bdev"] and their_disk["bdev"]):
        raise refuse("the storage of one is missing")
    for key, word in SHOWN.items():
        if disk[key] != their_disk[key]:
            raise refuse(f"the {word} is {disk[key]} here and {their_disk[key]} there")
    for client, which in (here, name), (there, their_name):
        for move in client.call("ferrule_get_moves"):
            if move["name"] == which and move["state"] in ("waiting", "copying", "switching"):
                raise refuse("it is being moved")

    seed = secrets.randbits(62)

    def sample(client: Client, which: Json) -> Json:
        params = {"name": which["bdev"], "count": SAMPLES, "seed": seed}
        return dict(client.call("ferrule_get_samples", **params))

    # A sample that the guest changed meanwhile shows nothing, even if it was changed back.
    suspects = set(range(SAMPLES))
    for _ in range(3):
        before, theirs, after = sample(here, disk), sample(there, their_disk), sample(here, disk)
        rows = enumerate(zip(before["digests"], after["digests"], theirs["digests"], strict=True))
        suspects &= {index for index, (first, last, other) in rows if first == last != other}
        if not suspects:
            break
    if suspects:
        raise refuse(f"{len(suspects)} of {SAMPLES} samples differ")
    if not (link := _link(here, after, there, theirs)):
        raise refuse("nothing shows that they have the same storage, and not a copy")
    return link
