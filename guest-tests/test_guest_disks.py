"""What Linux sees of each kind of disk. One guest with two vCPUs serves every test."""

import hashlib
import random

import pytest

from harness.server import Server
from lab.fio import verify_command
from lab.guest import Guest, vhost_disk
from lab.kernel import host

MIB = 1 << 20
SIZE = 64 * MIB
CONTENT = random.Random(1).randbytes(MIB)
DISKS = {
    "aio": "aio.img,engine=aio",
    "uring": "uring.img,engine=uring",
    "ram": "ram:64M",
    "4k": "4k.img,block-size=4096",
    "ro": "ro.img,ro",
    "ext4": "ext4.img",
    "wide": "ram:64M",
    "named": "null:3072G,serial=twenty-characters-20",
}


@pytest.fixture(scope="module")
def server(folder, image):
    for name in ("aio", "uring", "4k", "ext4"):
        image(f"{name}.img", SIZE)
    (folder / "ro.img").write_bytes(CONTENT)
    with Server(folder, *(f"--disk={name}={source}" for name, source in DISKS.items())) as server:
        yield server


@pytest.fixture(scope="module")
def guest(server):
    devices = []
    for name in DISKS:
        queues = 8 if name == "wide" else 2
        devices += vhost_disk(server.socket(name), f"disk-{name}", f"num-queues={queues}")
    modules = ["virtio_blk", "crc32c_generic", "ext4"]
    with Guest(*devices, cpus=2, modules=modules, programs=["fio", "mkfs.ext4"]) as guest:
        yield guest


def attributes(guest, serial, *names):
    return guest.run(f"cd /sys/block/{guest.disk(serial)}; cat {' '.join(names)}").split()


@pytest.mark.parametrize(
    ("name", "sizes"),
    [("aio", "512-256k"), ("uring", "512-256k"), ("ram", "512-256k"), ("4k", "4k-2M")],
)
def test_fio_verifies(guest, name, sizes):
    output = guest.run(verify_command(f"/dev/{guest.disk(name)}", f"--bsrange={sizes} --size=24M"))
    assert "READ:" in output


def test_more_queues_than_vcpus(guest):
    assert guest.run(f"ls /sys/block/{guest.disk('wide')}/mq").split() == ["0", "1"]
    options = "--bs=4k --size=2M --offset_increment=2M --numjobs=2 --cpus_allowed=0-1"
    path = f"/dev/{guest.disk('wide')}"
    assert "READ:" in guest.run(verify_command(path, f"{options} --cpus_allowed_policy=split"))


def test_serial_is_the_disk_name_unless_given(guest):
    serials = guest.run("for disk in /sys/block/vd*; do cat $disk/serial; echo; done").split()
    assert set(serials) == DISKS.keys() - {"named"} | {"twenty-characters-20"}


def test_size_past_32_bits_of_sectors(guest):
    assert attributes(guest, "twenty-characters-20", "size") == [str(3 << 31)]


@pytest.mark.parametrize(("name", "block"), [("aio", 512), ("4k", 4096)])
def test_topology(guest, name, block):
    names = ["size", "queue/logical_block_size", "queue/physical_block_size", "alignment_offset"]
    sectors, logical, physical, offset = map(int, attributes(guest, name, *names))
    assert (sectors * 512, logical, offset) == (SIZE, block, 0)
    assert physical % logical == 0


def test_guest_is_told_to_flush(guest):
    assert attributes(guest, "aio", "queue/write_cache") == ["write", "back"]


def test_read_only_disk_is_read_and_never_written(guest, folder):
    path = f"/dev/{guest.disk('ro')}"
    assert attributes(guest, "ro", "ro") == ["1"]
    assert guest.run(f"md5sum <{path}").split()[0] == hashlib.md5(CONTENT).hexdigest()
    assert guest.attempt(f"dd if=/dev/zero of={path} bs=4k count=1 oflag=direct").status != 0
    assert guest.attempt(f"blkdiscard {path}").status != 0
    assert (folder / "ro.img").read_bytes() == CONTENT


@pytest.mark.parametrize("name", ["aio", "uring", "4k"])
def test_discard_gives_space_back(guest, folder, name):
    path, file = f"/dev/{guest.disk(name)}", folder / f"{name}.img"
    guest.run(f"dd if=/dev/{guest.disk('ro')} of=/tmp/content bs=1M")
    guest.run(
        f"for at in 40 41 42; do dd if=/tmp/content of={path} bs=1M seek=$at conv=fsync; done"
    )
    before = file.stat().st_blocks
    guest.run(f"blkdiscard -o {41 * MIB} -l {MIB} {path}")
    assert (before - file.stat().st_blocks) * 512 > MIB * 0.9  # less a block for the new extent
    assert file.read_bytes()[40 * MIB : 43 * MIB] == CONTENT + bytes(MIB) + CONTENT


def test_ext4_made_in_the_guest_is_sound_on_the_host(guest, folder):
    path = f"/dev/{guest.disk('ext4')}"
    guest.run(f"""
        mkfs.ext4 -q {path}
        mount -t ext4 -o discard {path} /mnt
        cd /mnt
        cat /dev/{guest.disk("ro")} >large
        mkdir many; for n in $(seq 200); do echo file $n >many/$n; done
        cat large >gone; sync; rm gone many/1?
        cd /; fstrim /mnt; umount /mnt
    """)
    file = folder / "ext4.img"
    host("e2fsck", "-fn", file)
    host("debugfs", "-R", "rdump large many .", file, cwd=folder)
    assert (folder / "large").read_bytes() == CONTENT
    found = {int(small.name): small.read_text() for small in (folder / "many").iterdir()}
    assert found == {n: f"file {n}\n" for n in range(1, 201) if not 10 <= n <= 19}
