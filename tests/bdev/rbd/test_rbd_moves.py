"""Moves to and from RBD images."""

import pytest

from harness import move
from harness.memory import MIB
from harness.model import Workload, assert_same
from harness.server import RpcError, wait_for
from harness.state import cause


def test_disk_moves_into_ceph_and_out_with_its_holes(cluster, host, attach, workdir):
    """The image is full of a former tenant's data, of which nothing may show."""
    content = move.sparse_image(workdir / "a.img", 16 * MIB)
    cluster.rbd("import", "--object-size=1M", "-", "used", input=b"t" * 16 * MIB)
    server, other = host("a", *move.SERVER), host("b")
    server.rpc("ferrule_disk_add", disk=f"vm={workdir}/a.img")
    workload = Workload(attach(server), seed=4, span=MIB)
    move.move(server, cluster.source("used"), workload=workload, force=True)
    expected = workload.finish() + content[MIB:]
    assert_same(cluster.rbd("export", "used", "-"), expected, "the image")

    def joins():
        try:
            return other.rpc("ferrule_disk_add", **shared)
        except RpcError:
            return False

    shared, last = {"disk": f"vm={cluster.source('used')},shared"}, workdir / "b.img"
    wait_for(joins, "the move to let others in")
    assert "another writer" in cause(server, "ferrule_move_start", name="vm", destination=str(last))
    other.rpc("ferrule_disk_remove", name="vm")
    move.start(server, last, bandwidth=move.CRAWL)
    move.wait_copying(server)
    assert "moving the disk" in cause(other, "ferrule_disk_add", **shared)
    move.hurry(server)
    move.finish(server)
    assert_same(last.read_bytes(), expected, "the file")
    assert move.allocated(last) <= 8 * MIB


@pytest.mark.slow
def test_move_between_images_goes_on_through_a_takeover(cluster, host):
    server = host("a", *move.SERVER)
    for name in "from", "to":
        cluster.rbd("create", "--size=4M", name)
    server.rpc("ferrule_disk_add", disk=f"vm={cluster.source('from')}")
    move.carry_over(server, cluster.source("to"), *move.SERVER)
