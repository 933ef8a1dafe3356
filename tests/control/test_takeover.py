"""A new server takes the place of a running one, and its guests and clients notice nothing."""

import contextlib
import json
import os
import socket
import urllib.request

import pytest

from harness.blk import Disk, Op
from harness.memory import KIB, MIB, PAGE, Region, pages
from harness.model import Workload
from harness.nvme_host import NQN, free_port
from harness.protocol import Disconnected, Message, Protocol, frame
from harness.rig import CPUS, threads
from harness.server import Server, wait_for
from harness.state import STATE, config, disks, image, saved
from harness.takeover import Link, running
from harness.views import everything


@pytest.fixture
def attach():
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(Disk(*args, **options))


def totals(server):
    keys = "num_read_ops", "num_write_ops", "bytes_read", "bytes_written", "num_unmap_ops"
    bdevs = server.rpc("bdev_get_iostat")["bdevs"]
    return {bdev["name"]: [bdev[key] for key in keys] for bdev in bdevs}


@pytest.mark.parametrize("flags", [[STATE], []], ids=["state-file", "no-state-file"])
def test_busy_guests_of_every_kind_of_disk_go_on(serve, workdir, attach, flags):
    server = serve(*flags, "--disk", f"a={image(workdir / 'a.img', MIB)}", "--disk", "b=ram:1M")
    server.rpc("bdev_uring_create", name="c", filename=str(image(workdir / "c.img", 2 * MIB)))
    server.rpc("bdev_split_create", base_bdev="c", split_count=2)
    server.rpc("vhost_create_blk_controller", ctrlr="c", dev_name="cp1")
    guests = [
        attach(server.socket("a"), 2),
        attach(server.socket("b"), without_protocol=Protocol.MEM_SLOTS),
        attach(server.socket("c"), 3, without_protocol=Protocol.INFLIGHT_SHMFD),
    ]
    workloads = [Workload(disk, seed) for seed, disk in enumerate(guests)]
    before = everything(server)[0], config(server)
    with running(*workloads):
        for _ in range(3):
            server.take_over()
    models = [workload.finish() for workload in workloads]
    assert (workdir / "a.img").read_bytes() == models[0]
    assert (workdir / "c.img").read_bytes()[MIB:] == models[2]
    assert (everything(server)[0], config(server)) == before
    for disk in guests:
        assert disk.stop() == [ring.next_avail for ring in disk.rings]
    assert "resumes" not in server.log()


def test_adopted_session_is_a_whole_one(serve, workdir, attach):
    server = serve(STATE, "--disk", f"vm={image(workdir / 'vm.img')}")
    disk = attach(server.socket("vm"), 2)
    disk.write(0, b"a" * 512)
    sessions = server.rpc("vhost_get_controllers")[0]["sessions"]
    server.take_over()
    assert server.rpc("vhost_get_controllers")[0]["sessions"] == sessions

    server.rpc("ferrule_disk_resize", name="vm", size="2M")
    assert disk.back_channel.receive()
    assert disk.size == 2 * MIB
    disk.unplug(region := disk.plug(Region(1 << 32, MIB)))
    region.close()
    disk.reset()
    assert disk.read(0, 512, queue=1) == b"a" * 512
    with pytest.raises(Disconnected):
        attach(server.socket("vm"))
    disk.reconnect()
    assert disk.read(0, 512) == b"a" * 512


def test_dirty_log_of_a_migration_carries_over(serve, attach):
    server = serve("--disk", "vm=ram:1M")
    disk = attach(server.socket("vm"))
    log = disk.start_logging()
    server.take_over()
    log.clear()
    request = disk.wait(disk.submit(Op.READ, 0, 4 * PAGE))
    data = request.buffers[1]
    wait_for(lambda: pages(data.address, data.length) <= log.pages(), "the pages to be logged")


def test_counters_and_settings_carry_over(serve, workdir, attach):
    port = free_port()
    flags = "--metrics", f"127.0.0.1:{port}", "-f", workdir / "pid"
    server = serve(*flags, "--disk", f"a={image(workdir / 'a.img')}", "--disk", "b=ram:1M")
    for name in "ab":
        Workload(attach(server.socket(name)), 1, span=64 * KIB).finish()
    server.rpc("bdev_set_qos_limit", name="a", rw_ios_per_sec=5000)
    server.rpc("vhost_controller_set_coalescing", ctrlr="b", delay_base_us=9, iops_threshold=999)
    server.rpc("log_set_level", level="INFO")

    def counters():
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as page:
            lines = page.read().decode().splitlines()
        return [line for line in lines if line.startswith("ferrule_bdev") and "_total" in line]

    before = totals(server), counters(), config(server)
    assert before[1]
    server.take_over()
    assert (totals(server), counters(), config(server)) == before
    assert server.rpc("log_get_level") == "INFO"
    assert (workdir / "pid").read_text() == f"{server.pid}\n"


