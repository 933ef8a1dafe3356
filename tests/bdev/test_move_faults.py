"""A move meets a destination that fails, fills or stalls, and a server that is killed."""

import collections
import contextlib
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import move, pool
from harness.blk import Disk, Op, RequestFailed
from harness.full import Volume, small_file_system
from harness.memory import KIB, MIB
from harness.model import Workload, assert_same
from harness.nvme_host import free_port
from harness.relay import Relay
from harness.server import RpcError, Server, wait_for
from harness.state import config, disks, image, saved, settle

SIZE = 4 * MIB


@pytest.fixture
def server(serve, workdir):
    move.sparse_image(workdir / "a.img", SIZE)
    server = serve(*move.SERVER)
    server.rpc("ferrule_disk_add", disk=f"vm={workdir}/a.img")
    return server


def assert_failed(server, why, workload=None):
    report = move.outcome(server, workload=workload)
    assert report["state"] == "failed"
    assert why in report["cause"]
    assert report["cause"] in wait_for(lambda: why in server.log() and server.log())
    assert disks(server)["vm"]["bdev"] == "vm"


def test_guest_sees_nothing_of_a_destination_that_fails_or_stalls(server, workdir):
    server.rpc("bdev_malloc_create", name="ram", block_size=512, num_blocks=SIZE // 512)
    server.rpc("bdev_error_create", base_name="ram")
    before = config(server)
    with Disk(server.socket("vm"), 2) as disk:
        workload = Workload(disk, 1)
        workload.run(100)  # a disk of zeroes is moved with no write
        for io_type, error_type, why in [
            ("write", "failure", "failed to write"),
            ("flush", "failure", "failed a flush"),
            ("write", "pending", "stalled"),
            ("flush", "pending", "stalled"),
        ]:
            fault = {"name": "EE_ram", "io_type": io_type, "error_type": error_type}
            server.rpc("bdev_error_inject_error", **fault, num=1)
            timeout_ms = 100 if why == "stalled" else 60_000
            move.start(server, bdev="EE_ram", force=True, timeout_ms=timeout_ms)
            wait_for(lambda: workload.run(20) or config(server) == before, "the move to end")
            workload.run(100)
            server.rpc("bdev_error_inject_error", name="EE_ram", io_type="clear")
            assert_failed(server, why)
        assert_same(workload.finish(), (workdir / "a.img").read_bytes(), "the source")


def test_full_backlog_is_let_go_when_the_move_is_cancelled(server):
    server.rpc("bdev_malloc_create", name="ram", block_size=512, num_blocks=SIZE // 512)
    server.rpc("bdev_error_create", base_name="ram")
    move.start(server, bdev="EE_ram", bandwidth=move.CRAWL, timeout_ms=600_000)
    move.wait_copying(server)
    fault = {"io_type": "write", "error_type": "pending", "num": 1000}
    server.rpc("bdev_error_inject_error", name="EE_ram", **fault)
    with Disk(server.socket("vm")) as disk:
        for _ in range(16):
            disk.write(0, b"x" * MIB)
        held = disk.submit(Op.WRITE, 0, b"y" * 512)
        wait_for(lambda: disk.read(0, 512) == b"y" * 512, "the write to land")
        assert held.status is None
        server.rpc("ferrule_move_cancel", name="vm")
        disk.finish(held)


def test_destination_that_fills_up_is_removed(server, workdir):
    with small_file_system("ext4") as root, Disk(server.socket("vm")) as disk:
        workload, volume = Workload(disk, 2, span=MIB), Volume(root)
        volume.fill(leave=128 * KIB)
        move.start(server, volume.image)
        assert_failed(server, "No space left", workload)
        wait_for(lambda: not volume.image.exists(), "the image to go")
        assert_same(workload.finish(), (workdir / "a.img").read_bytes()[:MIB], "the source")


def test_storage_that_changes_under_a_move_ends_it(server, serve, workdir):
    new = workdir / "b.img"
    move.start(server, new, bandwidth=move.CRAWL)
    move.wait_copying(server)
    new.unlink()
    move.hurry(server)
    assert_failed(server, "replaced or deleted")

    move.start(server, new, bandwidth=move.CRAWL)
    server.kill()
    new.rename(workdir / "kept.img")
    server = settle(serve(*move.SERVER))
    assert "b.img" in move.status(server)["cause"]
    new.write_bytes(precious := b"p" * SIZE)
    server.rpc("ferrule_state_sync")
    assert_failed(server, "not the storage that it was")
    assert new.read_bytes() == precious

    move.start(server, workdir / "c.img", bandwidth=move.CRAWL)
    move.wait_copying(server)
    os.truncate(workdir / "a.img", MIB)
    move.hurry(server)
    assert_failed(server, "source")


def test_move_ends_when_the_disk_grows_even_if_the_destination_does(server, workdir):
    move.start(server, workdir / "b.img", bandwidth=move.CRAWL)
    move.wait_copying(server)
    with contextlib.suppress(RpcError):  # it may end before any of these calls
        for bdev, path in ("vm~1", "b.img"), ("vm", "a.img"):
            os.truncate(workdir / path, 2 * SIZE)
            server.rpc("bdev_aio_rescan", name=bdev)
        move.hurry(server)
    assert_failed(server, "resized")


def test_full_pool_ends_the_move(server, workdir):
    (workdir / "big.img").write_bytes(b"d" * 48 * MIB)
    server.rpc("ferrule_disk_add", disk=f"big={workdir}/big.img")
    server.rpc("ferrule_pool_create", name="p", source=str(image(workdir / "pool", 48 * MIB)))
    move.start(server, "pool://p/big", name="big")
    assert "No space left" in move.outcome(server, "big")["cause"]
    assert server.rpc("ferrule_get_volumes") == []


def test_discard_that_the_source_fails_changes_neither_side(serve, workdir):
    server = serve(*move.SERVER)
    server.rpc("bdev_malloc_create", name="ram", block_size=512, num_blocks=SIZE // 512)
    server.rpc("bdev_error_create", base_name="ram")
    server.rpc("vhost_create_blk_controller", ctrlr="vm", dev_name="EE_ram")
    with Disk(server.socket("vm")) as disk:
        disk.write(0, data := b"d" * 64 * KIB)
        move.start(server, new := workdir / "b.img", bandwidth=move.CRAWL)
        wait_for(lambda: new.read_bytes().startswith(data), "the first chunk")
        disk.write(MIB, data)
        disk.write(2 * MIB, data)
        fault = {"io_type": "unmap", "error_type": "failure", "num": 1}
        server.rpc("bdev_error_inject_error", name="EE_ram", **fault)
        with pytest.raises(RequestFailed):
            disk.discard(0, len(data))
        move.hurry(server)
        move.finish(server)
        assert disk.read(0, len(data)) == data


def test_first_write_of_part_of_a_block_passes_a_full_backlog(serve):
    """It waits for the requests in flight, and the copier's reads wait behind it."""
    server = serve(*move.SERVER[:1])
    server.rpc("ferrule_disk_add", disk="vm=ram:4M,block-size=4096,512e")
    server.rpc("bdev_malloc_create", name="ram", block_size=4096, num_blocks=SIZE // 4096)
    server.rpc("bdev_error_create", base_name="ram")
    with Disk(server.socket("vm")) as disk:
        for offset in 0, 2 * MIB:
            disk.write(offset, b"x" * MIB)
        move.start(server, bdev="EE_ram", bandwidth=move.CRAWL, timeout_ms=600_000)
        move.wait_copying(server)
        fault = {"io_type": "write", "error_type": "pending", "num": 1000}
        server.rpc("bdev_error_inject_error", name="EE_ram", **fault)
        for _ in range(15):
            disk.write(0, b"x" * MIB)
        disk.write(0, b"x" * 512 * KIB)
        disk.write_zeroes(0, SIZE)
        disk.submit(Op.WRITE, 0, b"y" * 4096)
        wait_for(lambda: disk.read(0, 4096) == b"y" * 4096, "the write to land")
        disk.submit(Op.WRITE, 512, b"z" * 512)
        server.rpc("bdev_error_inject_error", name="EE_ram", io_type="clear")
        disk.drain(10)
        move.hurry(server)
        move.finish(server)
        assert disk.read(0, 1536) == b"y" * 512 + b"z" * 512 + b"y" * 512


@pytest.mark.slow
@pytest.mark.parametrize("first_move", ["is cancelled", "dies with its server"])
def test_late_write_of_an_earlier_move_lands_before_the_next_begins(
    server, serve, workdir, first_move
):
    (workdir / "store").mkdir()
    port, nqn = free_port(), "nqn.2026-01.org.example:vm"
    with Server(workdir / "store", "--disk=vm=ram:4M,no-socket") as store, Relay(port) as relay:
        store.rpc(
            "ferrule_export_add", disk="vm", url=f"nvme+tcp://127.0.0.1:{port}/{nqn},any-host"
        )
        server.rpc("bdev_nvme_set_options", keep_alive_timeout_ms=1000)
        url = f"nvme+tcp://127.0.0.1:{relay.port}/{nqn},command-quiesce-time-ms=100"
        with Disk(server.socket("vm")) as disk:
            move.start(server, url, bandwidth=move.CRAWL)
            wait_for(lambda: store.rpc("bdev_get_iostat")["bdevs"][0]["bytes_written"] >= 256 * KIB)
            held = relay.links
            relay.hold()
            disk.write(0, b"1" * 512)
            wait_for(lambda: any(b"1" * 512 in link.held for link in relay.links))
            if first_move == "dies with its server":
                server.kill()
                server = settle(serve(*move.SERVER))
        server.rpc("ferrule_disk_add", disk="next=ram:4M")
        pool.write(server, "next", 0, b"2" * 512)
        with ThreadPoolExecutor() as threads:  # the call waits for the write that is held
            threads.submit(server.rpc, "ferrule_move_cancel", name="vm")
            wait_for(lambda: "ferrule_move_start" not in dict(saved(workdir)))
            move.move(server, url, name="next", force=True)
            relay.restore()
        wait_for(lambda: not any(link.open for link in held), "the old connections to end")
        assert pool.read(server, "next")[:512] == b"2" * 512
        server.stop()


def kill_during_moves(server, serve, workdir, moves, seed):
    rng, counts = random.Random(seed), collections.Counter()
    with Disk(server.socket("vm"), 2) as disk:
        workload = Workload(disk, seed)
        for number in range(moves):
            path = workdir / f"{number}.img"
            if number % 2:
                path.write_bytes(b"\xee" * (SIZE + MIB))
            move.start(server, path, force=True)
            # Each life is longer than the last, so the kills come at every stage.
            life = rng.uniform(0.002, 0.02)
            while any(method == "ferrule_move_start" for method, _ in saved(workdir)):
                until = time.monotonic() + life
                while time.monotonic() < until:
                    workload.run(1)
                workload.fill()
                counts[(move.status(server) or {"state": "done"})["state"]] += 1
                server.kill()
                server = settle(serve(*move.SERVER))
                disk.reconnect()
                life *= 2
            wait_for(lambda s=server: len([n for n in move.bdevs(s) if "base" not in n]) == 1)
            assert disks(server)["vm"]["source"].endswith(path.name)
            assert_same(workload.finish(), path.read_bytes()[:SIZE], f"image {number}")
            (workdir / f"{number - 1}.img").unlink(missing_ok=True)
    print(dict(counts))


def test_kills_lose_nothing_and_the_move_goes_on(server, serve, workdir):
    kill_during_moves(server, serve, workdir, 2, 1)


@pytest.mark.slow
def test_many_kills_lose_nothing(server, serve, workdir):
    kill_during_moves(server, serve, workdir, 60, 2)
