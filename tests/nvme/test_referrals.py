"""Referrals, among scripted discovery services on loopback."""

import contextlib
import socket
import socketserver
import struct
import threading

import pytest

from harness.server import wait_for

DISCOVERY = "nqn.2014-08.org.nvmexpress.discovery"
READY, SHUT_DOWN = 1, 8


def record(port, nqn=DISCOVERY):
    subtype = 1 if nqn == DISCOVERY else 2
    fields = str(port).encode(), nqn.encode(), b"127.0.0.1"
    return struct.pack("<BBB29x32s192x256s256s256x", 3, 1, subtype, *fields)


class Connection(socketserver.StreamRequestHandler):
    def receive(self):
        common = self.rfile.read(8)
        return common and self.rfile.read(struct.unpack("<4xI", common)[0] - 8)

    def answer(self, cid, result=0, data=b""):
        header = struct.pack("<BBBBIH6xI4x", 7, 4, 24, 24, 24 + len(data), cid, len(data))
        response = struct.pack("<BBBBIQ4xHH", 5, 0, 24, 0, 24, result, cid, 0)
        self.wfile.write((header + data if data else b"") + response)

    def run(self, command):
        opcode, cid, fctype, size, offset = struct.unpack_from("<BxHB27xI8xI", command)
        if opcode == 0x7F and fctype == 4:  # Property Get: CAP, VS or CSTS
            return self.answer(cid, {0: 0x3C00001F, 8: 0x10300, 28: READY | SHUT_DOWN}[offset])
        if opcode == 6:
            identity = bytearray(size)
            identity[95], identity[536] = 0x80, 1  # it raises events, and takes SGLs
            return self.answer(cid, data=bytes(identity))
        if opcode == 2:
            records = self.server.records
            log = struct.pack("<QQ1008x", 0, len(records)) + b"".join(records)
            return self.answer(cid, data=log.ljust(size, b"\0")[:size])
        if opcode == 0xC:
            return self.server.listeners.append(lambda: self.answer(cid, 0x70F002))
        return self.answer(cid)

    def handle(self):
        self.server.connections += 1
        with contextlib.suppress(ConnectionError):
            self.receive()
            self.wfile.write(struct.pack("<BBBBIHBBI112x", 1, 0, 128, 0, 128, 0, 0, 0, 4096))
            while command := self.receive():
                self.run(command)


class Service(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Connection)
        self.port, self.records, self.listeners, self.connections = (
            self.server_address[1],
            [],
            [],
            0,
        )
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def change(self, records):
        self.records = records
        wait_for(lambda: self.listeners, "a request for events").pop()()


@pytest.fixture
def chain():
    """Three services in a ring of referrals. Each lists one subsystem, at a port that refuses."""
    with contextlib.ExitStack() as stack:
        closed = stack.enter_context(socket.socket())
        closed.bind(("127.0.0.1", 0))
        down = closed.getsockname()[1]
        services = [stack.enter_context(Service()) for _ in range(3)]
        for i, service in enumerate(services):
            stack.callback(service.shutdown)
            onward = services[(i + 1) % 3].port
            service.records = [record(down, f"nqn.a:{i}"), record(down), record(onward)]
        yield services


def discover(server, service, **params):
    where = {"trtype": "tcp", "traddr": "127.0.0.1", "trsvcid": str(service.port)}
    server.rpc("bdev_nvme_set_options", keep_alive_timeout_ms=600_000)
    server.rpc("bdev_nvme_start_discovery", name="d", wait_for_attach=True, **where, **params)


def found(server):
    controllers = server.rpc("bdev_nvme_get_controllers")
    return {c["name"]: path["trid"]["subnqn"] for c in controllers for path in c["ctrlrs"]}


def test_referral_is_not_followed_unless_asked(serve, chain):
    server = serve()
    discover(server, chain[0])
    assert (found(server), chain[1].connections) == ({"d0": "nqn.a:0"}, 0)


@pytest.mark.parametrize("persistent", [True, False])
def test_referrals_are_followed_once_each_and_a_dead_one_delays_nothing(serve, chain, persistent):
    server = serve()
    discover(server, chain[0], follow_referrals=True, persistent=persistent)
    assert found(server) == {f"d{i}": f"nqn.a:{i}" for i in range(3)}
    assert [service.connections for service in chain] == [1, 1, 1]
    server.rpc("bdev_nvme_stop_discovery", name="d")
    assert found(server) == {}


def test_what_a_referral_led_to_goes_and_comes_with_it(serve, chain):
    server, records = serve(), chain[0].records
    discover(server, chain[0], follow_referrals=True)
    chain[2].change(chain[2].records[1:])
    wait_for(lambda: list(found(server)) == ["d0", "d1"], "the last service's change")
    chain[0].change(records[:1])
    wait_for(lambda: list(found(server)) == ["d0"], "the referral to go")
    chain[0].change(records)
    wait_for(lambda: found(server).get("d1") == "nqn.a:1", "the same name again")
