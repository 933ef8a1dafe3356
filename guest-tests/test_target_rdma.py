"""Ferrule's RDMA target, over Soft-RoCE inside one guest, under Linux's host and Ferrule's own."""

import json

import pytest

from harness.keys import dhchap_key
from harness.memory import KIB
from harness.server import wait_for
from lab import roce, uml
from lab.ferrule_target import HOST, IMAGE, NQN, PORT, FerruleTarget
from lab.fio import Load, verify_command
from lab.guest import Guest
from lab.rdma_agent import FAULTS, Client, build_faults

PATH = {"name": "remote", "trtype": "rdma", "traddr": roce.TARGET, "trsvcid": str(PORT)}
PATH |= {"subnqn": NQN, "hostnqn": HOST, "fabrics_connect_timeout_us": 120_000_000}


class Rig:
    def __init__(self, guest, faults_library):
        self.guest, self.faults_library = guest, faults_library
        self.client = Client(guest)
        self.network = roce.Network(guest)

    def export(self, timeout_ms=120_000, **keys):
        self.target = FerruleTarget(self.guest, "rdma", roce.TARGET, keys, timeout_ms=timeout_ms)
        return self.target

    def attach(self, **keys):
        """Ferrule's initiator, with rdma_faults.c. `keys` name the target's own files."""
        preload = {"LD_PRELOAD": str(self.faults_library)}
        self.client.start(ASAN_OPTIONS="verify_asan_link_order=0", **preload)
        self.client.rpc("bdev_nvme_set_options", keep_alive_timeout_ms=120_000)
        for name in keys:
            self.client.rpc("keyring_file_add_key", name=name, path=f"/run/target/{name}")
        return self.client.rpc("bdev_nvme_attach_controller", **PATH, **{n: n for n in keys})[0]


@pytest.fixture(scope="module")
def booted(folder):
    with Guest("-cpu", "Westmere", modules=[*roce.MODULES, "nvme-rdma"], memory="2G") as guest:
        yield Rig(guest, build_faults(folder))


@pytest.fixture
def rig(booted):
    yield booted
    booted.target.disconnect()
    print(booted.client.stop(), booted.target.stop(), booted.guest.run("dmesg -c"))


def test_linux_verifies_what_it_writes_in_and_beside_the_capsule(rig):
    target = rig.export()
    device = target.connect()
    rig.guest.run(verify_command(device, "--size=4M --bssplit=512/20:4k/40:20k/30:512k/10"))
    rig.guest.run(f"cmp -n 4M {device} {IMAGE}")
    rig.guest.run(f"blkdiscard -z -l 1M {device}; cmp -n 1M {IMAGE} /dev/zero")
    assert "error" not in rig.guest.run("dmesg | grep nvme")


def test_ferrule_authenticates_and_a_bad_command_harms_no_data(rig):
    client, keys = rig.client, {"dhchap_key": dhchap_key(), "dhchap_ctrlr_key": dhchap_key(1)}
    target = rig.export(**keys)
    client.plug(rig.attach(**keys))
    client.begin(1)
    client.run(100)
    client.finish(IMAGE)
    client.scatter(IMAGE, 12, 256 * KIB)
    assert "reconnect" not in client.log()

    for fault in "long-capsule", "far-offset", "unknown-descriptor":
        assert not client.write_lands(f"{FAULTS}/{fault}", IMAGE)
    for fault, complaint in {
        "old-window": "memory that it does not let the target reach",
        "short-command": "32 bytes that are no command",
    }.items():
        while complaint not in target.job.output():  # the log takes one line a second
            assert not client.read_twice(f"{FAULTS}/{fault}")


@pytest.mark.slow
def test_linux_loses_no_write_when_the_target_is_killed(rig):
    target, guest = rig.export(), rig.guest
    device = target.connect()
    load = guest.start(verify_command(device, "--size=24M --bssplit=4k/80:32k/20"))
    for kill in range(1, 4):
        guest.until(f"[ $(du -k {IMAGE} | cut -f1) -ge {kill * 4000} ] || {load.ended}", 600)
        assert load.running(), load.output()
        target.job.signal("KILL")
        target.job.wait()
        target.start()
    status, output = load.wait(600)
    assert status == 0, output


