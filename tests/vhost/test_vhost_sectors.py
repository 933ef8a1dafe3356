"""Requests of 512 bytes on disks of larger blocks, and ranges longer than the disk advises."""

import os
import random
import time

import pytest

from harness.blk import SECTOR, Disk, Op, Status
from harness.memory import KIB, MIB
from harness.model import Workload, assert_same
from harness.protocol import Feature
from harness.rig import FILE_BACKENDS
from harness.server import wait_for

GIB = 1024 * MIB


def sector_workload(disk, seed, span=256 * KIB, **options):
    """The span is so small that requests in flight often share a block."""
    workload = Workload(disk, seed, span=span, **options)
    workload.block = SECTOR
    return workload


def sectors(letters):
    return b"".join(bytes([letter]) * SECTOR for letter in letters)


@pytest.mark.parametrize(
    ("backend", "block", "queues", "options"),
    [
        ("malloc", 4096, 1, {}),
        ("aio", 4096, 3, {}),
        ("uring", 65536, 3, {}),
        ("uring", 4096, 3, {"delay_us": 200}),
    ],
)
def test_sector_requests_match_the_model(rig, backend, block, queues, options):
    export = rig.export(backend, size=256 * KIB, block_size=block, **options)
    workload = sector_workload(export.attach(queues), seed=block)
    workload.run(600)
    model = workload.finish()
    if backend in FILE_BACKENDS:
        assert_same(export.image.read_bytes(), model, "the image")


def test_guest_that_takes_neither_block_size_nor_flush_writes_sectors(rig):
    export = rig.export("uring", block_size=4096, faults=True)
    disk = export.attach(without=Feature.BLK_SIZE | Feature.FLUSH)
    disk.write(0, sectors(b"aaaaaaaaaa"))
    disk.write(7 * SECTOR, sectors(b"bb"))
    disk.write_zeroes(SECTOR, SECTOR)
    assert export.image.read_bytes()[: 11 * SECTOR] == sectors(b"a\0aaaaabba\0")
    assert disk.read(6 * SECTOR, 4 * SECTOR) == sectors(b"abba")
    export.inject("write", "failure")
    assert disk.wait(disk.submit(Op.WRITE, 0, sectors(b"c"))).status == Status.IOERR
    assert disk.read(0, SECTOR) == sectors(b"a")


def test_error_layer_corrupts_one_byte_of_a_partial_write(rig):
    export = rig.export("aio", block_size=4096, faults=True)
    fault = {"io_type": "write", "error_type": "corrupt_data", "corrupt_offset": 513}
    rig.rpc("bdev_error_inject_error", name=export.top, corrupt_value=3, **fault)
    export.attach().write(SECTOR, sectors(b"aa"))
    expected = sectors(b"\0a") + b"ab" + b"a" * 510 + sectors(bytes(7))
    assert export.image.read_bytes()[: len(expected)] == expected


