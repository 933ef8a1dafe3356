"""ferrulectl backup and restore, of a pool's volumes."""

import os
import random
import re
import shutil
import signal
import time
from pathlib import Path

import pytest

from harness import move, pool
from harness import nbd_client as nbd
from harness.backup import Site
from harness.ceph import Cluster
from harness.full import Volume, small_file_system
from harness.memory import KIB, MIB
from harness.server import wait_for


@pytest.fixture
def site(serve, workdir):
    return Site(serve, workdir)


def test_a_chain_follows_the_disk_through_a_crash_growth_and_rollback(site, workdir):
    site.scribble(40)
    site.ctl("snapshot", "vm", "mine")
    mine = bytes(site.model)
    site.scribble(10)
    site.backup("full.qcow2")

    site.write(4 * MIB + 512, b"x" * 512)
    site.write(MIB, bytes(128 * KIB))
    site.restart()
    assert site.backup("a:1,.qcow2", "--since", "full.qcow2")["copied"] == 64 * KIB
    assert (workdir / "a:1,.qcow2").stat().st_size < MIB

    site.server.rpc("ferrule_snapshot_rollback", name="vm", snapshot="mine", force=True)
    site.server.rpc("ferrule_disk_resize", name="vm", size="+1M")
    site.model = bytearray(mine + bytes(MIB))
    site.write(len(site.model) - 512, b"e" * 512)
    last = site.backup("last.qcow2", "--since", "a:1,.qcow2")
    assert site.snapshots() == ["mine", last["snapshot"]]
    assert site.server.rpc("ferrule_get_exports") == []

    (moved := workdir / "moved").mkdir()
    for path in workdir.glob("*.qcow2"):
        path.rename(moved / path.name)
    nbd.run("qemu-img", "check", moved / "last.qcow2")
    [disk] = site.ctl.json("restore", moved / "last.qcow2", "new=pool://p/new,serial=s1")
    assert (disk["serial"], disk["state"], site.read("new")) == ("s1", "listening", site.model)


def test_a_snapshot_is_exported_with_the_changes_since_each_older_one(site, workdir):
    for index, name in enumerate(["one", "two", "three"]):
        site.write(index * MIB, b"x" * 64 * KIB)
        site.server.rpc("ferrule_snapshot_create", names=["vm"], snapshot=name)
    site.write(0, b"y" * 512)
    two, live = (f"nbd+unix:///{name}?socket={workdir}/s" for name in ("two", "live"))
    site.server.rpc("ferrule_export_add", disk="vm", url=f"{two},snapshot=two")
    site.server.rpc("ferrule_export_add", disk="vm", url=live)
    site.restart()
    wait_for(lambda: all(one["state"] == "up" for one in site.server.rpc("ferrule_get_exports")))

    def changes(url, since):
        listed = nbd.extents(url, f"qemu:dirty-bitmap:{since}")
        return [(offset, length) for offset, length, dirty in listed if dirty]

    assert nbd.info(two)[0]["contexts"] == ["base:allocation", "qemu:dirty-bitmap:one"]
    assert nbd.content(two) == (b"x" * 64 * KIB).ljust(MIB, b"\0") * 2 + bytes(6 * MIB)
    assert changes(two, "one") == [(MIB, 64 * KIB)]
    assert changes(live, "two") == [(0, 4 * KIB), (2 * MIB, 64 * KIB)]
    assert "two" in site.ctl.refusal("snapshot", "vm", "two", "--delete")


