"""Chooses between KVM and emulation. Some hosts' /dev/kvm opens, yet cannot run a guest."""

import functools
import os
import re
import subprocess
from pathlib import Path

from lab.kernel import Kernel

QEMU = os.environ.get("FERRULE_QEMU", "qemu-system-x86_64")
KVM = ("-accel", "kvm,kernel-irqchip=split")  # as an IOMMU needs it
TRIAL_SECONDS = 10  # a working KVM takes about one


def boots_linux(*accelerator: str, timeout: float = TRIAL_SECONDS) -> bool:
    """Whether a kernel gets as far as its root file system. It has none, which ends QEMU."""
    command = [
        *(QEMU, *accelerator, "-cpu", "max", "-machine", "q35,sata=off,smbus=off", "-m", "256M"),
        *("-nodefaults", "-no-user-config", "-display", "none", "-no-reboot", "-serial", "stdio"),
        *("-kernel", str(Kernel().elf), "-append", "console=ttyS0 quiet panic=-1 no_timer_check"),
    ]
    try:
        trial = subprocess.run(
            command, input=b"", capture_output=True, timeout=timeout, check=False
        )
    except subprocess.TimeoutExpired:
        return False
    return b"Unable to mount root fs" in trial.stdout


def why_no_kvm() -> str | None:
    """What shows without a guest, and so with no QEMU or kernel at hand."""
    if not os.access("/dev/kvm", os.R_OK | os.W_OK):
        return "/dev/kvm is missing, or closed to this user"
    if not re.search(r"\b(vmx|svm)\b", Path("/proc/cpuinfo").read_text()):
        return "the CPU has no vmx or svm flag"
    return None


@functools.cache
def why_emulated() -> str | None:
    """None if guests get KVM."""
    match os.environ.get("FERRULE_ACCEL", ""):
        case "kvm":
            return None
        case "tcg":
            return "FERRULE_ACCEL is tcg"
        case other if other:
            raise ValueError(f"FERRULE_ACCEL is {other!r}; set it to kvm or tcg, or unset it")
    if reason := why_no_kvm():
        return reason
    if not boots_linux(*KVM):
        return f"a trial guest did not boot under KVM within {TRIAL_SECONDS} s"
    return None


def arguments() -> tuple[str, str]:
    return ("-accel", "tcg") if why_emulated() else KVM


def describe() -> str:
    reason = why_emulated()
    return f"Guests are emulated, since {reason}." if reason else "Guests run under KVM."
