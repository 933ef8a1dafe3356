"""SPDK's methods for logical volumes, and its configs that name only volumes."""

import errno
import json
import shutil
import uuid

from harness.cli import refusal, run
from harness.memory import MIB
from harness.pool import read, write
from harness.state import STATE, cause, config, image, settle
from harness.views import failure


def bdev(server, name):
    return server.rpc("bdev_get_bdevs", name=name)[0]


def lvol(server, name):
    return bdev(server, name)["driver_specific"]["lvol"]


def save_config(path, *calls):
    entries = [{"method": method, "params": params} for method, params in calls]
    path.write_text(json.dumps({"subsystems": [{"subsystem": "bdev", "config": entries}]}))
    return f"--config={path}"


def aio(name):
    return "bdev_aio_create", {"name": name, "filename": f"{name}.img"}


def controller(name, bdev_name):
    return "vhost_create_blk_controller", {"ctrlr": name, "dev_name": bdev_name}


def call(server, method_and_params):
    return server.rpc(method_and_params[0], **method_and_params[1])


def test_a_script_for_spdk_runs(serve, workdir):
    image(workdir / "drive.img", 64 * MIB)
    server = serve(STATE)
    server.rpc("bdev_aio_create", name="drive", filename="drive.img", block_size=4096)
    store = server.rpc("bdev_lvol_create_lvstore", bdev_name="drive", lvs_name="lvs")
    [before] = server.rpc("bdev_lvol_get_lvstores", uuid=store)
    assert (before["name"], before["base_bdev"], before["block_size"]) == ("lvs", "drive", 4096)
    assert bdev(server, "drive")["claimed"]

    volume = server.rpc("bdev_lvol_create", uuid=store, lvol_name="vol", size_in_mib=2)
    [after] = server.rpc("bdev_lvol_get_lvstores", lvs_name="lvs")
    assert (before["free_clusters"] - after["free_clusters"]) * after["cluster_size"] == 2 * MIB
    found = bdev(server, "lvs/vol")
    assert (found["name"], found["uuid"], found["aliases"]) == (volume, volume, ["lvs/vol"])
    assert (found["product_name"], found["block_size"]) == ("Logical Volume", 4096)
    call(server, controller("a", "lvs/vol"))
    write(server, "a", 0, b"a" * 4096)

    snapshot = server.rpc("bdev_lvol_snapshot", lvol_name="lvs/vol", snapshot_name="snap")
    clone = server.rpc("bdev_lvol_clone", snapshot_name=snapshot, clone_name="copy")
    assert lvol(server, snapshot)["clones"] == ["vol", "copy"]
    assert not bdev(server, snapshot)["supported_io_types"]["write"]
    wanted = {"clone": True, "base_snapshot": "snap", "thin_provision": True}
    assert wanted.items() | {("lvol_store_uuid", store)} <= lvol(server, volume).items()
    server.rpc("bdev_lvol_resize", name="lvs/copy", size_in_mib=3)
    server.rpc("bdev_lvol_inflate", name=clone)
    server.rpc("bdev_lvol_decouple_parent", name=volume)
    assert [lvol(server, one)["thin_provision"] for one in (clone, volume)] == [False, True]
    assert "clones" not in lvol(server, snapshot)
    server.rpc("bdev_lvol_delete", name="lvs/snap")
    server.rpc("bdev_lvol_set_read_only", name=clone)
    server.rpc("bdev_lvol_rename", old_name="lvs/vol", new_name="first")
    server.rpc("bdev_lvol_rename_lvstore", old_name="lvs", new_name="store")
    assert bdev(server, volume)["aliases"] == ["store/first"]
    assert failure(server, "bdev_lvol_delete", name="lvs/vol").code == -errno.ENODEV
    assert failure(server, "bdev_lvol_get_lvstores", lvs_name="lvs").code == -errno.ENODEV
    assert "can be written" in cause(
        server, "bdev_lvol_clone_bdev", bdev=volume, lvs_name="store", clone_name="x"
    )
    server.rpc("ferrule_state_sync")
    server.kill()

    server = settle(serve(STATE))
    listed = server.rpc("bdev_lvol_get_lvols")
    assert {one["alias"]: one["uuid"] for one in listed} == (
        {"store/first": volume, "store/copy": clone}
    )
    assert not bdev(server, "store/copy")["supported_io_types"]["write"]
    assert read(server, "a") == b"a" * 4096 + bytes(2 * MIB - 4096)
    image(workdir / "drive.img", 128 * MIB)
    server.rpc("bdev_lvol_grow_lvstore", lvs_name="store")
    [grown] = server.rpc("bdev_lvol_get_lvstores")
    assert grown["total_data_clusters"] > before["total_data_clusters"]
    server.rpc("bdev_lvol_delete_lvstore", uuid=store)
    assert [method for method, _ in config(server)] == ["bdev_aio_create"]
    assert server.rpc("bdev_lvol_create_lvstore", bdev_name="drive", lvs_name="lvs") != store


