"""The RPC socket: framing, limits, errors, and the methods."""

import contextlib
import errno
import json
import os
import random
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.blk import Disk, Op
from harness.server import TIMEOUT, RpcError, wait_for

SMALL = {"num_blocks": 2048, "block_size": 512}
LATENCIES = {f"{kind}_{op}_latency": 1 for kind in ("avg", "p99") for op in ("read", "write")}


@pytest.fixture
def server(serve):
    return serve()


def failure(server, method, /, **params):
    with pytest.raises(RpcError) as caught:
        server.rpc(method, **params)
    return caught.value


def names(server):
    return [bdev["name"] for bdev in server.rpc("bdev_get_bdevs")]


def version_request(identifier):
    return {"jsonrpc": "2.0", "id": identifier, "method": "spdk_get_version"}


@pytest.mark.parametrize("seed", range(3))
def test_requests_may_be_cut_anywhere_and_the_client_half_closed(server, seed):
    rng = random.Random(seed)
    ids = [rng.choice([i, i + 0.5, f'é}}"\\{i}']) for i in range(50)]
    stream = "".join(
        json.dumps(version_request(i), indent=rng.choice([None, 2]), ensure_ascii=False)
        + rng.choice(["", "\r\n"])
        for i in ids
    ).encode()
    with server.connect() as client:
        while stream:
            length = rng.randint(1, 150)
            client.send(stream[:length])
            stream = stream[length:]
        client.sock.shutdown(socket.SHUT_WR)
        assert [reply["id"] for reply in iter(client.receive, None)] == ids


def test_batches_and_notifications(server):
    with server.connect() as client:
        client.send({"method": "bdev_malloc_create", "params": SMALL})
        client.send([{"method": "bdev_malloc_create", "params": SMALL, "id": None}])
        client.send([version_request(1), {"method": "bdev_get_bdevs"}, 5, {"method": "nothing"}])
        replies = [(r["id"], r.get("error", {}).get("code")) for r in client.receive()]
    assert replies == [(1, None), (None, -32600), (None, -32601)]
    assert names(server) == ["Malloc0", "Malloc1"]


def test_bad_envelope_is_refused_and_the_connection_kept(server):
    with server.connect() as client:
        for request in [
            b"[]",
            b"null ",
            b'{"id": 1}',
            b'{"id": [], "method": "spdk_get_version"}',
            b'{"id": 1, "method": "spdk_get_version", "jsonrpc": "1.0"}',
            b'{"id": 1, "method": "spdk_get_version", "parms": {}}',
            b'{"id": 1, "method": "bdev_get_bdevs", "params": {"name": "a", "name": "b"}}',
        ]:
            client.send(request)
            assert client.receive()["error"]["code"] == -32600, request
        assert client.call("spdk_get_version")["fields"]["major"] >= 0


def test_bad_json_and_requests_past_the_limits_end_the_connection(server):
    for request, words in [
        (b"{oops}", "not valid JSON"),
        (b"\0", "not valid JSON"),
        (b'{"method": ', "ends early"),
        (b"[" * 33, "nested more than 32"),
        (b'["' + b"x" * (256 << 10), "over 256 KiB"),
    ]:
        with server.connect() as client:
            with contextlib.suppress(ConnectionError):
                client.send(request)
                client.sock.shutdown(socket.SHUT_WR)
            error = client.receive()["error"]
            assert (error["code"], words in error["message"]) == (-32700, True), error
            assert client.receive() is None


def test_size_limit_counts_each_request_alone(server):
    with server.connect() as client:
        for _ in range(3):
            assert client.call("bdev_set_options", padding="x" * (250 << 10)) is True


def test_connection_past_the_limit_is_told_so(server):
    def admitted():
        client = stack.enter_context(server.connect())
        with contextlib.suppress(RpcError, ConnectionError):
            return client.call("spdk_get_version")

    with contextlib.ExitStack() as stack:
        for _ in range(64):
            wait_for(admitted)
        with server.connect() as extra:
            assert "limit of 64" in extra.receive()["error"]["message"]
        stack.close()
        wait_for(admitted)


def test_deaf_silent_and_waiting_clients_delay_neither_others_nor_shutdown(server):
    with server.connect() as deaf, server.connect() as silent, server.connect() as waiting:
        deaf.send([{"id": 1, "method": "rpc_describe_methods"}] * 500)
        silent.send(b'{"method": ')
        waiting.send(
            {"id": 1, "method": "bdev_get_bdevs", "params": {"name": "x", "timeout": 10**9}}
        )
        assert deaf.sock.recv(1) == b"["
        assert names(server) == []
        server.stop()


