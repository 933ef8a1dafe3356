"""Draws the plots of the README and docs/performance.md from the JSON of tools/bench."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmark.curve import Point
from experiments import charts, words

HEADLINE = ("null-qd1", "null-qd32", "null-qd128", "null-interrupts", "file-aio")
NAMES = {"ferrule": "Ferrule", "spdk": "SPDK", "spdk-interrupt-mode": "SPDK, interrupt mode"}
NAMES |= {f"ferrule-poll-{mode}": f"Ferrule, {mode}" for mode in ("always", "never")}
CURVE_SIZE = (4.4, 3.3)


def _headline(workloads: list[Any]) -> Figure:
    bars: dict[str, dict[str, float]] = {}
    for result in workloads:
        title = result["workload"]["title"].replace(", ", ",\n", 1)
        for server, iops in sorted(result["iops"].items(), key=lambda it: it[0] not in NAMES):
            bars.setdefault(NAMES.get(server, server), {})[title] = iops["median"]
    label = "IOPS. A null disk shows the server's cost, not a guest's speed"
    return charts.bar_chart(bars, label, title="4 KiB random requests on one core", width=7)


def _curve(curves: dict[str, list[Any]], disk: str, latency: bool) -> Figure:
    lines = {}
    for server, rows in curves.items():
        points = [Point(**row) for row in rows]
        lines[NAMES.get(server, server)] = [
            (it.iops, it.p50_us * 1000 if latency else it.cpu_percent)
            for it in points
            if not it.saturated or not it.offered
        ]
    return charts.line_chart(
        lines,
        "IOPS",
        "Median latency" if latency else "% of a core",
        title=f"{disk}: {'latency' if latency else 'CPU'}",
        x_log=10,
        y_log=10 if latency else None,
        y_format=words.duration if latency else words.count,
        size=CURVE_SIZE,
    )


def draw(results: dict[str, Any]) -> Iterator[tuple[str, Figure]]:
    if shown := [results["workloads"][it] for it in HEADLINE if it in results["workloads"]]:
        yield "headline", _headline(shown)
    for name, curves in results["curves"].items():
        disk = f"A {name.partition('-')[0]} disk"
        yield f"{name}-latency", _curve(curves, disk, latency=True)
        yield f"{name}-cpu", _curve(curves, disk, latency=False)


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench-plots", description=__doc__)
    parser.add_argument("results", type=argparse.FileType("rb"), help="from tools/bench --json")
    parser.add_argument("directory", type=Path, help="for the SVG files")
    args = parser.parse_args()
    args.directory.mkdir(parents=True, exist_ok=True)
    for name, figure in draw(json.load(args.results)):
        path = args.directory / f"{name}.svg"
        path.write_text(charts.svg(figure))
        print(path)


if __name__ == "__main__":
    main()
