"""What a reader needs to judge the figures: the machine, the versions, and what may mislead."""

import datetime
import json
import sys
from pathlib import Path
from typing import Any

from benchmark.machine import describe, hardware
from benchmark.process import BenchError
from experiments.drives import tool
from experiments.programs import run, spell
from experiments.settings import CHECKOUT, COMMAND, Settings
from experiments.storage import Storage
from experiments.support import qemu
from lab.accelerator import why_no_kvm

FORMAT = 1


def _first_line(*command: object) -> str:
    try:
        return run(command).partition("\n")[0]
    except BenchError:
        return "not found"


def _build_options(settings: Settings) -> dict[str, object]:
    options = json.loads(tool.read(settings.build / "meson-info/intro-buildoptions.json") or "[]")
    wanted = ("optimization", "b_lto", "b_ndebug", "b_sanitize")
    return {option["name"]: option["value"] for option in options if option["name"] in wanted}


def _origin(settings: Settings) -> dict[str, str]:
    if not CHECKOUT:
        return {"Package": _first_line("dpkg-query", "-Wf", "${Version}", "ferrule")}
    return {
        "Commit": _first_line("git", "-C", CHECKOUT, "rev-parse", "--short", "HEAD"),
        "Build": ", ".join(f"{k}={v}" for k, v in _build_options(settings).items()),
    }


def _cautions(storages: list[Storage], settings: Settings, machine: dict[str, Any]) -> list[str]:
    build = _build_options(settings)
    kinds = {storage.kind for storage in storages}
    files = [Path(d.address) for storage in storages for d in storage.disks if d.kind == "file"]
    conditions = {
        "The host is a virtual machine, so its cores and drives may be shared or emulated.": (
            machine["virtual_machine"]
        ),
        f"The host was not idle: its load average was {machine['load_average']} at the start.": (
            machine["load_average"] >= 1
        ),
        "Ferrule was not built as it is shipped, which makes it slower; use the default build.": (
            build and (not build["b_lto"] or build["optimization"] not in ("2", "3"))
        ),
        "Rounds of under a second show that an experiment works, and little else.": (
            settings.seconds < 1
        ),
        "A null disk shows what the software costs, not what a guest will see on real storage.": (
            "null" in kinds
        ),
        "Each measurement gets a new RAM disk, whose unwritten blocks are all one page of zeroes, "
        "so reads of it stay in the CPU's cache.": "ram" in kinds,
        "The storage was not preconditioned. A drive answers reads of unwritten blocks without "
        "its flash, and writes faster while it is fresh.": (
            not settings.precondition and kinds - {"ram", "null"}
        ),
        "A file has holes, which are read without any storage; fill it, or use --precondition.": (
            not settings.precondition
            and any(file.stat().st_blocks * 512 < file.stat().st_size for file in files)
        ),
    }
    return [text for text, holds in conditions.items() if holds]


def context(storages: list[Storage], settings: Settings) -> dict[str, Any]:
    machine = hardware()
    governor = Path(f"/sys/devices/system/cpu/cpu{settings.cpus[0]}/cpufreq/scaling_governor")
    chosen = ("cpus", "depths", "seconds", "warmup", "rounds", "allow_writes", "precondition")
    return {
        "format": FORMAT,
        "started": datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%d %H:%M UTC"),
        "command": spell([COMMAND, *sys.argv[1:]]),
        "settings": {name: getattr(settings, name) for name in chosen},
        "hardware": machine,
        "machine": {
            "Host": describe(machine),
            "CPU governor": tool.read(governor) or "none",
            "KVM": "not usable" if why_no_kvm() else "usable",
        },
        "versions": {
            "Ferrule": _first_line(settings.server, "--version"),
            **_origin(settings),
            "fio": _first_line("fio", "--version"),
            "QEMU": _first_line(qemu(), "--version"),
            "nvme-cli": _first_line("nvme", "version"),
        },
        "cautions": _cautions(storages, settings, machine),
    }
