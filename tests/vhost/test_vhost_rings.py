"""Request shapes, notifications, and the ways in which front ends start and stop rings."""

import os
import random
import time

import pytest

from harness.blk import TABLE, Op, Shape, Status
from harness.memory import KIB
from harness.model import Workload, compare_with_model
from harness.protocol import NO_FD, Feature, Message, Protocol
from harness.rig import BACKENDS, CPUS
from harness.ring import NO_INTERRUPT, NO_NOTIFY, Ring, take_count
from harness.server import wait_for

notifications = pytest.mark.parametrize("without", [0, Feature.EVENT_IDX], ids=["index", "flags"])

SHAPES = {
    "129 buffers": Shape(segments=(512,) * 126),
    "515 buffers": Shape(segments=(512,) * 512),
    "515 buffers in a table": Shape(segments=(512,) * 512, direct=0),
    "more buffers than the ring or preadv takes": Shape(segments=(100,) * 1500, direct=0),
    "a table after direct buffers": Shape(segments=(4096,) * 4, direct=2),
    "header in two": Shape(header=(5,)),
    "header byte by byte": Shape(header=(1,) * 15),
    "header joined to the data": Shape(join_header=True),
    "status joined to the data": Shape(join_status=True),
    "all cut and joined": Shape((1, 510, 3), (9,), join_header=True, join_status=True, skew=3),
    "odd addresses": Shape(segments=(4096, 4096), skew=1),
    "odd lengths": Shape(segments=(1, 4095, 511, 513, 7)),
    "empty buffers": Shape(segments=(0, 4096, 0), header=(0,)),
}


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_request_shape_is_served(rig, backend):
    disk = rig.export(backend).attach(queue_size=1024)
    for name, shape in SHAPES.items():
        first, second = os.urandom(300 * KIB), os.urandom(300 * KIB)
        disk.write(4096, first, shape=shape)
        assert disk.read(0, 308 * KIB) == bytes(4096) + first + bytes(4096), name
        disk.write(4096, second)
        assert disk.read(4096, len(second), shape=shape) == second, name
    disk.write_zeroes(4096, 512, shape=Shape(segments=(3, 7), join_header=True, skew=1))
    assert disk.read(4096, 1024) == bytes(512) + second[512:1024]


@pytest.mark.parametrize("backend", BACKENDS)
def test_one_page_may_be_given_four_times(rig, backend):
    disk = rig.export(backend).attach()
    data = os.urandom(4096)
    disk.finish(disk.post_data(Op.WRITE, 0, [disk.buffer(data)] * 4))
    assert disk.read(0, 4 * 4096) == data * 4
    page = disk.buffer(bytes(4096), writable=True)
    assert disk.finish(disk.post_data(Op.READ, 0, [page] * 4)) == data * 4


@pytest.mark.parametrize("size", [1, 2, 16, 1024])
def test_full_ring_is_served(rig, size):
    disk = rig.export().attach(queue_size=size)
    for _ in range(3):
        for number in range(size):
            disk.submit(Op.READ, number * 512, 512, shape=TABLE, publish=False)
        disk.publish()
        assert [request.status for request in disk.drain()] == [Status.OK] * size


@notifications
def test_indexes_wrap_around(rig, without):
    disk = rig.export().attach(2, 32, without=without)
    disk.reset(first_index=0xFFFF - 40)
    compare_with_model(disk, seed=4, count=300, span=256 * KIB)
    assert all(ring.used_idx < 1000 for ring in disk.rings)
    assert disk.stop() == [ring.next_avail for ring in disk.rings]


def interrupts_for_a_request(rig, disk):
    (ring,) = disk.rings
    rig.wait_asleep()
    take_count(ring.call_fd)
    disk.submit(Op.READ, 0, 512)
    wait_for(lambda: ring.used_idx == ring.next_avail, "the request")
    rig.wait_asleep()
    return take_count(ring.call_fd)


@pytest.mark.parametrize("first_index", [0, 0xFFFE])
def test_interrupt_comes_at_the_index_that_the_driver_names(rig, first_index):
    disk = rig.export().attach()
    disk.reset(first_index)
    disk.rings[0].interrupt_after(3)
    assert [interrupts_for_a_request(rig, disk) for _ in range(5)] == [0, 0, 1, 0, 0]


def test_interrupts_can_be_switched_off_by_flag(rig):
    disk = rig.export().attach(without=Feature.EVENT_IDX)
    assert interrupts_for_a_request(rig, disk) == 1
    disk.rings[0].avail[0] = NO_INTERRUPT
    assert interrupts_for_a_request(rig, disk) == 0


def test_ring_interrupts_once_when_it_starts(rig):
    disk = rig.export().attach()
    disk.read(0, 512)
    disk.stop()
    take_count(disk.rings[0].call_fd)
    disk.start()
    assert wait_for(lambda: take_count(disk.rings[0].call_fd), "the interrupt") == 1


def test_ring_without_a_call_descriptor_can_be_polled(rig):
    disk = rig.export().attach()
    disk.tell(Message.SET_VRING_CALL, NO_FD)
    assert interrupts_for_a_request(rig, disk) == 0
    assert [request.status for request in disk.reap()] == [Status.OK]


