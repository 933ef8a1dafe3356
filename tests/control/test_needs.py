"""A socket serves only its own storage, a setting ends with its object, and claims hold."""

import contextlib
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.blk import Disk, Op, Status
from harness.server import ROOT, RpcError, wait_for
from harness.state import STATE, cause, config, disks, image, limit, saved, settle, unrestored
from harness.views import failure, names, served

MIB = 1 << 20
SMALL = {"num_blocks": 4096, "block_size": 512}


def restart(server, serve):
    server.kill()
    return settle(serve(STATE))


def test_socket_that_raced_with_its_bdevs_deletion_never_serves_the_next_tenant(serve, workdir):
    server = serve(STATE)
    old, new = image(workdir / "old.img"), image(workdir / "new.img")

    def export(name):
        with contextlib.suppress(RpcError):
            server.rpc("vhost_create_blk_controller", ctrlr=name, dev_name="disk")

    with ThreadPoolExecutor() as pool:
        for number in range(15):
            server.rpc("bdev_aio_create", name="disk", filename=str(old))
            export(f"early{number}")
            racing = [pool.submit(export, f"vm{number}.{racer}") for racer in range(2)]
            server.rpc("bdev_aio_delete", name="disk")
            for call in racing:
                call.result()
    server.rpc("bdev_aio_create", name="disk", filename=str(new))
    assert set(served(server).values()) == {None}
    assert all("deleted" in disk["cause"] for disk in disks(server).values())
    server = restart(server, serve)
    assert names(server) == ["disk"]
    assert not any(served(server).values())


def test_part_that_only_drains_takes_no_socket_or_limit(serve):
    server = serve()
    server.rpc("bdev_null_create", name="a", **SMALL)
    server.rpc("bdev_error_create", base_name="a")
    server.rpc("bdev_passthru_create", name="b", base_bdev_name="EE_a")
    server.rpc("bdev_split_create", base_bdev="b", split_count=2)
    server.rpc("vhost_create_blk_controller", ctrlr="vm", dev_name="bp1")
    server.rpc("bdev_error_inject_error", name="EE_a", io_type="read", error_type="pending")
    with Disk(server.socket("vm")) as guest, ThreadPoolExecutor() as pool:
        guest.submit(Op.READ, 0, 512)
        wait_for(lambda: server.rpc("bdev_get_iostat", name="EE_a")["bdevs"][0]["queue_depth"])
        deleting = pool.submit(server.rpc, "bdev_passthru_delete", name="b")
        try:
            wait_for(lambda: served(server) == {"vm": None})
            assert "bp0" in names(server)
            failure(server, "vhost_create_blk_controller", ctrlr="late", dev_name="bp0")
            failure(server, "bdev_set_qos_limit", name="bp0", rw_ios_per_sec=1000)
        finally:
            server.rpc("bdev_error_inject_error", name="EE_a", io_type="clear")
        deleting.result()


def test_guest_of_a_deleted_bdev_gets_errors_from_its_namesake(serve):
    server = serve(STATE)
    server.rpc("ferrule_disk_add", disk="a=ram:1M")
    with Disk(server.socket("a")) as guest:
        server.rpc("bdev_malloc_delete", name="a")
        server.rpc("bdev_malloc_create", name="a", **SMALL)
        server.rpc("ferrule_state_sync")
        assert guest.wait(guest.submit(Op.READ, 0, 512)).status == Status.IOERR


def test_coalescing_ends_with_its_controller(serve):
    server = serve(STATE)
    server.rpc("ferrule_disk_add", disk="a=null:1M")
    (usual,) = server.rpc("vhost_get_controllers")
    server.rpc("vhost_controller_set_coalescing", ctrlr="a", delay_base_us=80, iops_threshold=1000)
    server.rpc("bdev_null_delete", name="a")
    server.rpc("vhost_delete_controller", ctrlr="a")
    server.rpc("ferrule_disk_add", disk="a=null:1M")
    assert server.rpc("vhost_get_controllers") == [usual]
    assert restart(server, serve).rpc("vhost_get_controllers") == [usual]


@pytest.mark.parametrize("waited", [False, True])
def test_split_that_failed_does_not_come_back_on_another_bdev(serve, waited):
    server = serve(STATE)
    split = {"base_bdev": "a", "split_count": 2, "split_size_mb": 4}
    if waited:
        server.rpc("bdev_split_create", **split)
    server.rpc("bdev_null_create", name="a", **SMALL)
    if not waited:
        failure(server, "bdev_split_create", **split)
    server.rpc("bdev_null_delete", name="a")
    server.rpc("bdev_null_create", name="a", num_blocks=4096, block_size=4096)
    assert names(server) == names(restart(server, serve)) == ["a"]


def test_limit_for_a_detached_target_does_not_go_to_a_later_disk(serve, workdir):
    with socket.socket() as unanswering:
        unanswering.bind(("127.0.0.1", 0))
        target = {"name": "r", "trtype": "tcp", "traddr": "127.0.0.1", "subnqn": "nqn.2014-08.a:b"}
        target["trsvcid"] = str(unanswering.getsockname()[1])
        calls = [
            {"method": "bdev_nvme_attach_controller", "params": target},
            {"method": "bdev_set_qos_limit", "params": {"name": "rn1", "rw_ios_per_sec": 1000}},
        ]
        (workdir / "c.json").write_text(json.dumps({"subsystem": "bdev", "config": calls}))
        server = serve(STATE, "-c", "c.json")
        assert "bdev_set_qos_limit" in unrestored(server)
        server.rpc("bdev_nvme_detach_controller", name="r")
    server.rpc("ferrule_disk_add", disk="rn1=null:1M")
    assert limit(server, "rn1") == limit(restart(server, serve), "rn1") == 0


