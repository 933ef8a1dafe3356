"""Connections outlive the server in a service manager's store. No front end here reconnects."""

import contextlib
import os
import random
import socket
import subprocess
import time
from pathlib import Path

import pytest

from harness.blk import Disk, Op, Status
from harness.manager import DATAGRAM, PREFIX, Manager, read_record
from harness.memory import KIB, MIB, GuestMemory, pages
from harness.model import Workload
from harness.protocol import Message, Protocol, frame, pair
from harness.server import FERRULE, TIMEOUT, wait_for

LOCKS = Path("/proc/locks")
NO_AREA = {"without_protocol": Protocol.INFLIGHT_SHMFD}
AREAS = pytest.mark.parametrize("area", [{}, NO_AREA], ids=["given-area", "own-area"])


class Service(Manager):
    def __init__(self, directory):
        super().__init__(directory, "--state-file=state.json")
        self.disks = contextlib.ExitStack()

    def image(self, name, size=MIB):
        (self.directory / name).touch()
        os.truncate(self.directory / name, size)
        return self.directory / name

    def attach(self, name, *args, **options):
        return self.disks.enter_context(Disk(self.directory / name, *args, **options))

    def add(self, name, options=""):
        self.server.rpc("ferrule_disk_add", disk=f"{name}={self.image(f'{name}.img')}{options}")

    def add_faulty(self, name):
        """Its faults are not saved, so the next server has none."""
        self.server.rpc("bdev_aio_create", name="base", filename=str(self.image(f"{name}.img")))
        self.server.rpc("bdev_error_create", base_name="base")
        self.server.rpc("vhost_create_blk_controller", ctrlr=name, dev_name="EE_base")

    def stall_writes(self):
        fault = {"io_type": "write", "error_type": "pending", "num": 1000}
        self.server.rpc("bdev_error_inject_error", name="EE_base", **fault)

    def crash(self, sessions=1):
        self.wait_stored(sessions)
        self.server.kill()


@pytest.fixture
def service(workdir):
    with contextlib.closing(Service(workdir)) as service, service.disks:
        service.start()
        yield service


def assert_all_completed_once(disk):
    """The Disk has refused any completion too many so far; no more may follow."""
    assert not disk.outstanding
    expected = [ring.next_avail for ring in disk.rings]
    assert disk.stop() == [ring.used_idx for ring in disk.rings] == expected


def end_repeatedly(service, rounds, seed):
    rng = random.Random(seed)
    rpc = service.server.rpc
    service.add("aio")
    service.add("uring", ",engine=uring,block-size=4096")
    rpc("ferrule_pool_create", name="pool", source=str(service.image("pool.img", 256 * MIB)))
    rpc("ferrule_disk_add", disk="volume=pool://pool/volume,size=1M")
    rpc("bdev_aio_create", name="base", filename=str(service.image("slow.img")))
    delays = {f"{kind}_latency": 300 for kind in ("avg_read", "p99_read")}
    delays |= {"avg_write_latency": 3000, "p99_write_latency": 6000}
    rpc("bdev_delay_create", name="slow", base_bdev_name="base", **delays)
    rpc("vhost_create_blk_controller", ctrlr="slow", dev_name="slow")
    areas = {"aio": {}, "uring": NO_AREA, "volume": {}, "slow": NO_AREA}
    disks = [service.attach(name, 2, **area) for name, area in areas.items()]
    workloads = [Workload(disk, rng.getrandbits(32), span=MIB) for disk in disks]
    replays = 0
    for number in range(rounds):
        for workload in workloads:
            workload.run(rng.choice([0, 1, 30]))
            workload.fill(publish=False)
        if number % 4 == 1:
            service.take_over()
        service.wait_stored(len(disks))
        for disk in rng.sample(disks, len(disks)):
            disk.publish()
        time.sleep(10 ** rng.uniform(-5, -2.7))
        (service.server.stop if number % 4 == 3 else service.server.kill)()
        replays += service.server.log().count("requests that were in flight")
        service.start()
    for workload in workloads:
        workload.finish()
        assert_all_completed_once(workload.disk)
    assert len(service.store) == len(disks)
    return sum(workload.completed for workload in workloads), replays


