"""An encrypted RAM disk, beside the cipher alone and qemu-storage-daemon's LUKS."""

import contextlib
import json
import secrets
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmark.measure import MIB, Bench
from benchmark.process import BenchError, pinned
from benchmark.servers import TIMEOUT, Instance, Server
from benchmark.stats import Figure
from benchmark.workloads import DISK_BYTES, Workload
from ferrule_ctl.rpc import Client

LUKS = Workload("luks", "LUKS on a RAM disk, depth 128", "ram", 128)
HEADER_BYTES = 2 * MIB
# QEMU has no RAM disk that keeps data, so it gets a file in RAM.
RAM_FOLDER = "/dev/shm"


@contextlib.contextmanager
def _ferrule(bench: Bench, key: Path, sector_size: int, image: str) -> Iterator[Instance]:
    """It also formats the image, as LUKS1, which is all that QEMU reads."""
    with bench.instance(LUKS) as instance:
        [socket], instance.sockets = instance.sockets, [instance.directory / "ready"]
        places = ["-S", instance.directory, "-r", instance.rpc_socket, "--disk", "ready=null:1M"]
        with instance.running([bench.servers[0].program, "-m", f"[{instance.cpus}]", *places]):
            call = Client([str(instance.rpc_socket)], TIMEOUT).call
            keyed = {"key_file": str(key), "key_is_random": True}
            blocks = (HEADER_BYTES + DISK_BYTES) // 512
            call("ferrule_luks_format", source=image, luks1=True, force=True, **keyed)
            call("bdev_malloc_create", name="ram", block_size=512, num_blocks=blocks)
            call("ferrule_luks_format", name="ram", sector_size=sector_size, **keyed)
            call("bdev_luks_create", name="luks", base_bdev_name="ram", key_file=str(key))
            call("vhost_create_blk_controller", ctrlr=socket.name, dev_name="luks")
            instance.sockets = [socket]
            yield _filled(bench, instance)


@contextlib.contextmanager
def _qemu(bench: Bench, server: Server, key: Path, image: str) -> Iterator[Instance]:
    with bench.instance(LUKS) as instance:
        [socket] = instance.sockets
        file = {"driver": "file", "filename": image, "aio": "io_uring"}
        node = {"driver": "luks", "node-name": "luks", "key-secret": "key", "file": file}
        export = "type=vhost-user-blk,id=luks,node-name=luks,iothread=io,writable=on"
        command: list[object] = [server.program, "--object", "iothread,id=io"]
        command += ["--object", f"secret,id=key,file={key}", "--blockdev", json.dumps(node)]
        command += ["--export", f"{export},addr.type=unix,addr.path={socket}"]
        with instance.running(command):
            yield _filled(bench, instance)


def _filled(bench: Bench, instance: Instance) -> Instance:
    """Unwritten pages would all be the kernel's one page of zeroes."""
    bench.drive(instance, "-w", "write", "-o", 1 << 16, "--ios", DISK_BYTES >> 16)
    instance.pause()
    return instance


def _server_round(bench: Bench, instance: Instance, pattern: str) -> float:
    flags = replace(LUKS, pattern=pattern).client_flags
    with instance.resumed():
        return float(bench.drive(instance, *flags, *bench.round_flags)["iops"])


def _cipher_round(bench: Bench, direction: str, sector_size: int) -> float:
    command = [bench.perf.parents[1] / "tests/bench-xts", direction, sector_size]
    with pinned(bench.server_cpu, [*command, bench.round_seconds]) as process:
        output, errors = process.communicate()
    if process.returncode != 0:
        raise BenchError(errors.strip())
    return float(output)


def measure(bench: Bench) -> dict[str, Figure]:
    """By the title of each row."""
    figures, peer = {}, bench.servers[1]
    with contextlib.ExitStack() as stack:
        key, image = (
            stack.enter_context(tempfile.NamedTemporaryFile("w", prefix="bench-", dir=RAM_FOLDER))
            for _ in range(2)
        )
        print(secrets.token_hex(32), end="", file=key, flush=True)
        image.truncate(HEADER_BYTES + DISK_BYTES)
        ours = {
            size: stack.enter_context(_ferrule(bench, Path(key.name), size, image.name))
            for size in (4096, 512)
        }
        theirs = stack.enter_context(_qemu(bench, peer, Path(key.name), image.name))
        for size, instance in ours.items():
            for pattern, direction in ("randread", "decrypt"), ("randwrite", "encrypt"):
                title = f"LUKS on RAM, {pattern}, sectors of {size}"
                turns: dict[str, Callable[[], float]] = {
                    bench.servers[0].name: partial(_server_round, bench, instance, pattern),
                    "the cipher alone": partial(_cipher_round, bench, direction, size),
                    f"{peer.name}, sectors of 512": partial(_server_round, bench, theirs, pattern),
                }
                figures[title] = Figure.of(bench.alternate(title, turns))
    return figures
