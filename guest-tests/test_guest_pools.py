"""Guests that boot from clones of one compressed qcow2 image, in a pool on a file."""

import concurrent.futures
import contextlib
import hashlib
import threading

import pytest

from harness.ctl import Ctl
from harness.memory import MIB
from harness.pool import PIECE
from harness.pool import guest as driver
from harness.qcow2 import qemu
from harness.server import Server, wait_for
from harness.state import disks, image
from lab.boot_disk import write_boot_disk
from lab.fio import Load
from lab.guest import Guest, vhost_disk

SYSTEM = 96 * MIB  # the image; a clone has a sector with its name next, and then room for fio
FIO = SYSTEM + MIB


def sample(server, name):
    """A digest of where the guest writes."""
    with driver(server, name) as disk:
        pieces = range(SYSTEM, SYSTEM + 32 * MIB, PIECE)
        return hashlib.sha256(b"".join(disk.read(at, PIECE) for at in pieces)).hexdigest()


def sign(guest, text):
    guest.run(f"echo {text} | dd of=/dev/vda seek={SYSTEM // 512} conv=sync,fsync")


def signature(guest):
    return guest.run(f"dd if=/dev/vda skip={SYSTEM // 512} count=1 iflag=direct 2>&- | tr -d '\\0'")


@pytest.mark.parametrize("count", [2, pytest.param(10, marks=pytest.mark.slow)])
def test_clones_boot_and_one_is_snapshotted_under_fio_and_rolled_back(folder, count):
    def install(kernel, initramfs, arguments):
        """The first guest to start makes the image, and the disks of all."""
        with first_only:
            if not disks(server):
                write_boot_disk(image(folder / "raw", SYSTEM), kernel, initramfs, arguments)
                packing = "-c", "-Oqcow2", "-ocompression_type=zstd"
                qemu("img", "convert", *packing, folder / "raw", folder / "os.qcow2")
                for name in names:
                    source = f"pool://fast/{name},base=qcow2:os.qcow2,size=1G"
                    ctl("add", f"{name}={source}", cwd=folder)
        return []

    def boot(name):
        device = vhost_disk(server.socket(name), name, "num-queues=1,bootindex=0")
        options = {"modules": ["virtio_blk"], "programs": ["fio"], "memory": "512M"}
        guest = stack.enter_context(Guest(*device, **options, loader=install))
        assert "BOOT_IMAGE=linux" in guest.run("cat /proc/cmdline")
        assert guest.disk(name) == "vda"
        return guest

    folder /= str(count)
    folder.mkdir()
    names, first_only = [f"vm{number}" for number in range(count)], threading.Lock()
    with Server(folder) as server, contextlib.ExitStack() as stack:
        ctl = Ctl(server.rpc_path)
        ctl("pool", "create", f"fast={image(folder / 'pool.img', 4096 * MIB)}")
        # A QEMU ends with the thread that started it.
        threads = stack.enter_context(concurrent.futures.ThreadPoolExecutor(2))
        guests = list(threads.map(boot, names))
        for name, guest in zip(names, guests, strict=True):
            assert signature(guest) == ""
            sign(guest, name)
        assert [signature(guest) for guest in guests] == names

        load = Load(guests[0], "vm0", f"--offset={FIO}")
        ctl("snapshot", "vm0", "monday")
        ctl("add", "view=pool://fast/vm0@monday")
        monday = sample(server, "view")
        assert load.finish() > 0
        sign(guests[0], "tuesday")
        assert "guest connected" in ctl.refusal("rollback", "vm0", "monday")
        guests[0].stop()
        wait_for(lambda: not disks(server)["vm0"]["guest"], "the guest to leave")
        assert sample(server, "vm0") != monday
        ctl("rollback", "vm0", "monday")
        assert sample(server, "vm0") == sample(server, "view") == monday
        if count > 2:
            assert signature(boot("vm0")) == "vm0"
        assert [signature(guest) for guest in guests[1:]] == names[1:]
        ctl("pool", "check", "fast")
