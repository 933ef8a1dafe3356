"""A guest whose QEMU never reconnects runs verified fio while its server is replaced."""

import contextlib
import json
import time

import pytest

from harness.manager import Manager
from harness.server import Server
from lab.fio import Load
from lab.guest import Guest


def write_config(folder, disk):
    """A delay keeps the queue deep, which an emulated guest cannot."""
    file = {"name": "file", "filename": str(disk), "block_size": 512}
    latencies = {
        f"{kind}_{op}_latency": 5000 for kind in ("avg", "p99") for op in ("read", "write")
    }
    calls = {
        "bdev_uring_create": file,
        "bdev_delay_create": {"name": "vm", "base_bdev_name": "file", **latencies},
        "vhost_create_blk_controller": {"ctrlr": "vm", "dev_name": "vm"},
    }
    config = [{"method": method, "params": params} for method, params in calls.items()]
    path = folder / "config.json"
    path.write_text(json.dumps({"subsystems": [{"subsystem": "bdev", "config": config}]}))
    return path


def boot(server):
    disk = "-chardev", f"socket,id=vm,path={server.socket('vm')}"
    disk += "-device", "vhost-user-blk-pci,id=vm,chardev=vm,num-queues=1"
    return Guest(*disk, modules=["virtio_blk"], programs=["fio"])


def upgrade_under_load(folder, image, count):
    """Returns the blocks verified."""
    config = write_config(folder, image(f"vm{count}.img", 16 << 30))
    with Server(folder, "-c", config) as server, boot(server) as guest:
        load = Load(guest, "vm")
        for number in range(count):
            server.take_over()
            time.sleep(0.05)
            if number % 10 == 2:
                guest.qmp("stop")
                server.take_over()
                guest.qmp("cont")
                load.advance()
        verified = load.finish()
        assert "disconnected" not in str(guest.qmp("query-chardev"))
        return verified


def test_upgrades_lose_no_request(folder, image):
    assert upgrade_under_load(folder, image, 10) > 0


@pytest.mark.slow
@pytest.mark.timeout(0)
def test_hundred_upgrades(folder, image):
    verified = upgrade_under_load(folder, image, 100)
    print(f"{verified} blocks verified")
    assert verified > 0


def test_crashes_under_a_service_manager_lose_no_request(folder, image):
    config = write_config(folder, image("crashes.img", 16 << 30))
    with (
        contextlib.closing(Manager(folder, "-c", config)) as manager,
        boot(manager.start()) as guest,
    ):
        load = Load(guest, "vm")
        replays = 0
        for number in range(3):
            if number == 1:
                manager.take_over()
            if number == 2:
                guest.qmp("stop")
            manager.wait_stored(1)
            manager.server.kill()
            manager.start()
            guest.qmp("cont")
            load.advance()
            replays += "requests that were in flight" in manager.server.log()
        assert load.finish() > 0
        assert "disconnected" not in str(guest.qmp("query-chardev"))
        print(f"{replays} of the kills left requests in flight")
