"""io_destroy() takes tens of milliseconds, so no start, hang-up, deletion or exit calls it."""

import os

from harness.blk import Disk
from harness.memory import KIB, MIB
from harness.server import wait_for

IMAGES = 8


def test_images_and_guests_in_turn_share_one_aio_context(serve, workdir):
    trace = workdir / "trace"
    strace = ["strace", "-Dqfo", trace, "-e", "trace=io_setup,io_destroy"]
    names = [f"vm{number}" for number in range(IMAGES)]
    server = serve(prefix=strace, env=os.environ | {"ASAN_OPTIONS": "detect_leaks=0"})
    for name in names:  # not by flags, whose disks start together if they are slow
        (workdir / f"{name}.img").write_bytes(bytes(MIB))
        server.rpc("ferrule_disk_add", disk=f"{name}={name}.img,engine=aio")

    def disconnected():
        return not any(entry["sessions"] for entry in server.rpc("vhost_get_controllers"))

    for name in names:
        data = os.urandom(4 * KIB)
        with Disk(server.socket(name)) as disk:
            disk.write(0, data)
            assert disk.read(0, len(data)) == data
        assert (workdir / f"{name}.img").read_bytes().startswith(data)
        wait_for(disconnected)
        server.rpc("vhost_delete_controller", ctrlr=name)
        server.rpc("bdev_aio_delete", name=name)
    server.stop()
    calls = trace.read_text()
    assert (calls.count("io_setup("), calls.count("io_destroy(")) == (1, 0)
