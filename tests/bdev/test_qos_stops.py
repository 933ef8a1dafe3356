"""Rate limits when a ring stops. What must not be waited for would outlast any wait of a test."""

import time

import pytest

from harness.blk import Disk, Op, Status
from harness.memory import KIB, MIB
from harness.rig import CPUS
from harness.server import wait_for

BURST_SECONDS = 0.025


def post_long_reads(disk, count, queue=0):
    """Each takes half a second at 1 MiB a second."""
    buffer = disk.buffer(bytes(64 * KIB), writable=True)
    return [disk.post_data(Op.READ, 0, [buffer] * 8, direct=0, queue=queue) for _ in range(count)]


def wait_taken(server, name, disk):
    def taken():
        left = sum(ring.avail[1] - ring.used_idx for ring in disk.rings)
        (session,) = server.rpc("vhost_get_controllers", name=name)[0]["sessions"]
        return session["inflight_task_cnt"] >= left

    wait_for(taken, "the requests to be taken")


def serve_parts(serve):
    """Disks a and b on parts of a base that is limited to 1 MiB a second."""
    server = serve("-m", f"[{CPUS[0]}]", "--disk=base=null:64M,ro")
    server.rpc("bdev_split_create", base_bdev="base", split_count=2)
    for name, part in ("a", "basep0"), ("b", "basep1"):
        server.rpc("vhost_create_blk_controller", ctrlr=name, dev_name=part)
    server.rpc("bdev_set_qos_limit", name="base", rw_mbytes_per_sec=1)
    return server


@pytest.mark.parametrize("limited", ["base", "basep0"])
def test_a_ring_stops_at_once_and_frees_no_other(serve, limited):
    server = serve_parts(serve)
    server.rpc("bdev_set_qos_limit", name=limited, rw_mbytes_per_sec=1)
    with Disk(server.socket("a"), 2, queue_size=512) as disk:
        post_long_reads(disk, 300, queue=1)  # more than a layer passes on at a time
        wait_taken(server, "a", disk)
        post_long_reads(disk, 30)
        wait_taken(server, "a", disk)
        assert disk.stop_ring(disk.rings[0]) == disk.rings[0].used_idx == 30
        assert disk.rings[1].used_idx < 40
        assert disk.stop_ring(disk.rings[1]) == 300
        assert [request.status for request in disk.drain()] == [Status.OK] * 330


@pytest.mark.parametrize("way", ["reset", "reconnect"])
@pytest.mark.parametrize("scope", ["own", "group", "base"])
def test_resets_are_no_way_round_a_limit(own_rig, scope, way):
    export = own_rig.export("null", split=scope == "base")
    if scope == "group":
        own_rig.rpc("ferrule_qos_group_set", group="tenant", rw_mbytes_per_sec=10)
        own_rig.rpc("bdev_set_qos_limit", name=export.name, group="tenant")
    else:
        own_rig.rpc("bdev_set_qos_limit", name=export.name, rw_mbytes_per_sec=10)
    disk = export.attach()
    buffer = disk.buffer(bytes(64 * KIB), writable=True)

    def count(key):
        return own_rig.rpc("bdev_get_iostat", name=export.name)["bdevs"][0][key]

    start = time.monotonic()
    for _ in range(3):
        for _ in range(10):
            disk.post_data(Op.READ, 0, [buffer], direct=0)
        wait_for(lambda: count("queue_depth") or disk.rings[0].used_idx == disk.rings[0].avail[1])
        if way == "reset":
            disk.stop()
            disk.start()
        else:
            disk.reconnect()
    disk.drain()
    disk.read(0, 512)
    assert time.monotonic() - start > count("bytes_read") / (10 * MIB) - BURST_SECONDS


def test_a_debt_holds_up_no_other_disk(serve):
    server = serve_parts(serve)
    with Disk(server.socket("a")) as debtor:
        post_long_reads(debtor, 128)
        wait_taken(server, "a", debtor)
        debtor.stop()
        debtor.drain()
        debtor.start()
        debtor.submit(Op.READ, 0, 512)
        with Disk(server.socket("b")) as other:
            for _ in range(10):
                other.read(0, 4 * KIB)
        assert debtor.stop() == [128]
        debtor.start()
        server.rpc("bdev_set_qos_limit", name="base", rw_mbytes_per_sec=0)
        assert [request.status for request in debtor.drain()] == [Status.OK]
