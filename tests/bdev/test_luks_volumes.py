"""Encrypted volumes of a pool, with all that can be done to a volume."""

import random

import pytest

from harness import luks, move
from harness.backup import backup_ctl
from harness.luks import HEADER
from harness.memory import MIB
from harness.model import Workload, assert_same
from harness.pool import Pooled, guest, patched, read, write
from harness.server import wait_for
from harness.state import STATE, cause, disks, image, settle
from harness.views import names

SIZE = MIB
DATA = random.Random(1).randbytes(SIZE)


@pytest.fixture
def key(workdir):
    return luks.key_file(workdir / "key")


@pytest.fixture
def pooled(serve, workdir, key):
    """It has the encrypted disk "vm", which holds DATA."""
    pooled = Pooled(serve, workdir)
    source = f"pool://fast/vm,size={HEADER + SIZE}"
    pooled.rpc("ferrule_luks_format", source=source, key_file=str(key), key_is_random=True)
    pooled.add("vm", f"luks-key={key}")
    pooled.write("vm", 0, DATA)
    return pooled


def test_snapshots_clones_and_a_rollback_carry_ciphertext(pooled, workdir, key):
    pooled.snapshot("vm", "first")
    pooled.rpc("ferrule_disk_resize", name="vm", size="+1M")
    pooled.write("vm", SIZE - 512, b"v" * 1024)
    pooled.add("clone", f"base=pool://fast/vm@first,luks-key={key}")
    pooled.write("clone", 512, b"c" * 512)
    pooled.rpc("ferrule_disk_add", disk=f"then=pool://fast/vm@first,luks-key={key}")
    pooled.restart(kill=True)
    assert_same(pooled.read("then"), DATA, "the snapshot")
    assert_same(pooled.read("clone"), patched(DATA, 512, b"c" * 512), "the clone")
    assert_same(pooled.read("vm")[: SIZE + 512], DATA[:-512] + b"v" * 1024, "the grown disk")
    pooled.rpc("ferrule_snapshot_rollback", name="vm", snapshot="first")
    assert_same(pooled.read("vm"), DATA, "the disk")
    assert DATA[:16] not in pooled.file.read_bytes()


@pytest.mark.parametrize("sector", [pytest.param(512, marks=pytest.mark.slow), 4096])
def test_it_moves_into_a_pool_is_backed_up_and_restored(serve, workdir, key, sector):
    pooled = Pooled(serve, workdir)
    path = luks.luks_format(workdir / "vm.img", key, "--sector-size", sector, size=SIZE)
    pooled.rpc("ferrule_disk_add", disk=f"vm={path},luks-key={key}")
    ctl = backup_ctl(pooled.server)
    full, later = workdir / "full.qcow2", workdir / "later.qcow2"
    with guest(pooled.server, "vm") as disk:
        workload = Workload(disk, seed=2)
        move.move(pooled.server, "pool://fast/vm", workload=workload)
        ctl("backup", "vm", full)
        workload.run(50)
        workload.finish()
        disk.write(0, DATA[:4096])
    model = pooled.read("vm")
    ctl("backup", "vm", later, "--since", full)
    assert DATA[:16] not in later.read_bytes() + pooled.file.read_bytes()
    ctl("restore", later, f"copy=pool://fast/copy,luks-key={key}")
    pooled.restart(kill=True)
    for name in "vm", "copy":
        assert_same(pooled.read(name), model, name)
        pooled.remove(name)
    assert [name for name in names(pooled.server) if "~base" in name or name.startswith("vm")] == []


def test_a_rollback_to_other_key_slots_shows_at_once(pooled, workdir, key):
    pooled.snapshot("vm", "old")
    pooled.remove("vm")
    params = {"source": "pool://fast/vm", "key_file": str(key), "force": True}
    assert "has snapshots" in cause(pooled.server, "ferrule_luks_format", **params)
    old_key = key.read_bytes()
    header = luks.luks_format(workdir / "other", luks.key_file(key, b"new")).read_bytes()[:HEADER]
    pooled.add("vm")
    pooled.write("vm", 0, header)
    pooled.remove("vm")
    pooled.add("vm", f"luks-key={key}")
    pooled.rpc("ferrule_snapshot_rollback", name="vm", snapshot="old")
    assert "wrong key" in disks(pooled.server)["vm"]["cause"]
    luks.key_file(key, old_key)
    wait_for(lambda: pooled.rpc("vhost_get_controllers")[0]["backend_specific"]["block"]["bdev"])
    assert_same(pooled.read("vm"), DATA, "the disk")


def test_the_command_says_how_to_add_what_it_made(serve, workdir):
    pooled = Pooled(serve, workdir)
    made = pooled.ctl.json("luks-format", "pool://fast/vm,size=3M", workdir / "key")
    assert pooled.ctl.json("add", f"vm={made['source']}")[0]["size"] == SIZE


@pytest.mark.slow
def test_an_encrypted_image_is_cloned_and_flattened(serve, workdir, key):
    pooled, base = Pooled(serve, workdir), luks.cryptsetup_encrypt(workdir / "base", key, DATA)
    pooled.add("vm", f"base={base},luks-key={key}")
    pooled.write("vm", 512, b"c" * 512)
    pooled.ctl("flatten", "vm")
    base.unlink()
    pooled.restart()
    assert_same(pooled.read("vm")[:SIZE], patched(DATA, 512, b"c" * 512), "the clone")


def test_a_whole_pool_is_encrypted(serve, workdir, key):
    path, server = luks.luks_format(workdir / "pool.img", key, size=96 * MIB), serve(STATE)
    server.rpc("ferrule_pool_create", name="p", source=f"{path},luks-key={key}", force=True)
    server.rpc("ferrule_disk_add", disk="vm=pool://p/vm,size=1M")
    write(server, "vm", 0, DATA)
    server.take_over()
    write(server, "vm", 512, b"t" * 512)
    server.kill()
    assert_same(read(settle(serve(STATE)), "vm"), patched(DATA, 512, b"t" * 512), "the volume")
    assert DATA[:16] not in path.read_bytes()


def test_a_plaintext_base_is_refused(serve, workdir, key):
    pooled, base = Pooled(serve, workdir), image(workdir / "base", 4 * MIB, b"plain")
    source = f"pool://fast/vm,base={base}"
    assert "no LUKS header" in cause(
        pooled.server, "ferrule_disk_add", disk=f"vm={source},luks-key={key}"
    )
    params = {"source": source, "key_file": str(key)}
    assert "not encrypted" in cause(pooled.server, "ferrule_luks_format", **params)
    assert pooled.volumes() == {}
