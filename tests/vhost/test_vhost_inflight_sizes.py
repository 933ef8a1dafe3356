"""Inflight areas whose size is not the one that the front end names."""

import pytest

from harness.blk import TABLE, Op, Status
from harness.memory import InflightArea, memory_file


def stalled_writes(disk, count):
    """Submits writes of distinct data on every queue, from the last descriptors down."""
    writes = {}
    for ring in disk.rings:
        ring.free.reverse()
        for number in range(count):
            offset = (ring.index * count + number) * 512
            writes[offset] = offset.to_bytes(8, "little") * 64
            disk.submit(Op.WRITE, offset, writes[offset], queue=ring.index, shape=TABLE)
    return writes


def assert_completed(disk, writes):
    assert [request.status for request in disk.drain()] == [Status.OK] * len(writes)
    assert disk.read(0, 512 * len(writes)) == b"".join(writes.values())


@pytest.mark.parametrize(("asked", "size"), [(128, 1024), (128, 256), (16, 1024), (2048, 2048)])
def test_ring_that_outgrows_the_size_asked_for_is_replayed(own_rig, asked, size):
    """QEMU 10 asks for its `queue-size`, and lets rings grow to 1024."""
    export = own_rig.export(faults=True)
    disk = export.attach(2, size, start=False)
    disk.share_inflight(asked)
    disk.start()
    export.stall()
    writes = stalled_writes(disk, 200)
    export.wait_in_flight(len(writes))
    own_rig.server.kill()
    own_rig.start()
    disk.reconnect(avail_as_base=True)
    assert_completed(disk, writes)
    assert own_rig.server.log().count("resumes 200 requests") == 2


@pytest.mark.parametrize(("queues", "size"), [(1, 128), (3, 128), (8, 128), (2, 512), (2, 1024)])
def test_area_of_release_0_1_is_replayed(rig, queues, size):
    """That release gave each queue just the entries asked for, up to the next 64 bytes."""
    disk = rig.export().attach(queues, size, start=False)
    length = queues * (64 + 16 * size)
    disk.inflight = InflightArea(memory_file(length), length, 0, queues, size)
    writes = stalled_writes(disk, 5)
    for ring in disk.rings:
        queue = disk.inflight[ring.index]
        queue.set_header(version=1, size=size)
        # Only a replay reaches these requests: their places in the avail ring are spoilt.
        for counter, head in enumerate(ring.outstanding):
            queue.set_entry(head, True, counter)
            ring.avail[2 + counter] = 0xFFFF
    disk.start()
    assert_completed(disk, writes)
    disk.stop()
    assert not any(disk.inflight[ring.index].heads() for ring in disk.rings)
