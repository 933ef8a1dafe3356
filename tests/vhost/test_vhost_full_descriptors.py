"""Descriptors that others can fill: a front end's call descriptors, and the standard output."""

import contextlib
import os

import pytest

from harness.blk import Op
from harness.protocol import Message
from harness.server import wait_for

QUEUES = 16


@pytest.mark.parametrize("when", ["before", "after"])
def test_full_call_descriptors_hold_a_reactor_once_at_most(own_rig, when):
    """A write that waits for the watchdog stops its ring, so the rings that go on had none."""
    export = own_rig.export("null", cpumask=hex(1 << min(own_rig.reactors())))
    disk = export.attach(QUEUES)
    with contextlib.ExitStack() as stack:
        for ring in disk.rings:
            fd = os.eventfd(0)
            stack.callback(os.close, fd)
            if when == "before":
                os.eventfd_write(fd, (1 << 64) - 2)
            disk.tell(Message.SET_VRING_CALL, ring.index, [fd])
            disk.connection.barrier()
            if when == "after":
                os.eventfd_read(fd)
                os.eventfd_write(fd, (1 << 64) - 2)
            os.set_blocking(fd, True)
        for ring in disk.rings:
            disk.enable_ring(ring)  # which sends an interrupt
        disk.connection.barrier()
        for ring in disk.rings:
            disk.submit(Op.READ, 0, 512, queue=ring.index)
        served = QUEUES - (when == "after")
        wait_for(lambda: sum(ring.used_idx for ring in disk.rings) >= served, "the requests")
    own_rig.check_neighbour()
    honest = own_rig.export().attach()
    for _ in range(300):  # more than an AIO context holds
        os.eventfd_read(honest.rings[0].call_fd)
        honest.enable_ring(honest.rings[0])
        honest.connection.barrier()


@pytest.mark.parametrize("flags", [[], ["--qemu-version=9.2"]], ids=["asked", "named"])
def test_full_output_holds_up_neither_start_nor_exit(serve, monkeypatch, flags):
    monkeypatch.setenv("FERRULE_QEMU", "false")
    reader, writer = os.pipe2(os.O_NONBLOCK)
    with open(reader, "rb"), open(writer, "wb"):
        os.write(writer, bytes(1 << 20))
        os.set_blocking(writer, True)
        server = serve("--disk=vm=null:1M", *flags, stdout=writer)
        assert server.rpc("vhost_get_controllers")
        server.stop()
