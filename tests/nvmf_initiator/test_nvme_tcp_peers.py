"""What the TCP transport says of peers that are no working target. Real ones need guest-tests/."""

import socket
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.server import TIMEOUT, RpcError, wait_for

NQN = "nqn.2014-08.org.example:disk"


def greeting(digests=0, max_h2c_data=4096):
    return struct.pack("<BBBBIHBBI112x", 1, 0, 128, 0, 128, 0, 0, digests, max_h2c_data)


def attach(server, port, **params):
    where = {"trtype": "TCP", "traddr": "127.0.0.1", "trsvcid": str(port), "subnqn": NQN}
    return server.rpc("bdev_nvme_attach_controller", name="r", **where | params)


def answer_once(listener, replies):
    """Sends a reply for each message, then waits for the end. None closes the connection."""
    with listener.accept()[0] as connection:
        for reply in replies:
            connection.recv(4096)
            if reply is None:
                return
            connection.sendall(reply)
        with pytest.raises(ConnectionResetError):  # a reset, so that nothing unsent outlives it
            while connection.recv(4096):
                pass


RESPONSE = struct.pack("<BBBBI12xHH", 5, 0, 24, 0, 24, 0x0777, 0)
PEERS = {
    "closes": ([None], {}, "closed before any answer"),
    "silent": ([], {}, "open but silent"),
    "http": ([b"HTTP/1.1 400 Bad Request\r\n\r\n"], {}, "no NVMe/TCP target"),
    "no-digests": ([greeting()], {"ddgst": True}, r"data digest \(ddgst\)"),
    "tiny-pdus": ([greeting(max_h2c_data=0)], {}, "MAXH2CDATA 0"),
    "wrong-id": ([greeting(), RESPONSE], {}, "0x777, which is not in flight"),
    "garbage": ([greeting(), b"\xff" * 64], {}, "malformed PDU"),
    "goes-away": ([greeting(), None], {}, "closed the connection"),
}


@pytest.mark.parametrize("peer", PEERS)
def test_bad_peer_fails_the_attach_with_its_cause(serve, peer):
    replies, params, words = PEERS[peer]
    server = serve()
    if not replies:
        server.rpc("bdev_nvme_set_options", tcp_connect_timeout_ms=200)
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        listener.settimeout(TIMEOUT)
        played = pool.submit(answer_once, listener, replies)
        with pytest.raises(RpcError, match=words):
            attach(server, listener.getsockname()[1], **params)
        played.result()
    assert server.rpc("bdev_nvme_get_controllers") == []


def test_packets_carry_the_type_of_service(serve):
    save_syn, saved_syn = 27, 28  # Linux's socket options, which Python does not name
    server = serve()
    server.rpc("bdev_nvme_set_options", transport_tos=104)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(TIMEOUT)
        listener.setsockopt(socket.IPPROTO_TCP, save_syn, 1)
        where = {"trtype": "tcp", "traddr": "127.0.0.1", "trsvcid": str(listener.getsockname()[1])}
        server.rpc("bdev_nvme_start_discovery", name="d", **where)
        with listener.accept()[0] as connection:
            assert connection.getsockopt(socket.IPPROTO_TCP, saved_syn, 256)[1] == 104


def test_closed_port_is_named(serve):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1]
        with pytest.raises(RpcError, match=f"{port}.*Connection refused"):
            attach(serve(), port)


def test_connection_comes_from_hostaddr_and_a_silent_peer_delays_no_other_call(serve):
    server = serve()
    with socket.create_server(("127.0.0.1", 0)) as listener, server.connect() as client:
        listener.settimeout(TIMEOUT)
        params = {"name": "r", "trtype": "tcp", "subnqn": NQN, "hostaddr": "127.0.0.2"}
        params |= {"traddr": "127.0.0.1", "trsvcid": str(listener.getsockname()[1])}
        params["fabrics_connect_timeout_us"] = 3600 * 10**6
        client.send(
            {"jsonrpc": "2.0", "id": 1, "method": "bdev_nvme_attach_controller", "params": params}
        )
        connection, (source, _) = listener.accept()
        with connection:
            assert source == "127.0.0.2"
            assert server.rpc("bdev_get_bdevs") == []
            server.rpc("bdev_null_create", name="other", num_blocks=8, block_size=512)
        assert "closed before any answer" in client.receive()["error"]["data"]


def test_attach_that_waits_for_a_silent_peer_does_not_delay_the_stop(serve):
    server = serve()
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        listener.settimeout(TIMEOUT)
        port = listener.getsockname()[1]
        call = pool.submit(attach, server, port, fabrics_connect_timeout_us=3600 * 10**6)
        with listener.accept()[0]:
            server.stop()
        with pytest.raises(RpcError, match="the server is stopping"):
            call.result()


def play_impostor(connection):
    """Asks for authentication, takes any answer to its challenge, and gives no proof of its own."""
    stream = connection.makefile("rb")

    def receive():
        common = stream.read(8)
        return common + stream.read(struct.unpack("<4xI", common)[0] - 8)

    def answer(command, result=0, data=b""):
        [cid] = struct.unpack_from("<H", command, 10)
        if data:
            header = struct.pack("<BBBBIH6xI4x", 7, 4, 24, 24, 24 + len(data), cid, len(data))
            connection.sendall(header + data)
        connection.sendall(struct.pack("<BBBBIQ4xHH", 5, 0, 24, 0, 24, result, cid, 0))

    with stream:
        receive()
        connection.sendall(greeting())
        answer(receive(), result=1 << 17 | 1)
        answer(negotiate := receive())
        rest = bytes(2) + negotiate[76:78] + bytes([32, 0])  # the transaction, and a hash's size
        answer(receive(), data=b"\1\1" + rest + b"\1" + bytes(39))  # Challenge: SHA-256, no DH
        answer(receive())
        answer(receive(), data=b"\1\3" + rest + bytes(40))  # Success1
        answer(receive())


def test_discovery_service_that_authenticates_must_prove_itself_too(serve, workdir):
    server, key = serve(), workdir / "key"
    key.touch(0o600)
    key.write_text("DHHC-1:00:ia6zGodOr4SEG0Zzaw398rpY0wqipUWj4jWjUh4HWUz6aQ2n:")
    server.rpc("keyring_file_add_key", name="k", path=str(key))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(TIMEOUT)
        where = {"trtype": "tcp", "traddr": "127.0.0.1", "trsvcid": str(listener.getsockname()[1])}
        server.rpc(
            "bdev_nvme_start_discovery", name="d", dhchap_key="k", dhchap_ctrlr_key="k", **where
        )
        with listener.accept()[0] as connection:
            play_impostor(connection)
            wait_for(lambda: "does not prove that it has controller key k" in server.log())
