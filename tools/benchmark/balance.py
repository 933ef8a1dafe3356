"""How soon, and how well, two busy guests that share a reactor are parted."""

import time

from benchmark.measure import MIB, Bench
from benchmark.process import BenchError
from benchmark.servers import FOREVER_SECONDS, TIMEOUT, Instance
from benchmark.stats import Spread, spread
from benchmark.workloads import DISK_BYTES, Workload

# The reactors copy each request, and the client only sleeps until it is done. So they set the
# pace, although the client shares a core with one of them.
BALANCE = Workload(
    "balance", "two busy guests that start on one reactor", "ram", 16, "write", 2, interrupts=True
)
IO_BYTES = MIB
ROUNDS_MAX = 7
STEP_SECONDS = 0.1
PLACED_SECONDS = 0.5
WATCH_SECONDS = 2
GOOD_ENOUGH = 0.9


def _queues(instance: Instance) -> list[dict[str, int]]:
    sessions = (one for it in instance.rpc("vhost_get_controllers") for one in it["sessions"])
    return [queue for session in sessions for queue in session["queues"]]


def _rate(instance: Instance, seconds: float) -> float:
    before, start = instance.count_requests()
    time.sleep(seconds)
    after, end = instance.count_requests()
    return (after - before) / (end - start)


def _rate_on(instance: Instance, *cores: int) -> float:
    for path, core in zip(instance.sockets, cores, strict=True):
        instance.rpc("vhost_controller_move_queue", ctrlr=path.name, queue=0, core=core)
    return _rate(instance, PLACED_SECONDS)


def _watch(instance: Instance, best: float) -> dict[str, float]:
    """Turns balancing on, which is as if the guests had just become busy."""
    moves = sum(it["moves"] for it in _queues(instance))
    start = time.monotonic()
    instance.rpc("vhost_set_balancing", enable=True)
    while time.monotonic() - start < WATCH_SECONDS:
        if _rate(instance, STEP_SECONDS) >= GOOD_ENOUGH * best:
            break
    reached = time.monotonic() - start
    time.sleep(max(0, 1 - reached))
    return {
        f"Seconds until 90% of the best (at most {WATCH_SECONDS})": reached,
        "From the first second on, % of the best": 100 * _rate(instance, 1) / best,
        "Moves": sum(it["moves"] for it in _queues(instance)) - moves,
    }


def _round(bench: Bench, instance: Instance) -> dict[str, float]:
    first, second = bench.server_cpu, bench.client_cpu
    instance.rpc("vhost_set_balancing", enable=False)
    with bench.client(instance, *BALANCE.client_flags, "-o", IO_BYTES, "-t", FOREVER_SECONDS):
        deadline = time.monotonic() + TIMEOUT
        while sum(bool(it["in_flight"]) for it in _queues(instance)) < BALANCE.disks:
            if time.monotonic() > deadline:
                raise BenchError(f"the guests did not start:\n{instance.log_tail()}")
            time.sleep(0.01)
        best, shared = _rate_on(instance, first, second), _rate_on(instance, first, first)
        return {
            "Best placement, by hand, GiB/s": best * IO_BYTES / (1024 * MIB),
            "On one reactor, % of the best": 100 * shared / best,
        } | _watch(instance, best)


def measure(bench: Bench) -> dict[str, Spread]:
    rounds = []
    with bench.instance(BALANCE) as instance:
        instance.cpus = f"{bench.server_cpu},{bench.client_cpu}"
        with instance.running(bench.servers[0].command(instance)):
            bench.drive(instance, "-w", "write", "-o", IO_BYTES, "--ios", DISK_BYTES // IO_BYTES)
            for number in range(min(bench.rounds, ROUNDS_MAX)):
                bench.progress(f"{BALANCE.name}: round {number + 1}")
                while _queues(instance):  # of the last client
                    time.sleep(0.01)
                rounds.append(_round(bench, instance))
    return {name: spread([it[name] for it in rounds]) for name in rounds[0]}
