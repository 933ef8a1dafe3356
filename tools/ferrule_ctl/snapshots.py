"""The commands for snapshots, whichever storage keeps them."""

import time
from collections.abc import Callable

from ferrule_ctl import disks, freeze, locks, progress, text
from ferrule_ctl.command import Commands, Run
from ferrule_ctl.rpc import Failure, Json


def fetch(run: Run, names: list[str]) -> list[Json]:
    return [
        {"disk": name, **snapshot}
        for name in names
        for snapshot in run.client.call(
            "ferrule_snapshot_list", name=disks.bdev_of(run.client, name)
        )
    ]


def render(snapshots: list[Json]) -> str:
    def row(one: Json) -> list[object]:
        created = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(one["created"]))
        return [one["disk"], one["name"], created, *map(text.size, (one["size"], one.get("used")))]

    return text.table(["DISK", "SNAPSHOT", "CREATED", ">SIZE", ">USED"], map(row, snapshots))


def snapshot(run: Run) -> None:
    bdevs = [disks.bdev_of(run.client, name) for name in run.disks]
    if run.delete:
        having = {one["disk"] for one in fetch(run, run.disks) if one["name"] == run.name}
        if lacking := [name for name in run.disks if name not in having]:
            raise Failure(
                f"disk {lacking[0]} has no snapshot {run.name}; `ferrulectl snapshots` lists them"
            )
        for bdev in bdevs:
            run.client.call("ferrule_snapshot_delete", name=bdev, snapshot=run.name)
    elif run.freeze:
        with locks.open_file(run) as lock, freeze.frozen(run.freeze, lock):
            run.client.call("ferrule_snapshot_create", names=bdevs, snapshot=run.name)
    else:
        run.client.call("ferrule_snapshot_create", names=bdevs, snapshot=run.name)
    list_snapshots(run)


def list_snapshots(run: Run) -> None:
    run.show(fetch(run, run.disks), render)


def await_shutdown(run: Run, name: str) -> None:
    """`virsh shutdown` returns at once, and the guest may take minutes."""

    def has_guest() -> bool:
        """The server notes that it has gone only after its session has ended."""
        noted = [it["name"] for it in run.client.call("ferrule_get_disks") if it["guest"]]
        return name in noted or disks.fetch(run.client, [name])[0]["state"] == "connected"

    deadline = time.monotonic() + run.timeout
    while has_guest():
        if time.monotonic() > deadline:
            raise Failure(
                f"disk {name} still has its guest after {run.timeout:g} s; shut that down, or "
                "raise --timeout"
            )
        time.sleep(progress.POLL_SECONDS)


def wait_option(option: Callable[..., object]) -> None:
    option("--wait", action="store_true", help="for its guest to shut down, up to --timeout")


def rollback(run: Run) -> None:
    if run.wait:
        await_shutdown(run, run.disk)
    bdev = disks.bdev_of(run.client, run.disk)
    run.client.call("ferrule_snapshot_rollback", name=bdev, snapshot=run.name, force=run.force)
    run.show_disks([run.disk])


def declare(command: Commands) -> None:
    option = command("snapshot", snapshot, "snapshot disks at one instant, also under guests")
    option("disks", nargs="+", metavar="DISK", help="in a pool, or on Ceph")
    option("name", metavar="NAME", help="the snapshot's")
    option("--freeze", metavar="DOMAIN", help="have libvirt freeze that guest for the snapshot")
    option("--delete", action="store_true", help="delete that snapshot instead")

    option = command("snapshots", list_snapshots, "show the snapshots of disks")
    option("disks", nargs="+", metavar="DISK", help="a disk's name")

    option = command("rollback", rollback, "return a disk that has no guest to a snapshot")
    option("disk", metavar="DISK", help="its name; what was written since is lost")
    option("name", metavar="NAME", help="the snapshot's")
    option("--force", action="store_true", help="its guest from before a restart will not return")
    wait_option(option)
