"""Whatever a front end does during a takeover, it troubles only itself."""

import os
import struct

import pytest

from harness.blk import Disk, Op
from harness.protocol import Connection, Message, frame, pair
from harness.state import image
from harness.takeover import Link, refusal, repeating


@pytest.fixture
def server(serve, workdir):
    return serve("--disk", f"a={image(workdir / 'a.img')}", "--disk", "b=ram:1M")


def test_ring_that_is_stopped_meanwhile_gives_its_true_index(server):
    """A migration ends so. The RAM disk's ring has not started again by then."""
    with Disk(server.socket("a")) as a, Disk(server.socket("b")) as b:
        for disk in a, b, a, b:
            disk.write(0, bytes(512))
        link = Link(server)
        link.hold("sealed")
        for disk in a, b:
            disk.connection.send(Message.GET_VRING_BASE, pair(0, 0))
        link.hold("committed")
        link.deliver()
        replies = [disk.connection.reply(Message.GET_VRING_BASE)[0] for disk in (a, b)]
        link.finish()
        server.follow(link.successor)
        assert [struct.unpack("<II", reply)[1] for reply in replies] == [2, 2]


@pytest.mark.parametrize("part", ["log", "inflight"])
def test_front_end_that_has_truncated_its_memory_is_hung_up_on_alone(server, part):
    with Disk(server.socket("a")) as a, Disk(server.socket("b")) as b:
        b.write(0, b"b" * 512)
        a.start_logging()
        a.stop()
        os.ftruncate(getattr(a, part).fd, 0)
        server.take_over()
        assert a.connection.ended()
        assert b.read(0, 512) == b"b" * 512


def test_front_ends_that_never_rest_do_not_hold_it_up(server):
    batch = frame(Message.SET_VRING_ENABLE, pair(0, 0)) + frame(
        Message.SET_VRING_ENABLE, pair(0, 1)
    )

    with Disk(server.socket("a")) as disk:

        def send_more():
            disk.connection.send_bytes(batch * 100 + frame(Message.GET_FEATURES))

        def chatter():
            send_more()
            disk.connection.reply(Message.GET_FEATURES)

        def come_and_go():
            with Connection.open(server.socket("b")) as connection:
                connection.send(Message.SET_OWNER)

        for _ in range(8):
            send_more()
        with repeating(chatter, come_and_go):
            server.take_over()
            server.take_over()
        disk.write(0, bytes(512))


def test_front_end_that_leaves_meanwhile_makes_room_for_the_next(server):
    with Disk(server.socket("a")) as disk:
        link = Link(server)
        link.hold("described")
        write = disk.submit(Op.WRITE, 0, b"w" * 512)
        disk.disconnect()
        link.finish()
        server.follow(link.successor)
        disk.reconnect()
        disk.finish(write)
        assert disk.read(0, 512) == b"w" * 512


def test_broken_and_stopped_rings_stay_so_beside_one_that_runs(server):
    with Disk(server.socket("a"), 3) as disk, open(__file__) as cannot_be_polled:
        disk.write(0, bytes(512), queue=1)
        disk.stop_ring(disk.rings[1])
        waiting = disk.submit(Op.WRITE, 0, b"1" * 512, queue=1)
        disk.tell(Message.SET_VRING_KICK, 2, [cannot_be_polled.fileno()])
        server.take_over()
        assert disk.read(0, 512) == bytes(512)
        disk.start_ring(disk.rings[1])
        disk.finish(waiting)


def test_guest_that_waits_for_its_own_image_goes_on_waiting(serve, workdir):
    path = image(workdir / "a.img")
    server = serve("--disk", f"a={path}")
    with Disk(server.socket("a")) as disk:
        disk.write(0, b"a" * 512)
        server.kill()
        own = path.rename(workdir / "own.img")
        server = serve("--disk", f"a={image(path)}")
        disk.reconnect()
        write = disk.submit(Op.WRITE, 512, b"w" * 512)
        server.take_over()
        disk.connection.barrier()
        assert not disk.reap()
        assert not any(path.read_bytes())
        own.replace(path)
        disk.finish(write)
        assert path.read_bytes()[:1024] == b"a" * 512 + b"w" * 512


def test_another_socket_directory_is_refused(server, workdir):
    (other := workdir / "other").mkdir()
    server.directory = other
    assert "give the same -S" in refusal(server)
    assert not any(other.iterdir())
