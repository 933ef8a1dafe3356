"""Another server, and whether its disks are ours."""

import json
import secrets
import subprocess
from typing import Any

from ferrule_ctl import disks
from ferrule_ctl.rpc import Client, Failure, Json, Refused

SAMPLES = 64
SSH_FAILED = 255
SHOWN = {"size": "size", "block_size": "block size", "serial": "serial", "read_only": "mode"}


class OverSsh(Client):
    """Calls through the host's own ferrulectl. Only a method's name meets its shell."""

    def __init__(self, host: str, timeout: float) -> None:
        self.path, self._timeout = host, timeout

    def call(self, method: str, /, **params: object) -> Any:
        remote = ["ferrulectl", "--timeout", f"{self._timeout:g}", "rpc", method, "-"]
        command = ["ssh", "--", self.path, *remote]
        result = subprocess.run(
            command, input=json.dumps(params), capture_output=True, text=True, check=False
        )
        cause = result.stderr.strip().rpartition("\n")[2].removeprefix("ferrulectl: ")
        if result.returncode:
            raise (Failure if result.returncode == SSH_FAILED else Refused)(f"{self.path}: {cause}")
        try:
            return json.loads(result.stdout)
        except ValueError as error:
            raise Failure(f"{self.path}: its shell prints more than the reply; quiet it") from error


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