def test_get_bdevs_waits_for_a_bdev(server):
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(server.rpc, "bdev_get_bdevs", name="late", timeout=TIMEOUT * 1000)
        server.rpc("bdev_null_create", name="late", **SMALL)
        assert waiting.result()[0]["name"] == "late"


def test_bad_parameters_are_explained_in_the_message(server):
    for params, words in [
        ({"nmae": "a"}, 'unknown key "nmae"; did you mean "name"?'),
        ({"colour": 1}, "the known ones are name, num_blocks"),
        ({"block_size": None}, '"block_size" is missing'),
        ({"block_size": 1 << 32}, "from 0 to 4294967295"),
        ({"num_blocks": -1}, "not -1"),
        ({"num_blocks": (1 << 64) - 1}, "whole number"),
        ({"num_blocks": 1.5}, "whole number"),
        ({"num_blocks": 1e30}, "whole number"),
        ({"name": "a\0b"}, "must be a string"),
        ({"uuid": "1234"}, "a UUID"),
        ({"md_size": 8}, "block metadata"),
        ({"dif_type": 1}, "DIF"),
    ]:
        error = failure(server, "bdev_malloc_create", **SMALL | params)
        assert (error.code, words in error.message) == (-32603, True), error
    # Newer versions of json-c refuse a number of over 64 bits themselves.
    assert (
        "number" in failure(server, "bdev_malloc_create", **SMALL | {"num_blocks": 1 << 70}).message
    )
    assert failure(server, "vhost_delete_controller").code == -32602
    assert names(server) == []


def test_failures_keep_spdks_code_and_text_and_explain_in_data(serve):
    server = serve("--disk=a=ram:1M")
    file = {"name": "f", "filename": "gone"}
    for method, params, code, number, words in [
        ("bdev_get_bdevs", {"name": "gone"}, -19, errno.ENODEV, "gone"),
        ("bdev_null_delete", {"name": "a"}, -19, errno.ENODEV, "no null bdev named a"),
        ("bdev_malloc_create", {"name": "a", **SMALL}, -17, errno.EEXIST, "taken"),
        ("bdev_aio_create", file, -2, errno.ENOENT, "gone"),
        ("bdev_uring_create", file, -32603, errno.ENOENT, "gone"),
        ("vhost_create_blk_controller", {"ctrlr": "a", "dev_name": "a"}, -32602, 17, "taken"),
        ("vhost_create_blk_controller", {"ctrlr": "b", "dev_name": "gone"}, -32602, 19, "gone"),
        ("vhost_delete_controller", {"ctrlr": "gone"}, -32602, errno.ENODEV, "gone"),
        ("vhost_get_controllers", {"name": "gone"}, -32603, errno.ENODEV, "gone"),
    ]:
        error = failure(server, method, **params)
        assert (error.code, error.message, words in error.data) == (code, os.strerror(number), True)
    error = failure(server, "bdev_get_bdev")
    assert (error.code, error.message) == (-32601, "Method not found")
    assert "bdev_get_bdevs" in error.data


def test_reply_is_utf8_whatever_a_path_holds(serve, workdir):
    name = os.fsdecode(b"\xc3\xa9-\xe9.img")
    (workdir / name).write_bytes(bytes(4096))
    (bdev,) = serve(f"--disk=a={name}").rpc("bdev_get_bdevs")
    assert bdev["driver_specific"]["aio"]["filename"] == "é-?.img"


def test_memory_bdevs_are_created_resized_and_deleted(server):
    uuid = "0b5e8f0a-52c1-4a6e-9d53-7f1c2ab4e690"
    switches = {"md_interleave": False, "dif_is_head_of_md": False, "md_size": 0}
    assert server.rpc("bdev_null_create", name="Malloc0", uuid=uuid.upper(), **SMALL) == "Malloc0"
    assert server.rpc("bdev_malloc_create", **SMALL, **switches) == "Malloc1"
    server.rpc("bdev_null_resize", name="Malloc0", new_size=4)
    assert failure(server, "bdev_null_resize", name="Malloc0", new_size=1).code == -errno.EINVAL
    (bdev,) = server.rpc("bdev_get_bdevs", name=uuid)
    assert (bdev["aliases"], bdev["product_name"]) == ([uuid], "Null disk")
    assert bdev["num_blocks"] == bdev["driver_specific"]["null"]["num_blocks"] == 8192
    server.rpc("bdev_null_delete", name=uuid)
    server.rpc("bdev_malloc_delete", name="Malloc1")
    assert names(server) == []


