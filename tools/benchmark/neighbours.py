"""A quiet disk's latency, alone and beside a disk that floods the same reactor."""

import contextlib
import json
import os
import secrets
import signal
import socket
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median

from benchmark.measure import MIB, WARMUP_SECONDS, Bench
from benchmark.process import BenchError, pinned
from benchmark.servers import TIMEOUT, Instance
from benchmark.stats import Spread, spread
from benchmark.workloads import DISK_BYTES, Workload
from ferrule_ctl.rpc import Client

NEIGHBOURS = Workload("neighbours", "a disk at depth 1 beside floods", "aio", 1, interrupts=True)
# At an even pace, since a client that waited for each answer would send little during a stall.
QUIET_IOPS = 5000
FLOOD_BYTES = 4 * MIB
FLOOD_DEPTH = 8
ROUND_SECONDS_MIN = 0.2
ROUNDS_MAX = 7
FLOODS = {
    "RAM, reads": ("ram", "randread"),
    "RAM, writes": ("ram", "randwrite"),
    "LUKS on RAM, reads": ("luks-ram", "randread"),
    "LUKS on RAM, writes": ("luks-ram", "randwrite"),
    "file, reads": ("file", "randread"),
    "file, writes": ("file", "randwrite"),
    "LUKS on a file, reads": ("luks-file", "randread"),
    "LUKS on a file, writes": ("luks-file", "randwrite"),
    "NVMe/TCP, reads": ("tcp", "randread"),
    "NVMe/TCP, writes": ("tcp", "randwrite"),
    # Last, since they leave holes.
    "RAM, discards and writes": ("ram", "discard"),
    "file, discards and writes": ("file", "discard"),
}


@dataclass
class Round:
    p50_us: float
    p99_us: float
    flood_mib: float = 0


@dataclass
class Harm:
    flood_mib_per_second: float
    p50_us: float
    p99_us: Spread


def _stand_back(pid: int) -> None:
    """Its threads, but for reactors on another CPU, give way to the quiet disk's client at once."""
    for task in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(ProcessLookupError):
            if os.sched_getaffinity(int(task.name)) & os.sched_getaffinity(0):
                os.sched_setscheduler(int(task.name), os.SCHED_IDLE, os.sched_param(0))


def _start(stack: contextlib.ExitStack, bench: Bench, instance: Instance, *flags: object) -> Client:
    instance.sockets = [instance.directory / "quiet"]
    places = ["-S", instance.directory, "-r", instance.rpc_socket, "--disk", "quiet=ram:16M"]
    command = [bench.servers[0].program, "-m", f"[{instance.cpu}]", *places, *flags]
    stack.enter_context(instance.running(command))
    return Client([str(instance.rpc_socket)], TIMEOUT)


def _start_target(stack: contextlib.ExitStack, bench: Bench) -> str:
    instance = stack.enter_context(bench.instance(replace(NEIGHBOURS, storage="null")))
    instance.cpu, instance.cpus = bench.client_cpu, str(bench.client_cpu)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        url = f"nvme+tcp://127.0.0.1:{probe.getsockname()[1]}/nqn.2016-06.io.spdk:flood"
    flags = "--disk", f"far=null:{DISK_BYTES},no-socket", "--export", f"far={url},any-host"
    _start(stack, bench, instance, "--poll", "never", *flags).call("ferrule_get_exports")
    _stand_back(instance.pid)
    return url


@contextlib.contextmanager
def _serving(bench: Bench) -> Iterator[Instance]:
    with contextlib.ExitStack() as stack:
        instance, other = (stack.enter_context(bench.instance(NEIGHBOURS)) for _ in range(2))
        instance.cpus = f"{bench.server_cpu},{bench.client_cpu}"
        # Alone, the disk then has no wake-up to hide a flood's delay behind.
        call = _start(stack, bench, instance, "--poll", "always").call
        key = instance.directory / "key"
        key.touch(0o600)
        key.write_text(secrets.token_hex(32))
        keyed = {"key_file": str(key), "key_is_random": True, "sector_size": 512}
        call("ferrule_luks_format", source=str(other.image), force=True, **keyed)
        call("bdev_malloc_create", name="base", block_size=512, num_blocks=DISK_BYTES // 512)
        call("ferrule_luks_format", name="base", **keyed)
        call("bdev_luks_create", name="luks-ram", base_bdev_name="base", key_file=str(key))
        call("vhost_create_blk_controller", ctrlr="luks-ram", dev_name="luks-ram")
        call("ferrule_disk_add", disk=f"luks-file={other.image},luks-key={key}")
        call("ferrule_disk_add", disk=f"file={instance.image}")
        call("ferrule_disk_add", disk=f"ram=ram:{DISK_BYTES}")
        call("ferrule_disk_add", disk=f"tcp={_start_target(stack, bench)}")
        for disk in "quiet", "ram", "luks-ram":
            # Unwritten pages would all be the kernel's one page of zeroes.
            instance.sockets = [instance.directory / disk]
            bench.drive(instance, "-w", "write", "-o", MIB, "--ios", DISK_BYTES // MIB)
        instance.sockets = [instance.directory / "quiet"]
        _stand_back(instance.pid)
        yield instance


def _quiet_round(bench: Bench, instance: Instance) -> Round:
    times = ["--warmup", WARMUP_SECONDS, "-t", max(bench.round_seconds, ROUND_SECONDS_MIN)]
    total = bench.drive(instance, *NEIGHBOURS.client_flags, "--rate", QUIET_IOPS, *times)
    return Round(*(total["latency_ns"][it] / 1000 for it in ("p50", "p99")))


def _flooded_round(bench: Bench, instance: Instance, disk: str, pattern: str) -> Round:
    load = ["-w", pattern, "-o", FLOOD_BYTES, "-q", FLOOD_DEPTH, "--interrupts"]
    client = [bench.perf, "--json", "-m", f"[{bench.client_cpu}]", "-t", TIMEOUT, "-S", 0.05]
    with pinned(bench.client_cpu, [*client, *load, instance.directory / disk]) as flood:
        assert flood.stderr
        started = flood.stderr.readline()
        _stand_back(flood.pid)
        found = _quiet_round(bench, instance)
        flood.send_signal(signal.SIGINT)
        output, errors = flood.communicate()
    if flood.returncode != 128 + signal.SIGINT:
        raise BenchError(f"the flood of {disk} ended early: {started}{errors}")
    return replace(found, flood_mib=json.loads(output)["total"]["mib_per_second"])


def measure(bench: Bench) -> dict[str, Harm]:
    """By the flood."""
    bench = replace(bench, rounds=min(bench.rounds, ROUNDS_MAX))
    with _serving(bench) as instance:

        def rounds(title: str, turn: Callable[[], Round]) -> list[Round]:
            return bench.alternate(f"{NEIGHBOURS.name}, {title}", {title: turn})[title]

        found = {"none": rounds("alone", partial(_quiet_round, bench, instance))}
        for title, flood in FLOODS.items():
            found[title] = rounds(title, partial(_flooded_round, bench, instance, *flood))
    return {
        title: Harm(
            median(it.flood_mib for it in turns),
            median(it.p50_us for it in turns),
            spread([it.p99_us for it in turns]),
        )
        for title, turns in found.items()
    }
