"""Why a guest is slow: disks that are really throttled, full, frozen or cut off."""

import contextlib
import os
import re
import subprocess

import pytest

from ferrule_ctl import activity, causes, rpc, show
from harness.blk import Disk, Op, Status
from harness.ctl import Ctl
from harness.full import Volume, small_file_system
from harness.memory import KIB, MIB
from harness.nvme_host import free_port
from harness.relay import Relay
from harness.server import TIMEOUT, Server, wait_for

CAUSES = ("limit", "space", "path", "device")
NO_DELAYS = {f"{kind}_{op}_latency": 0 for kind in ("avg", "p99") for op in ("read", "write")}
NQN = "nqn.2026-01.test:slow"
SLOWEST = 4 * KIB  # bytes a second: a read of 1 MiB outlasts any wait of a test


def story_when(server, name, cause, words=""):
    """The first in which nearly all the time has this cause, and the verdict has these words."""
    client = rpc.Client([str(server.rpc_path)], TIMEOUT)

    def look():
        story = show.gather(client, name, 0.02)
        share = (story["activity"]["waits"] or {}).get(cause, 0)
        return share > 0.9 and re.search(words, story["verdict"][0]) and story

    story = wait_for(look, f"{name} to wait for its {cause}")
    print(show.render(story))
    return story


def waits(server, bdev):
    [found] = [one for one in server.rpc("ferrule_get_waits") if one["name"] == bdev]
    return {cause: found[cause] for cause in CAUSES}


def serve_layer(server, name, base):
    server.rpc("bdev_passthru_create", name=name, base_bdev_name=base)
    server.rpc("vhost_create_blk_controller", ctrlr=name, dev_name=name)


def assert_drains(disk):
    assert {request.status for request in disk.drain()} == {Status.OK}


def test_a_throttled_disk_names_its_limit_its_guest_and_its_queues(serve):
    server = serve("--disk=vm=null:1G", "--disk=calm=null:1G")
    ctl = Ctl(server.rpc_path)
    server.rpc("bdev_set_qos_limit", name="vm", bytes_per_sec=SLOWEST)
    with Disk(server.socket("vm")) as disk:
        disk.submit(Op.READ, 0, MIB)
        story = story_when(server, "vm", "limit")
        page, top = ctl("show", "vm", "--interval=10ms"), ctl("top", "--once", "--interval=10ms")
        print(top)
        server.rpc("bdev_set_qos_limit", name="vm", bytes_per_sec=0)
        assert_drains(disk)
    verdict = (
        "throttled: its requests spend 100% of their time waiting for its limit (bandwidth=4K); "
        "`ferrulectl limit vm` changes that"
    )
    assert page.startswith(f"Verdict  {verdict}\n")
    assert top.startswith(f"vm: {verdict}\n")
    assert top.split()[-5:] == ["100%", "0%", "0%", "0%", "bandwidth=4K"]
    assert story["guest"]["pid"] == os.getpid()
    assert [(queue["index"], queue["in_flight"]) for queue in story["queues"]] == [(0, 1)]
    assert f"Queues   0 on core {story['reactors'][0]['core']}: 1 in flight; its reactor" in page
    assert "Polling  adaptive\n" in page
    assert f"Stack    socket {server.socket('vm')}\n" in page
    before = waits(server, "vm")
    server.rpc("bdev_reset_iostat")
    server.take_over()
    assert waits(server, "vm") == before


def test_slow_storage_is_not_taken_for_the_limit_under_it(serve):
    server = serve("--disk=base=null:1G,no-socket")
    slow = NO_DELAYS | {"avg_read_latency": 5000, "p99_read_latency": 5000}
    server.rpc("bdev_delay_create", name="vm", base_bdev_name="base", **slow)
    server.rpc("vhost_create_blk_controller", ctrlr="vm", dev_name="vm")
    server.rpc("bdev_set_qos_limit", name="base", bytes_per_sec=10 * MIB)
    with Disk(server.socket("vm")) as disk:
        for size in 512, 512 * KIB:
            disk.read(0, size)
        client = rpc.Client([str(server.rpc_path)], TIMEOUT)
        report = next(activity.watch(client, lambda: disk.read(0, 512)))
    own, under = waits(server, "vm"), waits(server, "base")
    assert own["limit"] == under["limit"] > 0
    assert own["device"] >= 10e6
    [stats] = server.rpc("bdev_get_iostat", name="vm")["bdevs"]
    assert sum(own.values()) == stats["read_latency_ticks"]
    [_, row], [reactor] = report["disks"], report["reactors"]
    assert causes.verdict(row | {"causes": []})[0].startswith("not held back: ")
    calm = row | {"waits": {"device": 1}}
    assert causes.holding_back(calm, report | {"reactors": [reactor | {"busy": 0.5}]}) == []
    [busy] = causes.holding_back(calm, report | {"reactors": [reactor | {"busy": 0.95}]})
    assert busy.startswith(f"busy core: the reactor on core {reactor['core']} is 95% busy")


