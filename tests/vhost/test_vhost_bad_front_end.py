"""A front end that breaks the protocol, or spoils what it shares, harms only its own session."""

import contextlib
import os
import random
import socket
import struct

import pytest

from harness.blk import Op, Status
from harness.memory import GIB, MIB, PAGE, DirtyLog, InflightArea, Region, memory_file
from harness.protocol import (
    HEADER,
    NEED_REPLY,
    U64,
    VERSION,
    Disconnected,
    Feature,
    Message,
    Refused,
    frame,
    pair,
    ready,
)
from harness.rig import BACKENDS
from harness.ring import Buffer
from harness.server import TIMEOUT, wait_for


def slot(start, size, offset=0):
    return struct.pack("<8x4Q", start, size, Region.USER_BASE + start, offset)


def inflight(size, offset=0, queues=1, queue_size=128):
    return InflightArea.PAYLOAD.pack(size, offset, queues, queue_size)


# Each is a message, its payload, and how many descriptors of a file of 1 MiB go with it.
BAD_MESSAGES = {
    "unknown message": (99, b"", 0),
    "unknown message with descriptors": (99, b"", 3),
    "message 0": (0, b"", 0),
    "short payload": (Message.SET_FEATURES, bytes(4), 0),
    "long payload": (Message.SET_VRING_NUM, pair(0, 128) + bytes(8), 0),
    "descriptor where none belongs": (Message.SET_VRING_NUM, pair(0, 128), 1),
    "feature that was not offered": (Message.SET_FEATURES, U64.pack(Feature.RING_PACKED), 0),
    "protocol feature that was not offered": (Message.SET_PROTOCOL_FEATURES, U64.pack(1 << 50), 0),
    "ring of no entries": (Message.SET_VRING_NUM, pair(0, 0), 0),
    "ring that is no power of two": (Message.SET_VRING_NUM, pair(0, 100), 0),
    "ring size that wraps 16 bits": (Message.SET_VRING_NUM, pair(0, 0x10080), 0),
    "kick without a descriptor": (Message.SET_VRING_KICK, U64.pack(0), 0),
    "call with two descriptors": (Message.SET_VRING_CALL, U64.pack(0), 2),
    "back channel without a descriptor": (Message.SET_BACKEND_REQ_FD, b"", 0),
    "table with too few descriptors": (Message.SET_MEM_TABLE, pair(1, 0) + slot(GIB, MIB)[8:], 0),
    "table with too many descriptors": (Message.SET_MEM_TABLE, pair(1, 0) + slot(GIB, MIB)[8:], 8),
    "table shorter than its count": (Message.SET_MEM_TABLE, pair(2, 0) + slot(GIB, MIB)[8:], 2),
    "region without a descriptor": (Message.ADD_MEM_REG, slot(GIB, MIB), 0),
    "empty region": (Message.ADD_MEM_REG, slot(GIB, 0), 1),
    "region past its file": (Message.ADD_MEM_REG, slot(GIB, MIB, offset=PAGE), 1),
    "region whose offset wraps": (Message.ADD_MEM_REG, slot(GIB, MIB, (1 << 64) - PAGE), 1),
    "region whose end wraps": (Message.ADD_MEM_REG, struct.pack("<8x4Q", 2**64 - 1, MIB, 0, 0), 1),
    "region that overlaps another": (Message.ADD_MEM_REG, slot(2 * MIB, MIB), 1),
    "removal of an unknown region": (Message.REM_MEM_REG, slot(GIB, MIB), 0),
    "inflight area without a descriptor": (Message.SET_INFLIGHT_FD, inflight(MIB), 0),
    "inflight area that is too small": (Message.SET_INFLIGHT_FD, inflight(1024), 1),
    "inflight area past its file": (Message.SET_INFLIGHT_FD, inflight(MIB, offset=MIB), 1),
}


@pytest.fixture
def some_file():
    fd = memory_file(MIB)
    yield fd
    os.close(fd)


