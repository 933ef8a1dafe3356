"""Ferrule drives QEMU's NVMe controllers through VFIO, in one guest with an emulated IOMMU."""

import errno
import hashlib
import json
import os
import shlex
from collections import Counter

import pytest

from harness.blk import Op, Status
from harness.memory import KIB, MIB
from harness.server import BUILD, FERRULE, ROOT, RpcError, wait_for
from lab.guest import Guest
from lab.target import Target
from nvme_agent import SPAN, TOOL, RemoteAgent

SIZE = 8 * MIB
BAD_BLOCK = 4 * MIB  # of the image "faulty"
PERF = str(BUILD / "app/ferrule-perf")

MAIN = "0000:00:10.0"  # 512-byte and 4 KiB namespaces, and two that cannot be served
SMALL = "0000:00:11.0"  # an MDTS of 8 KiB, and one I/O queue
FAULTY = "0000:00:11.1"  # in SMALL's IOMMU group
SHARED = "0000:00:12.0"  # one of a subsystem's two controllers
KERNEL = "0000:00:13.0"  # the other, which stays with the kernel
SPARE = "0000:00:14.0"  # for the bind tool
PORTS = ["0000:00:15.0", "0000:00:16.0"]
UNPLUGGED, YANKED = "0000:01:00.0", "0000:02:00.0"  # behind those
NO_IOMMU = "0000:81:00.0"

TRACED = ["flush_ns", "map_prp", "map_sgl", "dsm_deallocate", "write", "err_*", "ub_*"]
TRACED.append("mmio_shutdown_set")


def devices(folder, image):
    def drive(name, prefix=""):
        path = image(name, SIZE)
        return "-drive", f"if=none,id={name},format=raw,discard=unmap,file={prefix}{path}"

    def controller(name, options):
        return "-device", f"nvme,id={name}-nvme,serial={name},msix_qsize=4,{options}"

    def single(name, options, prefix=""):
        return *drive(name, prefix), *controller(name, f"drive={name},{options}")

    def namespace(name, bus, options):
        return *drive(name), "-device", f"nvme-ns,drive={name},bus={bus}-nvme,{options}"

    rule = f'[inject-error]\nevent = "{{}}_aio"\nerrno = "5"\nsector = "{BAD_BLOCK // 512}"\n'
    (folder / "faults").write_text(rule.format("read") + rule.format("write"))
    return [
        *("-device", "intel-iommu,intremap=on"),
        *("-boot", "strict=on"),  # or the firmware asks each drive about 256 namespaces
        *controller("main", "addr=0x10"),
        *namespace("main1", "main", "nsid=1"),
        *namespace("main2", "main", "nsid=2,logical_block_size=4096,physical_block_size=4096"),
        *namespace("metadata", "main", "nsid=3,ms=8"),
        *namespace("zoned", "main", "nsid=7,zoned=on,zoned.zone_size=1M"),
        *single("small", "addr=0x11.0,multifunction=on,mdts=1,max_ioqpairs=1"),
        *single("faulty", "addr=0x11.1", f"blkdebug:{folder}/faults:"),
        *("-device", "nvme-subsys,id=subsystem,nqn=shared"),
        *("-device", "nvme,id=shared-nvme,serial=shared,subsys=subsystem,addr=0x12"),
        *("-device", "nvme,serial=shared,subsys=subsystem,addr=0x13"),
        *namespace("shared1", "shared", "nsid=1,shared=on"),
        *namespace("shared2", "shared", "nsid=2,shared=on,detached=on"),
        *single("spare", "addr=0x14"),
        *("-device", "pcie-root-port,id=port0,chassis=1,addr=0x15"),
        *("-device", "pcie-root-port,id=port1,chassis=2,addr=0x16"),
        *single("unplugged", "bus=port0"),
        *single("yanked", "bus=port1"),
        *("-device", "pxb-pcie,id=bare,bus_nr=0x80,bypass_iommu=on,bus=pcie.0,addr=0x17"),
        *("-device", "pcie-root-port,id=port2,chassis=3,bus=bare"),
        *single("bare", "bus=port2"),
        *("-D", folder / "trace"),
        *(word for event in TRACED for word in ("-trace", f"pci_nvme_{event}")),
    ]


