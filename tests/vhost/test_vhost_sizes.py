"""The sizes that a guest is given: of its blocks, and of a disk that grew unseen."""

import os

import pytest

from harness.blk import SECTOR, Disk
from harness.memory import KIB, MIB
from harness.protocol import BACKEND_CONFIG_CHANGE, ready


def take_news(disk):
    message, _, payload, _ = disk.back_channel.receive()
    assert (message, payload) == (BACKEND_CONFIG_CHANGE, b"")


def test_resize_is_announced_at_each_start_until_the_front_end_reads_it(rig):
    export = rig.export("null", size=MIB)
    disk = export.attach(2, start=False)
    assert disk.size == MIB
    disk.start()
    disk.stop()
    rig.rpc("bdev_null_resize", name=export.name, new_size=2)
    take_news(disk)  # which QEMU ignores, since its device is stopped
    disk.start()
    take_news(disk)
    disk.reset()
    take_news(disk)
    assert disk.size == 2 * MIB
    while ready([disk.back_channel.sock], 0):  # a slow start may be told twice
        take_news(disk)
    disk.reset()
    assert not ready([disk.back_channel.sock], 0.3)


def test_front_end_that_reconnects_is_told_to_read_the_size(own_rig):
    export = own_rig.export("aio", size=MIB)
    disk = export.attach()
    assert disk.size == MIB
    own_rig.server.kill()
    os.truncate(export.image, 2 * MIB)
    own_rig.start()
    disk.reconnect()
    take_news(disk)
    assert disk.size == 2 * MIB


@pytest.mark.parametrize(
    ("block", "physical", "exponent"),
    [(512, 512, 0), (512, 4096, 3), (4096, 4096, 3), (4096, 16384, 5), (65536, 65536, 7)],
)
def test_512e_presents_the_real_block_as_the_physical_one(rig, block, physical, exponent):
    geometry = {"block_size": block, "bdev": {"physical_block_size": physical}}
    config = rig.export("null", emulate_512=True, **geometry).attach(start=False).config()
    native = rig.export("null", **geometry).attach(start=False).config()
    assert (config.blk_size, config.physical_block_exp) == (SECTOR, exponent)
    assert (config.alignment_offset, config.min_io_size * SECTOR) == (0, physical)
    assert config.discard_sector_alignment * SECTOR == block
    in_sectors = "capacity", "max_discard_sectors", "max_write_zeroes_sectors"
    assert all(getattr(config, name) == getattr(native, name) for name in in_sectors)


def test_512e_is_an_option_of_a_disk_and_is_restored(serve, workdir):
    state = "--state-file", workdir / "state.json"
    server = serve(*state)
    server.rpc("ferrule_disk_add", disk="vm0=ram:1M,block-size=4096,512e")
    server.kill()
    server = serve(*state)
    [controller] = server.rpc("vhost_get_controllers")
    assert controller["backend_specific"]["block"]["emulate_512"]
    with Disk(server.socket("vm0")) as disk:
        config = disk.config()
        assert (config.blk_size, config.physical_block_exp) == (SECTOR, 3)
        disk.write(SECTOR, b"x" * SECTOR)
        assert disk.read(0, 4 * KIB) == bytes(SECTOR) + b"x" * SECTOR + bytes(6 * SECTOR)
