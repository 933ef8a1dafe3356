"""Live queues move between reactors: by a call, by themselves, and beside everything else."""

import errno
import os
import random
import subprocess
import time

import pytest

from harness import move as disk_move
from harness.blk import Disk, Op, Status
from harness.full import Volume, small_file_system
from harness.luks import key_file
from harness.memory import GIB, KIB, MIB, Region, pages
from harness.model import Workload
from harness.nvme_host import NQN, free_port
from harness.placement import cores, move, other_core, queues, shuffling, try_move
from harness.pool import Pooled
from harness.protocol import Feature, ready
from harness.rig import CPUS
from harness.server import BUILD, TIMEOUT, Server, wait_for
from harness.state import SANITIZED, STATE, config, image, settle
from harness.views import failure

pytestmark = pytest.mark.skipif(len(CPUS) < 2, reason="needs two cores")

BOTH = "-m", str(CPUS).replace(" ", "")
SEED = int(os.environ.get("FERRULE_SEED", "1"))
ROUNDS = pytest.mark.parametrize("rounds", [1, pytest.param(25, marks=pytest.mark.slow)])


def refusal(server, name, queue, core):
    return failure(server, "vhost_controller_move_queue", ctrlr=name, queue=queue, core=core)


def reactor_queues(server):
    return [reactor["queues"] for reactor in server.rpc("framework_get_reactors")["reactors"]]


@pytest.mark.parametrize("without", [0, Feature.EVENT_IDX], ids=["index", "flags"])
def test_the_other_reactor_serves_a_moved_queue(rig, without):
    export = rig.export()
    disk = export.attach(without=without)
    for moves, core in enumerate([other_core(rig, export.name), *cores(rig, export.name)], 1):
        move(rig, export.name, 0, core)
        move(rig, export.name, 0, core)
        rig.wait_asleep()
        disk.write(0, data := os.urandom(4 * KIB))
        assert disk.read(0, len(data)) == data
        (queue,) = queues(rig, export.name)
        assert (queue["index"], queue["core"], queue["moves"]) == (0, core, moves)
        assert reactor_queues(rig) == [cpu == core for cpu in CPUS]


def test_a_move_that_cannot_be_is_refused_with_its_cause(rig):
    export = rig.export(cpumask=f"[{CPUS[0]}]")
    assert "does not exist" in refusal(rig, "nobody", 0, CPUS[0]).data
    assert "has no guest" in refusal(rig, export.name, 0, CPUS[0]).data
    disk = export.attach(2)
    disk.stop_ring(disk.rings[1])
    for core in CPUS[1], 1024, 2**32 - 1:
        assert "may not use core" in refusal(rig, export.name, 0, core).data
    for queue in 1, 2, 256, 2**32 - 1:
        assert "is not running" in refusal(rig, export.name, queue, CPUS[0]).data
    assert cores(rig, export.name) == [CPUS[0]]


def test_requests_keep_their_order(rig):
    export = rig.export()
    # So that some are in flight when a move begins.
    rig.rpc("bdev_set_qos_limit", name=export.name, rw_ios_per_sec=5000)
    disk = export.attach()
    disk.write(0, bytes(512))  # a RAM disk's first writes go to a worker, and may be passed
    with shuffling(lambda: rig, export.name, 1) as shuffler:
        while shuffler.moves < 40:
            blocks = [os.urandom(512) for _ in range(32)]
            writes = [disk.submit(Op.WRITE, 0, block) for block in blocks]
            assert disk.drain() == writes
            assert disk.read(0, 512) == blocks[-1]


def test_a_stalled_queue_goes_on_where_it_was(rig):
    export = rig.export(faults=True)
    disk = export.attach()
    before, other = cores(rig, export.name), other_core(rig, export.name)
    export.stall("write")
    write = disk.submit(Op.WRITE, 0, b"w" * 512)
    export.wait_in_flight(1)
    for _ in "while it drains", "before it begins":
        error = refusal(rig, export.name, 0, other)
        assert (error.code, "holding requests" in error.data) == (-errno.EBUSY, True)
        assert disk.read(512, 512) == bytes(512)
    assert (cores(rig, export.name), write.status) == (before, None)
    assert reactor_queues(rig) == [cpu != other for cpu in CPUS]
    export.release()
    disk.finish(write)
    move(rig, export.name, 0, other)
    assert disk.read(0, 512) == b"w" * 512


