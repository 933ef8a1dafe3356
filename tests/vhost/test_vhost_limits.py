"""The stated limits are reached and not passed, and long use leaves nothing behind."""

import os
import re

import pytest

from harness.blk import Disk, Op, Shape
from harness.memory import GIB, KIB, MIB, PAGE, GuestMemory, Region
from harness.model import compare_with_model
from harness.protocol import Message, Refused, pair, ready
from harness.rig import BACKENDS
from harness.ring import Buffer
from harness.server import FERRULE, ROOT, TIMEOUT, RpcError

HEADER = (ROOT / "vhost" / "vhost.h").read_text()
LIMITS = {name: int(value) for name, value in re.findall(r"#define VHOST_(\w+) (\d+)", HEADER)}


def test_most_queues_all_run(rig):
    count = LIMITS["MAX_QUEUES"]
    disk = rig.export().attach(count, 4)
    assert disk.connection.ask_number(Message.GET_QUEUE_NUM) == disk.config().num_queues == count
    for queue in range(count):
        disk.submit(Op.WRITE, queue * 512, bytes([queue]) * 512, queue=queue)
    disk.drain()
    assert disk.read(0, count * 512) == b"".join(bytes([queue]) * 512 for queue in range(count))


def test_largest_ring_runs_and_a_larger_one_is_refused(rig):
    size = LIMITS["MAX_QUEUE_SIZE"]
    disk = rig.export().attach(queue_size=size)
    disk.rings[0].free.reverse()
    compare_with_model(disk, seed=18, count=100, span=MIB)
    disk.stop()
    with pytest.raises(Refused):
        disk.tell(Message.SET_VRING_NUM, pair(0, 2 * size))


def test_most_regions_are_served_and_one_more_is_refused(rig):
    count = LIMITS["MAX_REGIONS"]
    disk = rig.export("aio").attach()
    assert disk.connection.ask_number(Message.GET_MAX_MEM_SLOTS) == count
    for number in range(count - 1):
        disk.plug(Region(GIB + number * PAGE, PAGE))
    with pytest.raises(Refused):
        disk.plug(Region(2 * GIB, PAGE))
    data = os.urandom((count - 1) * PAGE)
    disk.write(0, data)
    assert disk.finish(disk.post_data(Op.READ, 0, [Buffer(GIB, len(data), True)])) == data


@pytest.mark.parametrize("backend", BACKENDS)
def test_most_buffers_are_served_and_one_more_stops_the_ring(rig, backend):
    count = LIMITS["MAX_SEGMENTS"] - 2  # the header and the status are buffers too
    disk = rig.export(backend).attach()
    data, shape = os.urandom(count * 512), Shape(segments=(512,) * count, direct=0)
    disk.write(0, data, shape=shape)
    assert disk.read(0, len(data), shape=shape) == data
    disk.submit(Op.READ, 0, len(data) + 512, shape=shape)
    assert ready([disk.rings[0].error_fd], TIMEOUT)
    rig.check_neighbour()


def test_long_serial_and_long_socket_path_are_refused(rig):
    export = rig.export()
    name = "n" * (LIMITS["PATH_MAX"] - len(f"{rig.directory}/"))
    create = {"dev_name": export.name}
    with pytest.raises(RpcError, match=str(LIMITS["SERIAL_MAX"])):
        serial = "s" * (LIMITS["SERIAL_MAX"] + 1)
        rig.rpc("vhost_create_blk_controller", ctrlr="other", serial=serial, **create)
    with pytest.raises(RpcError, match=str(LIMITS["PATH_MAX"])):
        rig.rpc("vhost_create_blk_controller", ctrlr=name + "n", **create)
    rig.rpc("vhost_create_blk_controller", ctrlr=name, **create)
    assert (rig.directory / name).is_socket()
    rig.rpc("vhost_delete_controller", ctrlr=name)


def test_most_disks_are_all_connected_and_one_more_is_refused(own_rig):
    count = LIMITS["MAX_CONTROLLERS"]
    assert count >= 256
    exports = [own_rig.export(size=64 * KIB) for _ in range(count)]
    disks = [export.attach(memory=GuestMemory(Region(0, MIB))) for export in exports]
    with pytest.raises(RpcError, match=str(count)):
        own_rig.export()
    contents = [os.urandom(PAGE) for _ in disks]
    writes = [disk.submit(Op.WRITE, 0, data) for disk, data in zip(disks, contents, strict=True)]
    for disk, write, data in zip(disks, writes, contents, strict=True):
        disk.finish(write)
        assert disk.read(0, PAGE) == data
    own_rig.server.stop()


def assert_flat(rig, rounds, one_round):
    """After a warm-up, `rounds` calls of one_round(number) leave the server as it was."""
    for number in range(30):
        one_round(number)
    for export in rig.exports:
        export.wait_unused()
    before = rig.usage()
    for number in range(rounds):
        one_round(number)
    rig.wait_released(before)
    after = rig.usage()
    print(f"{rounds} rounds: {before} -> {after}")
    # A sanitizer holds freed memory back, and looks for leaks itself.
    if not re.search(rb"__[at]san_init", FERRULE.read_bytes()):
        # The C library keeps a few arenas and stacks for threads to come.
        assert after.mappings <= before.mappings + 16
        assert after.resident <= before.resident + MIB


churn = pytest.mark.parametrize(
    "rounds", [60, pytest.param(10_000, marks=[pytest.mark.slow, pytest.mark.timeout(3600)])]
)


def backend_for(number):
    """aio comes seldom, because the kernel takes tens of milliseconds to end its context."""
    return "aio" if number % 21 == 0 else ["malloc", "uring", "uring"][number % 3]


def use_briefly(export, number):
    """Leaves in each of the ways that front ends do."""
    with Disk(export.socket, 2) as disk:
        if number % 5 == 0:
            disk.start_logging()
        disk.write(0, bytes([number % 256]) * PAGE)
        assert disk.read(0, PAGE, queue=1, shape=Shape(skew=1)) == bytes([number % 256]) * PAGE
        if number % 2:
            disk.stop()
        else:
            disk.submit(Op.READ, 0, 64 * KIB)


@churn
def test_connections_leave_nothing_behind(own_rig, rounds):
    exports = {backend: own_rig.export(backend) for backend in BACKENDS}
    assert_flat(own_rig, rounds, lambda number: use_briefly(exports[backend_for(number)], number))


@churn
def test_disks_leave_nothing_behind(own_rig, rounds):
    def one_round(number):
        use_briefly(own_rig.export(backend_for(number), faults=number % 4 == 0), number)
        own_rig.clear()

    assert_flat(own_rig, rounds, one_round)