def test_what_would_leave_a_gap_or_wrong_bytes_is_refused(site, workdir):
    site.scribble(5)
    site.backup("full.qcow2")
    site.backup("other.qcow2", "--series", "offsite")
    site.backup("next.qcow2", "--since", "full.qcow2")
    site.server.rpc("ferrule_disk_add", disk="ram=ram:1M")
    before = site.snapshots()
    assert [name.split(".")[1] for name in before] == ["offsite", "main"]

    assert "exists" in site.refusal("backup", "vm", "full.qcow2")
    assert "ferrulectl move" in site.refusal("backup", "ram", "x.qcow2")
    assert "the latest backup" in site.refusal("backup", "vm", "x.qcow2", "--since", "full.qcow2")
    assert "--force" in site.refusal("restore", "next.qcow2", "new=pool.img")
    site.server.rpc("ferrule_disk_remove", name="vm")
    assert "it exists" in site.refusal("restore", "other.qcow2", "new=pool://p/vm")
    site.server.rpc("ferrule_disk_add", disk="vm=pool://p/vm")
    shutil.copy(workdir / "other.qcow2", workdir / "full.qcow2")
    assert "was made on" in site.refusal("backup", "vm", "x.qcow2", "--since", "next.qcow2")
    nbd.run("qemu-io", "-c", "write 0 512", workdir / "full.qcow2")
    assert "written to" in site.refusal("restore", "next.qcow2", "new=new.img")
    assert (site.snapshots(), site.read("vm")) == (before, site.model)
    assert not [*workdir.glob("x.*"), *workdir.glob("new.*")]


def test_killed_backup_leaves_no_gap_and_the_next_outlives_its_server(site, workdir):
    site.backup("full.qcow2")
    site.server.rpc("ferrule_disk_resize", name="vm", size="12M")  # more than is read ahead
    site.write(0, random.Random(1).randbytes(12 * MIB))
    with site.slow_backup("next.qcow2", "--since", "full.qcow2") as backup:
        backup.kill()
    [partial] = workdir.glob("*.partial")
    assert b"ferrule-backup" not in partial.read_bytes() and not (workdir / "next.qcow2").exists()

    with site.slow_backup("next.qcow2", "--since", "full.qcow2") as backup:
        assert "another backup" in site.refusal("backup", "vm", "x.qcow2")
        site.server.take_over("--state-file=state.json")
        site.restart()
    assert (backup.returncode, len(site.snapshots())) == (0, 1)
    site.check("next.qcow2")
    assert (site.server.rpc("ferrule_get_exports"), list(workdir.glob("*.partial"))) == ([], [])


def test_a_full_file_system_fails_the_backup_alone(site, workdir):
    first = site.backup("full.qcow2")
    site.write(0, random.Random(1).randbytes(4 * MIB))
    with small_file_system("ext4") as root:
        Volume(root).fill(leave=2 * MIB)
        words = (root / "next.qcow2", "--since", "full.qcow2")
        failed = site.ctl.attempt("backup", "vm", *words, cwd=workdir)  # qemu-nbd may speak too
        assert failed.returncode == 1 and "there is no space left" in failed.stderr
        assert sorted(os.listdir(root)) == ["filler", "lost+found"]
        assert site.snapshots() == [first["snapshot"]]
        Volume(root).make_room()
        site.backup(*words)


def test_an_encrypted_disks_backup_is_ciphertext(site, workdir):
    site.server.rpc("ferrule_disk_remove", name="vm")
    site.ctl("luks-format", "pool://p/vm", workdir / "key")
    site.server.rpc("ferrule_disk_add", disk="vm=pool://p/vm,luks-key=key")
    site.write(0, b"a secret" * 512)
    site.ctl("backup", "vm", workdir / "full.qcow2")
    site.write(MIB, b"a secret" * 64)
    site.ctl("backup", "vm", workdir / "next.qcow2", "--since", workdir / "full.qcow2")
    assert all(b"secret" not in path.read_bytes() for path in workdir.glob("*.qcow2"))
    assert "luks-key" in site.refusal("restore", "next.qcow2", "new=new.img")
    site.ctl("restore", "next.qcow2", "new=new.img,luks-key=key", cwd=workdir)
    assert site.read("new") == site.read("vm")


def test_restore_leaves_nothing_of_what_was_there(site, workdir):
    site.scribble(5)
    site.backup("full.qcow2")
    (workdir / "used.img").write_bytes(b"u" * 9 * MIB)
    site.ctl("restore", "full.qcow2", "new=used.img", "--force", cwd=workdir)
    assert site.read("new") == site.model + bytes(MIB)
    site.server.rpc("ferrule_disk_add", disk="big=pool://p/big,size=8M,block-size=4096")
    site.server.rpc("ferrule_disk_remove", name="big")
    assert "blocks of 4096" in site.refusal("restore", "full.qcow2", "big=pool://p/big", "--force")


