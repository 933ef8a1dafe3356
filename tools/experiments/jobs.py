"""One measurement: its load, its command line for ferrule-perf or fio, and what they answer."""

import json
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from benchmark.process import BenchError
from experiments.programs import cpu_list, tail
from experiments.settings import Settings

PERCENTILES = (50, 90, 99, 99.9, 99.99)
TOO_SHORT = "no request was completed in a round; raise --seconds"
Sample = dict[str, Any]  # iops, mib_per_second, latency_ns and histogram_ns, as ferrule-perf has


class Route(StrEnum):
    """The way to the storage. In this order, a PCIe drive changes its driver least often."""

    FERRULE = "ferrule"
    FERRULE_GUEST = "ferrule-guest"
    FERRULE_TARGET = "ferrule-target"
    KERNEL = "kernel"
    KERNEL_TARGET = "kernel-target"
    QEMU_GUEST = "qemu-guest"

    @property
    def through_kernel(self) -> bool:
        return self in (Route.KERNEL, Route.KERNEL_TARGET, Route.QEMU_GUEST)

    @property
    def in_guest(self) -> bool:
        return self in (Route.FERRULE_GUEST, Route.QEMU_GUEST)


@dataclass(frozen=True)
class Load:
    title: str
    pattern: str
    read_percent: int
    kib: int = 4

    @property
    def writes(self) -> bool:
        return self.read_percent < 100


READ = Load("4 KiB random read", "randread", 100)
WRITE = Load("4 KiB random write", "randwrite", 0)
MIXED = Load("4 KiB random 70/30", "randrw", 70)
STREAM_READ = Load("128 KiB sequential read", "read", 100, 128)
STREAM_WRITE = Load("128 KiB sequential write", "write", 0, 128)


@dataclass(frozen=True)
class Job:
    """Experiments that ask for equal jobs share one measurement."""

    route: Route
    tool: str  # ferrule-perf on a "bdev" or the "driver"; fio with "ferrule", "libaio", "io_uring"
    load: Load
    depth: int  # for each core, disk and connection
    cores: int = 1
    disks: int = 1
    connections: int = 1
    engine: str | None = None  # Ferrule's backend for a path, if not the one given
    timed: bool = True  # fio reads the clock for each request

    @property
    def uses_fio(self) -> bool:
        return self.tool not in ("bdev", "driver")


def perf_options(job: Job, settings: Settings) -> list[object]:
    load = job.load
    return [
        *("-w", load.pattern, *(("-M", load.read_percent) if load.pattern == "randrw" else ())),
        *("-o", f"{load.kib}k", "-q", job.depth, "-m", f"[{cpu_list(settings.cpus[: job.cores])}]"),
        *("-C", "-t", settings.seconds, "--warmup", settings.warmup, "--json"),
    ]


def perf_sample(output: str) -> Sample:
    reply = json.loads(output)
    if not reply["total"]["iops"]:
        raise BenchError(TOO_SHORT)
    kept = {key: reply["total"][key] for key in ("iops", "mib_per_second", "latency_ns")}
    return kept | {"histogram_ns": reply["histogram_ns"]}


def fio_command(job: Job, settings: Settings, cpus: list[int], *target: str) -> list[object]:
    """`target` has the options that name the engine and the files."""
    load = job.load
    options = [
        *(() if load.writes else ("readonly",)),
        *("output-format=json+", "name=report", *target, "allow_file_create=0", "thread=1"),
        *("direct=1", f"rw={load.pattern}", f"bs={load.kib}k", f"iodepth={job.depth * job.disks}"),
        *((f"rwmixread={load.read_percent}",) if load.pattern == "randrw" else ()),
        *(f"numjobs={len(cpus)}", f"cpus_allowed={cpu_list(cpus)}", "cpus_allowed_policy=split"),
        *("norandommap=1", "randrepeat=0", "time_based=1"),
        f"runtime={round(settings.seconds * 1000)}ms",
        f"ramp_time={round(settings.warmup * 1000)}ms",
        *("group_reporting=1", "unified_rw_reporting=1"),
    ]
    if job.timed:  # from submission, as ferrule-perf has it, and not from the end of submission
        percentiles = ":".join(map(str, PERCENTILES))
        options += ["lat_percentiles=1", "clat_percentiles=0", f"percentile_list={percentiles}"]
    else:
        options.append("gtod_reduce=1")
    return ["fio", *(f"--{option}" for option in options)]


def fio_sample(job: Job, output: str) -> Sample:
    messages, brace, rest = output.partition("{")
    result = json.JSONDecoder().raw_decode(brace + rest)[0]["jobs"][0] if brace else {}
    if result.get("error", True):
        raise BenchError(tail(messages) or "fio reported an error; run its command by hand")
    total = result["mixed"]
    latency = total["lat_ns"]
    if not total["iops"] or (job.timed and not latency["N"]):
        raise BenchError(TOO_SHORT)
    sample = {"iops": total["iops"], "mib_per_second": total["bw_bytes"] / 2**20}
    if job.timed:
        figures = {key: latency[key] for key in ("min", "mean", "max")}
        for percent in PERCENTILES:  # a bucket's middle can lie past the largest value in it
            figures[f"p{percent:g}"] = min(latency["percentile"][f"{percent:f}"], latency["max"])
        buckets = sorted([int(value), count] for value, count in latency["bins"].items())
        sample |= {"latency_ns": figures, "histogram_ns": buckets}
    return sample