def test_a_groups_limit_under_a_pool_and_a_layer_is_found(serve):
    server = serve()
    server.rpc("ferrule_pool_create", name="p", source="ram:16M")
    server.rpc("ferrule_disk_add", disk="v=pool://p/v,size=4M,no-socket")
    serve_layer(server, "vm", "v")
    device = server.rpc("ferrule_get_pools")[0]["bdev"]
    server.rpc("ferrule_qos_group_set", group="g", bytes_per_sec=SLOWEST)
    server.rpc("bdev_set_qos_limit", name=device, group="g")
    with Disk(server.socket("vm")) as disk:
        disk.submit(Op.WRITE, 0, bytes([1]) * MIB)
        story = story_when(server, "vm", "limit")
        server.rpc("bdev_set_qos_limit", name=device, group="")
        assert_drains(disk)
    assert "the limit of group g (bandwidth=4K); `ferrulectl group g`" in story["verdict"][0]
    assert [layer["bdev"] for layer in story["stack"]] == ["vm", "v", device]


def test_a_full_pool_is_named_through_a_layer(serve):
    server = serve()
    server.rpc("ferrule_pool_create", name="p", source="ram:16M")
    free = server.rpc("ferrule_get_pools")[0]["free"]
    server.rpc("ferrule_disk_add", disk="v=pool://p/v,size=4M,no-socket")
    server.rpc("ferrule_disk_add", disk=f"hog=pool://p/hog,size={free},reserve")
    serve_layer(server, "vm", "v")
    with Disk(server.socket("vm")) as disk:
        disk.submit(Op.WRITE, 0, bytes([1]) * 4 * KIB)
        story_when(server, "vm", "space")
        server.rpc("ferrule_get_health", check=True)
        story_when(server, "vm", "space", "^out of space: .* pool p is full")
        server.rpc("ferrule_disk_remove", name="hog")
        server.rpc("bdev_lvol_delete", name="p/hog")
        assert_drains(disk)


def test_a_file_system_that_fills_and_then_freezes(workdir):
    with small_file_system("ext4") as root:
        volume = Volume(root)
        volume.image.touch()
        os.truncate(volume.image, 8 * MIB)
        with (
            Server(workdir, f"--disk=vm={volume.image}") as server,
            Disk(server.socket("vm")) as disk,
        ):
            volume.fill()
            disk.submit(Op.WRITE, 0, bytes(MIB))
            story_when(server, "vm", "space", "^out of space: .*; free space on its file system")
            volume.make_room()
            assert_drains(disk)
            server.rpc("ferrule_get_health", check=True)
            subprocess.run(["fsfreeze", "--freeze", root], check=True)
            try:
                disk.submit(Op.WRITE, 2 * MIB, bytes(4 * KIB))
                # The server itself says that it has stalled only after 3 s.
                frozen = story_when(server, "vm", "device", "^no answer: .* 1 request|^stalled: ")
            finally:
                subprocess.run(["fsfreeze", "--unfreeze", root], check=True)
            assert_drains(disk)
    assert "its storage was full, for " in show.render(frozen)


def test_a_pool_whose_journal_finds_no_room_waits_for_space(workdir):
    with small_file_system("ext4") as root, Server(workdir) as server:
        volume = Volume(root)
        volume.image.touch()
        os.truncate(volume.image, 32 * MIB)
        server.rpc("ferrule_pool_create", name="p", source=str(volume.image))
        server.rpc("ferrule_disk_add", disk="vm=pool://p/v,size=4M")
        with Disk(server.socket("vm")) as disk:
            disk.write(0, bytes([1]) * 4 * KIB)
            # As a sparse copy of the pool would have, the rest of its journal becomes a hole.
            subprocess.run(["fallocate", "--dig-holes", volume.image], check=True)
            volume.fill()
            disk.submit_range(Op.WRITE_ZEROES, 0, 4 * KIB)
            try:
                story_when(server, "vm", "space")
            finally:
                volume.make_room()
            assert_drains(disk)


