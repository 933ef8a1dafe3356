"""A disk moves to other storage while it is written."""

import contextlib
import random
import signal
import subprocess
from pathlib import Path

import pytest

from harness import luks, move, pool
from harness.blk import Disk, Op
from harness.ceph import Cluster
from harness.ctl import Ctl
from harness.memory import KIB, MIB
from harness.model import Workload, assert_same
from harness.server import TIMEOUT, Server, wait_for
from harness.state import cause, config, image, limit, saved, settle

SIZE = 8 * MIB


@pytest.fixture
def server(serve, workdir):
    """Has the disk vm, on a.img."""
    move.sparse_image(workdir / "a.img", SIZE)
    server = serve(*move.SERVER)
    server.rpc("ferrule_disk_add", disk=f"vm={workdir}/a.img")
    return server


def restart(server, serve, disk=None):
    server.kill()
    server = settle(serve(*move.SERVER))
    if disk:
        disk.reconnect()
    return server


def roam(server, workdir, seed, rounds):
    rng = random.Random(seed)
    with Disk(server.socket("vm"), 3) as disk:
        before, serial = disk.config(), disk.serial()
        workload = Workload(disk, seed, span=SIZE)
        for number in range(rounds):
            path = workdir / f"{seed}-{number}.img"
            kinds = [path, f"{path},engine=uring", "ram:8M", "ram:9M", "ram:8M,block-size=4096"]
            rate = rng.choice([0, 64 * MIB])
            move.move(server, kinds[number % len(kinds)], workload=workload, bandwidth=rate)
            assert len(move.bdevs(server)) <= 2
            after = disk.config()
            assert (after.capacity, after.blk_size) == (before.capacity, before.blk_size)
        move.move(server, last := workdir / f"{seed}.img", workload=workload)
        assert_same(workload.finish(), last.read_bytes(), "the last image")
        assert disk.serial() == serial


def test_disk_roams_under_random_requests(server, workdir):
    roam(server, workdir, 1, 5)


@pytest.mark.slow
def test_disk_roams_under_many_seeds(server, workdir):
    for seed in range(20):
        roam(server, workdir, seed, 10)


def test_ctl_moves_a_disk_and_keeps_what_it_was(server, serve, workdir):
    ctl, old, new = Ctl(server.rpc_path), workdir / "a.img", workdir / "b.img"
    data = old.read_bytes()
    server.rpc("bdev_set_qos_limit", name="vm", rw_ios_per_sec=5000, r_mbytes_per_sec=1)
    assert "b.img" in ctl("move", "vm", "b.img", cwd=workdir)
    assert new.read_bytes() == data
    assert move.allocated(new) <= move.allocated(old)
    with Disk(server.socket("vm")) as disk:
        disk.write(0, b"n" * 512)
        server = restart(server, serve, disk)
        assert (disk.serial(), disk.read(0, 512)) == ("vm", b"n" * 512)
        assert limit(server, "vm~1") == 5000
        assert old.read_bytes() == data
        assert "not blank" in ctl.refusal("move", "vm", old)

        # A new file at the first path is the guest's own, also after a crash.
        old.unlink()
        move.move(server, old)
        assert move.bdevs(server) == ["vm"]
        disk.flush()
        server = restart(server, serve, disk)
        assert disk.read(0, 512) == b"n" * 512
    new.unlink()
    move.move(server, new)
    ctl("remove", "vm")
    assert (move.bdevs(server), saved(workdir)) == ([], [])


def test_ctl_detaches_watches_and_cancels(server, serve, workdir):
    ctl, new = Ctl(server.rpc_path), workdir / "b.img"
    before = config(server)
    move.sparse_image(workdir / "big.img", 256 * MIB)
    server.rpc("ferrule_disk_add", disk=f"big={workdir}/big.img")
    assert "1M" in ctl("move", "big", new, "--bandwidth", "1M", "--detach")
    assert "being moved" in ctl.refusal("move", "big", workdir / "c.img")
    assert "being moved" in cause(server, "ferrule_disk_resize", name="big", size="+1M")
    assert not (workdir / "c.img").exists()
    ctl("move", "big", "--cancel")
    assert not new.exists()
    assert "cancelled" in ctl.refusal("move", "big", "--watch")
    server.rpc("ferrule_disk_remove", name="big")
    assert config(server) == before

    # One that waits sees the move through a restart.
    move.start(server, new, bandwidth=move.CRAWL)
    with subprocess.Popen([*ctl.command, "move", "vm", "--watch"], env=ctl.env) as watcher:
        wait_for(
            lambda: "sleep" in Path(f"/proc/{watcher.pid}/wchan").read_text(), "its first look"
        )
        watcher.send_signal(signal.SIGSTOP)
        server.stop()
        server = settle(serve(*move.SERVER))
        watcher.send_signal(signal.SIGCONT)
        move.hurry(server)
        assert watcher.wait(TIMEOUT) == 0
    assert new.read_bytes() == (workdir / "a.img").read_bytes()


