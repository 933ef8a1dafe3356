"""Requests of megabytes, on each kind of storage, while queues move and the server changes."""

import contextlib
import os

import pytest

from harness.blk import Disk
from harness.full import Volume, small_file_system
from harness.luks import key_file
from harness.memory import GIB, KIB, MIB, GuestMemory, Region
from harness.model import Workload
from harness.nvme_host import NQN, free_port
from harness.placement import shuffling
from harness.rig import CPUS
from harness.server import Server, wait_for
from harness.state import STATE, health, image, settle

pytestmark = pytest.mark.skipif(len(CPUS) < 2, reason="needs two cores")

FLAGS = STATE, "-m", str(CPUS).replace(" ", ""), "--poll=never"
SEED = int(os.environ.get("FERRULE_SEED", "1"))
SIZE = 96 * MIB  # long writes to a RAM disk of this size bypass the cache
SPAN = 12 * MIB
QUEUES = 3  # so that a reactor is shared, and its turns are short


class LongWorkload(Workload):
    LONGEST = 4 * KIB, 16 * KIB, 256 * KIB, 3 * MIB


def attach(server):
    return Disk(server.socket("vm"), QUEUES, memory=GuestMemory(Region(MIB, GIB)))


@contextlib.contextmanager
def storage(kind, server):
    """Gives the source of a new disk, which holds zeroes."""
    directory = server.directory
    if kind == "ram":
        yield f"ram:{SIZE}"
    elif kind == "pool":
        file = image(directory / "pool.img", 4 * SIZE)
        server.rpc("ferrule_pool_create", name="fast", source=str(file))
        yield f"pool://fast/vm,size={SIZE}"
    elif kind.startswith("tcp"):
        (directory / "target").mkdir()
        url = f"nvme+tcp://127.0.0.1:{free_port()}/{NQN}"
        flags = "--poll=never", f"--disk=far=ram:{SIZE}", f"--export=far={url},any-host"
        with Server(directory / "target", *flags):
            yield url + (",hdgst,ddgst" if kind == "tcp-digests" else "")
    else:
        with small_file_system(kind) as root:
            yield str(image(root / "image", SIZE))


@pytest.mark.parametrize(
    ("kind", "encrypted"),
    [
        ("ram", False),
        *(
            pytest.param(kind, encrypted, marks=pytest.mark.slow)
            for kind in ("ext4", "xfs", "btrfs", "pool", "tcp", "tcp-digests")
            for encrypted in (False, True)
        ),
    ],
)
def test_data_stays_right_through_moves_a_takeover_and_a_kill(serve, workdir, kind, encrypted):
    server = serve(*FLAGS)
    with storage(kind, server) as source:
        spec = source
        if encrypted:
            key = key_file(workdir / "key")
            server.rpc("ferrule_luks_format", source=source, key_file=str(key), key_is_random=True)
            spec = f"{source.partition(',size')[0]},luks-key={key}"
        server.rpc("ferrule_disk_add", disk=f"vm={spec}")
        with attach(server) as disk, shuffling(lambda: server, "vm", QUEUES) as shuffler:
            workload = LongWorkload(disk, SEED, span=SPAN, holds=None if encrypted else bytes(SPAN))
            workload.run(150)
            shuffler.run_beside(workload, 6)
            workload.fill()
            if kind == "pool":
                server.rpc("ferrule_snapshot_create", names=["vm"], snapshot="before")
                workload.run(50)
            server.take_over()
            shuffler.run_beside(workload, 6)
            if kind != "ram":
                workload.fill()
                server.kill()
                server = settle(serve(*FLAGS))
                disk.reconnect()
                workload.run(150)
            workload.finish()
        server.stop()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ext4", "xfs", "btrfs"])
def test_writes_that_run_out_of_room_part_way_lose_nothing(serve, kind):
    with small_file_system(kind) as root:
        volume = Volume(root)
        server = serve(*FLAGS, f"--disk=vm={image(volume.image, SIZE)}")
        with attach(server) as disk, shuffling(lambda: server, "vm", QUEUES):
            volume.fill(leave=MIB + 512 * KIB)
            workload = LongWorkload(disk, SEED, span=SIZE // 2, holds=bytes(SIZE // 2))

            def is_full():
                disk.reap()
                workload.check()
                workload.fill()
                return "full" in str(health(server).values())

            wait_for(is_full, "a write to wait")
            volume.make_room()
            workload.run(150)
            workload.finish()
        server.stop()
