"""A server with a pool, and disks in it."""

import contextlib

from harness.blk import Disk
from harness.ctl import Ctl
from harness.memory import MIB
from harness.nvme_host import digest
from harness.server import wait_for
from harness.state import STATE, disks, image, settle

PIECE = MIB // 2


class Pooled:
    """Has the pool "fast" on the file pool.img. `serve` is the fixture."""

    def __init__(self, serve, directory, size=96 * MIB, *flags):
        self._serve, self._flags, self.directory = serve, flags, directory
        self.file = image(directory / "pool.img", size)
        self.start()
        self.ctl = Ctl(self.server.rpc_path)
        self.rpc("ferrule_pool_create", name="fast", source=str(self.file))

    def start(self):
        self.server = settle(self._serve(STATE, *self._flags))
        self.rpc = self.server.rpc

    def restart(self, kill=False):
        (self.server.kill if kill else self.server.stop)()
        self.start()

    def add(self, name, options=""):
        """Serves the volume of this name."""
        self.rpc("ferrule_disk_add", disk=f"{name}=pool://fast/{name},{options}")

    def remove(self, name):
        self.rpc("ferrule_disk_remove", name=name)

    def snapshot(self, name, snapshot):
        self.rpc("ferrule_snapshot_create", names=[name], snapshot=snapshot)

    def volumes(self):
        return {one["name"]: one for one in self.rpc("ferrule_get_volumes")}

    def pool(self):
        return self.rpc("ferrule_get_pools")[0]

    def cause(self, name):
        return wait_for(lambda: disks(self.server)[name]["cause"], f"{name}'s trouble")

    def read(self, name):
        return read(self.server, name)

    def write(self, name, offset, data):
        write(self.server, name, offset, data)


@contextlib.contextmanager
def guest(server, name):
    """A Disk, whose session has ended when the block has."""
    with Disk(server.socket(name)) as disk:
        yield disk
    wait_for(lambda: not disks(server)[name]["guest"], "the guest to leave")
    wait_for(lambda: not server.rpc("vhost_get_controllers", name=name)[0]["sessions"])


def read(server, name):
    with guest(server, name) as disk:
        size = disk.size
        return b"".join(disk.read(at, min(PIECE, size - at)) for at in range(0, size, PIECE))


def write(server, name, offset, data):
    with guest(server, name) as disk:
        for at in range(0, len(data), PIECE):
            disk.write(offset + at, data[at : at + PIECE])


def give_to_another_host(file):
    """Changes the boot and the host's name in each root, as docs/pool-format.md lays them out."""
    with file.open("r+b") as pool:
        for at in (0, 4096, 65536, 69632):
            pool.seek(at)
            root = patched(patched(pool.read(4096), 152, bytes(16)), 200, b"elsewhere\0")
            pool.seek(at)
            pool.write(patched(root, 8, digest(root[12:])))


def patched(data, offset, part):
    return data[:offset] + part + data[offset + len(part) :]
