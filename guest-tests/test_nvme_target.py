"""The target under Linux's NVMe/TCP host, and under a guest's disk through a second Ferrule."""

import contextlib
import json
import shutil

import pytest

from harness.memory import MIB
from harness.nvme_host import HOST, NQN, free_port
from harness.server import Server
from lab.fio import Load, verify_command
from lab.guest import ADDRESS, Guest, vhost_disk

TARGET = "10.0.2.100"  # as the guest sees it
BACKING = "nqn.2026-01.test:backing"


class Chain:
    """A target with two subsystems: one for the guest's own driver, one for its vhost disk."""

    def __init__(self, folder, image, stack):
        self.folder, self.stack, self.port = folder, stack, free_port()
        self.start()
        self.export("direct", image("direct", 1024 * MIB), f"{NQN},host={HOST}")
        self.export("backing", image("backing", 1024 * MIB), f"{BACKING},any-host")
        (near := folder / "near").mkdir()
        self.initiator = stack.enter_context(Server(near))
        self.initiator.rpc(
            "bdev_nvme_set_options",
            keep_alive_timeout_ms=2000,
            reconnect_delay_sec=1,
            ctrlr_loss_timeout_sec=-1,
        )
        self.initiator.rpc("ferrule_disk_add", disk=f"vm={self.url(BACKING)}")
        # The guest reaches this one port, and nothing else of the host's.
        relay = f"{shutil.which('busybox')} nc 127.0.0.1 {self.port}"
        self.guest = stack.enter_context(
            Guest(
                *vhost_disk(self.initiator.socket("vm"), "vm"),
                *("-netdev", f"user,id=n,restrict=on,guestfwd=tcp:{TARGET}:4420-cmd:{relay}"),
                *("-device", "virtio-net-pci,netdev=n,romfile="),
                modules=["virtio_blk", "virtio_net", "crc32c_generic", "nvme-tcp"],
                programs=["fio", "nvme"],
            )
        )
        self.guest.run(f"ip address add {ADDRESS}/24 dev eth0; ip link set eth0 up")

    def url(self, nqn):
        return f"nvme+tcp://127.0.0.1:{self.port}/{nqn}"

    def start(self):
        state = self.folder / "state"
        self.target = self.stack.enter_context(Server(self.folder, "--state-file", state))

    def export(self, name, source, nqn):
        self.target.rpc("ferrule_disk_add", disk=f"{name}={source},no-socket")
        self.target.rpc("ferrule_export_add", disk=name, url=self.url(nqn))

    def nvme(self, command, options=""):
        return self.guest.run(f"nvme {command} -t tcp -a {TARGET} -s 4420 -q {HOST} {options}")

    @contextlib.contextmanager
    def connected(self, options=""):
        self.nvme("connect", f"-n {NQN} --reconnect-delay 1 --keep-alive-tmo 30 {options}")
        self.guest.until("[ -b /dev/nvme0n1 ]")
        yield
        self.guest.run(f"nvme disconnect -n {NQN}")
        self.guest.until("[ ! -e /sys/class/nvme/nvme0 ]")


@pytest.fixture(scope="module")
def chain(folder, image):
    with contextlib.ExitStack() as stack:
        yield Chain(folder, image, stack)


def test_linux_discovers_uses_and_follows_the_namespaces(chain):
    guest = chain.guest
    listing = chain.nvme("discover", "-o json")
    records = json.loads(listing[listing.index("{") :])["records"]
    assert sorted(record["subnqn"] for record in records) == [BACKING, NQN]
    with chain.connected("--hdr-digest --data-digest"):
        [bdev] = chain.target.rpc("bdev_get_bdevs", name="direct")
        assert guest.run("cat /sys/block/nvme0n1/uuid") == bdev["uuid"]
        guest.run(verify_command("/dev/nvme0n1", "--bsrange=512-256k --size=8M"))
        guest.run(
            "blkdiscard -l 4194304 /dev/nvme0n1\n"
            "nvme write-zeroes /dev/nvme0n1 -s 8192 -c 8191\n"
            "nvme flush /dev/nvme0n1\n"
            "for log in smart-log error-log fw-log effects-log; do nvme $log /dev/nvme0; done\n"
            "nvme reset /dev/nvme0"
        )
        with (chain.folder / "direct").open("rb") as file:
            assert not any(file.read(8 * MIB))

        chain.export("more", "null:8M", NQN)
        guest.until("grep -qx 16384 /sys/block/nvme0n2/size")
        chain.target.rpc("bdev_null_resize", name="more", new_size=16)
        guest.until("grep -qx 32768 /sys/block/nvme0n2/size")
        chain.target.rpc("ferrule_export_remove", disk="more", force=True)
        guest.until("[ ! -e /sys/block/nvme0n2 ]")


@pytest.mark.parametrize("kills", [1, pytest.param(10, marks=pytest.mark.slow)])
def test_both_hosts_verify_while_the_target_is_killed(chain, kills):
    with chain.connected():
        loads = [Load(chain.guest, "vm"), Load(chain.guest, "nvme0n1", path="nvme0c0n1")]
        for _ in range(kills):
            chain.target.kill()
            chain.start()
            for load in loads:
                load.advance()
        verified = [load.finish() for load in loads]
    print(f"{kills} kills; blocks verified through two servers, and by Linux's host: {verified}")
    assert min(verified) > 0
