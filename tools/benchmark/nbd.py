"""Reading a whole disk over NBD, from Ferrule and from qemu-nbd."""

import contextlib
import os
import shutil
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmark.measure import MIB, Bench
from benchmark.process import BenchError, pinned
from benchmark.servers import Instance
from benchmark.stats import Figure
from benchmark.workloads import Workload

NBD = Workload("nbd", "a whole disk read over NBD, beside qemu-nbd", "aio", 1)
IMAGE_BYTES = 512 * MIB
NULL_DISK = f"driver=null-co,size={IMAGE_BYTES}"


@dataclass(frozen=True)
class Case:
    title: str
    in_memory: bool
    client: str  # with {} for the socket


NBDCOPY = "nbdcopy --threads=4 --connections={count} nbd+unix:///?socket={{}} null:"
QEMU_IMG = (
    "qemu-img convert -n --image-opts driver=nbd,server.type=unix,server.path={} "
    f"--target-image-opts {NULL_DISK}"
)
CASES = tuple(
    Case(f"{storage}, {name}", in_memory, client)
    for storage, in_memory in (("file", False), ("tmpfs", True))
    for name, client in (
        ("nbdcopy, 1 connection", NBDCOPY.format(count=1)),
        ("nbdcopy, 4 connections", NBDCOPY.format(count=4)),
        ("qemu-img", QEMU_IMG),
    )
)


def _commands(bench: Bench, instance: Instance, in_memory: bool) -> dict[str, list[object]]:
    ferrule, socket = bench.servers[0], instance.sockets[0]
    ours = [
        f"--disk=disk={instance.image},ro,no-socket",
        f"--export=disk=nbd+unix:///?socket={socket}",
    ]
    theirs = ["--read-only", "--format=raw", "--persistent", "--shared=16", f"--socket={socket}"]
    direct = [] if in_memory else ["--cache=none", "--aio=native"]
    return {
        ferrule.name: [ferrule.program, "--no-rpc-server", *ours],
        "qemu-nbd": ["qemu-nbd", *theirs, *direct, instance.image],
    }


def _read_rate(bench: Bench, case: Case, socket: Path) -> float:
    """In bytes a second, with the client's start included."""
    start = time.monotonic()
    with pinned(bench.client_cpu, case.client.format(socket).split()) as client:
        _, errors = client.communicate()
    if client.returncode:
        raise BenchError(errors)
    return IMAGE_BYTES / (time.monotonic() - start)


def _compare(bench: Bench, in_memory: bool) -> dict[str, Figure]:
    with contextlib.ExitStack() as stack:
        place = "/dev/shm" if in_memory else bench.image_directory
        image = stack.enter_context(tempfile.NamedTemporaryFile(prefix="bench-", dir=place))
        image.writelines([os.urandom(MIB)] * (IMAGE_BYTES // MIB))
        image.flush()
        os.fsync(image.fileno())
        sockets = {}
        for name in (bench.servers[0].name, "qemu-nbd"):
            directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-"))
            instance = Instance(Path(directory), Path(image.name), NBD, bench.server_cpu)
            stack.enter_context(instance.running(_commands(bench, instance, in_memory)[name]))
            sockets[name] = instance.sockets[0]
        return {
            case.title: Figure.of(
                bench.alternate(
                    f"{NBD.name}: {case.title}",
                    {name: partial(_read_rate, bench, case, it) for name, it in sockets.items()},
                )
            )
            for case in CASES
            if case.in_memory == in_memory
        }


def measure(bench: Bench) -> dict[str, Figure]:
    if not all(map(shutil.which, ("nbdcopy", "qemu-img", "qemu-nbd"))):
        raise BenchError("the workload nbd needs libnbd-bin and qemu-utils; install them")
    return _compare(bench, in_memory=False) | _compare(bench, in_memory=True)
