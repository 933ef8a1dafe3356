"""File systems that really freeze or fall silent hold up their own guests, and nothing else."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness import fuse_file
from harness.blk import Disk, Op
from harness.ctl import Ctl
from harness.full import small_file_system
from harness.memory import KIB, MIB
from harness.rig import CPUS, FILE_BACKENDS, proc_status
from harness.server import TIMEOUT, wait_for
from harness.state import health, image

BLOCK = 4 * KIB
SIZE = 4 * MIB
FIRST_REACTOR = f"[{CPUS[0]}]"

pytestmark = pytest.mark.skipif(
    not all(os.access(path, os.W_OK) for path in ("/dev/loop-control", "/dev/fuse")),
    reason="needs root, loop devices and FUSE",
)


def run(*command):
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, timeout=TIMEOUT)


def old_block(offset):
    return offset.to_bytes(8, "little") * (BLOCK // 8)


class Mounts:
    """Each file system has images called a and b."""

    def __init__(self, directory, stack):
        self._directory, self._stack = directory, stack

    def _mount(self, source, name):
        root = self._directory / name
        root.mkdir()
        run("mount", "-o", "loop,noatime", source, root)
        self._stack.callback(run, "umount", "--lazy", root)
        return root

    def _blank(self, name, size):
        image = self._directory / f"{name}.raw"
        image.touch()
        os.truncate(image, size)
        return image

    def local(self, kind):
        image = self._blank(kind, (300 if kind == "xfs" else 32) * MIB)
        run(f"mkfs.{kind}", "-q", image)
        root = self._mount(image, kind)
        for name in "ab":
            with (root / name).open("wb") as file:
                file.write(bytes(SIZE))
                os.fsync(file.fileno())
        return root

    def fuse(self, image=None):
        """Returns the root, and the process that serves it."""
        root = self._directory / "fuse"
        root.mkdir()
        command = [sys.executable, fuse_file.__file__, image or self._blank("fuse", SIZE), root]
        daemon = self._stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
        self._stack.callback(daemon.kill)
        assert daemon.stdout.readline()
        self._stack.callback(run, "umount", "--lazy", root)
        return root, daemon

    def ext4_on_fuse(self):
        """Every other block of image a is a hole, so its extent map fills many blocks."""
        tree = self._directory / "tree"
        tree.mkdir()
        with (tree / "a").open("wb") as file:
            for offset in range(0, SIZE, 2 * BLOCK):
                os.pwrite(file.fileno(), old_block(offset), offset)
            file.truncate(SIZE)
        image = self._blank("inner", 16 * MIB)
        run("mkfs.ext4", "-q", "-b", "1024", "-d", tree, image)
        root, daemon = self.fuse(image)
        return self._mount(root / "inner", "inner"), daemon


@pytest.fixture
def mounts(workdir):
    with contextlib.ExitStack() as stack:
        yield Mounts(workdir, stack)


@pytest.fixture
def rig(mounts, own_rig):
    """It stops before the mounts go."""
    return own_rig


@contextlib.contextmanager
def frozen(root):
    run("fsfreeze", "--freeze", root)
    try:
        yield
    finally:
        run("fsfreeze", "--unfreeze", root)


@contextlib.contextmanager
def silent(daemon):
    daemon.send_signal(signal.SIGSTOP)
    try:
        wait_for(lambda: proc_status(Path(f"/proc/{daemon.pid}"))["State"].startswith("T"))
        yield
    finally:
        daemon.send_signal(signal.SIGCONT)


def export(rig, engine, image):
    return rig.export(engine, bdev={"filename": str(image)}, cpumask=FIRST_REACTOR)


def start_writes(exported, disk, count=8):
    """Returns each request, with its offset and data."""
    blocks = [(number * BLOCK, os.urandom(BLOCK)) for number in range(count)]
    writes = [(disk.submit(Op.WRITE, *block), *block) for block in blocks]
    exported.wait_in_flight(count)
    return writes


def check_writes(disk, writes, image):
    for request, offset, data in writes:
        disk.finish(request)
        assert disk.read(offset, BLOCK) == data == image.read_bytes()[offset : offset + BLOCK]


def stand_ins(rig):
    return [task for task in rig.threads() if task["Name"].startswith("standin")]


def stuck_threads(rig):
    return sum(task["State"].startswith("D") for task in stand_ins(rig))


@pytest.mark.parametrize("engine", FILE_BACKENDS)
@pytest.mark.parametrize("kind", ["ext4", "xfs"])
def test_a_frozen_file_system_holds_a_reactor_once_for_all_its_images(mounts, rig, kind, engine):
    root = mounts.local(kind)
    exports = [export(rig, engine, root / name) for name in "ab"]
    disks = [exported.attach() for exported in exports]
    with frozen(root):
        writes = [start_writes(*pair) for pair in zip(exports, disks, strict=True)]
        rig.check_neighbour()
        assert rig.rpc("bdev_get_iostat")["bdevs"]
        wait_for(lambda: stuck_threads(rig) <= 1, "no more than one thread to be stuck")
        assert not any(disk.reap() for disk in disks)
    for disk, started, name in zip(disks, writes, "ab", strict=True):
        check_writes(disk, started, root / name)


@pytest.mark.parametrize("engine", FILE_BACKENDS)
def test_a_read_that_waits_for_an_extent_map_holds_no_other_disk(mounts, rig, engine):
    root, daemon = mounts.ext4_on_fuse()
    exported = export(rig, engine, root / "a")
    disk = exported.attach()
    offsets = [SIZE // 2, SIZE // 4, SIZE * 3 // 4]
    with silent(daemon):
        reads = []
        for offset in offsets:
            reads.append(disk.submit(Op.READ, offset, BLOCK))
            exported.wait_in_flight(len(reads))
            rig.check_neighbour()
        wait_for(lambda: stuck_threads(rig) <= 1, "no more than one thread to be stuck")
        assert not disk.reap()
    assert [disk.finish(read) for read in reads] == [old_block(offset) for offset in offsets]


def test_a_neighbours_io_uring_request_ends_while_a_call_is_stuck(mounts, rig):
    """Only the thread that submitted it can end it, so that thread must not be the stuck one."""
    slow_root, daemon = mounts.ext4_on_fuse()
    root = mounts.local("ext4")
    neighbour, exported = export(rig, "uring", slow_root / "a"), export(rig, "aio", root / "a")
    neighbour_disk, disk = neighbour.attach(), exported.attach()
    with frozen(root):
        with silent(daemon):
            read = neighbour_disk.submit(Op.READ, 2 * BLOCK, BLOCK)
            neighbour.wait_in_flight(1)
            writes = start_writes(exported, disk)
        assert neighbour_disk.finish(read) == old_block(2 * BLOCK)
    check_writes(disk, writes, root / "a")


def test_stopping_and_deleting_wait_for_the_stuck_call(mounts, rig):
    root = mounts.local("ext4")
    exported = export(rig, "aio", root / "a")
    disk = exported.attach()
    with ThreadPoolExecutor() as pool:
        with frozen(root):
            writes = start_writes(exported, disk)
            calls = [pool.submit(disk.stop), pool.submit(exported.delete_bdev)]
            for _ in range(3):
                rig.check_neighbour()
            assert not calls[0].done()
            assert not disk.reap()
        for call in calls:
            call.result()
    assert len(disk.reap()) == len(writes)
    for request, offset, data in writes:
        assert disk.finish(request) == b""
        assert (root / "a").read_bytes()[offset : offset + BLOCK] == data


def test_a_batch_of_first_writes_that_is_stuck_holds_only_its_own_disk(mounts, rig):
    """After a long run of writes into holes, the next go to a worker without being tried."""
    root = mounts.local("ext4")
    image = root / "sparse"
    image.touch()
    os.truncate(image, SIZE)
    exported = export(rig, "aio", image)
    disk = exported.attach()
    for number in range(100, 164):
        disk.write(number * BLOCK, old_block(number))
    with ThreadPoolExecutor() as pool:
        with frozen(root):
            writes = start_writes(exported, disk)
            read = disk.submit(Op.READ, 100 * BLOCK, BLOCK)
            assert disk.finish(read) == old_block(100)
            stop = pool.submit(disk.stop)
            rig.check_neighbour()
            assert not stop.done()
            assert not stuck_threads(rig)
        stop.result()
    for request, offset, data in writes:
        assert disk.finish(request) == b""
        assert image.read_bytes()[offset : offset + BLOCK] == data


def test_sigterm_completes_no_write_that_is_stuck(mounts, rig):
    root = mounts.local("ext4")
    exported = export(rig, "aio", root / "a")
    disk = exported.attach()
    with frozen(root):
        writes = start_writes(exported, disk)
        rig.server.process.terminate()
        wait_for(lambda: not rig.server.rpc_path.exists(), "the server to begin its stop")
        assert not disk.reap()
    assert rig.server.process.wait(TIMEOUT) == 0
    disk.reap()
    for request, offset, data in writes:
        assert request.status is None or (root / "a").read_bytes()[offset : offset + BLOCK] == data


def test_a_stall_is_reported_until_it_ends_and_then_all_is_as_before(mounts, rig):
    root, (fuse_root, daemon) = mounts.local("ext4"), mounts.fuse()
    images = [root / "a", root / "b", fuse_root / "a"]
    exports = [export(rig, *pair) for pair in zip(["aio", "uring", "aio"], images, strict=True)]
    disks = [exported.attach() for exported in exports]

    def logged(state):
        log = rig.server.log()
        return all(f"bdev {exported.name}: {state}" in log for exported in exports[:2])

    with frozen(root), silent(daemon):
        writes = [start_writes(*pair) for pair in zip(exports, disks, strict=True)]
        rig.check_neighbour()
        wait_for(lambda: logged("stalled"), "the reports")
        assert "fsfreeze -u" in rig.server.log()
        wait_for(lambda: f"bdev {exports[2].name}: s" in rig.server.log(), "stalled or silent")
        listed = {disk["name"]: disk for disk in Ctl(rig.server.rpc_path).json("list")}
        for disk in (listed[exported.name] for exported in exports[:2]):
            assert disk["health"] == "stalled"
            assert "fsfreeze -u" in disk["remedy"]
    for started in zip(disks, writes, images, strict=True):
        check_writes(*started)
    wait_for(lambda: logged("no longer stalled"), "the reports to end")

    def engine_is_used():
        """Reads through libaio do not show in this count, and those of workers do."""
        calls = read_calls()
        for _ in range(50):
            disks[0].read(0, BLOCK)
        return read_calls() - calls < 25

    def read_calls():
        return int((rig.proc / "io").read_text().partition("syscr:")[2].split()[0])

    wait_for(engine_is_used, "the engine to be used again")

    def wake_ups():
        return sum(int(task["voluntary_ctxt_switches"]) for task in stand_ins(rig))

    def stand_ins_sleep():
        before = wake_ups()
        time.sleep(0.1)
        return wake_ups() == before

    wait_for(stand_ins_sleep, "the stand-ins to sleep")


@pytest.mark.slow
def test_a_stuck_batch_of_writes_is_reported_though_reads_go_on(serve):
    with small_file_system("ext4") as root:
        server = serve(f"--disk=vm={image(root / 'image', 16 * MIB)}")
        with Disk(server.socket("vm")) as disk:
            data = os.urandom(4096)
            # After so many writes into holes, the next goes straight to a worker's batch.
            for number in range(70):
                disk.write(number * 65536, data)
            with frozen(root):
                write = disk.submit(Op.WRITE, 8 * MIB, data)

                def is_reported():
                    assert disk.read(0, len(data)) == data
                    return health(server)["state"] == "stalled"

                wait_for(is_reported, "the stall to be reported")
            disk.finish(write)
        server.stop()
