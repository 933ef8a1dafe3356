"""Real kills of a server whose volumes are under a verified load."""

import collections
import contextlib
import random
import threading
import time

import pytest

from harness.blk import Disk
from harness.memory import MIB
from harness.model import Workload, assert_same
from harness.pool import Pooled
from harness.qcow2 import content, convert
from harness.rig import CPUS
from harness.server import wait_for
from harness.state import disks

GOLDEN = content(2 * MIB)
KEPT = 3  # snapshots of each volume


class Killer:
    """Two clones of one image, whose snapshots must stay as they were."""

    def __init__(self, fast, stack, seed):
        self.fast, self.rng, self.counts = fast, random.Random(seed), collections.Counter()
        self.loads, self.snapshots = {}, collections.deque()
        convert(fast.directory / "golden.qcow2", GOLDEN, "-c")
        for name in ("a", "b"):
            fast.add(name, "base=qcow2:golden.qcow2")
            disk = stack.enter_context(Disk(fast.server.socket(name), 2))
            self.loads[name] = Workload(disk, self.rng.getrandbits(32), holds=GOLDEN)

    def take_snapshots(self):
        name = f"kept{self.counts['snapshots']}"
        for load in self.loads.values():
            load.finish()
        self.fast.rpc("ferrule_snapshot_create", names=list(self.loads), snapshot=name)
        self.snapshots.extend((disk, name, bytes(load.model)) for disk, load in self.loads.items())
        self.counts["snapshots"] += 1
        while len(self.snapshots) > KEPT * len(self.loads):
            self.rng.shuffle(self.snapshots)
            self.retire(*self.snapshots.pop())

    def retire(self, disk, name, expected):
        self.fast.rpc("ferrule_disk_add", disk=f"view=pool://fast/{disk}@{name}")
        assert_same(self.fast.read("view"), expected, f"{disk}@{name}")
        self.fast.remove("view")
        self.fast.rpc("ferrule_snapshot_delete", name=disk, snapshot=name)

    def meddle(self):
        """Changes the pool's structure until the server dies."""
        with contextlib.suppress(OSError), self.fast.server.connect() as client:
            while True:
                listed = client.call("ferrule_snapshot_list", name="a")
                if any(one["name"] == "passing" for one in listed):
                    client.call("ferrule_snapshot_delete", name="a", snapshot="passing")
                client.call("ferrule_snapshot_create", names=["a"], snapshot="passing")

    def kill(self):
        for load in self.loads.values():
            load.run(self.rng.choice([0, 1, 30]))
        if self.rng.random() < 0.3:
            self.take_snapshots()
        meddler = threading.Thread(target=self.meddle)
        if self.rng.random() < 0.5:
            meddler.start()
        for load in self.loads.values():
            load.fill()
        time.sleep(10 ** self.rng.uniform(-5, -2))
        self.fast.server.kill()
        if meddler.ident:
            meddler.join()
        for disk in (load.disk for load in self.loads.values()):
            self.counts["in flight"] += sum(len(disk.inflight[i].heads()) for i in range(2))
        self.fast.start()
        wait_for(lambda: all(one["state"] == "up" for one in disks(self.fast.server).values()))
        for load in self.loads.values():
            load.disk.reconnect()

    def verify(self):
        for load in self.loads.values():
            load.finish()
        self.fast.rpc("ferrule_pool_check", name="fast")


@pytest.mark.parametrize("kills", [4, pytest.param(1000, marks=pytest.mark.slow)])
def test_kills_lose_no_completed_write_of_a_volume(serve, workdir, kills):
    fast = Pooled(serve, workdir, 128 * MIB, "-m", str(CPUS).replace(" ", ""))
    with contextlib.ExitStack() as stack:
        killer = Killer(fast, stack, seed=kills)
        killer.take_snapshots()
        for number in range(kills):
            if number == kills // 2:
                fast.rpc("ferrule_flatten_start", name="b")
            killer.kill()
            if number % 10 == 9:
                killer.verify()
        killer.verify()
        while killer.snapshots:
            killer.retire(*killer.snapshots.pop())
        wait_for(lambda: not fast.rpc("ferrule_get_flattens"), "the flatten")
        assert fast.volumes()["b"]["base"] is None
        print(kills, "kills:", dict(killer.counts), [x.completed for x in killer.loads.values()])
