"""Each dropped connection has its true cause in the log, and a message may come in pieces."""

import array
import contextlib
import fcntl
import itertools
import os
import random
import re
import resource
import socket
import termios

import pytest

from harness.memory import MIB, GuestMemory
from harness.protocol import HEADER, U64, VERSION, Connection, Message, Protocol, frame, pair
from harness.server import wait_for


def causes(rig, export):
    pattern = rf"disk {export.name}: (?:hung up on the front end|refused a connection): (.*)"
    return re.findall(pattern, rig.server.log())


def wait_causes(rig, export, count=1):
    wait_for(lambda: len(causes(rig, export)) >= count, "the cause to be logged")
    return causes(rig, export)


def wait_read(connection):
    """Waits until the server has read all that was sent."""

    def unread():
        count = array.array("i", [0])
        fcntl.ioctl(connection.sock, termios.TIOCOUTQ, count)
        return count[0]

    wait_for(lambda: not unread(), "the server to read")


@pytest.mark.parametrize(
    ("data", "count", "cause"),
    [
        (frame(Message.SET_FEATURES, bytes(8))[:5], 0, "incomplete message: 5 bytes of a header"),
        (frame(Message.SET_VRING_CALL, bytes(8))[:15], 1, "incomplete message: 3 of the 8 bytes"),
        (HEADER.pack(Message.SET_FEATURES, VERSION, 8), 0, "incomplete message: 0 of the 8 bytes"),
        (frame(Message.SET_MEM_TABLE, bytes(8 + 33 * 32)), 1, "a table of 32 regions"),
        (frame(Message.SET_MEM_TABLE, bytes(8 + 33 * 32)), 33, "more than 32 descriptors"),
        (frame(Message.SET_VRING_NUM, pair(256, 128)), 0, "invalid vring index: 256"),
    ],
    ids=["half header", "half payload", "no payload", "long", "33 fds", "ring 256"],
)
def test_unreadable_message_is_logged_each_time(rig, data, count, cause):
    export = rig.export("null")
    rig.check_neighbour()
    before = rig.usage()
    for _ in range(3):
        with export.connect() as connection:
            connection.send_bytes(data, [0] * count)
            connection.sock.shutdown(socket.SHUT_WR)
            assert connection.ended()
    assert [cause in line for line in wait_causes(rig, export, 3)] == [True] * 3
    rig.wait_released(before)


def test_refused_message_does_not_hide_why_the_session_then_ends(rig):
    export = rig.export("null")
    disk = export.attach()
    disk.connection.send(Message.SET_VRING_NUM, pair(1, 100), flags=VERSION | 8)
    disk.connection.send(99)
    assert wait_causes(rig, export) == ["request 99 is not one for a disk"]


def test_front_end_that_leaves_before_its_reply_is_not_blamed(rig):
    export = rig.export("null")
    for _ in range(30):
        with export.connect() as connection:
            connection.send(Message.GET_FEATURES)
        export.wait_unused()
    export.attach().connection.send(99)
    assert wait_causes(rig, export) == ["request 99 is not one for a disk"]


def test_flood_of_connections_is_counted_and_hides_no_other_disk_s_cause(rig):
    flooded, other = rig.export("null"), rig.export("null")
    flooded.attach()
    for _ in range(300):
        with flooded.connect() as connection:
            assert connection.ended()
    other.connect().send(99)
    assert wait_causes(rig, other)
    assert 50 <= len(causes(rig, flooded)) < 300
    assert f"disk {flooded.name}: so many connections are dropped" in rig.server.log()


@contextlib.contextmanager
def room_for(rig, count):
    """Lets the server open only `count` more descriptors."""
    used = {int(name) for name in os.listdir(rig.proc / "fd")}
    free = (number for number in itertools.count() if number not in used)
    old = resource.prlimit(rig.server.pid, resource.RLIMIT_NOFILE)
    limit = next(itertools.islice(free, count, None))
    resource.prlimit(rig.server.pid, resource.RLIMIT_NOFILE, (limit, old[1]))
    try:
        yield
    finally:
        resource.prlimit(rig.server.pid, resource.RLIMIT_NOFILE, old)


@pytest.mark.parametrize("room", [0, 1, 2], ids=["accept", "copy", "message"])
def test_server_that_runs_out_of_descriptors_says_so(own_rig, room):
    export = own_rig.export()
    with own_rig.server.connect() as client:  # earlier calls' descriptors go meanwhile
        client.call("spdk_get_version")
        wait_for(lambda: not rpc_connections_linger(own_rig), "the RPC connections to close")
        with room_for(own_rig, room), export.connect() as connection:
            if room == 2:
                connection.send(Message.SET_VRING_CALL, U64.pack(0), [0])
            assert connection.ended()
    (cause,) = wait_causes(own_rig, export)
    assert "the server has run out of file descriptors" in cause
    assert export.attach().read(0, 512) == bytes(512)


def rpc_connections_linger(rig):
    """Whether the RPC socket has more than its listener and one connection."""
    return (rig.proc / "net/unix").read_text().count(str(rig.server.rpc_path)) > 2


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("slots", [False, True], ids=["table", "slots"])
def test_messages_in_random_pieces_are_served(rig, monkeypatch, seed, slots):
    rng, send_whole = random.Random(seed), Connection.send_bytes

    def send_pieces(connection, data, fds=()):
        cuts = sorted({0, len(data), *rng.sample(range(len(data)), rng.randrange(4))})
        carrier = rng.choice(cuts[:-1])
        for start, end in itertools.pairwise(cuts):
            send_whole(connection, data[start:end], fds if start == carrier else ())
            if rng.random() < 0.5:
                wait_read(connection)

    monkeypatch.setattr(Connection, "send_bytes", send_pieces)
    export = rig.export()
    memory = GuestMemory.adjacent([MIB] * rng.choice([1, 8, 32]))
    disk = export.attach(2, memory=memory, without_protocol=0 if slots else Protocol.MEM_SLOTS)
    data = rng.randbytes(4096)
    disk.write(0, data)
    assert disk.read(0, len(data), queue=1) == data
    assert disk.size == export.size


def test_message_that_stops_at_any_byte_delays_no_other_disk(rig):
    connection = rig.export("null").connect()
    for byte in frame(Message.GET_VRING_BASE, pair(3, 0)):
        rig.check_neighbour()
        connection.send_bytes(bytes([byte]))
        wait_read(connection)
    assert connection.reply(Message.GET_VRING_BASE)[0] == pair(3, 0)
