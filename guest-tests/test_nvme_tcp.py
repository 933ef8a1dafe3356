"""The real server as an NVMe/TCP initiator, with Linux's target behind a faulty relay."""

import contextlib
import os
import random
import time

import pytest

from harness.blk import Disk, Op, Shape, Status
from harness.memory import KIB, MIB, GuestMemory, Region
from harness.model import Workload, assert_same, compare_with_model
from harness.relay import Relay
from harness.ring import Buffer
from harness.server import RpcError, Server, wait_for
from lab.fio import Load
from lab.guest import Guest, vhost_disk
from lab.target import Target

# Linux's target counts keep-alive in seconds, so this gives the shortest fence: 4 s.
QUICK = {"keep_alive_timeout_ms": 1000, "reconnect_delay_sec": 1, "ctrlr_loss_timeout_sec": -1}
# For tests in which a reconnection would be a fault, even on a busy machine.
PATIENT = {"keep_alive_timeout_ms": 120_000}
OLD, NEW = b"old data" * 512, b"new data" * 512
SPAN = 2 * MIB


class Remote:
    """One subsystem on the target, the relay in front of it, and servers that use it."""

    def __init__(self, target, folder, stack):
        self.target, self.folder, self.stack = target, folder, stack
        self.subsystem = target.subsystem()
        self.namespace = self.subsystem.namespace(size=SPAN)
        self.port = target.port(self.subsystem)
        self.relay = stack.enter_context(Relay(self.port.outside))

    def start(self, options, *args):
        self.server = self.stack.enter_context(Server(self.folder, *args))
        self.server.rpc("bdev_nvme_set_options", **options)

    def attach(self, **params):
        where = {"traddr": "127.0.0.1", "trsvcid": str(self.relay.port)}
        params = {"trtype": "tcp", "subnqn": self.subsystem.nqn, **where, **params}
        return self.server.rpc("bdev_nvme_attach_controller", name="r", **params)

    def serve(self, options=QUICK, *args, **params):
        """Namespace N becomes the socket rnN."""
        self.start(options, *args)
        for name in self.attach(**params):
            self.server.rpc("vhost_create_blk_controller", ctrlr=name, dev_name=name)

    def disk(self, name="rn1", **options):
        return self.stack.enter_context(Disk(self.server.socket(name), **options))

    def await_state(self, *states):
        def reached():
            [controller] = self.server.rpc("bdev_nvme_get_controllers")
            return controller["ctrlrs"][0]["state"] in states

        wait_for(reached, f"the state {states}")

    def await_log(self, words):
        wait_for(lambda: words in self.server.log(), f"'{words}' in the log")

    def hold_write(self, disk):
        """Leaves a write of OLD at offset 0 in the network, on a connection that has stalled."""
        self.relay.hold()
        request = disk.submit(Op.WRITE, 0, OLD)
        wait_for(lambda: any(OLD in link.held for link in self.relay.links), "the write")
        for link in self.relay.links:
            link.loses_close = True  # Linux's target may drop a command that has a close behind it
        return request, self.relay.links

    def deliver_late(self, links):
        self.relay.restore()
        wait_for(lambda: not any(link.open for link in links), "the old connections to end")


@pytest.fixture(scope="module")
def target(folder):
    (folder / "share").mkdir()
    with Target.boot(folder / "share") as target:
        yield target


@pytest.fixture
def remote(target, folder):
    with contextlib.ExitStack() as stack:
        stack.callback(target.clear)
        remote = Remote(target, folder, stack)
        yield remote
        with contextlib.suppress(AttributeError):
            print(remote.server.log())


# ---- Data ----


