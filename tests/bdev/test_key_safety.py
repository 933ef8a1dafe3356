"""Where keys must never be, and what slow unlocks must not hold up."""

import json
import os
import random
import resource
import signal
from pathlib import Path

import pytest

from harness import luks
from harness.blk import Disk
from harness.memory import MIB
from harness.model import Workload
from harness.rig import threads
from harness.server import wait_for
from harness.state import SANITIZED, STATE, cause, config, disks, leave, settle
from harness.takeover import Link, running

CAN_READ_MEMORY = os.geteuid() == 0 and not SANITIZED
RANDOM = random.Random(1)
PASSPHRASE = RANDOM.randbytes(32).hex().encode()
VOLUME_KEY, INLINE_KEY = RANDOM.randbytes(64), RANDOM.randbytes(64)


def pieces(key):
    """free() overwrites the start of what it is given, so the rest is looked for too."""
    forms = [key, key.hex().encode()]
    return [form[at : at + 16] for form in forms for at in range(0, len(form), 16)]


def found_in(data):
    keys = {"passphrase": PASSPHRASE, "volume key": VOLUME_KEY, "inline key": INLINE_KEY}
    return {name for name, key in keys.items() if any(piece in data for piece in pieces(key))}


def memory_of(server):
    """What it has written, in mappings of its own."""
    found = []
    with open(f"/proc/{server.pid}/mem", "rb", buffering=0) as memory:
        for line in Path(f"/proc/{server.pid}/maps").read_text().splitlines():
            start, end = (int(word, 16) for word in line.split()[0].split("-"))
            if line.split()[1] == "rw-p":
                found.append(os.pread(memory.fileno(), end - start, start).strip(b"\0"))
    return b"".join(found)


def serve_both_kinds(server, workdir):
    key = luks.key_file(workdir / "key", PASSPHRASE)
    master = luks.key_file(workdir / "master", VOLUME_KEY)
    path = luks.luks_format(workdir / "disk", key, "--master-key-file", master)
    server.rpc("ferrule_disk_add", disk=f"luks={path},luks-key={key}")
    server.rpc("bdev_malloc_create", name="ram", num_blocks=512, block_size=512)
    halves = {"key": INLINE_KEY[:32].hex(), "key2": INLINE_KEY[32:].hex(), "cipher": "AES_XTS"}
    assert "unknown key" in cause(server, "accel_crypto_key_create", nam="key", **halves)
    server.rpc("accel_crypto_key_create", name="unused", **halves)
    server.rpc("bdev_crypto_create", name="inline", base_bdev_name="ram", **halves)
    server.rpc("vhost_create_blk_controller", ctrlr="inline", dev_name="inline")
    for name in "luks", "inline":
        with Disk(server.socket(name)) as disk:
            disk.write(0, bytes(4096))
            assert disk.read(0, 4096) == bytes(4096)
            leave(server, disk, name)


def remove_both_kinds(server):
    server.rpc("ferrule_disk_remove", name="luks")
    server.rpc("vhost_delete_controller", ctrlr="inline")
    server.rpc("bdev_crypto_delete", name="inline")
    server.rpc("accel_crypto_key_destroy", key_name="unused")


def wait_until_wiped(server):
    """A session that has just ended may hold its bdev, and so the key, for an instant more."""
    wait_for(lambda: not found_in(memory_of(server)), "the keys to be wiped")


def test_no_key_is_in_a_reply_the_log_the_state_or_a_core_dump(serve, workdir):
    def allow_dumps():
        resource.setrlimit(resource.RLIMIT_CORE, [resource.getrlimit(resource.RLIMIT_CORE)[1]] * 2)

    server = serve(STATE, preexec_fn=allow_dumps)
    server.rpc("log_set_print_level", level="debug")
    serve_both_kinds(server, workdir)
    reports = "bdev_get_bdevs", "ferrule_get_disks", "accel_crypto_keys_get", "ferrule_state_sync"
    replies = json.dumps([config(server), *map(server.rpc, reports)])
    assert int(Path(f"/proc/{server.pid}/coredump_filter").read_text(), 16) == 0
    os.kill(server.pid, signal.SIGABRT)
    end = os.waitid(os.P_PID, server.pid, os.WEXITED | os.WNOWAIT)
    server.kill()
    assert end.si_code == os.CLD_KILLED  # and not CLD_DUMPED
    assert not found_in((replies + server.log() + (workdir / "state.json").read_text()).encode())


