"""What the block layer costs with no vhost, and what more reactors or more disks do to the cost."""

import contextlib
import copy
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmark.measure import WARMUP_SECONDS, Bench, iops_of
from benchmark.process import pinned
from benchmark.servers import BLOCK_BYTES, FOREVER_SECONDS, SPDK_UNPRIVILEGED, Instance
from benchmark.stats import Figure
from benchmark.workloads import BDEV_ALONE, DISK_BYTES, IDLE_DISKS, SCALING

IDLE_DISK_COUNT = 255


def _ferrule_round(bench: Bench, instance: Instance, *cpu_lists: object) -> float:
    """Runs a ferrule-perf on each list of CPUs at once, and adds them up."""
    load = [*BDEV_ALONE.client_flags, *bench.round_flags, "--disk", f"null:{DISK_BYTES}"]
    with contextlib.ExitStack() as stack:
        runs = [
            stack.enter_context(
                pinned(str(it), [bench.perf, "--json", "-C", "-m", f"[{it}]", *load])
            )
            for it in cpu_lists
        ]
        return sum(float(bench.total(instance, run)["iops"]) for run in runs)


def _bdevperf_command(instance: Instance, bdevperf: Path) -> list[object]:
    null = {"name": "null", "block_size": BLOCK_BYTES, "num_blocks": DISK_BYTES // BLOCK_BYTES}
    config = instance.write_config(bdev=[{"method": "bdev_null_create", "params": null}])
    load = [*BDEV_ALONE.client_flags, "-o", 4096, "-t", FOREVER_SECONDS]
    places = ["-m", f"[{instance.cpu}]", "-r", instance.rpc_socket, "-c", config]
    return [bdevperf, *load, *places, *SPDK_UNPRIVILEGED]


def _bdevperf_round(bench: Bench, instance: Instance) -> float:
    """It runs only for whole seconds, so it is left running and asked for its count."""
    with instance.resumed():
        time.sleep(WARMUP_SECONDS)
        before, start = instance.count_requests()
        time.sleep(bench.round_seconds)
        after, end = instance.count_requests()
    return (after - before) / (end - start)


def bdev_alone(bench: Bench, bdevperf: Path | None) -> Figure:
    with contextlib.ExitStack() as stack:
        instance = stack.enter_context(bench.instance(BDEV_ALONE))
        turns = {"ferrule-perf": partial(_ferrule_round, bench, instance, bench.server_cpu)}
        if bdevperf:
            instance.sockets = [instance.rpc_socket]
            stack.enter_context(instance.running(_bdevperf_command(instance, bdevperf)))
            instance.rpc("framework_wait_init")
            instance.pause()
            turns["bdevperf"] = partial(_bdevperf_round, bench, instance)
        return Figure.of(bench.alternate(BDEV_ALONE.name, turns))


def two_reactors(bench: Bench) -> Figure:
    """Two processes share nothing, so they show how far the machine itself scales."""
    first, second = bench.server_cpu, bench.client_cpu
    with bench.instance(SCALING) as instance:
        run = partial(_ferrule_round, bench, instance)
        turns: dict[str, Callable[[], float]] = {
            "two reactors": partial(run, f"{first},{second}"),
            "one reactor": lambda: (run(first) + run(second)) / 2,
            "two processes": partial(run, first, second),
        }
        return Figure.of(bench.alternate(SCALING.name, turns))


def idle_disks(bench: Bench) -> Figure:
    """The ratio of these IOPS is the factor by which a request costs more in a crowd."""
    ferrule = bench.servers[0]
    with (
        bench.serving(ferrule, IDLE_DISKS) as alone,
        bench.serving(ferrule, replace(IDLE_DISKS, disks=1 + IDLE_DISK_COUNT)) as crowd,
        contextlib.ExitStack() as stack,
    ):
        busy, idle = copy.copy(crowd), copy.copy(crowd)
        busy.sockets, idle.sockets = crowd.sockets[:1], crowd.sockets[1:]
        with crowd.resumed():
            stack.enter_context(bench.idle_client(idle))
        turns = {
            "alone": partial(bench.round, ferrule, alone),
            f"beside {IDLE_DISK_COUNT} idle disks": partial(bench.round, ferrule, busy),
        }
        return iops_of(bench.alternate(IDLE_DISKS.name, turns))
