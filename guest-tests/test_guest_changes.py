"""Changes to a guest and its disks under load. One guest serves every test."""

import errno
import os
from pathlib import Path

import pytest

from harness.server import RpcError, Server, wait_for
from lab.fio import Load, verify_command
from lab.guest import Guest, vhost_disk

SIZE = 8 << 30
DISKS = ("main", "growing", "doomed")


@pytest.fixture(scope="module")
def server(folder, image):
    disks = (f"--disk={name}={image(f'{name}.img', SIZE)}" for name in (*DISKS, "plugged"))
    with Server(folder, *disks) as server:
        yield server


@pytest.fixture(scope="module")
def guest(server):
    with Guest(
        *(word for name in DISKS for word in vhost_disk(server.socket(name), name)),
        *("-device", "pcie-root-port,id=bay,chassis=1"),
        memory="512M,slots=2,maxmem=2G",
        append="memhp_default_state=online_movable",
        modules=["virtio_blk"],
        programs=["fio"],
    ) as guest:
        yield guest


def unplug(guest, device):
    guest.qmp("device_del", id=device)
    guest.qemu.event("DEVICE_DELETED", device=device)


def test_memory_is_plugged_and_unplugged(guest, server):
    def mapped():
        """The memory files that the server has mapped."""
        lines = Path(f"/proc/{server.pid}/maps").read_text().splitlines()
        return {line.split()[4] for line in lines if "memory-backend-memfd" in line}

    load, before = Load(guest, "main"), mapped()
    guest.qmp("object-add", qom_type="memory-backend-memfd", id="more", size=128 << 20, share=True)
    guest.qmp("device_add", driver="pc-dimm", id="dimm", memdev="more")
    guest.until("grep -qx Movable /sys/devices/system/memory/memory*/valid_zones")
    assert len(mapped() - before) == 1
    # A new process takes its pages from the movable zone, which is the new memory.
    guest.run(verify_command(f"/dev/{guest.disk('growing')}", "--bs=64k --size=4M"))
    unplug(guest, "dimm")
    wait_for(lambda: mapped() == before, "the server to unmap the memory")
    assert load.finish() > 0


def test_disk_is_plugged_and_unplugged(guest, server):
    neighbour = Load(guest, "main")
    address = {"type": "unix", "data": {"path": str(server.socket("plugged"))}}
    backend = {"type": "socket", "data": {"addr": address, "server": False}}
    guest.qmp("chardev-add", id="plugged", backend=backend)
    guest.qmp("device_add", driver="vhost-user-blk-pci", id="plugged", chardev="plugged", bus="bay")
    load = Load(guest, "plugged")
    with pytest.raises(RpcError, match="Device or resource busy"):
        server.rpc("vhost_delete_controller", ctrlr="plugged")

    unplug(guest, "plugged")
    guest.qmp("chardev-remove", id="plugged")
    assert load.result()["error"] != 0
    wait_for(lambda: not server.rpc("vhost_get_controllers", name="plugged")[0]["sessions"])
    assert server.rpc("vhost_delete_controller", ctrlr="plugged")
    assert neighbour.finish() > 0


def test_guest_sees_its_disk_grow(guest, server, folder):
    load, disk = Load(guest, "growing"), guest.disk("growing")
    os.truncate(folder / "growing.img", 2 * SIZE)
    server.rpc("bdev_aio_rescan", name="growing")
    guest.until(f"[ $(cat /sys/block/{disk}/size) = {2 * SIZE // 512} ]")
    guest.run(f"echo the end | dd of=/dev/{disk} bs=4k seek={2 * SIZE // 4096 - 1} conv=sync,fsync")
    assert load.finish() > 0
    with (folder / "growing.img").open("rb") as file:
        file.seek(-4096, os.SEEK_END)
        assert file.read(8) == b"the end\n"


def test_driver_is_reloaded(guest):
    load = Load(guest, "main")
    device = f"$(basename $(readlink /sys/block/{guest.disk('main')}/device))"
    guest.run(f"echo {device} >/sys/bus/virtio/drivers/virtio_blk/unbind")
    assert load.result()["error"] != 0
    guest.run("rmmod virtio_blk; insmod /modules/*virtio_blk.ko")
    assert Load(guest, "main").finish() > 0


def test_deleted_bdev_gives_errors_and_no_hang(guest, server):
    neighbour, load, disk = Load(guest, "main"), Load(guest, "doomed"), guest.disk("doomed")
    server.rpc("bdev_aio_delete", name="doomed")
    assert load.result()["error"] == errno.EIO
    status, output = guest.attempt(f"dd if=/dev/{disk} of=/dev/null bs=4k count=1 iflag=direct")
    assert status != 0
    assert "Input/output error" in output
    assert neighbour.finish() > 0


# Last, because an emulated guest runs several times slower once it has rebooted.
@pytest.mark.slow
def test_guest_reboots(guest):
    guest.run(f"echo kept | dd of=/dev/{guest.disk('growing')} conv=sync,fsync")
    Load(guest, "main")
    guest.reboot()
    assert guest.run(f"head -c 4 /dev/{guest.disk('growing')}") == "kept"
    assert Load(guest, "main").finish() > 0
