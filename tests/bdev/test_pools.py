"""Pools and volumes, as an operator uses them."""

import errno
import os
import shutil
import subprocess

import pytest

from harness.blk import Disk, Op
from harness.cli import refusal
from harness.memory import KIB, MIB
from harness.model import assert_same
from harness.pool import Pooled, give_to_another_host, guest, patched, read, write
from harness.qcow2 import content, convert
from harness.server import wait_for
from harness.state import STATE, cause, config, disks, image, saved, settle
from harness.views import failure

GOLDEN = content(2 * MIB)


@pytest.fixture
def fast(serve, workdir):
    return Pooled(serve, workdir)


def test_a_new_pool_may_make_its_own_file(fast, workdir):
    def refused(spec):
        return fast.ctl.refusal("pool", "create", spec, "--size", "64M", cwd=workdir)

    fast.ctl("pool", "create", "new=a,,b.img", "--size", "64M", cwd=workdir)
    assert (workdir / "a,b.img").stat().st_size == 64 * MIB
    assert "exists; leave out --size" in refused("other=a,,b.img")
    assert "give a path" in fast.ctl.attempt("pool", "create", "x=ram:64M", "--size=64M").stderr
    assert "new" in refused("new=c.img")
    assert not (workdir / "c.img").exists()


def test_the_life_of_a_clone(fast, workdir):
    def ctl(line):
        return fast.ctl(*line.split(), cwd=workdir / "images")

    (workdir / "images").mkdir()
    golden = convert(workdir / "images/debian.qcow2", GOLDEN, "-c")
    assert "pool://fast/vm0 on" in ctl("add vm0=pool://fast/vm0,base=qcow2:debian.qcow2,size=3M")
    monday = patched(GOLDEN + bytes(MIB), 1536, b"m" * 5120)
    with guest(fast.server, "vm0") as disk:
        disk.write(1536, b"m" * 5120)
        ctl("snapshot vm0 monday")
        disk.write(0, b"t" * 4096)
        ctl("resize vm0 +1M")
        assert disk.size == 4 * MIB
        disk.stop()  # a paused guest
        assert "guest connected" in fast.ctl.refusal("rollback", "vm0", "monday")
    ctl("add vm1=pool://fast/vm1,base=pool://fast/vm0@monday")
    assert_same(fast.read("vm1"), monday, "the clone")
    assert len([one for one in fast.rpc("bdev_get_bdevs") if "base~" in one["name"]]) == 1
    ctl("rollback vm0 monday")
    assert_same(fast.read("vm0"), monday, "the rollback")
    assert [line.split()[0::5] for line in ctl("volumes").splitlines()[1:]] == [
        ["fast/vm0", f"qcow2:{golden}"],
        ["fast/vm0@monday", f"qcow2:{golden}"],
        ["fast/vm1", "pool://fast/vm0@monday"],
    ]

    ctl("flatten vm0")
    golden.unlink()
    fast.restart(kill=True)
    assert_same(fast.read("vm0"), monday, "the flattened volume")
    assert "is open, as vm0" in fast.ctl.refusal("destroy", "fast/vm0", "--snapshots")
    fast.remove("vm0")
    ctl("destroy fast/vm0 --snapshots")
    assert list(fast.volumes()) == ["vm1"]
    assert_same(fast.read("vm1"), monday, "the clone of what is gone")
    assert "is sound: 1 volumes" in ctl("pool check fast")


def test_what_creates_and_what_opens(fast, workdir):
    def refused(disk):
        return cause(fast.server, "ferrule_disk_add", disk=disk)

    assert "no such volume" in refused("a=pool://fast/a")
    assert "no pool named slow" in refused("a=pool://slow/a,size=1M")
    assert "POOL/VOLUME" in refused("a=pool://fast")
    assert "no / or @" in refused("a=pool://fast/a@b,size=1M")
    assert "for a new volume" in refused("a=pool://fast/a,reserve")
    assert failure(
        fast.server, "ferrule_disk_add", disk="a=pool://fast/a,size=1G,reserve"
    ).code == (-errno.ENOSPC)
    (workdir / "a").touch()  # in the socket's way
    refused("a=pool://fast/a,size=1M")
    assert not fast.volumes()

    fast.add("b", "size=1M,block-size=4k")
    fast.write("b", 0, b"b" * 4096)
    assert "is open, as b" in refused("c=pool://fast/b")
    fast.remove("b")
    assert "it exists" in refused("b=pool://fast/b,size=1M")
    refused("a=pool://fast/b")
    fast.add("b")
    assert fast.read("b") == b"b" * 4096 + bytes(MIB - 4096)

    fast.add("c", "size=1M")
    fast.rpc("ferrule_disk_replace", name="c", source="pool://fast/d,size=2M")
    assert fast.read("c") == bytes(2 * MIB)
    assert {name: one["bdev"] for name, one in fast.volumes().items()} == (
        {"b": "b", "c": None, "d": "c"}
    )
    assert saved(workdir) == config(fast.server)
    assert ("ferrule_volume_open", {"name": "c", "pool": "fast", "volume": "d"}) in saved(workdir)


