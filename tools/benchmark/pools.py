"""A pool's volume, beside a raw disk and qemu-storage-daemon's qcow2 on the same storage."""

import contextlib
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmark.measure import MIB, Bench
from benchmark.servers import Instance
from benchmark.stats import Figure, Spread, spread
from benchmark.workloads import DISK_BYTES, Workload

READ = Workload("pool-read", "pool on a file: read, depth 32", "aio", 32)
WRITE = Workload("pool-write", "pool on a file: overwrite, depth 32", "aio", 32, "randwrite")
FIRST = replace(WRITE, name="pool-first", title="first writes after a snapshot, depth 32")
# The client sleeps, since the kernel threads that end such writes may need its CPU.
SPARSE = replace(
    WRITE, name="pool-sparse", title="first writes in a sparse file, depth 32", interrupts=True
)
DEEP = Workload("pool-deep", "RAM pool: read, 64 snapshots deep, depth 32", "ram", 32)
PAUSE = replace(WRITE, name="pool-pause", title="a snapshot under writes to a file, depth 32")
WORKLOADS = (READ, WRITE, FIRST, SPARSE, DEEP, PAUSE)

BLOCK_BYTES = 4096
POOL_BYTES = 2 * DISK_BYTES + 32 * MIB
LABEL_BYTES = 5 * MIB
# So few of the disk's blocks that 94% of the writes are the first to theirs.
FIRST_WRITES = DISK_BYTES // BLOCK_BYTES // 8
SNAPSHOTS = 64
DEEP_BYTES = 64 * MIB
RAW, POOL, QCOW2 = "raw disk", "pool", "qcow2 with extended L2, in qemu-storage-daemon"


def _uncache(path: Path) -> None:
    """While a file has any page in the cache, each direct write to it costs more."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _blank(path: Path) -> None:
    with path.open("r+b") as file:
        file.write(bytes(LABEL_BYTES))
    _uncache(path)


@contextlib.contextmanager
def _file(bench: Bench, size: int) -> Iterator[Path]:
    with tempfile.NamedTemporaryFile(prefix="bench-", dir=bench.image_directory) as file:
        file.writelines([os.urandom(MIB)] * (size // MIB))
        file.flush()
        _uncache(Path(file.name))
        yield Path(file.name)


@contextlib.contextmanager
def _running(
    bench: Bench, workload: Workload, command: Callable[[Instance], list[object]]
) -> Iterator[Instance]:
    with tempfile.TemporaryDirectory(prefix="bench-") as directory:
        instance = Instance(Path(directory), Path(), workload, bench.server_cpu)
        with instance.running(command(instance)):
            yield instance


def _ferrule(bench: Bench, source: object, pool: object, instance: Instance) -> list[object]:
    places = ["-S", instance.directory, "-r", instance.rpc_socket]
    disk = [*([f"--pool=bench={pool}"] if pool else []), f"--disk=disk0={source}"]
    return [bench.servers[0].program, "-m", f"[{instance.cpus}]", *places, *disk]


def _daemon(bench: Bench, image: Path, instance: Instance) -> list[object]:
    """As for a raw file, but with the format's node between."""
    instance.image = image
    *start, file, option, export = bench.servers[1].command(instance)
    node = {"node-name": "disk0", "driver": "qcow2", "file": json.loads(str(file))}
    node["file"].pop("node-name")
    return [*start, json.dumps({**node, "cache": {"direct": True}}), option, export]


def _fill(bench: Bench, instance: Instance, size: int) -> None:
    bench.drive(instance, "-w", "write", "-o", 1 << 18, "--ios", size >> 18)


def _snapshot(instance: Instance, name: object) -> None:
    instance.rpc("ferrule_snapshot_create", names=["disk0"], snapshot=f"s{name}")


@contextlib.contextmanager
def _volume(bench: Bench, workload: Workload, pool: object, size: int) -> Iterator[Instance]:
    """In a new pool, and written once."""
    source = f"pool://bench/disk0,size={size}"
    with _running(bench, workload, partial(_ferrule, bench, source, pool)) as instance:
        _fill(bench, instance, size)
        yield instance


def _qcow2(
    bench: Bench, workload: Workload, image: Path, *more: object
) -> contextlib.AbstractContextManager[Instance]:
    create = ["qemu-img", "create", "-q", "-f", "qcow2", "-o", "extended_l2=on,cluster_size=128k"]
    subprocess.run([*create, str(image), *map(str, more)], check=True)
    _uncache(image)
    return _running(bench, workload, partial(_daemon, bench, image))


