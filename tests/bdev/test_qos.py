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
        ({"ios_per_sec": 500}, [Op.READ, Op.WRITE], 512, 0.16),
        ({"ios_per_sec": 100, "burst_ios_per_sec": 500}, [Op.READ, Op.WRITE], 512, 0.16),
        ({"write_bytes_per_sec": 200_000}, [Op.WRITE], 512, 0.1),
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
    shared["rate_limits"] = {"ios_per_sec": 50000, "read_bytes_per_sec": 5 * MIB}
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


def test_exact_limits_and_spdks_replace_each_other_and_outlive_the_server(serve, workdir):
    flags = "--disk=a=null:1M", "--state-file", workdir / "state.json"
    exact = {"ios_per_sec": 500, "burst_ios_per_sec": 3000, "read_bytes_per_sec": 1_500_000}

    def limits():
        [bdev] = server.rpc("bdev_get_bdevs", name="a")
        assert bdev["rate_limits"] == bdev["qos_group"]["rate_limits"]
        return bdev["rate_limits"]

    def change(**params):
        server.rpc("ferrule_qos_group_set", group="g", **params)
        server.rpc("bdev_set_qos_limit", name="a", group="g", **params)

    with serve(*flags) as server:
        change(rw_ios_per_sec=500, r_mbytes_per_sec=1)
        assert limits() == {"ios_per_sec": 1000, "read_bytes_per_sec": MIB}
        change(**exact)
    server = serve(*flags)
    server.take_over()
    assert limits() == exact | {"burst_seconds": 60, "burst_seconds_left": 60}
    spdk = server.rpc("bdev_get_bdevs", name="a")[0]["assigned_rate_limits"]
    assert spdk == NO_LIMITS | {"rw_ios_per_sec": 500, "r_mbytes_per_sec": 2}
    change(rw_ios_per_sec=2500, r_mbytes_per_sec=0)
    assert limits() == {"ios_per_sec": 3000}
    # What SPDK can say is saved in its words.
    calls = server.rpc("framework_get_config", name="bdev")
    saved = [call["params"] for call in calls if "qos" in call["method"]]
    assert [one.keys() - {"name", "group"} for one in saved] == [NO_LIMITS.keys()] * 2


@pytest.mark.parametrize(
    ("params", "words"),
    [
        ({"ios_per_sec": 5, "rw_ios_per_sec": 5}, "give one"),
        ({"bytes_per_sec": 200}, "at least 4096"),
        ({"burst_ios_per_sec": 500}, "needs a limit to rise from"),
        ({"bytes_per_sec": MIB, "burst_bytes_per_sec": MIB}, "needs a limit to rise from"),
        ({"ios_per_sec": 5, "burst_seconds": 5}, "no rate"),
        ({"ios_per_sec": 5, "burst_ios_per_sec": 9, "burst_seconds": 86401}, "at most 86400"),
    ],
)
def test_a_limit_that_makes_no_sense_is_refused(rig, params, words):
    export = rig.export("null")
    with pytest.raises(RpcError, match=words):
        limit(rig, export, **params)
    with pytest.raises(RpcError, match=words):
        rig.rpc("ferrule_qos_group_set", group="odd", **params)
    assert describe(rig, export)["rate_limits"] == {}
    assert "odd" not in [group["name"] for group in rig.rpc("ferrule_qos_get_groups")]


def test_a_burst_passes_what_its_limit_would_hold_until_its_credit_is_spent(rig):
    """The limit alone would take 25 minutes over the first reads."""
    export = rig.export("null")
    disk = export.attach()
    limit(rig, export, bytes_per_sec=4 * KIB, burst_bytes_per_sec=64 * MIB, burst_seconds=1)
    seconds_for([disk], [Op.READ], 512 * KIB, 12)
    assert describe(rig, export)["rate_limits"]["burst_seconds_left"] == 1
    hold_reads(disk)
    wait_for(lambda: describe(rig, export)["rate_limits"]["burst_seconds_left"] == 0)
    export.wait_in_flight(30 - 7)  # 58 MiB were left
    limit(rig, export, bytes_per_sec=0)
    assert {request.status for request in disk.drain()} == {Status.OK}