def test_unfit_destinations_are_refused(server, workdir):
    def refusal(destination, name="vm", **params):
        return cause(server, "ferrule_move_start", name=name, destination=destination, **params)

    image(workdir / "small.img", SIZE - 512)
    image(workdir / "used.img", SIZE, b"data")
    server.rpc("ferrule_disk_add", disk=f"other={image(workdir / 'other.img', SIZE)}")
    server.rpc("ferrule_disk_add", disk=f"golden={image(workdir / 'golden.img', SIZE)},ro")
    server.rpc("ferrule_pool_create", name="p", source=str(image(workdir / "pool", 64 * MIB)))
    base = image(workdir / "base.img", SIZE)
    server.rpc("ferrule_disk_add", disk=f"clone=pool://p/clone,base={base}")
    before = config(server)
    for taken in "golden.img", "base.img,shared":
        assert "reads this image" in refusal(taken, force=True)
    assert "give a larger one" in refusal("small.img")
    assert "not blank" in refusal("used.img")
    for taken in "other.img", "other.img,shared", "a.img", "a.img,shared":
        assert "writes this image" in refusal(taken, force=True)
    assert "cannot keep data" in refusal("null:8M")
    assert "is the disk's" in refusal("new.img,serial=x")
    assert "cannot create" in refusal("missing/new.img")
    assert "no disk named" in refusal("new.img", name="nothing")
    assert "in use" in cause(server, "ferrule_move_start", name="vm", bdev="other")
    assert (config(server), server.rpc("ferrule_get_moves")) == (before, [])
    assert not (workdir / "new.img").exists()


def test_disk_of_a_flag_is_not_moved(serve):
    server = serve(*move.SERVER, "--disk", "vm=ram:1M")
    assert "command line" in cause(server, "ferrule_move_start", name="vm", destination="ram:1M")


def test_larger_destination_shows_nothing_of_its_past(server, serve, workdir):
    (used := workdir / "used.img").write_bytes(b"\x55" * 2 * SIZE)
    move.move(server, used, force=True)
    assert used.read_bytes() == (workdir / "a.img").read_bytes() + b"\x55" * SIZE
    assert move.allocated(used) < SIZE + 2 * MIB
    ctl = Ctl(server.rpc_path)
    assert "shrinking" in cause(server, "ferrule_disk_resize", name="vm~1", size="1M")
    ctl("resize", "vm", "+1M")
    server = restart(server, serve)
    with Disk(server.socket("vm")) as disk:
        assert disk.size == SIZE + MIB
        assert disk.read(SIZE, MIB) == bytes(MIB)
        server.rpc("ferrule_disk_resize", name="vm~1", size="20M")
        assert (disk.size, disk.read(15 * MIB, MIB)) == (20 * MIB, bytes(MIB))
    ctl("remove", "vm")
    assert move.bdevs(server) == []


def test_move_and_another_server_keep_each_other_out(server, workdir):
    shared = f"vm={workdir}/a.img,shared"
    (workdir / "other").mkdir()
    with Server(workdir / "other") as other:
        other.rpc("ferrule_disk_add", disk=shared)
        assert "another server" in cause(
            server, "ferrule_move_start", name="vm", destination="b.img"
        )
        other.rpc("ferrule_disk_remove", name="vm")
        move.start(server, "b.img", bandwidth=move.CRAWL)
        move.wait_copying(server)
        assert "is moving" in cause(other, "ferrule_disk_add", disk=shared)
        server.rpc("ferrule_move_cancel", name="vm")
        move.outcome(server)
        other.rpc("ferrule_disk_add", disk=shared)


def test_every_user_of_the_storage_follows(server, serve, workdir):
    server.rpc("vhost_create_blk_controller", ctrlr="second", dev_name="vm")
    server.rpc("ferrule_export_add", disk="vm", url=f"nbd+unix:///?socket={workdir}/nbd.sock")
    with Disk(server.socket("vm")) as first, Disk(server.socket("second")) as second:
        move.start(server, "b.img", bandwidth=move.CRAWL)
        move.wait_copying(server)
        second.write(0, b"2" * 512)
        move.hurry(server)
        move.finish(server)
        first.write(512, b"1" * 512)
        for _ in range(2):
            assert second.read(0, 1024) == first.read(0, 1024) == b"2" * 512 + b"1" * 512
            copy = ["nbdcopy", f"nbd+unix:///?socket={workdir}/nbd.sock", "-"]
            assert subprocess.check_output(copy) == (workdir / "b.img").read_bytes()
            server = restart(server, serve, first)
            second.reconnect()


def test_disk_with_no_socket_keeps_its_name(serve, workdir):
    server = serve(*move.SERVER)
    ctl = Ctl(server.rpc_path)
    server.rpc("ferrule_disk_add", disk="vm=ram:1M,no-socket")
    move.move(server, "b.img")
    server = restart(server, serve)
    assert [disk["name"] for disk in ctl.json("list")] == ["vm"]
    assert "taken" in cause(server, "ferrule_disk_add", disk="vm=ram:1M")
    server.rpc("ferrule_export_add", disk="vm", url=f"nbd+unix:///?socket={workdir}/nbd.sock")
    server.rpc("ferrule_disk_remove", name="vm")
    assert saved(workdir) == []


