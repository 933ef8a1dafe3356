"""NVMe/TCP initiators take turns on one core, against SPDK's target on another."""

import contextlib
import socket
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmark.measure import WARMUP_SECONDS, Bench
from benchmark.process import BenchError
from benchmark.servers import BLOCK_BYTES, FOREVER_SECONDS, SPDK_UNPRIVILEGED, TIMEOUT, Instance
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


@dataclass
class TcpBench:
    bench: Bench
    nvmf_tgt: Path
    spdk_perf: Path

    def _target_command(self, target: Instance, port: int) -> list[object]:
        config = target.write_config(nvmf=target_calls(port))
        places = ["-r", target.rpc_socket, "-c", config]
        return [self.nvmf_tgt, "-m", f"[{target.cpu}]", *places, *SPDK_UNPRIVILEGED]

    def _initiator_commands(self, workload: Workload, port: int) -> dict[str, list[object]]:
        load = [*workload.client_flags, "-o", 4096, "-t", FOREVER_SECONDS]
        cores = f"[{self.bench.server_cpu}]"
        uri = f"nvme+tcp://{ADDRESS}:{port}/{NQN}"
        trid = f"trtype:TCP adrfam:IPv4 traddr:{ADDRESS} trsvcid:{port} subnqn:{NQN}"
        return {
            "ferrule-perf": [self.bench.perf, *load, "-m", cores, "--disk", uri],
            "spdk_nvme_perf": [
                self.spdk_perf,
                *load,
                "-c",
                cores,
                "-r",
                trid,
                "--no-huge",
                "-s",
                512,
            ],
        }

    @staticmethod
    def _await_requests(target: Instance, initiator: Instance) -> None:
        deadline, first = time.monotonic() + TIMEOUT, Sample.take(target, initiator)
        # More than the other initiator can have left behind.
        while Sample.take(target, initiator).requests < first.requests + 1000:
            if time.monotonic() > deadline:
                raise BenchError(f"an initiator sends nothing:\n{initiator.log_tail()}")
            time.sleep(0.05)

    def _round(self, target: Instance, initiator: Instance) -> tuple[float, float]:
        """Returns the requests in a second, and in a second of the initiator's CPU time."""
        with initiator.resumed():
            time.sleep(WARMUP_SECONDS)
            start = Sample.take(target, initiator)
            time.sleep(self.bench.round_seconds)
            end = Sample.take(target, initiator)
        if end.requests == start.requests:
            raise BenchError(f"an initiator sent nothing in a round:\n{initiator.log_tail()}")
        iops = (end.requests - start.requests) / (end.target_seconds - start.target_seconds)
        return iops, iops * (end.seconds - start.seconds) / (end.cpu_seconds - start.cpu_seconds)

    def compare(self, workload: Workload) -> Initiators:
        with socket.create_server((ADDRESS, 0)) as free:
            port = free.getsockname()[1]
        with contextlib.ExitStack() as stack:

            def instance(cpu: int) -> Instance:
                directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-")))
                return Instance(directory, directory / "unused", workload, cpu)

            target = instance(self.bench.client_cpu)
            target.sockets = [target.rpc_socket]
            stack.enter_context(target.running(self._target_command(target, port)))
            target.rpc("framework_wait_init")
            turns = {}
            for name, command in self._initiator_commands(workload, port).items():
                self.bench.progress(f"{workload.name}: starting {name}")
                initiator = instance(self.bench.server_cpu)
                stack.enter_context(initiator.running(command))
                self._await_requests(target, initiator)
                initiator.pause()
                turns[name] = partial(self._round, target, initiator)
            rounds = self.bench.alternate(workload.name, turns)
        iops, per_core = (
            Figure.of({name: [pair[i] for pair in pairs] for name, pairs in rounds.items()})
            for i in (0, 1)
        )
        return Initiators(workload, iops, per_core)
