"""Split bdevs: their names, places and lives."""

import os

import pytest

from harness.blk import Disk, RequestFailed
from harness.memory import KIB, MIB
from harness.server import RpcError


def sizes(server):
    bdevs = server.rpc("bdev_get_bdevs")
    return {bdev["name"]: bdev["num_blocks"] * bdev["block_size"] for bdev in bdevs}


def test_parts_write_their_own_range_and_no_other(serve, workdir):
    image = workdir / "image"
    image.write_bytes(b"." * (3 * MIB + 512))
    server = serve()
    server.rpc("bdev_uring_create", name="a", filename=str(image), block_size=512)
    assert server.rpc("bdev_split_create", base_bdev="a", split_count=3) == ["ap0", "ap1", "ap2"]
    server.rpc("vhost_create_blk_controller", ctrlr="vm", dev_name="ap1")
    data = os.urandom(4 * KIB)
    with Disk(server.socket("vm")) as disk:
        assert disk.size == MIB
        disk.write_zeroes(0, MIB)
        disk.write(MIB - len(data), data)
        assert disk.read(MIB - len(data), len(data)) == data
        for offset in MIB - 512, MIB, 2**64 - 512:
            for reach in disk.read, disk.discard, disk.write_zeroes:
                with pytest.raises(RequestFailed):
                    reach(offset, 1024)
            with pytest.raises(RequestFailed):
                disk.write(offset, data)
        disk.flush()
    assert image.read_bytes() == b"." * MIB + bytes(MIB - len(data)) + data + b"." * (MIB + 512)


def test_parts_come_and_go_with_their_base_and_have_the_uuids_of_spdk(serve):
    server = serve()
    assert server.rpc("bdev_split_create", base_bdev="Null0", split_count=2) == []
    base = {"name": "Null0", "uuid": "6969c650-cee4-4f24-b0a0-1f78b2fb6357", "block_size": 4096}
    for blocks in 262144, 2 * 262144:
        server.rpc("bdev_null_create", num_blocks=blocks, **base)
        whole, first, second = server.rpc("bdev_get_bdevs")
        assert whole["claimed"]
        assert first["uuid"] == "5ff0a8dc-a35b-550d-81c9-0bf4a9bacc1d" != second["uuid"]
        assert second["product_name"] == "Split Disk"
        place = second["driver_specific"]["split"]
        assert (place["base_bdev"], place["offset_blocks"]) == ("Null0", 131072)
        server.rpc("bdev_null_delete", name="Null0")
        assert not sizes(server)
    server.rpc("bdev_split_delete", base_bdev="Null0")
    server.rpc("bdev_null_create", num_blocks=8, **base)
    assert list(sizes(server)) == ["Null0"]


def test_a_part_as_large_as_its_base_does_not_grow_with_it(serve):
    server = serve("--disk=a=null:4M,ro")
    server.rpc("bdev_split_create", base_bdev="a", split_count=1)
    server.rpc("bdev_null_resize", name="a", new_size=8)
    assert sizes(server) == {"a": 8 * MIB, "ap0": 4 * MIB}


def test_only_the_parts_that_fit_are_made(serve):
    server = serve("--disk=a=null:5M,ro")
    parts = server.rpc("bdev_split_create", base_bdev="a", split_count=9, split_size_mb=2)
    assert parts == ["ap0", "ap1"]
    assert sizes(server) == {"a": 5 * MIB, "ap0": 2 * MIB, "ap1": 2 * MIB}
    server.rpc("bdev_split_delete", base_bdev="a")
    assert list(sizes(server)) == ["a"]


def test_a_split_that_fails_leaves_nothing(serve):
    server = serve("--disk=a=null:4K,ro", "--disk=ap2=null:4K")
    for params, words in [
        ({"split_count": 0}, "from 1 to 1024"),
        ({"split_count": 1025}, "from 1 to 1024"),
        ({"split_count": 9}, "no parts"),
        ({"split_count": 1, "split_size_mb": 1}, "no parts"),
        ({"split_count": 1, "split_size_bytes": 513}, "no parts"),
        ({"split_count": 4}, "ap2 has that name"),
    ]:
        with pytest.raises(RpcError) as refusal:
            server.rpc("bdev_split_create", base_bdev="a", **params)
        assert refusal.value.code == -32602
        assert words in refusal.value.data
        assert list(sizes(server)) == ["a", "ap2"]
    with pytest.raises(RpcError):
        server.rpc("bdev_split_delete", base_bdev="a")


def test_a_base_is_split_once_by_whatever_name(serve):
    server = serve("--disk=a=null:1M,ro")
    (base,) = server.rpc("bdev_get_bdevs")
    assert server.rpc("bdev_split_create", base_bdev=base["uuid"], split_count=1) == ["ap0"]
    with pytest.raises(RpcError):
        server.rpc("bdev_split_create", base_bdev="a", split_count=2)


def test_parts_of_a_base_that_was_resized_are_restored(serve):
    server = serve("--state-file=state.json")
    server.rpc("bdev_null_create", name="a", num_blocks=2048, block_size=512)
    server.rpc("bdev_null_resize", name="a", new_size=7)
    server.rpc("bdev_split_create", base_bdev="a", split_count=3)
    server.rpc("bdev_null_resize", name="a", new_size=30)
    before = sizes(server)
    server.kill()
    assert sizes(serve("--state-file=state.json")) == before