@notifications
def test_sleeping_reactor_asks_for_a_kick_and_is_woken_by_it(rig, without):
    disk = rig.export().attach(without=without)
    (ring,) = disk.rings
    for _ in range(3):
        disk.read(0, 512)
        rig.wait_asleep()
        assert ring.used[-1] == ring.next_avail if ring.event_idx else not ring.used[0] & NO_NOTIFY


@notifications
def test_no_kick_is_lost_while_a_reactor_falls_asleep(rig, without):
    disk = rig.export("null").attach(without=without)
    rng = random.Random(5)
    for _ in range(600):
        request = disk.submit(Op.READ, 0, 512, publish=False)
        until = time.perf_counter() + 10 ** rng.uniform(-5.5, -3)
        while time.perf_counter() < until:
            pass
        disk.publish()
        disk.finish(request)


def cpu_of_queue(rig, disk, queue):
    """The reactor that wakes up for the queue's requests."""

    def sleeps():
        rig.wait_asleep()
        return {cpu: int(task["voluntary_ctxt_switches"]) for cpu, task in rig.reactors().items()}

    before = sleeps()
    for _ in range(5):
        disk.read(0, 512, queue=queue)
        after = sleeps()
    return max(CPUS, key=lambda cpu: after[cpu] - before[cpu])


@pytest.mark.skipif(len(CPUS) < 2, reason="needs two CPUs")
def test_queues_spread_over_the_reactors_of_the_mask(rig):
    disk = rig.export().attach(4)
    assert sorted(cpu_of_queue(rig, disk, queue) for queue in range(4)) == sorted(CPUS * 2)
    disk = rig.export(cpumask=f"[{CPUS[1]}]").attach(2)
    assert [cpu_of_queue(rig, disk, queue) for queue in range(2)] == [CPUS[1]] * 2


def test_each_queue_runs_by_itself(rig):
    disk = rig.export().attach(4, start=False)
    disk.prepare()
    for ring in disk.rings:
        disk.enable_ring(ring)
    disk.start_ring(disk.rings[2])
    disk.write(0, b"x" * 512, queue=2)
    waiting = disk.submit(Op.READ, 0, 512, queue=0)
    disk.start_ring(disk.rings[0])
    assert disk.finish(waiting) == b"x" * 512
    assert disk.stop_ring(disk.rings[2]) == 1
    assert disk.read(0, 512, queue=0) == b"x" * 512


def test_firmware_starts_one_small_ring_before_the_driver_starts_all(rig):
    disk = rig.export().attach(4, 256, start=False)
    full, features = disk.rings[0], disk.features
    disk.features &= Feature.VERSION_1 | Feature.PROTOCOL_FEATURES
    disk.prepare()
    disk.rings[0] = small = Ring(disk.memory, 0, 4)
    disk.start_ring(small)
    for number in range(10):
        disk.write(number * 512, b"x" * 512)
    disk.stop()
    small.close()
    disk.rings[0], disk.features = full, features
    disk.reset()
    assert [disk.read(0, 5120, queue=queue) for queue in range(4)] == [b"x" * 5120] * 4


def test_disabled_ring_waits_until_it_is_enabled(rig):
    disk = rig.export().attach(2)
    disk.enable_ring(disk.rings[0], False)
    waiting = disk.submit(Op.READ, 0, 512)
    disk.read(0, 512, queue=1)
    rig.wait_asleep()
    assert disk.rings[0].used_idx == 0
    disk.enable_ring(disk.rings[0])
    assert disk.finish(waiting) == bytes(512)


def test_rings_stop_and_resume_under_load(rig):
    disk = rig.export("uring").attach(3)
    workload = Workload(disk, seed=6)
    for _ in range(10):
        workload.run(20)
        workload.fill()
        assert disk.stop() == [ring.used_idx for ring in disk.rings]
        disk.start()
    workload.finish()


@pytest.mark.parametrize("ending", ["hang-up", "reset"])
def test_handshake_may_be_cut_short_after_any_message(rig, ending):
    class Enough(Exception):
        pass

    def tell_until_enough(*args):
        if not next(allowed, False):
            raise Enough
        disk.connection.tell(*args)

    disk = rig.export().attach(2, start=False)
    for count in range(17):
        allowed = iter([True] * count)
        disk.tell = tell_until_enough
        with pytest.raises(Enough):
            disk.start()
        del disk.tell
        if ending == "reset":
            disk.reset()
        else:
            disk.reconnect()
        assert disk.read(0, 512, queue=1) == bytes(512)
        disk.disconnect()
        disk.connect()


@pytest.mark.parametrize(
    "protocol",
    [
        Protocol.CONFIG,
        Protocol.CONFIG | Protocol.REPLY_ACK | Protocol.MEM_SLOTS,
        Protocol.CONFIG | Protocol.MQ | Protocol.REPLY_ACK | Protocol.INFLIGHT_SHMFD,
    ],
    ids=["firecracker", "libblkio", "cloud-hypervisor"],
)
def test_front_end_with_few_protocol_features_is_served(rig, protocol):
    disk = rig.export().attach(without_protocol=~protocol)
    assert disk.protocol == protocol
    compare_with_model(disk, seed=7, count=100, span=256 * KIB)


def test_rings_need_no_enabling_without_protocol_features(rig):
    disk = rig.export().attach(without=Feature.PROTOCOL_FEATURES)
    disk.write(0, b"x" * 512)
    assert disk.read(0, 512) == b"x" * 512
