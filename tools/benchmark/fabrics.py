"""NVMe/TCP initiators take turns on one core, alone or behind vhost, with a target on another."""

import contextlib
import os
import socket
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from benchmark.measure import WARMUP_SECONDS, Bench
from benchmark.process import BenchError
from benchmark.servers import (
    BLOCK_BYTES,
    FOREVER_SECONDS,
    SPDK_UNPRIVILEGED,
    TIMEOUT,
    ConfiguredServer,
    Instance,
    Spdk,
)
from benchmark.stats import Figure
from benchmark.workloads import DISK_BYTES, Workload

NQN = "nqn.2014-08.org.example:bench"
ADDRESS = "127.0.0.1"

# They have no vhost-user disk.
TCP_WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("tcp-qd1", "NVMe/TCP null read, depth 1", "null", 1, disks=0),
        Workload("tcp-qd128", "NVMe/TCP null read, depth 128", "null", 128, disks=0),
        Workload("tcp-write", "NVMe/TCP null write, depth 128", "null", 128, "randwrite", disks=0),
    )
}


@dataclass(frozen=True)
class PathLoad(Workload):
    """Its client shares a CPU with the target, and so must sleep."""

    interrupts: bool = True
    size: int = 4096
    digests: bool = False

    @property
    def client_flags(self) -> list[str]:
        mix = ["-M", "70"] if self.pattern == "randrw" else []
        return [*super().client_flags, "-o", str(self.size), *mix]


_COMMON_LOADS = (
    PathLoad("path-mix", "4 KiB 70/30, depth 128", "null", 128, "randrw"),
    PathLoad("path-128k", "128 KiB read, depth 32", "null", 32, "read", size=128 << 10),
    PathLoad("path-128k-write", "128 KiB write, depth 32", "null", 32, "write", size=128 << 10),
)
PATH_WORKLOADS = {
    load.name: load
    for load in (
        PathLoad("path-qd1", "4 KiB read, depth 1", "null", 1),
        PathLoad("path-qd128", "4 KiB read, depth 128", "null", 128),
        PathLoad("path-write", "4 KiB write, depth 128", "null", 128, "randwrite"),
        *_COMMON_LOADS,
        *(
            replace(it, name=f"{it.name}-crc", title=f"{it.title}, digests", digests=True)
            for it in _COMMON_LOADS
        ),
    )
}