class Machine:
    """The guest, the agent in it, and what can be seen of its drives from outside."""

    def __init__(self, guest, agent, folder):
        self.guest, self.agent, self.folder = guest, agent, folder
        self._trace = (folder / "trace").open()

    def events(self):
        """Counts what QEMU's controllers have traced since the last call."""
        return Counter(line.split()[0].partition("pci_nvme_")[2] for line in self._trace)

    def serve(self, *args, queues=1, **disks):
        """Starts ferrule with these --disk sources, and connects to each."""
        flags = [word for disk in disks.items() for word in ("--disk", "=pcie://".join(disk))]
        self.agent.start(*args, *flags)
        return {name: self.agent.connect(name, queues) for name in disks}

    def check_image(self, name):
        """Ends the workload on a disk that is named after its image."""
        model = self.agent.finish(name)
        assert hashlib.sha256((self.folder / name).read_bytes()[:SPAN]).hexdigest() == model

    def throttle(self, image, iops):
        """Slows a drive, so that commands really are in flight."""
        command = f"block_set_io_throttle {image} 0 0 0 {iops} 0 0"
        assert self.guest.qmp("human-monitor-command", command_line=command) == ""

    def path(self, name):
        return self.agent.rpc("bdev_nvme_get_controllers", name=name)[0]["ctrlrs"][0]

    def bdevs(self):
        return [bdev["name"] for bdev in self.agent.rpc("bdev_get_bdevs")]

    def succeed(self, *words):
        status, output = self.agent.program(*words)
        assert status == 0, output
        return output

    def refusal(self, *words):
        status, output = self.agent.program(*words)
        assert status == 1, output
        [line] = output.splitlines()
        return line

    def driver(self, address):
        return self.guest.run(f"basename $(readlink /sys/bus/pci/devices/{address}/driver)")

    def node(self, address, pattern):
        """Waits for one of the kernel's names under a drive."""
        listing = f"ls -d /sys/bus/pci/devices/{address}/nvme/{pattern} 2>/dev/null"
        found = self.guest.run(f"until {listing}; do sleep 0.1; done")
        return "/dev/" + found.rpartition("/")[2]


@pytest.fixture(scope="module")
def booted(folder, image):
    agent = RemoteAgent(folder)
    with Guest(
        *devices(folder, image),
        *agent.devices,
        modules=["vfio_pci", "vfio_iommu_type1"],
        append="intel_iommu=on",
        cpus=2,
    ) as guest:
        agent.launch(guest, f"FERRULE_BUILD={shlex.quote(str(BUILD))}")
        machine = Machine(guest, agent, folder)
        machine.succeed(TOOL, "bind", MAIN, SMALL, FAULTY, SHARED, UNPLUGGED, YANKED)
        # A device that bypasses the IOMMU gets no remapped interrupts, which would hang the probe.
        guest.run(f"echo none >/sys/bus/pci/devices/{NO_IOMMU}/driver_override; modprobe nvme")
        machine.node(SPARE, "*/nvme*n1")
        guest.until("ls /sys/class/nvme-subsystem/*/nvme*n1")
        yield machine


@pytest.fixture
def machine(booted):
    booted.events()
    yield booted
    booted.throttle("main1", 0)
    print(booted.agent.end())


@pytest.fixture
def agent(machine):
    return machine.agent


def complaints(events):
    """What QEMU found wrong with the driver's commands or its use of registers."""
    return [event for event in events if event.startswith(("err_", "ub_"))]


def test_awkward_requests_reach_every_kind_of_namespace(machine, agent):
    disks = {"main1": f"{MAIN},nsid=1", "main2": "00:10.0,nsid=2", "small": SMALL}
    configs = machine.serve("-m", "3", queues=2, **disks)
    assert [config["blk_size"] for config in configs.values()] == [512, 4096, 512]
    assert {config["capacity"] * 512 for config in configs.values()} == {SIZE}
    assert [machine.path(name)["io_queues"] for name in disks] == [2, 2, 1]
    machine.events()
    for name in disks:
        agent.work(name, 120)
    for name in disks:
        machine.check_image(name)
    assert complaints(machine.events()) == []
    agent.end()
    assert machine.events()["mmio_shutdown_set"] == 2


