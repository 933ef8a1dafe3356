"""RBD images as disks: their data, sources, methods, sizes and identities."""

import json
import os
import re
from pathlib import Path

from harness.blk import Op, Status
from harness.ctl import Ctl
from harness.memory import GIB, KIB, MIB, Region
from harness.model import assert_same, compare_with_model
from harness.protocol import BACKEND_CONFIG_CHANGE
from harness.rig import CPUS, threads
from harness.ring import Buffer
from harness.server import wait_for
from harness.state import STATE, cause, config, disks, health, leave

OLD, NEW = b"o" * 4096, b"n" * 4096


def test_data_is_what_ceph_exports(cluster, image, host, attach):
    """The clone's parent is full of data, which no zeroing may bring back."""
    parent = os.urandom(4 * MIB)
    cluster.rbd("import", "--object-size=1M", "-", "parent", input=parent)
    cluster.rbd("snap", "create", "parent@base")
    cluster.rbd("clone", "--rbd-default-clone-format=2", "parent@base", "clone")
    cluster.rbd("namespace", "create", "rbd/tenant")
    image("--image-feature=layering", name="tenant/plain")
    server = host("a", "-m", str(CPUS).replace(" ", ""))
    server.rpc("ferrule_disk_add", disk=f"vm={cluster.source('clone')}")
    server.rpc("ferrule_disk_add", disk=f"plain={cluster.source('tenant/plain')},block-size=4k")

    disk = attach(server, "vm", 2)
    disk.write_zeroes(MIB + 512, 2 * MIB, unmap=True)
    expected = parent[: MIB + 512] + bytes(2 * MIB) + parent[3 * MIB + 512 :]
    assert_same(disk.read(0, 4 * MIB), expected, "the clone")
    model = compare_with_model(disk, seed=1, count=400)
    assert_same(cluster.rbd("export", "clone", "-"), model, "the export")
    assert_same(cluster.rbd("export", "parent", "-"), parent, "the parent")

    disk = attach(server, "plain")
    model = compare_with_model(disk, seed=2, count=200, span=2 * MIB)
    disk.write(512, NEW[:512])
    expected = model[:512] + NEW[:512] + model[1024:]
    assert_same(cluster.rbd("export", "rbd/tenant/plain", "-")[: 2 * MIB], expected, "the export")
    disk.discard(0, 16 * MIB)
    assert b"rbd_data" not in cluster.run("rados", "-p", "rbd", "-N", "tenant", "ls")
    assert Ctl(server.rpc_path).json("list", "plain")[0]["source"] == "rbd://rbd/tenant/plain"


def test_library_is_loaded_on_first_use_and_keeps_off_the_reactor(cluster, image, host, attach):
    names = image(), image()
    server = host("a", "-m", f"[{CPUS[0]}]", "--disk=ram=ram:1M")
    assert not re.search("librbd|librados", Path(f"/proc/{server.pid}/maps").read_text())
    before = {task["Pid"] for task in threads(server)}
    ctl = Ctl(server.rpc_path)
    for name in names:
        source = f"rbd://rbd/{name},conf=ceph.conf,user=client.vm,keyring=keyring"
        ctl("add", f"{name}={source}", cwd=cluster.folder)
    watchers = [cluster.ask("status", name)["watchers"] for name in names]
    assert len({watcher["address"] for [watcher] in watchers}) == 1

    def added():
        """Those of calls and checks come and go."""
        new = [task for task in threads(server) if task["Pid"] not in before]
        return [task for task in new if not re.match("rpc|object|health|image", task["Name"])]

    assert {"rbd-submit", "msgr-worker-0"} <= {task["Name"] for task in added()}
    for task in added():
        assert CPUS[0] not in os.sched_getaffinity(int(task["Pid"])) or len(CPUS) == 1, task
    for name in names:
        ctl("remove", name)
    wait_for(lambda: not added(), "the library's threads to end")
    assert cluster.ask("status", names[0])["watchers"] == []


def test_mistakes_are_explained(cluster, image, host, workdir):
    server, good, cached = host("a"), image(), image()
    cluster.rbd("config", "image", "set", cached, "rbd_cache", "true")
    wrong = workdir / "wrong.keyring"
    cluster.run("ceph-authtool", "-C", wrong, "--gen-key", "-n", "client.vm")
    conf = f",conf={cluster.conf}"
    for source, words in {
        f"rbd://rbd{conf}": "write rbd://POOL",
        f"rbd://rbd/a/b/c{conf}": "write rbd://POOL",
        f"rbd://rbd/{good}@{conf}": "write rbd://POOL",
        f"rbd://rbd/{'x' * 256}{conf}": "at most 255",
        f"rbd://nowhere/{good}{conf}": "no such pool",
        f"rbd://rbd/{good},conf={workdir}/absent": "cannot read Ceph's configuration",
        cluster.source("absent"): "no such image",
        cluster.source(f"{good}@absent"): "no such snapshot",
        f"{cluster.source(good)},keyring={wrong}": "cannot connect to Ceph as client.vm",
        cluster.source(good, "reader"): "profile rbd",
        cluster.source(cached): "sets rbd_cache to true",
    }.items():
        assert words in cause(server, "ferrule_disk_add", disk=f"vm={source}"), source
    assert disks(server) == {}
    server.rpc("ferrule_disk_add", disk=f"vm={cluster.source(good, 'reader')},ro")


