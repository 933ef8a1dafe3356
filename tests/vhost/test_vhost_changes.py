"""Resets, resizes and deletions under a connected guest."""

import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.blk import Op, Status
from harness.memory import KIB, MIB
from harness.model import Workload, compare_with_model
from harness.protocol import (
    BACKEND_CONFIG_CHANGE,
    NEED_REPLY,
    REPLY,
    VERSION,
    Message,
    Protocol,
    ready,
)
from harness.rig import BACKENDS, FILE_BACKENDS
from harness.server import RpcError


def test_guest_reboots_under_load(rig):
    disk = rig.export("uring", delay_us=500).attach(2)
    for seed in range(4):
        workload = Workload(disk, seed, span=256 * KIB)
        workload.run(20)
        workload.fill()
        disk.reset()
    compare_with_model(disk, seed=14, count=50, span=256 * KIB)


def test_device_reset_waits_for_requests_and_stops_the_rings(rig):
    export = rig.export(faults=True)
    disk = export.attach()
    (ring,) = disk.rings
    export.stall()
    disk.submit(Op.WRITE, 0, b"x" * 512)
    export.wait_in_flight(1)
    disk.connection.send(Message.RESET_DEVICE, flags=VERSION | NEED_REPLY)
    assert not ready([disk.connection.sock], 0.05)
    export.release()
    assert disk.connection.reply(Message.RESET_DEVICE)[0] == bytes(8)
    assert [request.status for request in disk.reap()] == [Status.OK]
    ring.reset()
    request = disk.submit(Op.READ, 0, 512)
    rig.wait_asleep()
    assert ring.used_idx == 0
    disk.forget_inflight()
    disk.start()
    assert disk.finish(request) == b"x" * 512


def grow(rig, export, size):
    if export.backend in FILE_BACKENDS:
        os.truncate(export.image, size)
        rig.rpc(f"bdev_{export.backend}_rescan", name=export.name)
    else:
        rig.rpc("bdev_null_resize", name=export.name, new_size=size // MIB)


@pytest.mark.parametrize("backend", ["null", *FILE_BACKENDS])
@pytest.mark.parametrize("without", [0, Protocol.BACKEND_REQ], ids=["channel", "no-channel"])
def test_guest_sees_a_resize(rig, backend, without):
    export = rig.export(backend, size=MIB)
    disk = export.attach(without_protocol=without)
    for size in 2 * MIB, 3 * MIB:
        assert disk.wait(disk.submit(Op.READ, size - 512, 512)).status == Status.IOERR
        grow(rig, export, size)
        if disk.back_channel:
            message, flags, payload, _ = disk.back_channel.receive()
            assert (message, payload) == (BACKEND_CONFIG_CHANGE, b"")
        # QEMU reads the config before it acknowledges the news.
        assert disk.size == size
        if disk.back_channel and flags & NEED_REPLY:
            disk.back_channel.send(message, bytes(8), flags=VERSION | REPLY)
        disk.write(size - 512, bytes(512))


@pytest.mark.parametrize("closed", [False, True], ids=["unread", "closed"])
def test_resize_does_not_wait_for_the_back_channel(rig, closed):
    export = rig.export("null", size=MIB)
    disk = export.attach()
    if closed:
        disk.back_channel.close()
    for size in range(2, 5 if closed else 400):
        grow(rig, export, size * MIB)
        assert disk.size == size * MIB
    disk.read(size * MIB - 512, 512)


@pytest.mark.parametrize("backend", BACKENDS)
def test_deleted_bdev_drains_and_then_gives_errors(rig, backend):
    export = rig.export(backend, faults=True)
    disk = export.attach(2)
    export.stall()
    for number in range(8):
        disk.submit(Op.WRITE, number * 512, b"x" * 512, queue=number % 2)
    export.wait_in_flight(8)
    export.delete_bdev()
    assert [request.status for request in disk.drain()] == [Status.OK] * 8
    if backend in FILE_BACKENDS:
        assert export.image.read_bytes()[:4096] == b"x" * 4096
    for _ in range(2):
        disk.submit(Op.READ, 0, 512)
        disk.submit(Op.WRITE, 0, bytes(512), queue=1)
        disk.submit(Op.FLUSH)
        assert [request.status for request in disk.drain()] == [Status.IOERR] * 3
        disk.reset()


def assert_busy(export):
    with pytest.raises(RpcError, match="Device or resource busy"):
        export.delete_controller()


def test_controller_is_busy_until_its_guest_has_left_and_drained(rig):
    export = rig.export(faults=True)
    disk = export.attach()
    assert_busy(export)
    disk.read(0, 512)
    export.stall()
    disk.submit(Op.READ, 0, 512)
    export.wait_in_flight(1)
    disk.close()
    assert_busy(export)
    export.release()
    export.wait_unused()
    export.delete_controller()
    assert not export.socket.exists()


def test_next_front_end_waits_until_its_predecessor_has_drained(rig):
    export = rig.export(faults=True)
    first = export.attach()
    export.stall("write")
    first.submit(Op.WRITE, 0, b"x" * 512)
    export.wait_in_flight(1)
    first.close()
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(lambda: export.attach().read(0, 512))
        rig.check_neighbour()
        waited = not reading.done()
        export.release()
        assert reading.result() == b"x" * 512
    assert waited


def test_second_live_connection_is_closed(rig):
    export = rig.export()
    disk = export.attach()
    for _ in range(3):
        assert export.connect().ended()
    assert not ready([disk.connection.sock], 0)
    assert disk.read(0, 512) == bytes(512)
    rig.check_neighbour()


@pytest.mark.parametrize("backend", BACKENDS)
def test_teardown_in_every_order_under_load(rig, backend):
    def tear_down(order):
        export = rig.export(backend, size=MIB, delay_us=2000)
        disk = export.attach(2)
        for step in order:
            if disk.connection:
                disk.drain()
                for number in range(32):
                    disk.submit(Op.WRITE, number * 4096, bytes(4096), queue=number % 2)
            if step == "guest":
                disk.disconnect()
            elif step == "bdev":
                export.delete_bdev()
            elif disk.connection:
                assert_busy(export)
            else:
                export.wait_unused()
                export.delete_controller()
        rig.clear()
        assert rig.rpc("bdev_get_bdevs") == rig.rpc("vhost_get_controllers") == []

    before = rig.usage()
    for order in itertools.permutations(["guest", "bdev", "controller"]):
        tear_down(order)
    rig.wait_released(before)
