"""Images that are truncated, replaced or deleted under the server, and who then gets what."""

import contextlib
import fcntl
import os
import random
import shutil
import struct
import subprocess
import time
from pathlib import Path

import pytest

from harness.blk import Disk, Op, Status
from harness.ctl import Ctl
from harness.memory import MIB
from harness.protocol import Protocol
from harness.server import wait_for
from harness.state import STATE, cause, disks, health, image, leave, saved_state, settle

OLD, NEW = b"o" * 4096, b"n" * 4096
FLAG = "--disk=vm=vm.img"
NO_INFLIGHT = {"without_protocol": Protocol.INFLIGHT_SHMFD}


@pytest.fixture
def attach():
    with contextlib.ExitStack() as guests:
        yield lambda socket, **options: guests.enter_context(Disk(socket, **options))


@pytest.fixture
def path(workdir):
    return image(workdir / "vm.img", 4 * MIB, OLD)


def substitute(path, size=4 * MIB):
    image(path.with_name("snapshot.img"), size, NEW).rename(path)


def status(disk, op, offset, data):
    return disk.wait(disk.submit(op, offset, data)).status


def waiting_read(server, disk, why, name="vm"):
    """Returns a read that is shown to wait, for this reason."""
    request = disk.submit(Op.READ, 0, 4096)
    wait_for(lambda: why in (disks(server)[name]["cause"] or ""), "the guest to be kept waiting")
    assert disks(server)[name]["state"] == "waiting"
    assert disk.reap() == []
    return request


def crash(server):
    if server.rpc("ferrule_state_get")["file"]:
        server.rpc("ferrule_state_sync")
    server.kill()


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, for a time namespace")
def test_checks_go_on_where_the_cycle_counter_is_far_from_the_kernels_clock(serve, attach, path):
    """As after a suspend, or months of drift."""
    behind = f"--monotonic={1 - int(time.monotonic())}"
    server = serve(FLAG, prefix=["unshare", "--time", behind, "--fork", "--kill-child"])
    disk = attach(server.socket("vm"))
    disk.read(0, 512)
    for logged in "deleted", "replaced":
        path.unlink() if path.exists() else substitute(path)
        wait_for(lambda word=logged: word in server.log(), "the change to be noticed", 20)
    server.kill()


# ---- Truncation ----


@pytest.mark.parametrize("engine", ["aio", "uring"])
def test_write_past_a_cut_fails_and_leaves_no_hole(serve, attach, path, engine):
    server = serve(f"{FLAG},engine={engine}")
    disk = attach(server.socket("vm"))
    disk.write(2 * MIB, OLD)
    os.truncate(path, MIB)
    assert status(disk, Op.WRITE, 3 * MIB, NEW) == Status.IOERR
    assert path.stat().st_size == MIB
    assert status(disk, Op.READ, 2 * MIB, 4096) == Status.IOERR
    disk.write(MIB - 4096, NEW)
    assert disk.read(0, 4096) + disk.read(MIB - 4096, 4096) == OLD + NEW
    assert "cut to 1048576 bytes" in health(server)["cause"]

    assert "truncated" in cause(server, "ferrule_disk_resize", name="vm", size="4M")
    os.truncate(path, 4 * MIB)
    assert "truncated" in cause(server, "ferrule_disk_resize", name="vm")
    assert status(disk, Op.READ, 2 * MIB, 4096) == Status.IOERR
    assert disk.read(0, 4096) == OLD


def test_cut_under_load_never_reads_as_zeroes(serve, attach, path):
    server = serve(FLAG)
    disk = attach(server.socket("vm"))
    for seed in range(3):
        rng = random.Random(seed)
        offsets = range(0, 4 * MIB, 128 * 1024)
        path.write_bytes(OLD * 1024)
        disk.reset()
        assert disk.read(4 * MIB - 4096, 4096) == OLD
        for offset in rng.sample(offsets, 24):
            disk.submit(Op.WRITE, offset, OLD)
        os.truncate(path, rng.choice(offsets))
        disk.drain()
        for offset in offsets:
            request = disk.wait(disk.submit(Op.READ, offset + 4096, 4096))
            assert request.status == Status.IOERR or request.data == OLD, seed


def test_copy_over_an_image_fails_its_guest_and_serves_the_next(serve, attach, path):
    server = serve(FLAG)
    disk = attach(server.socket("vm"))
    with path.open("wb", buffering=0) as copy:
        copy.write(NEW * 256)
        assert health(server)["state"] == "truncated"
        copy.write(NEW * 768)
    assert "truncated and then written" in health(server)["cause"]
    assert status(disk, Op.READ, 0, 4096) == Status.IOERR
    disk.reset()
    assert disk.read(0, 4096) == NEW
    assert health(server)["state"] == "ok"


