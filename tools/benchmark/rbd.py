"""Servers of RBD images take turns on one core. A real cluster shares the client's core."""

import contextlib
import os
from collections.abc import Iterator
from functools import partial

from benchmark.fabrics import Initiators
from benchmark.measure import MIB, Bench
from benchmark.servers import Ferrule, Instance, QemuStorageDaemon, Server
from benchmark.stats import Figure
from benchmark.workloads import Workload
from harness.ceph import Cluster

IMAGE_BYTES = 64 * MIB
SECONDS_MIN = 0.5  # of a round: these requests are slow

# The client sleeps on interrupts, since the cluster needs its CPU.
RBD_WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("rbd-qd1", "RBD read, depth 1", "null", 1, interrupts=True),
        Workload("rbd-read", "RBD read, depth 32", "null", 32, interrupts=True),
        Workload("rbd-write", "RBD write, depth 32", "null", 32, "randwrite", interrupts=True),
    )
}


def _command(server: Server, instance: Instance, cluster: Cluster) -> list[object]:
    """Each has an image of its own, and neither has a cache."""
    if isinstance(server, QemuStorageDaemon):
        node = {"driver": "rbd", "pool": "rbd", "image": server.name, "conf": str(cluster.conf)}
        return server.exporting(instance, {**node, "user": "vm", "cache": {"direct": True}})
    places = ["-m", f"[{instance.cpu}]", "-S", instance.directory, "-r", instance.rpc_socket]
    disk = f"--disk={instance.sockets[0].name}={cluster.source(server.name)}"
    return [server.program, *places, disk]


@contextlib.contextmanager
def _serving(bench: Bench, server: Server, cluster: Cluster) -> Iterator[Instance]:
    cluster.rbd("import", "-", server.name, input=os.urandom(IMAGE_BYTES))
    with (
        bench.instance(RBD_WORKLOADS["rbd-write"]) as instance,
        instance.running(_command(server, instance, cluster)),
    ):
        bench.drive(instance, *instance.workload.client_flags, "--ios", 1000)
        yield instance


def _round(bench: Bench, instance: Instance, workload: Workload) -> tuple[float, float]:
    """Returns the requests a second, and for each second of the server's CPU."""
    seconds, used = max(bench.round_seconds, SECONDS_MIN), instance.cpu_seconds()
    total = bench.drive(instance, *workload.client_flags, "-t", seconds)
    return total["iops"], total["iops"] * total["seconds"] / (instance.cpu_seconds() - used)


def compare(bench: Bench, workloads: list[Workload]) -> list[Initiators]:
    """The server that waits is not paused, or Ceph would take it for dead."""
    results = []
    with Cluster() as cluster, contextlib.ExitStack() as stack:
        instances = {
            it.name: stack.enter_context(_serving(bench, it, cluster))
            for it in bench.servers
            if isinstance(it, Ferrule | QemuStorageDaemon)
        }
        for workload in workloads:
            turns = {name: partial(_round, bench, it, workload) for name, it in instances.items()}
            rounds = bench.alternate(workload.name, turns)
            iops, per_core = (
                Figure.of({name: [it[part] for it in pairs] for name, pairs in rounds.items()})
                for part in (0, 1)
            )
            results.append(Initiators(workload, iops, per_core))
    return results
