"""A server that ends with a request stuck in the kernel keeps that image, and nothing else."""

import contextlib
import fcntl
import os
import select
import signal
import socket
import struct
import subprocess
from pathlib import Path

import pytest

from harness.blk import Disk, Op
from harness.memory import KIB, MIB
from harness.protocol import Protocol
from harness.rig import proc_status
from harness.server import TIMEOUT, Server, wait_for

BLOCK = 4 * KIB
SIZE = MIB


def run(*command):
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, timeout=TIMEOUT)


@pytest.fixture
def root(workdir):
    """An ext4 with an image called a."""
    if not os.access("/dev/loop-control", os.W_OK):
        pytest.skip("needs root and loop devices")
    root = workdir / "ext4"
    root.mkdir()
    run("mkfs.ext4", "-q", workdir / "ext4.raw", "16M")
    run("mount", "-o", "loop,noatime", workdir / "ext4.raw", root)
    try:
        (root / "a").write_bytes(bytes(SIZE))
        yield root
    finally:
        run("umount", "--lazy", root)


@contextlib.contextmanager
def frozen(root):
    run("fsfreeze", "--freeze", root)
    try:
        yield
    finally:
        run("fsfreeze", "--unfreeze", root)


def hung_up(disk, timeout):
    watch = select.poll()
    watch.register(disk.connection.sock, select.POLLRDHUP)
    return bool(watch.poll(timeout * 1000))


def write_until_stuck(server, disk, data):
    request = disk.submit(Op.WRITE, 0, data)

    def stuck():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            tasks = Path(f"/proc/{server.pid}/task").iterdir()
            return any(proc_status(task)["State"].startswith("D") for task in tasks)
        return False

    def taken():
        (session,) = server.rpc("vhost_get_controllers", name="stuck")[0]["sessions"]
        return session["inflight_task_cnt"]

    wait_for(lambda: taken() and stuck(), "the write to be stuck")
    return request


def add(server, name, engine, image):
    server.rpc(f"bdev_{engine}_create", name=name, filename=str(image))
    server.rpc("vhost_create_blk_controller", ctrlr=name, dev_name=name)


def start_next(workdir, flags):
    """Tries again as a supervisor does, since nothing says when the last descriptor has closed."""
    try:
        return Server(workdir, *flags)
    except AssertionError as failure:
        if "in use" not in str(failure):
            raise
        return None


@pytest.mark.parametrize(("ending", "engine"), [("SIGKILL", "aio"), ("SIGTERM", "uring")])
def test_stuck_write_keeps_only_its_image(workdir, root, ending, engine):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        metrics = f"--metrics=127.0.0.1:{spare.getsockname()[1]}"
    flags = metrics, f"--state-file={workdir}/state.json"
    image = workdir / "healthy.img"
    image.write_bytes(bytes(SIZE))
    data = os.urandom(BLOCK)
    with contextlib.ExitStack() as stack:
        old = Server(workdir, *flags)
        stack.callback(old.kill)
        add(old, "stuck", engine, root / "a")
        add(old, "healthy", engine, image)
        stuck, healthy = (stack.enter_context(Disk(workdir / n)) for n in ("stuck", "healthy"))
        healthy.write(0, data)
        with frozen(root):
            request = write_until_stuck(old, stuck, data)
            old.process.send_signal(signal.Signals[ending])
            assert hung_up(healthy, TIMEOUT)
            assert hung_up(stuck, TIMEOUT)
            new = stack.enter_context(wait_for(lambda: start_next(workdir, flags), "a start"))
            wait_for(lambda: new.rpc("bdev_get_bdevs"), "the healthy image")
            wait_for(lambda: len(new.rpc("vhost_get_controllers")) == 2, "the sockets")
            healthy.reconnect()
            assert healthy.read(0, BLOCK) == data
            wait_for(lambda: f"dead server (process {old.pid})" in new.log(), "the wait")
            assert [bdev["name"] for bdev in new.rpc("bdev_get_bdevs")] == ["healthy"]
            assert old.process.poll() is None
        stuck.reconnect()
        stuck.finish(request)
        assert stuck.rings[0].used_idx == 1
        assert stuck.read(0, BLOCK) == data


def test_stop_waits_for_a_stuck_write_that_no_server_could_resume(root, serve):
    server = serve()
    add(server, "stuck", "aio", root / "a")
    with Disk(server.socket("stuck"), without_protocol=Protocol.INFLIGHT_SHMFD) as disk:
        with frozen(root):
            request = write_until_stuck(server, disk, os.urandom(BLOCK))
            server.process.terminate()
            assert not hung_up(disk, 0.8)
        disk.finish(request)


def test_dead_reader_is_waited_for(workdir, serve):
    """What a dead server leaves is its lock for reads, without the one that says it is alive."""
    image = workdir / "shared.img"
    image.write_bytes(bytes(SIZE))

    def lock(file, command, kind, start, length):
        request = struct.pack("hhqqi4x", kind, os.SEEK_SET, start, length, 0)
        return struct.unpack("hhqqi4x", fcntl.fcntl(file, command, request))

    with image.open("rb") as file:
        lock(file, fcntl.F_OFD_SETLK, fcntl.F_RDLCK, 2**50 + (12345 << 20), 1)
        server = serve(f"--disk=a={image},ro", f"--disk=b={image},ro")
        wait_for(lambda: "dead server (process 12345)" in server.log(), "the wait")
        assert not server.rpc("bdev_get_bdevs")
    wait_for(lambda: len(server.rpc("bdev_get_bdevs")) == 2, "both readers")
    with image.open("rb") as file:
        _, _, start, _, _ = lock(file, fcntl.F_OFD_GETLK, fcntl.F_WRLCK, 2**50, 2**42)
    assert (start - 2**50) >> 20 == server.pid
