"""A guest that breaks the rules of its rings harms only its own disk."""

import contextlib
import os
import random
import threading

import pytest

from harness.blk import HEADER, Op, Status
from harness.memory import GIB, KIB, MIB, PAGE, Region
from harness.protocol import ready
from harness.rig import BACKENDS
from harness.ring import DESCRIPTOR, INDIRECT, NEXT, WRITE, Buffer
from harness.server import TIMEOUT, wait_for

SIZE = 128
NOWHERE = 1 << 50


def malformed_chains(disk):
    """Descriptor tables, whose chain begins at entry 0."""
    header = disk.buffer(HEADER.pack(Op.WRITE, 0)).address
    data, status = disk.buffer(b"x" * 512).address, disk.buffer(b"?").address
    start = [(header, 16, NEXT, 1), (data, 512, NEXT, 2)]
    valid = [*start, (status, 1, WRITE, 0)]

    def table(entries, length=None):
        buffer = disk.buffer(b"".join(DESCRIPTOR.pack(*entry) for entry in entries))
        return [(buffer.address, buffer.length if length is None else length, INDIRECT, 0)]

    return {
        "loop": [*start, (data, 512, NEXT, 1)],
        "loop of empty buffers": [(header, 0, NEXT, 0)],
        "next past the ring": [(header, 16, NEXT, SIZE)],
        "no status": [start[0], (data, 512, 0, 0)],
        "empty status": [*start, (status, 0, WRITE, 0)],
        "status outside memory": [*start, (NOWHERE, 1, WRITE, 0)],
        "loop in a table": table([*start, (data, 512, NEXT, 0)]),
        "next past a table": table(valid, 32),
        "table in a table": table(table(valid)),
        "empty table": table(valid, 0),
        "table outside memory": [(NOWHERE, 48, INDIRECT, 0)],
    }


def assert_ring_stops(rig, disk):
    """Queue 0 signals its error descriptor and serves no more, until a reset."""
    ring = disk.rings[0]
    assert ready([ring.error_fd], TIMEOUT), "the error descriptor was not signalled"
    used = ring.used_idx
    disk.submit(Op.WRITE, 0, b"x" * 512)
    ring.kick()
    rig.check_neighbour()
    assert ring.used_idx == used
    disk.reset()
    assert disk.read(0, 512) == bytes(512)


def test_malformed_chain_stops_the_ring_until_a_reset(rig):
    disk = rig.export().attach(queue_size=SIZE)
    (ring,) = disk.rings
    for name, entries in malformed_chains(disk).items():
        print(name)
        disk.reset()
        for entry in entries:
            ring.set_descriptor(ring.free.popleft(), *entry)
        ring.offer(0)
        ring.publish()
        assert_ring_stops(rig, disk)


@pytest.mark.parametrize("head", [SIZE, 0xFFFF])
def test_head_past_the_ring_stops_it(rig, head):
    disk = rig.export().attach(queue_size=SIZE)
    disk.rings[0].offer(head)
    disk.publish()
    assert_ring_stops(rig, disk)


@pytest.mark.parametrize("jump", [SIZE + 1, 0x8000, 0xFFFF])
def test_avail_index_that_jumps_stops_the_ring(rig, jump):
    disk = rig.export().attach(queue_size=SIZE)
    disk.rings[0].next_avail = jump
    disk.publish()
    assert_ring_stops(rig, disk)


def test_head_that_is_in_flight_stops_the_ring_and_still_completes_once(rig):
    export = rig.export(faults=True)
    disk = export.attach()
    export.stall()
    request = disk.submit(Op.READ, 0, 512)
    export.wait_in_flight(1)
    disk.rings[0].offer(request.head)
    disk.publish()
    assert ready([disk.rings[0].error_fd], TIMEOUT)
    export.release()
    assert disk.finish(request) == bytes(512)
    assert_ring_stops(rig, disk)


def test_broken_ring_is_logged_once_and_at_a_limited_rate(own_rig):
    export = own_rig.export()
    disk = export.attach()
    (ring,) = disk.rings
    start = len(own_rig.server.log())

    def lines():
        return [line for line in own_rig.server.log()[start:].splitlines() if "reset" in line]

    def break_ring():
        ring.offer(0xFFFF)
        ring.publish()
        assert ready([ring.error_fd], TIMEOUT)
        for _ in range(10):
            ring.kick()
        disk.reset()

    break_ring()
    (line,) = wait_for(lines, "a line in the log")
    assert export.name in line
    for _ in range(100):
        break_ring()
    own_rig.server.stop()
    assert len(lines()) < 50