def test_each_request_completes_once_over_crashes_takeovers_and_restarts(service):
    end_repeatedly(service, rounds=8, seed=18)


@pytest.mark.slow
@pytest.mark.timeout(0)
def test_soak_of_crashes(service, capsys):
    seed = int(os.environ.get("FERRULE_SOAK_SEED", random.getrandbits(32)))
    print(f"FERRULE_SOAK_SEED={seed}")
    rounds = int(os.environ.get("FERRULE_SOAK_KILLS", "1000"))
    requests, replays = end_repeatedly(service, rounds, seed)
    with capsys.disabled():
        print(f"\nseed {seed}: {rounds} ends, {requests} requests, {replays} replays of a queue")


@AREAS
@pytest.mark.parametrize("taken_over", [False, True], ids=["started", "taken-over"])
def test_writes_that_reads_have_overtaken_are_replayed(service, area, taken_over):
    service.add_faulty("vm")
    disk = service.attach("vm", **area)
    if taken_over:
        service.take_over()
        assert service.said("MAINPID") == [str(service.server.pid)]
    service.stall_writes()
    for number in range(5):
        disk.submit(Op.WRITE, number * 512, b"x" * 512)
        disk.read(4096, 512)
    service.crash()
    service.start()
    assert {request.status for request in disk.drain()} == {Status.OK}
    assert disk.read(0, 5 * 512) == b"x" * 5 * 512
    wait_for(lambda: "resumes 5 requests" in service.server.log())
    assert_all_completed_once(disk)


def test_a_crash_in_a_message_ends_that_session_alone(service):
    for name in "cut", "whole":
        service.add(name)
    cut, whole = service.attach("cut"), service.attach("whole")
    service.wait_stored(2)
    cut.connection.send_bytes(frame(Message.SET_VRING_ENABLE, pair(0, 1))[:15])
    service.crash(sessions=1)
    assert cut.connection.ended()  # with no need of a next server
    service.start()
    wait_for(lambda: "cut is ended: the last server ended in the middle" in service.server.log())
    wait_for(lambda: [name.split(".")[2] for name in service.store] == ["whole"])
    cut.reconnect()
    for disk in cut, whole:
        disk.write(0, b"x" * 512)


def test_a_crash_before_a_reply_ends_the_session(service):
    service.add_faulty("vm")
    disk = service.attach("vm")
    service.stall_writes()
    write = disk.submit(Op.WRITE, 0, b"x" * 512)
    disk.read(512, 512)
    service.wait_stored(1)
    disk.connection.send(Message.GET_VRING_BASE, pair(0, 0))
    service.crash(sessions=0)
    assert disk.connection.ended()
    service.start()
    disk.reconnect()
    disk.finish(write)


def test_what_is_sent_while_there_is_no_server_is_answered_by_the_next(service):
    service.add("vm")
    disk = service.attach("vm", **NO_AREA)
    disk.read(0, 512)
    service.crash()
    disk.connection.send(Message.GET_VRING_BASE, pair(0, 0))
    service.start()
    assert disk.connection.reply(Message.GET_VRING_BASE)[0] == pair(0, 1)
    disk.reset()
    service.crash()
    service.start()
    disk.write(0, b"x" * 512)
    assert_all_completed_once(disk)


@AREAS
def test_a_session_waits_for_late_storage_and_stops_only_after_its_requests(service, area):
    service.add_faulty("vm")
    disk = service.attach("vm", **area)
    service.stall_writes()
    write = disk.submit(Op.WRITE, 0, b"x" * 512)
    disk.read(512, 512)
    service.crash()
    image = service.directory / "vm.img"
    away = image.rename(service.directory / "away")
    service.start()
    service.crash()  # of a server that has never run its ring
    service.start()
    disk.connection.send(Message.GET_VRING_BASE, pair(0, 0))
    away.rename(image)
    service.server.rpc("ferrule_state_sync")
    assert disk.connection.reply(Message.GET_VRING_BASE)[0] == pair(0, 2)
    assert (disk.reap(), image.read_bytes()[:512]) == ([write], b"x" * 512)