def test_spdk_methods_and_their_restoring(cluster, image, host):
    first, second = image(), image()
    key = re.search(r"client.vm]\nkey = (.*)", cluster.keyring.read_text())[1]
    registration = {"user_id": "vm", "config_file": str(cluster.conf)}
    registration |= {"config_param": {"rbd_cache": "true"}, "core_mask": f"[{CPUS[0]}]"}
    inline = {"user_id": "vm", "config": {"mon_host": cluster.monitor, "key": key}}
    inline["config"]["keyring"] = "/dev/null"
    geometry = {"pool_name": "rbd", "block_size": 4096}
    server = host("a", STATE)
    rpc = server.rpc

    assert rpc("bdev_rbd_register_cluster", name="c", **registration) == "c"
    assert rpc("bdev_rbd_create", rbd_name=first, cluster_name="c", **geometry) == "Ceph0"
    assert rpc("bdev_rbd_create", name="inline", rbd_name=second, **geometry, **inline) == "inline"
    assert rpc("bdev_rbd_get_clusters_info") == [{"cluster_name": "c", **registration}]
    assert rpc("bdev_rbd_resize", name="Ceph0", new_size=32) is True
    assert "shrinking" in cause(server, "bdev_rbd_resize", name="Ceph0", new_size=31)
    assert "Ceph0 uses it" in cause(server, "bdev_rbd_unregister_cluster", name="c")
    typo = {"name": "d", "config_file": str(cluster.conf), "config_param": {"mon_hots": "x"}}
    assert "no setting mon_hots" in cause(server, "bdev_rbd_register_cluster", **typo)
    assert key not in json.dumps(rpc("bdev_get_bdevs")) + server.log()

    calls = config(server)
    server.stop()
    server = host("a", STATE)
    assert config(server) == calls
    [bdev] = server.rpc("bdev_get_bdevs", name="Ceph0")
    assert (bdev["product_name"], bdev["num_blocks"]) == ("Ceph Rbd Disk", 32 * MIB // 4096)
    assert bdev["driver_specific"]["rbd"]["rbd_name"] == first
    assert "fenced" not in server.log()
    server.rpc("bdev_rbd_delete", name="Ceph0")
    server.rpc("bdev_rbd_unregister_cluster", name="c")
    assert "no Ceph cluster" in cause(server, "bdev_rbd_get_clusters_info", name="c")


def test_resize_by_either_side_reaches_the_guest(cluster, image, host, attach):
    name = image()
    server = host("a", f"--disk=vm={cluster.source(name)}", f"--disk=ro={cluster.source(name)},ro")
    disk, reader = attach(server), attach(server, "ro")
    assert disk.size == reader.size == 16 * MIB
    disk.write(0, OLD)
    Ctl(server.rpc_path)("resize", "vm", "+4M")
    assert disk.back_channel.receive()[0] == BACKEND_CONFIG_CHANGE
    assert disk.size == cluster.ask("info", name)["size"] == 20 * MIB
    cluster.rbd("resize", name, "--size=24M")
    wait_for(lambda: disk.size == reader.size == 24 * MIB, "the new size")
    disk.write(24 * MIB - 4096, NEW)
    assert reader.read(24 * MIB - 4096, 4096) == NEW
    cluster.rbd("resize", name, "--size=8M", "--allow-shrink")
    assert disk.wait(disk.submit(Op.READ, 8 * MIB - 512, 4096)).status == Status.IOERR
    wait_for(lambda: disk.size == 8 * MIB, "the new size")


def test_running_guest_never_gets_a_namesake(cluster, image, host, attach):
    name = image()
    flag = f"--disk=vm={cluster.source(name)}"
    server = host("a", flag)
    disk = attach(server)
    disk.write(0, OLD)
    cluster.rbd("rename", name, f"{name}-old")
    wait_for(lambda: health(server)["state"] == "deleted")
    cluster.rbd("import", "-", name, input=NEW * 256)
    wait_for(lambda: health(server)["state"] == "replaced")
    assert disk.read(0, 4096) == OLD

    server.stop()
    server = host("a", flag)
    disk.reconnect()
    request = disk.submit(Op.READ, 0, 4096)
    wait_for(lambda: "not the one that the guest runs on" in (disks(server)["vm"]["cause"] or ""))
    assert disk.reap() == []
    cluster.rbd("rename", name, f"{name}-new")
    cluster.rbd("rename", f"{name}-old", name)
    assert disk.finish(request) == OLD

    leave(server, disk)
    cluster.rbd("rename", name, f"{name}-old")
    cluster.rbd("rename", f"{name}-new", name)
    wait_for(lambda: health(server)["state"] == "replaced")
    assert attach(server).read(0, 4096) == NEW


def test_front_end_that_truncates_its_memory_harms_nobody(cluster, image, host, attach):
    """The library's own threads touch that memory, and must survive the SIGBUS."""
    server = host("a", f"--disk=vm={cluster.source(image())}")
    for op in Op.WRITE, Op.READ:
        disk = attach(server)
        disk.write(0, OLD)
        os.ftruncate(disk.plug(Region(GIB, MIB)).fd, 0)
        disk.post_data(op, 0, [Buffer(GIB, 8 * KIB, op == Op.READ)])
        assert disk.connection.ended()
        leave(server, disk)
    assert attach(server).read(MIB, 4096) == bytes(4096)