def test_restore_replaces_the_storage_of_a_disk_once_its_guest_has_gone(site, workdir):
    words = ("restore", "full.qcow2", "vm=pool://p/new", "--replace")
    site.install_virsh("#!/bin/sh\necho -\n")
    site.server.rpc("bdev_set_qos_limit", name="vm", rw_ios_per_sec=90_000)
    site.scribble(5)
    site.backup("full.qcow2")
    [before] = site.ctl.json("list")
    with pool.guest(site.server, "vm") as disk:
        assert "give --wait" in site.refusal(*words)
        restore = site.begin(*words, "--wait", "guest")
        disk.write(0, b"late" * 1024)
    assert (restore.communicate()[1], restore.returncode) == ("", 0)
    assert site.read("vm") == site.model
    [after] = site.ctl.json("list")
    assert after["source"].startswith("pool://p/new ")
    assert all(after[key] == before[key] for key in ("socket", "serial", "limits"))
    site.ctl("add", "old=pool://p/vm")
    assert site.read("old").startswith(b"late")


# As the guest's agent does, it refuses a second freeze.
AGENT = """#!/bin/sh
case $1 in
domfsfreeze) mkdir frozen && until [ -e go ]; do sleep 0.01; done ;;
domfsthaw) rmdir frozen ;;
esac
"""


def test_backups_of_one_guests_disks_take_turns_to_freeze_it(site, workdir):
    site.server.rpc("ferrule_disk_add", disk="data=pool://p/data,size=1M")
    site.install_virsh(AGENT)
    with site.begin("backup", "vm", "vm.qcow2", "--freeze", "guest") as first:
        wait_for((workdir / "frozen").exists, "the freeze")
        with site.begin("backup", "data", "data.qcow2", "--freeze", "guest") as second:
            waits = re.compile(rf"-> POSIX +ADVISORY +WRITE +{second.pid} ")
            wait_for(lambda: second.poll() or waits.search(Path("/proc/locks").read_text()))
            (workdir / "go").touch()
            assert (first.communicate()[1], second.communicate()[1]) == ("", "")


def test_a_rollback_waits_for_libvirt_although_the_guest_has_left_its_disk(site, workdir):
    """Or a `virsh start` after it would find the domain still active."""
    words = ("rollback", "vm", "empty", "--wait", "guest")
    site.server.rpc("ferrule_snapshot_create", names=["vm"], snapshot="empty")
    site.write(0, b"late" * 1024)
    site.install_virsh("#!/bin/sh\necho 'error: no such domain' >&2; exit 1\n")
    assert "no such domain" in site.refusal(*words)
    site.install_virsh("#!/bin/sh\nif mkdir asked; then echo 7; else rmdir asked; echo -; fi\n")
    site.ctl(*words, cwd=workdir)
    assert not (workdir / "asked").exists()
    assert site.read("vm") == bytes(8 * MIB)


def test_a_snapshot_that_fails_leaves_its_guest_thawed(site, workdir):
    site.install_virsh('#!/bin/sh\necho "$1" >>calls\n')
    words = ("snapshot", "vm", "monday", "--freeze", "guest")
    site.ctl(*words, cwd=workdir)
    assert "monday" in site.refusal(*words)
    assert (workdir / "calls").read_text().split() == ["domfsfreeze", "domfsthaw"] * 2


# Each call waits until the test takes it.
VIRSH = """#!/bin/sh
echo "$*" >calls
read -r status <answers
[ "$status" = 0 ] || { echo "error: no agent" >&2; exit 1; }
"""