@AREAS
def test_a_resumed_guest_never_gets_another_image(service, area):
    service.add("vm")
    disk = service.attach("vm", **area)
    disk.write(0, b"x" * 512)
    service.server.rpc("ferrule_state_sync")
    service.crash()
    (service.directory / "vm.img").rename(service.directory / "own.img")
    service.image("vm.img")
    service.start()
    read = disk.submit(Op.READ, 0, 512)
    wait_for(lambda: "its guest waits" in service.server.log())
    (service.directory / "own.img").rename(service.directory / "vm.img")
    assert disk.finish(read) == b"x" * 512


def test_a_migration_loses_no_mark(service):
    service.add("vm")
    disk = service.attach("vm", queue_size=2048)
    log = disk.start_logging()
    service.crash()
    log.clear()
    service.start()
    request = disk.submit(Op.READ, 0, 8 * KIB)
    data = request.buffers[1]
    disk.finish(request)
    assert set(pages(data.address, data.length)) <= set(log.pages())
    # The dead server may have shown completions that it had yet to log.
    assert set(pages(disk.rings[0].used_address, 8 * 2048)) <= set(log.pages())


def test_a_resize_while_there_is_no_server_is_announced(service):
    service.add("vm")
    disk = service.attach("vm")
    assert disk.size == MIB
    service.crash()
    service.image("vm.img", 2 * MIB)
    service.start()
    assert disk.back_channel.receive()[0] == 2  # CONFIG_CHANGE_MSG
    assert disk.size == 2 * MIB


def test_a_record_of_many_datagrams_is_resumed_and_holds_no_image(service):
    service.add("vm")
    memory = GuestMemory.adjacent([8 * MIB, *[64 * KIB] * 40])
    disk = service.attach("vm", 100, 16, memory=memory, **NO_AREA)
    service.crash()
    [record] = service.store.values()
    assert len(read_record(record)) > 1
    # An image that was stored would keep the dead server's lock.
    assert f":{(service.directory / 'vm.img').stat().st_ino} " not in LOCKS.read_text()
    service.start()
    for queue in 0, 99:
        disk.write(0, b"x" * 512, queue=queue)


def drop_first_datagram(sock):
    sock.recv(1)


def raise_version(sock):
    datagram, fds, _, _ = socket.recv_fds(sock, 1 << 16, 253)
    socket.send_fds(sock, [DATAGRAM.pack(2, 0) + datagram[DATAGRAM.size :]], fds)
    for fd in fds:
        os.close(fd)


@pytest.mark.parametrize(
    ("queues", "damage", "words"),
    [(100, drop_first_datagram, "incomplete"), (1, raise_version, "has version 2")],
)
def test_a_record_that_cannot_be_read_ends_its_session(service, queues, damage, words):
    service.add("vm")
    disk = service.attach("vm", queues, 16)
    service.crash()
    [record] = service.store.values()
    with socket.socket(fileno=os.dup(record)) as sock:
        damage(sock)
    service.start()
    assert disk.connection.ended()
    wait_for(lambda: words in service.server.log() and not service.store)


def test_a_session_whose_disk_or_front_end_has_gone_leaves_the_store(service):
    for name in "early", "late", "gone":
        service.add(name)
    early, late, gone = (service.attach(name) for name in ("early", "late", "gone"))
    service.wait_stored(3)
    early.disconnect()
    wait_for(lambda: len(service.store) == 2)
    service.crash(sessions=2)
    late.disconnect()
    service.start("--disk=late=late.img")
    assert gone.connection.ended()
    wait_for(lambda: not service.store)
    late.reconnect()


def test_a_start_that_fails_loses_no_session(service):
    service.add("vm")
    disk = service.attach("vm")
    service.crash()
    flags = "-r", "rpc.sock", "--state-file=state.json", "--disk=new=missing.img"
    options = {"cwd": service.directory, "timeout": TIMEOUT, "stderr": subprocess.DEVNULL}
    start = subprocess.run([*PREFIX, FERRULE, *flags], check=False, **options, **service.launch())
    assert start.returncode == 1
    service.start()
    disk.write(0, b"x" * 512)


def test_a_stop_ends_the_connections_once_the_store_is_released(service):
    service.add("vm")
    disk = service.attach("vm")
    service.wait_stored(1)
    service.server.stop()
    assert not disk.connection.ended(timeout=0)
    service.release()
    assert disk.connection.ended()