def test_encrypted_disk_moves_as_ciphertext(serve, workdir):
    key = luks.key_file(workdir / "key")
    old, new = luks.luks_format(workdir / "a.img", key), workdir / "b.img"
    server = serve(*move.SERVER)
    server.rpc("ferrule_disk_add", disk=f"vm={old},luks-key={key}")
    with Disk(server.socket("vm"), 2) as disk:
        workload = Workload(disk, 3)
        move.move(server, "ram:7M", workload=workload)
        move.move(server, new, workload=workload)
        server = restart(server, serve, disk)
        model = workload.finish()
    assert_same(luks.cryptsetup_decrypt(new, key), model, "the image")
    wait_for(lambda: not server.rpc("vhost_get_controllers")[0]["sessions"])
    server.rpc("ferrule_disk_remove", name="vm")
    assert move.bdevs(server) == []


def test_move_converges_on_a_destination_slower_than_the_guest(server):
    server.rpc("bdev_malloc_create", name="ram", block_size=512, num_blocks=SIZE // 512)
    delays = {f"{kind}_write_latency": 20_000 for kind in ("avg", "p99")}
    delays |= {f"{kind}_read_latency": 0 for kind in ("avg", "p99")}
    server.rpc("bdev_delay_create", name="slow", base_bdev_name="ram", **delays)
    with Disk(server.socket("vm")) as disk:
        written = 0

        def done():
            nonlocal written
            while disk.outstanding < 8:
                written += 1
                disk.submit(Op.WRITE, written % 8 * 256 * KIB, bytes([written % 256]) * 256 * KIB)
            disk.wait_any()
            return move.status(server)["state"] == "done"

        move.start(server, bdev="slow")
        wait_for(done, "the move to end")
        disk.drain()
        for number in range(written - 7, written + 1):
            assert disk.read(number % 8 * 256 * KIB, 512)[0] % 8 == number % 8


def test_disk_moves_into_a_pool_and_out(server, serve, workdir):
    server.rpc("ferrule_pool_create", name="fast", source=str(image(workdir / "pool", 64 * MIB)))
    with Disk(server.socket("vm"), 2) as disk:
        workload = Workload(disk, 4)
        move.move(server, "pool://fast/one", workload=workload)
        server.rpc("ferrule_snapshot_create", names=["vm~1"], snapshot="kept")
        move.start(server, "pool://fast/two", bandwidth=move.CRAWL)
        workload.run(50)
        server = restart(server, serve, disk)
        move.hurry(server)
        move.finish(server, workload=workload)
        move.move(server, new := workdir / "b.img", workload=workload)
        model = workload.finish()
    assert_same(new.read_bytes(), model + (workdir / "a.img").read_bytes()[len(model) :], "it")
    assert {"one", "two"} <= {volume["name"] for volume in server.rpc("ferrule_get_volumes")}


@pytest.mark.parametrize("source", ["ram:1M,block-size=4096", "odd.img"])
def test_disk_of_any_geometry_has_snapshots_once_it_is_in_a_pool(server, workdir, source):
    image(workdir / "odd.img", MIB + 512)
    server.rpc("ferrule_pool_create", name="fast", source=str(image(workdir / "pool", 64 * MIB)))
    server.rpc("ferrule_disk_add", disk=f"odd={source}")
    move.move(server, "pool://fast/odd", name="odd")
    assert "first" in Ctl(server.rpc_path)("snapshot", "odd", "first")


def test_nothing_of_a_destinations_base_shows_in_the_holes(server, workdir):
    (workdir / "base.img").write_bytes(b"b" * SIZE)
    server.rpc("ferrule_pool_create", name="fast", source=str(image(workdir / "pool", 64 * MIB)))
    move.move(server, f"pool://fast/vm,base={workdir}/base.img", force=True)
    assert_same(pool.read(server, "vm"), (workdir / "a.img").read_bytes(), "the volume")


@pytest.mark.slow
def test_disk_moves_to_ceph_and_back(server, workdir):
    with contextlib.closing(Cluster()) as cluster, Disk(server.socket("vm"), 2) as disk:
        cluster.run("rbd", "create", "--size", "8M", "vm")
        source = f"rbd://rbd/vm,conf={cluster.conf},user=vm,shared"
        workload = Workload(disk, 5, span=SIZE)
        move.move(server, source, workload=workload)
        (workdir / "peer").mkdir()
        with Server(workdir / "peer", f"--disk=vm={source}") as peer:
            settle(peer)
            Ctl(server.rpc_path)("same-data", "vm", "--peer", peer.rpc_path)
        move.move(server, new := workdir / "b.img", workload=workload)
        assert_same(workload.finish(), new.read_bytes(), "the image")