def test_each_request_becomes_its_own_kind_of_command(machine, agent):
    machine.serve(main1=f"{MAIN},nsid=1")
    machine.events()
    assert agent.status("main1", Op.WRITE, 0, 16 * KIB) == Status.OK
    assert machine.events() == {"write": 1, "map_prp": 1}
    assert agent.status("main1", Op.WRITE, 16 * KIB, 112 * KIB, [512, 1024]) == Status.OK
    assert machine.events() == {"write": 1, "map_sgl": 1}
    agent.disk_call("main1", "flush")
    assert machine.events() == {"flush_ns": 1}
    agent.disk_call("main1", "write_zeroes", 512, 1024)
    assert machine.events() == {"write": 1}  # with no data
    agent.disk_call("main1", "discard", 64 * KIB, 64 * KIB)
    assert machine.events()["dsm_deallocate"] == 1
    expected = b"w" * 512 + bytes(1024) + b"w" * (64 * KIB - 1536) + bytes(64 * KIB)
    assert (machine.folder / "main1").read_bytes()[: 128 * KIB] == expected


def pinned(machine):
    lines = machine.guest.run("for pid in $(pidof ferrule); do grep VmLck /proc/$pid/status; done")
    return max(int(line.split()[1]) for line in lines.splitlines()) * KIB


@pytest.mark.slow
def test_a_guest_with_two_disks_on_a_drive_is_pinned_once(machine, agent):
    agent.start("--disk", f"main1=pcie://{MAIN},nsid=1", "--disk", f"main2=pcie://{MAIN},nsid=2")
    agent.connect("main1")
    once = pinned(machine)
    agent.connect("main2", beside="main1")
    assert agent.status("main2", Op.WRITE, 0, 4096) == Status.OK
    assert pinned(machine) == once + MIB  # its bounce memory


# As /proc shows a killed server whose guests are being unpinned: only its first thread has ended.
DYING = """
import ctypes, os, sys, threading, time
group = os.path.basename(os.readlink(f"/sys/bus/pci/devices/{sys.argv[1]}/iommu_group"))
os.open(f"/dev/vfio/{group}", os.O_RDWR)
open("/proc/self/comm", "w").write("ferrule")
threading.Thread(target=lambda: (time.sleep(8), os._exit(0))).start()
open("/run/dying", "w")
ctypes.CDLL(None).syscall(60, 0)
"""


@pytest.mark.slow
def test_a_server_that_is_slow_to_die_is_waited_for(machine, agent):
    machine.guest.start(shlex.join(["python3", "-c", DYING, MAIN]))
    machine.guest.run("until [ -e /run/dying ]; do sleep 0.1; done")
    agent.start("--disk", f"main1=pcie://{MAIN},nsid=1")
    wait_for(lambda: agent.rpc("bdev_get_bdevs"), "the drive")
    agent.connect("main1")
    agent.work("main1", 10)
    machine.check_image("main1")


@pytest.mark.slow
def test_copy_pins_none_of_the_guest(machine, agent):
    machine.serve(main1=f"{MAIN},nsid=1,copy")
    agent.work("main1", 40)
    machine.check_image("main1")
    copying = pinned(machine)
    agent.end()
    machine.serve(main1=f"{MAIN},nsid=1")
    assert pinned(machine) == copying + 16 * MIB


def test_a_generated_config_attaches_every_bound_drive(machine, agent):
    machine.guest.run(f"{TOOL} config >/run/drives.json")
    agent.start("-c", "/run/drives.json")
    everything = ["Nvme0n1", "Nvme0n2", *(f"Nvme{i}n1" for i in range(1, 6))]
    assert sorted(machine.bdevs()) == everything
    [bdev] = agent.rpc("bdev_get_bdevs", name="Nvme0n2")
    [route] = bdev["driver_specific"]["nvme"]
    assert (bdev["product_name"], bdev["block_size"]) == ("NVMe disk", 4096)
    assert route["trid"] == {"trtype": "PCIe", "traddr": MAIN}
    assert (route["ctrlr_data"]["serial_number"], route["ns_data"]["id"]) == ("main", 2)
    agent.wait_for_log("metadata")
    agent.wait_for_log("zoned")

    # One drive of a group goes and comes back while the other is in use.
    agent.rpc("vhost_create_blk_controller", ctrlr="small", dev_name="Nvme1n1")
    agent.connect("small")
    agent.load("small")
    assert agent.rpc("bdev_nvme_detach_controller", name="Nvme2", trtype="pcie", traddr="00:11.1")
    attach = {"name": "again", "trtype": "pcie", "traddr": FAULTY}
    assert agent.rpc("bdev_nvme_attach_controller", **attach) == ["againn1"]
    with pytest.raises(RpcError) as twice:
        agent.rpc("bdev_nvme_attach_controller", **attach | {"name": "twice"})
    assert twice.value.code == -errno.EALREADY
    with pytest.raises(RpcError) as late:
        agent.rpc("bdev_nvme_set_options", timeout_us=1_000_000)
    assert late.value.code == -errno.EPERM
    agent.advance("small")
    machine.check_image("small")