@pytest.mark.parametrize("split_first", [False, True], ids=["socket-first", "split-first"])
@pytest.mark.parametrize(
    ("divided", "exported"), [("a", "a"), ("a", "EE_a"), ("EE_a", "a"), ("EE_a", "EE_a")]
)
def test_base_of_a_split_is_served_only_read_only(serve, divided, exported, split_first):
    server = serve()
    server.rpc("bdev_malloc_create", name="a", **SMALL)
    export = {"ctrlr": "whole", "dev_name": exported}
    calls = [
        ("vhost_create_blk_controller", export),
        ("bdev_split_create", {"base_bdev": divided, "split_count": 2}),
    ]
    (method, params), (second_method, second_params) = calls[::-1] if split_first else calls
    # A layer may come over a bdev that is served, but a writable socket may not come under one.
    early = "EE_a" in (divided, exported) and (split_first or exported == "EE_a")
    if early:
        server.rpc("bdev_error_create", base_name="a")
    server.rpc(method, **params)
    if divided == "EE_a" and not early:
        server.rpc("bdev_error_create", base_name="a")
    before = config(server)
    assert "would write under" in cause(server, second_method, **second_params)
    assert config(server) == before

    if not split_first:
        server.rpc("vhost_delete_controller", ctrlr="whole")
        server.rpc(second_method, **second_params)
    server.rpc("vhost_create_blk_controller", **export, readonly=True)
    server.rpc("vhost_create_blk_controller", ctrlr="part", dev_name=f"{divided}p1")
    with Disk(server.socket("part")) as part, Disk(server.socket("whole")) as whole:
        part.write(0, b"p" * 512)
        assert whole.read(MIB, 512) == b"p" * 512


@pytest.mark.parametrize("form", ["config", "state"])
def test_file_that_serves_a_base_beside_its_parts_loads_with_a_warning(serve, workdir, form):
    bdevs = [
        {"method": "bdev_malloc_create", "params": {"name": "a", **SMALL}},
        {"method": "bdev_split_create", "params": {"base_bdev": "a", "split_count": 2}},
    ]
    sockets = [
        {"method": "vhost_create_blk_controller", "params": {"ctrlr": name, "dev_name": name}}
        for name in ("a", "ap0")
    ]
    parts = [{"subsystem": "bdev", "config": bdevs}, {"subsystem": "vhost_blk", "config": sockets}]
    extra = {"ferrule_state": 1, "namespaces": {}} if form == "state" else {}
    (workdir / f"{form}.json").write_text(json.dumps(extra | {"subsystems": parts}))
    server = settle(serve(STATE, *(["-c", "config.json"] if form == "config" else [])))
    for _ in range(2):
        assert served(server) == {"a": "a", "ap0": "ap0"}
        server.stop()  # so that the log is whole
        assert any("warning" in line and "write under" in line for line in server.log().split("\n"))
        server = restart(server, serve)


def test_passthru_waits_for_its_base_and_shows_its_bytes(serve, workdir):
    server = serve(STATE)
    assert server.rpc("bdev_passthru_create", name="thru", base_bdev_name="a") == "thru"
    assert names(server) == []
    server.rpc("bdev_aio_create", name="a", filename=str(image(workdir / "a.img")))
    server.rpc("vhost_create_blk_controller", ctrlr="vm", dev_name="thru")
    server.rpc("bdev_set_qos_limit", name="thru", rw_ios_per_sec=5000)
    server = restart(server, serve)
    assert (limit(server, "thru"), limit(server, "a")) == (5000, 0)
    with Disk(server.socket("vm")) as guest:
        guest.write(512, b"t" * 512)
    assert (workdir / "a.img").read_bytes()[512:1024] == b"t" * 512
    assert disks(server)["vm"]["source"] == f"passthru on {workdir / 'a.img'}"
    assert "no passthru bdev" in cause(server, "bdev_passthru_delete", name="a")
    server.rpc("bdev_passthru_delete", name="thru")
    assert (names(server), served(server)) == (["a"], {"vm": None})


def test_version_2_is_restored_with_what_it_knows(serve, workdir):
    text = (ROOT / "tests" / "data" / "state-v2.json").read_text()
    (workdir / "state.json").write_text(text.replace("@DIRECTORY@", str(workdir)))
    image(workdir / "root.img", first_bytes=b"QFI\xfb")
    before = saved(workdir)
    server = settle(serve(STATE))
    assert served(server) == {"root": "root", "vm1": "poolp1"}
    assert limit(server, "root") == 5000
    assert server.rpc("vhost_get_controllers", name="vm1")[0]["delay_base_us"] == 20
    assert {name: disk["guest"] for name, disk in disks(server).items()} == {
        "root": True,
        "vm1": False,
    }
    server.stop()
    assert "qcow2" not in server.log()
    assert saved(workdir) == before
