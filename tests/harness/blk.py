"""A virtio-blk driver on the tests' own front end. Offsets and lengths are bytes.

with Disk(server.socket("vm0"), queues=2) as disk:
    disk.write(0, b"x" * 4096)  # waits, and raises RequestFailed unless the status is OK
    request = disk.submit(Op.READ, 0, 4096, queue=1)  # does not wait
    assert disk.wait(request).data == b"x" * 4096
"""

import collections
import dataclasses
import enum
import select
import struct

from harness.frontend import FrontEnd
from harness.protocol import Disconnected
from harness.ring import Buffer, take_count
from harness.server import TIMEOUT

SECTOR = 512
HEADER = struct.Struct("<I4xQ")
RANGE = struct.Struct("<QII")  # of a discard or zeroing: sector, sectors, flags
UNMAP = 1
SERIAL_BYTES = 20
UNTOUCHED = b"\xa5"  # fills the buffers that the device is to write

CONFIG = struct.Struct("<QII4xIBBHIBxHIIIIIB3x")
Config = collections.namedtuple(
    "Config",
    "capacity size_max seg_max blk_size physical_block_exp alignment_offset min_io_size opt_io_size"
    " writeback num_queues max_discard_sectors max_discard_seg discard_sector_alignment"
    " max_write_zeroes_sectors max_write_zeroes_seg write_zeroes_may_unmap",
)


class Op(enum.IntEnum):
    READ = 0
    WRITE = 1
    FLUSH = 4
    GET_ID = 8
    DISCARD = 11
    WRITE_ZEROES = 13


class Status(enum.IntEnum):
    OK = 0
    IOERR = 1
    UNSUPP = 2


class RequestFailed(Exception):
    def __init__(self, status):
        super().__init__(f"status {status}")
        self.status = status


@dataclasses.dataclass(frozen=True)
class Shape:
    """How a request is laid out in descriptors. The default is what Linux does without a table."""

    segments: tuple = ()  # the lengths of the data's first buffers; one more takes what is left
    header: tuple = ()  # the same for the header
    join_header: bool = False  # the header's last buffer goes on with the data that is written
    join_status: bool = False  # the status byte ends the last buffer that is read into
    skew: int = 0  # each buffer starts this far past an aligned address
    direct: int | None = None  # buffers after this many go in an indirect table


PLAIN = Shape()
TABLE = Shape(direct=0)


def _cut(length, first):
    rest = length - sum(first)
    return [*first, rest] if rest else list(first)


def _join(left, right, joined):
    return (
        [*left[:-1], left[-1] + right[0], *right[1:]] if joined and left and right else left + right
    )


@dataclasses.dataclass(eq=False)
class Request:
    """`status` is None until it is complete; `data` is then what the device wrote before it."""

    buffers: list
    blocks: list  # guest memory that is freed on completion
    head: int = 0
    status: int | None = None
    data: bytes = dataclasses.field(default=b"", repr=False)
    used_length: int = 0