def test_a_media_error_fails_its_own_request_and_the_health_log_counts_the_rest(machine, agent):
    machine.serve(faulty=FAULTY)
    before = agent.rpc("bdev_nvme_get_controller_health_info", name="faulty")
    for op in Op.READ, Op.WRITE:
        assert agent.status("faulty", op, BAD_BLOCK, 4096) == Status.IOERR
        assert agent.status("faulty", op, BAD_BLOCK + 4096, 4096) == Status.OK
    health = agent.rpc("bdev_nvme_get_controller_health_info", name="faulty")
    assert (health["serial_number"], health["traddr"]) == ("faulty", FAULTY)
    assert (health["temperature_celsius"], health["critical_warning"]) == (50, 0)
    for counter in "host_read_commands", "host_write_commands":
        assert health[counter] == before[counter] + 1
    assert machine.path("faulty")["resets"] == 0


def test_resets_under_load_lose_nothing(machine, agent):
    machine.serve("-m", "3", queues=2, main1=f"{MAIN},nsid=1")
    machine.throttle("main1", 100)
    agent.load("main1")
    for _ in range(3):
        agent.rpc("bdev_nvme_reset_controller", name="main1")
        agent.advance("main1")
    machine.check_image("main1")
    assert machine.path("main1")["resets"] == 3


@pytest.mark.slow
def test_a_command_that_times_out_is_retried_after_a_reset(machine, agent):
    agent.start()
    agent.rpc(
        "bdev_nvme_set_options",
        timeout_us=200_000,
        timeout_admin_us=60_000_000,
        bdev_retry_count=-1,
    )
    agent.rpc("ferrule_disk_add", disk=f"main1=pcie://{MAIN},nsid=1")
    agent.connect("main1")
    agent.load("main1")
    machine.throttle("main1", 1)
    wait_for(lambda: machine.path("main1")["resets"], "a reset")
    machine.throttle("main1", 0)
    agent.advance("main1")
    machine.check_image("main1")
    assert machine.path("main1")["timeouts"] > 0


def test_a_killed_server_is_replaced_with_no_request_lost(machine, agent):
    machine.serve(main1=f"{MAIN},nsid=1")
    agent.work("main1", 20)
    for _ in range(2):
        agent.disk_call("main1", "drain")
        machine.throttle("main1", 2)
        agent.fill("main1")
        wait_for(lambda: agent.rpc("bdev_get_iostat")["bdevs"][0]["queue_depth"] > 4)
        agent.server_call("kill")
        machine.throttle("main1", 0)
        agent.start("--disk", f"main1=pcie://{MAIN},nsid=1")
        agent.disk_call("main1", "reconnect")
        agent.work("main1", 30)
    agent.wait_for_log("that were in flight")
    machine.check_image("main1")


@pytest.mark.slow
def test_a_drive_passes_to_a_successor(machine, agent):
    """Prints the pause."""
    agent.start("--disk", f"main1=pcie://{MAIN},nsid=1")
    for _ in range(3):
        flags = "--json --interrupts -w verify -q 4 -t 1000 -S 1"
        client = machine.guest.start(f"exec {PERF} {flags} /run/ferrule/main1")
        wait_for(client.output, "the client to run")
        agent.server_call("take_over")
        agent.server_call("wait_until_started")
        served = agent.rpc("bdev_get_iostat")["bdevs"][0]["num_read_ops"]
        wait_for(lambda n=served: agent.rpc("bdev_get_iostat")["bdevs"][0]["num_read_ops"] > n)
        client.signal()
        output = client.wait().output
        total = json.JSONDecoder().raw_decode(output[output.index("{") :])[0]["total"]
        assert total["verified_reads"] > 0
        print(f"the longest request took {total['latency_ns']['max'] / 1e6:.0f} ms")