def test_request_that_makes_no_sense_fails_and_the_ring_goes_on(rig):
    disk = rig.export().attach()
    read, write = (disk.buffer(HEADER.pack(op, 0)) for op in (Op.READ, Op.WRITE))
    data, status = disk.buffer(b"x" * 512), disk.buffer(b"?", writable=True)
    huge = Buffer(data.address, 0xFFFF_FE00)
    for name, buffers in {
        "no header": [status],
        "short header": [write._replace(length=15), status],
        "header outside memory": [Buffer(NOWHERE, 16), data, status],
        "read into a read-only buffer": [read, data, status],
        "write from a write-only buffer": [write, data._replace(writable=True), status],
        "lengths that wrap 32 bits": [write, huge, data, data, status],
    }.items():
        assert disk.wait(disk.post(buffers)).status == Status.IOERR, name
    assert disk.memory.read(data.address, 512) == b"x" * 512
    assert disk.read(0, 512) == bytes(512)


@contextlib.contextmanager
def fenced_region(disk):
    """A region in the middle of a file, and of its pages. The rest must stay as it is."""
    margin = PAGE + 512
    region = disk.plug(Region(GIB, 64 * KIB, offset=margin))
    for at in 0, margin + region.size:
        os.pwrite(region.fd, b"#" * margin, at)
    yield region
    for at in 0, margin + region.size:
        assert os.pread(region.fd, margin, at) == b"#" * margin


def random_descriptor(rng, region):
    """Wrong in one way at a time, mostly, so that some chains get as far as the disk."""

    def mostly(usual, *others):
        return usual if rng.random() < 0.8 else rng.choice(others)

    inside = rng.randrange(region.start, region.end, 16)
    edges = region.start - 1, region.end - rng.randrange(600), rng.getrandbits(64)
    return (
        mostly(inside, *edges),
        mostly(rng.choice([16, 512, 513, 4096]), 0, 1, region.size, rng.getrandbits(32)),
        mostly(rng.choice([NEXT, NEXT | WRITE, WRITE]), INDIRECT, rng.getrandbits(16)),
        mostly(rng.randrange(SIZE), 0, 1, rng.getrandbits(16)),
    )


def wait_served_or_stopped(ring):
    def settled():
        return ready([ring.error_fd], 0.001) or ring.used_idx == ring.next_avail

    wait_for(settled, "the ring to be served or stopped")


@pytest.mark.parametrize("backend", BACKENDS)
def test_garbage_in_a_ring_stays_within_guest_memory(rig, backend):
    disk = rig.export(backend).attach(queue_size=SIZE)
    (ring,) = disk.rings
    rng = random.Random(15)
    with fenced_region(disk) as region:
        for _ in range(40):
            for at in range(0, region.size, 512):
                header = HEADER.pack(rng.choice([Op.READ, *Op]), rng.randrange(100))
                entry = DESCRIPTOR.pack(*random_descriptor(rng, region))
                region.view[at : at + 512] = rng.choice([header, header, entry]) * 32
            for slot in range(SIZE):
                ring.set_descriptor(slot, *random_descriptor(rng, region))
            for head in rng.sample(range(SIZE), 16):
                ring.offer(head)
            ring.publish()
            wait_served_or_stopped(ring)
            disk.reset()
    disk.flush()
    rig.check_neighbour()


@pytest.mark.parametrize("backend", BACKENDS)
def test_descriptors_rewritten_while_they_are_read_stay_within_guest_memory(rig, backend):
    disk = rig.export(backend).attach(queue_size=1024)
    (ring,) = disk.rings
    with fenced_region(disk) as region:
        good = Buffer(region.end - PAGE, PAGE, True)
        for _ in range(5):
            for _ in range(256):
                disk.post_data(Op.READ, 0, [good], publish=False)
            honest = bytes(ring.table)
            entry = DESCRIPTOR.pack(good.address, good.length, 0, 0)[:12]
            longer = honest.replace(entry, DESCRIPTOR.pack(good.address, 2 * PAGE, 0, 0)[:12])
            later = honest.replace(entry, DESCRIPTOR.pack(good.address + 512, PAGE, 0, 0)[:12])
            ring.publish()
            while ring.used_idx != ring.next_avail:
                for table in longer, honest, later, honest:
                    ring.table[:] = table
                assert not ready([ring.error_fd], 0)
            assert {request.status for request in disk.drain()} <= {Status.OK, Status.IOERR}
    rig.check_neighbour()


def test_guest_that_floods_its_queue_does_not_starve_another(rig):
    disk = rig.export().attach(queue_size=256)
    (ring,) = disk.rings
    buffer = disk.buffer(bytes(MIB), writable=True)
    for _ in range(ring.size):
        disk.post_data(Op.READ, 0, [buffer], direct=0)
    enough = threading.Event()

    def flood():
        # A RAM disk completes in order, so the same heads can go round for ever.
        while not enough.wait(0.001):
            ring.next_avail = (ring.used_idx + ring.size) & 0xFFFF
            ring.publish()

    thread = threading.Thread(target=flood)
    thread.start()
    try:
        wait_for(lambda: ring.used_idx > ring.size, "the flood")
        rig.check_neighbour()
        assert disk.stop() == [ring.used_idx]
    finally:
        enough.set()
        thread.join()
    assert not ready([ring.error_fd], 0)