def target_calls(port: int) -> list[dict[str, object]]:
    """The config of a target with one null disk."""
    null = {"name": "null", "block_size": BLOCK_BYTES, "num_blocks": DISK_BYTES // BLOCK_BYTES}
    address = {"trtype": "TCP", "adrfam": "IPv4", "traddr": ADDRESS, "trsvcid": str(port)}
    calls = {
        "bdev_null_create": null,
        # A queue of 128 entries would hold only 127 commands.
        "nvmf_create_transport": {"trtype": "TCP", "max_queue_depth": 256},
        "nvmf_create_subsystem": {"nqn": NQN, "allow_any_host": True},
        "nvmf_subsystem_add_ns": {"nqn": NQN, "namespace": {"bdev_name": "null"}},
        "nvmf_subsystem_add_listener": {"nqn": NQN, "listen_address": address},
    }
    return [{"method": method, "params": params} for method, params in calls.items()]


@dataclass
class Initiators:
    workload: Workload
    iops: Figure
    iops_per_core: Figure


@dataclass
class Sample:
    """The target counts the requests, so that both initiators are measured alike."""

    requests: int
    target_seconds: float
    cpu_seconds: float
    seconds: float

    @classmethod
    def take(cls, target: Instance, initiator: Instance) -> "Sample":
        return cls(*target.count_requests(), initiator.cpu_seconds(), time.monotonic())


def await_start(instance: Instance) -> None:
    """SPDK's socket is there a moment before it listens."""
    try:
        instance.rpc("framework_wait_init")
    except ConnectionRefusedError:
        time.sleep(1)
        instance.rpc("framework_wait_init")


@contextlib.contextmanager
def serving_target(
    bench: Bench, cpu: int, program: Path, *flags: object
) -> Iterator[tuple[Instance, int]]:
    """Yields the target and its port. Ferrule's and SPDK's take the same flags and config."""
    with socket.create_server((ADDRESS, 0)) as free:
        port = free.getsockname()[1]
    with bench.instance(TCP_WORKLOADS["tcp-qd1"]) as target:
        target.cpus = str(cpu)
        target.sockets = [target.rpc_socket]
        places = ["-r", target.rpc_socket, "-c", target.write_config(nvmf=target_calls(port))]
        with target.running([program, "-m", f"[{cpu}]", *places, *flags]):
            await_start(target)
            yield target, port


def _round(bench: Bench, target: Instance, *parts: Instance, tries: int = 3) -> tuple[float, float]:
    """Returns the requests in a second, and in a second of the first part's CPU time."""
    with contextlib.ExitStack() as stack:
        for part in parts:
            stack.enter_context(part.resumed())
        time.sleep(WARMUP_SECONDS)
        start = Sample.take(target, parts[0])
        time.sleep(bench.round_seconds)
        end = Sample.take(target, parts[0])
    if end.requests == start.requests and tries > 1:  # something else had the CPU
        return _round(bench, target, *parts, tries=tries - 1)
    if end.requests == start.requests:
        raise BenchError(f"an initiator sent nothing in a round:\n{parts[0].log_tail()}")
    iops = (end.requests - start.requests) / (end.target_seconds - start.target_seconds)
    return iops, iops * (end.seconds - start.seconds) / (end.cpu_seconds - start.cpu_seconds)


Turn = Callable[[], tuple[float, float]]


def _has_ended(part: Instance) -> bool:
    return bool(os.waitid(os.P_PID, part.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT))


def _ready(bench: Bench, target: Instance, *parts: Instance) -> Turn:
    """Waits for the parts' requests, pauses them, and returns what gives them a round."""
    deadline, first = time.monotonic() + TIMEOUT, target.count_requests()[0]
    # More than another initiator can have left behind.
    while target.count_requests()[0] < first + 1000:
        if time.monotonic() > deadline or any(map(_has_ended, parts)):
            logs = "\n".join(part.log_tail() for part in parts)
            raise BenchError(f"an initiator sends nothing:\n{logs}")
        time.sleep(0.02)
    for part in reversed(parts):
        part.pause()
    return partial(_round, bench, target, *parts)


def _contest(bench: Bench, workload: Workload, turns: dict[str, Turn]) -> Initiators:
    rounds = bench.alternate(workload.name, turns)
    iops, per_core = (
        Figure.of({name: [pair[i] for pair in pairs] for name, pairs in rounds.items()})
        for i in (0, 1)
    )
    return Initiators(workload, iops, per_core)


def initiators_alone(
    bench: Bench, nvmf_tgt: Path, spdk_perf: Path, workload: Workload
) -> Initiators:
    with contextlib.ExitStack() as stack:
        serving = serving_target(bench, bench.client_cpu, nvmf_tgt, *SPDK_UNPRIVILEGED)
        target, port = stack.enter_context(serving)
        load = [*workload.client_flags, "-o", 4096, "-t", FOREVER_SECONDS]
        cores = f"[{bench.server_cpu}]"
        uri = f"nvme+tcp://{ADDRESS}:{port}/{NQN}"
        trid = f"trtype:TCP adrfam:IPv4 traddr:{ADDRESS} trsvcid:{port} subnqn:{NQN}"
        commands = {
            "ferrule-perf": [bench.perf, *load, "-m", cores, "--disk", uri],
            "spdk_nvme_perf": [spdk_perf, *load, "-c", cores, "-r", trid, "--no-huge", "-s", 512],
        }
        turns = {}
        for name, command in commands.items():
            bench.progress(f"{workload.name}: starting {name}")
            initiator = stack.enter_context(bench.instance(workload))
            stack.enter_context(initiator.running(command))
            turns[name] = _ready(bench, target, initiator)
        return _contest(bench, workload, turns)


def _server_command(
    server: ConfiguredServer, instance: Instance, load: PathLoad, port: int
) -> list[object]:
    attach = {"name": "far", "trtype": "TCP", "adrfam": "IPv4", "traddr": ADDRESS}
    attach |= {"trsvcid": str(port), "subnqn": NQN}
    digests = {"hdgst": load.digests, "ddgst": load.digests}
    export = {"ctrlr": instance.sockets[0].name, "dev_name": "farn1"}
    config = instance.write_config(
        bdev=[{"method": "bdev_nvme_attach_controller", "params": attach | digests}],
        vhost_blk=[{"method": "vhost_create_blk_controller", "params": export}],
    )
    places = ["-S", instance.directory, "-r", instance.rpc_socket, "-c", config]
    flags = SPDK_UNPRIVILEGED if isinstance(server, Spdk) else []
    return [server.program, "-m", f"[{instance.cpus}]", *places, *flags]


def whole_path(bench: Bench, load: PathLoad) -> Initiators:
    """The target is Ferrule's, which sleeps and so can share the client's CPU."""
    with contextlib.ExitStack() as stack:
        serving = serving_target(bench, bench.client_cpu, bench.servers[0].program)
        target, port = stack.enter_context(serving)
        turns = {}
        for server in bench.servers:
            if not isinstance(server, ConfiguredServer):
                continue  # qemu-storage-daemon has no NVMe/TCP initiator
            bench.progress(f"{load.name}: starting {server.name}")
            instance = stack.enter_context(bench.instance(load))
            stack.enter_context(instance.running(_server_command(server, instance, load, port)))
            client = stack.enter_context(bench.instance(replace(load, disks=0)))
            client.cpus = str(bench.client_cpu)
            flags = ["--wait", "-m", f"[{client.cpus}]", "-t", FOREVER_SECONDS, *load.client_flags]
            stack.enter_context(client.running([bench.perf, *flags, *instance.sockets]))
            turns[server.name] = _ready(bench, target, instance, client)
        return _contest(bench, load, turns)
