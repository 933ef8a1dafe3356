"""Moves, as tests start them and wait for them."""

import random

from harness import takeover
from harness.blk import Disk
from harness.memory import KIB, MIB
from harness.model import Workload
from harness.rig import CPUS
from harness.server import TIMEOUT, wait_for
from harness.state import STATE

SERVER = STATE, "-m", str(CPUS).replace(" ", "")
OUTCOMES = "done", "failed", "cancelled"
CRAWL = 1  # a bandwidth at which only the first chunk is copied


def sparse_image(path, size=8 * MIB, seed=0):
    """Has data in the first 300 KiB of each second MiB. Returns its contents."""
    rng = random.Random(seed)
    with path.open("wb") as file:
        file.truncate(size)
        for offset in range(0, size, 2 * MIB):
            file.seek(offset)
            file.write(rng.randbytes(300 * KIB))
    return path.read_bytes()


def allocated(path):
    return path.stat().st_blocks * 512


def status(server, name="vm"):
    return next((one for one in server.rpc("ferrule_get_moves") if one["name"] == name), None)


def start(server, destination=None, name="vm", **params):
    params.setdefault("timeout_ms", TIMEOUT * 1000)  # a loaded machine's drive can stall
    if destination:
        params["destination"] = str(destination)
    return server.rpc("ferrule_move_start", name=name, **params)


def wait_copying(server, name="vm"):
    wait_for(lambda: status(server, name)["copied"], "the copy to begin")


def hurry(server, name="vm"):
    server.rpc("ferrule_move_set_bandwidth", name=name, bandwidth=0)


def outcome(server, name="vm", workload=None):
    """Waits for the move to end, under the workload if there is one."""

    def ended():
        if workload:
            workload.run(20)
        report = status(server, name)
        return report["state"] in OUTCOMES and report

    return wait_for(ended, "the move to end")


def finish(server, name="vm", workload=None):
    report = outcome(server, name, workload)
    assert report["state"] == "done", report
    return report


def move(server, destination=None, name="vm", workload=None, **params):
    start(server, destination, name, **params)
    return finish(server, name, workload)


def bdevs(server):
    return sorted(bdev["name"] for bdev in server.rpc("bdev_get_bdevs"))


def carry_over(server, destination, *flags):
    """Moves the disk vm, of 4 MiB or more, under load and through two takeovers."""
    with Disk(server.socket("vm"), 2) as disk:
        disk.write(3 * MIB, last := b"l" * MIB)
        workload = Workload(disk, 1, span=MIB)
        workload.run(100)
        start(server, destination, bandwidth=CRAWL)
        wait_copying(server)
        with takeover.running(workload):
            for _ in range(2):
                server.take_over(*flags)
        hurry(server)
        finish(server, workload=workload)
        workload.finish()
        assert disk.read(3 * MIB, MIB) == last
    assert "starting again" not in server.log()
