"""The commands for snapshots, whichever storage keeps them."""

import time

from ferrule_ctl import disks, text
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
    else:
        run.client.call("ferrule_snapshot_create", names=bdevs, snapshot=run.name)
    list_snapshots(run)


def list_snapshots(run: Run) -> None:
    run.show(fetch(run, run.disks), render)


def rollback(run: Run) -> None:
    bdev = disks.bdev_of(run.client, run.disk)
    run.client.call("ferrule_snapshot_rollback", name=bdev, snapshot=run.name, force=run.force)
    run.show_disks([run.disk])


def declare(command: Commands) -> None:
    option = command("snapshot", snapshot, "snapshot disks at one instant, also under guests")
    option("disks", nargs="+", metavar="DISK", help="in a pool, or on Ceph")
    option("name", metavar="NAME", help="the snapshot's")
    option("--delete", action="store_true", help="delete that snapshot instead")

    option = command("snapshots", list_snapshots, "show the snapshots of disks")
    option("disks", nargs="+", metavar="DISK", help="a disk's name")

    option = command("rollback", rollback, "return a disk that has no guest to a snapshot")
    option("disk", metavar="DISK", help="its name; what was written since is lost")
    option("name", metavar="NAME", help="the snapshot's")
    option("--force", action="store_true", help="its guest from before a restart will not return")
