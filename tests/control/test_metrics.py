"""The numbers that the server tells: /metrics, bdev_get_iostat and the histogram calls."""

import base64
import contextlib
import errno
import json
import re
import socket
import struct
from pathlib import Path

import pytest

from harness.blk import Disk, Op
from harness.cli import refusal
from harness.metrics import fetch, promtool, reserved_port
from harness.server import TIMEOUT, wait_for
from harness.views import failure

LATENCIES = {f"{kind}_{op}_latency": 0 for kind in ("avg", "p99") for op in ("read", "write")}
ODD_NAME = b'a "b" \\ \n} caf\xc3\xa9 \xff'


@pytest.fixture
def port():
    with reserved_port() as port:
        yield port


@pytest.fixture
def server(serve, port):
    return serve(f"--metrics=127.0.0.1:{port}", "--disk=a=null:8T")


def scrape(port):
    lines = [line for line in fetch(port)[1].splitlines() if not line.startswith("#")]
    samples = dict(line.removeprefix("ferrule_").rsplit(" ", 1) for line in lines)
    assert len(samples) == len(lines)
    return samples


def test_a_pool_tells_its_space(server, port):
    server.rpc("ferrule_pool_create", name="p", source="ram:16M")
    server.rpc("ferrule_disk_add", disk='v=pool://p/a "b",size=2M,reserve')
    with Disk(server.socket("v")) as disk:
        disk.write(0, bytes([1]) * 512)
    samples = {key: float(value) for key, value in scrape(port).items()}
    size, used, reserved, free = (
        samples[f'pool_{key}_bytes{{pool="p"}}'] for key in ("size", "used", "reserved", "free")
    )
    assert (used, used + reserved, size - free) == (1 << 18, 2 << 20, 2 << 20)
    assert samples['volume_used_bytes{pool="p",volume="a \\"b\\""}'] == used
    assert (samples['pool_up{pool="p"}'], samples['pool_full{pool="p"}']) == (1, 0)


def counts(histogram):
    """Maps the end of each bucket that is not empty, in seconds, to its count."""
    raw, bits = base64.b64decode(histogram["histogram"]), histogram["granularity"]
    assert len(raw) // 8 == (histogram["max_range"] - histogram["min_range"] + 1) << bits
    found = {}
    for index, (count,) in enumerate(struct.iter_unpack("<Q", raw)):
        r, j = divmod(index, 1 << bits)
        end = 2 ** (r + bits - 1) + (j + 1) * 2 ** (r - 1) if r else j + 1
        found |= {end / histogram["tsc_rate"]: count} if count else {}
    return found


def slow_disk(server):
    """Its writes take 20 ms."""
    slow = LATENCIES | {"avg_write_latency": 20_000, "p99_write_latency": 20_000}
    server.rpc("bdev_delay_create", name="slow", base_bdev_name="a", **slow)
    server.rpc("vhost_create_blk_controller", ctrlr="slow", dev_name="slow")
    return Disk(server.socket("slow"))


def test_page_counts_requests_bytes_errors_and_latency(server, port):
    server.rpc("bdev_error_create", base_name="a")
    server.rpc("vhost_create_blk_controller", ctrlr="e", dev_name="EE_a")
    server.rpc("bdev_error_inject_error", name="EE_a", io_type="read", error_type="failure")
    server.rpc("bdev_error_inject_error", name="EE_a", io_type="flush", error_type="nomem")
    with slow_disk(server) as slow, Disk(server.socket("e")) as faulty:
        slow.write(0, bytes(4096))
        slow.write(0, bytes(512))
        faulty.wait(faulty.submit(Op.READ, 0, 512))
        faulty.flush()
        server.rpc("bdev_reset_iostat")
        samples = scrape(port)
    writes = '{bdev="slow",op="write"'
    assert samples[f"bdev_operations_total{writes}}}"] == "2"
    assert samples[f"bdev_bytes_total{writes}}}"] == "4608"
    assert samples[f'bdev_latency_seconds_bucket{writes},le="0.016777216"}}'] == "0"
    assert samples[f'bdev_latency_seconds_bucket{writes},le="17.179869184"}}'] == "2"
    assert float(samples[f"bdev_latency_seconds_sum{writes}}}"]) >= 0.04
    assert samples['bdev_errors_total{bdev="EE_a",op="read"}'] == "1"
    assert samples['bdev_size_bytes{bdev="a"}'] == str(8 << 40)
    assert samples['controller_connected{controller="e",bdev="EE_a"}'] == "1"
    assert all(value.isdigit() for name, value in samples.items() if "_seconds" not in name)
    assert any(int(v) for name, v in samples.items() if re.match('reactor_ticks.*"busy"', name))


