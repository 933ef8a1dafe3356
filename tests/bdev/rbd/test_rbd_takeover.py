"""An image passes to a successor with no fence, and a kill of either side loses nothing."""

import signal

import pytest

from harness import luks
from harness.blk import Op
from harness.memory import MIB
from harness.model import Workload, assert_same
from harness.server import TIMEOUT, wait_for
from harness.state import cause
from harness.takeover import STEPS, Link, running

NEW = b"n" * 4096


@pytest.mark.parametrize("times", [2, pytest.param(100, marks=pytest.mark.slow)])
def test_images_pass_over_with_no_blocklisting(cluster, image, host, attach, workdir, times):
    plain, locked, key = image(), image(), luks.key_file(workdir / "key")
    server, blocklist = host("a", f"--disk=vm={cluster.source(plain)}"), cluster.blocklist()
    source = cluster.source(locked)
    server.rpc("ferrule_luks_format", source=source, key_file=str(key), key_is_random=True)
    server.rpc("ferrule_disk_add", disk=f"luks={source},luks-key={key}")
    server.rpc("ferrule_disk_add", disk=f"ro={cluster.source(plain)},ro")
    workloads = [Workload(attach(server, name, 2), 1, span=MIB) for name in ("vm", "luks")]
    for _ in range(times):
        with running(*workloads):
            server.take_over()
    model, _ = (workload.finish() for workload in workloads)
    assert_same(attach(server, "ro").read(0, MIB), model, "the image")
    assert cluster.blocklist() == blocklist
    assert len(cluster.ask("status", locked)["watchers"]) == 1
    refusal = cause(server, "ferrule_disk_add", disk=f"again={cluster.source(plain)}")
    assert f"process {server.pid} of this host" in refusal


@pytest.mark.parametrize("step", ["prepared", pytest.param("accepted", marks=pytest.mark.slow)])
def test_killed_successor_is_fenced_alone(cluster, image, host, attach, step):
    server = host("a", f"--disk=vm={cluster.source(image())}")
    workload, blocklist = Workload(attach(server), 2, span=MIB), cluster.blocklist()
    with running(workload):
        link = Link(server)
        link.hold(step)
        link.successor.kill()
        link.successor.wait()
        link.close()
        wait_for(lambda: server.rpc("ferrule_get_health", check=True) and "fenced" in server.log())
    workload.finish()
    assert len(cluster.blocklist() - blocklist) == 1


@pytest.mark.parametrize(
    "step",
    [pytest.param(step, marks=[pytest.mark.slow] * (step != "committed")) for step in STEPS[1:]],
)
def test_killed_predecessor_loses_nothing(cluster, image, host, attach, step):
    flag = f"--disk=vm={cluster.source(name := image())}"
    server = host("a", flag)
    workload, link = Workload(attach(server), 3, span=MIB), Link(server)
    workload.fill()
    link.hold(step)
    server.process.kill()
    server.process.wait()
    workload.fill()
    link.deliver()
    link.close()
    server.process = link.successor
    if STEPS.index(step) < STEPS.index("committed"):
        assert link.successor.wait(TIMEOUT) == 1
        server.kill()
        host("a", flag)
        workload.disk.reconnect()
    workload.run(50)
    assert_same(workload.finish(), cluster.rbd("export", name, "-")[:MIB], "the image")


def test_successor_writes_only_once_its_predecessor_cannot(cluster, image, host, attach):
    """The predecessor hangs as it commits itself, and so never closes the image."""
    server = host("a", f"--disk=vm={cluster.source(name := image())}")
    disk, link = attach(server), Link(server)
    disk.write(0, bytes(4096))
    [lock] = cluster.ask("lock", "ls", name)
    link.hold("accepted")
    with cluster.stalled():
        link.hold("committed")
        server.process.send_signal(signal.SIGSTOP)
    write = disk.submit(Op.WRITE, 0, NEW)
    link.deliver()
    disk.finish(write)
    assert lock["address"] in cluster.blocklist()
    server.process.send_signal(signal.SIGCONT)
    link.close()
    server.follow(link.successor)
    assert disk.read(0, 4096) == NEW
