"""Files and RAM disks: what each server moves in a second, and in a second of its CPU time."""

import contextlib
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmark.measure import MIB, Bench
from benchmark.process import BenchError
from benchmark.servers import Ferrule, Instance, QemuStorageDaemon, Server, SleepingSpdk, Spdk
from benchmark.stats import Figure
from benchmark.workloads import DISK_BYTES, Storage, Workload

LARGE_BYTES = 128 << 10
# So large that nearly every write of a whole run is the first to its block.
SPARSE_BYTES = 32 << 30
FILE_SYSTEM_BYTES = 16 << 30
# Each turn has offsets of its own.
SEEDS = itertools.count(1)


@dataclass(frozen=True)
class Load(Workload):
    place: str = "directory"  # or "ram", or a type of file system
    request_bytes: int = 4096
    sparse: bool = False

    @property
    def client_flags(self) -> list[str]:
        mix = ["-M", "70"] if self.pattern == "randrw" else []
        return [*super().client_flags, "-o", str(self.request_bytes), *mix]


def _variant(base: Load, name: str, title: str, pattern: str, **more: Any) -> Load:
    name, title = f"{base.name}-{name}", f"{base.title}: {title}"
    return replace(base, name=name, title=title, pattern=pattern, **more)


def _streams(base: Load) -> list[Load]:
    return [
        _variant(base, "128k-read", "128 KiB read", "read", request_bytes=LARGE_BYTES),
        _variant(base, "128k-write", "128 KiB write", "write", request_bytes=LARGE_BYTES),
        _variant(base, "mixed", "4 KiB 70/30", "randrw"),
    ]


def _writes(base: Load) -> list[Load]:
    return [
        _variant(base, "write", "4 KiB overwrite", "randwrite"),
        _variant(base, "holes", "4 KiB write into holes", "randwrite", sparse=True),
    ]


RAM = Load("ram", "RAM", "ram", 128, place="ram")
# The client sleeps, as a guest does, since the kernel's workers need a CPU.
FILE = Load("file", "file", "aio", 32, interrupts=True)
LOADS = {
    load.name: load
    for load in (
        *_streams(RAM),
        _variant(FILE, "read", "4 KiB read", "randread"),
        *_streams(FILE),
        *_writes(FILE),
        *_writes(replace(FILE, name="ext4", title="ext4", place="ext4")),
        *_writes(replace(FILE, name="xfs", title="XFS", place="xfs")),
        *_writes(replace(FILE, name="btrfs", title="btrfs", place="btrfs")),
    )
}


@dataclass
class Result:
    title: str
    request_bytes: int
    iops: Figure
    iops_per_core: Figure


def _run(*command: object) -> None:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise BenchError(f"{command[0]} failed: {done.stderr.strip()}")


@contextlib.contextmanager
def _loop_mount(bench: Bench, kind: str) -> Iterator[Path]:
    instead = f"or run file-write and file-holes with a --directory on {kind}"
    if not shutil.which(f"mkfs.{kind}"):
        raise BenchError(f"there is no mkfs.{kind} on PATH; install it and run as root, {instead}")
    with tempfile.TemporaryDirectory(prefix="bench-", dir=bench.image_directory) as directory:
        device, root = Path(directory, "device"), Path(directory, "root")
        root.mkdir()
        device.touch()
        os.truncate(device, FILE_SYSTEM_BYTES)
        _run(f"mkfs.{kind}", "-q", device)
        try:
            _run("mount", "-o", "loop", device, root)
        except BenchError as error:
            raise BenchError(f"{error}\nA loop mount needs root; run as root, {instead}") from None
        try:
            yield root
        finally:
            _run("umount", "--lazy", root)


