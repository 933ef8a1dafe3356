"""The experiments. Servers take turns on one core, and ferrule-perf drives them from another."""

import contextlib
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmark.process import BenchError, pinned
from benchmark.servers import Instance, Server
from benchmark.stats import Spread, ratio, spread
from benchmark.workloads import DISK_BYTES, FOOTPRINT, Workload

MIB = 1 << 20
WARMUP_SECONDS = 0.05
STARTS_MAX = 5
# A server that works for less of the time than this was left waiting for its client.
BUSY_ENOUGH = 0.9


@dataclass
class Rounds:
    """One server's figures, a round at a time."""

    iops: list[float] = field(default_factory=list)
    p99_ns: list[int] = field(default_factory=list)
    busy: list[float] = field(default_factory=list)


@dataclass
class Comparison:
    workload: Workload
    rounds: dict[str, Rounds]
    iops: dict[str, Spread]
    ratios: dict[str, Spread]  # the first server against each of the others
    busy: float  # of the first server
    client_limited: bool


@dataclass
class Footprint:
    start_ms: float
    idle_cpu_percent: float
    resident_mib: float


def summarise(workload: Workload, rounds: dict[str, Rounds]) -> Comparison:
    (_, ours), *peers = rounds.items()
    busy = statistics.median(ours.busy)
    return Comparison(
        workload,
        rounds,
        iops={name: spread(figures.iops) for name, figures in rounds.items()},
        ratios={name: ratio(ours.iops, theirs.iops) for name, theirs in peers},
        busy=busy,
        client_limited=workload.saturates and busy < BUSY_ENOUGH,
    )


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
    def _instance(self, workload: Workload) -> Iterator[Instance]:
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

    def _client(
        self, instance: Instance, *flags: object
    ) -> contextlib.AbstractContextManager[subprocess.Popen[str]]:
        command = [self.perf, "--json", "--wait", "-m", f"[{self.client_cpu}]", *flags]
        return pinned(self.client_cpu, [*command, *instance.sockets])

    @staticmethod
    def _total(instance: Instance, client: subprocess.Popen[str]) -> Any:
        output, errors = client.communicate()
        if client.returncode != 0:
            raise BenchError(f"{errors.strip()}\nThe server's log ends:\n{instance.log_tail()}")
        return json.loads(output)["total"]

    def drive(self, instance: Instance, *flags: object) -> Any:
        with self._client(instance, *flags) as client:
            return self._total(instance, client)

    def _round(self, server: Server, instance: Instance, rounds: Rounds) -> None:
        times = ["--warmup", WARMUP_SECONDS, "-t", self.round_seconds]
        instance.resume()
        before = server.busy_seconds(instance)
        total = self.drive(instance, *instance.workload.client_flags, *times)
        after = server.busy_seconds(instance)
        instance.pause()
        if not total["iops"]:
            raise BenchError(f"{server.name} served nothing in a round; raise --round-seconds")
        rounds.iops.append(total["iops"])
        rounds.p99_ns.append(total["latency_ns"]["p99"])
        if before is not None and after is not None:
            rounds.busy.append(min(1, (after - before) / (WARMUP_SECONDS + total["seconds"])))

    def compare(self, workload: Workload) -> Comparison:
        servers = [server for server in self.servers if server.supports(workload)]
        rounds = {server.name: Rounds() for server in servers}
        with contextlib.ExitStack() as stack:
            turns = []
            for server in servers:
                self.progress(f"{workload.name}: starting {server.name}")
                instance = stack.enter_context(self._instance(workload))
                stack.enter_context(instance.running(server.command(instance)))
                if workload.storage == "ram":
                    # Unwritten pages would all be the kernel's one page of zeroes.
                    fill = ["-w", "write", "-o", 1 << 16, "--ios", DISK_BYTES >> 16]
                    self.drive(instance, *fill)
                else:
                    self.drive(instance, "--ios", 1)
                instance.pause()
                turns.append((server, instance))
            for number in range(self.rounds):
                self.progress(f"{workload.name}: round {number + 1} of {self.rounds}")
                for server, instance in turns:
                    self._round(server, instance, rounds[server.name])
                turns.reverse()
        return summarise(workload, rounds)

    def _start_seconds(self, server: Server) -> float:
        with (
            self._instance(FOOTPRINT) as instance,
            self._client(instance, "--ios", 1) as client,
        ):
            assert client.stdout and client.stderr
            command = server.command(instance)
            client.stderr.readline()  # it has started, and waits for the socket
            start = time.monotonic()
            with instance.running(command):
                served = client.stdout.readline()
                seconds = time.monotonic() - start
                if not served:
                    self._total(instance, client)
                return seconds

    def footprint(self, server: Server) -> Footprint:
        self.progress(f"{FOOTPRINT.name}: {server.name}")
        starts = [self._start_seconds(server) for _ in range(min(self.rounds, STARTS_MAX))]
        with self._instance(FOOTPRINT) as instance, instance.running(server.command(instance)):
            self.drive(instance, *FOOTPRINT.client_flags, "-t", self.round_seconds)
            # One request, then silence. The first line of progress comes when that has settled.
            idle = ["--rate", 0.001, "-t", 1000, "-S", 0.25]
            with self._client(instance, *FOOTPRINT.client_flags, *idle) as client:
                assert client.stderr
                first_line = client.stderr.readline()
                start, used = time.monotonic(), instance.cpu_seconds()
                time.sleep(self.idle_seconds)
                share = (instance.cpu_seconds() - used) / (time.monotonic() - start)
                resident = instance.resident_bytes()
                if client.poll() is not None:
                    raise BenchError(f"the idle client ended: {first_line}{client.stderr.read()}")
        return Footprint(statistics.median(starts) * 1000, share * 100, resident / MIB)
