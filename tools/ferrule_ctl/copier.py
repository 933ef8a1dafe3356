"""Copies ranges from one NBD export to another, through libnbd."""

import array
import collections
import contextlib
import errno
import importlib
import itertools
import os
import signal
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ferrule_ctl import progress
from ferrule_ctl.rpc import Failure

ALLOCATION, ZERO = "base:allocation", 2
BITMAP, DIRTY = "qemu:dirty-bitmap:", 1
CLUSTER = 64 << 10  # qcow2's. To write part of one, qemu would read the backing file
PIECE = 1 << 20
SPAN = 1 << 30  # of a request that carries no data
DEPTH = 8
POLL_MS = 200  # libnbd's waits do not see Python's signals
RECONNECT_SECONDS = 30
LOSSES_MAX = 3  # of the connection, over one piece

Range = tuple[int, int]  # its start and end


class Lost(Failure):
    """The connection has ended, or cannot be made."""


def _libnbd() -> Any:
    try:
        return importlib.import_module("nbd")
    except ImportError as error:
        raise Failure("backups need libnbd for Python; install python3-libnbd") from error


def _qemu_nbd(arguments: Sequence[str]) -> list[str]:
    """By itself it would wait for ever for a client that was killed before it spoke."""
    unless_orphaned = f'[ $PPID = {os.getpid()} ] && exec qemu-nbd "$@"'
    return ["setpriv", "--pdeathsig", "KILL", "sh", "-c", unless_orphaned, "sh", *arguments]


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """libnbd takes an interrupt in a callback for a protocol error."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class Export:
    """A connection to a URL, or to the qemu-nbd of these arguments. Failures name `title`."""

    def __init__(self, title: str, place: str | Sequence[str], context: str = ALLOCATION) -> None:
        self.title, self._place, self._context = title, place, context
        self._requests: collections.deque[int] = collections.deque()
        self._connect()

    def _connect(self) -> None:
        self._nbd = _libnbd().NBD()
        self._requests.clear()
        with self._explained():
            self._nbd.add_meta_context(self._context)
            if isinstance(self._place, str):
                self._nbd.connect_uri(self._place)
            else:
                self._nbd.connect_systemd_socket_activation(_qemu_nbd(self._place))
            self.size = int(self._nbd.get_size())

    def _reconnect(self, loss: Lost) -> None:
        deadline = time.monotonic() + RECONNECT_SECONDS
        while isinstance(self._place, str) and time.monotonic() < deadline:
            time.sleep(POLL_MS / 1000)
            with contextlib.suppress(Lost):
                return self._connect()
        raise loss

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except _libnbd().Error as error:
            if error.errnum == errno.ENOSPC:
                raise Failure(f"{self.title}: there is no space left; free some") from None
            if error.errnum == errno.EIO:
                raise Failure(f"{self.title}: an I/O error ({error.string}); try again") from None
            message = f"{self.title}: the connection was lost ({error.string}); try again"
            raise Lost(message) from None

    def _extents(self, start: int, end: int) -> Iterator[tuple[int, int]]:
        entries: list[int] = []
        with self._explained(), _uninterrupted():
            self._nbd.block_status(
                min(end - start, SPAN), start, lambda _name, _at, more, _error: entries.extend(more)
            )
        return zip(entries[::2], entries[1::2], strict=True)

    def clusters(self, start: int, end: int, mask: int, wanted: int) -> Iterator[Range]:
        """The runs of clusters in which any byte has those flags in the context."""
        low = high = at = start
        while at < end:
            for length, flags in self._extents(at, end):
                if at < end and flags & mask == wanted:
                    if at - at % CLUSTER > high:
                        yield from [(low, high)] * (low < high)
                        low = at - at % CLUSTER
                    high = min(at + length + -(at + length) % CLUSTER, end)
                at += length
        yield from [(low, high)] * (low < high)

    def wait(self, left: int = 0) -> None:
        """Until all is sent, and only so many of the newest requests are unanswered."""
        with self._explained():
            while len(self._requests) > left:
                if self._nbd.aio_command_completed(self._requests[0]):
                    self._requests.popleft()
                else:
                    self._nbd.poll(POLL_MS)
            while self._nbd.aio_get_direction() & _libnbd().AIO_DIRECTION_WRITE:
                self._nbd.poll(POLL_MS)

    def _start(self, request: str, *args: object) -> None:
        with self._explained():
            self._requests.append(getattr(self._nbd, f"aio_{request}")(*args))

    def read(self, pieces: Iterator[Range]) -> Iterator[tuple[int, Any]]:
        """Each one's offset and buffer, read ahead. It goes on with a server's next process."""
        ahead: collections.deque[Range] = collections.deque()
        buffers: collections.deque[Any] = collections.deque()
        losses = 0
        ahead.extend(itertools.islice(pieces, DEPTH))
        while ahead:
            try:
                for start, end in list(ahead)[len(buffers) :]:
                    buffers.append(_libnbd().Buffer(end - start))
                    self._start("pread", buffers[-1], start)
                self.wait(len(ahead) - 1)
            except Lost as loss:
                if (losses := losses + 1) > LOSSES_MAX:
                    raise
                self._reconnect(loss)
                buffers.clear()
            else:
                losses = 0
                yield ahead.popleft()[0], buffers.popleft()
                ahead.extend(itertools.islice(pieces, 1))

    def write(self, offset: int, buffer: Any) -> None:
        self._start("pwrite", buffer, offset)
        self.wait(DEPTH)

    def zero(self, start: int, end: int) -> None:
        self._start("zero", end - start, start)
        self.wait(DEPTH)

    def zero_from(self, start: int) -> None:
        for piece in _cut([start, self.size], SPAN):
            self.zero(*piece)

    def flush(self) -> None:
        self.wait()
        self._start("flush")
        self.wait()

    def __enter__(self) -> "Export":
        return self

    def __exit__(self, *_: object) -> None:
        del self._nbd  # which hangs up, and waits for any qemu-nbd to let go of its file


def _cut(bounds: Sequence[int], step: int) -> Iterator[Range]:
    for i in range(0, len(bounds), 2):
        for start in range(bounds[i], bounds[i + 1], step):
            yield start, min(start + step, bounds[i + 1])


def copy(
    source: Export,
    target: Export,
    ranges: Iterable[Range],
    target_is_zero: bool,
    bytes_a_second: int | None = None,
) -> int:
    """Makes the ranges equal, durably. Returns the bytes that were data, and so were read."""
    data, zeroes = array.array("Q"), array.array("Q")  # there may be millions
    for start, end in ranges:
        zeroes.append(start)
        for run in source.clusters(start, end, ZERO, 0):
            data.extend(run)
            zeroes.extend(run)
        zeroes.append(end)
    for start, end in () if target_is_zero else _cut(zeroes, SPAN):
        target.zero(start, end)

    total, done = sum(data[1::2]) - sum(data[::2]), 0
    began = drawn = time.monotonic()
    with progress.Bar(target.title) as bar:
        for offset, buffer in source.read(_cut(data, PIECE)):
            target.write(offset, buffer)
            done += buffer.size()
            if time.monotonic() >= drawn + progress.POLL_SECONDS:
                bar.draw(done, total)
                drawn = time.monotonic()
            if bytes_a_second:
                time.sleep(max(0, began + done / bytes_a_second - time.monotonic()))
        target.flush()
    return total