@pytest.fixture
def odd_server(serve, workdir, port):
    """It has a bdev with an odd name, and a path to a port where nothing listens."""
    with socket.socket() as nobody:
        nobody.bind(("127.0.0.1", 0))
        disk = f"--disk=r=nvme+tcp://127.0.0.1:{nobody.getsockname()[1]}/nqn.2014-08.a:b"
        server = serve(f"--metrics=127.0.0.1:{port}", disk)
        name = json.dumps(ODD_NAME.decode("latin-1"), ensure_ascii=False).encode("latin-1")
        with server.connect() as client:
            params = b'{"num_blocks": 8, "block_size": 512, "name": ' + name + b"}"
            client.send(b'{"id": 1, "method": "bdev_null_create", "params": ' + params + b"}")
            assert "result" in client.receive()
        yield server


def test_labels_are_escaped_and_paths_show_their_state(odd_server, port):
    assert scrape(port)[r'bdev_size_bytes{bdev="a \"b\" \\ \n} café \\xff"}'] == "4096"

    def states():
        samples = scrape(port).items()
        return [n.split('"')[-2] for n, v in samples if "path_state" in n and v == "1"]

    wait_for(lambda: states() == ["reconnect_is_delayed"])


def test_promtool_accepts_the_page(odd_server, port):
    promtool("check", "metrics", text=fetch(port)[1])


def test_slow_clients_delay_neither_others_nor_shutdown(server, port):
    with contextlib.ExitStack() as stack:
        for sent in [b"", b"GET /met", b"GET /metrics HTTP/1.1\r\n\r\n" * 1000] * 3:
            client = stack.enter_context(socket.create_connection(("127.0.0.1", port), TIMEOUT))
            client.sendall(sent)
        assert fetch(port)[0] == 200
        assert fetch(port, "/")[0] == 404
        assert fetch(port, method="POST")[0] == 501
        assert fetch(port, "/metrics?" + "x" * 9000)[0] == 400
        server.stop()


def test_crowd_of_clients_takes_few_descriptors_and_is_outlived(server, port):
    def descriptors():
        return len(list(Path(f"/proc/{server.pid}/fd").iterdir()))

    before = descriptors()
    with contextlib.ExitStack() as stack:
        for _ in range(400):
            stack.enter_context(socket.create_connection(("127.0.0.1", port), TIMEOUT))
        wait_for(lambda: descriptors() > before + 100)
        server.rpc("bdev_get_bdevs")
        assert descriptors() < before + 150
    assert fetch(port)[0] == 200


def test_bad_or_taken_address_is_refused(server, port, workdir):
    for address in ("0", "127.0.0.1", "host:9100", "127.0.0.1:70000", "70000"):
        assert "such as 9100" in refusal(workdir, "--metrics", address, status=2)
    assert "in use" in refusal(workdir, "--metrics", f"127.0.0.1:{port}")


def test_iostat_resets_what_it_is_asked_to_and_counts_by_channel(server):
    def stats(**params):
        [bdev] = server.rpc("bdev_get_iostat", names=["slow"], **params)["bdevs"]
        return bdev["num_write_ops"], bdev["min_write_latency_ticks"] >= 20e6, bdev["io_error"]

    with slow_disk(server) as disk:
        disk.write(0, bytes(512))
        by_channel = server.rpc("bdev_get_iostat", name="slow", per_channel=True)
        [channel] = by_channel["channels"]
        [thread] = server.rpc("thread_get_stats")["threads"]
        assert (channel["thread_id"], channel["bytes_written"]) == (thread["id"], 512)
        assert failure(server, "bdev_get_iostat", per_channel=True).code == -errno.EINVAL
        assert stats(reset_mode="error") == stats(reset_mode="maxmin") == (1, True, {})
        assert stats() == (1, False, {})
        disk.write(0, bytes(512))
        assert stats(reset_mode="all") == (2, True, {})
        assert stats() == (0, False, {})
        disk.write(0, bytes(512))
    server.rpc("bdev_reset_iostat", name="slow")
    assert stats() == (0, False, {})


def test_histogram_counts_from_when_it_was_enabled(server):
    with slow_disk(server) as disk:
        disk.write(0, bytes(512))
        server.rpc("bdev_enable_histogram", name="slow", enable=True, opc="write")
        assert counts(server.rpc("bdev_get_histogram", name="slow")) == {}
        disk.write(0, bytes(512))
        disk.read(0, 512)
    [(end, count)] = counts(server.rpc("bdev_get_histogram", name="slow")).items()
    assert (end >= 0.02, count) == (True, 1)
    server.rpc("bdev_enable_histogram", name="slow", enable=False)
    assert sum(counts(server.rpc("bdev_get_histogram", name="slow")).values()) == 3
    assert sum(counts(server.rpc("bdev_get_histogram", name="slow", opc="read")).values()) == 1