@pytest.mark.parametrize("acknowledged", [True, False], ids=["ack", "no-ack"])
def test_bad_message_is_refused_or_ends_the_session(rig, some_file, acknowledged):
    export = rig.export()
    rig.check_neighbour()
    before = rig.usage()
    disk = export.attach()
    for name, (message, payload, count) in BAD_MESSAGES.items():
        print(name)
        disk.stop()
        if acknowledged:
            with pytest.raises(Refused):
                disk.tell(message, payload, [some_file] * count)
            disk.start()
        else:
            disk.connection.send(message, payload, [some_file] * count)
            assert disk.connection.ended(), name
            disk.reconnect()
        assert disk.read(0, 512) == bytes(512)
    rig.check_neighbour()
    disk.close()
    rig.wait_released(before)


@pytest.mark.parametrize(
    ("data", "count"),
    [
        (HEADER.pack(Message.SET_FEATURES, VERSION, 0xFFFF_FFFF), 0),
        (frame(Message.SET_MEM_TABLE, bytes(5000)), 1),
        (frame(Message.SET_OWNER), 20),
        (frame(Message.GET_VRING_BASE, pair(256, 0)), 0),
        (frame(Message.SET_VRING_NUM, pair(0xFFFF_FFFF, 128)), 8),
        (frame(Message.SET_INFLIGHT_FD, inflight(MIB, queues=0)), 1),
        (frame(Message.SET_FEATURES, bytes(8))[:5], 0),
        (frame(Message.SET_VRING_CALL, bytes(8))[:15], 1),
    ],
    ids=[
        "huge",
        "long",
        "20 fds",
        "ring 256",
        "ring -1",
        "no queues",
        "half header",
        "half payload",
    ],
)
def test_unreadable_message_ends_the_session_and_leaks_nothing(rig, some_file, data, count):
    export = rig.export()
    rig.check_neighbour()
    before = rig.usage()
    for _ in range(10):
        connection = export.connect()
        connection.send_bytes(data, [some_file] * count)
        if len(data) < 16 and count < 20:
            connection.sock.shutdown(socket.SHUT_WR)  # the rest might still have come
        assert connection.ended()
    rig.check_neighbour()
    rig.wait_released(before)
    assert export.attach().read(0, 512) == bytes(512)


def test_header_whose_payload_never_comes_delays_nobody(rig):
    export = rig.export()
    with export.connect() as connection:
        connection.send_bytes(HEADER.pack(Message.SET_FEATURES, VERSION, 8))
        rig.check_neighbour()
    assert export.attach().read(0, 512) == bytes(512)


@pytest.mark.parametrize(("offset", "size"), [(0, 257), (0xFFFF_FFFC, 8), (0x1000, 4)])
def test_config_read_out_of_range_is_refused(rig, offset, size):
    disk = rig.export().attach(start=False)
    with pytest.raises((Refused, Disconnected)):
        disk.read_config(size, offset)
    rig.check_neighbour()


def test_front_end_that_never_reads_its_replies_is_dropped(rig):
    connection = rig.export().connect()
    with pytest.raises(Disconnected):
        for _ in range(100_000):
            connection.send(Message.GET_FEATURES)
    rig.check_neighbour()


def test_messages_do_not_pile_up_behind_a_stalled_ring(rig):
    export = rig.export(faults=True)
    disk = export.attach()
    export.stall()
    disk.submit(Op.READ, 0, 512)
    export.wait_in_flight(1)
    disk.connection.send(Message.GET_VRING_BASE, pair(0, 0))
    with pytest.raises(Disconnected):
        for _ in range(100_000):
            disk.connection.send(Message.SET_VRING_CALL, U64.pack(0), [disk.rings[0].call_fd])
    rig.check_neighbour()


