"""DH-HMAC-CHAP and TLS between Ferrule and Linux. Debian 12's kernel has neither."""

import shutil

import pytest

from harness.keys import dhchap_key, tls_key
from lab.ferrule_target import HOST, IMAGE, NQN, PROGRAMS, FerruleTarget, config_text
from lab.fio import verify_command
from lab.guest import Guest
from lab.kernel import PATH, Kernel
from lab.qemu import GuestError
from lab.target import Target

pytestmark = pytest.mark.skipif(
    not Kernel().has("NVME_HOST_AUTH"),
    reason="the guests' kernel lacks it; see tools/test debian13",
)
LOOPBACK = "127.0.0.1"
VERSIONS = [1, pytest.param(0, marks=pytest.mark.slow)]  # of the TLS identity


@pytest.fixture(scope="module")
def guest():
    with Guest("-cpu", "Westmere", modules=["nvme-tcp", "crc32c_generic"]) as guest:
        guest.run("ip link set lo up")
        yield guest


@pytest.fixture(scope="module")
def tlshd(guest):
    if not shutil.which("tlshd", path=PATH):
        pytest.skip("Debian 12 has no tlshd; see tools/test debian13")
    guest.run("modprobe -a tls nvmet-tcp")
    guest.run("echo 120 | tee /sys/module/nvme*_tcp/parameters/tls_handshake_timeout")
    guest.run("printf '[authenticate]\\nkeyrings=.nvme\\n' >/run/tlshd.conf")
    job = guest.start("exec tlshd -s -c /run/tlshd.conf")
    guest.until("grep -Eq '^[0-9a-f]+ +16 +[0-9]+ +0*[1-9a-f]' /proc/net/netlink")  # it listens
    yield
    print(job.output())


@pytest.fixture
def export(guest):
    targets = []
    yield lambda **keys: targets.append(FerruleTarget(guest, "tcp", LOOPBACK, keys)) or targets[0]
    targets[0].disconnect()
    print(targets[0].stop(), guest.run("dmesg -c"))


def verify(guest, device):
    guest.run(verify_command(device, "--size=2M --bssplit=4k/80:128k/20"))
    guest.run(f"cmp -n 2M {device} {IMAGE}")


def insert_tls_key(guest, key, version, subnqn=NQN):
    """Returns its serial number in the kernel's keyring."""
    names = f"--hostnqn={HOST} --subsysnqn={subnqn}"
    guest.run(f"nvme check-tls-key --keydata={key} {names} --identity={version} --insert")
    return "0x" + guest.run(f"grep 'NVMe{version}R01 {HOST} {subnqn}' /proc/keys").split()[0]


def test_linux_authenticates_one_way_both_ways_and_again(guest, export):
    ours, theirs = dhchap_key(2, 48), dhchap_key(1)
    target = export(dhchap_key=ours, dhchap_ctrlr_key=theirs)
    for wrong in (
        "",
        f"dhchap_secret={dhchap_key()}",
        f"dhchap_secret={ours},dhchap_ctrl_secret={dhchap_key()}",
    ):
        with pytest.raises(GuestError):
            target.connect(wrong)
    target.connect(f"dhchap_secret={ours}")
    target.disconnect()
    device = target.connect(f"dhchap_secret={ours},dhchap_ctrl_secret={theirs}")
    guest.run(f"dmesg -C; printf {ours} >$(echo /sys/class/nvme/nvme?/dhchap_secret)")
    guest.until("dmesg | grep -q 'qid 0: controller authenticated'")
    verify(guest, device)


@pytest.mark.usefixtures("tlshd")
@pytest.mark.parametrize("version", VERSIONS)
def test_linux_reaches_ferrule_over_tls(guest, export, version):
    target = export(psk=(key := tls_key()))
    verify(guest, target.connect(f"tls,tls_key={insert_tls_key(guest, key, version)}"))


@pytest.mark.usefixtures("tlshd")
@pytest.mark.parametrize("version", VERSIONS)
def test_ferrule_reaches_linux_over_tls(guest, version):
    target, key = Target(guest, address=LOOPBACK), tls_key()
    subsystem = target.subsystem(f"nqn.2014-08.org.example:version{version}")
    subsystem.namespace()
    insert_tls_key(guest, key, version, subsystem.nqn)
    port = target.port(subsystem, addr_tsas="tls1.3")
    path = {"trtype": "tcp", "traddr": LOOPBACK, "trsvcid": str(port.service), "psk": "tls"}
    path |= {"subnqn": subsystem.nqn, "hostnqn": HOST, "fabrics_connect_timeout_us": 120_000_000}
    calls = [
        ("keyring_file_add_key", {"name": "tls", "path": "/run/tls.key"}),
        ("bdev_nvme_set_options", {"keep_alive_timeout_ms": 120_000}),
        ("bdev_nvme_attach_controller", {"name": "remote", **path}),
    ]
    guest.run(f"umask 077; echo {key} >/run/tls.key; echo '{config_text(calls)}' >/run/config")
    guest.run(f"{PROGRAMS}/ferrule-perf -c /run/config -w verify -o 32k --ios 200 -t 120")
    target.clear()
