"""Rates, from the difference between two samples of the server's counters."""

import base64
import contextlib
import itertools
import json
import os
import select
import shutil
import sys
import termios
import time
import tty
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from ferrule_ctl import disks, text
from ferrule_ctl.command import Commands, Run, number
from ferrule_ctl.rpc import Client, Json, NoServer, Refused

PERCENTILES = {"p50": 50, "p99": 99, "p99.9": 99.9}
RATES = {
    "read_iops": "num_read_ops",
    "write_iops": "num_write_ops",
    "read_bytes_per_sec": "bytes_read",
    "write_bytes_per_sec": "bytes_written",
}
LATENCIES = [f"{op}_latency_ticks" for op in ("read", "write", "flush", "unmap", "write_zeroes")]


@dataclass
class Sample:
    ticks: int  # nanoseconds
    disks: dict[str, Json]  # the counters of each one's bdev, with its histogram
    reactors: list[Json]


def take(client: Client) -> Sample:
    served = {
        controller["ctrlr"]: controller["backend_specific"]["block"]["bdev"]
        for controller in client.call("vhost_get_controllers")
    }
    with contextlib.suppress(Refused):  # an older server has no exports
        for export in client.call("ferrule_get_exports"):
            if export["bdev"] not in served.values():
                served.setdefault(export["bdev"], export["bdev"])
    stats = client.call("bdev_get_iostat")
    bdevs = {bdev["name"]: bdev for bdev in stats["bdevs"]}
    found = {}
    for name, bdev_name in served.items():
        if bdev := bdevs.get(bdev_name):
            with contextlib.suppress(Refused):  # it has just been removed
                reply = client.call("bdev_get_histogram", name=bdev["name"])
                buckets = memoryview(base64.b64decode(reply["histogram"])).cast("Q").tolist()
                histogram = {"buckets": buckets, "precision": reply["bucket_shift"]}
                found[name] = bdev | histogram
    return Sample(stats["ticks"], found, client.call("framework_get_reactors")["reactors"])


def percentile(buckets: Sequence[int], precision: int, percent: float) -> int | None:
    """The end of the bucket that holds it. Each doubling has 2**precision buckets."""
    goal = sum(buckets) * percent / 100
    for bucket, seen in enumerate(itertools.accumulate(buckets)):
        if seen and seen >= goal:
            shift = max((bucket >> precision) - 1, 0)
            return (bucket - (shift << precision) + 1) << shift
    return None


def _gain(old: int, new: int) -> int:
    """A counter that fell has started again from 0."""
    return new - old if new >= old else new


def _disk_rates(old: Json, new: Json, ticks: int) -> Json:
    rates: Json = {name: _gain(old[key], new[key]) * 1e9 / ticks for name, key in RATES.items()}
    buckets = list(map(_gain, old["buckets"], new["buckets"]))
    rates["latency_ns"] = {
        name: percentile(buckets, new["precision"], percent)
        for name, percent in PERCENTILES.items()
    }
    # Little's law gives the mean depth, which the depth at one instant says little about.
    rates["mean_depth"] = sum(_gain(old[key], new[key]) for key in LATENCIES) / ticks
    return rates | {"in_flight": new["queue_depth"], "errors": sum(new["io_error"].values())}


def _reactor_load(old: Json, new: Json) -> Json:
    busy, idle, asleep = (_gain(old[key], new[key]) for key in ("busy", "idle", "asleep"))
    shares = {"busy": busy, "polling": max(idle - asleep, 0), "asleep": asleep}
    total = sum(shares.values()) or 1
    load = {key: share / total for key, share in shares.items()}
    return {"core": new["lcore"], "queues": new["queues"], **load}


def _paths(client: Client) -> list[Json]:
    paths = disks.paths(client)
    groups = client.call("bdev_nvme_get_io_paths")["poll_groups"] if paths else []

    def ana(path: Json) -> list[str]:
        return sorted(
            {
                one["ana_state"]
                for group in groups
                for one in group["io_paths"]
                if one["cntlid"] == path["cntlid"]
                and one["transport"].items() <= path["trid"].items()
            }
        )

    keys = ("controller", "state", "resets", "timeouts", "last_error")
    return [
        {key: path.get(key) for key in keys} | {"uri": disks.uri(path["trid"]), "ana": ana(path)}
        for path in paths
    ]


