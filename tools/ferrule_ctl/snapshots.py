"""The commands for snapshots, whichever storage keeps them."""

import subprocess
import time
from collections.abc import Callable

from ferrule_ctl import disks, freeze, locks, text
from ferrule_ctl.command import Commands, Run
from ferrule_ctl.rpc import Failure, Json

WAIT_POLL_SECONDS = 0.25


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


def _is_running(domain: str) -> bool:
    """Unlike its state, a domain's ID is not translated."""
    command = ["virsh", "domid", "--domain", domain]
    done = subprocess.run(command, capture_output=True, errors="replace", check=False)
    if done.returncode:
        raise Failure(f"--wait {domain}: {' '.join(done.stderr.split())}; see `virsh list --all`")
    return done.stdout.strip() != "-"


def await_shutdown(run: Run, name: str) -> None:
    """`virsh shutdown` returns at once. libvirt and the server each note the end in their time."""

    def has_guest() -> bool:
        return any(
            it["name"] == name and it["guest"] for it in run.client.call("ferrule_get_disks")
        )

    deadline = time.monotonic() + run.timeout
    while _is_running(run.wait) or has_guest():
        if time.monotonic() > deadline:
            raise Failure(
                f"disk {name}: {run.wait} or another guest still runs after {run.timeout:g} s; "
                "shut it down, or raise --timeout"
            )
        time.sleep(WAIT_POLL_SECONDS)


def wait_option(option: Callable[..., object]) -> None:
    option("--wait", metavar="DOMAIN", help="first wait until libvirt has shut that guest down")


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
