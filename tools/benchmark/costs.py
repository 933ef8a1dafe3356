"""What a request costs in the NVMe driver and in the fio engine, in time and in instructions."""

import itertools
import json
import re
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmark import instructions
from benchmark.measure import Bench
from benchmark.process import BenchError, pinned
from benchmark.servers import BLOCK_BYTES, TIMEOUT
from benchmark.stats import Figure, Spread, spread
from benchmark.workloads import DISK_BYTES, Workload

DRIVER = Workload("nvme-driver", "the NVMe driver and its bdev, on a simulated drive", "null", 128)
FIO = Workload("fio-engine", "fio on a null bdev, through each engine", "null", 128)

DRIVER_ROUNDS = 21  # of bench-nvme, in each of ours
FIO_BATCHES = {
    "fio's defaults": [],
    "one completion a call": ["--iodepth_batch_complete_max=1"],
    "batches of 32": [
        "--iodepth_batch_submit=32",
        "--iodepth_batch_complete_max=32",
        "--iodepth_low=96",
    ],
}
SPDK_FIO_UNPRIVILEGED = ["--spdk_mem=1024", "--env_context=--no-huge --no-pci --legacy-mem"]
FIO_REQUEST = "td_io_queue"  # fio calls it once for each
FIO_COUNTED_REQUESTS = 25_000
FIO_ROUNDS_MAX = 5  # each starts fio anew


def _output(bench: Bench, command: Sequence[object]) -> str:
    with pinned(bench.server_cpu, command) as process:
        output, errors = process.communicate()
    if process.returncode != 0:
        raise BenchError(f"{' '.join(map(str, command))} failed:\n{errors.strip()}")
    return output


def _built(bench: Bench, name: str, remedy: str) -> Path:
    if not (path := bench.perf.parents[1] / name).exists():
        raise BenchError(f"{path} is not built; {remedy}")
    return path


def _driver_times(bench: Bench, program: Path) -> dict[str, tuple[float, float]]:
    """By completions a poll: the driver's nanoseconds, and those that the bdev adds."""
    table = _output(bench, [program, DRIVER_ROUNDS])
    rows = re.findall(r"^ +(\d+) +(\S+) +\S+ +(\S+) +\S+$", table, re.M)
    return {batch: (float(driver), float(bdev)) for batch, driver, bdev in rows}


def _driver_instructions(bench: Bench, program: Path) -> list[float]:
    """For each row of bench-nvme in turn: the driver alone, then with the bdev."""
    callbacks = {"driver_read", "bdev_read"}
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        _output(bench, [*instructions.callgrind(Path(folder)), program, 1])
        slices = instructions.read_slices(Path(folder))
    unmixed = [it for it in slices if len(callbacks & it.calls.keys()) == 1]
    runs = itertools.groupby(unmixed, lambda it: min(callbacks & it.calls.keys()))
    return [instructions.per_call(list(run), callback).median for callback, run in runs]


def driver(bench: Bench) -> dict[str, Spread]:
    program = _built(bench, "tests/bench-nvme", "run ninja with no target")
    rounds = bench.alternate(DRIVER.name, {"": partial(_driver_times, bench, program)})[""]
    counts = _driver_instructions(bench, program)
    rows: dict[str, Spread] = {}
    for batch, alone, both in zip(rounds[0], counts[::2], counts[1::2], strict=True):
        rows |= {
            f"{batch} a poll: driver, ns": spread([it[batch][0] for it in rounds]),
            f"{batch} a poll: the bdev adds, ns": spread([it[batch][1] for it in rounds]),
            f"{batch} a poll: driver, instructions": spread([alone]),
            f"{batch} a poll: the bdev adds, instructions": spread([both - alone]),
        }
    return rows


def _fio_command(config: Path, engine: Path, batches: list[str]) -> list[object]:
    """Ferrule's engine takes SPDK's options, so the job is the same for both."""
    setup = [f"--spdk_json_conf={config}", *SPDK_FIO_UNPRIVILEGED]
    load = [
        f"--rw={FIO.pattern}",
        f"--iodepth={FIO.depth}",
        "--norandommap",
        "--time_based",
        *batches,
    ]
    return [
        "fio",
        "--thread",
        f"--ioengine={engine}",
        *setup,
        "--name=job",
        "--filename=null",
        *load,
    ]


def _fio_iops(bench: Bench, command: list[object], folder: Path) -> float:
    report = folder / "report.json"
    runtime = f"--runtime={bench.round_seconds * 1000:.0f}ms"
    _output(bench, [*command, runtime, "--output-format=json", f"--output={report}"])
    return float(json.loads(report.read_text())["jobs"][0]["read"]["iops"])


def _fio_instructions(bench: Bench, command: list[object]) -> float:
    """fio is killed when enough is counted: under valgrind, SPDK's engine takes minutes to end."""
    slices: list[instructions.Slice] = []
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        counted = [*instructions.callgrind(Path(folder)), *command, f"--runtime={TIMEOUT}"]
        with pinned(bench.server_cpu, counted) as process:
            while sum(it.calls[FIO_REQUEST] for it in slices) < FIO_COUNTED_REQUESTS:
                if process.poll() is not None:
                    raise BenchError(f"fio ended early:\n{process.communicate()[1].strip()}")
                time.sleep(0.1)
                # The newest is still being written.
                slices += instructions.read_slices(Path(folder), len(slices))[:-1]
    return instructions.mean_per_call(slices, FIO_REQUEST)


def has_fio_engine(bench: Bench) -> bool:
    return bench.perf.with_name("ferrule-fio.so").exists()


def fio(bench: Bench, spdk_engine: Path | None) -> dict[str, Figure]:
    engines = {"ferrule": _built(bench, "app/ferrule-fio.so", "see docs/fio.md")}
    engines |= {"spdk": spdk_engine} if spdk_engine else {}
    bench = replace(bench, rounds=min(bench.rounds, FIO_ROUNDS_MAX))
    null = {"name": "null", "block_size": BLOCK_BYTES, "num_blocks": DISK_BYTES // BLOCK_BYTES}
    rows = {}
    with bench.instance(FIO) as instance:
        config = instance.write_config(bdev=[{"method": "bdev_null_create", "params": null}])
        for title, batches in FIO_BATCHES.items():
            commands = {name: _fio_command(config, it, batches) for name, it in engines.items()}
            turns = {
                name: partial(_fio_iops, bench, it, instance.directory)
                for name, it in commands.items()
            }
            rows[f"{title}: IOPS"] = Figure.of(bench.alternate(FIO.name, turns))
            counts = {name: [_fio_instructions(bench, it)] for name, it in commands.items()}
            rows[f"{title}: instructions"] = Figure.of(counts)
    return rows