@pytest.mark.parametrize("digests", [False, True], ids=["plain", "digests"])
def test_awkward_buffers_reach_the_targets_disk(remote, digests):
    remote.serve(
        PATIENT, "-m", str(sorted(os.sched_getaffinity(0))[:2]), hdgst=digests, ddgst=digests
    )
    disk = remote.disk(queues=2)
    model = compare_with_model(disk, seed=1, count=300, span=SPAN)
    assert_same(remote.namespace.contents(), model, "the target's disk")

    large = random.Random(2).randbytes(SPAN)  # more than one command, and than a socket holds
    shape = Shape(segments=(1, 4095, 70001), skew=3)
    disk.write(0, large, shape=shape)
    assert_same(disk.read(0, SPAN, shape=shape), large, "a large read")

    page = disk.buffer(bytes(4096), writable=True)
    assert disk.finish(disk.post_data(Op.READ, 0, [page] * 4)) == large[12288:16384] * 4
    assert remote.relay.accepted == len(remote.relay.links), "it reconnected"


@pytest.mark.slow
@pytest.mark.parametrize("inline", [1024, 16384])
@pytest.mark.parametrize("digest", ["hdgst", "ddgst"])
def test_each_digest_alone_with_large_blocks_and_any_capsule(remote, digest, inline):
    namespace = remote.subsystem.namespace(2, SPAN, block_size=4096)
    remote.relay.target = remote.target.port(
        remote.subsystem, param_inline_data_size=inline
    ).outside
    remote.serve(PATIENT, **{digest: True})
    model = compare_with_model(remote.disk("rn2"), seed=3, count=500)
    assert_same(namespace.contents(), model, "the target's disk")


def test_corrupt_data_is_read_again(remote):
    remote.serve(PATIENT, hdgst=True, ddgst=True)
    disk = remote.disk()
    disk.write(0, OLD)
    for link in remote.relay.links:
        link.tamper = lambda data: data.replace(b"old", b"odd", 1) if b"old" in data else None
    assert disk.read(0, len(OLD)) == OLD
    remote.await_log("a data digest is wrong")


@pytest.mark.parametrize("op", [Op.READ, Op.WRITE], ids=["read", "write"])
def test_truncated_guest_memory_spares_the_disks_on_its_connection(remote, op):
    remote.subsystem.namespace(2, SPAN)
    remote.serve(PATIENT)
    bystander = remote.disk("rn2")
    lost = Region(128 * MIB, MIB)
    victim = remote.disk(memory=GuestMemory(Region(MIB, MIB), lost))
    victim.read(0, 64 * KIB)  # after which a read's data goes straight to its buffers
    os.ftruncate(lost.fd, 64 * KIB)
    victim.post_data(op, 0, [Buffer(lost.start, MIB, writable=op == Op.READ)])
    remote.await_log("truncated")
    compare_with_model(bystander, seed=4, count=30, span=256 * KIB)
    assert remote.relay.accepted == len(remote.relay.links), "it reconnected"


# ---- Connecting ----


def test_wrong_nqn_and_refused_host_are_named(remote):
    remote.subsystem.allow("nqn.2014-08.org.example:friend")
    remote.start(PATIENT)
    with pytest.raises(RpcError, match=r"no subsystem nqn.2014-08.org.example:typo"):
        remote.attach(subnqn="nqn.2014-08.org.example:typo")
    with pytest.raises(RpcError, match=r"refuses host nqn.2014-08.org.example:stranger"):
        remote.attach(hostnqn="nqn.2014-08.org.example:stranger")
    assert remote.attach(hostnqn="nqn.2014-08.org.example:friend") == ["rn1"]


def test_disk_flag_takes_a_host_name_and_ipv6(remote):
    hosts = {"name": f"LocalHost:{remote.relay.port}"}
    with contextlib.suppress(OSError):  # a container may have no IPv6
        hosts["six"] = f"[::1]:{remote.stack.enter_context(Relay(remote.port.outside, '::1')).port}"
    flags = [f"--disk={name}=nvme+tcp://{at}/{remote.subsystem.nqn}" for name, at in hosts.items()]
    remote.server = remote.stack.enter_context(Server(remote.folder, *flags))
    for name in hosts:
        remote.disk(name).write(0, name.encode().ljust(512))
        assert remote.namespace.contents().startswith(name.encode())


