"""Linux's ext4 on an image whose own file system fills."""

import os

import pytest

from harness.full import Volume, small_file_system
from harness.memory import MIB
from harness.server import Server, wait_for
from lab.guest import Guest, vhost_disk
from lab.kernel import host


def wait_held(server):
    wait_for(lambda: "need space wait" in (server.rpc("ferrule_get_health")[0]["cause"] or ""))


@pytest.mark.slow
def test_a_guests_ext4_outlives_a_full_file_system_and_a_restart(folder):
    with small_file_system("xfs") as root:
        volume = Volume(root)
        volume.image.touch()
        os.truncate(volume.image, 64 * MIB)
        host("mkfs.ext4", "-q", volume.image)
        flag = f"--disk=vm={volume.image}"
        with (
            Server(folder, flag) as server,
            Guest(
                *vhost_disk(server.socket("vm"), "vm"),
                modules=["virtio_blk", "crc32c_generic", "ext4"],
                programs=[],
            ) as guest,
        ):
            guest.run(f"mkdir -p /mnt; mount -t ext4 /dev/{guest.disk('vm')} /mnt")
            guest.run("dd if=/dev/urandom of=/data bs=1M count=16")
            volume.fill(leave=2 * MIB)
            copy = guest.start("cp /data /mnt; sync /mnt/data; umount /mnt")
            wait_held(server)
            server.stop()
            with Server(folder, flag) as successor:
                wait_held(successor)
                assert copy.running()
                volume.make_room()
                assert copy.wait().status == 0
                guest.run(
                    f"mount -t ext4 /dev/{guest.disk('vm')} /mnt; cmp /data /mnt/data; umount /mnt"
                )
                assert "error" not in guest.run("dmesg | grep -i -e vda -e ext4")
        host("e2fsck", "-fn", volume.image)


@pytest.mark.slow
def test_a_paused_guests_held_write_fails_and_is_not_left_behind(folder):
    with small_file_system("xfs") as root:
        volume = Volume(root)
        volume.image.touch()
        os.truncate(volume.image, 64 * MIB)
        with (
            Server(folder, f"--disk=vm={volume.image}") as server,
            Guest(
                *vhost_disk(server.socket("vm"), "vm"), modules=["virtio_blk"], programs=[]
            ) as guest,
        ):
            write = f"dd if=/dev/urandom of=/dev/{guest.disk('vm')} bs=1M count=1 oflag=direct"
            volume.fill()
            held = guest.start(write)
            wait_held(server)
            guest.qmp("stop")
            volume.make_room()
            guest.qmp("cont")
            assert held.wait().status != 0
            assert volume.image.read_bytes()[MIB // 2 : MIB] == bytes(MIB // 2)
            guest.run(write)
