"""The results as Markdown tables."""

from benchmark.curve import Curves
from benchmark.fabrics import Initiators
from benchmark.files import Result
from benchmark.limits import Accuracy
from benchmark.measure import Comparison, Footprint
from benchmark.neighbours import Harm
from benchmark.stats import Figure, Spread, median_bounds, ratio
from benchmark.targets import Targets

REQUESTS_FOR_P99 = 500


def _table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def rate(iops: float) -> str:
    return f"{iops / 1e6:.2f}M" if iops >= 1e6 else f"{iops / 1e3:.1f}k"


def _iops(figure: Spread | None) -> str:
    return rate(figure.median) if figure else "-"


def _ratio(figure: Spread | None) -> str:
    return f"{figure.median:.2f} ({figure.low:.2f} to {figure.high:.2f})" if figure else "-"


def speed_table(comparisons: list[Comparison], servers: list[str]) -> str:
    ours, *peers = servers
    rows = [["4 KiB random, IOPS", ours, "busy"]]
    rows[0] += [title for peer in peers for title in (peer, "ratio (quartiles)")]
    for result in comparisons:
        busy = f"{result.busy:.0%}{' *' if result.client_limited else ''}"
        rows.append([result.workload.title, _iops(result.iops[ours]), busy])
        for peer in peers:
            rows[-1] += [_iops(result.iops.get(peer)), _ratio(result.ratios.get(peer))]
    notes = []
    if any(result.client_limited for result in comparisons):
        notes.append(f"* {ours} was left waiting for the client, so its figure is a lower bound.")
    if any(result.workload.storage == "null" for result in comparisons):
        notes.append("A null disk shows what the server costs, not what a guest will see.")
    if any(result.workload.storage == "ram" for result in comparisons):
        notes.append(f"{ours} asks for transparent huge pages for a RAM disk, and SPDK does not.")
    return "\n\n".join([_table(rows), *notes])


def initiator_table(results: list[Initiators], title: str = "4 KiB random") -> str:
    first = results[0].iops
    rows = [[title, "", *first.medians, *["ratio (quartiles)"] * len(first.ratios)]]
    for result in results:
        for unit, figure in (("IOPS", result.iops), ("IOPS a core", result.iops_per_core)):
            medians = map(_iops, figure.medians.values())
            rows.append(
                [result.workload.title, unit, *medians, *map(_ratio, figure.ratios.values())]
            )
    return _table(rows)


def path_table(results: list[Initiators]) -> str:
    table = initiator_table(results, "vhost to NVMe/TCP")
    return f"{table}\n\nqemu-storage-daemon has no NVMe/TCP initiator."


def target_table(results: Targets) -> str:
    idle = results.idle_cpu_percent
    names = list(idle or next(iter(results.speeds.values()))["IOPS"].medians)
    rows = [["NVMe/TCP target, null disk", "", *names, "ratio (quartiles)"]]
    for title, figures in results.speeds.items():
        for unit, figure in figures.items():
            medians = map(_iops, figure.medians.values())
            rows.append([title, unit, *medians, _ratio(figure.ratios.get(names[-1]))])
    if idle:
        rows.append(["idle", "% of a core", *(f"{it:.2f}" for it in idle.values()), ""])
    return _table(rows)


def file_table(results: list[Result]) -> str:
    """Each ratio is the first server's figure over that of the row."""
    rows = [["Files and RAM", "Server", "IOPS", "ratio (quartiles)", "µs of CPU a request"]]
    rows[0] += ["MiB/s a core", "ratio (quartiles)"]
    for it in results:
        for name, per_core in it.iops_per_core.medians.items():
            speed = [_iops(it.iops.medians[name]), _ratio(it.iops.ratios.get(name))]
            mib = per_core.median * it.request_bytes / 2**20
            cost = [f"{1e6 / per_core.median:.2f}", f"{mib:.0f}"]
            rows.append([it.title, name, *speed, *cost, _ratio(it.iops_per_core.ratios.get(name))])
    return _table(rows)


