"""The driver's side of a split virtqueue."""

import collections
import contextlib
import os
import struct
import threading

from harness.memory import Region

DESCRIPTOR = struct.Struct("<QIHH")
NEXT, WRITE, INDIRECT = 1, 2, 4
NO_NOTIFY = NO_INTERRUPT = 1

Buffer = collections.namedtuple("Buffer", "address length writable", defaults=[False])

_lock = threading.Lock()


def fence():
    """Keeps a later load from passing an earlier store, as taking a lock does on x86."""
    with _lock:
        pass


def take_count(eventfd):
    """Returns an eventfd's count, and clears it."""
    with contextlib.suppress(BlockingIOError):
        return os.eventfd_read(eventfd)
    return 0


def link(buffers, slots):
    """Yields the descriptors that chain `buffers` through the table entries `slots`."""
    for buffer, following in zip(buffers, [*slots[1:], None], strict=True):
        flags = (WRITE if buffer.writable else 0) | (0 if following is None else NEXT)
        yield buffer.address, buffer.length, flags, following or 0


class Ring:
    """It kicks only when the device asks, so that a lost wake-up shows as a hang."""

    def __init__(self, memory, index, size):
        self.memory, self.index, self.size = memory, index, size
        self.event_idx = False
        self.table_address = memory.allocate(DESCRIPTOR.size * size)
        self.avail_address = memory.allocate(6 + 2 * size)
        self.used_address = memory.allocate(6 + 8 * size)
        self.avail_event_address = self.used_address + 4 + 8 * size
        self.table = memory.view(self.table_address, DESCRIPTOR.size * size)
        # Items of these views are stored whole; struct.pack_into would clear an index first.
        self.avail = memory.view(self.avail_address, 6 + 2 * size).cast("H")
        self.used = memory.view(self.used_address, 6 + 8 * size).cast("H")
        self._elements = memory.view(self.used_address + 4, 8 * size).cast("I")
        self.kick_fd, self.call_fd, self.error_fd = (
            os.eventfd(0, os.EFD_NONBLOCK) for _ in range(3)
        )
        self.reset()

    def reset(self, first_index=0):
        for view in self.table, self.avail, self.used:
            view.cast("B")[:] = bytes(view.nbytes)
        self.avail[1] = self.used[1] = self.avail[-1] = self.used[-1] = first_index
        self.next_avail = self.next_used = first_index
        # Descriptors are reused as late as possible, so that a second completion finds no owner.
        self.free = collections.deque(range(self.size))
        self.outstanding = {}
        take_count(self.error_fd)

    @property
    def used_idx(self):
        return self.used[1]

    def describe(self, log=False):
        """The payload of SET_VRING_ADDR."""
        parts = self.table_address, self.used_address, self.avail_address
        user = (Region.USER_BASE + address for address in parts)
        return struct.pack("<II4Q", self.index, log, *user, self.used_address)

    def set_descriptor(self, slot, address, length, flags=0, following=0):
        DESCRIPTOR.pack_into(self.table, slot * DESCRIPTOR.size, address, length, flags, following)

    def offer(self, head):
        """Puts a head in the avail ring. The device sees it after publish()."""
        self.avail[2 + self.next_avail % self.size] = head
        self.next_avail = (self.next_avail + 1) & 0xFFFF

    def add(self, owner, buffers, direct=None):
        """Offers a chain, and returns its head. Buffers past the first `direct` go in a table."""
        buffers, rest = buffers[:direct], [] if direct is None else buffers[direct:]
        table = None
        if rest:
            entries = b"".join(DESCRIPTOR.pack(*entry) for entry in link(rest, range(len(rest))))
            table = self.memory.allocate(len(entries))
            self.memory.write(table, entries)
            buffers.append(Buffer(table, len(entries)))
        assert len(buffers) <= len(self.free), "the ring is full"
        slots = [self.free.popleft() for _ in buffers]
        for slot, descriptor in zip(slots, link(buffers, slots), strict=True):
            self.set_descriptor(slot, *descriptor)
        if rest:
            self.set_descriptor(slots[-1], table, len(entries), INDIRECT)
        self.outstanding[slots[0]] = owner, slots, table
        self.offer(slots[0])
        return slots[0]

    def kick(self):
        os.eventfd_write(self.kick_fd, 1)

    def publish(self):
        old, new = self.avail[1], self.next_avail
        if old == new:
            return
        self.avail[1] = new
        fence()
        if self.event_idx:
            wanted = (new - self.used[-1] - 1) & 0xFFFF < (new - old) & 0xFFFF
        else:
            wanted = not self.used[0] & NO_NOTIFY
        if wanted:
            self.kick()

    def interrupt_after(self, count):
        """With EVENT_IDX, asks for an interrupt once `count` more requests are complete."""
        self.avail[-1] = (self.next_used + count - 1) & 0xFFFF
        fence()

    def complete(self, head, length):
        """Does the device's part, to stage what a server left behind."""
        at = 2 * (self.used_idx % self.size)
        self._elements[at], self._elements[at + 1] = head, length
        self.used[1] = (self.used_idx + 1) & 0xFFFF

    def reap(self):
        """Yields the owner and used length of each completed chain, and asks to hear of more."""
        while self.next_used != self.used_idx:
            at = 2 * (self.next_used % self.size)
            head, length = self._elements[at : at + 2]
            assert head in self.outstanding, f"ring {self.index}: head {head} was not outstanding"
            owner, slots, table = self.outstanding.pop(head)
            self.free += slots
            if table is not None:
                self.memory.free(table)
            self.next_used = (self.next_used + 1) & 0xFFFF
            self.interrupt_after(1)
            yield owner, length

    def close(self):
        for view in self.table, self.avail, self.used, self._elements:
            view.release()
        for fd in self.kick_fd, self.call_fd, self.error_fd:
            os.close(fd)
