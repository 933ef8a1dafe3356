"""A guest whose QEMU never reconnects runs verified fio while its server is replaced."""

import json
import time

import pytest

from harness.server import Server
from lab.fio import Load
from lab.guest import Guest


def upgrade_under_load(folder, image, count):
    """A delay keeps the queue deep, which an emulated guest cannot. Returns the blocks verified."""
    file = {"name": "file", "filename": str(image(f"vm{count}.img", 16 << 30)), "block_size": 512}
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
    with Server(folder, "-c", path) as server:
        disk = "-chardev", f"socket,id=vm,path={server.socket('vm')}"
        disk += "-device", "vhost-user-blk-pci,id=vm,chardev=vm,num-queues=1"
        with Guest(*disk, modules=["virtio_blk"], programs=["fio"]) as guest:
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
