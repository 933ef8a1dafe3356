"""The memory that a front end shares: guest regions, the inflight area and the dirty log."""

import bisect
import collections
import mmap
import os
import struct
import tempfile

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
PAGE = 4096


def memory_file(size, kind="memfd"):
    """Returns the descriptor of a new file in "memfd", "tmpfs" or "hugetlb" memory."""
    if kind == "tmpfs":
        fd, path = tempfile.mkstemp(dir="/dev/shm")
        os.unlink(path)
    else:
        fd = os.memfd_create("guest", {"memfd": 0, "hugetlb": os.MFD_HUGETLB}[kind])
    os.ftruncate(fd, size)
    return fd


class Shared:
    """`size` bytes at `offset` in a file, seen through `view`. It owns the descriptor."""

    def __init__(self, fd, size, offset=0):
        self.fd, self.size, self.offset = fd, size, offset
        try:
            self.view = memoryview(mmap.mmap(fd, 0))[offset : offset + size]
        except OSError:
            os.close(fd)
            raise

    def close(self):
        self.view.release()
        os.close(self.fd)


class Region(Shared):
    """Guest memory from the guest-physical address `start`."""

    # Rings are given by front-end address, buffers by guest address. The two differ here, so that
    # a back end which confuses them fails.
    USER_BASE = 0x7000_0000_0000

    def __init__(self, start, size, kind="memfd", offset=0):
        super().__init__(memory_file(offset + size, kind), size, offset)
        self.start, self.end = start, start + size

    def describe(self):
        return struct.pack("<4Q", self.start, self.size, self.USER_BASE + self.start, self.offset)


class GuestMemory:
    """Regions, and an allocator over those that it was made with. The default is one of 64 MiB."""

    def __init__(self, *regions):
        self.regions = sorted(regions or [Region(MIB, 64 * MIB)], key=lambda region: region.start)
        self._unused = collections.deque(self.regions)
        self._next = self.regions[0].start
        self._free = collections.defaultdict(list)
        self._sizes = {}

    @classmethod
    def adjacent(cls, sizes, start=MIB, **options):
        """Regions that follow each other in the guest, each in a file of its own."""
        regions = []
        for size in sizes:
            regions.append(Region(start, size, **options))
            start += size
        return cls(*regions)

    def add(self, region):
        bisect.insort(self.regions, region, key=lambda region: region.start)

    def remove(self, region):
        self.regions.remove(region)

    def allocate(self, length):
        """Returns the address of a block in one region, aligned to its size up to a page."""
        size = max(16, 1 << (length - 1).bit_length())
        if self._free[size]:
            return self._free[size].pop()
        while self._unused:
            address = max(self._next, self._unused[0].start)
            address += -address % min(size, PAGE)
            if address + size <= self._unused[0].end:
                self._next = address + size
                self._sizes[address] = size
                return address
            self._unused.popleft()
        raise MemoryError("the guest's memory is used up")

    def free(self, address):
        self._free[self._sizes[address]].append(address)

    def view(self, address, length):
        """The part of the range that lies in the region of `address`; empty if there is none."""
        index = bisect.bisect(self.regions, address, key=lambda region: region.start) - 1
        if index < 0:
            return memoryview(b"")
        region = self.regions[index]
        return region.view[address - region.start : address - region.start + length]

    def read(self, address, length):
        """Reads across regions, and stops short at a hole."""
        data = b""
        while len(data) < length and (view := self.view(address + len(data), length - len(data))):
            data += view
        return data

    def write(self, address, data):
        """Writes across regions, and stops short at a hole."""
        while data and (view := self.view(address, len(data))):
            view[:] = data[: len(view)]
            address, data = address + len(view), data[len(view) :]

    def close(self):
        while self.regions:
            self.regions.pop().close()


class InflightQueue:
    """One queue's part of the inflight area, in the specification's layout for split rings."""

    HEADER = struct.Struct("<QHHHH")
    ENTRY = struct.Struct("<B5xHQ")
    Header = collections.namedtuple("Header", "features version size last_batch_head used_idx")

    def __init__(self, view):
        self.view = view

    @property
    def header(self):
        return self.Header(*self.HEADER.unpack_from(self.view))

    def set_header(self, **fields):
        self.HEADER.pack_into(self.view, 0, *self.header._replace(**fields))

    def set_entry(self, head, inflight, counter=0, next_head=0):
        at = self.HEADER.size + head * self.ENTRY.size
        self.ENTRY.pack_into(self.view, at, inflight, next_head, counter)

    def heads(self):
        """The heads that are marked as in flight, oldest first."""
        table = self.view[self.HEADER.size :][: self.header.size * self.ENTRY.size]
        entries = enumerate(self.ENTRY.iter_unpack(table))
        marked = [(counter, head) for head, (inflight, _, counter) in entries if inflight]
        return [head for _, head in sorted(marked)]


class InflightArea(Shared):
    PAYLOAD = struct.Struct("<QQHH4x")

    def __init__(self, fd, size, offset, queues, queue_size):
        super().__init__(fd, size, offset)
        self.queues, self.queue_size = queues, queue_size

    def describe(self):
        return self.PAYLOAD.pack(self.size, self.offset, self.queues, self.queue_size)

    def __getitem__(self, queue):
        stride = self.size // self.queues
        return InflightQueue(self.view[queue * stride :][:stride])


def pages(address, length):
    """The numbers of the pages that a range touches."""
    return set(range(address // PAGE, (address + length - 1) // PAGE + 1))


class DirtyLog(Shared):
    """A bit for each page below the guest address `end`."""

    def __init__(self, end, offset=0):
        size = -(-end // (64 * PAGE)) * 8
        super().__init__(memory_file(offset + size), size, offset)

    def describe(self):
        return struct.pack("<QQ", self.size, self.offset)

    def pages(self):
        marked = [(at, byte) for at, byte in enumerate(self.view) if byte]
        return {at * 8 + bit for at, byte in marked for bit in range(8) if byte >> bit & 1}

    def clear(self):
        self.view[:] = bytes(self.size)
