"""Latency and CPU against offered load: what each server's way of waiting costs."""

import contextlib
import statistics
from dataclasses import astuple, dataclass, replace
from functools import partial

from benchmark.measure import WARMUP_SECONDS, Bench
from benchmark.servers import Instance, PollingFerrule, Server, SleepingSpdk, Spdk
from benchmark.workloads import MIDDLING_LOADS, Workload

RATES = (100, 1000, 3000, 10_000, 30_000, 100_000, 300_000, 1_000_000, 0)
MIDDLING_RATES = (3000, 10_000, 30_000)
REQUESTS_MIN = 50
ROUNDS_MAX = 7


@dataclass
class Point:
    offered: int  # 0: no limit
    iops: float
    p50_us: float
    p99_us: float
    cpu_percent: float
    requests: int

    @property
    def saturated(self) -> bool:
        return not self.offered or self.iops < 0.9 * self.offered


Curves = dict[str, list[Point]]


def _round(bench: Bench, instance: Instance, rate: int) -> Point:
    seconds = max(bench.round_seconds, REQUESTS_MIN / rate if rate else 0)
    # CPU time is taken from the first line of progress, so that it leaves out the connection.
    times = ["--warmup", WARMUP_SECONDS, "-S", WARMUP_SECONDS, "-t", seconds + WARMUP_SECONDS]
    load = [*instance.workload.client_flags, *times, *(["--rate", rate] if rate else [])]
    with instance.resumed(), bench.client(instance, *load) as client:
        assert client.stderr
        client.stderr.readline()
        share = instance.cpu_share(seconds)
        total = bench.total(instance, client)
    p50, p99 = (total["latency_ns"][it] / 1000 for it in ("p50", "p99"))
    return Point(rate, total["iops"], p50, p99, share * 100, total["reads"])


def _median(points: list[Point]) -> Point:
    return Point(*map(statistics.median_low, zip(*map(astuple, points), strict=True)))


def measure(bench: Bench, workload: Workload) -> Curves:
    ours, *peers = bench.servers
    servers: list[Server] = [
        ours,
        *(PollingFerrule(ours.program, it) for it in ("always", "never")),
        *peers,
    ]
    servers += [SleepingSpdk(it.program) for it in bench.servers if isinstance(it, Spdk)]
    bench = replace(bench, rounds=min(bench.rounds, ROUNDS_MAX))
    with contextlib.ExitStack() as stack:
        instances = {it.name: stack.enter_context(bench.serving(it, workload)) for it in servers}
        curves: Curves = {name: [] for name in instances}
        for rate in MIDDLING_RATES if workload in MIDDLING_LOADS else RATES:
            if rate and all(it and it[-1].saturated for it in curves.values()):
                continue
            turns = {name: partial(_round, bench, it, rate) for name, it in instances.items()}
            title = f"{workload.name}, {rate or 'unlimited'} IOPS"
            for name, points in bench.alternate(title, turns).items():
                curves[name].append(_median(points))
    return curves
