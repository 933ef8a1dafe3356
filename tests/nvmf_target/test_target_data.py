"""No late write lands over a newer one, and none lands on another disk."""

import contextlib
import itertools
import os
import random
import signal
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import nvme_host as nvme
from harness.memory import KIB, MIB
from harness.nvme_host import BLOCK, HOST, NQN, Controller, Refused, address, free_port
from harness.pool import Pooled
from harness.server import RpcError, Server, wait_for

INVALID_NAMESPACE = 0x00B


def url(port):
    return f"nvme+tcp://127.0.0.1:{port}/{NQN}"


def test_a_target_that_was_stopped_drops_the_writes_of_hosts_that_have_given_up(serve):
    """By then the host may have written newer data on another path."""
    port = free_port()
    server = serve("--disk", "d=ram:1M,no-socket", "--export", f"d={url(port)},any-host")
    with Controller(port) as lost:
        queues = [lost.queue() for _ in range(4)]
        lost.admin.run(nvme.SET_FEATURE, 0, (0x0F, 300))
        server.process.send_signal(signal.SIGSTOP)
        os.waitpid(server.pid, os.WUNTRACED)
        lost.admin.start(nvme.KEEP_ALIVE)
        for lba, queue in enumerate(queues):
            queue.start_write(lba, b"o" * BLOCK)
        time.sleep(0.35)
        server.process.send_signal(signal.SIGCONT)
        for queue in queues:
            queue.await_end()
    with Controller(port) as controller:
        assert controller.queue().read(0, 4 * BLOCK) == bytes(4 * BLOCK)


def test_writes_to_a_remote_disk_wait_for_those_of_a_dead_server(serve, workdir):
    far, port = free_port(), free_port()
    serve("--disk", "d=ram:1M,no-socket", "--export", f"d={url(far)},any-host")
    (near := workdir / "near").mkdir()
    with Server(near, "--state-file", near / "state") as server:
        server.rpc("bdev_nvme_set_options", keep_alive_timeout_ms=500)
        server.rpc("ferrule_disk_add", disk=f"d={url(far)},no-socket")
        server.rpc("ferrule_export_add", disk="d", url=f"{url(port)},any-host")
        server.kill()
    killed = time.monotonic()
    with Server(near, "--state-file", near / "state") as server:
        wait_for(
            lambda: [it for it in server.rpc("nvmf_subsystem_get_listeners", nqn=NQN) if it["open"]]
        )
        with Controller(port) as controller:
            controller.queue().write(0, b"n" * BLOCK)
        assert time.monotonic() - killed >= 2 * 0.5 + 1  # and the far target's quiesce time


def test_a_write_for_a_removed_namespace_never_reaches_its_successor(subsystem):
    subsystem.namespace()
    controller = subsystem.controller()
    queue, slow = controller.queue(), controller.queue()
    slow.start_write(1, b"o" * BLOCK, in_capsule=False)
    cid, tag = struct.unpack_from("<HH", slow.receive()[2])
    subsystem.rpc("nvmf_subsystem_remove_ns", nsid=1)
    subsystem.namespace()
    assert queue.wait(queue.start_write(0, b"o" * BLOCK)).status == INVALID_NAMESPACE
    controller.identify(0, 1)
    slow.send(slow.data_pdu(cid, tag, 0, b"o" * BLOCK))
    assert slow.wait(cid).status == INVALID_NAMESPACE
    assert queue.read(0, 2 * BLOCK) == bytes(2 * BLOCK)


def test_two_namespaces_never_share_an_identifier(subsystem, target):
    [first] = target.rpc("bdev_get_bdevs", name=subsystem.namespace(eui64="0102030405060708"))
    other = subsystem.bdev()
    for same in ({"uuid": first["uuid"]}, {"nguid": first["uuid"]}, {"eui64": "01020304-05060708"}):
        with pytest.raises(RpcError, match="identifier"):
            subsystem.namespace(other, **same)
    assert subsystem.controller().namespaces() == [1]


def test_a_rate_limit_does_not_hold_up_a_removal(subsystem, target):
    """At the limit, these reads would take two minutes."""
    bdev = subsystem.namespace()
    target.rpc("bdev_set_qos_limit", name=bdev, r_mbytes_per_sec=1)
    controller = subsystem.controller()
    for queue in [controller.queue() for _ in range(128 - 1)]:
        queue.send(b"".join(queue.capsule(2, 1, (0, 0, 255), length=1 << 17)[1] for _ in range(8)))
    wait_for(lambda: target.rpc("bdev_get_iostat", name=bdev)["bdevs"][0]["queue_depth"] > 900)
    subsystem.rpc("nvmf_subsystem_remove_ns", nsid=1)
    assert controller.namespaces() == []


