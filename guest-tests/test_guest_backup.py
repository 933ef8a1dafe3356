"""Backups of a running guest's disk."""

import os
import shlex
import subprocess
import tempfile
from pathlib import Path

import pytest

from harness import nbd_client as nbd
from harness.backup import backup_ctl
from harness.memory import MIB
from harness.server import Server
from harness.state import image
from lab.fio import Load
from lab.guest import Guest, vhost_disk
from lab.kernel import host
from lab.libvirt import Domain, Libvirt

BLOCK = 4096


def add_volume(server, size):
    image(server.directory / "pool.img", 4096 * MIB)
    server.rpc("ferrule_pool_create", name="p", source="pool.img")
    server.rpc("ferrule_disk_add", disk=f"vm=pool://p/vm,size={size}")


def written_blocks(file):
    blocks, zeroes = enumerate(iter(lambda: file.read(BLOCK), b"")), bytes(BLOCK)
    return {(index, hash(block)) for index, block in blocks if block != zeroes}


def read_every_byte(server, *options):
    """It trusts no map of holes or changes."""
    url = f"nbd+unix:///?socket={server.socket('nbd')}"
    server.rpc("ferrule_export_add", disk="vm", url=",".join([url, *options]))
    with subprocess.Popen(["nbdcopy", "--no-extents", url, "-"], stdout=subprocess.PIPE) as copy:
        blocks = written_blocks(copy.stdout)
    assert copy.returncode == 0
    server.rpc("ferrule_export_remove", disk="vm", force=True)
    return blocks


def test_a_full_and_two_incremental_backups_under_fio_each_restore(memory_folder):
    folder = memory_folder

    def count_written():
        return server.rpc("bdev_get_iostat", name="vm")["bdevs"][0]["bytes_written"] // BLOCK

    with Server(folder) as server:
        add_volume(server, "256M")
        server.rpc("bdev_set_qos_limit", name="vm", w_mbytes_per_sec=1)  # or fio fills the disk
        ctl, since, expected = backup_ctl(server), [], {}
        disk = vhost_disk(server.socket("vm"), "vm")
        with Guest(*disk, modules=["virtio_blk"], programs=["fio"]) as guest:
            load = Load(guest, "vm")
            for name in ("full", "first", "second"):
                load.advance()
                before = count_written()
                report = ctl.json("backup", "vm", folder / f"{name}.qcow2", *since)
                expected[name] = read_every_byte(server, f"snapshot={report['snapshot']}")
                assert len(expected[name]) >= before > 0
                since = ["--since", folder / f"{name}.qcow2"]
            assert load.finish() > 0
        # fio writes no block twice, and has checked what the disk now holds.
        assert expected["full"] < expected["first"] < expected["second"] < read_every_byte(server)
        for name, blocks in expected.items():
            ctl("restore", folder / f"{name}.qcow2", f"{name}={folder / name}.img")
            with (folder / f"{name}.img").open("rb") as restored:
                assert written_blocks(restored) == blocks


@pytest.mark.slow
def test_libvirt_freezes_a_file_system_for_the_snapshot():
    agent = os.environ.get("FERRULE_QEMU_GA", "/usr/sbin/qemu-ga")
    if not os.path.exists(agent):
        pytest.skip("needs qemu-guest-agent")
    with tempfile.TemporaryDirectory(prefix="ferrule-", dir="/var/tmp") as directory:
        (place := Path(directory)).chmod(0o755)
        with (
            Libvirt(place / "home") as libvirt,
            Server(place, "--socket-group", libvirt.gid) as server,
        ):
            add_volume(server, "64M")
            ctl, url = backup_ctl(server), f"nbd+unix:///?socket={place}/nbd"
            host("mkfs.ext4", "-q", image(place / "ext4.img", 64 * MIB))
            ctl("export", "vm", f"{url},writable")
            nbd.run("nbdcopy", place / "ext4.img", url)
            (place / "virsh").write_text(
                f'#!/bin/sh\nexec {shlex.join(libvirt.virsh_command)} "$@"\n'
            )
            (place / "virsh").chmod(0o755)
            ctl.env["PATH"] = f"{place}:{os.environ['PATH']}"
            xml = ctl("xml", "vm", "--domain", "vm", "--memory", "512M", "--cpus", 1)
            with Domain(libvirt, xml, ["crc32c_generic", "ext4"], [agent]) as guest:
                words = ("backup", "vm", place / "full.qcow2", "--freeze", "vm")
                assert "qemu-guest-agent" in ctl.refusal(*words)
                guest.run(f"mkdir -p /mnt; mount -t ext4 /dev/{guest.disk('vm')} /mnt")
                port = "$(grep -l guest_agent /sys/class/virtio-ports/*/name | cut -d/ -f5)"
                guest.start(f"{agent} -t /tmp -p /dev/{port}")
                guest.until("ls /tmp/qga.state")
                guest.run("echo only in the page cache >/mnt/note")
                ctl(*words)
                guest.run("echo thawed >/mnt/later; sync")
            ctl("restore", place / "full.qcow2", f"new={place}/new.img")
        assert b"needs_recovery" not in nbd.run("/sbin/dumpe2fs", "-h", place / "new.img")
        note = nbd.run("/sbin/debugfs", "-R", "cat /note", place / "new.img")
        assert note == b"only in the page cache\n"
