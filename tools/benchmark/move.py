"""How fast an idle disk is moved, beside qemu-img, and what a move costs a busy one."""

import contextlib
import json
import os
import socket
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from benchmark.measure import MIB, Bench
from benchmark.process import BenchError, pinned
from benchmark.servers import FOREVER_SECONDS, Instance
from benchmark.stats import Figure, Spread, spread
from benchmark.workloads import Workload

MOVE = Workload("move", "a disk moved between two files, beside qemu-img", "aio", 1)
IMAGE_BYTES = 512 * MIB
PIECE_BYTES = MIB // 4
BUSY_BYTES = 64 * MIB
GUESTS: dict[str, list[object]] = {
    "no guest": [],
    "random writes at depth 32": ["-w", "randwrite", "-o", 4096, "-q", 32],
}
READ_DEPTHS = 1, 32


def _call(instance: Instance, method: str, **params: object) -> Any:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(instance.rpc_socket))
        request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        connection.sendall(json.dumps(request).encode())
        with connection.makefile() as replies:
            reply = json.loads(replies.readline())
    if "error" in reply:
        raise BenchError(f"{method}: {reply['error']}")
    return reply["result"]


def _move(instance: Instance, destination: Path) -> tuple[float, float]:
    """Returns the seconds from the call to the switch, and those of the pause."""
    start = time.monotonic()
    _call(instance, "ferrule_move_start", name="disk0", destination=str(destination))
    while not (report := _call(instance, "ferrule_get_moves")[0])["pause_us"]:
        if report["state"] == "failed":
            raise BenchError(f"the move failed: {report['cause']}")
        time.sleep(0.005)
    seconds = time.monotonic() - start
    while _call(instance, "ferrule_get_moves")[0]["state"] != "done":
        time.sleep(0.005)
    return seconds, report["pause_us"] / 1e6


def _await_server(instance: Instance) -> None:
    """Its socket is there a moment before it listens."""
    while "is ready" not in instance.log_tail():
        time.sleep(0.01)


