"""The save that switches a move is cut off at each of its steps, or fails half-way."""

import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import move
from harness.blk import Disk, Op
from harness.memory import MIB
from harness.model import Workload, assert_same
from harness.server import TIMEOUT, RpcError, wait_for
from harness.state import disks, image, saved, settle


def is_saved_as_moving(workdir):
    return any(method == "ferrule_move_start" for method, _ in saved(workdir))


@pytest.fixture
def server(serve, workdir, faults):
    move.sparse_image(workdir / "a.img", MIB)
    server = serve(*move.SERVER, env=faults.environment)
    server.rpc("ferrule_disk_add", disk=f"vm={workdir}/a.img")
    return server


def test_kill_at_each_step_of_the_switch_loses_nothing(server, serve, workdir, faults):
    with Disk(server.socket("vm"), 2) as disk:
        workload = Workload(disk, 1)
        for steps in itertools.count():
            move.start(server, path := workdir / f"{steps}.img", bandwidth=move.CRAWL)
            move.wait_copying(server)
            workload.run(20)
            workload.fill()
            faults.steps = steps
            with contextlib.suppress(ConnectionError):
                move.hurry(server)
            server.process.wait(TIMEOUT)
            has_switched = not is_saved_as_moving(workdir)
            faults.steps = -1
            server.kill()
            server = settle(serve(*move.SERVER, env=faults.environment))
            disk.reconnect()
            if not has_switched:
                with contextlib.suppress(RpcError):  # it was saved as hurried, and has ended
                    move.hurry(server)
                move.finish(server, workload=workload)
            assert_same(workload.finish(), path.read_bytes(), f"the image after {steps} steps")
            if has_switched:
                break


def test_guest_waits_while_the_state_file_may_name_either_side(server, serve, workdir, faults):
    """The file is renamed, and then its file system fails for good."""
    with Disk(server.socket("vm")) as disk:
        server.rpc("bdev_malloc_create", name="ram", block_size=512, num_blocks=2048)
        server.rpc("bdev_error_create", base_name="ram")
        hold = {"name": "EE_ram", "io_type": "flush", "error_type": "pending"}
        server.rpc("bdev_error_inject_error", **hold, num=1)
        move.start(server, bdev="EE_ram")
        wait_for(lambda: move.status(server)["state"] == "switching")
        server.rpc("ferrule_state_sync")
        faults.syncs = 1
        server.rpc("bdev_error_inject_error", name="EE_ram", io_type="clear")
        wait_for(lambda: "disk vm is paused" in server.log(), "saves to fail")
        assert not is_saved_as_moving(workdir)
        write = disk.submit(Op.WRITE, 0, b"w" * 512)
        with pytest.raises(AssertionError, match="no interrupt"):
            disk.wait(write, timeout=0.1)
        faults.syncs = -1
        disk.finish(write)
        assert "state file" in move.outcome(server)["cause"]
        server.kill()
        server = settle(serve(*move.SERVER))
        disk.reconnect()
        assert (disks(server)["vm"]["bdev"], disk.read(0, 512)) == ("vm", b"w" * 512)


def test_restarted_move_does_not_switch_before_saves_begin(server, serve, workdir, faults):
    """A slow disk keeps the server starting for longer than the copy takes."""
    server.rpc("ferrule_disk_add", disk=f"slow={image(workdir / 'slow.img')}")
    move.start(server, workdir / "b.img", bandwidth=move.CRAWL)
    server.kill()
    state = workdir / "state.json"
    state.write_text(state.read_text().replace('"bandwidth": 1', '"bandwidth": 0'))
    faults.slow_opens = 0
    with ThreadPoolExecutor() as threads:
        threads.submit(serve, *move.SERVER, env=faults.environment)
        wait_for(lambda: "disk vm has moved" in server.log(), "the switch")
        is_unsaved = is_saved_as_moving(workdir)
        faults.slow_opens = -1
    assert not is_unsaved


def test_calls_that_change_a_move_do_not_cancel_its_switch(server, workdir):
    """The switch removes the move as soon as such a call lets go of it, and may yet be undone."""

    def hurry_until_it_ends():
        with contextlib.suppress(RpcError):
            while True:
                move.hurry(server)

    for count in range(10):
        move.start(server, workdir / f"{count}.img", bandwidth=move.CRAWL)
        hurry_until_it_ends()
        move.finish(server)
