"""A new server takes over pools whose guests are busy."""

import contextlib

import pytest

from harness.blk import Disk
from harness.memory import MIB
from harness.model import Workload, assert_same
from harness.pool import Pooled
from harness.qcow2 import content, convert
from harness.server import wait_for
from harness.state import disks, settle
from harness.takeover import Link, running

GOLDEN = content(2 * MIB)


@pytest.fixture
def attach():
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(Disk(*args, **options))


@pytest.fixture
def fast(serve, workdir):
    """Its journal has 128 blocks, so checkpoints follow one another."""
    pooled = Pooled(serve, workdir, 32 * MIB)
    convert(workdir / "golden.qcow2", GOLDEN, "-c")
    pooled.add("a", "base=qcow2:golden.qcow2")
    return pooled


def restart(fast, load):
    fast.start()
    wait_for(lambda: disks(fast.server)["a"]["state"] == "up")
    load.disk.reconnect()


def used_space_is_right(fast):
    def agree():
        return fast.pool()["used"] == fast.rpc("ferrule_pool_check", name="fast")["used"]

    wait_for(agree, "the space of what was discarded")


@pytest.mark.parametrize("count", [3, pytest.param(200, marks=pytest.mark.slow)])
def test_takeovers_lose_no_write_of_a_volume(fast, attach, count):
    load = Workload(attach(fast.server.socket("a"), 2), count, holds=GOLDEN)
    for number in range(count):
        kept = bytes(load.finish())
        fast.snapshot("a", f"s{number}")
        if number:
            fast.rpc("ferrule_snapshot_delete", name="a", snapshot=f"s{number - 1}")
        if number == count // 2:
            fast.rpc("ferrule_flatten_start", name="a")
        with running(load):
            fast.server.take_over()
    wait_for(lambda: not fast.rpc("ferrule_get_flattens"), "the flatten")
    load.finish()
    used_space_is_right(fast)
    fast.server.kill()
    restart(fast, load)
    load.finish()
    fast.rpc("ferrule_disk_add", disk=f"view=pool://fast/a@s{count - 1}")
    assert_same(fast.read("view"), kept, "the snapshot")


def test_a_slow_successor_writes_nothing_and_holds_up_no_guest(fast, attach):
    load = Workload(attach(fast.server.socket("a"), 2), 1, holds=GOLDEN)
    link = Link(fast.server)
    for step in ("described", "prepared"):
        link.hold(step)
        for _ in range(2):  # through the whole journal, and then some
            for at in range(0, 64 * 4096, 4096):
                load.disk.discard(at, 4096)
                load.disk.write(at, bytes(load.model[at : at + 4096]))
        load.run(100)
        load.finish()
    link.hold("sealed")
    sealed = fast.file.read_bytes()
    link.hold("committed")
    assert fast.file.read_bytes() == sealed
    link.finish()
    fast.server.follow(link.successor)
    load.run(100)
    load.finish()
    used_space_is_right(fast)


@pytest.mark.parametrize(
    ("victim", "step"),
    [("new", "prepared"), ("new", "sealed"), ("old", "accepted"), ("both", "concluded")],
)
def test_a_kill_amid_a_takeover_loses_no_write_of_a_volume(fast, attach, victim, step):
    load = Workload(attach(fast.server.socket("a"), 2), 1, holds=GOLDEN)
    load.run(50)
    link = Link(fast.server)
    link.hold("described")
    load.run(50)
    load.fill()
    link.hold(step)
    if victim != "new":
        fast.server.kill()
    if victim != "old":
        link.successor.kill()
    link.close()
    link.successor.wait()
    if victim != "new":
        restart(fast, load)
    load.run(200)
    load.finish()
    fast.snapshot("a", "after")
    used_space_is_right(fast)


def test_what_stands_by_serves_before_the_predecessor_has_gone(fast, attach):
    fast.snapshot("a", "s")
    fast.rpc("ferrule_volume_create", name="store", pool="fast", volume="store", size=8 * MIB)
    fast.rpc("ferrule_pool_create", name="upper", bdev="store")
    fast.rpc("ferrule_volume_open", name="frozen", pool="fast", volume="a@s")
    fast.rpc("ferrule_disk_add", disk="b=pool://upper/b,base=bdev:frozen")
    fast.rpc("ferrule_disk_add", disk="c=qcow2:golden.qcow2")
    loads = [Workload(attach(fast.server.socket(name)), 1, holds=GOLDEN) for name in "ab"]
    plain = attach(fast.server.socket("c"))
    with running(*loads):
        link = Link(fast.server)
        link.hold("concluded")
    assert plain.read(0, 4096) == GOLDEN[:4096]
    link.finish()
    fast.server.follow(link.successor)
    for load in loads:
        load.finish()


def test_a_pool_in_ram_is_taken_over(serve, attach):
    server = settle(serve("--pool=ram=ram:16M", "--disk=a=pool://ram/a,size=2M"))
    load = Workload(attach(server.socket("a")), 1)
    with running(load):
        server.take_over()
    load.finish()
