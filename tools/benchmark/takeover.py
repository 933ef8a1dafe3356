"""The longest request of busy disks while another server takes them over, and while none does."""

import contextlib
import json
import os
import re
import signal
import socket
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from benchmark.measure import MIB, Bench
from benchmark.process import BenchError, pinned
from benchmark.servers import FOREVER_SECONDS, TIMEOUT, Instance
from benchmark.stats import Spread, spread
from benchmark.workloads import Workload

TAKEOVER = Workload(
    "takeover", "the pause of busy disks in a takeover", "aio", 4, "randrw", 8, True
)
IMAGE_BYTES = 4 * MIB
ROUNDS_MAX = 9
REPORT = re.compile(r"took over from process \d+, which exited ([\d.]+) ms after")


@dataclass(frozen=True)
class Case:
    storage: str
    disks: int
    depth: int


CASES = (
    Case("files", 8, 4),
    Case("a pool", 8, 4),
    Case("NVMe/TCP", 8, 4),
    Case("RAM", 8, 4),
    Case("files", 320, 1),
)


def _image(path: Path, size: int = IMAGE_BYTES) -> Path:
    with path.open("wb") as image:
        image.writelines([os.urandom(MIB)] * (size // MIB))
        image.flush()
        os.fsync(image.fileno())
    return path


@contextlib.contextmanager
def _target(bench: Bench, directory: Path, names: list[str]) -> Iterator[list[str]]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        urls = [
            f"nvme+tcp://127.0.0.1:{probe.getsockname()[1]}/nqn.2026-01.bench:{it}" for it in names
        ]
    command: list[object] = [bench.servers[0].program, "-r", directory / "target.sock"]
    for name, url in zip(names, urls, strict=True):
        command += [
            f"--disk={name}=null:{IMAGE_BYTES},no-socket",
            f"--export={name}={url},any-host",
        ]
    with pinned(bench.client_cpu, command):
        yield [f"--disk={name}={url}" for name, url in zip(names, urls, strict=True)]


@contextlib.contextmanager
def _storage(bench: Bench, case: Case, instance: Instance) -> Iterator[list[str]]:
    """Gives the flags for its disks."""
    names, directory = [path.name for path in instance.sockets], instance.directory
    if case.storage == "NVMe/TCP":
        with _target(bench, directory, names) as flags:
            yield flags
    elif case.storage == "a pool":
        with (directory / "pool").open("wb") as pool:
            pool.truncate(256 * MIB)
        volumes = [f"--disk={it}=pool://fast/{it},size={IMAGE_BYTES}" for it in names]
        yield [f"--pool=fast={pool.name}", *volumes]
    elif case.storage == "RAM":
        yield [f"--disk={it}=ram:{IMAGE_BYTES}" for it in names]
    else:
        yield [f"--disk={it}={_image(directory / f'{it}.img')}" for it in names]


class Lineage:
    """A server and its successors. Their reactors share a CPU, and their other threads have two."""

    def __init__(self, bench: Bench, instance: Instance, flags: list[str]) -> None:
        self._bench, self._instance = bench, instance
        places = ["-S", instance.directory, "-r", instance.rpc_socket]
        self._command = [bench.servers[0].program, "-m", f"[{bench.server_cpu}]", *places, *flags]
        self.stack = contextlib.ExitStack()
        self.exits_ms: list[float] = []

    def start(self, *flags: str) -> None:
        cpus = f"{self._bench.server_cpu},{self._bench.client_cpu}"
        log = self._instance.log
        log.unlink()
        with log.open("w") as output:
            process = self.stack.enter_context(pinned(cpus, [*self._command, *flags], output))
        deadline = time.monotonic() + TIMEOUT
        while "is ready" not in log.read_text():
            if process.poll() is not None or time.monotonic() > deadline:
                raise BenchError(f"ferrule did not start:\n{self._instance.log_tail()}")
            time.sleep(0.02)
        self.exits_ms += map(float, REPORT.findall(log.read_text()))

    def longest_ms(self, takes_over: bool) -> float:
        flags = [*self._instance.workload.client_flags, "--warmup", 0.1, "-S", 0.2]
        with self._bench.client(self._instance, *flags, "-t", FOREVER_SECONDS) as client:
            assert client.stderr
            client.stderr.readline()
            if takes_over:
                self.start("--takeover")
            time.sleep(0.2)
            client.send_signal(signal.SIGINT)
            output, errors = client.communicate()
        if not output:
            raise BenchError(f"{errors.strip()}\n{self._instance.log_tail()}")
        return float(json.loads(output)["total"]["latency_ns"]["max"] / 1e6)


def _measure(bench: Bench, case: Case) -> dict[str, Spread]:
    title = f"{case.disks} disks on {case.storage}"
    workload = replace(TAKEOVER, disks=case.disks, depth=case.depth)
    with tempfile.TemporaryDirectory(prefix="bench-", dir=bench.image_directory) as name:
        instance = Instance(Path(name), Path(), workload, bench.server_cpu)
        with _storage(bench, case, instance) as flags:
            lineage = Lineage(bench, instance, flags)
            with lineage.stack:
                lineage.start()
                bench.drive(instance, "-w", "write", "-o", 1 << 16, "--ios", IMAGE_BYTES >> 16)
                rounds = replace(bench, rounds=min(bench.rounds, ROUNDS_MAX)).alternate(
                    f"{TAKEOVER.name}: {title}",
                    {
                        "with a takeover": lambda: lineage.longest_ms(True),
                        "without": lambda: lineage.longest_ms(False),
                    },
                )
    rows = {f"{title}: longest request {name}": it for name, it in rounds.items()}
    rows[f"{title}: the old server's exit"] = lineage.exits_ms
    return {name: spread(values) for name, values in rows.items()}


def measure(bench: Bench) -> dict[str, Spread]:
    """By the title of each row."""
    return {title: it for case in CASES for title, it in _measure(bench, case).items()}