def test_random_messages_harm_nobody(rig, some_file):
    export = rig.export()
    rig.check_neighbour()
    before = rig.usage()
    disk = export.attach(2)
    rng = random.Random(16)
    words = 0, 0, 0, 1, 1, 2, 128, PAGE, MIB, Region.USER_BASE >> 32, 0xFFFF_FFFF
    for _ in range(60):
        with contextlib.suppress(Disconnected):
            for _ in range(10):
                payload = [rng.choice(words) for _ in range(rng.choice([0, 2, 2, 2, 4, 6, 10]))]
                fds = rng.choice([[], [], [some_file], [disk.rings[0].kick_fd]])
                payload = struct.pack(f"<{len(payload)}I", *payload)
                disk.connection.send(rng.choice(list(Message)), payload, fds, VERSION | NEED_REPLY)
                disk.rings[0].kick()
        # This ends the session, once all that came before has been read.
        with contextlib.suppress(Disconnected):
            disk.connection.send(Message.GET_VRING_BASE, pair(256, 0))
        assert disk.connection.ended()
        disk.reconnect()
    assert disk.read(0, 512) == bytes(512)
    rig.check_neighbour()
    disk.close()
    rig.wait_released(before)


def start_fails(disk):
    """Starts the rings, and says whether the server refused, hung up or reported an error."""
    try:
        disk.start()
    except (Refused, Disconnected):
        return True
    return bool(ready([disk.rings[0].error_fd], 0))


@pytest.mark.parametrize("part", ["table_address", "avail_address", "used_address"])
@pytest.mark.parametrize("where", ["outside", "across the end", "unaligned"])
def test_ring_at_a_bad_address_does_not_start(rig, part, where):
    disk = rig.export().attach(start=False)
    good = getattr(disk.rings[0], part)
    end = disk.memory.regions[0].end
    bad = {"outside": GIB, "across the end": end - 256, "unaligned": good + 1}[where]
    setattr(disk.rings[0], part, bad)
    assert start_fails(disk)
    setattr(disk.rings[0], part, good)
    disk.reconnect()
    assert disk.read(0, 512) == bytes(512)


@pytest.mark.parametrize(("queues", "queue_size"), [(1, 128), (2, 16)])
def test_ring_that_the_inflight_area_has_no_room_for_does_not_start(rig, queues, queue_size):
    disk = rig.export().attach(2, 128, start=False)
    size = queues * (64 + 16 * queue_size)
    disk.inflight = InflightArea(memory_file(size), size, 0, queues, queue_size)
    assert start_fails(disk) or ready([disk.rings[1].error_fd], 0)
    rig.check_neighbour()


def test_corrupt_inflight_area_harms_nobody(rig):
    export = rig.export()
    disk = export.attach()
    rng = random.Random(17)
    for number in range(40):
        queue = disk.inflight[0]
        # Under a running ring too, since the area can change at any time.
        queue.view[:] = rng.randbytes(len(queue.view))
        assert disk.read(0, 512) == bytes(512)
        disk.disconnect()
        export.wait_unused()
        if number % 4:
            queue.set_header(features=0, version=1, size=128)
        if number % 4 > 1:
            behind = rng.choice([0, 1, 5, 128, 129])
            used_idx = (disk.rings[0].used_idx - behind) & 0xFFFF
            queue.set_header(last_batch_head=rng.randrange(130), used_idx=used_idx)
            for head in range(128):
                queue.set_entry(head, rng.random() < 0.1, rng.getrandbits(64), rng.randrange(130))
        disk.connect()
        start_fails(disk)
        disk.close()
        disk = export.attach()
        disk.write_zeroes(0, 512)
    rig.check_neighbour()


def test_dirty_log_that_is_too_small_is_not_overrun(rig):
    disk = rig.export().attach()
    log = DirtyLog(PAGE)
    os.pwrite(log.fd, bytes(PAGE), log.size)
    # Pages that cannot be logged would be lost in the migration, so it must not go on silently.
    disk.set_log(log)
    disk.submit(Op.READ, 0, PAGE)
    assert ready([disk.rings[0].error_fd], TIMEOUT)
    disk.stop()
    assert os.pread(log.fd, PAGE, log.size) == bytes(PAGE)
    rig.check_neighbour()


