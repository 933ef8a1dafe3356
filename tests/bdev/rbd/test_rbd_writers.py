"""Who may write an image: crashes, second writers, blocklisting, and a cluster that is down."""

import signal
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


@pytest.mark.parametrize("features", ["exclusive-lock", "layering"])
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


def test_writer_of_another_host_is_fenced_once_it_has_no_watch(cluster, image, host):
    """The rados tool leaves a record as any host would, and ends without ever having a watch."""
    name = image()
    header = f"rbd_header.{cluster.ask('info', name)['id']}"
    record = "--lock-type=shared", "--lock-cookie=1 another-boot 1/1 0"
    cluster.run("rados", "-p", "rbd", "lock", "get", header, "ferrule.writers", *record)
    server = host("a", f"--disk=vm={cluster.source(name)}")
    address = server.log().partition(", which has fallen silent")[0].split()[-1]
    assert address.removeprefix("v1:") in cluster.blocklist()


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


def test_stalled_cluster_is_a_bounded_pause_for_its_own_disks(cluster, image, host, attach):
    source = cluster.source(image(size="128M"))
    flags = f"--disk=vm={source}", f"--disk=idle={cluster.source(image())}", "--disk=ram=ram:1M"
    server = host("a", *flags)

    def resident():
        return int(proc_status(Path(f"/proc/{server.pid}"))["RssAnon"].split()[0]) << 10

    with Disk(server.socket("vm"), 1, 256) as disk:
        disk.write(0, OLD)
        data = Buffer(disk.buffer(NEW * 512).address, 2 * MIB, False)
        before = resident()
        with cluster.stalled():
            requests = [disk.post_data(Op.WRITE, at * 2 * MIB, [data]) for at in range(64)]
            wait_for(lambda: health(server)["state"] == health(server, "idle")["state"] != "ok")
            assert health(server)["state"] == "stalled"
            assert SANITIZED or resident() - before < 64 * MIB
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
