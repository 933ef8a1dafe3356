"""The servers under test: how each is told to serve a workload, and what it is asked afterwards."""

import contextlib
import json
import os
import re
import signal
import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmark.process import BenchError, pinned
from benchmark.workloads import DISK_BYTES, Workload

BLOCK_BYTES = 512
TIMEOUT = 60
FOREVER_SECONDS = 86400
SPDK_UNPRIVILEGED = ["--no-huge", "-s", "1024", "--no-pci", "--disable-cpumask-locks"]
GUEST_MEMORY = "memfd:ferrule-perf-guest"


class Instance:
    """The files of one server for one workload and, while it runs, its process."""

    def __init__(self, directory: Path, image: Path, workload: Workload, cpu: int) -> None:
        self.directory = directory
        self.image = image
        self.workload = workload
        self.cpu = cpu
        self.cpus = str(cpu)  # those of its reactors
        self.settings: list[dict[str, object]] = []  # more calls for its config
        self.sockets = [directory / f"disk{i}" for i in range(workload.disks)]
        self.rpc_socket = directory / "rpc.sock"
        self.log = directory / "log"
        self.log.touch()
        self.pid = 0

    @contextlib.contextmanager
    def running(self, command: list[object]) -> Iterator[None]:
        with self.log.open("w") as log, pinned(self.cpus, command, log) as process:
            self.pid = process.pid
            try:
                deadline = time.monotonic() + TIMEOUT
                while not all(path.exists() for path in self.sockets):
                    if process.poll() is not None or time.monotonic() > deadline:
                        raise BenchError(f"{command[0]} did not start:\n{self.log_tail()}")
                    time.sleep(0.001)
                yield
            finally:
                for path in self.sockets:
                    path.unlink(missing_ok=True)

    def log_tail(self) -> str:
        return "\n".join(self.log.read_text(errors="replace").splitlines()[-10:])

    def pause(self) -> None:
        os.kill(self.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    @contextlib.contextmanager
    def resumed(self) -> Iterator[None]:
        os.kill(self.pid, signal.SIGCONT)
        yield
        self.pause()

    def cpu_seconds(self) -> float:
        """Of all threads. The clock's id is what clock_getcpuclockid() computes."""
        return time.clock_gettime(~self.pid << 3 | 2)

    def cpu_share(self, seconds: float) -> float:
        """Waits so long, and returns the share of a core that the process has used meanwhile."""
        start, used = time.monotonic(), self.cpu_seconds()
        time.sleep(seconds)
        return (self.cpu_seconds() - used) / (time.monotonic() - start)

    def count_requests(self) -> tuple[int, float]:
        """What its bdevs have served, and when that was by its own clock."""
        stats = self.rpc("bdev_get_iostat")
        requests = sum(it["num_read_ops"] + it["num_write_ops"] for it in stats["bdevs"])
        return requests, stats["ticks"] / stats["tick_rate"]

    def write_config(self, **subsystems: object) -> Path:
        listed = [{"subsystem": name, "config": calls} for name, calls in subsystems.items()]
        config = self.directory / "config.json"
        config.write_text(json.dumps({"subsystems": listed}))
        return config

    def resident_bytes(self) -> int:
        """Leaves out the client's memory, which stands for the guest's."""
        smaps = Path(f"/proc/{self.pid}/smaps").read_text()
        mappings = re.findall(r"^([0-9a-f]+-[^\n]*).*?^Rss: +(\d+) kB", smaps, re.M | re.S)
        return sum(int(kib) << 10 for title, kib in mappings if GUEST_MEMORY not in title)

    def rpc(self, method: str, **params: object) -> Any:
        call = {"jsonrpc": "2.0", "id": 1, "method": method} | (
            {"params": params} if params else {}
        )
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(TIMEOUT)
            connection.connect(str(self.rpc_socket))
            connection.sendall(json.dumps(call).encode())
            with connection.makefile() as replies:
                return json.loads(replies.readline())["result"]


class Server(ABC):
    name: str

    def __init__(self, program: Path) -> None:
        self.program = program

    def supports(self, workload: Workload) -> bool:
        return True

    @abstractmethod
    def command(self, instance: Instance) -> list[object]:
        """Writes any file that the command needs."""

    def busy_seconds(self, instance: Instance) -> float:
        """Time spent on requests, as opposed to looking for them, if the server tells."""
        return 0


class ConfiguredServer(Server):
    """Ferrule and SPDK take the same flags and the same config."""

    def command(self, instance: Instance) -> list[object]:
        storage = instance.workload.storage
        create = f"bdev_{'malloc' if storage == 'ram' else storage}_create"
        params: dict[str, object] = {"block_size": BLOCK_BYTES}
        if storage in ("null", "ram"):
            params["num_blocks"] = DISK_BYTES // BLOCK_BYTES
        else:
            params["filename"] = str(instance.image)
        names = [path.name for path in instance.sockets]
        bdevs: list[dict[str, object]] = [
            {"method": create, "params": {"name": name, **params}} for name in names
        ]
        controllers = [
            {"method": "vhost_create_blk_controller", "params": {"ctrlr": name, "dev_name": name}}
            for name in names
        ]
        config = instance.write_config(bdev=bdevs + instance.settings, vhost_blk=controllers)
        places = ["-S", instance.directory, "-r", instance.rpc_socket, "-c", config]
        return [self.program, "-m", f"[{instance.cpus}]", *places]


class Ferrule(ConfiguredServer):
    name = "ferrule"

    def busy_seconds(self, instance: Instance) -> float:
        reply = instance.rpc("framework_get_reactors")
        return float(reply["reactors"][0]["busy"] / reply["tick_rate"])


class PollingFerrule(Ferrule):
    def __init__(self, program: Path, mode: str) -> None:
        super().__init__(program)
        self.name, self.mode = f"ferrule-poll-{mode}", mode

    def command(self, instance: Instance) -> list[object]:
        return [*super().command(instance), "--poll", self.mode]


class Spdk(ConfiguredServer):
    name = "spdk"

    def command(self, instance: Instance) -> list[object]:
        # Each disk's channel takes buffers for itself, and the default pools end below 64 disks.
        pools = {"small_pool_count": 16384, "large_pool_count": 2048}
        if instance.workload.disks > 1:
            instance.settings.append({"method": "iobuf_set_options", "params": pools})
        return [*super().command(instance), *SPDK_UNPRIVILEGED]


class SleepingSpdk(Spdk):
    name = "spdk-interrupt-mode"

    def command(self, instance: Instance) -> list[object]:
        return [*super().command(instance), "--interrupt-mode"]


class QemuStorageDaemon(Server):
    name = "qemu-storage-daemon"

    def supports(self, workload: Workload) -> bool:
        return workload.storage != "ram"

    def command(self, instance: Instance) -> list[object]:
        storage = instance.workload.storage
        node: dict[str, object] = {"driver": "null-co", "size": DISK_BYTES, "read-zeroes": False}
        if storage != "null":
            node = {
                "driver": "file",
                "filename": str(instance.image),
                "cache": {"direct": True},
                "aio": "native" if storage == "aio" else "io_uring",
            }
        return self.exporting(instance, node)

    def exporting(self, instance: Instance, node: dict[str, object]) -> list[object]:
        command: list[object] = [self.program, "--object", "iothread,id=io"]
        for path in instance.sockets:
            export = {
                "type": "vhost-user-blk",
                "id": path.name,
                "node-name": path.name,
                "addr": {"type": "unix", "path": str(path)},
                "iothread": "io",
                "writable": True,
            }
            command += ["--blockdev", json.dumps({"node-name": path.name, **node})]
            command += ["--export", json.dumps(export)]
        return command
