"""NVMe/TCP targets take turns on one core, and ferrule-perf drives them from another."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmark.fabrics import ADDRESS, NQN, serving_target
from benchmark.measure import Bench
from benchmark.process import BenchError, pinned
from benchmark.servers import FOREVER_SECONDS, SPDK_UNPRIVILEGED, TIMEOUT, Instance
from benchmark.stats import Figure
from benchmark.workloads import Workload

SETTLE_SECONDS = 0.05


@dataclass(frozen=True)
class Load(Workload):
    disks: int = 0
    size: int = 4096
    connections: int = 1


TARGET_WORKLOADS = {
    load.name: load
    for load in (
        Load("target-qd1", "4 KiB read, depth 1", "null", 1),
        Load("target-qd1-write", "4 KiB write, depth 1", "null", 1, "randwrite"),
        Load("target-qd128", "4 KiB read, depth 128", "null", 128),
        Load("target-write", "4 KiB write, depth 128", "null", 128, "randwrite"),
        Load("target-128k", "128 KiB read, depth 32", "null", 32, size=128 << 10),
        Load("target-128k-write", "128 KiB write, depth 32", "null", 32, "write", size=128 << 10),
        Load("target-16", "4 KiB read, 16 connections at depth 32", "null", 32, connections=16),
        Load("target-idle", "one connection, idle", "null", 1),
    )
}
IDLE = TARGET_WORKLOADS["target-idle"]


@dataclass
class Targets:
    speeds: dict[str, dict[str, Figure]]  # by the load's title, and then by unit
    idle_cpu_percent: dict[str, float]


@dataclass
class Target:
    """It counts the requests and the time itself, so that connecting is left out."""

    bench: Bench
    instance: Instance
    port: int

    @contextlib.contextmanager
    def _client(self, load: Load, *flags: object) -> Iterator[None]:
        """Runs the load, from its first request. The target is paused before and after."""
        uri = f"nvme+tcp://{ADDRESS}:{self.port}/{NQN}"
        drives = [f"--nvme={uri},hostnqn={NQN}{host}" for host in range(load.connections)]
        cores = ["-m", f"[{self.bench.client_cpu}]"]
        command = [self.bench.perf, *load.client_flags, "-o", load.size, *cores, *flags, *drives]
        with self.instance.resumed():
            first, deadline = self.instance.count_requests()[0], time.monotonic() + TIMEOUT
            with pinned(self.bench.client_cpu, [*command, "-t", FOREVER_SECONDS]) as client:
                while self.instance.count_requests()[0] == first:
                    if client.poll() is not None or time.monotonic() > deadline:
                        client.kill()
                        raise BenchError(f"{client.communicate()[1]}{self.instance.log_tail()}")
                    time.sleep(0.005)
                time.sleep(SETTLE_SECONDS)
                yield
            time.sleep(SETTLE_SECONDS)  # for what the client has left behind

    def round(self, load: Load) -> tuple[float, float]:
        """Returns the requests in a second, and in a second of the target's CPU time."""
        with self._client(load):
            first, start = self.instance.count_requests()
            share = self.instance.cpu_share(self.bench.round_seconds)
            last, end = self.instance.count_requests()
        iops = (last - first) / (end - start)
        if not iops:
            raise BenchError(f"a target served nothing in a round:\n{self.instance.log_tail()}")
        return iops, iops / share

    def idle_cpu_percent(self) -> float:
        with self._client(IDLE, "--rate", 1e-3):
            return 100 * self.instance.cpu_share(self.bench.idle_seconds)


@contextlib.contextmanager
def _serving(bench: Bench, program: Path, *flags: object) -> Iterator[Target]:
    with serving_target(bench, bench.server_cpu, program, *flags) as (instance, port):
        instance.pause()
        yield Target(bench, instance, port)


def measure(bench: Bench, nvmf_tgt: Path | None, loads: list[Load]) -> Targets:
    result = Targets({}, {})
    with contextlib.ExitStack() as stack:
        targets = {"ferrule": stack.enter_context(_serving(bench, bench.servers[0].program))}
        if nvmf_tgt:
            targets["spdk"] = stack.enter_context(_serving(bench, nvmf_tgt, *SPDK_UNPRIVILEGED))
        for load in loads:
            if load == IDLE:
                result.idle_cpu_percent = {n: it.idle_cpu_percent() for n, it in targets.items()}
                continue
            turns = {name: partial(target.round, load) for name, target in targets.items()}
            rounds = bench.alternate(load.name, turns)
            result.speeds[load.title] = {
                unit: Figure.of({name: [it[i] for it in pairs] for name, pairs in rounds.items()})
                for i, unit in enumerate(("IOPS", "IOPS a core"))
            }
    return result
