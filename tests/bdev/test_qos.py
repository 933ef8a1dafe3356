"""Rate limits. The tests bound rates only from above, which holds on any machine."""

import time

import pytest

from harness.blk import Disk, Op, Status
from harness.memory import KIB, MIB
from harness.model import compare_with_model
from harness.server import RpcError, wait_for

BURST_SECONDS = 0.025
NO_LIMITS = dict.fromkeys(
    ["rw_ios_per_sec", "rw_mbytes_per_sec", "r_mbytes_per_sec", "w_mbytes_per_sec"], 0
)


def limit(rig, export, **limits):
    rig.rpc("bdev_set_qos_limit", name=export.name, **limits)


def describe(rig, export):
    return rig.rpc("bdev_get_bdevs", name=export.name)[0]


def seconds_for(disks, ops, size, count):
    """Times `count` requests of each op on each queue of each disk."""
    start = time.monotonic()
    for disk in disks:
        for queue in range(len(disk.rings)):
            for op in ops * count:
                disk.submit(op, 0, size if op == Op.READ else bytes(size), queue=queue)
    for disk in disks:
        assert {request.status for request in disk.drain()} == {Status.OK}
    return time.monotonic() - start


def hold_reads(disk):
    """Reads that take minutes at 1 MiB a second, longer than any wait of a test."""
    buffer = disk.buffer(bytes(MIB), writable=True)
    return [disk.post_data(Op.READ, 0, [buffer] * 8, direct=0) for _ in range(30)]


@pytest.mark.parametrize(
    ("limits", "ops", "size", "seconds"),
    [
        ({"rw_ios_per_sec": 1000}, [Op.READ, Op.WRITE], 512, 0.08),
        ({"rw_mbytes_per_sec": 10}, [Op.READ, Op.WRITE], 32 * KIB, 0.25),
        ({"r_mbytes_per_sec": 5, "rw_ios_per_sec": 9000}, [Op.READ], 32 * KIB, 0.25),
        ({"w_mbytes_per_sec": 5}, [Op.WRITE], 32 * KIB, 0.25),
    ],
)
def test_a_limit_holds_over_all_queues_together(rig, limits, ops, size, seconds):
    export = rig.export()
    limit(rig, export, **limits)
    assert seconds_for([export.attach(2)], ops, size, 20) > seconds - BURST_SECONDS


def test_a_group_shares_a_limit_that_may_change(rig):
    exports = rig.export(), rig.export()
    disks = [export.attach() for export in exports]
    rig.rpc("ferrule_qos_group_set", group="tenant", rw_ios_per_sec=50000)
    for export in exports:
        limit(rig, export, group="tenant")
    rig.rpc("ferrule_qos_group_set", group="tenant", r_mbytes_per_sec=5)
    assert seconds_for(disks, [Op.READ], 32 * KIB, 20) > 0.25 - BURST_SECONDS
    shared = {"name": "tenant", "rw_ios_per_sec": 50000, "r_mbytes_per_sec": 5}
    assert describe(rig, exports[0])["qos_group"] == NO_LIMITS | shared
    limit(rig, exports[0], group="")
    assert "qos_group" not in describe(rig, exports[0])
    with pytest.raises(RpcError, match=exports[1].name):
        rig.rpc("ferrule_qos_group_delete", group="tenant")
    exports[1].delete_bdev()
    rig.rpc("ferrule_qos_group_delete", group="tenant")
    with pytest.raises(RpcError, match="does not exist"):
        limit(rig, exports[0], group="tenant")


def test_a_greedy_member_does_not_starve_its_group(rig):
    greedy, modest = rig.export("null"), rig.export()
    rig.rpc("ferrule_qos_group_set", group="crowd", rw_mbytes_per_sec=1)
    for export in greedy, modest:
        limit(rig, export, group="crowd")
    hold_reads(greedy.attach())
    greedy.wait_in_flight(30)
    disk = modest.attach()
    for _ in range(10):
        disk.read(0, 4 * KIB)
    assert greedy.sessions()[0]["inflight_task_cnt"] > 20
    limit(rig, greedy, group="")


@pytest.mark.parametrize("new", [0, 100000])
def test_raising_or_lifting_a_limit_frees_the_requests_that_wait(rig, new):
    export = rig.export("null")
    disk = export.attach()
    limit(rig, export, r_mbytes_per_sec=1)
    disk.write(0, bytes(MIB))
    hold_reads(disk)
    export.wait_in_flight(30)
    disk.write(0, bytes(MIB))
    disk.flush()
    assert disk.outstanding > 20
    limit(rig, export, r_mbytes_per_sec=new)
    assert {request.status for request in disk.drain()} == {Status.OK}


def test_data_is_intact_under_limits(rig):
    export = rig.export("uring")
    limit(rig, export, rw_ios_per_sec=2000, rw_mbytes_per_sec=20, w_mbytes_per_sec=10)
    compare_with_model(export.attach(2), seed=3, count=200, span=256 * KIB)


def test_a_read_only_bdev_stays_so_when_its_limit_is_lifted(rig):
    export = rig.export("uring", bdev={"readonly": True})
    disk = export.attach()
    for rate in 1, 0:
        limit(rig, export, w_mbytes_per_sec=rate)
        assert disk.wait(disk.submit(Op.WRITE, 0, bytes(512))).status == Status.IOERR


@pytest.mark.parametrize("ending", ["delete", "delete the part", "stop"])
def test_a_tiny_limit_holds_up_no_deletion_or_shutdown(serve, ending):
    server = serve("--disk=base=null:8M,ro")
    server.rpc("bdev_split_create", base_bdev="base", split_count=1)
    server.rpc("vhost_create_blk_controller", ctrlr="vm", dev_name="basep0")
    for name in "base", "basep0":
        server.rpc("bdev_set_qos_limit", name=name, rw_mbytes_per_sec=1)
    with Disk(server.socket("vm")) as disk:
        hold_reads(disk)
        wait_for(
            lambda: server.rpc("bdev_get_iostat", name="basep0")["bdevs"][0]["queue_depth"] == 30,
            "the reads to wait",
        )
        if ending == "stop":
            server.stop()
        elif ending == "delete":
            server.rpc("bdev_null_delete", name="base")
        else:
            server.rpc("bdev_split_delete", base_bdev="base")
        assert [request.status for request in disk.drain()] == [Status.OK] * 30
    if ending == "delete the part":
        with Disk(server.socket("base")) as disk:
            assert seconds_for([disk], [Op.READ], 128 * KIB, 1) > 0.125 - BURST_SECONDS


def test_limits_are_set_and_shown_as_in_spdk(rig):
    export = rig.export()
    limit(rig, export, rw_ios_per_sec=1500, w_mbytes_per_sec=7)
    limit(rig, export, r_mbytes_per_sec=9, w_mbytes_per_sec=0)
    wanted = NO_LIMITS | {"rw_ios_per_sec": 2000, "r_mbytes_per_sec": 9}
    assert describe(rig, export)["assigned_rate_limits"] == wanted
    for params, code in ({"name": export.name}, -22), ({"name": "x", "rw_ios_per_sec": 0}, -19):
        with pytest.raises(RpcError) as refusal:
            rig.rpc("bdev_set_qos_limit", **params)
        assert refusal.value.code == code
    limit(rig, export, **dict.fromkeys(NO_LIMITS, 2**62))
    export.attach().read(0, MIB)