@pytest.mark.slow
def test_a_long_backlog_moves_unless_other_requests_pass_it(rig):
    export = rig.export("null")
    rig.rpc("bdev_set_qos_limit", name=export.name, w_mbytes_per_sec=1)
    disk = export.attach()
    other = other_core(rig, export.name)

    def post_writes():
        """They take 0.6 s."""
        for _ in range(40):
            disk.submit(Op.WRITE, 0, bytes(16 * KIB))
        wait_for(lambda: queues(rig, export.name)[0]["in_flight"] > 30, "the writes to be taken")

    post_writes()
    time.sleep(0.25)
    disk.read(0, 512)
    assert not try_move(rig, export.name, 0, other)
    disk.drain()
    post_writes()
    assert try_move(rig, export.name, 0, other)
    assert [request.status for request in disk.drain()] == [Status.OK] * 40


def test_a_write_that_waits_for_room_outlasts_moves(serve):
    with small_file_system("ext4") as root:
        volume = Volume(root)
        server = serve(*BOTH, f"--disk=vm={image(volume.image, 8 * MIB)}")
        with Disk(server.socket("vm")) as disk:
            volume.fill()
            write = disk.submit(Op.WRITE, 0, data := os.urandom(256 * KIB))
            wait_for(lambda: queues(server, "vm")[0]["in_flight"], "the write to be taken")
            other = other_core(server, "vm")
            assert not try_move(server, "vm", 0, other)
            assert disk.read(MIB, 4 * KIB) == bytes(4 * KIB)
            volume.make_room()
            disk.finish(write)
            move(server, "vm", 0, other)
            assert disk.read(0, len(data)) == data
        server.stop()


def test_moves_are_no_way_round_a_limit(rig):
    export = rig.export("null")
    rig.rpc("bdev_set_qos_limit", name=export.name, rw_mbytes_per_sec=10)
    disk = export.attach()
    buffer = disk.buffer(bytes(64 * KIB), writable=True)
    start, sent = time.monotonic(), 0
    with shuffling(lambda: rig, export.name, 1) as shuffler:
        while sent < 3 * MIB or shuffler.moves < 10:
            for _ in range(4):
                disk.post_data(Op.READ, 0, [buffer], direct=0)
            assert [request.status for request in disk.drain()] == [Status.OK] * 4
            sent += 4 * buffer.length
    assert time.monotonic() - start > sent / (10 * MIB) - 0.025


def test_a_debt_moves_with_its_queue(rig):
    export = rig.export("null")
    rig.rpc("bdev_set_qos_limit", name=export.name, rw_mbytes_per_sec=1)
    disk = export.attach()
    buffer = disk.buffer(bytes(64 * KIB), writable=True)
    for _ in range(100):
        disk.post_data(Op.READ, 0, [buffer] * 16, direct=0)
    wait_for(lambda: disk.rings[0].used_idx + queues(rig, export.name)[0]["in_flight"] >= 100)
    disk.stop()
    disk.drain()
    disk.start()
    move(rig, export.name, 0, other_core(rig, export.name))
    flush = disk.submit(Op.FLUSH)  # which no limit holds, once it is taken
    time.sleep(0.05)
    assert not disk.reap()
    rig.rpc("bdev_set_qos_limit", name=export.name, rw_mbytes_per_sec=0)
    disk.finish(flush)


def test_a_held_interrupt_is_not_lost(rig):
    export = rig.export("null")
    disk = export.attach()
    setting = {"delay_base_us": 1000000, "iops_threshold": 100}
    rig.rpc("vhost_controller_set_coalescing", ctrlr=export.name, **setting)
    (ring,) = disk.rings

    def hold():
        os.eventfd_write(ring.call_fd, 1)
        os.eventfd_read(ring.call_fd)
        for _ in range(16):
            disk.submit(Op.READ, 0, 512)
        wait_for(lambda: ring.used_idx == ring.next_avail, "the reads")
        disk.reap()
        return not ready([ring.call_fd], 0.01)

    wait_for(hold, "an interrupt to be held")
    move(rig, export.name, 0, other_core(rig, export.name))
    assert ready([ring.call_fd], 0)


@ROUNDS
@pytest.mark.parametrize(
    ("backend", "block_size"),
    [("malloc", 4096), pytest.param("aio", 512, marks=pytest.mark.slow), ("uring", 512)],
)
def test_data_stays_right_through_all_that_a_front_end_does(rig, backend, block_size, rounds):
    export = rig.export(backend, block_size=block_size, emulate_512=True)
    disk = export.attach(3)
    workload = Workload(disk, SEED, span=MIB)
    with shuffling(lambda: rig, export.name, 3) as shuffler:
        for _ in range(rounds):
            region = disk.plug(Region(4 * GIB, MIB))
            shuffler.run_beside(workload, 6)
            disk.unplug(region)
            region.close()
            shuffler.run_beside(workload, 6)
            disk.stop()
            disk.start()
            shuffler.run_beside(workload, 6)
            disk.reconnect()
            log = disk.start_logging()
            shuffler.run_beside(workload, 6)
            log.clear()
            read = disk.wait(disk.submit(Op.READ, 2 * MIB, 16 * KIB))
            assert pages(read.buffers[1].address, 16 * KIB) <= log.pages()
            disk.set_log(None)
        workload.finish()