@pytest.mark.slow
def test_linux_loses_no_write_when_its_queues_are_torn_down(rig):
    target, guest = rig.export(), rig.guest
    target.connect()
    load = Load(guest, "nvme0n1", path="nvme0c0n1", more_options="--bssplit=4k/60:32k/40")
    for _ in range(3):
        guest.run("echo 1 >/sys/class/nvme/nvme0/reset_controller")
        load.advance()
        target.rpc("nvmf_subsystem_remove_host", nqn=NQN, host=HOST)
        target.rpc("nvmf_subsystem_add_host", nqn=NQN, host=HOST)
        load.advance()
    assert load.finish() > 0


@pytest.mark.slow
def test_connection_ends_while_storage_keeps_its_write(rig):
    target, guest = rig.export(), rig.guest
    target.rpc("bdev_malloc_create", name="ram", num_blocks=2048, block_size=512)
    target.rpc("bdev_error_create", base_name="ram")
    target.rpc("nvmf_subsystem_add_ns", nqn=NQN, namespace={"bdev_name": "EE_ram"})
    target.rpc("bdev_error_inject_error", name="EE_ram", io_type="write", error_type="pending")
    target.connect()
    guest.until("[ -b /dev/nvme0n2 ]")
    write = guest.start(verify_command("/dev/nvme0n2", "--size=64k --bs=64k"))
    wait_for(lambda: target.rpc("bdev_get_iostat", name="EE_ram")["bdevs"][0]["queue_depth"])
    guest.run("echo 1 >/sys/class/nvme/nvme0/reset_controller")

    def states():
        pairs = json.loads(guest.run("rdma -j resource show qp link rxe_target0/1"))
        return sorted(pair["state"] for pair in pairs if pair["type"] == "RC")

    wait_for(lambda: states() == ["ERR", "RTS", "RTS"], "the old I/O queue to be cut off")
    assert write.running()
    target.rpc("bdev_error_inject_error", name="EE_ram", io_type="clear", error_type="failure")
    status, output = write.wait()
    assert status == 0, output
    wait_for(lambda: states() == ["RTS", "RTS"], "the old I/O queue to be freed")


@pytest.mark.slow
def test_host_that_takes_no_responses_is_dropped_alone(rig):
    target = rig.export(timeout_ms=8000)
    device = target.connect()
    rig.client.plug(rig.attach())
    rig.client.read_without_receives(f"{FAULTS}/no-receives")
    rig.guest.run(verify_command(device, "--size=1M --bs=4k"))
    target.await_log("it takes no responses", timeout=100)
    rig.guest.run(f"rm {FAULTS}/no-receives")


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_nested_guest_verifies_through_two_ferrules(rig, folder):
    rig.export()
    rig.client.start_load(rig.attach(), str(uml.unpack(folder)))

    def reads():
        rig.guest.run("sleep 5")
        return rig.client.rpc("bdev_get_iostat")["bdevs"][0]["num_read_ops"]

    wait_for(lambda: reads() >= 8 * uml.BACKLOG, "fio to verify", timeout=900)
    print(rig.client.finish_load(), "blocks verified")


@pytest.mark.slow
def test_memlock_limit_ends_one_connection_and_is_named(rig):
    limit = ["setpriv", "--bounding-set=-ipc_lock", "prlimit", f"--memlock={9 << 20}"]
    rig.target = target = FerruleTarget(rig.guest, "rdma", roce.TARGET, prefix=limit)
    device = target.connect()
    with pytest.raises(AssertionError, match="RpcError"):
        rig.attach()
    target.await_log("raise the memlock limit of 9216 KiB")
    rig.guest.run(verify_command(device, "--size=1M --bs=32k"))
