"""The figures of a panel's runs, and their plots."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from matplotlib.figure import Figure

from benchmark.stats import Spread, spread
from experiments.charts import Format, bar_chart, line_chart
from experiments.jobs import PERCENTILES, Sample
from experiments.words import count, duration

Json = dict[str, Any]
Measured = dict[str, dict[Any, Json]]  # the runs that have a result, by series and x
BUCKETS_A_DECADE = 20
SIZE = (4.6, 3.4)


@dataclass(frozen=True)
class Metric:
    label: str
    value: Callable[[Sample, Json], float]  # of a round and its job
    text: Format = count

    def of(self, run: Json) -> Spread:
        return spread([self.value(sample, run["job"]) for sample in run["rounds"]])


def _latency(key: str) -> Metric:
    return Metric(
        f"{key} latency".capitalize() if key[0] != "p" else f"{key} latency",
        lambda sample, _: sample["latency_ns"][key],
        duration,
    )


LATENCIES = {key: _latency(key) for key in ("mean", *(f"p{p:g}" for p in PERCENTILES), "max")}
METRICS = LATENCIES | {
    "iops": Metric("IOPS", lambda sample, _: sample["iops"]),
    "iops_per_core": Metric("IOPS a core", lambda sample, job: sample["iops"] / job["cores"]),
    "ns_per_request": Metric(
        "Time for each request", lambda sample, _: 1e9 / sample["iops"], duration
    ),
    "mib_per_second": Metric("MiB/s", lambda sample, _: sample["mib_per_second"], "{:,.0f}".format),
}


def histogram(run: Json) -> list[tuple[float, float]]:
    """Pairs of a bucket's end and its percentage. fio's and ferrule-perf's own buckets differ."""
    counts: Counter[int] = Counter()
    for sample in run["rounds"]:
        for nanoseconds, requests in sample["histogram_ns"]:
            counts[math.ceil(math.log10(max(nanoseconds, 1)) * BUCKETS_A_DECADE)] += requests
    buckets = range(min(counts) - 1, max(counts) + 2)
    return [(10 ** (n / BUCKETS_A_DECADE), 100 * counts[n] / counts.total()) for n in buckets]


def _distribution(kind: str, runs: dict[str, Json], suffix: str) -> Figure:
    look: dict[str, Any] = {"size": SIZE, "title": kind.capitalize() + suffix}
    if kind == "histogram":
        shares = {name: histogram(run) for name, run in runs.items()}
        return line_chart(
            shares, "Latency", "% of requests", x_log=10, x_format=duration, steps=True, **look
        )
    keys = [f"p{percent:g}" for percent in PERCENTILES]
    curves = {
        name: [(float(index), METRICS[key].of(run).median) for index, key in enumerate(keys)]
        for name, run in runs.items()
    }
    look |= {"x_ticks": range(len(keys)), "x_format": lambda index: keys[round(index)]}
    return line_chart(curves, "Percentile", "Latency", y_log=10, y_format=duration, **look)


def plot(kind: str, axis: str, measured: Measured, suffix: str) -> Figure:
    """`kind` is a metric, "percentiles" or "histogram". `suffix` follows the title."""
    if kind not in METRICS:
        runs = {name: run for name, points in measured.items() for run in points.values()}
        return _distribution(kind, runs, suffix)
    metric = METRICS[kind]
    values = {
        name: {x: metric.of(run).median for x, run in points.items()}
        for name, points in measured.items()
    }
    xs = sorted({x for points in values.values() for x in points})
    title = f"{metric.label}{suffix}"
    if isinstance(xs[0], str):
        short = {
            name: {x.split("KiB ")[-1]: value for x, value in points.items()}
            for name, points in values.items()
        }
        better = "lower" if metric.text is duration else "higher"
        label = f"{better} is better"
        return bar_chart(short, label, title=title, value_format=metric.text, width=SIZE[0])
    return line_chart(
        {name: list(points.items()) for name, points in values.items()},
        axis,
        "",
        title=title,
        x_log=None if axis == "Cores" else 2,
        y_log=10 if kind in LATENCIES else None,
        y_format=metric.text,
        x_ticks=xs,
        size=SIZE,
    )
