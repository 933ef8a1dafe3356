"""ferrule's RDMA initiator against Linux's target, over Soft-RoCE inside one guest."""

import json
import os
import shlex
import subprocess
from pathlib import Path

import pytest

from harness.memory import GIB, KIB, MIB
from lab import roce
from lab.guest import Guest
from lab.target import Target

FAULTS = "/run/faults"
WITHOUT_PINNING_RIGHTS = ["setpriv", "--bounding-set=-ipc_lock", "prlimit"]


class Client:
    """Calls the methods of rdma_client.Client, in the guest."""

    def __init__(self, guest):
        self._guest = guest
        settings = [f"{k}={v}" for k, v in os.environ.items() if k.startswith("FERRULE_")]
        settings.append("PYTHONPATH=tests")
        guest.run(f"mkfifo /run/client.in /run/client.out; mkdir {FAULTS}")
        guest.start(
            f"{shlex.join(['env', *settings])} python3 -S guest-tests/rdma_client.py /run/client"
        )

    def __getattr__(self, method):
        def call(*args, **options):
            request = shlex.quote(json.dumps([method, args, options]))
            script = f"printf %s {request} >/run/client.in; cat /run/client.out"
            reply = json.loads(self._guest.run(script, timeout=900))
            assert "error" not in reply, reply["error"]
            return reply["result"]

        return call


class Rig:
    """One subsystem with one namespace on one port, and a ferrule to attach it."""

    def __init__(self, guest, faults_library):
        self.guest, self.faults_library = guest, faults_library
        self.client = Client(guest)
        self.network = roce.Network(guest)
        target = Target(guest, transport="rdma", address=roce.TARGET)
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

    def start(self, faults=None, prefix=(), keep_alive_ms=10_000):
        """With `faults`, even an empty list, rdma_faults.c is preloaded."""
        environment = {}
        if faults is not None:
            self.guest.run("\n".join([":", *(f": >{FAULTS}/{name}" for name in faults)]))
            environment["LD_PRELOAD"] = str(self.faults_library)
            environment["ASAN_OPTIONS"] = "verify_asan_link_order=0"
        self.client.start(prefix, **environment)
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
    library = folder / "rdma_faults.so"
    source = Path(__file__).with_name("rdma_faults.c")
    subprocess.run(["cc", "-D_GNU_SOURCE", "-shared", "-fPIC", "-o", library, source], check=True)
    with Guest(modules=roce.MODULES, memory="2G") as guest:
        yield Rig(guest, library)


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
def test_a_nested_guests_fio_verifies_while_the_link_is_cut_and_restored(rig):
    rig.start(keep_alive_ms=5000)
    rig.client.boot_and_load(*rig.client.rpc("bdev_nvme_attach_controller", **rig.path))
    rig.network.cut()
    rig.client.await_log("no answer")
    rig.network.restore()
    rig.client.advance_load()
    print(rig.client.finish_load(), "blocks verified")
