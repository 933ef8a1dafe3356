"""Storage that is slow, locked or missing delays only its own disk, and is tried again."""

import contextlib
import fcntl
import json
import os
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.blk import Disk
from harness.server import TIMEOUT, wait_for
from harness.state import STATE, disks, image, limit, saved, unrestored
from harness.views import names, served

MARK = b"slow".ljust(512)
IN_FLIGHT_LOCKS = 1 << 48  # docs/formats.md has the layout


@contextlib.contextmanager
def dead_writer(path):
    """Holds the lock of a server whose I/O may be in flight, without that of one that is alive."""
    with path.open("r+b") as file:
        byte = IN_FLIGHT_LOCKS + (os.getpid() << 20)
        fcntl.fcntl(file, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_RDLCK, 0, byte, 1, 0))
        yield


@contextlib.contextmanager
def hanging_open(faults):
    faults.slow_opens = 0
    try:
        yield
    finally:
        faults.slow_opens = -1


@pytest.fixture(params=["dead-writer", "hanging-open"])
def slow(request, workdir):
    """A context in which slow.img cannot be served, and the environment for the server."""
    path = image(workdir / "slow.img", first_bytes=MARK)
    if request.param == "dead-writer":
        return dead_writer(path), None
    faults = request.getfixturevalue("faults")
    return hanging_open(faults), faults.environment


def save_disks(serve, workdir):
    with serve(STATE) as server:
        server.rpc("ferrule_disk_add", disk="slow=slow.img")
        server.rpc("bdev_set_qos_limit", name="slow", rw_ios_per_sec=5000)
        server.rpc("ferrule_disk_add", disk=f"quick={image(workdir / 'quick.img')}")


def check_quick_disk(server):
    wait_for(server.socket("quick").exists, "the other socket")
    with Disk(server.socket("quick")) as guest:
        guest.write(0, b"q" * 512)


def test_late_failure_of_the_only_disk_still_ends_the_server(serve, workdir, faults):
    with hanging_open(faults):
        server = serve("--disk=slow=slow.img", env=faults.environment)
    assert server.process.wait(TIMEOUT) == 1
    server.kill()
    assert "slow.img: cannot open it" in server.log()


def test_slow_disk_delays_no_other_and_serves_the_guest_that_waited(serve, workdir, slow):
    hindrance, environment = slow
    save_disks(serve, workdir)
    with ThreadPoolExecutor() as pool:
        with hindrance:
            server = serve(STATE, env=environment)
            check_quick_disk(server)
            assert disks(server)["slow"]["state"] == "starting"
            assert disks(server)["slow"]["source"] == str(workdir / "slow.img")
            assert server.socket("slow").exists()

            def read():
                with Disk(server.socket("slow")) as guest:
                    return guest.read(0, 512)

            reading = pool.submit(read)
            server.rpc("ferrule_disk_add", disk="more=ram:1M")
            assert not reading.done()
        assert reading.result() == MARK
    assert limit(server, "slow") == 5000


def test_sigterm_ends_a_server_whose_flag_disk_is_slow(serve, slow):
    hindrance, environment = slow
    with hindrance:
        server = serve("--disk=slow=slow.img", "--disk=quick=ram:1M", env=environment)
        check_quick_disk(server)
        assert served(server) == {"slow": None, "quick": "quick"}
        server.stop()
        assert not server.socket("slow").exists()


def test_slow_disk_can_be_removed(serve, workdir, slow):
    hindrance, environment = slow
    save_disks(serve, workdir)
    with hindrance:
        server = serve(STATE, env=environment)
        check_quick_disk(server)
        server.rpc("ferrule_disk_remove", name="slow")
        assert "slow" not in str(saved(workdir))
        assert not server.socket("slow").exists()

    def add_again():
        with server.connect() as client:
            params = {"disk": "slow=slow.img"}
            client.send({"jsonrpc": "2.0", "id": 1, "method": "ferrule_disk_add", "params": params})
            return "result" in client.receive()

    wait_for(add_again, "the name and the image to be free")
    assert limit(server, "slow") == 0


def test_sigterm_ends_a_call_that_waits_for_its_disk(serve, workdir, slow):
    hindrance, environment = slow
    server = serve(STATE, env=environment)
    with hindrance, server.connect() as client:
        params = {"disk": "slow=slow.img"}
        client.send({"jsonrpc": "2.0", "id": 1, "method": "ferrule_disk_add", "params": params})
        wait_for(lambda: "slow" in disks(server), "the call to begin")
        server.rpc("ferrule_disk_add", disk="quick=ram:1M")
        server.stop()
        assert "result" not in (client.receive() or {})
    assert "slow" not in str(saved(workdir))


def test_image_that_is_missing_at_the_start_is_tried_again(serve, workdir):
    image(workdir / "slow.img", first_bytes=MARK)
    save_disks(serve, workdir)
    (workdir / "slow.img").rename(workdir / "away")
    server = serve(STATE)
    wait_for(lambda: disks(server)["slow"]["state"] == "failed", "the first try")
    assert "No such file" in disks(server)["slow"]["cause"]
    assert "slow" not in names(server)
    (workdir / "away").rename(workdir / "slow.img")
    with Disk(server.socket("slow")) as guest:
        assert guest.read(0, 512) == MARK
        assert limit(server, "slow") == 5000
        wait_for(lambda: disks(server)["slow"]["guest"], "the guest to be noted")
        assert disks(server)["slow"] == {
            "name": "slow",
            "socket": str(server.socket("slow")),
            "bdev": "slow",
            "guest": True,
            "source": str(workdir / "slow.img"),
            "state": "up",
            "cause": None,
        }
    assert unrestored(server) == []


def test_a_config_finds_its_volume_on_storage_that_is_slow(serve, workdir):
    with serve(f"--pool=lvs={image(workdir / 'slow.img', 8 << 20)}") as server:
        server.rpc("ferrule_disk_add", disk="vm=pool://lvs/vm,size=1M")
        with Disk(server.socket("vm")) as disk:
            disk.write(0, MARK)
    calls = [
        {"method": "bdev_aio_create", "params": {"name": "drive", "filename": "slow.img"}},
        {"method": "vhost_create_blk_controller", "params": {"ctrlr": "vm", "dev_name": "lvs/vm"}},
    ]
    (workdir / "c.json").write_text(json.dumps({"subsystem": "bdev", "config": calls}))
    with dead_writer(workdir / "slow.img"):
        server = serve(STATE, "--config=c.json")
        assert disks(server)["vm"]["state"] == "waiting"
        server.stop()
        server = serve(STATE)
    with Disk(server.socket("vm")) as disk:
        assert disk.read(0, 512) == MARK
