"""A guest under verified load outlives its server: kills, upgrades and a migration."""

import contextlib
import json
import random
import re
import shlex
import time
from collections import Counter

import pytest

from harness.ctl import Ctl
from harness.server import Server, wait_for
from lab.fio import Load
from lab.guest import Guest, vhost_disk

SIZE = 16 << 30
SMALL = {"modules": ["virtio_blk"], "programs": ["fio"]}


def held_requests(server):
    [controller] = server.rpc("vhost_get_controllers")
    return sum(session["inflight_task_cnt"] for session in controller["sessions"])


class Restartable:
    """A server of the disk `vm`, whose successors take turns with the two file engines.

    An emulated guest is so slow that a plain disk is idle at most instants. A delay layer keeps
    the queues deep, and completes requests out of order.
    """

    def __init__(self, folder, disk):
        self._folder, self._disk, self._starts = folder, disk, 0
        self.start()

    def start(self):
        engine = ("aio", "uring")[self._starts % 2]
        self._starts += 1
        latencies = {"avg_read_latency": 1000, "avg_write_latency": 20_000}
        latencies |= {"p99_read_latency": 50_000, "p99_write_latency": 100_000}
        calls = {
            f"bdev_{engine}_create": {
                "name": "file",
                "filename": str(self._disk),
                "block_size": 512,
            },
            "bdev_delay_create": {"name": "vm", "base_bdev_name": "file", **latencies},
            "vhost_create_blk_controller": {"ctrlr": "vm", "dev_name": "vm"},
        }
        config = [{"method": method, "params": params} for method, params in calls.items()]
        path = self._folder / "config.json"
        path.write_text(json.dumps({"subsystems": [{"subsystem": "bdev", "config": config}]}))
        self.server = Server(self._folder, "-c", path)


@pytest.fixture(scope="module")
def service(folder, image):
    service = Restartable(folder, image("vm.img", SIZE))
    yield service
    service.server.stop()


@pytest.fixture(scope="module")
def guest(service):
    with Guest(
        *vhost_disk(service.server.socket("vm"), "vm", "num-queues=2"), cpus=2, **SMALL
    ) as guest:
        yield guest


def kill_under_load(guest, service, kills, seed):
    rng, counts = random.Random(seed), Counter()
    load = Load(guest, "vm")
    for _ in range(kills):
        time.sleep(rng.uniform(0, 0.2))
        held = wait_for(lambda: held_requests(service.server), "requests in flight")
        counts["requests in flight just before the kills"] += held
        service.server.kill()
        service.start()
        load.advance()
        counts["kills"] += 1
    counts["blocks verified"] += load.finish()
    return counts


def test_kill_loses_no_request(guest, service):
    assert kill_under_load(guest, service, kills=4, seed=0)["blocks verified"] > 0


def test_upgrade_by_sigterm_loses_no_request(guest, service):
    load = Load(guest, "vm")
    service.server.stop()
    service.start()
    assert load.finish() > 0


@pytest.mark.slow
@pytest.mark.timeout(0)
def test_kill_soak(guest, service, request, capsys):
    kills, counts = request.config.getoption("--kills"), Counter()
    for done in range(0, kills, 10):
        guest.run(f"blkdiscard /dev/{guest.disk('vm')}")  # keeps the image small
        counts += kill_under_load(guest, service, min(10, kills - done), seed=done)
        with capsys.disabled():
            print("\n" + ", ".join(f"{count} {what}" for what, count in counts.items()), end="")
    assert counts["kills"] == kills


def test_migration_then_a_kill_of_the_new_server(folder, image):
    """The first QEMU has the arguments that the server prints, and the second has ferrulectl's."""
    disk = f"--disk=vm={image('shared.img', SIZE)},shared"
    here, there = folder / "source", folder / "destination"
    here.mkdir()
    there.mkdir()

    def resized(line):
        """Not to a round size: with one, QEMU 7.2's emulation itself loses dirty pages."""
        return shlex.split(re.sub(r"\b(1G|1024M)\b", f"{(384 << 10) + 8}K", line))

    with contextlib.ExitStack() as stack:
        source, destination = (stack.enter_context(Server(at, disk)) for at in (here, there))
        guest = stack.enter_context(Guest(*resized(source.output()), memory=None, **SMALL))
        load = Load(guest, "vm")
        source.kill()
        with Server(here, disk):
            load.advance()
            statistics = guest.migrate(*resized(Ctl(destination.rpc_path)("qemu", "vm")))
        assert statistics["ram"]["dirty-sync-count"] > 1
        load.advance()
        destination.kill()
        with Server(there, disk):
            assert load.finish() > 0
