"""What a driver sees of the device: features, config space and each kind of request."""

import os

import pytest

from harness.blk import CONFIG, RANGE, SECTOR, UNMAP, UNTOUCHED, Op, Status
from harness.memory import KIB, MIB
from harness.model import compare_with_model
from harness.protocol import Feature, Protocol
from harness.rig import BACKENDS, FILE_BACKENDS


def test_features_are_offered(rig):
    disk = rig.export().attach(start=False)
    absent = Feature.SIZE_MAX | Feature.RO | Feature.CONFIG_WCE | Feature.RING_PACKED
    assert disk.offered == sum(Feature) - absent
    assert disk.offered_protocol == sum(Protocol)


@pytest.mark.parametrize(("block", "physical", "exponent"), [(512, 4096, 3), (4096, 4096, 0)])
def test_config_gives_size_and_topology(rig, block, physical, exponent):
    export = rig.export(
        "null", size=3 << 40, block_size=block, bdev={"physical_block_size": physical}
    )
    config = export.attach(start=False).config()
    assert config.capacity == (3 << 40) // SECTOR
    assert (config.blk_size, config.physical_block_exp) == (block, exponent)
    assert config.min_io_size * block == physical
    assert config.seg_max >= 126
    assert config.num_queues >= 1
    assert min(config.max_discard_seg, config.max_write_zeroes_seg) >= 1
    assert config.write_zeroes_may_unmap
    for name in "max_discard_sectors", "max_write_zeroes_sectors", "discard_sector_alignment":
        assert getattr(config, name) > 0
        assert getattr(config, name) * SECTOR % block == 0, name


def test_config_can_be_read_in_parts_and_at_offset_0x100(rig):
    disk = rig.export().attach(start=False)
    whole = disk.read_config(CONFIG.size)
    assert disk.read_config(4, offset=20) == whole[20:24]
    assert disk.read_config(CONFIG.size, offset=0x100) == whole
    assert disk.read_config(256)[: CONFIG.size] == whole


def test_serial_is_the_bdevs_name_unless_given(rig):
    export = rig.export()
    assert export.attach().serial() == export.name
    assert rig.export(serial="twenty-bytes-exactly").attach().serial() == "twenty-bytes-exactly"


def test_serial_is_cut_to_a_short_buffer(rig):
    disk = rig.export(serial="0123456789").attach()
    assert disk.finish(disk.submit(Op.GET_ID, 0, 4)) == b"0123"


@pytest.mark.parametrize("op", [2, 3, 14, 15, 99, 0xFFFF_FFFF])
def test_unknown_request_is_unsupported(rig, op):
    disk = rig.export().attach()
    request = disk.wait(disk.submit(op, 0, 512))
    assert (request.status, request.data) == (Status.UNSUPP, UNTOUCHED * 512)
    assert disk.read(0, 512) == bytes(512)


@pytest.mark.parametrize(
    ("op", "flags"), [(Op.DISCARD, UNMAP), (Op.DISCARD, 2), (Op.WRITE_ZEROES, 2)]
)
def test_unknown_range_flag_is_unsupported(rig, op, flags):
    disk = rig.export().attach()
    disk.write(0, b"x" * 4096)
    assert disk.wait(disk.submit_range(op, 0, 4096, flags)).status == Status.UNSUPP
    assert disk.read(0, 4096) == b"x" * 4096


def test_used_length_counts_the_bytes_written_to_the_guest(rig):
    disk = rig.export().attach()
    assert disk.wait(disk.submit(Op.READ, 0, 8192)).used_length == 8193
    assert disk.wait(disk.submit(Op.WRITE, 0, bytes(8192))).used_length == 1
    assert disk.wait(disk.submit(Op.FLUSH)).used_length == 1


def test_sectors_are_512_bytes_on_a_disk_of_4k_blocks(rig):
    export = rig.export("aio", block_size=4096)
    disk = export.attach()
    disk.write(8 * SECTOR, b"x" * 4096)
    assert export.image.read_bytes()[: 3 * 4096] == bytes(4096) + b"x" * 4096 + bytes(4096)


@pytest.mark.parametrize("backend", BACKENDS)
def test_request_out_of_range_fails_and_changes_nothing(rig, backend):
    size, last = 256 * KIB, 256 * KIB // SECTOR - 1
    disk = rig.export(backend, size=size).attach()
    content = os.urandom(size)
    disk.write(0, content)
    for sector in last, last + 1, 1 << 32, 1 << 55, (1 << 55) - 1, 1 << 63, (1 << 64) - 1:
        disk.submit(Op.READ, sector * SECTOR, 1024)
        disk.submit(Op.WRITE, sector * SECTOR, bytes(1024))
        disk.submit(Op.DISCARD, 0, RANGE.pack(sector, 2, 0))
        disk.submit(Op.WRITE_ZEROES, 0, RANGE.pack(sector, 2, 0))
        assert [request.status for request in disk.drain()] == [Status.IOERR] * 4, sector
    # The first two come to 0 and 4096 bytes in 32 bits.
    for sectors in 1 << 23, (1 << 23) + 8, (1 << 32) - 1:
        for op in Op.DISCARD, Op.WRITE_ZEROES:
            assert disk.wait(disk.submit(op, 0, RANGE.pack(0, sectors, 0))).status == Status.IOERR
    assert disk.wait(disk.submit(Op.WRITE, 0, bytes(513))).status == Status.IOERR
    assert disk.read(0, size) == content