def test_silent_target_delays_nothing_and_its_disk_serves_once_it_answers(remote):
    remote.relay.freeze()
    uri = f"nvme+tcp://127.0.0.1:{remote.relay.port}/{remote.subsystem.nqn}"
    flags = "--disk", f"far={uri}", "--disk", "near=ram:4M"
    remote.server = remote.stack.enter_context(Server(remote.folder, *flags))
    wait_for(lambda: remote.relay.links, "the connection")
    compare_with_model(remote.disk("near"), seed=5, count=50, span=MIB)
    far = remote.disk("far", start=False)
    assert remote.relay.accepted == 1, "all that had to wait for a time-out"
    remote.relay.restore()
    assert far.size == SPAN
    far.start()
    far.write(0, NEW)
    assert remote.namespace.contents().startswith(NEW)


# ---- Outages ----


def ride_out(remote, begin, end):
    """A mixed load sees no error, and the target's disk ends up right."""
    workload = Workload(remote.disk(), seed=6, span=SPAN)
    workload.run(50)
    workload.fill()
    begin()
    workload.fill()
    remote.await_state("resetting", "reconnect_is_delayed")
    end()
    workload.run(50)
    assert_same(workload.finish(), remote.namespace.contents(), "the target's disk")


def test_restarted_target_is_a_pause(remote):
    remote.serve()
    port, subsystem = remote.port, remote.subsystem
    ride_out(remote, lambda: port.withdraw(subsystem), lambda: port.export(subsystem))


def test_target_that_listens_before_its_namespace_exists_is_a_pause(remote):
    remote.serve(PATIENT)
    disk = remote.disk()
    remote.relay.cut()
    remote.await_state("resetting", "reconnect_is_delayed")
    remote.namespace.set(enable=0)
    remote.relay.restore()
    remote.await_log("namespace 1 is absent")
    write = disk.submit(Op.WRITE, 0, NEW)
    remote.await_state("enabled")
    remote.namespace.set(enable=1)
    disk.finish(write)
    assert remote.namespace.contents().startswith(NEW)


def test_dropped_packets_are_a_pause(remote):
    remote.serve()
    ride_out(remote, remote.relay.freeze, remote.relay.restore)
    remote.await_log("Keep Alive")


@pytest.mark.parametrize("change", ["uuid", pytest.param("block_size", marks=pytest.mark.slow)])
def test_changed_namespace_gets_none_of_the_old_ones_writes(remote, change):
    remote.serve()
    disk = remote.disk()
    remote.relay.cut()
    remote.await_state("resetting", "reconnect_is_delayed")
    request = disk.submit(Op.WRITE, 0, OLD)
    remote.namespace.remove()
    same_uuid = {"device_uuid": remote.namespace.uuid, "block_size": 4096}
    other = remote.subsystem.namespace(1, SPAN, **same_uuid if change == "block_size" else {})
    remote.relay.restore()
    assert disk.wait(request).status == Status.IOERR
    assert not any(other.contents())


def test_fast_io_fail_fails_requests_and_still_reconnects(remote):
    remote.serve(fast_io_fail_timeout_sec=1, reconnect_delay_sec=1, ctrlr_loss_timeout_sec=-1)
    disk = remote.disk()
    start = time.monotonic()
    remote.relay.cut()
    assert disk.wait(disk.submit(Op.READ, 0, 512)).status == Status.IOERR
    assert time.monotonic() - start >= 1
    remote.relay.restore()
    remote.await_state("enabled")
    disk.read(0, 512)


def test_attempts_are_paced_and_end_with_the_loss_timeout(remote):
    remote.serve(PATIENT, reconnect_delay_sec=1, ctrlr_loss_timeout_sec=2)
    disk = remote.disk()
    start, before = time.monotonic(), remote.relay.accepted
    remote.relay.cut()
    assert disk.wait(disk.submit(Op.READ, 0, 512)).status == Status.IOERR
    assert time.monotonic() - start >= 2
    remote.await_log("its I/O now fails")
    assert 1 <= remote.relay.accepted - before <= time.monotonic() - start + 1