@pytest.mark.skipif(not CAN_READ_MEMORY, reason="it reads all of the server's memory")
def test_keys_are_wiped(serve, workdir):
    server = serve(STATE)
    serve_both_kinds(server, workdir)
    assert found_in(memory_of(server)) == {"volume key", "inline key"}
    remove_both_kinds(server)
    wait_until_wiped(server)


def test_keys_pass_to_a_successor_and_nowhere_else(serve, workdir):
    """With no key file it can be no new unlock. A takeover that fails comes first."""
    server = serve(STATE)
    serve_both_kinds(server, workdir)
    (workdir / "key").unlink()
    keys = server.rpc("accel_crypto_keys_get")
    with Disk(server.socket("luks")) as first, Disk(server.socket("inline")) as second:
        workloads = [Workload(disk, seed=1, span=MIB) for disk in (first, second)]
        with running(*workloads):
            link = Link(server)
            link.hold("sealed")
            link.successor.kill()
            link.successor.wait()
            link.close()
            wait_for(lambda: "has not taken over" in server.log())
            link = Link(server)
            link.finish()
            server.follow(link.successor)
        for workload in workloads:
            workload.finish()
        leave(server, first, "luks")
        leave(server, second, "inline")
    assert server.rpc("accel_crypto_keys_get") == keys
    assert int(Path(f"/proc/{server.pid}/coredump_filter").read_text(), 16) == 0
    state = (workdir / "state.json").read_text()
    assert not found_in((json.dumps(link.messages) + server.log() + state).encode())
    if CAN_READ_MEMORY:
        files = Path(f"/proc/{server.pid}/fd").iterdir()
        assert not any("ferrule-keys" in os.path.realpath(file) for file in files)
        remove_both_kinds(server)
        wait_until_wiped(server)


def test_the_libraries_are_loaded_when_first_used(serve, workdir):
    server, key = serve("--disk=plain=ram:1M"), luks.key_file(workdir / "key")
    maps = Path(f"/proc/{server.pid}/maps")
    assert "libcryptsetup" not in maps.read_text()
    path = luks.luks_format(workdir / "disk", key)
    server.rpc("ferrule_disk_add", disk=f"vm={path},luks-key={key}")
    assert os.geteuid() != 0 or "libcryptsetup" in maps.read_text()


def set_iterations(path, count):
    """Of LUKS1's first key slot, which then opens with no key."""
    with path.open("r+b") as file:
        file.seek(212)
        file.write(count.to_bytes(4, "big"))


def derivations(server):
    return sum(thread["Name"] == "luks-kdf" for thread in threads(server))


@pytest.mark.parametrize("end", ["kill", pytest.param("stop", marks=pytest.mark.slow)])
def test_slow_unlocks_are_bounded_and_delay_no_other_disk_nor_the_exit(serve, workdir, end):
    server, key = serve(STATE), luks.key_file(workdir / "key")
    paths = [
        luks.luks_format(workdir / f"{name}.img", key, "--type", "luks1", size=MIB)
        for name in "abcq"
    ]
    for path in paths:
        server.rpc("ferrule_disk_add", disk=f"{path.stem}={path},luks-key={key}")
    server.stop()
    for path in paths[:3]:
        set_iterations(path, 0x7FFFFFFF)  # for many minutes
    server = serve(STATE)
    wait_for(lambda: derivations(server) == 2)
    with Disk(server.socket("q")) as disk:
        disk.write(0, b"q" * 512)
    assert [disks(server)[name]["state"] for name in "abcq"] == ["starting"] * 3 + ["up"]
    assert derivations(server) == 2
    getattr(server, end)()


@pytest.mark.slow  # it waits for retries
def test_a_wrong_key_is_derived_once_and_the_right_one_is_taken_up(serve, workdir):
    server, key = serve(STATE), luks.key_file(workdir / "key", b"right")
    kdf = "--pbkdf", "pbkdf2", "--pbkdf-force-iterations", 20000
    path = luks.luks_format(workdir / "disk", key, kdf=kdf)
    server.rpc("ferrule_disk_add", disk=f"vm={path},luks-key={key}")
    server.stop()
    luks.key_file(key, b"wrong")
    server = settle(serve(STATE))

    def base_reads():
        [stats] = server.rpc("bdev_get_iostat", name="vm~base")["bdevs"]
        return stats["num_read_ops"], stats["bytes_read"]

    wait_for(lambda: "wrong key" in (disks(server)["vm"]["cause"] or ""))
    count, size = base_reads()
    wait_for(lambda: base_reads()[0] > count)
    assert base_reads()[1] - size < 250_000  # so no key slot was read
    luks.key_file(key, b"right")
    wait_for(lambda: disks(server)["vm"]["state"] == "up")
