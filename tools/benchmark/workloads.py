"""What can be measured. Every request is 4 KiB, at a random offset."""

from dataclasses import dataclass, replace
from typing import Literal

Storage = Literal["null", "ram", "aio", "uring"]

DISK_BYTES = 256 << 20


@dataclass(frozen=True)
class Workload:
    name: str
    title: str
    storage: Storage
    depth: int
    pattern: str = "randread"
    disks: int = 1
    interrupts: bool = False

    @property
    def saturates(self) -> bool:
        """Whether the server's core, and not a round trip or a drive, should set the pace."""
        return self.storage in ("null", "ram") and self.depth * self.disks > 1

    @property
    def client_flags(self) -> list[str]:
        return ["-w", self.pattern, "-q", str(self.depth), *["--interrupts"] * self.interrupts]


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("null-qd1", "null read, depth 1", "null", 1),
        Workload("null-qd32", "null read, depth 32", "null", 32),
        Workload("null-qd128", "null read, depth 128", "null", 128),
        Workload("null-64-disks", "null read, 64 disks at depth 4", "null", 4, disks=64),
        Workload("null-interrupts", "null read, depth 32, interrupts", "null", 32, interrupts=True),
        Workload("ram-read", "RAM read, depth 128", "ram", 128),
        Workload("ram-write", "RAM write, depth 128", "ram", 128, pattern="randwrite"),
        Workload("file-aio", "file read through aio, depth 32", "aio", 32),
        Workload("file-uring", "file read through uring, depth 32", "uring", 32),
    )
}

# What a server costs apart from its speed is measured on this.
FOOTPRINT = Workload("footprint", "start-up, idle CPU and memory", "null", 128, interrupts=True)
# The client sleeps on interrupts, since it shares its CPU with the second reactor.
RATE_LIMITS = Workload(
    "rate-limits", "accuracy of rate limits", "null", 128, disks=4, interrupts=True
)
BDEV_ALONE = Workload(
    "bdev-null", "null read, the bdev layer alone, depth 128", "null", 128, disks=0
)
SCALING = replace(BDEV_ALONE, name="scaling", title="the bdev layer on two reactors, against one")
IDLE_DISKS = Workload("idle-disks", "null read, depth 128, beside 255 idle disks", "null", 128)
MIDDLING_LOADS = (
    Workload("null-loads", "null read at 3k, 10k and 30k", "null", 32, interrupts=True),
    Workload("file-loads", "file read at 3k, 10k and 30k", "aio", 32, interrupts=True),
)
# SPDK's interrupt mode still spins on a null or RAM disk, so only the file shows it at its best.
CURVES = (
    Workload("null-curve", "null read against offered load", "null", 32, interrupts=True),
    Workload("file-curve", "file read against offered load", "aio", 32, interrupts=True),
    *MIDDLING_LOADS,
)