# ---- Writes whose fate is unknown ----


def test_held_write_does_land_if_it_comes_within_the_keep_alive_time(remote):
    """Shows that the danger in the next tests is real, and that a time-out does not hide it."""
    remote.serve(PATIENT)
    remote.hold_write(remote.disk())
    remote.server.kill()
    assert not any(remote.namespace.contents())
    remote.relay.restore()
    wait_for(lambda: remote.namespace.contents().startswith(OLD), "the late write")


# With a short keep-alive time, a busy machine alone may outwait the target's old connection.
KEEP_ALIVES = pytest.mark.parametrize("seconds", [1, pytest.param(8, marks=pytest.mark.slow)])


def overwrite_then_deliver(remote, disk, write, links, not_before):
    disk.finish(write)
    finished = time.monotonic()
    disk.write(0, NEW)
    remote.deliver_late(links)
    assert remote.namespace.contents().startswith(NEW), "the late write won"
    assert finished >= not_before, "the write was not held for three keep-alive times"


@KEEP_ALIVES
def test_late_write_does_not_overwrite_newer_data(remote, seconds):
    remote.serve(QUICK | {"keep_alive_timeout_ms": 1000 * seconds})
    disk = remote.disk()
    not_before = time.monotonic() + 3 * seconds
    write, links = remote.hold_write(disk)
    read = disk.submit(Op.READ, MIB, 512)
    # The host alone sees the connection end, long before the target gives up on it.
    for link in links:
        link.hang_up()
    assert disk.wait_any()[0] is read, "reads are not fenced"
    overwrite_then_deliver(remote, disk, write, links, not_before)


@KEEP_ALIVES
def test_late_write_of_a_killed_server_does_not_overwrite_newer_data(remote, seconds):
    options = QUICK | {"keep_alive_timeout_ms": 1000 * seconds}
    remote.serve(options)
    disk = remote.disk()
    write, links = remote.hold_write(disk)
    remote.server.kill()
    not_before = time.monotonic() + 3 * seconds
    remote.serve(options)
    disk.reconnect()
    overwrite_then_deliver(remote, disk, write, links, not_before)


def test_a_pool_on_a_namespace_outlives_a_kill_and_its_late_write(remote):
    def start():
        remote.server = remote.stack.enter_context(Server(remote.folder, "--state-file=pool.json"))
        return remote.server.rpc

    remote.subsystem.namespace(2, 64 * MIB, block_size=4096)
    source = f"nvme+tcp://127.0.0.1:{remote.relay.port}/{remote.subsystem.nqn},nsid=2"
    rpc = start()
    rpc("bdev_nvme_set_options", **QUICK)
    rpc("ferrule_pool_create", name="far", source=source)
    rpc("ferrule_disk_add", disk="vm=pool://far/vm,size=1G")
    with pytest.raises(RpcError, match="already writes"):
        rpc("ferrule_pool_create", name="twin", source=source, force=True)
    disk = remote.disk("vm")
    monday = compare_with_model(disk, 1, 100, span=MIB)
    rpc("ferrule_snapshot_create", names=["vm"], snapshot="monday")
    write, links = remote.hold_write(disk)
    remote.server.kill()
    not_before = time.monotonic() + 3
    rpc = start()
    disk.reconnect()
    disk.finish(write)
    assert time.monotonic() > not_before
    disk.write(0, NEW)
    remote.deliver_late(links)
    compare_with_model(disk, 2, 100, holds=NEW + monday[len(OLD) :])
    rpc("ferrule_disk_add", disk="view=pool://far/vm@monday")
    assert_same(remote.disk("view").read(0, MIB), monday, "the snapshot")
    assert rpc("ferrule_pool_check", name="far")["snapshots"] == 1


