"""Stands between a server and its successor, and holds a takeover at any of its messages."""

import contextlib
import json
import os
import socket
import struct
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from harness.server import TIMEOUT, wait_for

HEADER = struct.Struct("=8sI4x")
FDS_AT_ONCE = 250
STEPS = ["hello", "described", "prepared", "sealed", "accepted", "committed", "concluded"]
FROM_SUCCESSOR = STEPS[0:5:2]


class Link:
    """The successor connects to this, in place of the server's RPC socket."""

    def __init__(self, server, *args):
        aside = server.directory / "aside.sock"
        server.rpc_path.rename(aside)
        with socket.socket(socket.AF_UNIX) as listener:
            listener.settimeout(TIMEOUT)
            listener.bind(str(server.rpc_path))
            listener.listen()
            self.successor = server.start_successor(*args)
            self._new, _ = listener.accept()
        aside.rename(server.rpc_path)
        self._old = socket.socket(socket.AF_UNIX)
        self._old.connect(str(server.rpc_path))
        for end in self._new, self._old:
            end.settimeout(TIMEOUT)
        self._steps = iter(STEPS)
        self._held = None
        self.messages = {}

    def _receive(self, source):
        def read(size):
            data = b""
            while len(data) < size:
                part = source.recv(size - len(data))
                assert part, "a server has hung up"
                data += part
            return data

        magic, length = HEADER.unpack(read(HEADER.size))
        message = json.loads(read(length))
        batches = range(0, len(message["descriptors"]), FDS_AT_ONCE)
        return magic, message, [socket.recv_fds(source, 1, FDS_AT_ONCE)[1] for _ in batches]

    def deliver(self):
        """Sends the message that is held, with whatever the test has changed in it."""
        if not self._held:
            return
        sink, magic, message, batches = self._held
        text = json.dumps(message).encode()
        with contextlib.suppress(ConnectionError):
            sink.sendall(HEADER.pack(magic, len(text)) + text)
            for fds in batches:
                socket.send_fds(sink, [b"\0"], fds)
        self._drop()

    def _drop(self):
        for fds in self._held[-1] if self._held else ():
            for fd in fds:
                os.close(fd)
        self._held = None

    def hold(self, step):
        """Passes messages on until this one has been sent, and returns it."""
        while step not in self.messages:
            self.deliver()
            expected = next(self._steps)
            ends = self._new, self._old
            source, sink = ends if expected in FROM_SUCCESSOR else reversed(ends)
            self._held = sink, *self._receive(source)
            self.messages[expected] = self._held[2]
            assert self.messages[expected]["step"] == expected, self.messages[expected]
        return self.messages[step]

    def finish(self):
        self.hold(STEPS[-1])
        self.deliver()
        self.close()

    def close(self):
        self._drop()
        self._new.close()
        self._old.close()


def refusal(server, *args, status=1, **popen):
    """Returns what a successor says that must fail, and leave the server running."""
    successor = server.start_successor(*args, stderr=subprocess.PIPE, text=True, **popen)
    try:
        wait_for(lambda: {successor.poll(), server.process.poll()} != {None}, "the refusal")
    finally:
        successor.kill()
    _, said = successor.communicate(timeout=TIMEOUT)
    assert (successor.returncode, server.process.poll()) == (status, None), said
    return said


@contextlib.contextmanager
def repeating(*actions):
    """Calls each again and again meanwhile, on a thread of its own."""
    stop = threading.Event()

    def repeat(action):
        while not stop.is_set():
            action()

    with ThreadPoolExecutor(len(actions)) as threads:
        futures = [threads.submit(repeat, action) for action in actions]
        try:
            yield
        finally:
            stop.set()
    for future in futures:
        future.result()


@contextlib.contextmanager
def running(*workloads):
    """Keeps each Workload busy meanwhile, and lets each do some more at the end."""
    with repeating(*(partial(workload.run, 8) for workload in workloads)):
        yield
    for workload in workloads:
        workload.run(40)
