"""Clients stay connected when a new server takes over."""

import random
import struct

import pytest

from harness import nbd_client as nbd
from harness import takeover
from harness.memory import KIB, MIB
from harness.nbd_client import Client, Command
from harness.state import image


@pytest.fixture
def server(serve, workdir):
    server = serve()
    server.rpc("ferrule_disk_add", disk=f"vm={image(workdir / 'a.img', 4 * MIB)},no-socket")
    server.rpc("ferrule_export_add", disk="vm", url="nbd+unix:///?socket=nbd,writable")
    return server


class Writer:
    """Keeps several writes under way, and checks each."""

    def __init__(self, client):
        self.client, self.rng = client, random.Random(1)

    def run(self, count):
        writes = {
            at * 512 * KIB: self.rng.randbytes(512 * self.rng.choice([1, 600])) for at in range(4)
        }
        for offset, data in writes.items():
            self.client.submit(Command.WRITE, offset, data=data)
        assert [self.client.reply() for _ in writes] == [(0, b"")] * len(writes)
        for offset, data in writes.items():
            assert self.client.request(Command.READ, offset, len(data)) == (0, data)


def test_nbd_clients_go_on(server):
    path = server.socket("nbd")
    header = struct.pack(">IHHQQI", nbd.REQUEST_MAGIC, 0, Command.STATUS, 0, 3 * MIB, MIB)
    with (
        Client(path, "", structured=False) as busy,
        Client(path, "", contexts=["base:allocation"]) as slow,
        takeover.running(Writer(busy)),
    ):
        slow.sock.sendall(header[:10])
        link = takeover.Link(server)
        link.hold("accepted")
        link.successor.kill()
        link.successor.wait()
        link.close()
        for _ in range(2):
            server.take_over()
        slow.sock.sendall(header[10:])
        assert slow.reply() == (0, struct.pack(">II", MIB, 3))
        assert server.rpc("ferrule_get_exports")[0]["clients"] == 2


def test_client_that_stays_inside_a_request_is_dropped(server):
    with Client(server.socket("nbd"), "") as client:
        client.submit(Command.WRITE, 0, MIB, b"x" * 512 * KIB)
        server.take_over()
        assert client.is_dropped()
    with Client(server.socket("nbd"), "") as client:
        assert client.request(Command.READ, MIB, 512) == (0, bytes(512))