@contextlib.contextmanager
def _image(bench: Bench, place: str, sparse: bool) -> Iterator[Path]:
    """One for all the servers, so that they meet the same extents."""
    with contextlib.ExitStack() as stack:
        folders = {"ram": Path("/dev/shm"), "directory": bench.image_directory}
        folder = folders.get(place) or stack.enter_context(_loop_mount(bench, place))
        image = stack.enter_context(tempfile.NamedTemporaryFile(prefix="bench-", dir=folder))
        if sparse:
            image.truncate(SPARSE_BYTES)
        else:
            image.writelines([os.urandom(MIB)] * (DISK_BYTES // MIB))
        image.flush()
        os.fsync(image.fileno())
        # While a file has any page in the cache, each direct write to it costs more.
        os.posix_fadvise(image.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        yield Path(image.name)


def _command(server: Server, instance: Instance) -> list[object]:
    storage, image = instance.workload.storage, instance.image
    if isinstance(server, QemuStorageDaemon):
        node: dict[str, object] = {"driver": "file", "filename": str(image), "locking": "off"}
        node["aio"] = {"ram": "threads", "aio": "native", "uring": "io_uring"}[storage]
        return server.exporting(instance, {**node, "cache": {"direct": storage != "ram"}})
    if isinstance(server, Ferrule) and storage != "ram":
        places = ["-m", f"[{instance.cpu}]", "-S", instance.directory, "-r", instance.rpc_socket]
        return [server.program, *places, f"--disk=disk0={image},engine={storage},shared,raw"]
    return server.command(instance)


def _contestants(bench: Bench, place: str) -> dict[str, tuple[Server, Storage]]:
    """Each server in every way that it has. SPDK's interrupt mode sleeps only with aio."""
    if place == "ram":
        return {it.name: (it, "ram") for it in bench.servers}
    engines: list[Storage] = ["aio", "uring"]
    ways = [(it, engine) for it in bench.servers for engine in engines]
    ways += [(SleepingSpdk(it.program), "aio") for it in bench.servers if isinstance(it, Spdk)]
    return {f"{server.name}, {engine}": (server, engine) for server, engine in ways}


@contextlib.contextmanager
def _serving(bench: Bench, server: Server, storage: Storage, image: Path) -> Iterator[Instance]:
    with tempfile.TemporaryDirectory(prefix="bench-") as directory:
        workload = Workload("files", "", storage, 1)
        instance = Instance(Path(directory), image, workload, bench.server_cpu)
        with instance.running(_command(server, instance)):
            # Unwritten pages would all be the kernel's one page of zeroes.
            fill = ["-w", "write", "-o", LARGE_BYTES, "--ios", DISK_BYTES // LARGE_BYTES]
            bench.drive(instance, *(fill if storage == "ram" else ["--ios", 1]))
            instance.pause()
            yield instance


def _round(bench: Bench, load: Load, instance: Instance, tries: int = 3) -> tuple[float, float]:
    """Returns the requests a second, and for each second of the server's CPU time."""
    flags = [*load.client_flags, "--seed", next(SEEDS), "-t", bench.round_seconds]
    with instance.resumed():
        before = instance.cpu_seconds()
        total = bench.drive(instance, *flags)
        used = instance.cpu_seconds() - before
    if total["iops"]:
        # It has one core. More is what a server that never sleeps spends on the client's start.
        return total["iops"], total["iops"] / min(used / total["seconds"], 1)
    if tries == 1:
        raise BenchError("a round saw no request end; raise --round-seconds")
    return _round(bench, load, instance, tries - 1)


def _compare(bench: Bench, loads: list[Load]) -> dict[str, Result]:
    place, results = loads[0].place, {}
    with _image(bench, place, loads[0].sparse) as image, contextlib.ExitStack() as stack:
        instances = {}
        for name, (server, storage) in _contestants(bench, place).items():
            try:
                instances[name] = stack.enter_context(_serving(bench, server, storage, image))
            except BenchError as error:
                if storage != "uring":  # which many hosts forbid
                    raise
                print(f"bench: going on without {name}: {error}", file=sys.stderr)
        for load in loads:
            turns = {name: partial(_round, bench, load, it) for name, it in instances.items()}
            rounds = bench.alternate(load.name, turns)
            iops, per_core = (
                Figure.of({name: [it[part] for it in pairs] for name, pairs in rounds.items()})
                for part in (0, 1)
            )
            results[load.name] = Result(load.title, load.request_bytes, iops, per_core)
    return results


def parts(bench: Bench, names: list[str]) -> dict[str, Callable[[], dict[str, Result]]]:
    """Loads that can share an image share their servers too, and so fail together."""
    groups: dict[tuple[str, bool], list[Load]] = {}
    for load in (it for it in LOADS.values() if it.name in names):
        groups.setdefault((load.place, load.sparse), []).append(load)
    return {
        ", ".join(it.name for it in loads): partial(_compare, bench, loads)
        for loads in groups.values()
    }