def test_a_pool_on_a_drive_outlives_a_kill_and_a_takeover(machine, agent):
    state = "--state-file=pool.json"
    agent.start(state)
    agent.rpc("ferrule_pool_create", name="fast", source=f"pcie://{MAIN},nsid=2", force=True)
    agent.rpc("ferrule_disk_add", disk="vm=pool://fast/vm,size=1G")
    agent.connect("vm")
    agent.work("vm", 20)
    agent.rpc("ferrule_snapshot_create", names=["vm"], snapshot="monday")
    agent.work("vm", 10)
    agent.fill("vm")
    agent.server_call("kill")
    agent.start(state)
    agent.disk_call("vm", "reconnect")
    agent.work("vm", 20)
    agent.server_call("take_over")
    agent.work("vm", 20)
    agent.finish("vm")
    assert agent.rpc("ferrule_pool_check", name="fast")["snapshots"] == 1


def test_a_namespace_comes_and_goes_with_its_disk(machine, agent):
    agent.start()
    attach = {"name": "shared", "trtype": "PCIe", "traddr": SHARED}
    assert agent.rpc("bdev_nvme_attach_controller", **attach) == ["sharedn1"]
    agent.rpc("bdev_error_create", base_name="sharedn2")
    change = [machine.node(KERNEL, "nvme*"), "-n", "2", "-c", str(machine.path("shared")["cntlid"])]
    for _ in range(2):  # a second event comes only if the first was cleared
        machine.succeed("nvme", "attach-ns", *change)
        wait_for(lambda: machine.bdevs() == ["sharedn1", "sharedn2", "EE_sharedn2"], "its bdevs")
        machine.succeed("nvme", "detach-ns", *change)
        wait_for(lambda: machine.bdevs() == ["sharedn1"], "their end")


@pytest.mark.slow
def test_the_example_config_serves_both_namespaces(machine, agent):
    example = ROOT / "configs/nvme/local.json"
    machine.guest.run(f"sed s/0000:3b:00.0/{MAIN}/ {shlex.quote(str(example))} >/run/local.json")
    agent.start("-c", "/run/local.json")
    assert [agent.connect(name)["blk_size"] for name in ("vm0", "vm1")] == [512, 4096]


@pytest.mark.slow
def test_a_target_that_is_down_at_the_start_or_the_stop_costs_no_request(machine, agent):
    target = Target(machine.guest, address="127.0.0.1")
    subsystem = target.subsystem()
    subsystem.namespace()
    port = target.port()
    calls = {
        "bdev_nvme_set_options": {"keep_alive_timeout_ms": 2000},
        "bdev_error_create": {"base_name": "far"},
        "bdev_error_inject_error": {"name": "EE_far", "io_type": "read", "error_type": "failure"},
        "vhost_create_blk_controller": {"ctrlr": "layer", "dev_name": "EE_far"},
    }
    entries = [{"method": method, "params": params} for method, params in calls.items()]
    config = json.dumps({"subsystem": "bdev", "config": entries})
    machine.guest.run(f"echo {shlex.quote(config)} >/run/far.json")
    args = "-c", "/run/far.json", "--disk", f"far=nvme+tcp://127.0.0.1/{subsystem.nqn}"
    agent.start(*args)
    assert machine.bdevs() == []
    port.export(subsystem)
    agent.connect("layer")
    wait_for(lambda: agent.status("layer", Op.READ, 0, 512) == Status.IOERR, "the config's fault")

    agent.connect("far")
    agent.work("far", 10)
    agent.disk_call("far", "drain")
    port.withdraw(subsystem)
    wait_for(lambda: machine.path("far")["state"] != "enabled", "the loss")
    agent.fill("far")
    wait_for(lambda: agent.rpc("bdev_get_iostat", name="far")["bdevs"][0]["queue_depth"])
    agent.server_call("stop")
    agent.wait_for_log("stopping without it")
    port.export(subsystem)
    agent.start(*args)
    agent.disk_call("far", "reconnect")
    agent.finish("far")


