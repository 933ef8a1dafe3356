"""The experiments: for a given storage, the jobs of each, and how they are plotted."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from experiments.jobs import MIXED, READ, STREAM_READ, STREAM_WRITE, WRITE, Job, Load, Route
from experiments.settings import Settings
from experiments.storage import FABRICS, NVME, PATHS, TITLES, Storage

DEEP = 128
PERF, FIO = "ferrule-perf", "fio on Ferrule"


@dataclass(frozen=True)
class Panel:
    """A table and its plots. Numbers along `axis` give lines, and words give bars."""

    title: str
    axis: str
    plots: Sequence[str]  # see figures.py
    series: Mapping[
        str, Mapping[int, Job] | Mapping[str, Job]
    ]  # the first is held against the rest


@dataclass(frozen=True)
class Experiment:
    title: str
    about: str
    panels: Callable[[Storage, Settings], Iterator[Panel]]
    kinds: Sequence[str] = tuple(TITLES)
    needs: str = ""  # what to give, if not of those kinds


def _fio_engines(load: Load, depth: int) -> dict[str, Job]:
    return {
        FIO: Job(Route.FERRULE, "ferrule", load, depth),
        "fio on libaio": Job(Route.KERNEL, "libaio", load, depth),
        "fio on io_uring": Job(Route.KERNEL, "io_uring", load, depth),
    }


def _by_series(rows: Mapping[str, Mapping[str, Job]]) -> dict[str, dict[str, Job]]:
    names = next(iter(rows.values()))
    return {name: {row: jobs[name] for row, jobs in rows.items()} for name in names}


def _core_counts(most: int) -> list[int]:
    return sorted({most, *(n for n in (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48) if n < most)})


def _scaling(storage: Storage, settings: Settings) -> Iterator[Panel]:
    counts = _core_counts(len(settings.cpus))
    bdev = Job(Route.FERRULE, "bdev", READ, DEEP, disks=len(storage.disks))
    jobs = {PERF: bdev, FIO: replace(bdev, tool="ferrule", timed=False)}
    if storage.kind in NVME:
        jobs["raw driver"] = replace(bdev, tool="driver")
    series = {name: {n: replace(job, cores=n) for n in counts} for name, job in jobs.items()}
    yield Panel(READ.title, "Cores", ["iops", "iops_per_core"], series)


def _layers(storage: Storage, _: Settings) -> Iterator[Panel]:
    series = {
        name: {
            load.title: Job(Route.FERRULE, tool, load, DEEP, disks=len(storage.disks))
            for load in (READ, WRITE)
        }
        for name, tool in (("Ferrule's bdev", "bdev"), ("raw driver", "driver"))
    }
    yield Panel(f"One core, depth {DEEP} a drive", "Load", ["iops", "ns_per_request"], series)


def _depths(_: Storage, settings: Settings) -> Iterator[Panel]:
    for load in (READ, WRITE, MIXED):
        jobs = _fio_engines(load, 1) | {PERF: Job(Route.FERRULE, "bdev", load, 1)}
        series = {
            name: {depth: replace(job, depth=depth) for depth in settings.depths}
            for name, job in jobs.items()
        }
        yield Panel(load.title, "Depth", ["iops", "mean", "p99.9"], series)


def _latency(_: Storage, __: Settings) -> Iterator[Panel]:
    for load, depth in ((READ, 1), (READ, 32), (WRITE, 1), (MIXED, 32)):
        title = f"{load.title}, depth {depth}"
        series = _by_series({title: _fio_engines(load, depth)})
        yield Panel(title, "Load", ["percentiles", "histogram"], series)


def _backends(_: Storage, settings: Settings) -> Iterator[Panel]:
    depths = [depth for depth in settings.depths if depth <= DEEP] or [DEEP]
    for load in (READ, WRITE):
        series = {
            engine: {n: Job(Route.FERRULE, "bdev", load, n, engine=engine) for n in depths}
            for engine in ("uring", "aio")
        }
        yield Panel(load.title, "Depth", ["iops", "mean"], series)


def _fabrics(_: Storage, __: Settings) -> Iterator[Panel]:
    for load in (READ, WRITE):
        jobs = {n: Job(Route.FERRULE, "bdev", load, 32, connections=n) for n in (1, 2, 4, 8)}
        yield Panel(f"{load.title}, depth 32 each", "Connections", ["iops", "mean"], {PERF: jobs})
    for title, loads, depth, plots in (
        (f"4 KiB at depth {DEEP}", (READ, WRITE, MIXED), DEEP, ["iops", "mean"]),
        ("4 KiB at depth 1", (READ, WRITE), 1, ["mean", "p99"]),
        ("128 KiB at depth 32", (STREAM_READ, STREAM_WRITE), 32, ["mib_per_second", "mean"]),
    ):
        series = _by_series({load.title: _fio_engines(load, depth) for load in loads})
        yield Panel(f"Against the kernel's initiator: {title}", "Load", plots, series)


def _target(_: Storage, settings: Settings) -> Iterator[Panel]:
    ours, routes = "Ferrule's target", (Route.FERRULE_TARGET, Route.KERNEL_TARGET)
    targets = dict(zip((ours, "Linux's target"), routes, strict=True))
    counts = _core_counts(max(len(settings.cpus) // 2, 1))
    for load in (READ, WRITE):
        jobs = {n: Job(targets[ours], "bdev", load, DEEP, cores=n) for n in counts}
        title = f"{load.title}, depth {DEEP} a core"
        yield Panel(title, "Cores", ["iops", "iops_per_core"], {ours: jobs})
    for load in (READ, WRITE):
        series = {
            name: {n: Job(route, "bdev", load, 32, connections=n) for n in (1, 2, 4, 8, 16)}
            for name, route in targets.items()
        }
        yield Panel(f"{load.title}, depth 32 each", "Connections", ["iops", "mean"], series)
    for load in (READ, WRITE):
        title = f"{load.title}, depth 1"
        rivals = {name: Job(route, "bdev", load, 1) for name, route in targets.items()}
        yield Panel(title, "Load", ["percentiles", "histogram"], _by_series({title: rivals}))


def _guest(_: Storage, __: Settings) -> Iterator[Panel]:
    routes = {"Ferrule": Route.FERRULE_GUEST, "QEMU's virtio-blk": Route.QEMU_GUEST}
    for title, loads, depth, plots in (
        ("4 KiB at depth 32 on each vCPU", (READ, WRITE, MIXED), 32, ["iops", "p99"]),
        ("4 KiB at depth 1", (READ, WRITE), 1, ["mean", "p99"]),
        ("128 KiB at depth 8", (STREAM_READ, STREAM_WRITE), 8, ["mib_per_second", "mean"]),
    ):
        cores = 0 if depth == 32 else 1  # 0 stands for every vCPU
        series = {
            name: {load.title: Job(route, "libaio", load, depth, cores) for load in loads}
            for name, route in routes.items()
        }
        yield Panel(title, "Load", plots, series)


EXPERIMENTS = {
    "scaling": Experiment(
        "Scaling by cores",
        f"Each core keeps {DEEP} reads in flight on each disk. Once the storage is the limit, more "
        "cores add nothing. fio runs Ferrule's engine with one job a core, and does not time "
        "single requests.",
        _scaling,
    ),
    "layers": Experiment(
        "The bdev layer against the raw driver",
        "ferrule-perf drives the same namespaces through a bdev and straight through the NVMe "
        "driver. The difference is the layer's cost only if the drives can keep the core busy.",
        _layers,
        NVME,
        "an NVMe drive's PCI address, or an NVMe-oF URI",
    ),
    "depths": Experiment(
        "Queue depth",
        "One core and one disk. The same fio job runs on Ferrule's engine and on the kernel's "
        "libaio and io_uring. ferrule-perf shows the bdev without fio's own cost.",
        _depths,
    ),
    "latency": Experiment(
        "Latency against libaio and io_uring",
        "One core and one disk, under the same fio job. Latency runs from a request's submission "
        "until fio takes its completion. The histograms sum all rounds.",
        _latency,
    ),
    "backends": Experiment(
        "aio against uring",
        "ferrule-perf on one core and one disk, through each of Ferrule's backends for files and "
        "block devices.",
        _backends,
        PATHS,
        "a file or a block device, such as /dev/nvme0n1",
    ),
    "fabrics": Experiment(
        "NVMe over Fabrics",
        "One core and one namespace. Each connection belongs to a controller of its own. The "
        "kernel's initiator is connected with nvme-cli and gets the same fio job; its interrupts "
        "and workers may use other cores too.",
        _fabrics,
        FABRICS,
        "nvme+tcp://HOST/NQN or nvme+rdma://HOST/NQN",
    ),
    "target": Experiment(
        "The NVMe-oF target",
        "The storage is offered over NVMe/TCP on loopback, and ferrule-perf is the host, on as "
        "many other cores as Ferrule's target has. That is one, except by cores. Linux's target "
        "works on whichever cores receive its packets, which on loopback are the host's.",
        _target,
    ),
    "guest": Experiment(
        "fio in a guest",
        "A Linux guest runs fio with libaio on a Ferrule disk, and on QEMU's own virtio-blk with "
        "an iothread and direct, native I/O. The reactor and the iothread get the same core.",
        _guest,
    ),
}
