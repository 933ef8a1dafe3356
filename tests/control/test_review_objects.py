"""Calls that overlap or fail late, and names that change hands."""

import errno
import json
import os
import socket
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from harness.blk import Disk, Op
from harness.server import TIMEOUT, RpcError, wait_for
from harness.views import failure, names, served

STATE = "--state-file=state.json"
NULL = {"num_blocks": 2048, "block_size": 512}


def test_guest_that_reached_the_socket_of_a_failed_call_is_dropped(serve, workdir):
    serve(STATE).stop()
    slow_failure = "inject=fsync:error=EIO:delay_enter=300000"
    strace = ["strace", "-Dqfo/dev/null", "-etrace=fsync", "-e", slow_failure]
    server = serve(STATE, prefix=strace, env=os.environ | {"ASAN_OPTIONS": "detect_leaks=0"})
    with ThreadPoolExecutor() as pool, socket.socket(socket.AF_UNIX) as guest:
        adding = pool.submit(failure, server, "ferrule_disk_add", disk="a=ram:1M")
        wait_for(lambda: guest.connect_ex(str(server.socket("a"))) == 0 or adding.done())
        assert "nothing has changed" in adding.result().message
        assert (names(server), served(server), server.socket("a").exists()) == ([], {}, False)
    server.kill()


def test_layer_is_not_bound_to_a_base_whose_creation_fails(serve):
    server = serve()
    with ThreadPoolExecutor() as pool:
        with socket.create_server(("127.0.0.1", 0)) as target:
            target.settimeout(TIMEOUT)
            address = {"trtype": "tcp", "traddr": "127.0.0.1", "subnqn": "nqn.2014-08.a:b"}
            address["trsvcid"] = str(target.getsockname()[1])
            attach = "bdev_nvme_attach_controller"
            attaching = pool.submit(failure, server, attach, name="r", **address)
            with target.accept()[0]:
                stacking = pool.submit(server.rpc, "bdev_error_create", base_name="rn1")
                wait([stacking], 0.3)
        attaching.result()
        stacking.result()
    server.rpc("bdev_null_create", name="rn1", **NULL)
    assert names(server) == ["rn1", "EE_rn1"]


def test_split_does_not_count_on_a_deletion_that_then_fails(serve):
    server = serve()
    server.rpc("bdev_null_create", name="a", **NULL)
    server.rpc("bdev_error_create", base_name="a")
    server.rpc("vhost_create_blk_controller", ctrlr="x", dev_name="EE_a")
    server.rpc("bdev_error_inject_error", name="EE_a", io_type="read", error_type="pending")
    with Disk(server.socket("x")) as guest:
        guest.submit(Op.READ, 0, 512)
        guest.write(512, bytes(512))
    with ThreadPoolExecutor() as pool:
        deleting = pool.submit(failure, server, "vhost_delete_controller", ctrlr="x")
        wait([deleting], 0.2)
        with pytest.raises(RpcError, match="would write under"):
            server.rpc("bdev_split_create", base_bdev="EE_a", split_count=2)
        deleting.result()


@pytest.mark.parametrize("bdev", ["a", "b"])
def test_controller_that_took_the_place_of_a_flags_is_restored(serve, bdev):
    args = STATE, "--disk=a=null:1M", "--disk=b=null:1M"
    server = serve(*args)
    server.rpc("vhost_delete_controller", ctrlr="a")
    server.rpc("vhost_create_blk_controller", ctrlr="a", dev_name=bdev, serial="own")
    before = sorted(server.rpc("vhost_get_controllers"), key=str)
    server.kill()
    assert sorted(serve(*args).rpc("vhost_get_controllers"), key=str) == before


@pytest.fixture
def without_flag(serve):
    """A server whose controller x was made on the bdev of a flag that it now lacks."""
    with serve(STATE, "--disk=a=null:1M") as server:
        server.rpc("vhost_create_blk_controller", ctrlr="x", dev_name="a")
    return serve(STATE)


def test_controller_outlasts_a_start_without_the_flag_of_its_bdev(serve, without_flag):
    without_flag.stop()
    with serve(STATE, "--disk=a=null:2M") as server:
        assert served(server) == {"a": "a", "x": None}
    assert served(serve(STATE, "--disk=a=null:1M")) == {"a": "a", "x": "a"}


def test_controller_is_not_lost_with_a_namesake_of_its_bdev(serve, without_flag):
    without_flag.rpc("bdev_null_create", name="a", **NULL)
    assert served(without_flag) == {"x": None}
    assert "not the storage that it was" in without_flag.rpc("ferrule_get_disks")[0]["cause"]
    without_flag.rpc("bdev_null_delete", name="a")
    without_flag.stop()
    assert served(serve(STATE, "--disk=a=null:1M")) == {"a": "a", "x": "a"}


def test_replacing_leaves_a_namesake_of_the_old_bdev_alone(without_flag):
    without_flag.rpc("bdev_malloc_create", name="a", **NULL)
    before = without_flag.rpc("bdev_get_bdevs", name="a")
    without_flag.rpc("ferrule_disk_replace", name="x", source="null:1M")
    assert without_flag.rpc("bdev_get_bdevs", name="a") == before
    assert served(without_flag) == {"x": "x"}


@pytest.fixture
def dead_target():
    with socket.socket() as unanswering:
        unanswering.bind(("127.0.0.1", 0))
        address = {"trtype": "tcp", "traddr": "127.0.0.1", "subnqn": "nqn.2014-08.a:b"}
        yield address | {"trsvcid": str(unanswering.getsockname()[1])}


def test_namesake_of_an_absent_namespace_gets_neither_guest_nor_limit(serve, workdir, dead_target):
    calls = {
        "bdev_nvme_attach_controller": {"name": "r", **dead_target},
        "bdev_set_qos_limit": {"name": "rn1", "rw_ios_per_sec": 1000},
        "vhost_create_blk_controller": {"ctrlr": "x", "dev_name": "rn1"},
    }
    config = [{"method": method, "params": params} for method, params in calls.items()]
    (workdir / "c.json").write_text(json.dumps({"subsystem": "bdev", "config": config}))
    server = serve("-c", "c.json")
    server.rpc("bdev_null_create", name="rn1", **NULL)
    server.rpc("ferrule_state_sync")
    assert server.rpc("bdev_get_bdevs")[0]["assigned_rate_limits"]["rw_ios_per_sec"] == 0
    assert served(server) == {"x": None}


def test_namespace_cannot_take_the_name_of_an_absent_image(serve, workdir, dead_target):
    (workdir / "a.img").write_bytes(bytes(4096))
    with serve(STATE) as server:
        server.rpc("ferrule_disk_add", disk="a=a.img")
    (workdir / "a.img").unlink()
    error = failure(serve(STATE), "bdev_nvme_attach_controller", name="a", nsid=1, **dead_target)
    assert error.code == -errno.EEXIST