def test_perf_verifies_on_the_bare_driver(machine):
    load = [PERF, "--json", "-w", "verify", "-q", "8", "--ios", "200", "--nvme"]
    output = machine.succeed(*load, f"pcie://{MAIN},nsid=2", "-o", "64k")
    report, _ = json.JSONDecoder().raw_decode(output)  # warnings follow
    assert report["total"]["reads"] + report["total"]["writes"] >= 200
    assert "at most 8192 bytes" in machine.refusal(*load, f"pcie://{SMALL}", "-o", "16k")


NOBODY = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]


def refusal(machine, source, prefix=()):
    place = ["-S", "/dev/shm", "-r", "/dev/shm/rpc"]
    status, output = machine.agent.program(
        *prefix, str(FERRULE), *place, "--disk", f"a=pcie://{source}"
    )
    assert status == 1, output
    return output.splitlines()[-1]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (NO_IOMMU, "intel_iommu=on"),
        (SPARE, "ferrule-nvme bind"),
        (PORTS[0], "not an NVMe drive"),
        (MAIN, "several namespaces"),
        (f"{MAIN},nsid=3", "metadata"),
        (f"{MAIN},nsid=7", "zoned"),
        (f"{MAIN},nsid=9", "no namespace 9"),
    ],
)
def test_a_drive_that_cannot_be_served_is_explained(machine, source, message):
    assert message in refusal(machine, source)


def test_a_user_is_told_what_to_ask_for_and_then_needs_no_root(machine, agent):
    def memlock(size):
        return ["prlimit", f"--memlock={size}", *NOBODY]

    source = f"{MAIN},nsid=1"
    machine.guest.run("chmod 777 /run/ferrule; chmod 666 /dev/vfio/vfio; rm -f /run/ferrule/rpc*")
    assert "server's user, nobody; run `ferrule-nvme bind" in refusal(machine, source, NOBODY)
    machine.succeed(TOOL, "bind", "--user", "nobody", MAIN)
    assert "LimitMEMLOCK" in refusal(machine, source, memlock(64 * KIB))

    # Enough for the queues but not for the guest, whose requests are then copied.
    agent.start("--disk", f"main1=pcie://{source}", prefix=memlock(15 * MIB))
    agent.connect("main1")
    agent.work("main1", 30)
    machine.check_image("main1")
    agent.wait_for_log("LimitMEMLOCK")
    assert "another process" in refusal(machine, source)
    assert "is open in ferrule" in machine.refusal(TOOL, "unbind", MAIN)


# A table of one partition, of 4 MiB from 1 MiB.
MBR = bytes(446) + bytes.fromhex("00000000 83000000 00080000 00200000") + bytes(48) + b"\x55\xaa"


def test_the_tool_refuses_a_drive_that_is_in_use(machine):
    guest, disk = machine.guest, machine.node(SPARE, "*/nvme*n1")
    with (machine.folder / "spare").open("r+b") as spare:
        spare.write(MBR)
    head = "/dev/" + os.path.basename(guest.run("ls -d /sys/class/nvme-subsystem/*/nvme*n1"))
    guest.run(
        f"blockdev --flushbufs --rereadpt {disk}; modprobe -a dm_mod ext4 loop\n"
        f"mkswap {head}; swapon {head}; mke2fs -q {disk}p1; mount {disk}p1 /mnt"
    )
    assert f"{disk[5:]}p1 is mounted on /mnt" in machine.refusal(TOOL, "bind", disk)

    # A mount in another namespace shows only as an exclusive claim.
    hidden = guest.start("exec unshare -m sh -c 'echo ready; exec sleep 600'")
    wait_for(hidden.output)
    guest.run("umount /mnt")
    assert "held exclusively" in machine.refusal(TOOL, "bind", SPARE)
    hidden.signal()
    hidden.wait()

    guest.run(f"dmsetup --noudevsync create part --table '0 8 linear {disk}p1 0'")
    loop = guest.run(f"losetup --find --show {disk}")
    reader = guest.start(f"exec sleep 600 <{disk}")
    uses = {
        one["address"]: one["in_use"] for one in json.loads(machine.succeed(TOOL, "list", "--json"))
    }
    assert uses[KERNEL] == [f"{head[5:]} is swap space"]
    assert uses[SPARE] == [f"{disk[5:]} is behind {loop[5:]}", f"{disk[5:]}p1 is part of dm-0"]
    guest.run(f"dmsetup --noudevsync remove part; losetup -d {loop}; swapoff {head}")
    assert "is open in sleep" in machine.refusal(TOOL, "bind", SPARE)
    reader.signal()
    reader.wait()
    assert "engine=uring" in machine.refusal(TOOL, "bind", NO_IOMMU)
    assert machine.driver(SPARE) == "nvme"