def copy_over(server, path):
    with path.open("wb", buffering=0) as copy:
        assert health(server)["state"] == "truncated"
        copy.write(NEW * 1024)


def test_saved_guest_waits_until_a_copy_over_its_image_is_accepted(serve, attach, path):
    server = settle(serve(FLAG))
    copy_over(server, path)
    disk = attach(server.socket("vm"), start=False)
    disk.rings[0].reset(7)
    disk.prepare()
    disk.start_ring(disk.rings[0])
    request = waiting_read(server, disk, "copied over")
    server.rpc("ferrule_disk_accept", name="vm")
    assert disk.finish(request) == NEW


@pytest.mark.parametrize("readonly", [False, True])
def test_guests_that_reboot_in_turn_get_a_copy_over_their_image(serve, attach, path, readonly):
    server = serve()
    server.rpc("bdev_aio_create", name="vm", filename=str(path), readonly=readonly)
    for name in server.rpc("bdev_split_create", base_bdev="vm", split_count=2):
        server.rpc("vhost_create_blk_controller", ctrlr=name, dev_name=name)
    first, second = attach(server.socket("vmp0")), attach(server.socket("vmp1"))
    assert first.read(0, 4096) + second.read(0, 4096) == OLD + bytes(4096)
    copy_over(server, path)
    first.reset()
    request = waiting_read(server, first, "another guest", "vmp0")
    second.reset()
    assert first.finish(request) == second.read(0, 4096) == NEW


def test_shrinking_on_purpose_is_taken_up_by_a_resize(serve, attach, path):
    server = serve(FLAG)
    disk = attach(server.socket("vm"))
    os.truncate(path, MIB)
    assert health(server)["state"] == "truncated"
    server.rpc("ferrule_disk_resize", name="vm")
    assert (health(server)["state"], disk.size) == ("ok", MIB)
    disk.reconnect()
    server.rpc("ferrule_disk_resize", name="vm", size="2M")
    assert disk.read(MIB, 4096) == bytes(4096)


@pytest.mark.parametrize("when", ["up", "down"])
def test_cut_is_remembered_over_a_restart(serve, attach, path, when):
    server = serve(FLAG, STATE)
    disk = attach(server.socket("vm"))
    disk.write(2 * MIB, OLD)
    if when == "down":
        crash(server)
    os.truncate(path, MIB)
    if when == "down":
        server = settle(serve(FLAG, STATE))
    assert health(server)["state"] == "truncated"
    crash(server)
    os.truncate(path, 4 * MIB)
    server = serve(FLAG, STATE)
    disk.reconnect()
    assert disk.read(0, 4096) == OLD
    assert status(disk, Op.READ, 2 * MIB, 4096) == Status.IOERR


def test_cut_keeps_its_guest_waiting_after_a_restart_with_no_state_file(serve, attach, path):
    server = serve(FLAG)
    disk = attach(server.socket("vm"))
    os.truncate(path, MIB)
    assert health(server)["state"] == "truncated"
    disk.connection.barrier()
    assert disk.read(0, 4096) == OLD
    crash(server)
    os.truncate(path, 4 * MIB)
    server = serve(FLAG)
    disk.reconnect()
    waiting_read(server, disk, "was truncated")


# ---- Replacement and deletion ----


def test_each_change_is_logged_unasked_and_fails_the_doctor(serve, workdir):
    changes = {
        "replaced": substitute,
        "deleted": os.unlink,
        "truncated": lambda path: os.truncate(path, 4096),
    }
    server = serve(*(f"--disk={name}={image(workdir / f'{name}.img')}" for name in changes))
    settle(server)
    for name, change in changes.items():
        change(workdir / f"{name}.img")
    wait_for(lambda: all(f"bdev {name}: {name}: " in server.log() for name in changes))
    doctor = Ctl(server.rpc_path).attempt("doctor")
    assert doctor.returncode == 1
    assert [name for name in changes if f"disk {name}: {name}: " not in doctor.stdout] == []
    rescue = Path(health(server, "deleted")["cause"].split()[-1])
    assert len(rescue.read_bytes()) == MIB


def test_running_guest_keeps_its_image_and_a_fresh_one_gets_the_new(serve, attach, path):
    server = serve(FLAG)
    server.rpc("bdev_set_qos_limit", name="vm", rw_ios_per_sec=50000)
    disk = attach(server.socket("vm"))
    assert disk.read(0, 4096) == OLD
    substitute(path, 8 * MIB)
    disk.stop()
    disk.start()
    assert disk.read(0, 4096) == OLD
    disk.reconnect()
    assert disk.read(0, 4096) == OLD
    disk.reset()
    assert (disk.read(0, 4096), disk.size) == (NEW, 8 * MIB)
    [bdev] = server.rpc("bdev_get_bdevs")
    assert bdev["assigned_rate_limits"]["rw_ios_per_sec"] == 50000
    assert health(server)["state"] == "ok"


