"""A disk that grows while QEMU is not listening."""

import os

from harness.server import Server
from lab.guest import Guest, vhost_disk

SIZE = 64 << 20


def test_guest_sees_growth_from_while_it_was_paused_or_the_server_was_down(folder, image):
    path = image("growing.img", SIZE)
    arguments = "--disk", f"vm={path}"

    def await_size(size):
        guest.until(f"[ $(cat /sys/block/vda/size) = {size // 512} ]", timeout=60)
        guest.run(f"echo end | dd of=/dev/vda bs=4k seek={size // 4096 - 1} conv=sync,fsync")
        assert path.read_bytes()[size - 4096 :].startswith(b"end\n")

    with Server(folder, *arguments) as first:
        device = vhost_disk(first.socket("vm"), "vm", "num-queues=2")
        with Guest(*device, modules=["virtio_blk"], programs=[], cpus=2) as guest:
            assert guest.disk("vm") == "vda"
            guest.qmp("stop")
            os.truncate(path, 2 * SIZE)
            first.rpc("bdev_aio_rescan", name="vm")
            guest.qmp("query-status")  # by its reply, QEMU has had time to ignore the news
            guest.qmp("cont")
            await_size(2 * SIZE)

            first.kill()
            os.truncate(path, 3 * SIZE)
            with Server(folder, *arguments):
                await_size(3 * SIZE)
