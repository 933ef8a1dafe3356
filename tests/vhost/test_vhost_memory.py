"""Guest memory: its kinds, its layouts, and changes to it while rings run."""

import os

import pytest

from harness.blk import Op, Status
from harness.memory import GIB, KIB, MIB, PAGE, GuestMemory, Region
from harness.model import Workload, compare_with_model
from harness.protocol import Message, Protocol, ready
from harness.rig import BACKENDS
from harness.ring import Buffer

sharing = pytest.mark.parametrize("without", [0, Protocol.MEM_SLOTS], ids=["slots", "table"])


@pytest.mark.parametrize("kind", ["memfd", "tmpfs", "hugetlb"])
def test_each_kind_of_memory_is_served(rig, kind):
    try:
        # The offset is no multiple of a huge page, as with the part of a PC's memory above 640 KiB.
        region = Region(768 * KIB, 16 * MIB - 768 * KIB, kind, offset=768 * KIB)
    except OSError:
        if kind != "hugetlb":
            raise
        pytest.skip("needs 16 MiB of free huge pages")
    export = rig.export("uring", size=MIB)
    before = rig.usage()
    with export.attach(memory=GuestMemory(region)) as disk:
        assert compare_with_model(disk, seed=8, count=100, depth=8) == export.image.read_bytes()
    rig.wait_released(before)


@sharing
@pytest.mark.parametrize("backend", BACKENDS)
def test_buffer_may_span_unaligned_regions(rig, backend, without):
    sizes = [MIB + 16, 1000, 1, 3 * PAGE + 7, MIB]
    disk = rig.export(backend).attach(
        memory=GuestMemory.adjacent(sizes, offset=PAGE + 64), without_protocol=without
    )
    start, data = disk.memory.regions[1].start - 100, os.urandom(32 * KIB)
    disk.memory.write(start, data)
    disk.finish(disk.post_data(Op.WRITE, 0, [Buffer(start, len(data))]))
    assert disk.read(0, len(data)) == data
    assert disk.finish(disk.post_data(Op.READ, 0, [Buffer(start + 3, len(data), True)])) == data


def test_header_may_span_regions(rig):
    disk = rig.export().attach(memory=GuestMemory.adjacent([MIB, MIB]))
    disk.write(512, b"x" * 512)
    header = Buffer(disk.memory.regions[1].start - 9, 16)
    disk.memory.write(header.address, bytes(8) + (1).to_bytes(8, "little"))
    assert disk.finish(disk.post([header, disk.buffer(bytes(513), True)])) == b"x" * 512


def test_huge_guest_is_served_at_its_far_end(rig):
    memory = GuestMemory(Region(0, 2 * GIB), Region(1 << 40, 152 * GIB))
    disk = rig.export("aio").attach(memory=memory)
    disk.write(0, b"x" * PAGE)
    last = Buffer(memory.regions[1].end - PAGE, PAGE, True)
    assert disk.finish(disk.post_data(Op.READ, 0, [last])) == b"x" * PAGE
    assert os.fstat(memory.regions[1].fd).st_blocks * 512 <= 2 * MIB


@pytest.mark.parametrize("backend", BACKENDS)
def test_buffer_outside_guest_memory_fails_and_changes_nothing(rig, backend):
    disk = rig.export(backend).attach()
    (region,) = disk.memory.regions
    disk.write(0, b"x" * 2 * PAGE)
    outside = 0, region.start - 1, region.end - PAGE + 1, region.end, 1 << 63, (1 << 64) - 1
    for address in *outside, Region.USER_BASE + region.start:
        for op in Op.READ, Op.WRITE:
            buffers = [
                disk.buffer(bytes(PAGE), op == Op.READ),
                Buffer(address, PAGE, op == Op.READ),
            ]
            assert disk.wait(disk.post_data(op, 0, buffers)).status == Status.IOERR, hex(address)
    assert disk.read(0, 2 * PAGE) == b"x" * 2 * PAGE


@sharing
def test_memory_is_plugged_and_unplugged_under_load(rig, without):
    export = rig.export("uring")
    disk = export.attach(2, without_protocol=without)
    workload = Workload(disk, seed=9, start=MIB, span=MIB)
    workload.run(10)
    before = rig.usage()
    for number in range(10):
        workload.run(10)
        workload.fill()
        # The same addresses come back with other memory behind them.
        region = disk.plug(Region(4 * GIB, MIB))
        disk.drain()
        data, buffer = bytes([number]) * PAGE, Buffer(region.start, PAGE, True)
        disk.write(0, data)
        assert disk.finish(disk.post_data(Op.READ, 0, [buffer])) == data
        workload.run(10)
        workload.fill()
        disk.unplug(region)
        region.view[:PAGE] = b"?" * PAGE
        disk.drain()
        assert disk.wait(disk.post_data(Op.READ, 0, [buffer])).status == Status.IOERR
        assert region.view[:PAGE] == b"?" * PAGE
        region.close()
    workload.finish()
    assert rig.usage().shared_mappings == before.shared_mappings


def test_slots_work_as_libblkio_uses_them(rig):
    """It maps each buffer when it is needed, at its own address, and leaves without stopping."""
    export = rig.export("aio")
    before = rig.usage()
    disk = export.attach(without_protocol=Protocol.INFLIGHT_SHMFD | Protocol.BACKEND_REQ)
    regions = [disk.plug(Region(0x7F00_0000_0000 - number * MIB, PAGE)) for number in range(20)]
    for number, region in enumerate(regions):
        region.view[:] = bytes([number]) * PAGE
        disk.finish(disk.post_data(Op.WRITE, number * PAGE, [Buffer(region.start, PAGE)]))
        if number % 2:
            disk.unplug(region)
            region.close()
    assert disk.read(0, 20 * PAGE) == b"".join(bytes([number]) * PAGE for number in range(20))
    disk.close()
    rig.wait_released(before)


def test_slot_is_removed_without_a_descriptor_too(rig):
    disk = rig.export().attach()
    region = disk.plug(Region(GIB, PAGE))
    disk.tell(Message.REM_MEM_REG, bytes(8) + region.describe())
    assert disk.wait(disk.post_data(Op.WRITE, 0, [Buffer(GIB, PAGE)])).status == Status.IOERR


def test_memory_is_not_released_under_a_stalled_request(rig):
    export = rig.export(faults=True)
    disk = export.attach()
    region = disk.plug(Region(GIB, PAGE))
    region.view[:] = b"x" * PAGE
    export.stall()
    request = disk.post_data(Op.WRITE, 0, [Buffer(GIB, PAGE)])
    export.wait_in_flight(1)
    disk.connection.send(Message.REM_MEM_REG, bytes(8) + region.describe())
    disk.connection.send(Message.GET_FEATURES)
    rig.check_neighbour()
    assert not ready([disk.connection.sock], 0)
    export.release()
    disk.connection.reply(Message.GET_FEATURES)
    disk.finish(request)
    assert disk.read(0, PAGE) == b"x" * PAGE


def test_removing_the_memory_of_a_running_ring_harms_nobody(rig):
    disk = rig.export().attach()
    (region,) = disk.memory.regions
    disk.connection.send(Message.REM_MEM_REG, bytes(8) + region.describe())
    disk.rings[0].kick()
    rig.check_neighbour()
    disk.reconnect()
    assert disk.read(0, 512) == bytes(512)
