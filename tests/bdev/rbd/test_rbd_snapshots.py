"""Ceph's own snapshots, through ferrulectl."""

import threading

from harness.blk import Op, Status
from harness.ctl import Ctl
from harness.memory import MIB
from harness.state import STATE, cause, leave

OLD, NEW = b"o" * 4096, b"n" * 4096


def test_snapshot_rollback_and_deletion(cluster, image, host, attach):
    name = image()
    flags = STATE, f"--disk=vm={cluster.source(name)}"
    server = host("a", *flags)
    ctl, disk = Ctl(server.rpc_path), attach(server)
    disk.write(0, OLD)
    [listed] = ctl.json("snapshot", "vm", "one")
    assert (listed["name"], listed["size"]) == ("one", 16 * MIB)
    assert [snapshot["name"] for snapshot in cluster.ask("snap", "ls", name)] == ["one"]
    assert "already has" in cause(server, "ferrule_snapshot_create", names=["vm"], snapshot="one")
    disk.write(0, NEW)
    server.rpc("ferrule_disk_resize", name="vm", size="20M")

    one = {"name": "vm", "snapshot": "one"}
    server.rpc("ferrule_disk_add", disk=f"old={cluster.source(f'{name}@one')}")
    old = attach(server, "old")
    assert (old.size, old.read(0, 4096)) == (16 * MIB, OLD)
    assert old.wait(old.submit(Op.WRITE, 0, NEW)).status == Status.IOERR
    assert "is being served" in cause(server, "ferrule_snapshot_delete", **one)
    leave(server, old, "old")
    server.rpc("ferrule_disk_remove", name="old")

    disk.stop()  # as QEMU does for a guest that is paused
    assert "guest connected" in cause(server, "ferrule_snapshot_rollback", **one, force=True)
    server.rpc("ferrule_state_sync")
    server.kill()
    server = host("a", *flags)
    assert "had a guest" in ctl.refusal("rollback", "vm", "one")
    with host("b", f"{flags[1]},shared"):
        assert "another writer" in cause(server, "ferrule_snapshot_rollback", **one, force=True)
    ctl("rollback", "vm", "one", "--force")
    disk = attach(server)
    assert (disk.size, disk.read(0, 4096)) == (16 * MIB, OLD)

    assert ctl.json("snapshot", "vm", "one", "--delete") == cluster.ask("snap", "ls", name) == []
    assert "has no snapshot" in cause(server, "ferrule_snapshot_delete", **one)
    assert ctl.json("snapshot", "vm", "one")[0]["id"] != listed["id"]


def test_images_are_snapshotted_at_one_instant_or_not_at_all(cluster, image, host, attach):
    """A guest counts on one disk and then on the other, so they never differ by more than one."""
    names = [image(size="1M"), image(size="1M")]
    server = host("a", *(f"--disk={name}={cluster.source(name)}" for name in names))
    disks = [attach(server, name) for name in names]
    call = {"target": server.rpc, "args": ["ferrule_snapshot_create"]}
    snapshotter, count = threading.Thread(**call, kwargs={"names": names, "snapshot": "s"}), 0
    while count <= 5 or snapshotter.is_alive():
        count += 1
        for disk in disks:
            disk.write(0, count.to_bytes(512))
        if count == 5:
            snapshotter.start()
    counts = [int.from_bytes(cluster.rbd("export", f"{name}@s", "-")[:512]) for name in names]
    assert counts[1] >= 5
    assert counts[0] - counts[1] in (0, 1)

    server.rpc("ferrule_snapshot_delete", name=names[0], snapshot="s")
    assert "already has" in cause(server, "ferrule_snapshot_create", names=names, snapshot="s")
    assert server.rpc("ferrule_snapshot_list", name=names[0]) == []
