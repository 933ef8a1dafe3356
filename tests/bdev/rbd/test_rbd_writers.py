"""Who may write an image: crashes, second writers, blocklisting, and a cluster that is down."""

import os
import signal
import uuid
from pathlib import Path

import pytest

from harness.blk import Disk, Op, Status
from harness.memory import MIB
from harness.model import Workload, assert_same
from harness.rig import proc_status, threads
from harness.ring import Buffer
from harness.server import wait_for
from harness.state import SANITIZED, STATE, cause, disks, health, leave, settle

OLD, NEW = b"o" * 4096, b"n" * 4096
BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


def writer_address(cluster, name):
    [lock] = cluster.ask("lock", "ls", name)
    return lock["address"]


def in_flight(server, bdev="vm"):
    [controller] = server.rpc("vhost_get_controllers", name=bdev)
    return sum(session["inflight_task_cnt"] for session in controller["sessions"])


@pytest.mark.parametrize("kills", [2, pytest.param(100, marks=pytest.mark.slow)])
def test_new_server_fences_its_dead_predecessor_alone(cluster, image, host, attach, kills):
    """The bystander shares the image, and is stopped: it is as silent as the dead, but lives."""
    name = image()
    flag = f"--disk=vm={cluster.source(name)},shared"
    bystander, server = host("b", flag), host("a", flag)
    disk = attach(server, "vm", 2)
    workload = Workload(disk, seed=3, span=2 * MIB)
    expected = cluster.blocklist()
    for _ in range(kills):
        workload.run(50)
        expected.add(writer_address(cluster, name))
        workload.fill()
        server.kill()
        bystander.process.send_signal(signal.SIGSTOP)
        try:
            server = host("a", flag)
        finally:
            bystander.process.send_signal(signal.SIGCONT)
        assert cluster.ask("lock", "ls", name) == []  # so no write waits for Ceph's time-out
        disk.reconnect()
    assert_same(workload.finish(), cluster.rbd("export", name, "-")[: 2 * MIB], "the image")
    assert cluster.blocklist() == expected

    other = attach(bystander)
    server.kill()
    other.write(0, NEW)
    assert "whose process has died" in bystander.log()
    assert health(bystander)["state"] == "ok"


@pytest.mark.parametrize(
    "features", ["exclusive-lock", pytest.param("layering", marks=pytest.mark.slow)]
)
def test_second_writer_is_refused_unless_shared(cluster, image, host, attach, features):
    source = cluster.source(image(f"--image-feature={features}"))
    first, second = host("a", f"--disk=vm={source}"), host("b")
    for server in first, second:
        refusal = cause(server, "ferrule_disk_add", disk=f"again={source}")
        assert f"process {first.pid} of this host" in refusal
    second.rpc("ferrule_disk_add", disk=f"vm={source},shared")
    here, there = attach(first), attach(second)
    for writer, reader, data in (here, there, OLD), (there, here, NEW), (here, there, OLD):
        writer.write(MIB, data)
        assert reader.read(MIB, 4096) == data
    leave(second, there)
    second.rpc("ferrule_disk_remove", name="vm")
    first.stop()
    second.rpc("ferrule_disk_add", disk=f"vm={source}")
    assert "fenced" not in first.log() + second.log()


def test_other_programs_locks_are_respected(cluster, image, host):
    server, name = host("a"), image()
    add = {"disk": f"vm={cluster.source(name)}"}
    with cluster.writing(name):
        assert "another writer has it" in cause(server, "ferrule_disk_add", **add)
    cluster.rbd("lock", "add", locked := image(), "mine")
    assert "rbd lock rm" in cause(server, "ferrule_disk_add", disk=f"vm={cluster.source(locked)}")


def leave_record(cluster, name, cookie):
    """The rados tool leaves a record as any server would, and ends without ever having a watch."""
    header = f"rbd_header.{cluster.ask('info', name)['id']}"
    record = "--lock-type=shared", f"--lock-cookie={cookie}"
    cluster.run("rados", "-p", "rbd", "lock", "get", header, "ferrule.writers", *record)