def test_a_restart_never_makes_a_volume_or_a_pool_anew(serve, workdir):
    file = image(workdir / "pool.img", 64 * MIB)
    flags = "--pool=fast=pool.img", "--disk=a=pool://fast/a,size=1M"
    assert "no pool named fast" in refusal(workdir, flags[1])
    server = settle(serve(STATE, *flags))
    server.rpc("ferrule_disk_add", disk="b=pool://fast/b,size=1M")
    write(server, "a", 0, b"a" * 512)
    server.stop()

    server = settle(serve(*flags))
    assert read(server, "a")[:512] == b"a" * 512
    server.rpc("ferrule_disk_remove", name="a")
    for volume in ("fast/a", "fast/b"):
        server.rpc("ferrule_volume_destroy", volume=volume)
    server.rpc("ferrule_disk_add", disk="b=pool://fast/b,size=1M")
    server.stop()

    server = settle(serve(STATE, *flags))
    for disk in disks(server).values():
        assert "no longer has the volume" in disk["cause"]
    server.stop()

    file.unlink()
    image(file, 64 * MIB)
    server = settle(serve(STATE, *flags))
    assert "its storage is blank" in disks(server)["a"]["cause"]
    assert file.stat().st_blocks == 0


def test_a_pool_in_ram_starts_afresh(serve):
    for _ in range(2):
        server = settle(serve(STATE, "--pool=p=ram:64M", "--disk=a=pool://p/a,size=1M"))
        assert read(server, "a") == bytes(MIB)
        server.stop()


def test_volumes_wait_for_a_pool_that_comes_late(fast, workdir):
    fast.add("a", "size=1M")
    fast.write("a", 0, b"a" * 512)
    fast.server.stop()
    fast.file.rename(workdir / "away")
    fast.start()
    assert "pool.img" in fast.ctl("pool", "list").splitlines()[-1]
    assert disks(fast.server)["a"]["state"] == "waiting"
    (workdir / "away").rename(fast.file)
    assert fast.read("a")[:512] == b"a" * 512


def test_a_pool_of_the_state_file_can_be_taken_over_once(fast):
    fast.add("a", "size=1M")
    fast.write("a", 0, b"a" * 512)
    assert "not kept closed" in fast.ctl.refusal("pool", "take-over", "fast")
    for _ in range(2):
        fast.server.stop()
        give_to_another_host(fast.file)
        fast.start()
        assert "belongs to host elsewhere" in fast.cause("a")
        fast.ctl("pool", "take-over", "fast")
        assert fast.read("a")[:512] == b"a" * 512


def test_only_blank_storage_becomes_a_pool(fast, workdir):
    def refused(file, name="p"):
        return cause(fast.server, "ferrule_pool_create", name=name, source=f"{file},raw")

    subprocess.run(["mkfs.ext4", "-q", image(workdir / "ext4", 64 * MIB)], check=True)
    assert "the signature of ext4" in refused("ext4")
    partition = bytes(446) + bytes.fromhex("00000000 83000000 00080000 00080000") + bytes(48)
    for start, words in [
        (partition + b"\x55\xaa", "a dos partition table"),
        (b"SPDKBLOB", "an SPDK store"),
        (bytes(MIB) + b"x", "data of an unknown kind"),
    ]:
        (workdir / "used").unlink(missing_ok=True)
        image(workdir / "used", 64 * MIB, start)
        assert words in refused("used")
    assert "no pool, but" in cause(fast.server, "ferrule_pool_open", name="p", source="ext4")

    fast.add("a", "size=1M")
    fast.write("a", 0, b"a" * 512)
    assert "is in use, as a" in cause(fast.server, "ferrule_pool_close", name="fast")
    fast.remove("a")
    fast.ctl("pool", "close", "fast")
    assert fast.rpc("bdev_get_bdevs") == []
    assert "the pool fast" in refused("pool.img")
    assert "has the pool fast" in fast.ctl.refusal("pool", "open", f"slow={fast.file}")
    assert fast.ctl.json("pool", "check", f"fast={fast.file}")["closed"]
    fast.ctl("pool", "open", f"fast={fast.file}")
    assert "has 1 volumes" in cause(fast.server, "ferrule_pool_destroy", name="fast")
    fast.ctl("pool", "destroy", "fast", "--force")
    assert saved(workdir) == []
    assert "no pool" in fast.ctl.refusal("pool", "check", f"fast={fast.file}")
    fast.ctl("pool", "create", f"p={workdir}/ext4", "--force")

    (workdir / "state.json").unlink()
    (workdir / "state.json").mkdir()  # so that no call can be saved
    assert "state file" in refused("pool.img", "q")
    (workdir / "state.json").rmdir()
    fast.rpc("ferrule_pool_create", name="q", source="pool.img")


