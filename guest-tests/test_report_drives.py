"""tools/report on NVMe: an emulated PCIe drive, and Linux's target over TCP and Soft-RoCE."""

import json
import os
import shlex

import pytest

from harness.memory import MIB
from harness.server import BUILD
from lab import roce
from lab.guest import Guest
from lab.target import Target

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

DRIVE = "0000:00:10.0"
SYSFS = f"/sys/bus/pci/devices/{DRIVE}"
RULE = f"/etc/udev/rules.d/70-ferrule-nvme-{DRIVE}.rules"
ON_KERNEL = f"[ -b /dev/$(basename {SYSFS}/nvme/nvme*/nvme*n1) ]"
NODE = f"/dev/$(basename {SYSFS}/nvme/nvme*/nvme*n1)"
UDEV = "SYSTEMD_IGNORE_CHROOT=1"  # or udevadm does nothing in the guest's root
QUICK = ["--seconds", "0.3", "--warmup", "0", "--rounds", "1", "--depths", "4", "--json-only"]


@pytest.fixture(scope="module")
def guest(folder):
    (folder / "drive").write_bytes(os.urandom(8 * MIB))
    devices = [
        *("-device", "intel-iommu,intremap=on", "-boot", "strict=on"),
        *("-drive", f"if=none,id=drive,format=raw,file={folder}/drive"),
        *("-device", "nvme,serial=report,drive=drive,addr=0x10"),
    ]
    modules = ["nvme", "crc32c_generic", *roce.MODULES]
    with Guest(*devices, modules=modules, share=folder, append="intel_iommu=on") as guest:
        guest.run("/lib/systemd/systemd-udevd --daemon")
        yield guest


@pytest.fixture
def drive(guest, folder):
    """Its image. It starts with the kernel's driver."""
    guest.run(f"tools/ferrule-nvme unbind {DRIVE}")
    guest.until(ON_KERNEL)
    return folder / "drive"


def command(folder, *words):
    cache = [f"{k}={v}" for k, v in os.environ.items() if k == "FERRULE_CACHE"]
    words = [
        "env",
        UDEV,
        *cache,
        "tools/report",
        "--build",
        BUILD,
        *QUICK,
        "-o",
        folder / "r.html",
        *words,
    ]
    return shlex.join(map(str, words))


def report(guest, folder, *words):
    """The runs that did what they could. fio's engine is an optional part of the build."""
    guest.run(command(folder, *words), timeout=1500)
    runs = json.loads((folder / "r.json").read_text())["runs"]
    return [run for run in runs if "is not built" not in run["reason"]]


def measured(runs):
    return {run["job"]["tool"] for run in runs if run["rounds"] and run["rounds"][0].get("iops")}


def state(guest):
    return guest.run(
        f"basename $(readlink {SYSFS}/driver); cat {SYSFS}/driver_override\n"
        f"stat -c '%n %u %a' /dev/vfio/[0-9]* {RULE} /run/udev/rules.d/* 2>/dev/null || :"
    )


def let_udev_find_ext4(guest):
    guest.run(f"{UDEV} udevadm trigger {NODE}")
    guest.until(f"udevadm info {NODE} | grep -q ID_FS_TYPE=ext4")


def test_drive_goes_to_vfio_and_back_with_its_bytes(guest, folder, drive):
    before = state(guest), drive.read_bytes()
    runs = report(guest, folder, DRIVE, "--only", "scaling,layers,depths")
    assert measured(runs) >= {"bdev", "driver", "libaio", "io_uring"}
    assert all(
        (run["status"] == "done") == (run["job"]["load"]["read_percent"] == 100) for run in runs
    )
    assert (state(guest), drive.read_bytes()) == before


def test_udev_starts_nothing_on_a_drive_that_goes_back_to_the_kernel(guest, folder, drive):
    guest.run(f"mkfs.ext4 -qF {NODE}")
    let_udev_find_ext4(guest)
    report(guest, folder, DRIVE, "--only", "layers")
    found = guest.run(f"udevadm info {NODE}")
    assert "SYSTEMD_READY=0" in found
    assert "ID_FS_TYPE=ext4" not in found
    let_udev_find_ext4(guest)


def test_preconditioning_overwrites_every_block(guest, folder, drive):
    before = drive.read_bytes()
    runs = report(guest, folder, DRIVE, "--only", "layers", "--allow-writes", "--precondition")
    assert {run["status"] for run in runs} == {"done"}
    after = drive.read_bytes()
    assert all(before[at : at + 512] != after[at : at + 512] for at in range(0, len(after), 512))


def test_mounted_drive_is_refused_by_address_and_by_name(guest, folder, drive):
    guest.run(f"mkfs.ext4 -qF {NODE}; mount {NODE} /mnt")
    try:
        for name in (DRIVE, guest.run(f"echo {NODE}")):
            status, output = guest.attempt(command(folder, name, "--allow-writes"))
            assert status == 1
            assert "is mounted on /mnt" in output
    finally:
        guest.run("umount /mnt")


def test_interrupt_gives_a_bound_drive_back_to_its_user(guest, folder, drive):
    guest.run(f"mkfs.ext4 -qF {NODE}")
    let_udev_find_ext4(guest)
    guest.run(f"tools/ferrule-nvme bind --user 1234 --persist {DRIVE}")
    before = state(guest)
    job = guest.start("exec " + command(folder, DRIVE, "--only", "depths", "--seconds", "8"))
    guest.until(f"{ON_KERNEL} || {job.ended}", timeout=600)
    guest.until(f"udevadm info {NODE} | grep -q USEC_INITIALIZED || {job.ended}")
    found = guest.run(f"udevadm info {NODE}")
    job.signal("INT")
    status, output = job.wait()
    assert status == 130, output
    assert "SYSTEMD_READY=0" in found
    assert "ID_FS_TYPE=ext4" not in found
    assert state(guest) == before
    assert "bdev" in measured(json.loads((folder / "r.json").read_text())["runs"])


@pytest.mark.parametrize("transport", ["tcp", "rdma"])
def test_both_initiators_are_measured_and_the_kernel_s_is_disconnected(guest, folder, transport):
    address = "127.0.0.1"
    if transport == "rdma":
        roce.Network(guest)
        address = roce.TARGET
    target = Target(guest, transport=transport, address=address)
    subsystem = target.subsystem()
    checksum = f"sha256sum {subsystem.namespace().file}"
    uri = f"nvme+{transport}://{address}:{target.port(subsystem).service}/{subsystem.nqn}"
    look = f"{checksum}; ls /sys/class/nvme"
    before = guest.run(look)
    runs = report(guest, folder, uri, "--only", "fabrics,layers")
    assert measured(runs) >= {"bdev", "driver", "libaio", "io_uring"}
    assert {run["job"]["connections"] for run in runs if run["rounds"]} == {1, 2, 4, 8}
    assert guest.run(look) == before
    target.clear()


def test_both_targets_are_measured_and_the_kernel_s_is_taken_down(guest, folder, drive):
    guest.run("ip link set lo up")
    Target(guest)
    runs = report(guest, folder, DRIVE, "--only", "target", "--allow-writes")
    assert {run["status"] for run in runs} == {"done"}
    assert {run["job"]["route"] for run in runs} == {"ferrule-target", "kernel-target"}
    assert guest.run("find /sys/kernel/config/nvmet -mindepth 2") == ""