def test_offsets_past_32_bits_reach_the_right_place(rig):
    export = rig.export("uring", size=3 << 40)
    offset = export.size - 4096
    export.attach().write(offset, b"x" * 4096)
    with export.image.open("rb") as image:
        assert os.pread(image.fileno(), 4096, offset) == b"x" * 4096


@pytest.mark.parametrize("how", [{"readonly": True}, {"bdev": {"readonly": True}}], ids=str)
def test_read_only_disk_refuses_every_change(rig, how):
    export = rig.export("aio", size=64 * KIB, **how)
    content = os.urandom(export.size)
    export.image.write_bytes(content)
    # A driver that ignores the feature bit is refused all the same.
    disk = export.attach(without=Feature.RO)
    assert Feature.RO in disk.offered
    disk.submit(Op.WRITE, 0, bytes(4096))
    disk.submit_range(Op.DISCARD, 0, 4096)
    disk.submit_range(Op.WRITE_ZEROES, 0, 4096)
    disk.submit_range(Op.WRITE_ZEROES, 0, 4096, UNMAP)
    assert [request.status for request in disk.drain()] == [Status.IOERR] * 4
    disk.flush()
    assert disk.read(0, export.size) == export.image.read_bytes() == content


def test_flush_completes_only_when_the_backend_has_flushed(rig):
    export = rig.export("aio", faults=True)
    disk = export.attach()
    export.stall("flush")
    flush = disk.submit(Op.FLUSH)
    disk.write(0, bytes(4096))
    export.wait_in_flight(1)
    assert not disk.reap()
    assert flush.status is None
    export.release()
    disk.finish(flush)


@pytest.mark.parametrize(
    ("io_type", "op", "data"),
    [
        ("read", Op.READ, 512),
        ("write", Op.WRITE, bytes(512)),
        ("flush", Op.FLUSH, b""),
        ("unmap", Op.DISCARD, RANGE.pack(0, 8, 0)),
    ],
    ids=["read", "write", "flush", "discard"],
)
def test_backends_failure_reaches_the_guest(rig, io_type, op, data):
    export = rig.export(faults=True)
    disk = export.attach()
    export.inject(io_type, "failure")
    assert disk.wait(disk.submit(op, 0, data)).status == Status.IOERR
    assert disk.wait(disk.submit(op, 0, data)).status == Status.OK


@pytest.mark.parametrize("backend", FILE_BACKENDS)
def test_discard_and_unmapping_zeroes_give_space_back(rig, backend):
    export = rig.export(backend)
    disk = export.attach()

    def allocated_mib():
        disk.flush()
        return round(export.image.stat().st_blocks * 512 / MIB)

    disk.write(0, b"x" * 4 * MIB)
    assert allocated_mib() == 4
    disk.discard(0, MIB)
    assert allocated_mib() == 3
    disk.write_zeroes(MIB, MIB, unmap=True)
    assert allocated_mib() == 2
    disk.write_zeroes(2 * MIB, MIB)
    assert allocated_mib() == 2
    assert disk.read(MIB, 3 * MIB) == bytes(2 * MIB) + b"x" * MIB
    assert export.image.stat().st_size == export.size


def test_zeroing_takes_as_many_ranges_as_the_config_says(rig):
    disk = rig.export().attach()
    count = disk.config().max_write_zeroes_seg
    ranges = [RANGE.pack(2 * number, 1, 0) for number in range(count + 1)]
    content = b"x" * 2 * SECTOR * len(ranges)
    disk.write(0, content)
    for malformed in b"".join(ranges), ranges[0][:-1], b"":
        assert disk.wait(disk.submit(Op.WRITE_ZEROES, 0, malformed)).status != Status.OK
    assert disk.read(0, len(content)) == content
    disk.finish(disk.submit(Op.WRITE_ZEROES, 0, b"".join(ranges[:count])))
    assert disk.read(0, len(content)) == (bytes(SECTOR) + b"x" * SECTOR) * count + b"x" * 2 * SECTOR


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("seed", "block_size", "without"),
    [(1, 512, 0), (2, 4096, Feature.EVENT_IDX), (3, 512, Feature.INDIRECT_DESC | Feature.FLUSH)],
    ids=["512", "4096-flags", "direct-write-through"],
)
def test_random_requests_match_the_model(rig, backend, seed, block_size, without):
    export = rig.export(backend, size=2 * MIB, block_size=block_size)
    model = compare_with_model(export.attach(3, without=without), seed, 500)
    if backend in FILE_BACKENDS:
        assert export.image.read_bytes() == model
