"""Views of a server's objects and of its state file."""

import json

from harness.server import BUILD, wait_for
from harness.views import failure

STATE = "--state-file=state.json"
SANITIZED = "-fsanitize=" in (BUILD / "compile_commands.json").read_text()


def image(path, size=1 << 20, first_bytes=b""):
    with path.open("ab") as file:
        file.write(first_bytes)
        file.truncate(size)
    return path


def saved_state(directory):
    return json.loads((directory / "state.json").read_text())


def _calls(subsystems):
    return [(call["method"], call["params"]) for part in subsystems for call in part["config"]]


def saved(directory):
    """The method and parameters of each call in the state file."""
    return _calls(saved_state(directory)["subsystems"])


def config(server):
    """The same, from the calls that SPDK's save_config makes."""
    with server.connect() as client:
        return _calls(
            {"config": client.call("framework_get_config", name=part["subsystem"])}
            for part in client.call("framework_get_subsystems")
        )


def unrestored(server):
    return [call["method"] for call in server.rpc("ferrule_state_get")["unrestored"]]


def disks(server):
    return {disk["name"]: disk for disk in server.rpc("ferrule_get_disks")}


def limit(server, bdev):
    return server.rpc("bdev_get_bdevs", name=bdev)[0]["assigned_rate_limits"]["rw_ios_per_sec"]


def cause(server, method, /, **params):
    """What the server says of a call that must fail."""
    error = failure(server, method, **params)
    return error.data or error.message


def settle(server):
    """Waits for a start that took longer than its second of grace, as on a loaded machine."""

    def is_settled():
        calls = server.rpc("ferrule_state_sync")["unrestored"]
        return all(call["error"] != "it is still starting" for call in calls)

    wait_for(is_settled, "the objects to start")
    return server


def health(server, bdev="vm"):
    """As it is found now."""
    reports = server.rpc("ferrule_get_health", check=True)
    return next(report for report in reports if report["name"] == bdev)


def leave(server, disk, name="vm"):
    """Disconnects a front end, and waits until the server has let go of it."""
    disk.disconnect()
    wait_for(lambda: not server.rpc("vhost_get_controllers", name=name)[0]["sessions"])
