"""This build against another of Ferrule, such as the last release, on null and RAM disks."""

import collections
import math
from dataclasses import replace
from pathlib import Path

from benchmark import instructions
from benchmark.measure import Bench, Round, iops_of
from benchmark.servers import Ferrule, Server
from benchmark.stats import Figure
from benchmark.workloads import WORKLOADS, Workload

BASELINE = Workload("baseline", "null and RAM disks, against --baseline", "null", 128)
COMPARED = (
    "null-qd1",
    "null-qd32",
    "null-qd128",
    "null-64-disks",
    "null-interrupts",
    "ram-read",
    "ram-write",
)
# Where a process's memory happens to lie is worth a few percent, for as long as it runs.
ROUNDS_A_START = 7
COUNTED_REQUESTS = {"null-qd1": 30_000, "null-qd128": 150_000}


class Baseline(Ferrule):
    name = "baseline"


def _iops(bench: Bench, workload: Workload) -> Figure:
    rounds: dict[str, list[Round]] = collections.defaultdict(list)
    starts = math.ceil(bench.rounds / ROUNDS_A_START)
    for start in range(starts):
        share = replace(bench, rounds=len(range(start, bench.rounds, starts)))
        for name, turns in share.compare(workload).rounds.items():
            rounds[name] += turns
    return iops_of(dict(rounds))


def _instructions(bench: Bench, server: Server, workload: Workload) -> float:
    bench.progress(f"{BASELINE.name}: counting the instructions of {server.name}")
    with bench.instance(workload) as instance:
        folder = instance.directory
        with instance.running([*instructions.callgrind(folder), *server.command(instance)]):
            bench.drive(instance, *workload.client_flags, "--ios", COUNTED_REQUESTS[workload.name])
        # Polls that find nothing only add to a slice.
        return instructions.per_call(instructions.read_slices(folder), "null_submit").low


def measure(bench: Bench, program: Path) -> dict[str, Figure]:
    bench = replace(bench, servers=[bench.servers[0], Baseline(program)])
    rows = {f"{WORKLOADS[it].title}: IOPS": _iops(bench, WORKLOADS[it]) for it in COMPARED}
    for workload in (WORKLOADS[it] for it in COUNTED_REQUESTS):
        counts = {it.name: [_instructions(bench, it, workload)] for it in bench.servers}
        rows[f"{workload.title}: instructions"] = Figure.of(counts)
    return rows
