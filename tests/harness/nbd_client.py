"""An NBD client that sends whatever it is told to, and wrappers for the real ones."""

import json
import socket
import struct
import subprocess
from enum import IntEnum

from harness.server import TIMEOUT

OPTION_MAGIC, REQUEST_MAGIC = 0x49484156454F5054, 0x25609513
SIMPLE_MAGIC, CHUNK_MAGIC = 0x67446698, 0x668E33EF
ACK, ERROR = 1, 1 << 31
UNSUPPORTED, POLICY, INVALID, UNKNOWN, TOO_BIG = (ERROR | code for code in (1, 2, 3, 6, 9))
FUA, NO_HOLE, REQ_ONE = 1, 2, 8


class Option(IntEnum):
    EXPORT_NAME, ABORT, LIST, STARTTLS, INFO, GO = 1, 2, 3, 5, 6, 7
    STRUCTURED, LIST_CONTEXTS, SET_CONTEXTS = 8, 9, 10


class Command(IntEnum):
    READ, WRITE, DISC, FLUSH, TRIM, CACHE, ZERO, STATUS = range(8)


def run(*command):
    result = subprocess.run(
        list(map(str, command)), capture_output=True, timeout=TIMEOUT, check=False
    )
    assert result.returncode == 0, result.stderr.decode(errors="replace")
    return result.stdout


def info(url, *flags):
    return json.loads(run("nbdinfo", "--json", "--no-content", *flags, url))["exports"]


def extents(url, context="base:allocation"):
    listed = json.loads(run("nbdinfo", "--json", f"--map={context}", url))
    return [(one["offset"], one["length"], one["type"]) for one in listed]


def content(url):
    return run("nbdcopy", url, "-")


def counted(data):
    return struct.pack(">I", len(data)) + data


class Client:
    """Connects, and with a name goes on to that export."""

    def __init__(self, path, name=None, structured=True, contexts=()):
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(TIMEOUT)
        self.sock.connect(str(path))
        self.lengths = []
        assert self.receive(18) == b"NBDMAGICIHAVEOPT\0\3"
        self.sock.sendall(struct.pack(">I", 3))
        if name is not None:
            assert not structured or self.option(Option.STRUCTURED)[0] == ACK
            if contexts:
                self.contexts(Option.SET_CONTEXTS, name, *contexts)
            assert self.go(name) == ACK

    def receive(self, size):
        data = bytearray()
        while len(data) < size:
            if not (more := self.sock.recv(size - len(data))):
                raise ConnectionResetError
            data += more
        return bytes(data)

    def is_dropped(self):
        try:
            while self.sock.recv(1 << 20):
                pass
        except ConnectionResetError:
            pass
        return True

    def send_option(self, option, data=b""):
        self.sock.sendall(struct.pack(">QI", OPTION_MAGIC, option) + counted(data))

    def option_replies(self):
        """The type of the last, and the data of those before it."""
        earlier = []
        while True:
            _, _, kind, length = struct.unpack(">QIII", self.receive(20))
            earlier.append(self.receive(length))
            if kind == ACK or kind & ERROR:
                return kind, earlier[:-1]

    def option(self, option, data=b""):
        self.send_option(option, data)
        return self.option_replies()

    def go(self, name):
        return self.option(Option.GO, counted(name.encode()) + bytes(2))[0]

    def contexts(self, option, name, *queries):
        data = counted(name.encode()) + struct.pack(">I", len(queries))
        kind, replies = self.option(option, data + b"".join(counted(q.encode()) for q in queries))
        return [reply[4:].decode() for reply in replies] if kind == ACK else kind

    def submit(self, command, offset=0, length=0, data=b"", flags=0):
        length = length or len(data)
        header = struct.pack(
            ">IHHQQI", REQUEST_MAGIC, flags, command, len(self.lengths), offset, length
        )
        self.lengths.append(length if command == Command.READ else 0)
        self.sock.sendall(header + data)

    def reply(self):
        """The error and the data of the next."""
        error, data = 0, b""
        while struct.unpack(">I", self.receive(4)) == (CHUNK_MAGIC,):
            done, kind, _, length = struct.unpack(">HHQI", self.receive(16))
            payload = self.receive(length)
            if kind & 0x8000:
                (error,) = struct.unpack_from(">I", payload)
            else:
                data += payload[8 if kind == 1 else 4 :]
            if done:
                return error, data
        error, cookie = struct.unpack(">IQ", self.receive(12))
        return error, b"" if error else self.receive(self.lengths[cookie])

    def request(self, *args, **options):
        self.submit(*args, **options)
        return self.reply()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.sock.close()
