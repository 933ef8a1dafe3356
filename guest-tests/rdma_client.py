"""Runs inside a guest, where its RDMA devices are: ferrule, and a front end on its disk.

usage: rdma_client.py FIFO   Each line of FIFO.in calls a method of Client; FIFO.out has the reply.
"""

import json
import os
import random
import sys
import tempfile
import traceback
from pathlib import Path

from harness.blk import Disk, Op, Shape, Status
from harness.memory import KIB, MIB, GuestMemory
from harness.model import Workload, assert_same
from harness.server import RpcError, Server, wait_for


def head(file, length):
    with open(file, "rb") as opened:
        return opened.read(length)


class Client:
    server = disk = workload = load = None

    def start(self, prefix=(), flags=(), **environment):
        self.server = Server(
            tempfile.mkdtemp(dir="/run"), *flags, prefix=prefix, env=os.environ | environment
        )

    def stop(self):
        """Returns the log, after the console of any guest."""
        if self.disk:
            self.disk.close()
        console = self.load.stop() if self.load else ""
        server, self.server, self.disk, self.load = self.server, None, None, None
        if server:
            server.stop()
        return console + server.log() if server else ""

    def rpc(self, method, **params):
        return self.server.rpc(method, **params)

    def refusal(self, method, **params):
        try:
            self.rpc(method, **params)
        except RpcError as error:
            return f"{error.message} {error.data}"
        raise AssertionError(f"{method} succeeded")

    def log(self):
        return self.server.log()

    def await_log(self, text):
        wait_for(lambda: text in self.log(), f"{text!r} in the log")

    def await_paths(self, key, *values):
        """Waits until every reactor has these values in one field of its paths."""

        def rows():
            groups = self.rpc("bdev_nvme_get_io_paths")["poll_groups"]
            return {tuple(path[key] for path in group["io_paths"]) for group in groups}

        wait_for(lambda: rows() == {values}, f"{key} {values}")

    def pinned_kib(self):
        status = Path(f"/proc/{self.server.pid}/status").read_text()
        return int(status.partition("VmPin:")[2].split()[0])

    def plug(self, bdev, queues=1):
        self.rpc("vhost_create_blk_controller", ctrlr="vm", dev_name=bdev)
        memory = GuestMemory.adjacent([4 * MIB] * 3)
        self.disk = Disk(self.server.socket("vm"), queues=queues, queue_size=512, memory=memory)

    def unplug(self):
        """Waits until ferrule has let go of the guest's memory."""
        before = self.pinned_kib()
        self.disk.close()
        self.disk = None
        wait_for(lambda: self.pinned_kib() <= before - 12 * KIB, "guest memory to be unpinned")

    def begin(self, seed):
        self.workload = Workload(self.disk, seed, span=MIB)

    def run(self, count):
        """Completes `count` random requests, and submits more."""
        self.workload.run(count)
        self.workload.fill()

    def finish(self, file):
        """Checks the disk against the model, both through ferrule and in the target's own file."""
        model = self.workload.finish()
        assert_same(head(file, len(model)), model, "the target's disk")

    def scatter(self, file, count, length):
        """Writes and reads `count` requests at once, with each page in a buffer of its own."""
        data = random.Random(count).randbytes(count * length)
        shape = Shape(segments=(4 * KIB,) * (length // (4 * KIB) - 1), skew=0, direct=0)
        # Pages come back off the free list in reverse, so that no two buffers are in a row.
        pages = [self.disk.memory.allocate(4 * KIB) for _ in range(len(data) // (4 * KIB))]
        for page in pages:
            self.disk.memory.free(page)
        for op in (Op.WRITE, Op.READ):
            requests = []
            for at in range(0, len(data), length):
                content = data[at : at + length] if op == Op.WRITE else length
                requests.append(self.disk.submit(op, at, content, shape=shape, publish=False))
            self.disk.publish()
            self.disk.drain()
            assert {request.status for request in requests} == {Status.OK}
        assert_same(b"".join(request.data for request in requests), data, "what was read")
        assert_same(head(file, len(data)), data, "the target's disk")

    def read_twice(self, fault):
        """Returns whether a buffer changed after its read had completed."""
        self.disk.write(0, b"a" * 4096 + b"b" * 4096)
        first = self.disk.buffer(bytes(4096), writable=True)
        self.disk.finish(self.disk.post_data(Op.READ, 0, [first]))
        Path(fault).touch()
        assert self.disk.read(4096, 4096) == b"b" * 4096
        return self.disk.memory.read(first.address, 4096) != b"a" * 4096

    def write_unacknowledged(self, fault, file):
        """Returns whether a write completed while the device could still read its buffer."""
        data = os.urandom(4096)
        Path(fault).touch()
        write = self.disk.submit(Op.WRITE, 0, data)
        wait_for(lambda: head(file, 4096) == data, "the write to land")
        # Two rounds later, the answer to the write has surely been taken.
        assert self.disk.read(0, 4096) == self.disk.read(0, 4096) == data
        early = write.status is not None
        Path(fault).unlink()
        self.disk.read(0, 4096)
        self.disk.finish(write)
        return early

    def write_lands(self, fault, file):
        """Returns whether a write succeeded, or changed the target's disk."""
        before = head(file, 8192)
        Path(fault).touch()
        write = self.disk.submit(Op.WRITE, 0, os.urandom(4096))
        self.disk.drain()
        return write.status == Status.OK or head(file, 8192) != before

    def read_without_receives(self, fault):
        """Submits more reads than there are receives posted, and does not wait for them."""
        Path(fault).touch()
        for _ in range(160):
            self.disk.submit(Op.READ, 0, 512, publish=False)
        self.disk.publish()

    def start_load(self, bdev, package):
        # Here, since imports take seconds in an emulated guest.
        from lab.uml import UserModeLoad

        self.rpc("vhost_create_blk_controller", ctrlr="vm", dev_name=bdev)
        self.load = UserModeLoad(Path(package), self.server.socket("vm"))

    def finish_load(self):
        return self.load.finish()


def main(fifo):
    client = Client()
    while True:
        method, args, options = json.loads(Path(f"{fifo}.in").read_text())
        try:
            reply = {"result": getattr(client, method)(*args, **options)}
        except Exception:
            reply = {"error": traceback.format_exc()}
        Path(f"{fifo}.out").write_text(json.dumps(reply))


if __name__ == "__main__":
    main(sys.argv[1])
