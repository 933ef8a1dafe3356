"""Multipath and discovery: the real server, and Linux's target behind one relay for each port."""

import contextlib
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.blk import Disk, Op, Status
from harness.memory import KIB, MIB
from harness.model import Workload, assert_same
from harness.relay import Relay
from harness.server import RpcError, Server, wait_for
from lab.guest import ADDRESS
from lab.target import Node, Target

QUICK = {"keep_alive_timeout_ms": 1000}  # the shortest fence that Linux's target allows: 4 s
PATIENT = {"keep_alive_timeout_ms": 120_000}  # a reconnection would be a fault
OLD, NEW = b"old data" * 512, b"new data" * 512
SPAN = 512 * KIB


class Fabric:
    """A server, and its relays. Path 0 leads to the first port, and path 1 to the second."""

    def __init__(self, storage, folder, stack):
        self.target, self.subsystem, self.namespace, self.ports = storage
        self.folder, self.stack = folder, stack
        self.relays = [
            stack.enter_context(Relay(port.outside, rewriter=self._translator))
            for port in self.ports
        ]
        self.server = None

    def _translator(self):
        """Makes discovery logs name the relays, since the guest's address is private to it."""
        stream = bytearray()

        def translate(data):
            stream.extend(data)
            whole = bytearray()
            while len(stream) >= 8 and len(stream) >= (
                size := int.from_bytes(stream[4:8], "little")
            ):
                whole += stream[:size]
                del stream[:size]
            relays = {
                port.service: relay for port, relay in zip(self.ports, self.relays, strict=True)
            }
            while (address := whole.find(ADDRESS.encode() + b"\0")) >= 0:
                service = address - 480  # of a record's fields, TRSVCID is at 32 and TRADDR at 512
                relay = relays[int(whole[service : service + 32].rstrip(b"\0"))]
                whole[service : service + 32] = str(relay.port).encode().ljust(32)
                whole[address : address + 256] = b"127.0.0.1".ljust(256)
            return bytes(whole)

        return translate

    def address(self, path):
        return {"trtype": "tcp", "traddr": "127.0.0.1", "trsvcid": str(self.relays[path].port)}

    def start(self, *args):
        cores = str(sorted(os.sched_getaffinity(0))[:2])
        self.server = self.stack.enter_context(Server(self.folder, "-m", cores, *args))
        self.rpc = self.server.rpc

    def configure(self, options):
        self.start()
        self.rpc("bdev_nvme_set_options", **options)

    def attach(self, path, **params):
        params = {"name": "r", "subnqn": self.subsystem.nqn, **self.address(path), **params}
        return self.rpc("bdev_nvme_attach_controller", **params)

    def detach(self, path):
        self.rpc("bdev_nvme_detach_controller", name="r", **self.address(path))

    def open(self, bdev="rn1"):
        self.rpc("vhost_create_blk_controller", ctrlr="vm", dev_name=bdev)
        return self.stack.enter_context(Disk(self.server.socket("vm"), queues=2))

    def serve(self, options, **params):
        self.configure(options)
        assert [self.attach(path, **params) for path in (0, 1)] == [["rn1"], ["rn1"]]
        return self.open()

    def paths(self, key):
        """One field of each path, for each reactor."""
        groups = self.rpc("bdev_nvme_get_io_paths")["poll_groups"]
        return [[path[key] for path in group["io_paths"]] for group in groups]

    def await_paths(self, key, *values):
        wait_for(lambda: all(row == list(values) for row in self.paths(key)), f"{key} {values}")

    def await_log(self, words):
        wait_for(lambda: words in self.server.log(), f"'{words}' in the log")

    def await_bdevs(self, *names):
        def found():
            return sorted(bdev["name"] for bdev in self.rpc("bdev_get_bdevs"))

        wait_for(lambda: found() == list(names), f"the bdevs {names}")

    def spread(self, disk):
        """How many of eight writes, one after another, each path carries."""
        before = [relay.sent for relay in self.relays]
        for _ in range(8):
            disk.write(SPAN, NEW)
        return [(r.sent - sent) // len(NEW) for r, sent in zip(self.relays, before, strict=True)]

    def hold_write(self, disk):
        """Leaves a write of OLD at offset 0 in the network of path 0."""
        self.relays[0].freeze()
        request = disk.submit(Op.WRITE, 0, OLD)
        wait_for(lambda: any(OLD in link.held for link in self.relays[0].links), "the write")
        return request, self.relays[0].links

    def verify(self, workload):
        assert_same(workload.finish(), self.namespace.contents()[:SPAN], "the target's disk")

    def assert_never_reconnected(self, path):
        assert self.relays[path].accepted == len(self.relays[path].links)


@pytest.fixture(scope="module")
def storage(folder):
    """Two ports export one subsystem."""
    (folder / "share").mkdir()
    with Target.boot(folder / "share") as target:
        subsystem = target.subsystem()
        namespace = subsystem.namespace(size=MIB)
        yield target, subsystem, namespace, [target.port(subsystem) for _ in range(2)]


@pytest.fixture
def fabric(storage, folder):
    with contextlib.ExitStack() as stack:
        fabric = Fabric(storage, folder, stack)
        states = " ".join(f"{port.path}/ana_groups/1/ana_state" for port in fabric.ports)
        fabric.target.guest.run(f"for state in {states}; do echo optimized >$state; done")
        yield fabric
        print(fabric.server and fabric.server.log())


# ---- Multipath ----


def test_ana_changes_under_load_move_io_and_disturb_no_connection(fabric):
    disk = fabric.serve(PATIENT)
    workload = Workload(disk, seed=1, span=SPAN, depth=8)
    first, second = fabric.ports
    for port, state, current in [
        (first, "inaccessible", [False, True]),
        (second, "change", [False, False]),
        (first, "non-optimized", [True, False]),
        (second, "optimized", [False, True]),
        (second, "persistent-loss", [True, False]),
    ]:
        workload.fill()
        port.set_ana(state)
        fabric.await_paths("current", *current)
        workload.fill()
        if any(current):
            workload.run(20)
            assert fabric.spread(disk)[current.index(False)] == 0
    fabric.await_paths("ana_state", "non_optimized", "persistent_loss")
    fabric.verify(workload)
    fabric.assert_never_reconnected(0)
    fabric.assert_never_reconnected(1)


@pytest.mark.parametrize("paths", [2, pytest.param(1, marks=pytest.mark.slow)])
def test_with_no_accessible_path_requests_wait_for_the_fast_io_fail_timeout(fabric, paths):
    disk = fabric.serve(PATIENT, fast_io_fail_timeout_sec=1)
    if paths == 1:
        fabric.detach(1)
    start = time.monotonic()
    for port in fabric.ports:
        port.set_ana("inaccessible")
    assert disk.wait(disk.submit(Op.READ, 0, 512)).status == Status.IOERR
    assert time.monotonic() - start >= 1
    fabric.ports[0].set_ana("optimized")
    fabric.await_paths("current", *[True, False][:paths])
    disk.read(0, 512)


def test_active_active_uses_every_optimized_path(fabric):
    disk = fabric.serve(PATIENT, multipath_opts={"policy": "active_active"})
    assert fabric.spread(disk) == [4, 4]
    policy = {"name": "rn1", "policy": "active_active"}
    fabric.rpc("bdev_nvme_set_multipath_policy", **policy, rr_min_io=100)
    assert sorted(fabric.spread(disk)) == [0, 8]

    fabric.rpc("bdev_nvme_set_multipath_policy", **policy, selector="queue_depth")
    [bdev] = fabric.rpc("bdev_get_bdevs")
    assert bdev["driver_specific"]["selector"] == "queue_depth"
    fabric.relays[0].hold()
    reads = [disk.submit(Op.READ, 0, 512) for _ in range(2)]
    assert len(disk.wait_any()) == 1
    assert fabric.spread(disk) == [0, 8], "the stalled path is the busier"
    fabric.relays[0].restore()
    for read in reads:
        disk.finish(read)

    workload = Workload(disk, seed=2, span=SPAN, depth=8)
    workload.run(40)
    fabric.verify(workload)
    fabric.ports[0].set_ana("non-optimized")
    fabric.await_paths("current", False, True)
    assert fabric.spread(disk) == [0, 8]


@pytest.mark.parametrize(
    ("options", "mode", "after"),
    [
        ({}, "multipath", [8, 0]),
        ({"disable_auto_failback": True}, "multipath", [0, 8]),
        pytest.param({}, "failover", [0, 8], marks=pytest.mark.slow),
    ],
    ids=["failback", "no-failback", "failover-mode"],
)
def test_cut_path_fails_over_and_back(fabric, options, mode, after):
    disk = fabric.serve(PATIENT | options, multipath=mode)
    assert fabric.spread(disk) == [8, 0]
    fabric.relays[0].hold()
    read = disk.submit(Op.READ, SPAN, len(NEW))
    wait_for(lambda: any(link.held for link in fabric.relays[0].links), "the read")
    fabric.relays[0].cut()
    assert disk.finish(read) == NEW, "a fence would last six minutes"
    assert fabric.spread(disk) == [0, 8]
    fabric.relays[0].restore()
    fabric.await_paths("connected", True, True)
    assert fabric.spread(disk) == after
    fabric.assert_never_reconnected(1)


@pytest.mark.parametrize("ending", ["hang-up", pytest.param("detach", marks=pytest.mark.slow)])
def test_write_that_arrives_late_on_the_old_path_does_not_overwrite_newer_data(fabric, ending):
    disk = fabric.serve(QUICK)
    write, links = fabric.hold_write(disk)
    start = time.monotonic()
    with ThreadPoolExecutor() as pool:
        # Only the host sees the end, so the target would still take the write.
        if ending == "detach":
            detaching = pool.submit(fabric.detach, 0)
        else:
            for link in links:
                link.hang_up()
        disk.finish(write)
        assert time.monotonic() - start >= 4
        disk.write(0, NEW)
        fabric.relays[0].restore()
        wait_for(lambda: not any(link.open for link in links), "the old connections to end")
        assert ending != "detach" or detaching.result() is None
    assert fabric.namespace.contents().startswith(NEW)


def test_paths_come_and_go_under_load_and_bad_ones_are_refused(fabric):
    fabric.configure(QUICK)
    fabric.attach(0)
    for path, params, code in [
        (0, {}, -114),
        (1, {"multipath": "disable"}, -114),
        (1, {"multipath": "failover"}, -22),
        (1, {"multipath_opts": {"policy": "active_active"}}, -22),
        (1, {"subnqn": "nqn.2014-08.org.example:other"}, -22),
        (1, {"hostnqn": "nqn.2014-08.org.example:other"}, -22),
    ]:
        with pytest.raises(RpcError) as refusal:
            fabric.attach(path, **params)
        assert refusal.value.code == code
    disk = fabric.open()
    workload = Workload(disk, seed=3, span=SPAN, depth=8)
    for new, old in (1, 0), (0, 1):
        workload.fill()
        fabric.attach(new)
        assert fabric.spread(disk)[new] == 0, "a healthy path is left alone"
        workload.run(10)
        workload.fill()
        fabric.detach(old)
        workload.run(10)
    with pytest.raises(RpcError) as refusal:
        fabric.detach(1)
    assert refusal.value.code == -6
    fabric.verify(workload)


# ---- Discovery ----


def discover(fabric, path, name, **params):
    fabric.rpc("bdev_nvme_start_discovery", name=name, **fabric.address(path), **params)


def test_discovery_follows_subsystems_and_paths(fabric):
    first, second = fabric.ports
    where = {"addr_trtype": "tcp", "addr_adrfam": "ipv4", "addr_traddr": ADDRESS}
    Node(fabric.target, f"{first.path}/referrals/a", **where, addr_trsvcid=second.service, enable=1)
    fabric.stack.callback(fabric.target.guest.run, f"rm {first.path}/../*/subsystems/*:other")
    other = fabric.target.subsystem("nqn.2014-08.org.example:other")
    other.namespace(7)
    fabric.configure(PATIENT)
    discover(fabric, 0, "d", wait_for_attach=True)
    assert [bdev["name"] for bdev in fabric.rpc("bdev_get_bdevs")] == ["d0n1"]
    [info] = fabric.rpc("bdev_nvme_get_discovery_info")
    assert fabric.address(1)["trsvcid"] in [r["trid"]["trsvcid"] for r in info["referrals"]]
    fabric.await_log("it is a referral")
    assert fabric.relays[1].accepted == 0

    for change, bdevs in (first.export, 2), (first.withdraw, 1), (first.export, 2):
        change(other)
        fabric.await_bdevs(*["d0n1", "d1n7"][:bdevs])

    # A second service adds its path to the same controller, and then has the only one.
    disk = fabric.open("d0n1")
    discover(fabric, 1, "e", attach_timeout_ms=60_000)
    fabric.await_paths("bdev_name", "d0n1", "d0n1", "d1n7")
    first.withdraw(fabric.subsystem)
    fabric.stack.callback(first.export, fabric.subsystem)
    fabric.await_paths("bdev_name", "d0n1", "d1n7")
    assert fabric.spread(disk) == [0, 8]

    # The last path of a disk in use outlives its entry, as a restarting target needs.
    second.export(other)
    second.withdraw(fabric.subsystem)
    fabric.await_log("stays while it is in use")
    read = disk.submit(Op.READ, SPAN, len(NEW))
    second.export(fabric.subsystem)
    assert disk.finish(read) == NEW

    [saved, _] = fabric.rpc("framework_get_config", name="bdev")[-2:]
    assert saved["params"]["subnqns"] == [fabric.subsystem.nqn, other.nqn]

    fabric.rpc("bdev_nvme_stop_discovery", name="e")
    fabric.await_paths("bdev_name", "d1n7")
    fabric.rpc("bdev_nvme_stop_discovery", name="d")
    assert fabric.rpc("bdev_nvme_get_controllers") == []


def test_path_that_has_given_up_is_back_once_discovery_lists_it_again(fabric):
    fabric.configure(PATIENT)
    discover(fabric, 0, "d", wait_for_attach=True, ctrlr_loss_timeout_sec=0)
    disk = fabric.open("d0n1")
    fabric.relays[0].cut()
    assert disk.wait(disk.submit(Op.READ, 0, 512)).status == Status.IOERR
    fabric.relays[0].restore()
    fabric.await_paths("current", True)
    disk.read(0, 512)


def test_one_shot_discovery_reads_a_long_log_and_disconnects(fabric):
    referrals = f"{fabric.ports[0].path}/referrals"
    fabric.stack.callback(fabric.target.guest.run, f"rmdir {referrals}/*")
    fabric.target.guest.run(  # more records than one command carries
        f"(cd {referrals}; mkdir $(seq 40); for one in $(seq 40); do echo 1 >$one/enable; done)"
    )
    fabric.configure(PATIENT)
    discover(fabric, 0, "d", wait_for_attach=True, persistent=False, subnqns=["nqn.a", "nqn.b"])
    assert [bdev["name"] for bdev in fabric.rpc("bdev_get_bdevs")] == ["d2n1"]
    wait_for(lambda: len(fabric.relays[0].links) == fabric.relays[0].accepted - 1, "the end")
    assert fabric.rpc("bdev_nvme_get_discovery_info")[0]["state"] == "done"


def test_silent_discovery_service_delays_nothing_and_its_disk_serves_later(fabric):
    calls = {
        "bdev_nvme_start_discovery": {"name": "d", "wait_for_attach": True, **fabric.address(0)},
        "bdev_nvme_set_multipath_policy": {"name": "d0n1", "policy": "active_active"},
        "vhost_create_blk_controller": {"ctrlr": "far", "dev_name": "d0n1"},
    }
    entries = [{"method": method, "params": params} for method, params in calls.items()]
    config = fabric.folder / "config.json"
    config.write_text(json.dumps({"subsystems": [{"subsystem": "bdev", "config": entries}]}))
    fabric.relays[0].freeze()
    fabric.start("-c", config, "--disk", "near=ram:1M")
    with Disk(fabric.server.socket("near")) as near:
        near.write(0, NEW)
    far = fabric.stack.enter_context(Disk(fabric.server.socket("far"), start=False))
    wait_for(lambda: fabric.relays[0].accepted, "the connection")
    assert fabric.relays[0].accepted == 1, "all that had to wait for a time-out"
    fabric.relays[0].restore()
    assert far.size == MIB
    far.start()
    far.write(0, b"far!" * 128)
    assert fabric.namespace.contents().startswith(b"far!")

    def policy():
        return fabric.rpc("bdev_get_bdevs", name="d0n1")[0]["driver_specific"]["mp_policy"]

    wait_for(lambda: policy() == "active_active", "the policy")