def test_silent_writer_of_another_host_is_fenced_by_a_command_alone(cluster, image, host):
    """A server that keeps trying its disk must not end another host's guests over a hiccup."""
    name, elsewhere = image(), f"1 {uuid.uuid4()} 1/1 1 0 elsewhere"
    add = {"disk": f"vm={cluster.source(name)}"}
    with host("a", STATE) as server:
        server.rpc("ferrule_disk_add", **add)
    cluster.rbd("rename", name, f"{name}-away")
    server = host("a", STATE)
    leave_record(cluster, f"{name}-away", elsewhere)
    cluster.rbd("rename", f"{name}-away", name)
    wait_for(lambda: "host elsewhere); it has fallen silent" in str(disks(server)["vm"]["cause"]))
    assert "fenced" not in server.log()
    server.rpc("ferrule_disk_remove", name="vm")
    server.rpc("ferrule_disk_add", **add)
    address = server.log().partition(", which has fallen silent")[0].split()[-1]
    assert address.removeprefix("v1:") in cluster.blocklist()

    server.rpc("ferrule_snapshot_create", names=["vm"], snapshot="s")
    leave_record(cluster, name, elsewhere)  # as the source of a migration does whose host dies
    server.rpc("ferrule_snapshot_rollback", name="vm", snapshot="s")
    assert server.log().count("which has fallen silent") == 2


def test_dead_writer_is_known_although_its_pid_is_in_use_again(cluster, image, host):
    boot, namespace = BOOT_ID.read_text().strip(), os.stat("/proc/self/ns/pid").st_ino
    leave_record(cluster, name := image(), f"1 {boot} {namespace}/{os.getpid()} 1 0 here")
    assert "whose process has died" in host("a", f"--disk=vm={cluster.source(name)}").log()


def test_guest_waits_if_its_server_was_fenced_and_never_knew(cluster, image, host, attach, workdir):
    name = image()
    flag = f"--disk=vm={cluster.source(name)},shared"
    (boot := workdir / "boot_id").write_text(f"{uuid.uuid4()}\n")
    script = f'mount --bind {boot} {BOOT_ID} && exec "$@"'
    other_host = {"prefix": ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "-"]}
    server = host("a", flag, **other_host)
    disk = attach(server)
    disk.write(0, OLD)
    server.kill()
    disk.submit(Op.WRITE, 0, OLD)
    # Its watch would end by itself in 30 s.
    cluster.run("ceph", "osd", "blocklist", "add", writer_address(cluster, name))
    wait_for(lambda: not cluster.ask("status", name)["watchers"])
    there = attach(host("b", flag))
    there.write(0, NEW)

    server = host("a", flag, **other_host)
    disk.reconnect()
    wait_for(lambda: disk.reap() or "server was fenced" in (disks(server)["vm"]["cause"] or ""))
    assert there.read(0, 4096) == NEW

    leave(server, disk)
    disk = attach(server)  # a guest that has started since is not in doubt, after a crash either
    disk.write(4096, NEW)
    header = f"rbd_header.{cluster.ask('info', name)['id']}"
    wait_for(lambda: b"fenced" not in cluster.run("rados", "-p", "rbd", "listxattr", header))
    server.kill()
    host("a", flag, **other_host)
    disk.reconnect()
    assert disk.read(0, 8192) == NEW * 2


def test_blocklisted_server_says_so_and_never_writes_again(cluster, image, host, attach):
    name, neighbour = image(), image()
    flags = f"--disk=vm={cluster.source(name)}", f"--disk=idle={cluster.source(neighbour)}"
    server = host("a", *flags)
    disk, idle = attach(server), attach(server, "idle")
    disk.write(0, OLD)
    address = writer_address(cluster, name)
    cluster.run("ceph", "osd", "blocklist", "add", address)
    successor = host("b", flags[0])
    attach(successor).write(0, NEW)
    assert disk.wait(disk.submit(Op.WRITE, 0, OLD)).status == Status.IOERR
    wait_for(lambda: health(server)["state"] == health(server, "idle")["state"] == "fenced")
    assert "blocklisted this server" in server.log()

    cluster.run("ceph", "osd", "blocklist", "rm", address)  # as if it had expired
    for guest in disk, idle:
        for request in (Op.WRITE, 0, OLD), (Op.READ, 0, 4096), (Op.FLUSH,):
            assert guest.wait(guest.submit(*request)).status == Status.IOERR
    assert cluster.rbd("export", name, "-")[:4096] == NEW

    idle.reset()  # a guest that starts afresh has nothing stale, and gets a new connection
    idle.write(0, NEW)
    assert health(server, "idle")["state"] == "ok"

    successor.stop()
    server.stop()
    server = host("a", flags[0])
    disk.reconnect()
    request = disk.submit(Op.READ, 0, 4096)
    wait_for(lambda: "its server was fenced" in (disks(server)["vm"]["cause"] or ""))
    assert disk.reap() == []
    server.rpc("ferrule_disk_accept", name="vm")
    assert disk.finish(request) == NEW