@pytest.mark.parametrize(
    ("flags", "options"),
    [([STATE], {}), ([STATE], NO_INFLIGHT), ([], {})],
    ids=["both", "state-file", "inflight-area"],
)
def test_restart_never_swaps_the_image_under_a_guest(serve, attach, path, flags, options):
    server = serve(FLAG, *flags)
    disk = attach(server.socket("vm"), **options)
    assert disk.read(0, 4096) == OLD
    kept = path.rename(path.with_name("kept.img"))
    substitute(path)
    crash(server)
    server = serve(FLAG, *flags)
    disk.reconnect()
    request = waiting_read(server, disk, "not the one that the guest runs on")
    kept.rename(path)
    assert disk.finish(request) == OLD

    substitute(path)
    crash(server)
    server = serve(FLAG, *flags)
    assert attach(server.socket("vm"), **options).read(0, 4096) == NEW


def test_waiting_guest_fails_the_doctor_until_the_operator_accepts_a_copy(serve, attach, path):
    server = serve(STATE)
    server.rpc("ferrule_disk_add", disk="vm=vm.img")
    disk = attach(server.socket("vm"))
    disk.write(0, OLD)
    assert "no guest waits" in cause(server, "ferrule_disk_accept", name="vm")
    crash(server)
    os.rename(shutil.copy(path, path.with_name("copy.img")), path)
    server = serve(STATE)
    disk.reconnect()
    request = waiting_read(server, disk, "ferrulectl accept")
    doctor = Ctl(server.rpc_path).attempt("doctor")
    assert (doctor.returncode, "ferrulectl accept" in doctor.stdout) == (1, True)
    Ctl(server.rpc_path)("accept", "vm")
    assert disk.finish(request) == OLD


def test_guest_that_returns_after_a_fresh_one_does_not_get_its_image(serve, attach, path):
    server = serve(FLAG)
    first = attach(server.socket("vm"))
    first.write(0, OLD)
    leave(server, first)
    substitute(path)
    second = attach(server.socket("vm"))
    assert second.read(0, 4096) == NEW
    leave(server, second)
    first.reconnect()
    waiting_read(server, first, "not the one that the guest runs on")


def test_migrated_guest_is_not_fresh_though_its_first_ring_is_unused(serve, attach, path):
    server = settle(serve(FLAG))
    substitute(path)
    disk = attach(server.socket("vm"), queues=2, start=False)
    disk.rings[1].reset(7)
    disk.prepare()
    disk.connection.acks = False
    for ring in disk.rings:
        disk.start_ring(ring)
    waiting_read(server, disk, "has run before")


def test_fresh_guest_waits_for_a_deleted_image_to_be_restored(serve, attach, path):
    server = settle(serve(FLAG))
    path.unlink()
    disk = attach(server.socket("vm"))
    request = waiting_read(server, disk, "no longer at its path")
    substitute(path)
    assert disk.finish(request) == NEW


def test_split_image_is_opened_again_once_no_guest_runs_on_it(serve, attach, path):
    server = serve()
    server.rpc("bdev_aio_create", name="vm", filename=str(path))
    for name in server.rpc("bdev_split_create", base_bdev="vm", split_count=2):
        server.rpc("vhost_create_blk_controller", ctrlr=name, dev_name=name)
    running = attach(server.socket("vmp1"))
    running.write(0, OLD)
    substitute(path)
    fresh = attach(server.socket("vmp0"))
    request = waiting_read(server, fresh, "another guest", "vmp0")
    assert running.read(0, 4096) == OLD
    running.disconnect()
    assert fresh.finish(request) == NEW


# ---- What is the same image ----


def run(*command):
    environment = os.environ | {"PATH": os.environ["PATH"] + ":/sbin"}
    words = [str(word) for word in command]
    done = subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True, env=environment)
    return done.stdout.strip()


@contextlib.contextmanager
def loop_device(backing):
    if not os.access("/dev/loop-control", os.W_OK):
        pytest.skip("it needs loop devices")
    device = run("losetup", "--find", "--show", backing)
    try:
        yield device
    finally:
        run("losetup", "--detach", device)


@contextlib.contextmanager
def mounted(kind, device, directory):
    """An overlay lies on an ext4 file system."""
    with contextlib.ExitStack() as mounts:
        base = directory.with_name("base") if kind == "overlay" else directory
        base.mkdir(exist_ok=True)
        run("mount", device, base)
        mounts.callback(run, "umount", "--lazy", base)
        if kind == "overlay":
            layers = [base / name for name in ("lower", "upper", "work")]
            for layer in *layers, directory:
                layer.mkdir(exist_ok=True)
            options = ",".join(f"{layer.name}dir={layer}" for layer in layers)
            run("mount", "-t", "overlay", "-o", options, "overlay", directory)
            mounts.callback(run, "umount", "--lazy", directory)
        yield