def test_writes_that_a_limit_holds_or_that_share_a_block_are_not_lost(serve, attach):
    server = serve("--disk", "limited=null:1M")
    server.rpc("bdev_set_qos_limit", name="limited", rw_mbytes_per_sec=1)
    server.rpc("bdev_malloc_create", name="m", num_blocks=64, block_size=4096)
    server.rpc("vhost_create_blk_controller", ctrlr="m", dev_name="m", emulate_512=True)
    workload = Workload(attach(server.socket("m"), 2), 1)
    limited = attach(server.socket("limited"))
    writes = [limited.submit(Op.WRITE, 0, bytes(512 * KIB)) for _ in range(12)]  # for 6 s
    with running(workload):
        server.take_over()
    workload.finish()
    for write in writes:
        limited.finish(write)


def test_successor_keeps_the_state_file(serve, workdir):
    server = serve(STATE)
    server.rpc("ferrule_disk_add", disk="a=null:1M")
    server.take_over()
    server.rpc("ferrule_disk_add", disk="b=null:1M")
    calls = saved(workdir)
    server.kill()
    assert list(disks(serve(STATE))) == ["a", "b"]
    assert saved(workdir) == calls


@pytest.mark.skipif(len(CPUS) < 2, reason="needs two cores")
def test_takeover_changes_the_cores(serve, attach):
    server = serve("--disk", "vm=ram:1M", "-m", f"[{CPUS[0]}]")
    workload = Workload(attach(server.socket("vm"), 2), 1)
    with running(workload):
        server.take_over("--disk", "vm=ram:1M", "-m", f"[{CPUS[1]}]")
    workload.finish()
    reactors = [task for task in threads(server) if task["Name"].startswith("reactor")]
    assert [task["Cpus_allowed_list"] for task in reactors] == [str(CPUS[1])]


def test_clients_that_come_or_speak_meanwhile_wait(serve, attach):
    server = serve("--disk", "a=ram:1M", "--disk", "b=ram:1M")
    disk = attach(server.socket("a"))
    request = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "spdk_get_version"}).encode()
    with server.connect() as early, socket.socket(socket.AF_UNIX) as front_end:
        early.send(request + b"\n")
        assert early.receive()["result"]
        link = Link(server)
        link.hold("sealed")
        with server.connect() as late:
            for client in early, late:
                client.send(request)
            front_end.connect(str(server.socket("b")))
            front_end.sendall(frame(Message.GET_FEATURES))
            disk.connection.send(Message.GET_FEATURES)
            write = disk.submit(Op.WRITE, 0, b"w" * 512)
            link.finish()
            server.follow(link.successor)
            assert early.receive()["result"] == late.receive()["result"]
        assert front_end.recv(20)[12:] == disk.connection.reply(Message.GET_FEATURES)[0]
    disk.finish(write)


def test_no_write_to_a_target_waits_for_a_fence(serve, workdir, attach):
    (workdir / "far").mkdir()
    url = f"nvme+tcp://127.0.0.1:{free_port()}/{NQN}"
    with Server(workdir / "far", "--disk", "ns=ram:1M", "--export", f"ns={url},any-host"):
        server = serve()
        server.rpc("bdev_nvme_set_options", keep_alive_timeout_ms=60_000)  # a fence of minutes
        server.rpc("ferrule_disk_add", disk=f"vm={url}")
        workload = Workload(attach(server.socket("vm"), 2), 1)
        with running(workload):
            server.take_over()
            server.take_over()
        workload.finish()
        server.stop()


def test_descriptors_do_not_pile_up(serve, workdir, attach):
    server = serve(STATE, "--disk", f"a={image(workdir / 'a.img')}", "--disk", "b=ram:1M")
    guests = [attach(server.socket(name), 2) for name in "ab"]

    def count():
        server.take_over()
        for disk in guests:
            disk.read(0, 512)
            disk.read(0, 512, queue=1)
        return len(os.listdir(f"/proc/{server.pid}/fd"))

    first = count()
    wait_for(lambda: count() <= first, "as few descriptors as the first successor had", 10)
