"""Rates, from the difference between two samples of the server's counters."""

import base64
import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from ferrule_ctl import causes, disks
from ferrule_ctl.rpc import Client, Json, Refused

WAITS = ("limit", "space", "path", "device")
PERCENTILES = {"p50": 50, "p99": 99, "p99.9": 99.9}
RATES = {
    "read_iops": "num_read_ops",
    "write_iops": "num_write_ops",
    "read_bytes_per_sec": "bytes_read",
    "write_bytes_per_sec": "bytes_written",
}
OPS = ("read", "write", "flush", "unmap", "write_zeroes")
# What a report repeats of each disk.
FACTS = ("name", "limits", "group", "health", "storage_state", "cause", "remedy", "stack", "cores")
# The counters of a disk that has no storage.
NO_COUNTERS: Json = {
    **dict.fromkeys([*RATES.values(), "queue_depth", "precision"], 0),
    **{key: 0 for op in OPS for key in (f"num_{op}_ops", f"{op}_latency_ticks")},
    "io_error": {},
    "buckets": [],
    "waits": {},
}


@dataclass
class Sample:
    ticks: int  # nanoseconds
    disks: list[Json]
    counters: dict[str, Json]  # of each one's bdev, with its histogram and its waits
    reactors: list[Json]


def _describe(client: Client, names: list[str] | None) -> list[Json]:
    bdevs = {bdev["name"]: bdev for bdev in client.call("bdev_get_bdevs")}
    sessions = {one["ctrlr"]: one["sessions"] for one in client.call("vhost_get_controllers")}
    found = disks.fetch(client, names)
    for disk in found:
        disk["stack"] = disks.layers(bdevs, disk["bdev"])
        session: Json = next(iter(sessions.get(disk["name"], ())), {})
        disk["session"] = session
        disk["cores"] = sorted({queue["core"] for queue in session.get("queues", ())})
    return found


def take(client: Client, names: list[str] | None) -> Sample:
    found = _describe(client, names)
    stats = client.call("bdev_get_iostat")
    waits = {one["name"]: one for one in disks.list_if_known(client, "ferrule_get_waits")}
    served = {disk["bdev"] for disk in found}
    counters = {}
    for bdev in stats["bdevs"]:
        if (name := bdev["name"]) in served:
            with contextlib.suppress(Refused):  # it has just been removed
                reply = client.call("bdev_get_histogram", name=name)
                counters[name] = bdev | {
                    "buckets": memoryview(base64.b64decode(reply["histogram"])).cast("Q").tolist(),
                    "precision": reply["bucket_shift"],
                    "waits": waits.get(name, {}),
                }
    reactors = client.call("framework_get_reactors")["reactors"]
    return Sample(stats["ticks"], found, counters, reactors)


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
    ended, latency = (
        sum(_gain(old[key], new[key]) for key in map(form.format, OPS))
        for form in ("num_{}_ops", "{}_latency_ticks")
    )
    waits = {
        cause: _gain(old["waits"].get(cause, 0), new["waits"].get(cause, 0)) for cause in WAITS
    }
    total = sum(waits.values())
    has_failures = old["io_error"] != new["io_error"]
    return rates | {
        "mean_latency_ns": latency / ended if ended else None,
        # Little's law gives the mean depth, which the depth at one instant says little about.
        "mean_depth": (total or latency) / ticks,
        "waits": {cause: time / total for cause, time in waits.items()} if total else None,
        "in_flight": new["queue_depth"],
        "is_stuck": bool(
            old["queue_depth"] and new["queue_depth"] and not ended and not has_failures
        ),
        "errors": sum(new["io_error"].values()),
    }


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

    keys = ("controller", "state", "resets", "timeouts", "last_error", "write_hold_ms")
    return [
        {key: path.get(key) for key in keys} | {"uri": disks.uri(path["trid"]), "ana": ana(path)}
        for path in paths
    ]


def compare(client: Client, old: Sample, new: Sample) -> Json:
    ticks = new.ticks - old.ticks
    report: Json = {
        "seconds": ticks / 1e9,
        "disks": [],
        "paths": _paths(client),
        "reactors": list(map(_reactor_load, old.reactors, new.reactors)),
    }
    for disk in new.disks:
        counters = new.counters.get(disk["bdev"], NO_COUNTERS)
        row = {key: disk[key] for key in FACTS}
        row |= _disk_rates(old.counters.get(disk["bdev"], counters), counters, ticks)
        report["disks"].append(row | {"causes": causes.holding_back(row, report)})
    return report


def watch(client: Client, pause: Callable[[], bool]) -> Iterator[Json]:
    """Gives a report after each pause, until that returns false."""
    old = take(client, None)
    while pause():
        new = take(client, None)
        yield compare(client, old, new)
        old = new
