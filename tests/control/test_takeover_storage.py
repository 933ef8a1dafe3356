"""Storage that is in trouble before or during a takeover loses nothing by it."""

import contextlib
import os
import resource
import subprocess

import pytest

from harness.blk import Disk, Op, RequestFailed
from harness.full import Volume, small_file_system
from harness.memory import GIB, KIB, MIB
from harness.server import TIMEOUT, Server, wait_for
from harness.state import SANITIZED, image
from harness.takeover import Link, refusal


def run(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


@pytest.fixture
def root():
    with small_file_system("ext4") as root:
        yield root


@pytest.fixture
def device(root):
    """A loop device, whose sparse file lies on a file system that a test can fill."""
    path = run("losetup", "--find", "--show", image(Volume(root).image, 4 * MIB))
    yield path
    run("losetup", "--detach", path)


def wait_in_flight(server, name):
    def count():
        (session,) = server.rpc("vhost_get_controllers", name=name)[0]["sessions"]
        return session["inflight_task_cnt"]

    wait_for(count, "the request to be taken")


def test_flush_that_fails_meanwhile_is_not_forgotten(root, device, serve):
    server = serve("--disk", f"a={device}")
    with Disk(server.socket("a")) as disk, open(device, "wb", buffering=0) as cached:
        Volume(root).fill()
        link = Link(server)
        link.hold("described")
        cached.write(b"c" * MIB)
        with pytest.raises(RequestFailed):
            disk.flush()
        with pytest.raises(AssertionError, match="flush-failed"):
            link.hold("sealed")
        link.close()
        assert link.successor.wait(TIMEOUT) == 1
        with pytest.raises(RequestFailed):
            disk.flush()


def test_claim_on_a_shared_device_carries_over(device, serve, workdir):
    server = serve("--disk", f"a={device},shared")
    (workdir / "other").mkdir()
    with Server(workdir / "other", "--disk", f"a={device},shared") as other:
        other.take_over()
        server.take_over()
    with pytest.raises(OSError, match="busy"):
        os.close(os.open(device, os.O_RDONLY | os.O_EXCL))


@pytest.mark.parametrize("trouble", ["frozen", pytest.param("full", marks=pytest.mark.slow)])
def test_write_that_its_file_system_holds_is_named_and_kept(root, serve, trouble):
    volume = Volume(root)
    server = serve("--disk", f"a={image(volume.image)}")
    with Disk(server.socket("a")) as disk:
        with contextlib.ExitStack() as undo:
            if trouble == "frozen":
                run("fsfreeze", "--freeze", root)
                undo.callback(run, "fsfreeze", "--unfreeze", root)
            else:
                volume.fill()
                undo.callback(volume.make_room)
            server.take_over()
            write = disk.submit(Op.WRITE, 0, b"w" * 64 * KIB)
            wait_in_flight(server, "a")
            said = refusal(server)
            assert "disk a: " in said or "bdev a is " in said
        disk.finish(write)
        assert volume.image.read_bytes()[: 64 * KIB] == b"w" * 64 * KIB


@pytest.mark.skipif(SANITIZED, reason="a sanitizer needs more address space")
def test_successor_with_no_room_for_a_ram_disk_gives_up(serve):
    server = serve("--disk", "a=ram:2G")

    def limit():
        resource.setrlimit(resource.RLIMIT_DATA, (2 * GIB, 2 * GIB))

    with Disk(server.socket("a")) as disk:
        disk.write(0, b"a" * 512)
        assert "bdev a: cannot allocate" in refusal(server, preexec_fn=limit)
        assert disk.read(0, 512) == b"a" * 512