@pytest.mark.slow
def test_the_tool_binds_for_good_and_gives_back(machine):
    guest, device = machine.guest, f"/sys/bus/pci/devices/{SPARE}"
    machine.succeed(TOOL, "bind", "--persist", "--user", "nobody", SPARE)
    assert machine.driver(SPARE) == "vfio-pci"

    # To udev, a drive that is found anew is what a boot brings.
    guest.run(
        "export SYSTEMD_IGNORE_CHROOT=1\n"
        "mkdir /run/none; mount --bind /run/none /usr/lib/udev/rules.d\n"
        "/lib/systemd/systemd-udevd --daemon; udevadm control --ping\n"
        f"echo 1 >{device}/remove; echo 1 >/sys/bus/pci/rescan; udevadm settle\n"
        "udevadm control --exit"
    )
    assert machine.driver(SPARE) == "vfio-pci"
    assert (
        guest.run(f"stat -c %U /dev/vfio/$(basename $(readlink {device}/iommu_group))") == "nobody"
    )

    machine.succeed(TOOL, "unbind", SPARE, SMALL, FAULTY)
    assert machine.node(SPARE, "*/nvme*n1")
    assert "ferrule" not in guest.run("ls /etc/udev/rules.d")
    assert f"with {FAULTY}, which nvme drives; name both" in machine.refusal(TOOL, "bind", SMALL)
    machine.succeed(TOOL, "bind", SMALL, FAULTY)


@pytest.mark.slow
def test_a_drive_that_is_put_back_resumes_its_disk(machine, agent):
    guest = machine.guest
    machine.serve(unplugged=UNPLUGGED)
    agent.rpc("bdev_nvme_set_hotplug", enable=True)
    agent.load("unplugged")
    guest.qmp("device_del", id="unplugged-nvme")
    guest.qemu.event("DEVICE_DELETED", device="unplugged-nvme")
    assert machine.path("unplugged")["state"] in ("resetting", "reconnect_is_delayed")
    device = {"serial": "unplugged", "drive": "unplugged", "bus": "port0"}
    guest.qmp("device_add", driver="nvme", id="unplugged-nvme", **device)
    machine.node(UNPLUGGED, "*/nvme*n1")
    machine.succeed(TOOL, "bind", UNPLUGGED)
    agent.advance("unplugged")
    machine.check_image("unplugged")


# Last, since these drives do not come back.
@pytest.mark.parametrize("name", ["unplugged", "yanked"])
def test_a_drive_that_goes_under_load_fails_its_own_disk_alone(machine, agent, name):
    machine.serve(main1=f"{MAIN},nsid=1", **{name: UNPLUGGED if name == "unplugged" else YANKED})
    machine.throttle(name, 100)
    agent.load("main1")
    agent.load(name)
    if name == "unplugged":
        machine.guest.qmp("device_del", id="unplugged-nvme")
        machine.guest.qemu.event("DEVICE_DELETED", device="unplugged-nvme")
    else:
        # With no notice: the port stops passing anything, in either direction.
        config = f"/sys/bus/pci/devices/{PORTS[1]}/config"
        machine.guest.run(f"dd if=/dev/zero of={config} bs=1 seek=4 count=1 conv=notrunc")
    assert f"has status {Status.IOERR:d}" in agent.failure(name)
    assert agent.status(name, Op.READ, 0, 4096) == Status.IOERR
    assert machine.path(name)["state"] == "failed"
    agent.advance("main1")
    machine.check_image("main1")
    assert machine.path("main1")["resets"] == 0
    agent.disk_call(name, "close")
    agent.rpc("ferrule_disk_remove", name=name)
