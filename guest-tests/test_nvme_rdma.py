"""ferrule's RDMA initiator against Linux's target, over Soft-RoCE inside one guest."""

import time

import pytest

from harness.memory import GIB, KIB, MIB
from harness.server import wait_for
from lab import roce, uml
from lab.guest import Guest
from lab.kernel import host
from lab.rdma_agent import FAULTS, Client, build_faults
from lab.target import Target

WITHOUT_PINNING_RIGHTS = ["setpriv", "--bounding-set=-ipc_lock", "prlimit"]


class Rig:
    """One subsystem with one namespace on one port, and a ferrule to attach it."""

    def __init__(self, guest, faults_library=None):
        self.guest, self.faults_library = guest, faults_library
        self.client = Client(guest)
        self.network = roce.Network(guest)
        self.target = target = Target(guest, transport="rdma", address=roce.TARGET)
        self.subsystem = target.subsystem()
        self.namespace = self.subsystem.namespace(size=GIB // 2)
        self.file = self.namespace.file
        self.port = target.port(self.subsystem)
        self.path = {
            "name": "remote",
            "trtype": "rdma",
            "traddr": roce.TARGET,
            "trsvcid": str(self.port.service),
            "subnqn": self.subsystem.nqn,
        }

    def start(self, faults=None, prefix=(), keep_alive_ms=10_000, flags=()):
        """With `faults`, even an empty list, rdma_faults.c is preloaded."""
        environment = {}
        if faults is not None:
            self.guest.run("\n".join([":", *(f": >{FAULTS}/{name}" for name in faults)]))
            environment["LD_PRELOAD"] = str(self.faults_library)
            environment["ASAN_OPTIONS"] = "verify_asan_link_order=0"
        self.client.start(prefix, flags, **environment)
        self.client.rpc(
            "bdev_nvme_set_options", keep_alive_timeout_ms=keep_alive_ms, reconnect_delay_sec=1
        )

    def serve(self, **options):
        self.start(**options)
        [bdev] = self.client.rpc("bdev_nvme_attach_controller", **self.path)
        self.client.plug(bdev)

    def refusal(self, **changes):
        return self.client.refusal("bdev_nvme_attach_controller", **self.path | changes)

    def verify(self, seed, count=80):
        self.client.begin(seed)
        self.client.run(count)
        self.client.finish(self.file)

    def assert_never_reset(self):
        assert "reconnect" not in self.client.log()


@pytest.fixture(scope="module")
def booted(folder):
    # A plain model is quicker to emulate than "max".
    modules = [*roce.MODULES, "crc32c_generic", "nvmet-tcp"]
    with Guest("-cpu", "Westmere", modules=modules, memory="2G") as guest:
        yield Rig(guest, build_faults(folder))


@pytest.fixture
def rig(booted):
    yield booted
    booted.guest.run(f"rm -f {FAULTS}/*")
    print(booted.client.stop())


def test_buffers_of_any_shape_reach_the_targets_disk(rig):
    rig.serve()
    rig.verify(seed=1, count=200)
    rig.client.scatter(rig.file, 24, 128 * KIB)  # more than staging holds
    rig.client.scatter(rig.file, 3, 504 * KIB)  # more than a command holds
    rig.client.unplug()
    rig.assert_never_reset()


def test_a_device_without_windows_copies_and_pins_no_guest_memory(rig):
    rig.serve(faults=["no-windows"])
    rig.verify(seed=2)
    assert "no memory windows" in rig.client.log()
    assert rig.client.pinned_kib() < 3 * KIB
    rig.assert_never_reset()


def test_windows_are_closed_for_a_target_that_leaves_them_open(rig):
    """The device refuses to bind a window that is still open."""
    rig.serve(faults=["no-invalidation"])
    rig.verify(seed=3)
    rig.assert_never_reset()


def test_a_write_waits_until_the_device_is_done_with_its_buffer(rig):
    rig.serve(faults=[])
    assert not rig.client.write_unacknowledged(f"{FAULTS}/no-acknowledgement", rig.file)


def test_a_bad_answer_or_a_stale_key_ends_the_connection_and_harms_no_read(rig):
    rig.serve(faults=[])
    for fault, complaint in {
        "old-window": "the RDMA connection broke",
        "wrong-id": "which is not in flight",
        "wrong-key": "closes another command's window",
        "short-answer": "8 bytes that are no answer",
    }.items():
        assert not rig.client.read_twice(f"{FAULTS}/{fault}")
        rig.client.await_log(complaint)


def test_a_failed_attach_names_its_cause(rig):
    rig.start()
    assert "no subsystem nqn.2014-08.org.example:no" in rig.refusal(
        subnqn="nqn.2014-08.org.example:no"
    )
    assert "no RDMA target listens" in rig.refusal(trsvcid="4499")
    assert "no RDMA device reaches" in rig.refusal(traddr="198.51.100.1")
    assert "digests belong to TCP" in rig.refusal(ddgst=True)


def test_a_host_without_rdma_is_told_so(rig):
    hidden = 'mount -t tmpfs none /dev/infiniband; exec "$@"'
    rig.start(prefix=["unshare", "--mount", "sh", "-ec", hidden, "sh"])
    assert "no RDMA device can be opened" in rig.refusal()


def test_a_memlock_limit_too_low_to_connect_is_named(rig):
    rig.start(prefix=[*WITHOUT_PINNING_RIGHTS, f"--memlock={MIB}"])
    assert "raise the memlock limit of 1024 KiB" in rig.refusal()


def test_memory_beyond_the_memlock_limit_is_copied(rig):
    rig.serve(prefix=[*WITHOUT_PINNING_RIGHTS, f"--memlock={8 * MIB}"])
    rig.verify(seed=4)
    assert "raise the memlock limit of 8192 KiB" in rig.client.log()


def test_requests_ride_out_a_restarted_target_a_cut_link_and_a_change_of_device(rig):
    client = rig.client
    rig.serve(keep_alive_ms=1000)
    client.begin(5)
    client.run(50)

    rig.port.withdraw(rig.subsystem)
    client.await_log("no RDMA target listens")
    rig.port.export(rig.subsystem)
    client.run(50)

    rig.network.cut()
    client.await_log("no answer")
    rig.network.route_through("host1")
    rig.network.restore()
    client.run(100)
    client.finish(rig.file)
    assert "using RDMA device rxe_host1" in client.log()
    client.unplug()
    rig.network.route_through("host0")


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_a_nested_guests_fio_verifies_while_the_link_is_cut_and_restored(rig, folder):
    client, began = rig.client, time.monotonic()

    def counts():
        [stats] = client.rpc("bdev_get_iostat")["bdevs"]
        reads, writes, waiting = (
            stats[key] for key in ("num_read_ops", "num_write_ops", "queue_depth")
        )
        print(f"{time.monotonic() - began:4.0f} s: {reads=} {writes=} {waiting=}", flush=True)
        return reads, waiting

    def await_verification():
        """Until fio has read back more than it can have had outstanding."""
        goal = counts()[0] + 2 * uml.BACKLOG
        wait_for(lambda: time.sleep(10) or counts()[0] >= goal, "fio to verify", timeout=900)

    rig.start(keep_alive_ms=3000)
    [bdev] = client.rpc("bdev_nvme_attach_controller", **rig.path)
    client.start_load(bdev, str(uml.unpack(folder)))
    await_verification()
    for cuts in (1, 2):
        rig.network.cut()
        wait_for(lambda n=cuts: client.log().count("; reconnecting") >= n, "the cut to be noticed")
        assert counts()[1] > 0, "no request was in flight"
        rig.network.restore()
        await_verification()
    print(client.finish_load(), "blocks verified")


# ---- Two reactors, and a kernel whose target authenticates ----


@pytest.fixture(scope="module")
def booted_wide():
    with Guest(modules=roce.MODULES, memory="2G", cpus=2, kernel="linux-image-6.12-amd64") as guest:
        yield Rig(guest)


@pytest.fixture
def wide(booted_wide):
    booted_wide.start(keep_alive_ms=3000, flags=["-m", "[0,1]"])
    yield booted_wide
    print(booted_wide.client.stop())
    kernel_log = booted_wide.guest.run("dmesg -c")
    assert "while CC.EN == 0" not in kernel_log


@pytest.mark.slow
def test_two_paths_on_two_devices_follow_ana_and_ride_out_a_cut(wide):
    client, ports = wide.client, [wide.port, wide.target.port(wide.subsystem)]
    for port, address in zip(ports, roce.HOSTS.values(), strict=True):
        path = wide.path | {"trsvcid": str(port.service), "hostaddr": address}
        [bdev] = client.rpc("bdev_nvme_attach_controller", **path)
    assert all(f"using RDMA device rxe_{name}" in client.log() for name in roce.HOSTS)
    client.plug(bdev, queues=2)
    client.begin(6)
    for state, first in ("inaccessible", False), ("optimized", True):
        client.run(60)
        ports[0].set_ana(state)
        client.await_paths("current", first, not first)
    client.rpc("bdev_nvme_set_multipath_policy", name=bdev, policy="active_active")
    client.run(60)
    wide.assert_never_reset()

    wide.network.cut("host0")
    client.run(200)
    client.await_paths("connected", False, True)
    wide.network.restore("host0")
    client.await_paths("connected", True, True)
    client.run(60)
    client.finish(wide.file)
    channels = client.rpc("bdev_get_iostat", name=bdev, per_channel=True)["channels"]
    assert [channel["num_write_ops"] > 0 for channel in channels] == [True, True]


@pytest.mark.slow
def test_discovery_attaches_a_subsystem_that_authenticates_both_ways(wide):
    client, hostnqn = wide.client, "nqn.2014-08.org.example:host"
    keys = {name: host("nvme", "gen-dhchap-key").strip() for name in ("ours", "theirs", "wrong")}
    for name, key in keys.items():
        wide.guest.run(f"umask 077; echo {key} >/run/{name}.key")
        client.rpc("keyring_file_add_key", name=name, path=f"/run/{name}.key")
    subsystem = wide.target.subsystem()
    file = subsystem.namespace().file
    subsystem.allow(hostnqn, dhchap_key=keys["ours"], dhchap_ctrl_key=keys["theirs"])
    where = {"trsvcid": str(wide.target.port(subsystem).service), "hostnqn": hostnqn}
    where |= {"dhchap_key": "ours", "dhchap_ctrlr_key": "theirs"}
    for key in "dhchap_key", "dhchap_ctrlr_key":
        assert "key wrong" in wide.refusal(**where | {key: "wrong"}, subnqn=subsystem.nqn)

    client.rpc("log_set_level", level="INFO")
    service = {"name": "san", "trtype": "rdma", "traddr": roce.TARGET, **where}
    client.rpc("bdev_nvme_start_discovery", **service, wait_for_attach=True)
    assert "authenticated both ways" in client.log()
    client.plug("san0n1", queues=2)
    client.begin(7)
    client.run(60)
    client.rpc("bdev_nvme_reset_controller", name="san0")
    client.run(60)
    client.finish(file)


@pytest.mark.slow
def test_rdma_path_with_a_type_of_service_takes_over_from_a_tcp_one(rig):
    port = rig.target.port(rig.subsystem, addr_trtype="tcp")
    tcp = rig.path | {"trtype": "tcp", "trsvcid": str(port.service)}
    rig.start(keep_alive_ms=120_000)
    rig.client.rpc("bdev_nvme_set_options", transport_tos=104)
    [bdev] = rig.client.rpc("bdev_nvme_attach_controller", **tcp)
    rig.client.plug(bdev)
    assert rig.client.rpc("bdev_nvme_attach_controller", **rig.path) == [bdev]
    rig.client.rpc("bdev_nvme_detach_controller", name="remote", trtype="tcp")
    rig.verify(seed=1, count=30)
    port.withdraw(rig.subsystem)