@ROUNDS
def test_an_encrypted_volume_lives_through_kills_takeovers_and_snapshots(serve, workdir, rounds):
    pooled = Pooled(serve, workdir, 256 * MIB, *BOTH)
    key = key_file(workdir / "key")
    source = "pool://fast/vm,size=4M"
    pooled.rpc("ferrule_luks_format", source=source, key_file=str(key), key_is_random=True)
    pooled.add("vm", f"luks-key={key}")
    rng = random.Random(SEED)
    with Disk(pooled.server.socket("vm"), 2) as disk:
        workload = Workload(disk, SEED, span=MIB)
        with shuffling(lambda: pooled.server, "vm", 2) as shuffler:
            for number in range(rounds):
                shuffler.run_beside(workload, 8)
                workload.fill()
                pooled.snapshot("vm", f"s{number}")
                shuffler.run_beside(workload, 8)
                workload.fill()
                pooled.server.take_over()
                shuffler.run_beside(workload, rng.randrange(1, 8))
                workload.fill()
                pooled.restart(kill=True)
                disk.reconnect()
            shuffler.run_beside(workload, 8)
            workload.finish()


@ROUNDS
def test_a_disk_moves_to_a_fabric_and_back(serve, workdir, rounds):
    (workdir / "target").mkdir()
    url = f"nvme+tcp://127.0.0.1:{free_port()}/{NQN}"
    with Server(workdir / "target", "--disk=far=ram:4M", f"--export=far={url},any-host"):
        server = serve(STATE, *BOTH)
        server.rpc("ferrule_disk_add", disk=f"vm={image(workdir / 'first.img', 4 * MIB)}")
        with Disk(server.socket("vm"), 2) as disk:
            workload = Workload(disk, SEED, span=MIB)
            with shuffling(lambda: server, "vm", 2) as shuffler:
                for number in range(rounds):
                    disk_move.move(server, url, workload=workload, force=True)
                    shuffler.run_beside(workload, 30)
                    disk_move.move(server, workdir / f"{number}.img", workload=workload)
                workload.finish()
        server.stop()


@ROUNDS
def test_an_encrypted_disk_moves_while_its_queue_does(serve, workdir, rounds):
    """Each move of the queue opens a way through the layer, whose base is being paused."""
    server = serve(STATE, *BOTH)
    key, source = key_file(workdir / "key"), str(image(workdir / "first.img", 20 * MIB))
    server.rpc("ferrule_luks_format", source=source, key_file=str(key), key_is_random=True)
    server.rpc("ferrule_disk_add", disk=f"vm={source},luks-key={key}")
    with Disk(server.socket("vm")) as disk, shuffling(lambda: server, "vm", 1):
        workload = Workload(disk, SEED, span=MIB, depth=6)
        for number in range(4 * rounds):
            disk_move.move(server, workdir / f"{number}.img", workload=workload)
        workload.finish()


def flood(server, *names):
    sockets = [server.socket(name) for name in names]
    size = "128k" if SANITIZED else "1M"  # a backlog of milliseconds, for a client that is late
    load = ["--interrupts", "-q", "32", "-o", size, "-w", "write", "-t", str(10 * TIMEOUT)]
    return subprocess.Popen(
        [BUILD / "app/ferrule-perf", *load, *sockets], stdout=subprocess.DEVNULL
    )


def test_busy_guests_part_by_themselves_unless_that_is_off(serve):
    server = serve(STATE, *BOTH, "-L", "all", "--disk=a=ram:8M", "--disk=b=ram:8M")
    server.rpc("vhost_set_balancing", enable=False)
    with flood(server, "a", "b") as guests:
        try:
            wait_for(lambda: cores(server, "a") and cores(server, "b"), "the guests")
            for name in "ab":
                move(server, name, 0, CPUS[0])
            time.sleep(0.7)
            assert cores(server, "a") == cores(server, "b") == [CPUS[0]]
            server.rpc("vhost_set_balancing", enable=True)
            wait_for(lambda: cores(server, "a") != cores(server, "b"), "a move")
            wait_for(lambda: f"queue 0 has moved to core {CPUS[1]}" in server.log(), "its line")
            assert guests.poll() is None
        finally:
            guests.kill()


def test_the_setting_outlives_the_server(serve):
    server = serve(STATE, *BOTH)
    server.rpc("vhost_set_balancing", enable=False)
    server.take_over()
    assert config(server) == [("vhost_set_balancing", {"enable": False})]
    server.kill()
    assert config(settle(serve(STATE, *BOTH))) == [("vhost_set_balancing", {"enable": False})]