@pytest.mark.parametrize("trouble", [None, "no agent", "killed", "no server"])
def test_a_guest_is_frozen_for_the_snapshot_and_always_thawed(site, workdir, trouble):
    def answer(call, status=0):
        assert nbd.run("cat", workdir / "calls").decode() == f"{call} --domain a guest\n"
        snapshots = site.snapshots() if site.server.process.poll() is None else None
        if call == "domfsfreeze" and trouble == "killed":
            os.killpg(backup.pid, signal.SIGKILL)
        if call == "domfsfreeze" and trouble == "no server":
            site.server.kill()
        (workdir / "answers").write_text(f"{status}\n")
        return snapshots

    site.install_virsh(VIRSH)
    for name in ("calls", "answers"):
        os.mkfifo(workdir / name)
    with site.begin("backup", "vm", "full.qcow2", "--freeze", "a guest") as backup:
        assert answer("domfsfreeze", int(trouble == "no agent")) == []
        assert bool(answer("domfsthaw")) == (not trouble)
        assert ("no agent" in backup.communicate()[1]) == (trouble == "no agent")
    assert (backup.returncode == 0) == (workdir / "full.qcow2").exists() == (not trouble)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_chain_outlives_kills_at_any_instant(site, workdir, seed):
    rng, since = random.Random(seed), []
    for index in range(40):
        site.scribble(10, rng)
        name = f"{index}.qcow2"
        with site.begin("backup", "vm", name, *since) as backup:
            time.sleep(rng.uniform(0, 0.5 + 0.05 * len(list(workdir.glob("*.qcow2")))))
            rng.choice([backup.kill, backup.terminate, site.restart])()
            # Python prints and drops an interrupt in a destructor, and the backup then ends whole.
            assert "Traceback" not in backup.communicate()[1] or backup.returncode <= 0
        if (workdir / name).exists():
            site.check(name)
            since = ["--since", name]
    last = site.backup("last.qcow2", *since)
    assert site.snapshots() == [last["snapshot"]]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_clones_chain_follows_any_history(serve, workdir, seed):
    rng, since, kept = random.Random(seed), [], {}
    site = Site(serve, workdir)
    site.model[:] = rng.randbytes(3 * MIB + 512).ljust(len(site.model), b"\0")
    (workdir / "base.img").write_bytes(site.model[: 3 * MIB + 512])
    site.server.rpc("ferrule_disk_remove", name="vm")
    site.server.rpc("ferrule_disk_add", disk=f"vm=pool://p/clone,size=8M,base={workdir}/base.img")
    for index in range(60):
        action = rng.choice(
            ["write", "write", "snapshot", "delete", "back", "grow", "kill", "backup"]
        )
        if index == 30:
            site.ctl("flatten", "vm")
        elif action == "write":
            site.scribble(5, rng)
        elif action == "snapshot":
            site.server.rpc("ferrule_snapshot_create", names=["vm"], snapshot=f"s{index}")
            kept[f"s{index}"] = bytes(site.model)
        elif action == "delete" and kept:
            del kept[name := rng.choice(list(kept))]
            site.server.rpc("ferrule_snapshot_delete", name="vm", snapshot=name)
        elif action == "back" and kept:
            site.model = bytearray(kept[name := rng.choice(list(kept))])
            site.server.rpc("ferrule_snapshot_rollback", name="vm", snapshot=name, force=True)
        elif action == "grow":
            site.model += bytes(512 * rng.randint(1, 600))
            site.server.rpc("ferrule_disk_resize", name="vm", size=str(len(site.model)))
        elif action == "kill":
            site.restart()
        else:
            site.backup(f"{index}.qcow2", *since)
            since = ["--since", f"{index}.qcow2"]


@pytest.mark.slow
def test_backup_outlives_a_move_of_its_disk(site, workdir):
    site.server.rpc("ferrule_disk_resize", name="vm", size="12M")  # more than is read ahead
    site.write(0, random.Random(1).randbytes(12 * MIB))
    with site.slow_backup("full.qcow2") as backup:
        move.move(site.server, "pool://p/other")
    assert backup.returncode == 0
    site.check("full.qcow2")
    assert site.server.rpc("ferrule_get_exports") == []
    assert "does not have" in site.refusal("backup", "vm", "x.qcow2", "--since", "full.qcow2")


@pytest.mark.slow
def test_backups_work_on_ceph(serve, workdir):
    with Cluster() as ceph:
        ceph.rbd("create", "vm", "--size=8M")
        site = Site(serve, workdir, ceph.source("vm"))
        site.scribble(40)
        site.backup("full.qcow2")
        site.scribble(10)
        last = site.backup("next.qcow2", "--since", "full.qcow2")
        assert site.snapshots() == [last["snapshot"]]
        ceph.rbd("create", "new", "--size=8M")
        site.ctl("restore", workdir / "next.qcow2", f"new={ceph.source('new')}", "--force")
        assert site.read("new") == site.model
        site.server.stop()