def test_dirty_log_past_its_file_is_refused(rig, some_file):
    disk = rig.export().attach()
    with pytest.raises(Disconnected):
        disk.connection.ask(Message.SET_LOG_BASE, struct.pack("<QQ", MIB, PAGE), [some_file])
    rig.check_neighbour()


@pytest.mark.parametrize("part", ["rings", "inflight", "log"])
def test_truncated_shared_memory_ends_the_session(rig, part):
    export = rig.export()
    rig.check_neighbour()
    before = rig.usage()
    disk = export.attach()
    disk.start_logging()
    shared = {"rings": disk.memory.regions[0], "inflight": disk.inflight, "log": disk.log}[part]
    os.ftruncate(shared.fd, 0)
    if part != "rings":
        disk.submit(Op.READ, 0, 512)
    disk.rings[0].kick()
    assert disk.connection.ended()
    rig.check_neighbour()
    disk.close()
    rig.wait_released(before)
    assert export.attach().read(0, 512) == bytes(512)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("op", [Op.READ, Op.WRITE], ids=["read", "write"])
@pytest.mark.parametrize("skew", [0, 1], ids=["aligned", "bounced"])
def test_request_on_truncated_memory_never_succeeds(rig, backend, op, skew):
    export = rig.export(backend)
    disk = export.attach()
    disk.write(0, b"x" * PAGE)
    region = disk.plug(Region(GIB, MIB))
    region.view[: 2 * PAGE] = b"y" * 2 * PAGE
    os.ftruncate(region.fd, 0)
    request = disk.post_data(op, 0, [Buffer(GIB + skew, PAGE, op == Op.READ)])

    def status():
        return disk.memory.read(request.buffers[-1].address, 1)[0]

    # The kernel answers with EFAULT where the server itself would get SIGBUS.
    wait_for(lambda: disk.connection.ended(0) or status() == Status.IOERR, "the request to fail")
    export.wait_in_flight(0)
    assert status() != Status.OK or disk.rings[0].used_idx == 1
    rig.check_neighbour()
    disk.close()
    assert export.attach().read(PAGE, PAGE) == bytes(PAGE)


@pytest.mark.parametrize("message", [Message.SET_VRING_CALL, Message.SET_VRING_ERR], ids=str)
@pytest.mark.parametrize("kind", ["full pipe", "closed pipe", "full eventfd"])
def test_descriptor_that_blocks_delays_nobody(rig, message, kind):
    disk = rig.export().attach()
    (ring,) = disk.rings
    with contextlib.ExitStack() as stack:
        if kind == "full eventfd":
            fd = os.eventfd(0)
            os.eventfd_write(fd, (1 << 64) - 2)
        else:
            reader, fd = os.pipe2(os.O_NONBLOCK)
            os.write(fd, bytes(MIB))
            os.set_blocking(fd, True)
            stack.callback(os.close, reader)
            if kind == "closed pipe":
                stack.close()
        stack.callback(os.close, fd)
        with contextlib.suppress(Refused):
            disk.tell(message, ring.index, [fd])
        os.set_blocking(fd, True)  # the flag is shared, so the server cannot rely on its own
        disk.submit(Op.READ, 0, 512)
        wait_for(lambda: ring.used_idx == 1, "the request")
        ring.offer(0xFFFF)
        ring.publish()
        rig.check_neighbour()
        assert disk.stop_ring(ring) == 1


@pytest.mark.parametrize("kind", ["file", "closed pipe", "semaphore"])
def test_kick_descriptor_that_is_always_ready_does_not_keep_a_reactor_awake(rig, some_file, kind):
    disk = rig.export().attach()
    if kind == "closed pipe":
        fd, writer = os.pipe()
        os.close(writer)
    else:
        fd = os.dup(some_file) if kind == "file" else os.eventfd(0xFFFF_FFFF, os.EFD_SEMAPHORE)
    with contextlib.suppress(Refused):
        disk.tell(Message.SET_VRING_KICK, 0, [fd])
    os.close(fd)
    rig.check_neighbour()
    rig.wait_asleep()