@pytest.mark.slow
def test_blocklisted_server_that_lacks_the_lock_queues_no_write(cluster, image, host, attach):
    name = image()
    flag = f"--disk=vm={cluster.source(name)},shared"
    server = host("a", flag)
    [watcher] = cluster.ask("status", name)["watchers"]
    disk = attach(server)
    attach(host("b", flag)).write(0, NEW)
    server.process.send_signal(signal.SIGSTOP)
    cluster.run("ceph", "osd", "blocklist", "add", watcher["address"])
    write = disk.submit(Op.WRITE, 0, OLD)
    server.process.send_signal(signal.SIGCONT)
    assert disk.wait(write).status == Status.IOERR
    assert cluster.rbd("export", name, "-")[:4096] == NEW


def test_stalled_cluster_is_a_bounded_pause_for_its_own_disks(cluster, image, host, attach):
    source = cluster.source(image(size="128M"))
    flags = f"--disk=vm={source}", f"--disk=idle={cluster.source(image())}", "--disk=ram=ram:1M"
    crumbs = image("--image-feature=layering", size="128M", object_size="4K")
    server = host("a", *flags, f"--disk=crumbs={cluster.source(crumbs)}")
    crumbs = attach(server, "crumbs")

    def resident():
        return int(proc_status(Path(f"/proc/{server.pid}"))["RssAnon"].split()[0]) << 10

    with Disk(server.socket("vm"), 1, 256) as disk:
        disk.write(0, OLD)
        data = Buffer(disk.buffer(NEW * 512).address, 2 * MIB, False)
        before = resident()
        with cluster.stalled():
            requests = [disk.post_data(Op.WRITE, at * 2 * MIB, [data]) for at in range(64)]
            for at in range(0, 128 * MIB, 16 * MIB):
                crumbs.submit_range(Op.DISCARD, at, 16 * MIB)
            wait_for(lambda: health(server)["state"] == health(server, "idle")["state"] != "ok")
            assert health(server)["state"] == "stalled"
            assert SANITIZED or resident() - before < 2 * 48 * MIB
            assert (disk.reap(), in_flight(server)) == ([], 64)
            attach(server, "ram").write(0, NEW)
            assert "does not answer" in cause(server, "ferrule_disk_resize", name="vm", size="1G")
            server.rpc("ferrule_disk_remove", name="idle")
            server.stop()
        server = host("a", flags[0])
        disk.reconnect()
        disk.drain()
        assert {request.status for request in requests} == {Status.OK}
        assert disk.read(128 * MIB - 4096, 4096) == NEW
        disk.discard(0, 128 * MIB)


def test_cluster_that_is_down_at_the_start_is_waited_for(cluster, image, serve, attach):
    flags = STATE, f"--disk=vm={cluster.source(image())}", "--disk=ram=ram:1M"
    with cluster.without_monitor():
        serve(*flags).stop()
        server = serve(*flags)
        assert "waits for its Ceph cluster" in disks(server)["vm"]["cause"]
        attach(server, "ram").write(0, NEW)
    attach(server).write(0, NEW)
    assert disks(settle(server))["vm"]["state"] == "up"


@pytest.mark.slow
def test_caller_is_told_of_a_cluster_that_is_down(cluster, image, host):
    server, add = host("a"), {"disk": f"vm={cluster.source(image())}"}
    with cluster.stalled():
        assert "has not answered for 10 s" in cause(server, "ferrule_disk_add", **add)
    wait_for(lambda: "rbd-keeper" not in {task["Name"] for task in threads(server)})
    server.rpc("ferrule_disk_add", **add)
