"""A server with disks that tests make over RPC."""

import collections
import contextlib
import itertools
import os
import resource
from pathlib import Path

from harness.blk import Disk
from harness.memory import KIB, MIB
from harness.protocol import Connection
from harness.server import RpcError, Server, wait_for

CPUS = sorted(os.sched_getaffinity(0))[:2]
FILE_BACKENDS = ["aio", "uring"]
BACKENDS = ["malloc", *FILE_BACKENDS]

Usage = collections.namedtuple("Usage", "descriptors sessions shared_mappings mappings resident")


def proc_status(directory):
    lines = (directory / "status").read_text().splitlines()
    return {key: value.strip() for key, _, value in (line.partition(":") for line in lines)}


def threads(server):
    for task in Path(f"/proc/{server.pid}/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            yield proc_status(task)


class Export:
    """A bdev and its controller. With faults=True or a delay, a layer lies between the two.

    With split=True the controller serves a split of one part on top of that. The part does its own
    read-modify-write, so the layer sees each step. It is for a rig that is not cleared.
    """

    def __init__(
        self,
        rig,
        name,
        backend="malloc",
        *,
        size=8 * MIB,
        block_size=512,
        faults=False,
        delay_us=0,
        split=False,
        bdev=None,
        **controller,
    ):
        self.rig, self.name, self.backend, self.size = rig, name, backend, size
        self.socket = rig.directory / name
        self.image = rig.directory / f"{name}.img"
        base = {"name": name, "block_size": block_size, "num_blocks": size // block_size}
        if backend in FILE_BACKENDS:
            self.image.touch()
            os.truncate(self.image, size)
            base = {"name": name, "block_size": block_size, "filename": str(self.image)}
        self._calls = [(f"bdev_{backend}_create", base | (bdev or {}))]
        self.top = name
        if faults:
            self.top = f"EE_{name}"
            self._calls.append(("bdev_error_create", {"base_name": name}))
        elif delay_us:
            self.top = f"slow_{name}"
            kinds = "avg_read", "p99_read", "avg_write", "p99_write"
            layer = {"name": self.top, "base_bdev_name": name}
            layer |= {f"{kind}_latency": delay_us for kind in kinds}
            self._calls.append(("bdev_delay_create", layer))
        if split:
            self._calls.append(("bdev_split_create", {"base_bdev": self.top, "split_count": 1}))
        controller |= {"ctrlr": name, "dev_name": self.top + ("p0" if split else "")}
        self._calls.append(("vhost_create_blk_controller", controller))

    def create(self):
        for method, params in self._calls:
            self.rig.rpc(method, **params)

    def attach(self, *args, **options):
        return self.rig.closing.enter_context(Disk(self.socket, *args, **options))

    def warm(self):
        """A RAM disk's first write goes to a worker, where later ones can overtake it."""
        self.rig.rpc("vhost_create_blk_controller", ctrlr="warm", dev_name=self.top)
        with Disk(self.rig.directory / "warm") as disk:
            disk.write(0, bytes(512))
        wait_for(lambda: not self.rig.rpc("vhost_get_controllers", name="warm")[0]["sessions"])
        self.rig.rpc("vhost_delete_controller", ctrlr="warm")

    def connect(self):
        return self.rig.closing.enter_context(Connection.open(self.socket))

    def inject(self, io_type, error_type, count=1):
        fault = {"io_type": io_type, "error_type": error_type, "num": count}
        self.rig.rpc("bdev_error_inject_error", name=self.top, **fault)

    def stall(self, io_type="all"):
        self.inject(io_type, "pending", 1_000_000)

    def release(self):
        self.inject("clear", "failure")

    def sessions(self):
        return self.rig.rpc("vhost_get_controllers", name=self.name)[0]["sessions"]

    def wait_in_flight(self, count):
        def reached():
            return sum(session["inflight_task_cnt"] for session in self.sessions()) == count

        wait_for(reached, f"{count} requests in flight")

    def wait_unused(self):
        wait_for(lambda: not self.sessions(), "the session to end")

    def delete_bdev(self):
        self.rig.rpc(f"bdev_{self.backend}_delete", name=self.name)

    def delete_controller(self):
        self.rig.rpc("vhost_delete_controller", ctrlr=self.name)

    def remove(self):
        """Removes whatever the test has left of it."""
        if self.top.startswith("EE_"):
            with contextlib.suppress(RpcError):
                self.release()
        if self.socket.exists():
            self.wait_unused()
            self.delete_controller()
        # A layer whose base goes first is remembered, and waits for the base to come back.
        for create, _ in reversed(self._calls[:-1]):
            name = self.name if create == self._calls[0][0] else self.top
            with contextlib.suppress(RpcError):
                self.rig.rpc(create.replace("_create", "_delete"), name=name)
        self.image.unlink(missing_ok=True)


class Rig:
    """A server with a reactor on each of CPUS. `options` go to Server."""

    def __init__(self, directory, **options):
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self.directory, self._options = Path(directory), options
        self.exports = []
        self.closing = contextlib.ExitStack()
        self._numbers = itertools.count()
        self._neighbour = None
        self.start()

    def start(self):
        """Starts a server, with the exports of the last one."""
        self.server = Server(self.directory, "-m", str(CPUS).replace(" ", ""), **self._options)
        self.rpc = self.server.rpc
        self.proc = Path(f"/proc/{self.server.pid}")
        for export in self.exports:
            export.create()

    def export(self, *args, **options):
        self.exports.append(Export(self, f"disk{next(self._numbers)}", *args, **options))
        self.exports[-1].create()
        return self.exports[-1]

    def check_neighbour(self):
        """Shows that another disk, with a queue on each reactor, and the RPC socket are served."""
        if not self._neighbour:
            self._neighbour = self.export().attach(len(CPUS))
        self._neighbour.reconnect()
        for queue in range(len(CPUS)):
            data = os.urandom(4 * KIB)
            self._neighbour.write(0, data, queue=queue)
            assert self._neighbour.read(0, len(data), queue=queue) == data
        assert self.rpc("vhost_get_controllers")
        assert self.rpc("bdev_get_bdevs")

    def threads(self):
        return threads(self.server)

    def reactors(self):
        """The /proc status of each reactor's thread, by its CPU."""
        reactors = (task for task in self.threads() if task["Name"].startswith("reactor"))
        found = {int(task["Cpus_allowed_list"]): task for task in reactors}
        assert sorted(found) == CPUS
        return found

    def wait_asleep(self):
        def asleep():
            return all(status["State"].startswith("S") for status in self.reactors().values())

        wait_for(asleep, "the reactors to sleep")

    def usage(self):
        mappings = (self.proc / "maps").read_text().splitlines()
        status = proc_status(self.proc)
        return Usage(
            descriptors=len(os.listdir(self.proc / "fd")),
            sessions=sum(task["Name"].startswith("disk") for task in self.threads()),
            # An aio context is kept for the next channel.
            shared_mappings=sum(m.split()[1].endswith("s") and "[aio]" not in m for m in mappings),
            mappings=len(mappings),
            resident=int(status["RssAnon"].split()[0]) * KIB,
        )

    def wait_released(self, before):
        """Waits until it has no more descriptors, sessions or shared mappings than `before`."""

        def released():
            return all(now <= then for now, then in zip(self.usage()[:3], before[:3], strict=True))

        wait_for(released, f"the server to return to {before}")

    def clear(self):
        self.closing.close()
        self._neighbour = None
        while self.exports:
            self.exports.pop().remove()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.closing.close()
        self.server.stop()