def figure_table(title: str, figure: Figure) -> str:
    rows = [[title, "IOPS", "the first row's ratio (quartiles)"]]
    rows += [[it, _iops(figure.medians[it]), _ratio(figure.ratios.get(it))] for it in figure.rounds]
    return _table(rows)


def _fine_ratio(ours: list[float], theirs: list[float]) -> str:
    bounds = median_bounds([a / b for a, b in zip(ours, theirs, strict=True)])
    interval = f" ({bounds[0]:.3f} to {bounds[1]:.3f})" if bounds else ""
    return f"{ratio(ours, theirs).median:.3f}{interval}"


def cost_table(title: str, figures: dict[str, Figure]) -> str:
    """For differences of a few percent: more rounds narrow an interval, but not quartiles."""
    ours, *peers = next(iter(figures.values())).rounds
    rows = [[title, ours, *peers, *["ratio (95% interval)"] * len(peers)]]
    for name, it in figures.items():
        medians = [f"{each.median:,.0f}" for each in it.medians.values()]
        ratios = [_fine_ratio(it.rounds[ours], it.rounds[peer]) for peer in peers]
        rows.append([name, *medians, *ratios])
    return _table(rows)


def pause_table(longest: dict[str, Spread]) -> str:
    rows = [["The longest write of a round, ms", "median (quartiles)"]]
    rows += [
        [name, f"{it.median:.1f} ({it.low:.1f} to {it.high:.1f})"] for name, it in longest.items()
    ]
    return _table(rows)


def nbd_table(figures: dict[str, Figure]) -> str:
    rows = [
        ["A whole disk over NBD, MiB/s", *next(iter(figures.values())).medians, "ratio (quartiles)"]
    ]
    for title, figure in figures.items():
        rates = [f"{it.median / 2**20:.0f}" for it in figure.medians.values()]
        rows.append([title, *rates, *map(_ratio, figure.ratios.values())])
    return _table(rows)


def spread_table(title: str, spreads: dict[str, Spread]) -> str:
    rows = [[title, "Median", "Quartiles"]]
    for name, it in spreads.items():
        rows.append([name, f"{it.median:.4g}", f"{it.low:.4g} to {it.high:.4g}"])
    return _table(rows)


def curve_table(title: str, curves: Curves) -> str:
    rows = [[title, "Server", "Served", "Median, µs", "99%, µs", "CPU"]]
    for points in zip(*curves.values(), strict=True):
        for name, it in zip(curves, points, strict=True):
            p99 = f"{it.p99_us:.1f}" if it.requests >= REQUESTS_FOR_P99 else "-"
            figures = [f"{it.p50_us:.1f}", p99, f"{it.cpu_percent:.1f}%"]
            offered = rate(it.offered) if it.offered else "no limit"
            rows.append([offered, name, rate(it.iops), *figures])
    return _table(rows)


def harm_table(harms: dict[str, Harm]) -> str:
    rows = [["A flood of 4 MiB requests", "Its MiB/s", "The quiet disk's median, µs"]]
    rows[0].append("99%, µs (quartiles)")
    for title, it in harms.items():
        p99 = f"{it.p99_us.median:.0f} ({it.p99_us.low:.0f} to {it.p99_us.high:.0f})"
        rows.append([title, f"{it.flood_mib_per_second:.0f}", f"{it.p50_us:.0f}", p99])
    return _table(rows)


def footprint_table(footprints: dict[str, Footprint]) -> str:
    rows = [["Server", "Exec to first request", "CPU with an idle client", "Resident memory"]]
    rows += [
        [name, f"{it.start_ms:.0f} ms", f"{it.idle_cpu_percent:.2f}%", f"{it.resident_mib:.1f} MiB"]
        for name, it in footprints.items()
    ]
    return _table(rows)


def accuracy_table(accuracies: list[Accuracy]) -> str:
    rows = [["Limit, on two reactors", "Request", "Set", "Measured", "Error"]]
    for it in accuracies:
        title = f"{it.case.limit}{' of a group' * it.case.group}"
        figures = [str(it.case.value), f"{it.measured:.1f}", f"{it.error_percent:+.2f}%"]
        rows.append([title, f"{it.case.io_bytes >> 10} KiB", *figures])
    return _table(rows)