class Disk(FrontEnd):
    """It waits by interrupt alone, and fails on a completion of what is not outstanding."""

    def config(self):
        return Config(*CONFIG.unpack(self.read_config(CONFIG.size)))

    @property
    def size(self):
        return self.config().capacity * SECTOR

    @property
    def outstanding(self):
        return sum(len(ring.outstanding) for ring in self.rings)

    def buffer(self, content, writable=False):
        """A Buffer for post(), which holds these bytes."""
        address = self.memory.allocate(len(content))
        self.memory.write(address, content)
        return Buffer(address, len(content), writable)

    def post(self, buffers, queue=0, direct=None, publish=True, blocks=()):
        """Submits any chain of Buffers."""
        request = Request(list(buffers), blocks)
        request.head = self.rings[queue].add(request, request.buffers, direct)
        if publish:
            self.rings[queue].publish()
        return request

    def post_data(self, op, offset, buffers, **options):
        """Submits a request whose data is in Buffers of the caller's."""
        header = self.buffer(HEADER.pack(op, offset // SECTOR))
        status = self.buffer(UNTOUCHED, writable=True)
        blocks = header.address, status.address
        return self.post([header, *buffers, status], blocks=blocks, **options)

    def submit(self, op, offset=0, data=b"", *, queue=0, shape=PLAIN, publish=True):
        """`data` is the bytes for the device to read, or the number for it to write."""
        sent, room = (b"", data) if isinstance(data, int) else (data, 0)
        segments = _cut(len(sent) + room, shape.segments)
        readable = _join(_cut(HEADER.size, shape.header), segments * bool(sent), shape.join_header)
        writable = _join(segments * bool(room), [1], shape.join_status)
        content = HEADER.pack(op, offset // SECTOR) + sent + UNTOUCHED * (room + 1)
        buffers, blocks, at = [], [], 0
        for number, length in enumerate(readable + writable):
            blocks.append(self.memory.allocate(shape.skew + length))
            buffers.append(Buffer(blocks[-1] + shape.skew, length, number >= len(readable)))
            self.memory.write(buffers[-1].address, content[at : at + length])
            at += length
        return self.post(buffers, queue, shape.direct, publish, blocks)

    def submit_range(self, op, offset, length, flags=0, **options):
        """Submits a discard or a zeroing."""
        return self.submit(op, 0, RANGE.pack(offset // SECTOR, length // SECTOR, flags), **options)

    def publish(self):
        for ring in self.rings:
            ring.publish()

    def reap(self):
        """Returns the requests that have completed since the last call, in each ring's order."""
        completed = []
        for ring in self.rings:
            for request, request.used_length in ring.reap():
                parts = (part for part in request.buffers if part.writable)
                written = b"".join(self.memory.read(part.address, part.length) for part in parts)
                request.data, request.status = written[:-1], written[-1]
                for block in request.blocks:
                    self.memory.free(block)
                completed.append(request)
        return completed

    def wait_any(self, timeout=TIMEOUT):
        """Like reap(), but waits for at least one request."""
        poller = select.poll()
        poller.register(self.connection.sock, select.POLLRDHUP)
        for ring in self.rings:
            poller.register(ring.call_fd, select.POLLIN)
        ended = False
        while not (completed := self.reap()):
            if ended:
                raise Disconnected
            events = poller.poll(timeout * 1000)
            assert events, f"no interrupt came, with {self.outstanding} requests outstanding"
            for fd, _ in events:
                if fd == self.connection.sock.fileno():
                    ended = True
                else:
                    take_count(fd)
        return completed

    def wait(self, request, timeout=TIMEOUT):
        while request.status is None:
            self.wait_any(timeout)
        return request

    def drain(self, timeout=TIMEOUT):
        """Waits for every request, and returns those that completed meanwhile."""
        completed = []
        while self.outstanding:
            completed += self.wait_any(timeout)
        return completed

    def finish(self, request):
        """Waits for a request that must succeed, and returns its data."""
        if self.wait(request).status != Status.OK:
            raise RequestFailed(request.status)
        return request.data

    def read(self, offset, length, **options):
        return self.finish(self.submit(Op.READ, offset, length, **options))

    def write(self, offset, data, **options):
        self.finish(self.submit(Op.WRITE, offset, data, **options))

    def flush(self, **options):
        self.finish(self.submit(Op.FLUSH, **options))

    def discard(self, offset, length, **options):
        self.finish(self.submit_range(Op.DISCARD, offset, length, **options))

    def write_zeroes(self, offset, length, unmap=False, **options):
        self.finish(self.submit_range(Op.WRITE_ZEROES, offset, length, UNMAP * unmap, **options))

    def serial(self):
        return self.finish(self.submit(Op.GET_ID, 0, SERIAL_BYTES)).partition(b"\0")[0].decode()