def _round(bench: Bench, name: str, instance: Instance) -> float:
    server = bench.servers[1 if name == QCOW2 else 0]
    return bench.round(server, instance).iops


def _compare(bench: Bench, workload: Workload, instances: dict[str, Instance]) -> Figure:
    for instance in instances.values():
        instance.pause()
    turns = {name: partial(_round, bench, name, it) for name, it in instances.items()}
    return Figure.of(bench.alternate(workload.name, turns))


def _steady(bench: Bench, workload: Workload) -> Figure:
    with (
        _file(bench, 0) as pool,
        _file(bench, 0) as raw,
        _file(bench, 0) as qcow2,
        contextlib.ExitStack() as stack,
    ):
        os.truncate(pool, POOL_BYTES)
        os.truncate(raw, DISK_BYTES)
        instances = {
            POOL: stack.enter_context(_volume(bench, workload, pool, DISK_BYTES)),
            RAW: stack.enter_context(_running(bench, workload, partial(_ferrule, bench, raw, ""))),
            QCOW2: stack.enter_context(_qcow2(bench, workload, qcow2, DISK_BYTES)),
        }
        for name in (RAW, QCOW2):
            _fill(bench, instances[name], DISK_BYTES)
        return _compare(bench, workload, instances)


def _first_writes(bench: Bench, workload: Workload) -> Figure:
    """Each turn starts a server on a new pool, or a new overlay."""

    def write(instance: Instance) -> float:
        return float(bench.drive(instance, *workload.client_flags, "--ios", FIRST_WRITES)["iops"])

    def pool_turn() -> float:
        if workload is SPARSE:
            os.truncate(pool, 0)
            os.truncate(pool, POOL_BYTES)
        _blank(pool)
        with _volume(bench, workload, pool, DISK_BYTES) as instance:
            _snapshot(instance, 0)
            return write(instance)

    def raw_turn() -> float:
        with _running(bench, workload, partial(_ferrule, bench, raw, "")) as instance:
            return write(instance)

    def qcow2_turn() -> float:
        with _qcow2(bench, workload, overlay, "-F", "raw", "-b", raw) as instance:
            return write(instance)

    with (
        _file(bench, 0 if workload is SPARSE else POOL_BYTES) as pool,
        _file(bench, DISK_BYTES) as raw,
        _file(bench, 0) as overlay,
    ):
        turns = {POOL: pool_turn, f"{RAW}, overwrites": raw_turn, QCOW2: qcow2_turn}
        return Figure.of(bench.alternate(workload.name, turns))


def _deep(bench: Bench) -> Figure:
    plain = partial(_ferrule, bench, f"ram:{DEEP_BYTES}", "")
    with (
        _volume(bench, DEEP, f"ram:{(SNAPSHOTS + 4) * DEEP_BYTES}", DEEP_BYTES) as volume,
        _running(bench, DEEP, plain) as raw,
    ):
        _fill(bench, raw, DEEP_BYTES)
        for number in range(SNAPSHOTS):
            _snapshot(volume, number)
            writes = DEEP_BYTES // BLOCK_BYTES // SNAPSHOTS
            bench.drive(volume, "-w", "randwrite", "--ios", writes, "--seed", number + 2)
        return _compare(bench, DEEP, {POOL: volume, RAW: raw})


def contests(bench: Bench) -> dict[Workload, Callable[[], Figure]]:
    return {
        **{it: partial(_steady, bench, it) for it in (READ, WRITE)},
        **{it: partial(_first_writes, bench, it) for it in (FIRST, SPARSE)},
        DEEP: partial(_deep, bench),
    }


def pause(bench: Bench) -> dict[str, Spread]:
    """The longest write of a round, in milliseconds, with a snapshot in it and without."""

    def turn(has_snapshot: bool) -> float:
        with bench.client(instance, *PAUSE.client_flags, "-t", 2 * bench.round_seconds) as client:
            if has_snapshot:
                time.sleep(bench.round_seconds)
                _snapshot(instance, time.monotonic_ns())
            return float(bench.total(instance, client)["latency_ns"]["max"]) / 1e6

    size = 16 * MIB
    with _file(bench, (bench.rounds + 4) * size) as pool:
        _blank(pool)
        with _volume(bench, PAUSE, pool, size) as instance:
            turns = {"with a snapshot": partial(turn, True), "without": partial(turn, False)}
            return {name: spread(it) for name, it in bench.alternate(PAUSE.name, turns).items()}
