"""Plays systemd's part for one service: the notify socket and the descriptor store."""

import contextlib
import fcntl
import os
import select
import socket
import struct
import sys
import threading

from harness.server import Server, wait_for

STORED_SESSION = 0x10002
DATAGRAM = struct.Struct("=II")  # of a record: version, index
ENTRY = struct.Struct("=IIII")  # request, flags, size, descriptors
SO_PEEK_OFF = 42

# Runs a command with descriptors as systemd passes them: from 3 on, and for its own pid.
LAUNCH = """
import os, sys
for at, fd in enumerate(map(int, os.environ.pop("STORED", "").split()), 3):
    os.dup2(fd, at)
    os.close(fd)
os.execve(sys.argv[1], sys.argv[1:], os.environ | {"LISTEN_PID": str(os.getpid())})
"""
PREFIX = [sys.executable, "-ISc", LAUNCH]
HIGH_FD = 400  # above those that the stored ones become


def read_record(fd):
    """Returns the datagrams in a record socket, and leaves them there."""
    datagrams = []
    with socket.socket(fileno=os.dup(fd)) as sock, contextlib.suppress(BlockingIOError):
        sock.setsockopt(socket.SOL_SOCKET, SO_PEEK_OFF, 0)
        while True:
            datagrams.append(sock.recv(1 << 16, socket.MSG_PEEK | socket.MSG_DONTWAIT))
    return datagrams


def list_requests(datagram):
    requests, at = [], DATAGRAM.size
    while at < len(datagram):
        request, _, size, _ = ENTRY.unpack_from(datagram, at)
        requests.append(request)
        at += ENTRY.size + size
    return requests


class Manager:
    """`server` is the running one."""

    def __init__(self, directory, *args):
        self.directory, self.args = directory, args
        self.server = None
        self._store, self._said, self._removed = {}, [], []
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.bind(str(directory / "notify"))
        self.environment = os.environ | {"NOTIFY_SOCKET": str(directory / "notify")}
        self._lock, self._closed = threading.Lock(), False
        self._thread = threading.Thread(target=self._listen)
        self._thread.start()

    def _listen(self):
        while not self._closed:
            select.select([self._socket], [], [], 0.02)
            self._read()

    def _take(self, fields, fds):
        self._said.append(fields)
        for fd in fds:
            assert (fields["FDSTORE"], fields["FDNAME"] in self._store) == ("1", False)
            self._store[fields["FDNAME"]] = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, HIGH_FD)
            os.close(fd)
        if "FDSTOREREMOVE" in fields:
            self._removed.append(self._store.pop(fields["FDNAME"]))

    def _read(self):
        """Takes all that has been sent so far, and returns the store."""
        with self._lock:
            while select.select([self._socket], [], [], 0)[0]:
                text, fds, _, _ = socket.recv_fds(self._socket, 4096, 8)
                self._take(dict(line.split("=", 1) for line in text.decode().splitlines()), fds)
            return dict(self._store)

    @property
    def store(self):
        """The descriptors by name. They stay open until this is next asked for."""
        store = self._read()
        while self._removed and self._removed[0] not in store.values():
            os.close(self._removed.pop(0))
        return store

    def said(self, key):
        self._read()
        return [fields[key] for fields in self._said if key in fields]

    def launch(self):
        """Returns keywords for a command behind PREFIX, which hand it the store."""
        store = self.store
        passed = {"LISTEN_FDS": str(len(store)), "LISTEN_FDNAMES": ":".join(store)}
        passed["STORED"] = " ".join(map(str, store.values()))
        return {"env": self.environment | passed, "pass_fds": list(store.values())}

    def start(self, *args):
        """With the flags of the first start, unless others are given."""
        flags = *(args or self.args), "--qemu-version=9.2"
        self.server = Server(self.directory, *flags, prefix=PREFIX, **self.launch())
        return self.server

    def take_over(self):
        self.server.follow(self.server.start_successor(env=self.environment))

    def wait_stored(self, count):
        """Waits until so many sessions are between two messages, with their records written."""

        def is_whole(fd):
            datagrams = read_record(fd)
            return bool(datagrams) and list_requests(datagrams[-1])[-1] == STORED_SESSION

        wait_for(lambda: sum(map(is_whole, self.store.values())) == count, f"{count} records")

    def release(self):
        """As when the service is stopped."""
        for name in self.store:
            os.close(self._store.pop(name))

    def close(self):
        try:
            if self.server:
                self.server.stop()
        finally:
            self._closed = True
            self._thread.join()
            self.release()
            self._socket.close()
