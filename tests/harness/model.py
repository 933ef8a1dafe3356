"""Seeded random requests, compared with a model of the disk."""

import random

from harness.blk import HEADER, UNMAP, Op, Shape, Status
from harness.memory import KIB, MIB
from harness.protocol import Feature

WEIGHTS = {Op.READ: 8, Op.WRITE: 8, Op.FLUSH: 1, Op.DISCARD: 1, Op.WRITE_ZEROES: 2}
MOST_BUFFERS = 10  # in a request of random_shape()


def random_shape(rng, length, indirect=True):
    """Half are what Linux sends; the rest are cut, joined and placed at any byte."""
    direct = rng.choice([None, 0]) if indirect else None
    if rng.random() < 0.5:
        return Shape(direct=direct)
    step = rng.choice([1, 512, 4096])
    places = range(step, length, step)
    cuts = sorted(rng.sample(places, min(len(places), rng.randrange(MOST_BUFFERS - 3))))
    return Shape(
        segments=tuple(end - start for start, end in zip([0, *cuts], cuts, strict=False)),
        header=rng.choice([(), (rng.randrange(1, HEADER.size),)]),
        join_header=rng.random() < 0.3,
        join_status=rng.random() < 0.3,
        skew=rng.choice([0, 0, 1, 4, 512, rng.randrange(4096)]),
        direct=direct,
    )


def assert_same(found, expected, what):
    """Names the first difference, where pytest would take minutes to show them all."""
    if found != expected:
        pairs = enumerate(zip(found, expected, strict=False))
        at = next((at for at, (one, other) in pairs if one != other), "its end")
        raise AssertionError(f"{what} differs from the model at byte {at}")


class Workload:
    """Keeps up to `depth` requests that do not overlap in flight, on all of a Disk's queues.

    `model` is what the `span` bytes from `start` must hold; they are zeroed first, unless
    `holds` says what they are. A disk that keeps no data is run with verify=False.
    """

    LONGEST = 4 * KIB, 16 * KIB, 128 * KIB  # one of these limits each request

    def __init__(self, disk, seed, *, span=4 * MIB, start=0, depth=32, verify=True, holds=None):
        self.disk, self.seed, self.start, self.depth, self.verify = disk, seed, start, depth, verify
        self.rng = random.Random(seed)
        self.block = disk.config().blk_size
        self.model = bytearray(holds or min(span, disk.size - start))
        self.completed = 0
        self._pending = {}
        self._discarded = []
        for offset, length in () if holds else self._pieces():
            disk.write(start + offset, bytes(length))

    def _pieces(self):
        size, step = len(self.model), 256 * KIB
        return [(offset, min(step, size - offset)) for offset in range(0, size, step)]

    def _choose(self):
        """Returns an operation and a range, or None if the range that came up is busy."""
        # What a discard leaves is undefined, so the range is zeroed before it is used again.
        if self._discarded:
            return Op.WRITE_ZEROES, *self._discarded.pop()
        (op,) = self.rng.choices(list(WEIGHTS), WEIGHTS.values())
        if op == Op.FLUSH:
            return op, 0, 0
        most = min(self.rng.choice(self.LONGEST), len(self.model))
        length = self.rng.randint(1, max(1, most // self.block)) * self.block
        offset = self.rng.randrange(0, len(self.model) - length + 1, self.block)
        for _, other, other_length in self._pending.values():
            if offset < other + other_length and other < offset + length:
                return None
        return op, offset, length

    def _submit(self, queue, op, offset, length):
        indirect = Feature.INDIRECT_DESC in self.disk.features
        shape = random_shape(self.rng, length if op in (Op.READ, Op.WRITE) else 0, indirect)
        options = {"queue": queue, "shape": shape, "publish": False}
        if op in (Op.DISCARD, Op.WRITE_ZEROES):
            self.model[offset : offset + length] = bytes(length)
            flags = self.rng.choice([0, UNMAP]) if op == Op.WRITE_ZEROES else 0
            return self.disk.submit_range(op, self.start + offset, length, flags, **options)
        data = length
        if op == Op.WRITE:
            data = self.model[offset : offset + length] = self.rng.randbytes(length)
        return self.disk.submit(op, 0 if op == Op.FLUSH else self.start + offset, data, **options)

    def fill(self, publish=True):
        """Tops the queues up, and shows the device the whole batch at once."""
        for _ in range(self.depth - len(self._pending)):
            rings = [ring for ring in self.disk.rings if len(ring.free) >= MOST_BUFFERS]
            if rings and (choice := self._choose()):
                self._pending[self._submit(self.rng.choice(rings).index, *choice)] = choice
        if publish:
            self.disk.publish()

    def check(self):
        """Checks the requests that the Disk has seen complete."""
        for request in [request for request in self._pending if request.status is not None]:
            op, offset, length = self._pending.pop(request)
            what = f"seed {self.seed}: {op.name} of {length} bytes at {self.start + offset}"
            assert request.status == Status.OK, f"{what} has status {request.status}"
            if op == Op.READ and self.verify:
                assert_same(request.data, self.model[offset : offset + length], what)
            if op == Op.DISCARD:
                self._discarded.append((offset, length))
            self.completed += 1

    def run(self, count):
        """Goes on until `count` more requests are complete, and leaves others in flight."""
        goal = self.completed + count
        self.check()
        while self.completed < goal:
            self.fill()
            self.disk.wait_any()
            self.check()

    def finish(self):
        """Waits for all requests, reads everything back, flushes, and returns the model."""
        self.disk.drain()
        self.check()
        while self._discarded:
            offset, length = self._discarded.pop()
            self.disk.write_zeroes(self.start + offset, length)
        for offset, length in self._pieces() if self.verify else ():
            found = self.disk.read(self.start + offset, length)
            what = f"seed {self.seed}: the data from {self.start + offset}"
            assert_same(found, self.model[offset : offset + length], what)
        self.disk.flush()
        return bytes(self.model)


def compare_with_model(disk, seed, count=1000, **options):
    """Runs `count` random requests, and returns what the disk's storage must now hold."""
    workload = Workload(disk, seed, **options)
    workload.run(count)
    return workload.finish()
