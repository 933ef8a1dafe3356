"""The machine that figures were measured on."""

import os
import platform
import re
from pathlib import Path


def hardware() -> dict[str, object]:
    cpuinfo = Path("/proc/cpuinfo").read_text()
    model = re.search(r"^model name\s*: (.*)", cpuinfo, re.M)
    return {
        "cpu": model[1] if model else platform.machine(),
        "cpus": os.cpu_count(),
        "virtual_machine": " hypervisor" in cpuinfo,
        "memory_gib": round(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30, 1),
        "kernel": platform.release(),
        "load_average": round(os.getloadavg()[0], 2),
    }


def describe(machine: dict[str, object]) -> str:
    kind = "virtual machine" if machine["virtual_machine"] else "bare metal"
    return (
        f"{machine['cpu']}, {machine['cpus']} CPUs, {machine['memory_gib']} GiB, {kind}, "
        f"Linux {machine['kernel']}, load average {machine['load_average']}"
    )
