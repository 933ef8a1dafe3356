"""Every workload: how it is measured, and the table and JSON key that it goes under."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from benchmark import (
    balance,
    baseline,
    costs,
    curve,
    files,
    limits,
    luks,
    move,
    nbd,
    neighbours,
    pools,
    rbd,
    report,
    scaling,
    takeover,
    targets,
)
from benchmark.fabrics import PATH_WORKLOADS, TCP_WORKLOADS, initiators_alone, whole_path
from benchmark.measure import Bench
from benchmark.workloads import (
    BDEV_ALONE,
    CURVES,
    FOOTPRINT,
    IDLE_DISKS,
    RATE_LIMITS,
    SCALING,
    WORKLOADS,
)

OTHERS = (
    BDEV_ALONE,
    SCALING,
    IDLE_DISKS,
    baseline.BASELINE,
    costs.DRIVER,
    costs.FIO,
    *CURVES,
    neighbours.NEIGHBOURS,
    FOOTPRINT,
    RATE_LIMITS,
    balance.BALANCE,
    *pools.WORKLOADS,
    luks.LUKS,
    nbd.NBD,
    move.MOVE,
    takeover.TAKEOVER,
)
CHOICES = {**WORKLOADS, **{it.name: it for it in OTHERS}, **TCP_WORKLOADS, **rbd.RBD_WORKLOADS}
CHOICES |= PATH_WORKLOADS
CHOICES |= targets.TARGET_WORKLOADS
CHOICES |= files.LOADS

Rows = dict[str, Any]
Parts = dict[str, Callable[[], Rows]]


@dataclass
class Peers:
    """SPDK's programs besides its vhost, and another build of Ferrule."""

    bdevperf: Path | None
    nvmf_tgt: Path | None
    spdk_perf: Path | None
    spdk_fio: Path | None
    baseline: Path | None = None


@dataclass
class Section:
    key: str
    parts: Parts  # each may fail by itself
    table: Callable[[Rows], str]
    for_json: Callable[[Rows], object] = dict


def _row_each(names: Iterable[str], measure: Callable[[str], object]) -> Parts:
    def row(name: str) -> Rows:
        return {name: measure(name)}

    return {name: partial(row, name) for name in names}


def _listed(table: Callable[[list[Any]], str]) -> Callable[[Rows], str]:
    return lambda rows: table(list(rows.values()))


def _table_each(table: Callable[[str, Any], str]) -> Callable[[Rows], str]:
    return lambda rows: "\n\n".join(
        table(CHOICES[name].title if name in CHOICES else name, row) for name, row in rows.items()
    )


def sections(bench: Bench, names: list[str], peers: Peers) -> Iterator[Section]:
    def chosen(offered: Iterable[str]) -> list[str]:
        return [name for name in offered if name in names]

    def whole(name: str, measure: Callable[[Bench], Rows]) -> Parts:
        return {name: partial(measure, bench)} if name in names else {}

    servers = {it.name: it for it in bench.servers}
    yield Section(
        "workloads",
        _row_each(chosen(WORKLOADS), lambda name: bench.compare(WORKLOADS[name])),
        _listed(lambda rows: report.speed_table(rows, list(servers))),
    )
    contests: dict[str, Callable[[], object]] = {
        BDEV_ALONE.name: partial(scaling.bdev_alone, bench, peers.bdevperf),
        SCALING.name: partial(scaling.two_reactors, bench),
        IDLE_DISKS.name: partial(scaling.idle_disks, bench),
        **{it.name: measure for it, measure in pools.contests(bench).items()},
    }
    parts = _row_each(chosen(contests), lambda name: contests[name]())
    parts |= whole(luks.LUKS.name, luks.measure)
    yield Section("contests", parts, _table_each(report.figure_table))
    yield Section("snapshot_pause_ms", whole(pools.PAUSE.name, pools.pause), report.pause_table)
    yield Section("files", files.parts(bench, names), _listed(report.file_table))

    parts = {}
    if peers.baseline:
        parts = whole(baseline.BASELINE.name, partial(baseline.measure, program=peers.baseline))
    yield Section("baseline", parts, partial(report.cost_table, "4 KiB random"))
    parts = whole(costs.DRIVER.name, costs.driver)
    yield Section("nvme_driver", parts, partial(report.spread_table, "Simulated drive, a read"))
    parts = whole(costs.FIO.name, partial(costs.fio, spdk_engine=peers.spdk_fio))
    yield Section("fio_engine", parts, partial(report.cost_table, "fio, null read, depth 128"))

    curves = {it.name: it for it in CURVES}
    parts = _row_each(chosen(curves), lambda name: curve.measure(bench, curves[name]))
    yield Section("curves", parts, _table_each(report.curve_table))
    parts = whole(neighbours.NEIGHBOURS.name, neighbours.measure)
    yield Section("neighbours", parts, report.harm_table)
    parts = _row_each(servers, lambda name: bench.footprint(servers[name]))
    yield Section("footprint", parts if FOOTPRINT.name in names else {}, report.footprint_table)

    parts = {}
    if peers.nvmf_tgt and peers.spdk_perf:
        tcp = partial(initiators_alone, bench, peers.nvmf_tgt, peers.spdk_perf)
        parts = _row_each(chosen(TCP_WORKLOADS), lambda name: tcp(TCP_WORKLOADS[name]))
    yield Section("initiators", parts, _listed(report.initiator_table))
    parts = _row_each(chosen(PATH_WORKLOADS), lambda name: whole_path(bench, PATH_WORKLOADS[name]))
    yield Section("tcp_paths", parts, _listed(report.path_table))

    def on_ceph() -> Rows:
        return {it.workload.name: it for it in rbd.compare(bench, images)}

    images = [rbd.RBD_WORKLOADS[name] for name in chosen(rbd.RBD_WORKLOADS)]
    yield Section("rbd", {"rbd": on_ceph} if images else {}, _listed(report.initiator_table))

    def accuracies(bench: Bench) -> Rows:
        return {str(case): limits.accuracy(bench, case) for case in limits.CASES}

    parts, table = whole(RATE_LIMITS.name, accuracies), _listed(report.accuracy_table)
    yield Section("rate_limits", parts, table, lambda rows: list(rows.values()))
    parts = whole(balance.BALANCE.name, balance.measure)
    yield Section("balance", parts, partial(report.spread_table, "Two busy guests"))
    yield Section("nbd", whole(nbd.NBD.name, nbd.measure), report.nbd_table)

    loads = [targets.TARGET_WORKLOADS[name] for name in chosen(targets.TARGET_WORKLOADS)]
    yield Section(
        "targets",
        _row_each(
            ["target"] * bool(loads), lambda _: targets.measure(bench, peers.nvmf_tgt, loads)
        ),
        lambda rows: report.target_table(rows["target"]),
        lambda rows: rows.get("target"),
    )
    yield Section(
        "moves", whole(move.MOVE.name, move.measure), partial(report.spread_table, "Moves")
    )
    parts = whole(takeover.TAKEOVER.name, takeover.measure)
    yield Section("takeovers_ms", parts, partial(report.spread_table, "Takeovers, ms"))
