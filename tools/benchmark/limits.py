"""How closely rate limits hold, with a queue of each disk on each of two reactors."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmark.measure import MIB, Bench
from benchmark.servers import Instance
from benchmark.workloads import RATE_LIMITS

# Long beside the 20 ms that a limit lets through at once.
ROUND_SECONDS_MIN = 2


@dataclass(frozen=True)
class Case:
    limit: str
    value: int
    io_bytes: int
    group: bool = False


CASES = (
    Case("ios_per_sec", 500, 4096),
    Case("rw_ios_per_sec", 1000, 4096),
    Case("rw_ios_per_sec", 25000, 4096),
    Case("rw_ios_per_sec", 500000, 4096),
    Case("r_mbytes_per_sec", 100, 4096),
    Case("rw_mbytes_per_sec", 1000, MIB),
    Case("rw_ios_per_sec", 100000, 4096, group=True),
)


@dataclass
class Accuracy:
    case: Case
    measured: float  # in the limit's unit
    error_percent: float


def _calls(case: Case, names: list[str]) -> Sequence[tuple[str, object]]:
    limit: dict[str, object] = {case.limit: case.value}
    if not case.group:
        return [("bdev_set_qos_limit", {"name": names[0], **limit})]
    joins = [("bdev_set_qos_limit", {"name": name, "group": "all"}) for name in names]
    return [("ferrule_qos_group_set", {"group": "all", **limit}), *joins]


def accuracy(bench: Bench, case: Case) -> Accuracy:
    bench.progress(f"{RATE_LIMITS.name}: {case.limit} {case.value}")
    with tempfile.TemporaryDirectory(prefix="bench-") as directory:
        instance = Instance(Path(directory), Path(), RATE_LIMITS, bench.server_cpu)
        instance.cpus = f"{bench.server_cpu},{bench.client_cpu}"
        if not case.group:
            del instance.sockets[1:]
        calls = _calls(case, [path.name for path in instance.sockets])
        instance.settings = [{"method": method, "params": params} for method, params in calls]
        seconds = max(bench.round_seconds, ROUND_SECONDS_MIN)
        shape = ["--queues", 2, "-o", case.io_bytes, "--warmup", 0.2, "-t", seconds]
        with instance.running(bench.servers[0].command(instance)):
            iops = bench.drive(instance, *RATE_LIMITS.client_flags, *shape)["iops"]
    measured = iops if case.limit.endswith("ios_per_sec") else iops * case.io_bytes / MIB
    return Accuracy(case, measured, (measured / case.value - 1) * 100)
