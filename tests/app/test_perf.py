"""ferrule-perf on bdevs, and as a client of Ferrule and of qemu-storage-daemon."""

import contextlib
import json
import os
import signal
import socket
import subprocess

import pytest

from harness.server import BUILD, TIMEOUT, wait_for

MIB = 1 << 20


@contextlib.contextmanager
def started(*command):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(list(map(str, command)), **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def start(*args):
    return started(BUILD / "app" / "ferrule-perf", *args)


def ended(process, status):
    output, errors = process.communicate(timeout=TIMEOUT)
    assert process.returncode == status, errors
    return output, errors


def measure(*args):
    with start("--json", *args) as process:
        return json.loads(ended(process, 0)[0])


def failure(*args, status=1):
    with start(*args) as process:
        output, errors = ended(process, status)
    assert not output
    return errors


def wait_for_io(process):
    while float(process.stderr.readline().split(" IOPS")[0].split()[-1]) == 0:
        pass


def faulty_config(directory, **fault):
    calls = {
        "bdev_malloc_create": {"name": "ram", "num_blocks": 8192, "block_size": 512},
        "bdev_error_create": {"base_name": "ram"},
        "bdev_error_inject_error": {"name": "EE_ram", **fault},
    }
    config = [{"method": method, "params": params} for method, params in calls.items()]
    path = directory / "config.json"
    path.write_text(json.dumps({"subsystems": [{"subsystem": "bdev", "config": config}]}))
    return ["-c", path, "-T", "EE_ram"]


@pytest.fixture
def image(workdir):
    path = workdir / "disk.img"
    path.write_bytes(bytes(4 * MIB))
    return path


@pytest.fixture
def daemon(workdir, image):
    """qemu-storage-daemon, serving `image` on the socket `disk` with two queues."""
    export = f"vhost-user-blk,id=e,node-name=n,addr.type=unix,addr.path={workdir}/disk"
    with started(
        "qemu-storage-daemon",
        *("--blockdev", f"file,node-name=n,filename={image}"),
        *("--export", f"{export},writable=on,num-queues=2"),
        *("--pidfile", workdir / "pid"),
    ) as process:
        wait_for((workdir / "pid").exists, "qemu-storage-daemon to start")
        yield process


def test_results_add_up():
    disks = ["--disk", "a=null:1G", "--disk", "ram:4M"]
    result = measure(*disks, "-w", "randrw", "-M", 70, "--queues", 2, "--ios", 5000)
    total, latency = result["total"], result["total"]["latency_ns"]
    assert [target["name"] for target in result["targets"]] == ["a", "disk1"]
    assert total["reads"] + total["writes"] == 20000
    assert total["reads"] == pytest.approx(14000, abs=400)
    assert sum(count for _, count in result["histogram_ns"]) == 20000
    assert total["mib_per_second"] == pytest.approx(total["iops"] / 256)
    ordered = [latency[key] for key in ("min", "p50", "p90", "p99", "p99.9", "p99.99", "max")]
    assert ordered == sorted(ordered)
    assert latency["min"] <= latency["mean"] <= latency["max"]


def test_a_ram_disk_s_latency_in_the_server_includes_the_copy(serve):
    server = serve("--disk", "vm=ram:4M")
    measure(server.socket("vm"), "-w", "write", "-o", "128k", "-q", 1, "--ios", 200)
    [stats] = server.rpc("bdev_get_iostat")["bdevs"]
    assert stats["min_write_latency_ticks"] > 1000  # or one core would copy 128 GB a second


def test_the_table_has_a_row_for_each_target_and_a_total():
    with start("--disk", "null:1G", "--disk", "null:1G", "-t", 0.02, "--warmup", 0.01) as process:
        rows = ended(process, 0)[0].splitlines()[1:]
    assert [row.split()[-1] for row in rows] == ["target", "disk0", "disk1", "total"]


def test_a_file_is_written_only_when_the_pattern_says_so(image):
    measure("--disk", image, "--ios", 200)
    assert image.read_bytes() == bytes(4 * MIB)
    measure("--disk", image, "-w", "write", "-o", "64k", "--ios", 16)
    data = image.read_bytes()
    assert all(any(data[at : at + 512]) for at in range(0, MIB, 512))
    assert data[MIB:] == bytes(3 * MIB)


def test_the_offered_rate_is_not_exceeded():
    total = measure("--disk", "null:1G", "--rate", 1000, "--ios", 101)["total"]
    assert total["reads"] == 101
    assert total["seconds"] >= 0.1


@pytest.mark.parametrize("size", ["128k", "132k", "16M"])
def test_verification_passes_however_crowded_the_disk(size):
    load = ["-w", "verify", "-q", 16, "--queues", 2, "--ios", 2000]
    total = measure("--disk", f"ram:{size}", *load)["total"]
    assert total["verified_reads"] >= total["writes"] > 500


@pytest.mark.parametrize("io_type", ["read", "write"])
def test_verification_catches_one_flipped_bit(workdir, io_type):
    fault = {"error_type": "corrupt_data", "corrupt_offset": 3000, "corrupt_value": 1}
    errors = failure(*faulty_config(workdir, io_type=io_type, **fault), "-w", "verify", "--ios", 99)
    assert "EE_ram: verification failed at byte" in errors
    assert int(errors.split("at byte ")[1].split(":")[0]) % 4096 == 3000


def test_verification_catches_a_disk_that_keeps_nothing():
    assert "verification failed" in failure("--disk", "null:1M", "-w", "verify", "--ios", 1)


@pytest.mark.parametrize(
    ("error_type", "message"),
    [("failure", "failed: Input/output error"), ("pending", "requests completed in 0.2 s")],
)
def test_a_failed_or_lost_request_ends_the_run(workdir, error_type, message):
    config = faulty_config(workdir, io_type="read", error_type=error_type)
    assert message in failure(*config, "--ios", 100, "-k", 0.2)


def test_ctrl_c_gives_the_results_so_far():
    with start("--disk", "null:1G", "-t", 1000, "-S", 0.01, "--json") as process:
        wait_for_io(process)
        process.send_signal(signal.SIGINT)
        result = json.loads(ended(process, 130)[0])
    assert result["interrupted"]
    assert result["total"]["iops"] > 0


@pytest.mark.parametrize(
    ("args", "status", "message"),
    [
        ("", 2, "no target"),
        ("--disk null:1M --depht 3", 2, "--depht: unknown option"),
        ("--disk null:1M -q 0", 2, "--depth 0: give a whole number"),
        ("--disk null:1M -t nan", 2, "--time nan"),
        ("--disk null:1M -o 1000", 2, "multiple of 512"),
        ("--disk null:1M -w trim", 2, "--pattern trim"),
        ("--disk null:1M -M 50", 2, "-M does not apply to randread"),
        ("--disk null:1M -o 2M", 1, "lower -o"),
        ("--disk null:1M -T other", 1, "other: no such bdev"),
    ],
)
def test_bad_input_gets_one_line(args, status, message):
    (line,) = failure(*args.split(), status=status).splitlines()
    assert message in line


def test_a_path_that_is_no_server_is_explained(workdir, image):
    assert "--disk" in failure(image)
    assert "No such file" in failure(workdir / "missing")
    with socket.socket(socket.AF_UNIX) as silent:
        silent.bind(str(workdir / "silent"))
        silent.listen()
        assert "no answer in 0.1 s" in failure(workdir / "silent", "-k", 0.1)


@pytest.mark.parametrize("mode", [[], ["--interrupts"]])
def test_it_verifies_through_qemu_storage_daemon(workdir, image, daemon, mode):
    total = measure(workdir / "disk", *mode, "-w", "verify", "--queues", 2, "--ios", 600)["total"]
    assert total["verified_reads"] >= total["writes"] > 0
    data = image.read_bytes()
    stamps = {at: int.from_bytes(data[at : at + 8], "little") for at in range(0, len(data), 512)}
    written = {at for at, stamp in stamps.items() if stamp}
    assert written
    assert all(stamps[at] == at for at in written)


def test_too_many_queues_are_refused(workdir, daemon):
    assert "offers 2 queue(s)" in failure(workdir / "disk", "--queues", 3)


@pytest.mark.parametrize(
    ("fate", "timeout", "message"),
    [(signal.SIGKILL, TIMEOUT, "closed the connection"), (signal.SIGSTOP, 1, "raise -k")],
)
def test_a_server_that_dies_or_hangs_ends_the_run(workdir, daemon, fate, timeout, message):
    with start(workdir / "disk", "-t", 1000, "-S", 0.01, "-k", timeout) as process:
        wait_for_io(process)
        os.kill(daemon.pid, fate)
        assert message in ended(process, 1)[1]


@pytest.mark.parametrize("mode", [[], ["--interrupts"]])
def test_it_verifies_two_disks_of_ferrule(serve, mode):
    server = serve("--disk", "a=ram:8M", "--disk", "b=ram:8M")
    load = ["-w", "verify", "-q", 300, "--queues", 2, "--ios", 2000]
    for target in measure(server.socket("a"), server.socket("b"), *mode, *load)["targets"]:
        assert target["reads"] + target["writes"] == 4000
        assert target["verified_reads"] >= target["writes"] > 0


def test_discards_reach_the_disk_between_writes(serve):
    server = serve("--disk=a=ram:8M")
    total = measure(
        server.socket("a"), "-w", "discard", "-o", "1M", "-q", 4, "--ios", 20, "--interrupts"
    )["total"]
    [counted] = server.rpc("bdev_get_iostat")["bdevs"]
    assert counted["bytes_unmapped"] == total["discards"] * MIB > 0
    assert counted["bytes_written"] == total["writes"] * MIB > 0
    assert "sockets alone" in failure("--disk", "null:1M", "-w", "discard", status=2)