@contextlib.contextmanager
def target(workdir):
    """Gives its port."""
    (workdir / "target").mkdir()
    port = free_port()
    export = f"--export=d=nvme+tcp://127.0.0.1:{port}/{NQN},any-host"
    with Server(workdir / "target", "--disk=d=ram:32M", export):
        yield port


@pytest.mark.parametrize("on_pool", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_lost_path_is_named_with_its_address(serve, workdir, on_pool):
    with target(workdir) as port, Relay(port) as relay:
        url = f"nvme+tcp://127.0.0.1:{relay.port}/{NQN}"
        with Server(workdir) as server:
            if on_pool:
                server.rpc("ferrule_pool_create", name="p", source=url)
            server.rpc("ferrule_disk_add", disk="vm=pool://p/v,size=4M" if on_pool else f"vm={url}")
            with Disk(server.socket("vm")) as disk:
                disk.write(0, bytes([1]) * 4 * KIB)
                disk.flush()
                assert waits(server, "vm")["path"] == 0
                relay.cut()
                disk.submit(Op.READ, 0, 4 * KIB)
                story_when(server, "vm", "path", f"^no path: .*{re.escape(url)} is .*the network")
                relay.restore()
                assert_drains(disk)


@pytest.mark.slow
def test_writes_that_are_held_after_a_failover_wait_for_a_path(workdir):
    with (
        target(workdir) as port,
        Relay(port) as first,
        Relay(port) as second,
        Server(workdir) as server,
    ):
        for relay in first, second:
            address = {"trtype": "tcp", "traddr": "127.0.0.1", "trsvcid": str(relay.port)}
            server.rpc(
                "bdev_nvme_attach_controller",
                name="n",
                subnqn=NQN,
                multipath="multipath",
                **address,
            )
        server.rpc("vhost_create_blk_controller", ctrlr="vm", dev_name="nn1")
        with Disk(server.socket("vm")) as disk:
            first.hold()
            disk.submit(Op.WRITE, 0, bytes(4 * KIB))
            wait_for(lambda: any(len(link.held) > 512 for link in first.links))
            first.cut()
            story = story_when(server, "vm", "path", "and then go on by themselves")
            assert_drains(disk)
    assert len(story["paths"]) == 2


def test_the_last_errors_are_shown_newest_first_after_the_guest_has_gone(serve):
    server = serve("--disk=base=null:1G,no-socket")
    server.rpc("bdev_error_create", base_name="base")
    server.rpc("vhost_create_blk_controller", ctrlr="vm", dev_name="EE_base")
    server.rpc(
        "bdev_error_inject_error", name="EE_base", io_type="read", error_type="failure", num=10
    )
    with Disk(server.socket("vm")) as disk:
        for number in range(10):
            assert disk.wait(disk.submit(Op.READ, number * 512, 512)).status == Status.IOERR
    wait_for(lambda: not server.rpc("vhost_get_controllers")[0]["sessions"])
    story = show.gather(rpc.Client([str(server.rpc_path)], TIMEOUT), "vm", 0)
    print(show.render(story))
    offsets = [one["offset"] for one in story["recent_errors"]["requests"]]
    assert offsets == [number * 512 for number in range(9, 1, -1)]
    assert " ago: read of 512 at byte 4608: Input/output error\n" in show.render(story)
    assert (story["verdict"], story["guest"]) == (["idle: no request has ended"], None)


def test_a_disk_whose_image_is_missing_says_so(serve, workdir):
    state = "--state-file", workdir / "state.json"
    (workdir / "img").write_bytes(bytes(MIB))
    with serve(*state) as server:
        server.rpc("ferrule_disk_add", disk="vm=img")
    (workdir / "img").unlink()
    page = Ctl(serve(*state).rpc_path)("show", "vm", "--interval=10ms")
    print(page)
    assert page.startswith("Verdict  no storage: ")
    assert "No such file" in page


@pytest.mark.parametrize(
    ("words", "name"),
    [
        (["qemu", "-name", "guest=a,,b,debug-threads=on"], "a,b"),
        (["qemu", "-name", "web,process=x"], "web"),
        (["qemu", "-name"], None),
    ],
)
def test_a_guest_is_named_as_qemu_names_it(words, name):
    assert show.guest_name(words) == name