@pytest.mark.parametrize("engine", ["aio", "uring"])
def test_file_bdevs_are_created_rescanned_and_deleted(server, workdir, engine):
    (workdir / "vm.img").write_bytes(bytes(4096))
    assert server.rpc(f"bdev_{engine}_create", name="f", filename="vm.img") == "f"
    os.truncate(workdir / "vm.img", 8192)
    server.rpc(f"bdev_{engine}_rescan", name="f")
    assert server.rpc("bdev_get_bdevs")[0]["num_blocks"] == 16
    server.rpc(f"bdev_{engine}_delete", name="f")
    assert names(server) == []


def test_layers_wait_for_their_base_and_come_back_with_it(server):
    assert server.rpc("bdev_delay_create", name="d", base_bdev_name="EE_b", **LATENCIES) == "d"
    assert server.rpc("bdev_error_create", base_name="b") is True
    assert names(server) == []
    server.rpc("bdev_malloc_create", name="b", **SMALL)
    assert [b["claimed"] for b in server.rpc("bdev_get_bdevs")] == [True, True, False]
    server.rpc(
        "bdev_delay_update_latency", delay_bdev_name="d", latency_type="p99_read", latency_us=7
    )
    before = server.rpc("bdev_get_bdevs", name="d")
    assert before[0]["driver_specific"]["delay"]["p99_read_latency"] == 7
    server.rpc("bdev_malloc_delete", name="b")
    assert names(server) == []
    server.rpc("bdev_malloc_create", name="b", **SMALL)
    assert server.rpc("bdev_get_bdevs", name="d") == before
    server.rpc("bdev_malloc_delete", name="b")
    server.rpc("bdev_delay_delete", name="d")
    server.rpc("bdev_malloc_create", name="b", **SMALL)
    assert names(server) == ["b", "EE_b"]


def test_racing_creates_and_deletes_leave_names_and_bdevs_in_step(server):
    calls = [
        ("bdev_null_create", {"name": "b", **SMALL}),
        ("bdev_error_create", {"base_name": "b"}),
        ("bdev_error_delete", {"name": "EE_b"}),
        ("bdev_null_delete", {"name": "b"}),
        ("bdev_get_bdevs", {}),
    ]

    def attempt(sequence):
        with server.connect() as client:
            for method, params in sequence:
                try:
                    client.call(method, **params)
                except RpcError as error:
                    if -error.code not in (errno.EEXIST, errno.ENODEV, errno.EBUSY):
                        raise

    with ThreadPoolExecutor() as pool:
        list(pool.map(attempt, [random.Random(seed).choices(calls, k=200) for seed in range(4)]))
    attempt(calls[2:])
    assert names(server) == []
    attempt(calls[:2])
    assert names(server) == ["b", "EE_b"]


def test_controller_shows_its_session_and_traffic_and_is_deleted_once_free(serve):
    server = serve("--disk=a=ram:1M")
    with Disk(server.socket("a")) as disk:
        disk.finish(disk.submit(Op.WRITE, 0, bytes(1024)))
        disk.finish(disk.submit(Op.READ, 0, 512))
        (controller,) = server.rpc("vhost_get_controllers", name="a")
        assert controller["socket"] == str(server.socket("a"))
        assert controller["sessions"][0]["started"]
        error = failure(server, "vhost_delete_controller", ctrlr="a")
        assert error.message == "Device or resource busy"
    stats = server.rpc("bdev_get_iostat", names=["a"], per_channel=False)
    assert stats["tick_rate"] == 10**9
    counts = [stats["bdevs"][0][key] for key in ("bytes_written", "bytes_read", "num_read_ops")]
    assert counts == [1024, 512, 1]

    def deleted():
        with contextlib.suppress(RpcError):
            return server.rpc("vhost_delete_controller", ctrlr="a")

    wait_for(deleted)
    assert not server.socket("a").exists()


def test_kill_instance_replies_and_then_exits(server):
    assert server.rpc("log_set_level", level="debug") is True
    assert server.rpc("spdk_kill_instance", sig_name="SIGTERM") is True
    assert server.process.wait(TIMEOUT) == 0
