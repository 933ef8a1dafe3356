"""The source qcow2:PATH, against what qemu-img makes and reads."""

import os
import random
import struct
import subprocess

import pytest

from harness.blk import Disk, RequestFailed, Shape
from harness.qcow2 import content, convert, qemu, unpacked
from harness.server import wait_for
from harness.state import STATE, cause, disks, settle

MIB = 1 << 20
SIZE = 1664 * 1024 + 1536


@pytest.fixture
def server(rig):
    yield rig.server
    for name in disks(rig.server):
        wait_for(lambda: not rig.rpc("vhost_get_controllers")[0]["sessions"])
        rig.rpc("ferrule_disk_remove", name=name)


def assert_reads_as(server, source, expected):
    server.rpc("ferrule_disk_add", disk=f"image={source}")
    chance = random.Random(1)
    with Disk(server.socket("image")) as disk:
        assert disk.size == len(expected)
        for at in range(0, len(expected), MIB // 2):
            piece = expected[at : at + MIB // 2]
            assert disk.read(at, len(piece)) == piece, at
        for _ in range(20):
            at, length = chance.randrange(len(expected) // 512 - 40) * 512, 20480
            scattered = Shape(segments=(100, 4096, 7))
            assert disk.read(at, length, shape=scattered) == expected[at : at + length]


def change(path, *commands):
    qemu("io", "-f", "qcow2", *(word for command in commands for word in ("-c", command)), path)


@pytest.mark.parametrize(
    "options",
    [
        "-o compat=0.10",
        "-c -o compat=0.10,cluster_size=512",
        "-c -o cluster_size=2M",
        "-c -o compression_type=zstd,cluster_size=4k",
        "-c -o compression_type=zstd,extended_l2=on",
        "-o extended_l2=on,cluster_size=16k,preallocation=metadata",
    ],
)
def test_an_image_reads_as_qemu_reads_it(server, workdir, options):
    path = convert(workdir / "a.qcow2", content(SIZE), *options.split())
    change(path, "write -z 128k 200k", "write -P 7 1000k 3k", "discard 1536k 128k")
    qemu("img", "snapshot", "-c", "inner", path)
    change(path, "write -P 8 1001k 1k")
    assert_reads_as(server, f"qcow2:{path}", unpacked(path))


def test_decompressing_keeps_out_of_the_reactors_way(server, rig, workdir):
    data = content(MIB // 2)
    assert_reads_as(server, f"qcow2:{convert(workdir / 'a.qcow2', data, '-c')}", data)
    workers = [int(task["Pid"]) for task in rig.threads() if task["Name"] == "qcow2"]
    own = os.getpriority(os.PRIO_PROCESS, server.pid)
    assert max(os.getpriority(os.PRIO_PROCESS, worker) for worker in workers) == min(own + 10, 19)


def test_backing_files_are_followed_only_when_asked(server, workdir):
    (workdir / "bottom").write_bytes(b"QFI\xfb" + content(MIB + 100))
    middle, top = workdir / "middle.qcow2", workdir / "top.qcow2"
    qemu("img", "create", "-fqcow2", "-Fraw", "-bbottom", "-oextended_l2=on", middle, "1536k")
    change(middle, "write -P 1 6k 2k", "write -z 20k 8k", "write -P 2 1500k 4k")
    qemu("img", "create", "-fqcow2", "-Fqcow2", "-b", middle, top, "2M")
    change(top, "write -z 128k 64k", "write -c -P 3 256k 64k")
    assert '",backing"' in cause(server, "ferrule_disk_add", disk=f"image=qcow2:{top}")
    assert_reads_as(server, f"qcow2:{top},backing", unpacked(top))


def test_what_is_not_read_is_refused_by_name(server, workdir):
    def refusal(name):
        return cause(server, "ferrule_disk_add", disk=f"a=qcow2:{workdir / name},backing")

    good = convert(workdir / "good", content(MIB)).read_bytes()
    for offset, value, words in [
        (0, b"QED\0", "is not a qcow2 image"),
        (4, struct.pack(">I", 1), "version 1"),
        (20, struct.pack(">I", 31), "clusters of 2^31"),
        (24, struct.pack(">Q", 1 << 62), "a size of"),
        (24, struct.pack(">Q", 1 << 40), "L1 table is too short"),
        (32, struct.pack(">I", 2), "encryption"),
        (40, struct.pack(">Q", 1 << 40), "L1 table is misplaced"),
        (72, struct.pack(">Q", 2), "marked it as corrupt"),
        (72, struct.pack(">Q", 4), "an external data file"),
        (72, struct.pack(">Q", 1 << 9), "feature 9"),
        (104, b"\2", "compression type 2"),
    ]:
        (workdir / "bad").write_bytes(good[:offset] + value + good[offset + len(value) :])
        assert words in refusal("bad")
    qemu("img", "create", "-u", "-fqcow2", "-Fqcow2", "-bloop", workdir / "other", "1M")
    (workdir / "other").rename(workdir / "loop")
    assert "chain of over 16" in refusal("loop")
    qemu("img", "create", "-u", "-fqcow2", "-Fvmdk", "-bgood", workdir / "vmware", "1M")
    assert '"vmdk"' in refusal("vmware")
    os.mkfifo(workdir / "pipe")
    assert "not a plain file" in refusal("pipe")


@pytest.mark.parametrize("options", [(), ("-c",), ("-c", "-ocompression_type=zstd")])
def test_a_download_that_broke_off_fails_where_it_ends(server, workdir, options):
    data = random.Random(0).randbytes(MIB // 2).hex().encode()
    path = convert(workdir / "a.qcow2", data, *options)
    os.truncate(path, path.stat().st_size - 2000)
    server.rpc("ferrule_disk_add", disk=f"image=qcow2:{path}")
    with Disk(server.socket("image")) as disk:
        assert disk.read(0, 4096) == data[:4096]
        with pytest.raises(RequestFailed):
            disk.read(MIB - 512, 512)


def test_a_served_image_never_shows_other_bytes(serve, workdir):
    path = convert(workdir / "a.qcow2", content(MIB))
    server = serve(STATE)
    server.rpc("ferrule_disk_add", disk="image=qcow2:a.qcow2")
    with pytest.raises(subprocess.CalledProcessError):
        change(path, "write 0 4k")
    assert "locked" in cause(server, "ferrule_disk_add", disk="raw=a.qcow2,raw")
    with Disk(server.socket("image")) as disk:
        with pytest.raises(RequestFailed):
            disk.write(0, bytes(512))
        with path.open("r+b") as file:
            file.seek(-512, os.SEEK_END)
            file.write(b"x" * 512)
        with pytest.raises(RequestFailed):
            disk.read(0, 512)
    assert server.rpc("ferrule_get_health")[0]["state"] == "replaced"
    server.stop()
    assert "has changed since it was added" in disks(settle(serve(STATE)))["image"]["cause"]