@contextlib.contextmanager
def _serving(bench: Bench, size: int) -> Iterator[Instance]:
    """A server with a state file, beside an image of random data."""
    with tempfile.TemporaryDirectory(prefix="bench-", dir=bench.image_directory) as name:
        directory = Path(name)
        instance = Instance(directory, directory / "image", MOVE, bench.server_cpu)
        with instance.image.open("wb") as image:
            image.writelines([os.urandom(MIB)] * (size // MIB))
            image.flush()
            os.fsync(image.fileno())
        instance.sockets = [instance.rpc_socket]
        flags = ["-S", name, "-r", instance.rpc_socket, "--state-file", directory / "state.json"]
        with instance.running([bench.servers[0].program, *flags]):
            _await_server(instance)
            instance.sockets = [directory / "disk0"]
            yield instance


def _rate_of_move(instance: Instance) -> float:
    seconds, _ = _move(instance, copy := instance.directory / "copy")
    _call(instance, "ferrule_disk_remove", name="disk0")
    copy.unlink()
    return IMAGE_BYTES / MIB / seconds


def _our_rate(instance: Instance) -> float:
    _call(instance, "ferrule_disk_add", disk=f"disk0={instance.image}")
    return _rate_of_move(instance)


def _qemu_rate(bench: Bench, instance: Instance) -> float:
    """With direct I/O, 16 requests in any order, and a flush at the end."""
    flags = ["-f", "raw", "-O", "raw", "-t", "none", "-T", "none", "-m", 16, "-W"]
    copy, start = instance.directory / "copy", time.monotonic()
    with pinned(bench.server_cpu, ["qemu-img", "convert", *flags, instance.image, copy]) as qemu:
        if errors := qemu.communicate()[1]:
            raise BenchError(errors)
    seconds = time.monotonic() - start
    copy.unlink()
    return IMAGE_BYTES / MIB / seconds


def _fill(bench: Bench, instance: Instance, source: object) -> float:
    """Adds the disk, and returns the seconds that a client takes to write all of it."""
    _call(instance, "ferrule_disk_add", disk=f"disk0={source}")
    flags = ["-w", "write", "-o", PIECE_BYTES, "-q", 16, "--ios", IMAGE_BYTES // PIECE_BYTES]
    seconds = float(bench.drive(instance, *flags)["seconds"])
    while _call(instance, "vhost_get_controllers")[0]["sessions"]:
        time.sleep(0.005)
    return seconds


def _rate_from_memory(bench: Bench, instance: Instance) -> float:
    _fill(bench, instance, f"ram:{IMAGE_BYTES}")
    return _rate_of_move(instance)


def _write_rate(bench: Bench, instance: Instance) -> float:
    """What a new image takes from a client, with a flush at the end."""
    with (copy := instance.directory / "copy").open("wb") as image:
        image.truncate(IMAGE_BYTES)
        seconds = _fill(bench, instance, copy)
        start = time.monotonic()
        os.fsync(image.fileno())
        seconds += time.monotonic() - start
    _call(instance, "ferrule_disk_remove", name="disk0")
    copy.unlink()
    return IMAGE_BYTES / MIB / seconds


def _count_reads(instance: Instance) -> int:
    return int(_call(instance, "bdev_get_iostat", name="disk0")["bdevs"][0]["num_read_ops"])


def _guest_iops(bench: Bench, instance: Instance, depth: int, is_moving: bool) -> float:
    """The move crawls until the guest has begun, and is cancelled when that ends."""
    copy = str(instance.directory / "copy")
    if is_moving:
        _call(instance, "ferrule_move_start", name="disk0", destination=copy, bandwidth=1)
    reads = _count_reads(instance)
    flags = ["-w", "randread", "-o", 4096, "-q", depth, *bench.round_flags]
    with bench.client(instance, *flags) as client:
        while is_moving and client.poll() is None and _count_reads(instance) < reads + 10:
            time.sleep(0.002)
        if is_moving:
            _call(instance, "ferrule_move_set_bandwidth", name="disk0", bandwidth=0)
        iops = float(bench.total(instance, client)["iops"])
    if is_moving:
        if _call(instance, "ferrule_get_moves")[0]["state"] != "copying":
            raise BenchError("a move ended within a round; lower --round-seconds")
        _call(instance, "ferrule_move_cancel", name="disk0")
        while _call(instance, "ferrule_get_moves")[0]["state"] != "cancelled":
            time.sleep(0.005)
    return iops


def _guest_share(bench: Bench, instance: Instance, depth: int) -> Spread:
    turns = {
        name: partial(_guest_iops, bench, instance, depth, name == "moving")
        for name in ("moving", "alone")
    }
    return Figure.of(bench.alternate(f"{MOVE.name}: depth {depth}", turns)).ratios["alone"]


def _pause_ms(instance: Instance, copies: list[Path]) -> float:
    copies.append(instance.directory / f"copy{len(copies)}")
    _, pause = _move(instance, copies[-1])
    copies[-2].unlink()
    return pause * 1000


def _pauses(bench: Bench, flags: list[object]) -> Spread:
    with _serving(bench, BUSY_BYTES) as instance, contextlib.ExitStack() as stack:
        _call(instance, "ferrule_disk_add", disk=f"disk0={instance.image}")
        if flags:
            stack.enter_context(bench.client(instance, *flags, "-t", FOREVER_SECONDS))
            while not _call(instance, "bdev_get_iostat")["bdevs"][0]["num_write_ops"]:
                time.sleep(0.01)
        copies = [instance.image]
        return spread([_pause_ms(instance, copies) for _ in range(bench.rounds)])


def measure(bench: Bench) -> dict[str, Spread]:
    """By the title of each row."""
    with _serving(bench, IMAGE_BYTES) as instance:
        pairs = (
            {
                "A move between two images": partial(_our_rate, instance),
                "qemu-img": partial(_qemu_rate, bench, instance),
            },
            {
                "A move from memory": partial(_rate_from_memory, bench, instance),
                "Writing a new image": partial(_write_rate, bench, instance),
            },
        )
        rows: dict[str, Spread] = {}
        for turns in pairs:
            rates = Figure.of(bench.alternate(MOVE.name, turns))
            rows |= {f"{name}, MiB/s": rate for name, rate in rates.medians.items()}
            rows |= {f"{name}: the move's ratio": ratio for name, ratio in rates.ratios.items()}
        _call(instance, "ferrule_disk_add", disk=f"disk0={instance.image}")
        shares = {depth: _guest_share(bench, instance, depth) for depth in READ_DEPTHS}
    bench.progress(f"{MOVE.name}: pauses")
    return {
        **rows,
        **{f"Random reads at depth {n}, share of their rate": it for n, it in shares.items()},
        **{f"The pause, {name}, ms": _pauses(bench, flags) for name, flags in GUESTS.items()},
    }