@pytest.mark.parametrize("kind", ["ext4", "xfs", "btrfs", "overlay"])
def test_image_is_the_same_after_a_remount_and_not_in_a_reused_inode(serve, attach, workdir, kind):
    path, backing = workdir / "mnt/vm.img", image(workdir / "drive", 300 * MIB)
    flags = f"--disk=vm={path}", STATE
    with loop_device(backing) as first, loop_device(backing) as second:
        run(f"mkfs.{'ext4' if kind == 'overlay' else kind}", "-q", first)
        with mounted(kind, first, path.parent):
            image(path, MIB, OLD)
            server = serve(*flags)
            disk = attach(server.socket("vm"))
            assert disk.read(0, 4096) == OLD
            server.stop()
        with mounted(kind, second, path.parent):
            server = serve(*flags)
            disk.reconnect()
            assert disk.read(0, 4096) == OLD
            server.stop()
            path.unlink()
            image(path, MIB, NEW)
            server = serve(*flags)
            disk.reconnect()
            waiting_read(server, disk, "not the one that the guest runs on")
            disk.reset()
            disk.write(MIB // 2, NEW)
            os.truncate(path, 4096)  # no file system may let the engine grow it
            assert status(disk, Op.WRITE, MIB // 2, NEW) == Status.IOERR
            assert (disk.read(0, 4096), path.stat().st_size) == (NEW, 4096)
            server.stop()


def test_btrfs_snapshot_of_the_directory_is_another_image(serve, attach, workdir):
    live, snapshot = workdir / "mnt/live", workdir / "mnt/snapshot"
    with loop_device(image(workdir / "drive", 300 * MIB)) as device:
        run("mkfs.btrfs", "-q", device)
        with mounted("btrfs", device, live.parent):
            run("btrfs", "subvolume", "create", live)
            flag = f"--disk=vm={image(live / 'vm.img', MIB, OLD)}"
            run("btrfs", "subvolume", "snapshot", live, snapshot)
            server = serve(flag)
            disk = attach(server.socket("vm"))
            disk.write(0, NEW)
            live.rename(live.with_name("broken"))
            snapshot.rename(live)
            assert health(server)["state"] == "replaced"
            server.stop()
            server = serve(flag)
            disk.reconnect()
            waiting_read(server, disk, "not the one that the guest runs on")
            server.stop()


def test_block_device_is_known_by_its_storage_and_not_its_number(serve, attach, workdir, path):
    link, other = workdir / "link", image(workdir / "other.img", 4 * MIB, NEW)

    def point(device):
        link.unlink(missing_ok=True)
        link.symlink_to(device)

    with loop_device(path) as first, loop_device(path) as second, loop_device(other) as third:
        point(first)
        server = serve("--disk=vm=link", STATE)
        disk = attach(server.socket("vm"))
        assert disk.read(0, 4096) == OLD
        point(third)
        assert health(server)["state"] == "replaced"
        server.stop()
        server = serve("--disk=vm=link", STATE)
        disk.reconnect()
        request = waiting_read(server, disk, "not the one that the guest runs on")
        point(second)
        assert disk.finish(request) == OLD

        os.truncate(path, MIB)
        run("losetup", "--set-capacity", second)
        assert status(disk, Op.WRITE, 2 * MIB, NEW) == Status.IOERR
        assert health(server)["state"] == "truncated"
        server.stop()
    assert saved_state(workdir)["objects"]["bdev"]["vm"]["image"]["cut"] == MIB


def set_loop_offset(device, offset):
    get_status, set_status, info = 0x4C05, 0x4C04, bytearray(232)  # see linux/loop.h
    with Path(device).open("rb") as file:
        fcntl.ioctl(file, get_status, info)
        struct.pack_into("Q", info, 24, offset)
        fcntl.ioctl(file, set_status, info)


def test_device_that_had_no_size_for_a_while_serves_again(serve, attach, path):
    with loop_device(path) as device:
        server = serve(f"--disk=vm={device}")
        disk = attach(server.socket("vm"))
        assert disk.read(0, 4096) == OLD
        set_loop_offset(device, 4 * MIB)
        assert health(server)["state"] == "truncated"
        assert status(disk, Op.READ, 0, 4096) == Status.IOERR
        assert status(disk, Op.WRITE, 0, NEW) == Status.IOERR
        set_loop_offset(device, 0)
        assert disk.read(0, 4096) == OLD
        assert health(server)["state"] == "ok"
        server.stop()
