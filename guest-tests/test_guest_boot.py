"""Booting from a Ferrule disk, and the demo."""

import hashlib

import pytest

from harness.server import Server
from lab import demo
from lab.boot_disk import write_boot_disk
from lab.guest import Guest, vhost_disk


@pytest.mark.parametrize("options", ["", ",block-size=4096,512e"], ids=["512", "512e"])
def test_seabios_boots_linux_from_the_disk(folder, image, options):
    """The firmware drives one small ring of four; Linux then resets the device and takes over."""
    disk = image("boot.img", 64 << 20)

    def install(kernel, initramfs, arguments):
        write_boot_disk(disk, kernel, initramfs, arguments)
        return []

    with Server(folder, "--disk", f"boot={disk}{options}") as server:
        device = vhost_disk(server.socket("boot"), "boot", "num-queues=4,bootindex=0")
        with Guest(*device, modules=["virtio_blk"], programs=[], loader=install) as guest:
            assert "BOOT_IMAGE=linux" in guest.run("cat /proc/cmdline")
            seen = guest.run(f"head -c {1 << 20} /dev/{guest.disk('boot')} | md5sum")
            if options:
                sizes = "logical_block_size physical_block_size minimum_io_size discard_granularity"
                found = guest.run(f"cd /sys/block/vda/queue; cat {sizes} ../alignment_offset")
                assert found.split() == ["512", "4096", "4096", "4096", "0"]
    assert seen.split()[0] == hashlib.md5(disk.read_bytes()[: 1 << 20]).hexdigest()


def test_demo_verifies_with_the_arguments_that_ferrule_prints(capsys):
    assert demo.main() == 0
    output = capsys.readouterr().out
    assert "vhost-user-blk-pci" in output
    assert "err= 0" in output
    assert "issued rwts: total=8192,8192" in output
