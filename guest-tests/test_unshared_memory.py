"""QEMU says nothing of memory that is not shared, so the server does. The firmware is the guest."""

import contextlib

import pytest

from harness.server import Server, wait_for
from lab.guest import vhost_disk
from lab.qemu import Qemu

COMPLAINT = "disk vm: the guest's memory is not shared"


def backend(kind, share):
    options = f"memory-backend-{kind},id=mem,size=128M,share={share}"
    return ["-object", options, "-machine", "memory-backend=mem"]


@contextlib.contextmanager
def firmware(folder, memory):
    with Server(folder, "--disk=vm=ram:1M") as server:
        arguments = ["-m", "128M", *memory, *vhost_disk(server.socket("vm"), "vm")]
        qemu = Qemu(arguments, folder / "qemu.log")
        try:
            yield server
        finally:
            qemu.stop()


@pytest.mark.parametrize(
    "memory",
    [[], backend("memfd", "off"), backend("file,mem-path=/dev/shm", "off")],
    ids=["default", "private memfd", "private file"],
)
def test_memory_that_is_not_shared_is_logged_with_the_remedy(folder, memory):
    with firmware(folder, memory) as server:
        wait_for(lambda: COMPLAINT in server.log(), "the complaint")
        assert "share=on" in server.log().partition(COMPLAINT)[2]


def test_the_remedy_works(folder):
    with firmware(folder, backend("memfd", "on")) as server:
        wait_for(lambda: server.rpc("bdev_get_iostat")["bdevs"][0]["num_read_ops"], "a read")
    assert COMPLAINT not in server.log()
