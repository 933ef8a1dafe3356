"""Writes that the kernel will not start without waiting, on real file systems."""

import os
import random
from pathlib import Path

import pytest

from harness.blk import Disk, Op, Shape, Status
from harness.full import small_file_system
from harness.memory import KIB, MIB
from harness.server import wait_for

SIZE = 16 * MIB
SLOT = 64 * KIB


@pytest.fixture(scope="module", params=["ext4", "xfs", "btrfs"])
def mounted(request):
    with small_file_system(request.param) as root:
        yield root


@pytest.fixture
def image(mounted):
    path = mounted / "image"
    path.unlink(missing_ok=True)
    path.touch()
    os.truncate(path, SIZE)
    return path


@pytest.fixture
def chance():
    return random.Random(os.environ.get("FERRULE_SEED", "1"))


def written_by_workers(server):
    """Bytes that go through libaio are not in this count."""
    counts = Path(f"/proc/{server.process.pid}/io").read_text()
    return int(counts.partition("wchar:")[2].split()[0])


def test_first_writes_go_in_batches_and_match_a_model(serve, image, chance):
    server = serve(f"--disk=vm={image}")
    model = bytearray(SIZE)

    def write(offset, length, **options):
        model[offset : offset + length] = data = chance.randbytes(length)
        return disk.submit(Op.WRITE, offset, data, **options)

    with Disk(server.socket("vm"), queues=2) as disk:
        before = written_by_workers(server)
        for request in [write(number * SLOT, SLOT) for number in range(8)]:
            disk.finish(request)
        assert written_by_workers(server) - before < SLOT

        for _ in range(6):
            last = SIZE - SLOT
            *places, hole = chance.sample(range(0, last, SLOT), 41)
            requests = [write(last, SLOT), disk.submit_range(Op.DISCARD, hole, SLOT)]
            model[hole : hole + SLOT] = bytes(SLOT)
            for place in places:
                options = {"queue": chance.randrange(2), "shape": Shape(skew=chance.randrange(2))}
                requests.append(write(place, 512 << chance.randrange(8), **options))
            for request in [*requests, disk.submit(Op.FLUSH)]:
                disk.finish(request)
            for place in places[:4]:
                assert disk.read(place, SLOT) == model[place : place + SLOT]
    assert image.read_bytes() == model


def test_a_cut_among_first_writes_never_turns_one_into_zeroes(serve, image, chance):
    server = serve(f"--disk=vm={image}")
    data = chance.randbytes(4 * KIB)
    with Disk(server.socket("vm")) as disk:
        for _ in range(3):
            places = chance.sample(range(SLOT, SIZE, SLOT), 40)
            writes = [disk.submit(Op.WRITE, place, data, publish=False) for place in places]
            disk.publish()
            os.truncate(image, chance.choice(places))
            disk.drain()
            for place, write in zip(places, writes, strict=True):
                read = disk.wait(disk.submit(Op.READ, place, len(data)))
                assert read.status == Status.IOERR or (write.status, read.data) == (Status.OK, data)
            os.truncate(image, 0)
            os.truncate(image, SIZE)
            disk.reset()
            assert disk.read(SIZE - SLOT, SLOT) == bytes(SLOT)


def test_writes_that_end_inside_their_call_get_a_worker_each(serve, chance):
    """ext4 waits for the drive when it fills a part of a new block."""
    with small_file_system("ext4", sector=512) as root:
        image = root / "image"
        image.touch()
        os.truncate(image, SIZE)
        with serve(f"--disk=vm={image}") as server, Disk(server.socket("vm")) as disk:

            def workers_write():
                disk.discard(0, SIZE)
                before, data = written_by_workers(server), chance.randbytes(512)
                for request in [disk.submit(Op.WRITE, at * SLOT, data) for at in range(16)]:
                    disk.finish(request)
                assert disk.read(15 * SLOT, 1024) == data + bytes(512)
                return written_by_workers(server) - before >= 16 * 512

            wait_for(workers_write, "workers to take the writes")