def test_two_exports_of_one_bdev_share_blocks(rig):
    export = rig.export("aio", block_size=4096, delay_us=1000)
    rig.rpc("vhost_create_blk_controller", ctrlr="twin", dev_name=export.top)
    data = os.urandom(64 * SECTOR)
    with Disk(rig.server.socket("twin"), 2) as twin:
        disks = export.attach(2), twin
        for number in range(64):
            sector = data[number * SECTOR :][:SECTOR]
            disks[number % 2].submit(Op.WRITE, number * SECTOR, sector, queue=number // 2 % 2)
        assert [request.status for disk in disks for request in disk.drain()] == [Status.OK] * 64
    wait_for(lambda: not rig.rpc("vhost_get_controllers", name="twin")[0]["sessions"])
    rig.rpc("vhost_delete_controller", ctrlr="twin")
    assert_same(export.image.read_bytes()[: len(data)], data, "the image")


@pytest.mark.parametrize("layer", ["passthru", "error"])
def test_exports_of_two_layers_on_one_bdev_share_blocks(own_rig, layer):
    export = own_rig.export("aio", block_size=4096, delay_us=1000)
    if layer == "passthru":
        own_rig.rpc("bdev_passthru_create", base_bdev_name=export.name, name=f"EE_{export.name}")
    else:
        own_rig.rpc("bdev_error_create", base_name=export.name)
    own_rig.rpc("vhost_create_blk_controller", ctrlr="twin", dev_name=f"EE_{export.name}")
    data = os.urandom(64 * SECTOR)
    with Disk(own_rig.server.socket("twin")) as twin:
        disks = export.attach(), twin
        for number in range(64):
            disks[number % 2].submit(Op.WRITE, number * SECTOR, data[number * SECTOR :][:SECTOR])
        assert [request.status for disk in disks for request in disk.drain()] == [Status.OK] * 64
    assert_same(export.image.read_bytes()[: len(data)], data, "the image")


def test_stalled_partial_write_delays_no_other_disk_and_ends_with_its_bdev(rig):
    export = rig.export("aio", block_size=4096, faults=True)
    disk = export.attach(2)
    export.stall("write")
    for number, letter in enumerate(b"abcd"):
        disk.submit(Op.WRITE, number * SECTOR, bytes([letter]) * SECTOR, queue=number % 2)
    export.wait_in_flight(4)
    rig.check_neighbour()
    export.delete_bdev()
    assert [request.status for request in disk.drain()] == [Status.OK] * 4
    assert export.image.read_bytes()[: 5 * SECTOR] == sectors(b"abcd\0")


@pytest.mark.parametrize("stalled", ["read", "write"])
def test_kill_in_the_middle_of_a_read_modify_write(own_rig, stalled):
    export = own_rig.export("uring", block_size=4096, faults=True, split=True)
    disk = export.attach(2)
    disk.write(0, sectors(b"aaaaaaaa"))
    disk.write(SECTOR, sectors(b"b"))
    export.stall(stalled)
    disk.submit(Op.WRITE, 2 * SECTOR, sectors(b"c"), queue=1)
    disk.submit_range(Op.WRITE_ZEROES, 3 * SECTOR, SECTOR, queue=0)
    export.wait_in_flight(2)
    own_rig.server.kill()
    assert export.image.read_bytes()[:4096] == sectors(b"abaaaaaa")
    disk.submit(Op.WRITE, 4 * SECTOR, sectors(b"d"), queue=0)
    own_rig.start()
    disk.reconnect()
    assert [request.status for request in disk.drain()] == [Status.OK] * 3
    assert export.image.read_bytes()[:4096] == sectors(b"abc\0daaa")


def test_sector_writes_survive_kills_at_random_instants(own_rig):
    rng = random.Random(4)
    exports = [own_rig.export(name, size=256 * KIB, block_size=4096) for name in FILE_BACKENDS]
    workloads = [sector_workload(export.attach(3), rng.getrandbits(32)) for export in exports]
    for _ in range(10):
        for workload in workloads:
            workload.run(30)
        for workload in workloads:
            workload.fill()
        time.sleep(10 ** rng.uniform(-5, -3))
        own_rig.server.kill()
        own_rig.start()
        for workload in workloads:
            workload.disk.reconnect()
    for export, workload in zip(exports, workloads, strict=True):
        assert_same(workload.finish(), export.image.read_bytes(), "the image")


@pytest.mark.parametrize("op", [Op.DISCARD, Op.WRITE_ZEROES])
def test_range_of_eight_gib_is_served(rig, op):
    """Windows sends these to a disk of 4096-byte blocks."""
    export = rig.export("uring", size=9 * GIB, block_size=4096)
    disk = export.attach()
    start, length = 4096, 8 * GIB
    inside = [start, start + GIB, start + 5 * GIB - 4096, start + length - 4096]
    outside = [0, start + length]
    for offset in inside + outside:
        disk.write(offset, b"x" * 4096)
    if op == Op.DISCARD:
        disk.discard(start, length)
    else:
        disk.write_zeroes(start, length, unmap=True)
    assert {disk.read(offset, 4096) for offset in inside} == {bytes(4096)}
    assert {disk.read(offset, 4096) for offset in outside} == {b"x" * 4096}


def test_longest_range_holds_up_no_other_request(rig):
    export = rig.export("null", size=4096 * GIB, block_size=4096, faults=True)
    disk = export.attach()
    export.stall("unmap")
    discard = disk.submit_range(Op.DISCARD, 0, ((1 << 32) - 1) * SECTOR)
    export.wait_in_flight(1)
    rig.check_neighbour()
    disk.read(SECTOR, SECTOR)
    assert discard.status is None
    export.release()
    disk.finish(discard)


def late_block_marks(disk):
    return [disk.inflight[queue].header.features >> 63 for queue in range(len(disk.rings))]


def test_every_running_queue_is_marked_before_a_block_is_written_back(rig):
    """The mark makes the next server hold writes, so whole blocks and clean stops leave none."""
    export = rig.export("malloc", block_size=4096, faults=True)
    rig.rpc("vhost_create_blk_controller", ctrlr="twin", dev_name=export.top)
    disk = export.attach(2)
    with Disk(rig.server.socket("twin"), 3) as twin:
        disk.write(0, sectors(b"aaaaaaaa"))
        disk.read(SECTOR, SECTOR)
        assert late_block_marks(disk) + late_block_marks(twin) == [0] * 5
        disk.write(SECTOR, sectors(b"b"))
        assert late_block_marks(disk) + late_block_marks(twin) == [1] * 5
        twin.stop()
        assert late_block_marks(disk) + late_block_marks(twin) == [1, 1, 0, 0, 0]
        twin.start()
        assert late_block_marks(twin) == [1] * 3
    wait_for(lambda: not rig.rpc("vhost_get_controllers", name="twin")[0]["sessions"])
    rig.rpc("vhost_delete_controller", ctrlr="twin")
