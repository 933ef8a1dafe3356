"""Runs ferrule and the tests' front end inside a guest, for a test on the host to call.

One long-lived process, since an emulated CPU takes seconds to start Python. A call is one line of
JSON on a serial port, and so is its reply.
"""

import concurrent.futures
import contextlib
import hashlib
import io
import json
import runpy
import socket
import subprocess
import sys
import threading
import traceback
from pathlib import Path

from harness.blk import Disk, Op, Shape
from harness.memory import MIB, GuestMemory, Region
from harness.model import Workload
from harness.server import ROOT, RpcError, Server, wait_for

PORT = "nvme-agent"
TOOL = str(ROOT / "tools/ferrule-nvme")
SPAN = MIB  # of each disk, that a workload covers


class Agent:
    def __init__(self):
        self.directory = Path("/run/ferrule")
        self.directory.mkdir()
        self.server = None
        self.tool = runpy.run_path(TOOL)
        self.disks, self.workloads, self.loads = {}, {}, {}
        self.threads = concurrent.futures.ThreadPoolExecutor(8)

    def start(self, *args, prefix=()):
        self.server = Server(self.directory, *args, prefix=prefix)
        self.server.wait_until_started()

    def end(self):
        """Stops the server, which must exit cleanly, and returns its log."""
        for _, stop in self.loads.values():
            stop.set()
        concurrent.futures.wait(future for future, _ in self.loads.values())
        for disk in self.disks.values():
            disk.close()
        server, self.server = self.server, None
        self.disks, self.workloads, self.loads = {}, {}, {}
        if server:
            server.stop()
        return server.log() if server else ""

    def server_call(self, method):
        return getattr(self.server, method)()

    def rpc(self, method, **params):
        return self.server.rpc(method, **params)

    def wait_for_log(self, text):
        wait_for(lambda: text in self.server.log(), text)

    def program(self, *words):
        """Returns its status and output. The tool runs in this interpreter, to save the start."""
        if words[0] == TOOL:
            output, sys.argv = io.StringIO(), list(words)
            with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
                return self.tool["main"](), output.getvalue()
        done = subprocess.run(words, capture_output=True, text=True, check=False, timeout=120)
        return done.returncode, done.stdout + done.stderr

    def connect(self, name, queues=1, beside=None):
        """Plays the guest of a disk, or that of `beside` too, and returns its configuration."""
        memory = self.disks[beside].memory if beside else GuestMemory(Region(MIB, 16 * MIB))
        self.disks[name] = Disk(self.server.socket(name), queues, memory=memory)
        return self.disks[name].config()._asdict()

    def disk_call(self, name, method, *args):
        getattr(self.disks[name], method)(*args)

    def status(self, name, op, offset, length, segments=()):
        """Reads, or writes the letter w, and returns the request's status."""
        disk, data = self.disks[name], b"w" * length if op == Op.WRITE else length
        return disk.wait(disk.submit(op, offset, data, shape=Shape(segments=segments))).status

    def work(self, name, count):
        """Checks `count` more random requests against a model, and leaves others in flight."""
        if name not in self.workloads:
            self.workloads[name] = Workload(self.disks[name], name, span=SPAN, depth=16)
        self.workloads[name].run(count)

    def fill(self, name):
        """Submits a full depth of them, and does not wait."""
        self.workloads[name].check()
        self.workloads[name].fill()

    def load(self, name):
        """Goes on with that in the background."""

        def run():
            while not stop.is_set():
                self.work(name, 1)

        stop = threading.Event()
        self.work(name, 1)
        self.loads[name] = self.threads.submit(run), stop

    def advance(self, name):
        """Waits until a load has done more than it can have had in flight. Raises its failure."""
        (future, _), workload = self.loads[name], self.workloads[name]
        goal = workload.completed + 2 * workload.depth
        wait_for(lambda: workload.completed >= goal or future.done(), f"the load on {name}")
        if future.done():
            future.result()

    def failure(self, name):
        """Waits for a load to fail and for all its requests to end, and says how it failed."""
        error = self.loads.pop(name)[0].exception()
        self.disks[name].drain()
        return str(error)

    def finish(self, name):
        """Ends a workload, and returns the hash of what the disk's first SPAN bytes must be."""
        if name in self.loads:
            future, stop = self.loads.pop(name)
            stop.set()
            future.result()
        return hashlib.sha256(self.workloads.pop(name).finish()).hexdigest()


class RemoteAgent:
    """The host's end, with the Agent's methods."""

    def __init__(self, folder):
        self._path = folder / "agent"
        self.devices = [
            *("-chardev", f"socket,id=agent,path={self._path},server=on,wait=off"),
            *("-device", "virtio-serial-pci,id=agents,max_ports=2,bus=pcie.0,addr=0x1e"),
            *("-device", f"virtserialport,bus=agents.0,chardev=agent,name={PORT}"),
        ]

    def launch(self, guest, environment):
        with socket.socket(socket.AF_UNIX) as channel:
            channel.connect(str(self._path))
            self._port = channel.makefile("rw")
        guest.start(f"{environment} PYTHONPATH=tests exec python3 {__file__}")

    def __getattr__(self, method):
        def call(*args, **options):
            print(json.dumps([method, args, options]), file=self._port, flush=True)
            reply = json.loads(self._port.readline())
            if "rpc_error" in reply:
                raise RpcError(reply["rpc_error"])
            assert "failure" not in reply, f"in the guest: {reply['failure']}"
            return reply["result"]

        return call


def main():
    ports = Path("/sys/class/virtio-ports").glob("*/name")
    [name] = [file.parent.name for file in ports if file.read_text().strip() == PORT]
    agent = Agent()
    with open(f"/dev/{name}", "r+b", buffering=0) as port, open(port.fileno(), "rb") as lines:
        for line in lines:
            method, args, options = json.loads(line)
            try:
                reply = {"result": getattr(agent, method)(*args, **options)}
            except RpcError as error:
                reply = {"rpc_error": error.args[0]}
            except Exception:
                reply = {"failure": traceback.format_exc()}
            rest = json.dumps(reply).encode() + b"\n"
            while rest:
                rest = rest[port.write(rest) :]


if __name__ == "__main__":
    sys.exit(main())
