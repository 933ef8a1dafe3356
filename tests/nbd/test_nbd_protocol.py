"""Requests of every shape, and clients that are wrong, slow or gone."""

import contextlib
import random
import select
import socket
import struct
from errno import EINVAL, EIO, ENOSPC, EOVERFLOW, EPERM

import pytest

from harness import nbd_client as nbd
from harness.memory import KIB, MIB
from harness.nbd_client import ACK, Client, Command, Option, counted
from harness.server import wait_for

SIZE = 40 * MIB


class Exported:
    """A RAM disk under an error layer, as the exports "rw" and "ro" of one socket."""

    def __init__(self, server):
        self.server, self.path = server, server.socket("nbd")
        server.rpc("bdev_malloc_create", name="base", num_blocks=SIZE // 4096, block_size=4096)
        server.rpc("bdev_error_create", base_name="base")
        self.add("rw", "writable")
        self.add("ro", "max-connections=2")

    def add(self, name, option):
        url = f"nbd+unix:///{name}?socket=nbd,{option}"
        self.server.rpc("ferrule_export_add", disk="EE_base", url=url)

    def inject(self, io_type, error_type, **params):
        self.server.rpc(
            "bdev_error_inject_error",
            name="EE_base",
            io_type=io_type,
            error_type=error_type,
            **params,
        )

    def clients(self):
        return sum(export["clients"] for export in self.server.rpc("ferrule_get_exports"))


@pytest.fixture
def disk(rig):
    yield (exported := Exported(rig.server))
    exported.inject("clear", "failure")
    rig.server.rpc("ferrule_export_remove", disk="EE_base", force=True)
    rig.server.rpc("bdev_error_delete", name="EE_base")
    rig.server.rpc("bdev_malloc_delete", name="base")
    rig.check_neighbour()


@pytest.mark.parametrize("structured", [True, False])
def test_random_requests_match_a_model(disk, structured):
    rng, model = random.Random(structured), bytearray(SIZE)
    with (
        Client(disk.path, "rw", structured) as writer,
        Client(disk.path, "ro", structured) as reader,
    ):
        for _ in range(80):
            length = 512 * rng.randint(1, rng.choice([9, 600, 1500]))
            offset = 512 * rng.randrange(8 * KIB)
            command = rng.choice([Command.WRITE, Command.WRITE, Command.ZERO, Command.READ])
            if command == Command.READ:
                assert reader.request(command, offset, length) == (
                    0,
                    model[offset : offset + length],
                )
                continue
            data = rng.randbytes(length) if command == Command.WRITE else b""
            flags = rng.choice([0, nbd.FUA] if data else [0, nbd.FUA, nbd.NO_HOLE])
            assert writer.request(command, offset, length, data, flags) == (0, b"")
            model[offset : offset + length] = data or bytes(length)
        assert writer.request(Command.FLUSH) == reader.request(Command.FLUSH) == (0, b"")
        # More than its slots hold, with the client's leave sent before any reply is read.
        for sector in range(100):
            reader.submit(Command.READ, 512 * sector, 512)
        reader.submit(Command.READ, 512, 9 * MIB)
        reader.submit(Command.DISC)
        reader.sock.shutdown(socket.SHUT_WR)
        assert b"".join(reader.reply()[1] for _ in range(100)) == model[: 100 * 512]
        assert reader.reply() == (0, model[512:][: 9 * MIB])
        assert writer.request(Command.ZERO, 512, SIZE - 512) == (0, b"")
        assert writer.request(Command.READ, 0, 5 * MIB)[1] == model[:512] + bytes(5 * MIB - 512)


@pytest.mark.parametrize("structured", [True, False])
def test_a_bad_request_fails_alone(disk, structured):
    sector = b"x" * 512
    with Client(disk.path, "rw", structured) as rw, Client(disk.path, "ro", structured) as ro:
        for client, request, error in [
            (ro, (Command.WRITE, 0, 0, sector * 1000), EPERM),
            (ro, (Command.TRIM, 0, 512), EPERM),
            (ro, (Command.ZERO, 0, 512), EPERM),
            (rw, (Command.WRITE, SIZE - 512, 0, sector * 2), ENOSPC),
            (rw, (Command.WRITE, 2**64 - 512, 0, sector * 2), ENOSPC),
            (rw, (Command.WRITE, 1, 0, sector), EINVAL),
            (rw, (Command.WRITE, 0, 0, sector, nbd.NO_HOLE), EINVAL),
            (rw, (Command.WRITE, 0, 0), EINVAL),
            (rw, (Command.ZERO, 0, 2**32 - 512), ENOSPC),
            (rw, (Command.TRIM, SIZE, 512), EINVAL),
            (rw, (Command.READ, SIZE, 512), EINVAL),
            (rw, (Command.READ, 0, 511), EINVAL),
            (rw, (Command.READ, 0, 0), EINVAL),
            (rw, (Command.READ, 0, 32 * MIB + 512), EOVERFLOW),
            (rw, (Command.FLUSH, 512, 0), EINVAL),
            (rw, (Command.STATUS, 0, 512), EINVAL),
            (rw, (Command.CACHE, 0, 512), EINVAL),
            (rw, (0xFFFF, 0, 512), EINVAL),
        ]:
            assert client.request(*request) == (error, b""), request[:3]
        for offset in (0, SIZE - MIB):
            assert ro.request(Command.READ, offset, MIB) == (0, bytes(MIB))


def test_the_storages_errors_reach_the_client(disk):
    with Client(disk.path, "rw") as client, Client(disk.path, "ro", structured=False) as simple:
        for io_type, request in [
            ("write", (Command.WRITE, 0, 0, b"x" * MIB)),
            ("flush", (Command.FLUSH,)),
            ("read", (Command.READ, 0, MIB)),
        ]:
            disk.inject(io_type, "failure", num=1)
            assert client.request(*request) == (EIO, b"")
            assert client.request(*request)[0] == 0
        disk.inject("read", "failure", num=1)
        assert simple.request(Command.READ, 0, MIB) == (EIO, b"")
        assert simple.request(Command.READ, 0, MIB) == (0, b"x" * MIB)


def test_options_are_answered_or_refused(disk):
    with Client(disk.path) as client:
        assert client.option(Option.STARTTLS)[0] == nbd.UNSUPPORTED
        assert client.option(Option.LIST) == (ACK, [counted(b"rw"), counted(b"ro")])
        assert client.contexts(Option.SET_CONTEXTS, "ro", "base:allocation") == nbd.INVALID
        assert client.option(Option.STRUCTURED)[0] == ACK
        for option, data in [
            (Option.LIST, b"x"),
            (Option.STRUCTURED, b"x"),
            (Option.GO, b""),
            (Option.GO, b"\xff" * 6),
            (Option.INFO, counted(b"ro") + b"\xff\xff"),
            (Option.INFO, counted(b"ro") + bytes(3)),
            (Option.LIST_CONTEXTS, counted(b"ro") + b"\xff" * 8),
        ]:
            assert client.option(option, data)[0] == nbd.INVALID, data
        assert {client.go(name) for name in ("", "ro\0", "r" * 4096)} == {nbd.UNKNOWN}
        for queries in ([], ["base:"], ["x:y", "base:allocation", "base:allocation"]):
            assert client.contexts(Option.LIST_CONTEXTS, "ro", *queries) == ["base:allocation"]
        assert client.contexts(Option.SET_CONTEXTS, "ro", "base:", "base:alloc", "") == []
        assert client.contexts(Option.SET_CONTEXTS, "ro", "base:allocation") == ["base:allocation"]
        client.send_option(Option.EXPORT_NAME, b"rw")
        assert struct.unpack(">QH", client.receive(10))[0] == SIZE
        assert client.request(Command.STATUS, 0, 512)[0] == EINVAL  # they were another export's
    with Client(disk.path, "rw", contexts=["base:allocation"]) as client:
        client.request(Command.WRITE, 0, data=b"x" * 512)
        assert client.request(Command.STATUS, 0, 512) == (0, struct.pack(">II", 512, 0))
        assert len(client.request(Command.STATUS, 0, SIZE, flags=nbd.REQ_ONE)[1]) == 8


def test_what_is_not_nbd_or_is_too_long_ends_the_connection(disk):
    for name, data in [
        (None, b"GET / HTTP/1.1\r\n\r\n"),
        (None, struct.pack(">QII", nbd.OPTION_MAGIC, Option.GO, 2**32 - 1)),
        (None, struct.pack(">QII", nbd.OPTION_MAGIC, Option.EXPORT_NAME, 1) + b"?"),
        ("rw", bytes(28)),
        ("rw", struct.pack(">IHHQQI", nbd.REQUEST_MAGIC, 0, Command.WRITE, 0, 0, 2**31)),
    ]:
        with Client(disk.path, name) as client:
            client.sock.sendall(data)
            assert client.is_dropped()
    wait_for(lambda: "dropped a client: it does not speak NBD" in disk.server.log())


def test_clients_that_are_silent_or_never_read_keep_nobody_out(disk, rig):
    with contextlib.ExitStack() as stack:
        silent = [stack.enter_context(Client(disk.path)) for _ in range(65)]
        assert silent[0].is_dropped()
        deaf = [stack.enter_context(Client(disk.path, "ro")) for _ in range(2)]
        for _ in range(50):
            deaf[0].submit(Command.READ, 0, 32 * MIB)
        stack.enter_context(Client(disk.path, "rw")).submit(Command.WRITE, 0, MIB, b"x" * 100)
        with Client(disk.path) as client:
            assert client.go("ro") == nbd.POLICY
            deaf[1].submit(Command.DISC)
            assert deaf[1].is_dropped()
            assert client.go("ro") == ACK
            assert client.request(Command.READ, 0, 512) == (0, bytes(512))
        rig.check_neighbour()
        disk.server.rpc("ferrule_export_remove", disk="EE_base", force=True)
        assert all(client.is_dropped() for client in silent + deaf)
    disk.add("ro", "ro")


def test_a_write_of_a_client_that_left_cannot_land_over_its_successors(disk):
    with Client(disk.path, "rw") as first:
        disk.inject("write", "pending", num=1)
        first.submit(Command.WRITE, 0, data=b"1" * 4096)
    wait_for(lambda: disk.clients() == 0)
    with Client(disk.path, "rw") as second:
        second.submit(Command.WRITE, 0, data=b"2" * 4096)
        assert select.select([second.sock], [], [], 0.1)[0] == []
        disk.inject("clear", "failure")
        assert second.reply() == (0, b"")
        assert second.request(Command.READ, 0, 4096) == (0, b"2" * 4096)


def test_a_client_that_neither_sends_nor_reads_keeps_no_writer_out(disk):
    with Client(disk.path, "rw") as deaf:
        disk.inject("write", "pending", num=1)
        deaf.submit(Command.WRITE, 0, data=b"1" * 4096)
        deaf.submit(Command.READ, 0, 16 * MIB)
        deaf.sock.shutdown(socket.SHUT_WR)
        wait_for(lambda: disk.clients() == 0)
        disk.inject("clear", "failure")
        with Client(disk.path, "rw") as writer:
            assert writer.request(Command.WRITE, 0, data=b"2" * 4096) == (0, b"")


@pytest.mark.slow
def test_a_handshake_times_out(disk):
    with Client(disk.path) as client:
        assert client.is_dropped()
    wait_for(lambda: "chose no export in 10 s" in disk.server.log())