def test_a_lost_hosts_write_that_waits_for_room_is_dropped(serve, workdir):
    fast, port, data = Pooled(serve, workdir, 32 * MIB), free_port(), b"x" * 128 * KIB
    fast.add("d", "size=1G,no-socket")
    fast.rpc("ferrule_export_add", disk="d", url=f"{url(port)},any-host")
    room = fast.pool()["free"]
    with Controller(port) as lost, Controller(port) as controller:
        queue = lost.queue()
        for at in range(0, room, len(data)):
            queue.write(at // BLOCK, data)
        queue.start_write(room // BLOCK, data[:BLOCK])
        wait_for(lambda: fast.pool()["state"] == "full", "a full pool")
        lost.set_property(nvme.CC, 0)
        wait_for(lambda: lost.get_property(nvme.CSTS) == 0, "the reset")
        assert "still no room" not in fast.server.log()  # which comes after 10 s
        queue = controller.queue()
        queue.write(0, data)
        assert queue.read(room // BLOCK, BLOCK) == bytes(BLOCK)


def test_an_export_shows_its_disk_to_no_host_that_it_does_not_name(subsystem, target):
    subsystem.namespace()
    subsystem.rpc("nvmf_subsystem_add_host", host="nqn.other")
    disk, here = subsystem.bdev(), f"nvme+tcp://127.0.0.1:{subsystem.port}/{subsystem.nqn}"
    with pytest.raises(RpcError, match="all of its hosts see all"):
        target.rpc("ferrule_export_add", disk=disk, url=f"{here},host={HOST}")
    target.rpc("ferrule_export_add", disk=disk, url=f"{here},host={HOST},host=nqn.other")
    assert subsystem.controller().namespaces() == [1, 2]


def test_a_hosts_name_never_spoils_a_reply(subsystem, target):
    subsystem.controller(nqn=nvme.DISCOVERY, host="nqn.\udcf4\udc90\udc80\udc80")
    [queue] = target.rpc("nvmf_subsystem_get_qpairs", nqn=nvme.DISCOVERY)
    assert queue["hostnqn"] == "nqn.????"


class Writer:
    """A host that stamps blocks of its own, and resets its controller under its writes."""

    BLOCKS = 64

    def __init__(self, port, nqn, number):
        self.port, self.nqn, self.first = port, nqn, number * self.BLOCKS
        self.rng, self.stamps = random.Random(number), itertools.count(1)
        self.done = [0] * self.BLOCKS  # the newest stamp that was completed
        self.visits = 0

    def check(self, queue):
        found = struct.iter_unpack(f"<Q{BLOCK - 8}x", queue.read(self.first, self.BLOCKS * BLOCK))
        assert all(stamp >= done for (stamp,), done in zip(found, self.done, strict=True))

    def visit(self):
        with Controller(self.port, self.nqn) as controller:
            queue = controller.queue()
            self.check(queue)
            writes = []
            for start in range(0, self.BLOCKS, 32):
                count, stamp = self.rng.choice([1, 32]), next(self.stamps)
                data = struct.pack(f"<Q{BLOCK - 8}x", stamp) * count
                writes.append((queue.start_write(self.first + start, data), start, count, stamp))
                queue.start_read(0, 64 * BLOCK, nsid=2)
            for cid, start, count, stamp in writes[: self.rng.randint(0, 2)]:
                assert queue.wait(cid).status == 0
                self.done[start : start + count] = [stamp] * count
            controller.set_property(nvme.CC, 0)
        self.visits += 1

    def run(self, stop):
        while not stop.is_set():
            with contextlib.suppress(ConnectionError, Refused):
                self.visit()


@contextlib.contextmanager
def writing(port, nqn):
    """Yields a function that tells whether each of three hosts has made so many visits."""
    writers, stop = [Writer(port, nqn, number) for number in range(3)], threading.Event()
    with ThreadPoolExecutor() as threads:
        running = [threads.submit(writer.run, stop) for writer in writers]
        try:
            yield (
                lambda visits: (
                    all(it.visits >= visits for it in writers) or any(it.done() for it in running)
                )
            )
        finally:
            stop.set()
        for each in running:
            each.result()
    with Controller(port, nqn) as controller:
        for writer in writers:
            writer.check(controller.queue())


@pytest.mark.parametrize("storage", ["file", "ram"])
def test_hosts_lose_nothing_over_takeovers(serve, workdir, storage):
    port, source = free_port(), "ram:1M" if storage == "ram" else workdir / "image"
    (workdir / "image").write_bytes(bytes(MIB))
    server = serve("--disk", f"d={source},no-socket", "--export", f"d={url(port)},any-host")
    before = server.rpc("nvmf_get_subsystems")
    with writing(port, NQN) as have_made:
        for visits in (3, 6):
            wait_for(lambda visits=visits: have_made(visits))
            server.take_over()
        wait_for(
            lambda: (
                [it["open"] for it in server.rpc("nvmf_subsystem_get_listeners", nqn=NQN)] == [True]
            )
        )
    assert server.rpc("nvmf_get_subsystems") == before


def test_hosts_lose_nothing_while_everything_around_them_changes(subsystems, target):
    subsystem, rng = subsystems(ana_reporting=True), random.Random(1)
    delays = dict.fromkeys(("avg_read", "p99_read", "avg_write", "p99_write"), 300)
    delays = {f"{name}_latency": value for name, value in delays.items()}

    def slow_disk(name):
        return target.rpc("bdev_delay_create", name=name, base_bdev_name=subsystem.bdev(), **delays)

    subsystem.namespace(slow_disk("kept"))
    place = {"listen_address": address(subsystem.port)}

    def namespace():
        subsystem.namespace(slow_disk("fleeting"), nsid=2)
        subsystem.rpc("nvmf_subsystem_set_ns_ana_group", nsid=2, anagrpid=3)
        if rng.random() < 0.5:
            subsystem.rpc("nvmf_subsystem_remove_ns", nsid=2)
        target.rpc("bdev_delay_delete", name="fleeting")

    def host():
        subsystem.rpc("nvmf_subsystem_remove_host", host=HOST)
        subsystem.rpc("nvmf_subsystem_add_host", host=HOST)

    def listener():
        subsystem.rpc("nvmf_subsystem_remove_listener", **place)
        subsystem.rpc("nvmf_subsystem_add_listener", **place, ana_state="non_optimized")

    with writing(subsystem.port, subsystem.nqn) as have_made:
        while not have_made(40):
            rng.choice([namespace] * 6 + [host, listener])()
            subsystem.rpc("nvmf_subsystem_get_qpairs")
    subsystem.await_queues(0)
