"""Jobs that run in a guest, whose disk is Ferrule's or QEMU's own."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

from benchmark.process import BenchError
from experiments import kernel, server
from experiments.host import Prepared, Rig
from experiments.jobs import Job, Sample, fio_command, fio_sample
from experiments.programs import PATIENCE, Unsupported, spell, tail
from experiments.settings import Settings
from experiments.storage import Disk, Storage
from lab.guest import Guest, vhost_disk
from lab.kernel import Kernel

MOST_VCPUS = 4


def _guest_cpus(settings: Settings) -> tuple[int, ...]:
    """All but the core that serves the disk, if there are others."""
    return settings.cpus[1:] or settings.cpus


def _vcpus(settings: Settings) -> int:
    return min(len(_guest_cpus(settings)), MOST_VCPUS)


def _pin(guest: Guest, settings: Settings) -> None:
    cpus = _guest_cpus(settings)
    for task in Path(f"/proc/{guest.qemu.process.pid}/task").iterdir():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(task.name), cpus)
    for vcpu, cpu in zip(guest.qmp("query-cpus-fast"), cpus, strict=False):
        os.sched_setaffinity(vcpu["thread-id"], [cpu])
    for iothread in guest.qmp("query-iothreads"):
        os.sched_setaffinity(iothread["thread-id"], settings.cpus[:1])


@contextlib.contextmanager
def _booted(devices: list[str], before: list[str], settings: Settings) -> Iterator[Rig]:
    try:
        Kernel()
    except (OSError, RuntimeError) as error:
        raise Unsupported(
            f"there is no kernel for a guest ({error}); run `sudo apt update`"
        ) from error
    vcpus = _vcpus(settings)
    with Guest(*devices, modules=["virtio_blk"], programs=["fio"], cpus=vcpus) as guest:
        guest.until("[ -b /dev/vda ]")
        _pin(guest, settings)
        arguments = guest.qemu.process.args
        assert isinstance(arguments, list)

        def prepare(job: Job) -> Prepared:
            cpus = list(range(job.cores or vcpus))
            target = (f"ioengine={job.tool}", "filename=/dev/vda")
            command = spell(fio_command(job, settings, cpus, *target))

            def measure() -> Sample:
                result = guest.attempt(command, settings.seconds + settings.warmup + PATIENCE)
                if result.status:
                    raise BenchError(tail(result.output.partition("{")[0]))
                return fio_sample(job, result.output)

            commands = [*before, spell(arguments), f"{command}  # in the guest"]
            return Prepared(commands, measure, guest.emulated)

        yield prepare


@contextlib.contextmanager
def on_ferrule(storage: Storage, settings: Settings, writable: bool) -> Iterator[Rig]:
    disk = storage.first
    devices = vhost_disk(settings.scratch / disk.name, "disk", f"num-queues={_vcpus(settings)}")
    with (
        server.access(storage) as before,
        server.serving(disk, writable, settings) as (_, command),
        _booted(devices, [*before, f"{command} &"], settings) as rig,
    ):
        yield rig


def _virtio_blk(disk: Disk, node: dict[str, object], writable: bool, queues: int) -> list[str]:
    """In JSON, where a file's name needs no escapes of QEMU's own."""
    node = node | {"node-name": "disk", "read-only": not writable}
    size = disk.facts.block_size
    device = f"virtio-blk-pci,drive=disk,iothread=io,num-queues={queues}"
    return [
        *("-object", "iothread,id=io", "-blockdev", json.dumps(node, ensure_ascii=False)),
        *("-device", f"{device},logical_block_size={size},physical_block_size={size}"),
    ]


@contextlib.contextmanager
def on_qemu(storage: Storage, settings: Settings, writable: bool) -> Iterator[Rig]:
    disk = storage.first
    with contextlib.ExitStack() as stack:
        before: list[str] = []
        node: dict[str, object] = {"driver": "null-co", "size": disk.facts.size}
        if disk.kind != "null":
            path, before = stack.enter_context(kernel.device(disk))
            node = {
                "driver": "file" if disk.kind == "file" else "host_device",
                "filename": str(path),
                "cache": {"direct": True},
                "aio": "native",
            }
        devices = _virtio_blk(disk, node, writable, _vcpus(settings))
        yield stack.enter_context(_booted(devices, before, settings))
