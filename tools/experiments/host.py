"""Jobs that run on the host: on Ferrule's bdevs and driver, or on the kernel's device."""

import contextlib
import json
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from benchmark.process import BenchError
from experiments import kernel, server
from experiments.jobs import Job, Load, Sample, fio_command, fio_sample, perf_options, perf_sample
from experiments.programs import run, running, spell
from experiments.settings import Settings
from experiments.storage import PATHS, Storage


@dataclass(frozen=True)
class Prepared:
    """A job that is ready to run, and every command that leads to its result."""

    commands: list[str]
    measure: Callable[[], Sample]
    emulated: bool = False


Rig = Callable[[Job], Prepared]


def _plain(path: Path, alias: Path, commands: list[str]) -> Path:
    """fio splits a name at colons and expands variables in it, so an unusual one gets a link."""
    if re.fullmatch(r"[\w/.+-]+", str(path), re.ASCII):
        return path
    alias.unlink(missing_ok=True)
    alias.symlink_to(path)
    commands.append(spell(["ln", "-s", path, alias]))
    return alias


def _fio(job: Job, settings: Settings, before: list[str], *target: str) -> Prepared:
    cpus = list(settings.cpus[: job.cores])
    command = fio_command(job, settings, cpus, *target)
    seconds = settings.seconds + settings.warmup
    return Prepared(
        [*before, spell(command, cpus)], lambda: fio_sample(job, run(command, cpus, seconds))
    )


def _fio_on_bdevs(job: Job, storage: Storage, settings: Settings, before: list[str]) -> Prepared:
    disks = storage.disks[: job.disks]
    calls = []
    for disk in disks:
        path = {"filename": disk.address, "readonly": not job.load.writes}
        changes = path if disk.kind in PATHS else {}
        calls += [call | {"params": call["params"] | changes} for call in disk.facts.config]
    config = settings.scratch / "fio.json"
    text = json.dumps({"subsystems": [{"subsystem": "bdev", "config": calls}]})
    config.write_text(text)
    before = [*before, f"{spell(['printf', '%s', text])} >{config}"]
    engine = _plain(settings.engine, settings.scratch / "engine.so", before)
    names = ":".join(disk.name for disk in disks)
    target = (f"ioengine=external:{engine}", f"ferrule_conf={config}", f"filename={names}")
    return _fio(job, settings, before, *target)


def _perf(job: Job, storage: Storage, settings: Settings, before: list[str]) -> Prepared:
    disks = storage.disks[: job.disks]
    if job.connections > 1:
        disks = [replace(storage.first, name=f"connection{n}") for n in range(job.connections)]
    command = [settings.perf, *perf_options(job, settings)]
    for disk in disks:
        raw = ["--nvme", disk.source(job.load.writes)]
        command += raw if job.tool == "driver" else disk.flag(job.load.writes, job.engine)
    cpus, seconds = settings.cpus[: job.cores], settings.seconds + settings.warmup
    return Prepared(
        [*before, spell(command, cpus)], lambda: perf_sample(run(command, cpus, seconds))
    )


@contextlib.contextmanager
def on_ferrule(storage: Storage, settings: Settings) -> Iterator[Rig]:
    with server.access(storage) as before:
        yield lambda job: (_fio_on_bdevs if job.uses_fio else _perf)(job, storage, settings, before)


@contextlib.contextmanager
def on_kernel(storage: Storage, settings: Settings) -> Iterator[Rig]:
    with kernel.device(storage.first) as (node, before):
        path = _plain(node, settings.scratch / "disk", before)
        yield lambda job: _fio(job, settings, before, f"ioengine={job.tool}", f"filename={path}")


@contextlib.contextmanager
def on_either(storage: Storage, settings: Settings) -> Iterator[Rig]:
    with on_ferrule(storage, settings) as ours, on_kernel(storage, settings) as theirs:
        yield lambda job: (theirs if job.route.through_kernel else ours)(job)


def fill(storage: Storage, settings: Settings, load: Load, passes: int) -> Prepared:
    """Writes each disk's capacity this many times over. It shows its own progress."""
    requests = max(disk.facts.size for disk in storage.disks) // (load.kib << 10) * passes
    cpus = settings.cpus[: len(storage.disks)]
    command = [settings.perf, "-w", load.pattern, "-o", f"{load.kib}k", "-q", 32, "--ios", requests]
    command += ["-m", hex(sum(1 << cpu for cpu in cpus)), "-S", 10]
    command += [word for disk in storage.disks for word in disk.flag(writable=True)]

    def measure() -> Sample:
        with running(command, cpus, sys.stderr) as process:
            if status := process.wait():
                raise BenchError(f"ferrule-perf ended with status {status}; see what it printed")
        return {}

    return Prepared([spell(command, cpus)], measure)
