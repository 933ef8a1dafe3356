"""Two reactors that serve one disk share no written cache line.

Valgrind's lackey prints every load and store of the optimised server, and which thread runs.
"""

import collections
import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from harness.server import BUILD, Server

REQUESTS = 1000  # on each queue, one at a time, so that each is a batch of its own
OFTEN = REQUESTS // 10
CPUS = sorted(os.sched_getaffinity(0))[:2]
# The RAM disk is small, since the first write to each 2 MiB goes to its worker.
DISKS = {"null": "null:1G", "ram": "ram:16M", "aio": "disk.img", "limited": "null:1G"}

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(900),
    pytest.mark.skipif(len(CPUS) < 2, reason="it needs two CPUs"),
]


@pytest.fixture(scope="module")
def server():
    lackey = ["valgrind", "--tool=lackey", "--trace-mem=yes", "--trace-sched=yes"]
    lackey += ["--fair-sched=yes", "--log-file=trace"]
    disks = [f"--disk={name}={source}" for name, source in DISKS.items()]
    with tempfile.TemporaryDirectory(prefix="ferrule-") as directory:
        with Path(directory, "disk.img").open("wb") as image:
            image.truncate(16 << 20)
        with Server(directory, "-m", CPUS, *disks, prefix=lackey, timeout=600) as server:
            yield server


def count_accesses(trace):
    """For each thread: how often it has touched each line, and how often stored to it."""
    threads = collections.defaultdict(lambda: (collections.Counter(), collections.Counter()))
    touches, stores = threads[None]
    for line in trace:
        if b"acquired lock" in line:
            touches, stores = threads[line.partition(b"SCHED[")[2].partition(b"]")[0]]
        elif line.startswith((b" L", b" S", b" M")) and line.endswith(b"\n"):
            address, size = line[3:].split(b",")
            first = int(address, 16)
            for number in {first >> 6, (first + int(size) - 1) >> 6}:
                touches[number] += 1
                stores[number] += not line.startswith(b" L")
    return threads.values()


def shared_lines(server, disk, pattern="randrw"):
    load = ["-w", pattern, "-o", 512, "-q", 1, "--queues", 2, "--ios", REQUESTS, "-t", 600]
    command = [BUILD / "app" / "ferrule-perf", server.socket(disk), "--interrupts", *load]
    with (server.directory / "trace").open("rb") as trace:
        trace.seek(0, os.SEEK_END)
        subprocess.run(list(map(str, command)), check=True)
        threads = count_accesses(trace)
    reactors = sorted(threads, key=lambda counts: counts[0].total())[-2:]
    assert all(stores.total() > 50 * REQUESTS for _, stores in reactors)
    return {
        hex(number << 6)
        for (_, stores), (touches, _) in (reactors, reactors[::-1])
        for number, count in stores.items()
        if count >= OFTEN and touches[number] >= OFTEN
    }


# A slow write must update the file's time, and so goes to the workers, whose queue is shared.
@pytest.mark.parametrize("load", [("null",), ("ram",), ("aio", "randread")], ids=str)
def test_reactors_write_no_line_that_the_other_uses(server, load):
    assert shared_lines(server, *load) == set()


def test_a_rate_limit_shares_the_one_line_that_holds_its_clock(server):
    server.rpc("bdev_set_qos_limit", name="limited", rw_ios_per_sec=10000)
    assert len(shared_lines(server, "limited")) == 1