def test_new_writes_do_not_wait_after_a_crash_if_all_were_whole_blocks(remote):
    remote.subsystem.namespace(2, SPAN, block_size=4096)
    remote.serve()
    disk = remote.disk("rn2")
    replayed, _ = remote.hold_write(disk)
    remote.server.kill()
    remote.serve()
    disk.reconnect()
    disk.write(MIB, NEW)
    assert replayed.status is None
    disk.finish(replayed)


@pytest.mark.parametrize("first_back", ["queue", "export"])
def test_late_read_modify_write_of_a_killed_server_undoes_no_other_write(remote, first_back):
    namespace = remote.subsystem.namespace(2, SPAN, block_size=4096)

    def serve():
        remote.start(QUICK)
        remote.attach()
        remote.server.rpc("bdev_error_create", base_name="rn2")
        # The part reads and writes back, where the error layer can come between the two.
        remote.server.rpc("bdev_split_create", base_bdev="EE_rn2", split_count=1)
        for name in "vm", "twin":
            remote.server.rpc("bdev_passthru_create", name=name, base_bdev_name="EE_rn2p0")
            remote.server.rpc("vhost_create_blk_controller", ctrlr=name, dev_name=name)

    def inject(io_type, error_type):
        fault = {"name": "EE_rn2", "io_type": io_type, "error_type": error_type, "num": 1}
        remote.server.rpc("bdev_error_inject_error", **fault)

    def block_is_read():
        return remote.server.rpc("bdev_get_iostat", name="rn2")["bdevs"][0]["num_read_ops"]

    serve()
    disk, twin = remote.disk("vm", queues=2), remote.disk("twin")
    inject("write", "pending")
    replayed = disk.submit(Op.WRITE, 0, OLD[:512], queue=1)
    wait_for(block_is_read, "the read")
    remote.relay.hold()
    inject("clear", "failure")
    links = remote.relay.links
    wait_for(lambda: any(OLD[:512] in link.held for link in links), "the write")
    for link in links:
        link.loses_close = True
    remote.server.kill()
    serve()

    def start_first_queue():
        disk.disconnect()
        disk.connect()
        disk.prepare()
        disk.start_ring(disk.rings[0])

    # What has nothing to replay starts first, and writes another sector of that block.
    if first_back == "queue":
        start_first_queue()
        disk.write(512, NEW[:512])
    else:
        twin.reconnect()
        twin.write(512, NEW[:512])
        start_first_queue()
    remote.deliver_late(links)
    disk.start_ring(disk.rings[1])
    disk.finish(replayed)
    assert namespace.contents().startswith(OLD[:512] + NEW[:512]), "the late write won"


@pytest.mark.slow
def test_fence_outranks_the_users_timeouts(remote):
    options = {**QUICK, "keep_alive_timeout_ms": 3000}
    remote.serve(
        options, fast_io_fail_timeout_sec=1, reconnect_delay_sec=1, ctrlr_loss_timeout_sec=-1
    )
    disk = remote.disk()
    write, links = remote.hold_write(disk)
    remote.relay.refuse()
    for link in links:
        link.hang_up()
    assert disk.wait(write).status == Status.IOERR
    remote.deliver_late(links)
    assert not any(remote.namespace.contents()), "a write landed after it had failed"


# ---- The whole chain ----


@pytest.mark.parametrize("cuts", [1, pytest.param(10, marks=pytest.mark.slow)])
def test_guests_fio_verifies_while_the_link_is_cut_and_restored(remote, cuts):
    remote.subsystem.namespace(2, 512 * MIB)
    remote.serve(hdgst=True, ddgst=True)
    device = vhost_disk(remote.server.socket("rn2"), "vm")
    with Guest(*device, modules=["virtio_blk"], programs=["fio"]) as guest:
        load = Load(guest, "rn2")
        for _ in range(cuts):
            remote.relay.hold()
            wait_for(lambda: any(len(link.held) > 0 for link in remote.relay.links), "a command")
            remote.relay.cut()
            remote.await_state("resetting", "reconnect_is_delayed")
            remote.relay.restore()
            load.advance()
        assert load.finish() > 0