def watch(client: Client, pause: Callable[[], bool]) -> Iterator[Json]:
    """Gives a report after each pause, until that returns false."""
    old = take(client)
    while pause():
        new = take(client)
        ticks = new.ticks - old.ticks
        yield {
            "seconds": ticks / 1e9,
            "disks": [
                {"name": name, **_disk_rates(old.disks.get(name, disk), disk, ticks)}
                for name, disk in sorted(new.disks.items())
            ],
            "paths": _paths(client),
            "reactors": list(map(_reactor_load, old.reactors, new.reactors)),
        }
        old = new


def render(report: Json) -> str:
    def disk_row(disk: Json) -> list[object]:
        return [
            disk["name"],
            *((text.count if "iops" in key else text.size)(disk[key]) for key in RATES),
            *map(text.duration, disk["latency_ns"].values()),
            f"{disk['mean_depth']:.1f}",
            disk["in_flight"],
            disk["errors"],
        ]

    def path_row(path: Json) -> list[object]:
        counts = [path["resets"], path["timeouts"]]
        ana = ",".join(path["ana"]) or None
        return [path["controller"], path["state"], ana, *counts, path["uri"], path["last_error"]]

    def reactor_row(reactor: Json) -> list[object]:
        shares = (f"{reactor[key]:.0%}" for key in ("busy", "polling", "asleep"))
        return [reactor["core"], reactor["queues"], *shares]

    sections = [
        ("reactors", reactor_row, "CORE >QUEUES >BUSY >POLLING >ASLEEP"),
        ("paths", path_row, "NVME STATE ANA >RESETS >TIMEOUTS PATH LAST-ERROR"),
        ("disks", disk_row, "DISK >R/s >W/s >RB/s >WB/s >P50 >P99 >P99.9 >DEPTH >NOW >ERRORS"),
    ]
    return "\n\n".join(
        text.table(heads.split(), map(row, report[key]))
        for key, row, heads in sections
        if report[key] or key == "disks"
    )


def _draw(page: str) -> None:
    columns, rows = shutil.get_terminal_size()
    lines = page.split("\n")
    if len(lines) > rows:
        lines[rows - 1 :] = [f"... and {len(lines) - rows + 1} more; `top --once` shows all"]
    cut = (line[: columns - 1] for line in lines)
    print("\x1b[H" + "\x1b[K\n".join(cut), end="\x1b[J", flush=True)


def show(client: Client, connect: Callable[[], Client], interval: float) -> None:
    """Fills the terminal, busiest disk first, until q is pressed. It outlives a restart."""
    leaving = False

    def pause() -> bool:
        nonlocal leaving
        if select.select([sys.stdin], [], [], interval)[0]:
            leaving = os.read(sys.stdin.fileno(), 1) in (b"q", b"Q", b"")
        return not leaving

    modes = termios.tcgetattr(sys.stdin)
    title = f"{text.printable(client.path)}, every {interval:g} s; q quits\n\n"
    try:
        tty.setcbreak(sys.stdin)
        print("\x1b[?1049h\x1b[?25l", end="")  # the alternate screen, with no cursor
        _draw(title)
        while not leaving:
            try:
                for report in watch(client, pause):
                    report["disks"].sort(key=lambda disk: -disk["read_iops"] - disk["write_iops"])
                    _draw(f"{time.strftime('%T')} {title}{render(report)}")
            except NoServer:
                _draw(title + "The server has gone; waiting for it.")
                with contextlib.suppress(NoServer):
                    client = connect() if pause() else client
    finally:
        print("\x1b[?25h\x1b[?1049l", end="", flush=True)
        termios.tcsetattr(sys.stdin, termios.TCSAFLUSH, modes)


def run_top(run: Run) -> None:
    def pause() -> bool:
        time.sleep(run.interval)
        return True

    if sys.stdin.isatty() and sys.stdout.isatty() and not (run.once or run.json):
        show(run.client, run.connect, run.interval)
        return
    for report in itertools.islice(watch(run.client, pause), 1 if run.once else None):
        print(json.dumps(report) if run.json else render(report) + "\n", flush=True)


def declare(command: Commands) -> None:
    option = command("top", run_top, "watch disks, NVMe paths and reactors")
    seconds = number(float, 0.01, 86400)
    option("--interval", type=seconds, metavar="SECONDS", default=1.0, help="between reports (1)")
    option("--once", action="store_true", help="print one report")
