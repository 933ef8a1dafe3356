"""Moves and backups that are under way when a new server takes over."""

import random

import pytest

from harness import move, takeover
from harness.backup import Site
from harness.blk import Disk
from harness.memory import KIB, MIB
from harness.model import Workload, assert_same
from harness.server import TIMEOUT, wait_for
from harness.state import image, settle

SIZE = 4 * MIB


@pytest.fixture
def server(serve, workdir):
    """Its disk is being moved to a larger image, which is full of other data."""
    (workdir / "a.img").write_bytes(random.Random(1).randbytes(SIZE))
    (workdir / "b.img").write_bytes(b"\xee" * (SIZE + MIB))
    server = serve(*move.SERVER)
    server.rpc("ferrule_disk_add", disk=f"vm={workdir}/a.img")
    move.start(server, workdir / "b.img", bandwidth=move.CRAWL, force=True)
    move.wait_copying(server)
    return server


def load(disk, workdir):
    """It covers what has been copied, and as much again."""
    return Workload(disk, 1, holds=(workdir / "a.img").read_bytes()[: 512 * KIB])


def check_end(server, workload, workdir):
    move.hurry(server)
    move.finish(server, workload=workload)
    expected = workload.finish() + (workdir / "a.img").read_bytes()[512 * KIB :]
    assert_same((workdir / "b.img").read_bytes()[:SIZE], expected, "the destination")


def test_move_goes_on_from_where_it_was(server, workdir):
    with Disk(server.socket("vm"), 2) as disk:
        workload = load(disk, workdir)
        for _ in range(2):  # at this bandwidth, each server copies one chunk
            copied = move.status(server)["copied"]
            with takeover.running(workload):
                server.take_over(*move.SERVER)
            wait_for(lambda before=copied: move.status(server)["copied"] > before)
        check_end(server, workload, workdir)
        with takeover.running(workload):
            server.take_over(*move.SERVER)
        workload.finish()
    assert "starting again" not in server.log()


@pytest.mark.parametrize(
    "step", [pytest.param("described", marks=pytest.mark.slow), "accepted", "concluded"]
)
@pytest.mark.parametrize("victim", ["old", "new"])
def test_either_server_is_killed_during_a_move(server, serve, workdir, victim, step):
    with Disk(server.socket("vm"), 2) as disk:
        workload = load(disk, workdir)
        workload.run(20)
        workload.fill()
        link = takeover.Link(server, *move.SERVER)
        link.hold(step)
        (server.process if victim == "old" else link.successor).kill()
        link.close()
        if (victim, step) == ("old", "concluded"):
            server.process.wait()
            server.process = link.successor
        elif link.successor.wait(TIMEOUT) and (victim == "old" or step == "concluded"):
            server.kill()
            server = settle(serve(*move.SERVER))
            disk.reconnect()
        workload.run(50)
        check_end(server, workload, workdir)


def test_move_between_pools_goes_on(serve, workdir):
    server = serve(*move.SERVER)
    server.rpc("ferrule_pool_create", name="p", source=str(image(workdir / "p", 64 * MIB)))
    # The destination is slow, so that a backlog is left when the guest is paused.
    server.rpc("bdev_aio_create", name="file", filename=str(image(workdir / "q", 64 * MIB)))
    delays = {f"{kind}_{op}_latency": 2000 for kind in ("avg", "p99") for op in ("read", "write")}
    server.rpc("bdev_delay_create", name="slow", base_bdev_name="file", **delays)
    server.rpc("ferrule_pool_create", name="q", bdev="slow")
    server.rpc("ferrule_disk_add", disk="vm=pool://p/vm,size=4M")
    move.carry_over(server, "pool://q/vm", *move.SERVER)


def test_stalled_destination_refuses_the_takeover(serve):
    server = serve(*move.SERVER)
    server.rpc("ferrule_disk_add", disk="vm=ram:1M")
    server.rpc("bdev_malloc_create", name="ram", block_size=512, num_blocks=2048)
    server.rpc("bdev_error_create", base_name="ram")
    fault = {"io_type": "flush", "error_type": "pending", "num": 1}
    server.rpc("bdev_error_inject_error", name="EE_ram", **fault)
    move.start(server, bdev="EE_ram")
    wait_for(lambda: move.status(server)["state"] == "switching")
    assert "the storage of its move is slow" in takeover.refusal(server, *move.SERVER)
    server.rpc("bdev_error_inject_error", name="EE_ram", io_type="clear")
    move.finish(server)


@pytest.mark.slow
def test_backup_and_restore_go_on(serve, workdir):
    site = Site(serve, workdir)
    site.write(0, random.Random(1).randbytes(8 * MIB))
    for words in ("backup", "vm", "full.qcow2"), ("restore", "full.qcow2", "new=new.img"):
        with site.begin(*words, "--bandwidth=2M") as command:
            wait_for(lambda: any(one["clients"] for one in site.server.rpc("ferrule_get_exports")))
            while command.poll() is None:
                site.server.take_over("--state-file=state.json")
            assert (command.communicate()[1], command.returncode) == ("", 0)
    assert site.read("new") == site.model