def test_a_config_makes_only_what_is_absent_and_may_name_only_volumes(serve, workdir):
    image(workdir / "drive.img", 64 * MIB)
    (workdir / "golden.img").write_bytes(b"g" * MIB)
    making = save_config(
        workdir / "making.json",
        aio("drive"),
        ("bdev_lvol_create_lvstore", {"bdev_name": "drive", "lvs_name": "lvs"}),
        ("bdev_lvol_create", {"lvs_name": "lvs", "lvol_name": "vol", "size_in_mib": 1}),
        ("bdev_lvol_snapshot", {"lvol_name": "lvs/vol", "snapshot_name": "snap"}),
        ("bdev_lvol_clone", {"snapshot_name": "lvs/snap", "clone_name": "copy"}),
        controller("a", "lvs/copy"),
    )
    with serve(making) as server:
        write(server, "a", 0, b"a" * MIB)
        copy = bdev(server, "lvs/copy")["uuid"]
    with serve(making) as server:
        assert read(server, "a") == b"a" * MIB
        server.rpc("bdev_aio_create", name="golden", filename="golden.img", readonly=True)
        server.rpc("bdev_lvol_clone_bdev", bdev="golden", lvs_name="lvs", clone_name="outer")
        assert lvol(server, "lvs/outer")["esnap_clone"]

    for name in ("lvs/copy", copy):
        naming = save_config(workdir / "naming.json", aio("drive"), controller("a", name))
        with serve(naming) as server:
            assert read(server, "a") == b"a" * MIB
            server.take_over()
            assert bdev(server, "lvs/snap")
            assert "found and not named" in cause(server, "bdev_get_bdevs", name="lvs/outer")
            server.rpc("ferrule_pool_open", name="lvs", bdev="drive")
            call(server, controller("b", "lvs/outer"))
            assert read(server, "b") == b"g" * MIB

    for name in ("lvs/other", str(uuid.uuid4())):
        wrong = save_config(workdir / "wrong.json", aio("drive"), controller("a", name))
        assert "does not exist" in run(workdir, wrong).stderr
    shutil.copy(workdir / "drive.img", workdir / "twin.img")
    twins = aio("drive"), aio("twin"), controller("a", "lvs/copy")
    assert "both have a pool" in refusal(workdir, save_config(workdir / "twins.json", *twins))

    # What a guest has had is never looked at, also after its controller has gone.
    server = serve()
    for step in (aio("twin"), controller("t", "twin")):
        call(server, step)
    server.rpc("vhost_delete_controller", ctrlr="t")
    assert "does not exist" in cause(server, controller("a", "")[0], ctrlr="a", dev_name="lvs/copy")
    call(server, aio("drive"))
    call(server, controller("a", "lvs/copy"))
    assert lvol(server, copy)["base_bdev"] == "drive"