def test_a_base_that_has_changed_is_refused(fast, workdir):
    base = workdir / "golden.img"
    base.write_bytes(GOLDEN)
    convert(workdir / "golden.qcow2", GOLDEN)
    assert "base=qcow2:" in cause(
        fast.server, "ferrule_disk_add", disk="a=pool://fast/a,base=golden.qcow2"
    )
    fast.add("a", "base=golden.img")
    assert "locked" in cause(fast.server, "ferrule_disk_add", disk="b=golden.img")
    shutil.copy2(base, workdir / "original")
    with base.open("r+b") as file:
        file.write(b"other")
    fast.rpc("ferrule_get_health", check=True)
    assert "has changed since it was opened" in fast.cause("a")
    fast.restart()
    assert "has changed since the clone" in fast.cause("a")
    shutil.copy2(workdir / "original", base)
    assert_same(fast.read("a"), GOLDEN, "the clone")

    fast.remove("a")
    base.unlink()
    (workdir / "short").write_bytes(GOLDEN[:MIB])
    assert "no copy" in fast.ctl.refusal("rebase", "fast/a", workdir / "short")
    fast.ctl("rebase", "fast/a", "qcow2:golden.qcow2", cwd=workdir)
    fast.add("a")
    assert_same(fast.read("a"), GOLDEN, "the clone")


def test_a_clone_of_an_encrypted_volume_opens_with_its_key(fast, workdir):
    key = workdir / "key"
    fast.ctl("luks-format", "pool://fast/a,size=3M", key)
    fast.add("a", f"luks-key={key}")
    fast.write("a", 0, b"secret.." * 512)
    fast.snapshot("a", "monday")
    fast.write("a", 0, bytes(4096))
    fast.add("b", f"base=pool://fast/a@monday,luks-key={key}")
    fast.ctl("flatten", "b")
    assert fast.read("b").startswith(b"secret.." * 512)
    assert b"secret.." not in fast.file.read_bytes()


def test_a_full_pool_is_a_pause(serve, workdir):
    fast = Pooled(serve, workdir, 32 * MIB)
    fast.add("kept", "size=1M,reserve")
    fast.add("a", "size=1G")
    room, data = fast.pool()["free"], os.urandom(256 * KIB)
    with Disk(fast.server.socket("a")) as disk:
        for at in range(0, room, len(data)):
            disk.write(at, data)
        assert fast.pool()["state"] == "low"
        held = disk.submit(Op.WRITE, room, data)
        wait_for(lambda: fast.pool()["state"] == "full", "a full pool")
        assert "a: full" in fast.ctl.attempt("doctor").stdout
        fast.write("kept", 0, bytes([1]) * MIB)
        disk.write(0, data)
        assert held.status is None
        disk.discard(0, len(data))
        disk.finish(held)

        held = disk.submit(Op.WRITE, room + len(data), data)
        wait_for(lambda: fast.pool()["state"] == "full", "a full pool")
        fast.restart(kill=True)
        assert "had a guest" in fast.ctl.refusal("rollback", "a", "any")
        disk.reconnect()
        wait_for(lambda: fast.pool()["state"] == "full", "a full pool")
        fast.ctl("pool", "grow", "fast", "+32M")
        disk.finish(held)
        assert disk.read(room, 2 * len(data)) == 2 * data


def test_a_flatten_waits_for_room_and_outlives_a_kill(serve, workdir):
    def state():
        return [one["state"] for one in fast.rpc("ferrule_get_flattens")]

    fast = Pooled(serve, workdir, 32 * MIB)
    golden = os.urandom(2 * MIB)
    (workdir / "golden").write_bytes(golden)
    fast.add("filler", f"size={fast.pool()['free'] - MIB},reserve")
    fast.add("a", "base=golden")
    fast.ctl("flatten", "a", "--no-wait")
    wait_for(lambda: state() == ["waiting"], "the pool to fill")
    fast.restart(kill=True)
    assert state()
    fast.add("b", "base=golden")
    fast.rpc("ferrule_flatten_start", name="b")
    fast.remove("b")
    assert len(state()) == 1
    fast.ctl("reserve", "fast/filler", "--off")
    wait_for(lambda: not state(), "the flatten to end")
    assert fast.volumes()["a"]["base"] is None
    assert not [one for one in fast.rpc("bdev_get_bdevs") if "base~" in one["name"]]
    assert_same(fast.read("a"), golden, "the flattened volume")
