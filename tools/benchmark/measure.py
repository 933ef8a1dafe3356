"""The experiments. Servers take turns on one core, and ferrule-perf drives them from another."""

import contextlib
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from benchmark.process import BenchError, pinned
from benchmark.servers import Instance, Server
from benchmark.stats import Figure, Spread
from benchmark.workloads import DISK_BYTES, FOOTPRINT, Workload

MIB = 1 << 20
WARMUP_SECONDS = 0.05
STARTS_MAX = 5
# A server that works for less of the time than this was left waiting for its client.
BUSY_ENOUGH = 0.9

T = TypeVar("T")


@dataclass
class Round:
    iops: float
    p99_ns: int
    busy: float  # 0 for a server that does not tell


@dataclass
class Comparison:
    workload: Workload
    rounds: dict[str, list[Round]]
    iops: dict[str, Spread]
    ratios: dict[str, Spread]  # the first server against each of the others
    busy: float  # of the first server
    client_limited: bool


@dataclass
class Footprint:
    start_ms: float
    idle_cpu_percent: float
    resident_mib: float


def iops_of(rounds: Mapping[str, list[Round]]) -> Figure:
    return Figure.of({name: [it.iops for it in turns] for name, turns in rounds.items()})


def summarise(workload: Workload, rounds: dict[str, list[Round]]) -> Comparison:
    iops, ours = iops_of(rounds), next(iter(rounds.values()))
    busy = statistics.median(it.busy for it in ours)
    limited = workload.saturates and busy < BUSY_ENOUGH
    return Comparison(workload, rounds, iops.medians, iops.ratios, busy, limited)


@dataclass
class Bench:
    perf: Path
    servers: list[Server]
    server_cpu: int
    client_cpu: int
    rounds: int
    round_seconds: float
    idle_seconds: float
    image_directory: Path
    progress: Callable[[str], None]

    @contextlib.contextmanager
    def instance(self, workload: Workload) -> Iterator[Instance]:
        with (
            tempfile.TemporaryDirectory(prefix="bench-") as directory,
            tempfile.NamedTemporaryFile(prefix="bench-", dir=self.image_directory) as image,
        ):
            if workload.storage in ("aio", "uring"):
                # Real data, on the drive: a read of a hole would never reach it.
                image.writelines([os.urandom(MIB)] * (DISK_BYTES // MIB))
                image.flush()
                os.fsync(image.fileno())
            yield Instance(Path(directory), Path(image.name), workload, self.server_cpu)

    def client(
        self, instance: Instance, *flags: object
    ) -> contextlib.AbstractContextManager[subprocess.Popen[str]]:
        command = [self.perf, "--json", "--wait", "-m", f"[{self.client_cpu}]", *flags]
        return pinned(self.client_cpu, [*command, *instance.sockets])

    @staticmethod
    def total(instance: Instance, client: subprocess.Popen[str]) -> Any:
        output, errors = client.communicate()
        if client.returncode != 0:
            raise BenchError(f"{errors.strip()}\nThe server's log ends:\n{instance.log_tail()}")
        return json.loads(output)["total"]

    def drive(self, instance: Instance, *flags: object) -> Any:
        with self.client(instance, *flags) as client:
            return self.total(instance, client)

    def alternate(self, title: str, turns: Mapping[str, Callable[[], T]]) -> dict[str, list[T]]:
        """Gives each contestant a turn in every round, in an order that is reversed after each."""
        results: dict[str, list[T]] = {name: [] for name in turns}
        names = list(turns)
        for number in range(self.rounds):
            self.progress(f"{title}: round {number + 1} of {self.rounds}")
            for name in names:
                results[name].append(turns[name]())
            names.reverse()
        return results

    @contextlib.contextmanager
    def serving(self, server: Server, workload: Workload) -> Iterator[Instance]:
        """The server has served requests, and is paused."""
        self.progress(f"{workload.name}: starting {server.name}")
        with self.instance(workload) as instance, instance.running(server.command(instance)):
            if workload.storage == "ram":
                # Unwritten pages would all be the kernel's one page of zeroes.
                self.drive(instance, "-w", "write", "-o", 1 << 16, "--ios", DISK_BYTES >> 16)
            else:
                self.drive(instance, "--ios", 1)
            instance.pause()
            yield instance

    @property
    def round_flags(self) -> list[object]:
        return ["--warmup", WARMUP_SECONDS, "-t", self.round_seconds]

    def round(self, server: Server, instance: Instance, tries: int = 3) -> Round:
        with instance.resumed():
            before = server.busy_seconds(instance)
            total = self.drive(instance, *instance.workload.client_flags, *self.round_flags)
            busy = server.busy_seconds(instance) - before
        # A drive can stall for a whole round, whichever server has its turn.
        if not total["iops"] and tries > 1 and instance.workload.storage in ("aio", "uring"):
            return self.round(server, instance, tries - 1)
        if not total["iops"]:
            raise BenchError(f"{server.name} served nothing in a round; raise --round-seconds")
        share = min(1, busy / (WARMUP_SECONDS + total["seconds"]))
        return Round(total["iops"], total["latency_ns"]["p99"], share)

    def compare(self, workload: Workload) -> Comparison:
        with contextlib.ExitStack() as stack:
            turns = {
                it.name: partial(self.round, it, stack.enter_context(self.serving(it, workload)))
                for it in self.servers
                if it.supports(workload)
            }
            return summarise(workload, self.alternate(workload.name, turns))

    @contextlib.contextmanager
    def idle_client(self, instance: Instance) -> Iterator[None]:
        """One request, then silence. The first line of progress comes when that has settled."""
        with self.client(instance, "--interrupts", "--rate", 1e-3, "-t", 1e5, "-S", 0.25) as client:
            assert client.stderr
            first_line = client.stderr.readline()
            yield
            if client.poll() is not None:
                raise BenchError(f"the idle client ended: {first_line}{client.stderr.read()}")

    def _start_seconds(self, server: Server) -> float:
        with (
            self.instance(FOOTPRINT) as instance,
            self.client(instance, "--ios", 1) as client,
        ):
            assert client.stdout and client.stderr
            command = server.command(instance)
            client.stderr.readline()  # it has started, and waits for the socket
            start = time.monotonic()
            with instance.running(command):
                served = client.stdout.readline()
                seconds = time.monotonic() - start
                if not served:
                    self.total(instance, client)
                return seconds

    def footprint(self, server: Server) -> Footprint:
        self.progress(f"{FOOTPRINT.name}: {server.name}")
        starts = [self._start_seconds(server) for _ in range(min(self.rounds, STARTS_MAX))]
        with self.instance(FOOTPRINT) as instance, instance.running(server.command(instance)):
            self.drive(instance, *FOOTPRINT.client_flags, "-t", self.round_seconds)
            with self.idle_client(instance):
                share = instance.cpu_share(self.idle_seconds)
                resident = instance.resident_bytes()
        return Footprint(statistics.median(starts) * 1000, share * 100, resident / MIB)
