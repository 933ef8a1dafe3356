"""The front end's side of the vhost-user wire protocol."""

import array
import enum
import select
import socket
import struct

from harness.server import TIMEOUT

HEADER = struct.Struct("<III")
U64 = struct.Struct("<Q")
VERSION, REPLY, NEED_REPLY = 1, 4, 8
NO_FD = 0x100  # in the payload of SET_VRING_KICK, _CALL and _ERR
BACKEND_CONFIG_CHANGE = 2


class Message(enum.IntEnum):
    GET_FEATURES = 1
    SET_FEATURES = 2
    SET_OWNER = 3
    RESET_OWNER = 4
    SET_MEM_TABLE = 5
    SET_LOG_BASE = 6
    SET_LOG_FD = 7
    SET_VRING_NUM = 8
    SET_VRING_ADDR = 9
    SET_VRING_BASE = 10
    GET_VRING_BASE = 11
    SET_VRING_KICK = 12
    SET_VRING_CALL = 13
    SET_VRING_ERR = 14
    GET_PROTOCOL_FEATURES = 15
    SET_PROTOCOL_FEATURES = 16
    GET_QUEUE_NUM = 17
    SET_VRING_ENABLE = 18
    SET_BACKEND_REQ_FD = 21
    GET_CONFIG = 24
    SET_CONFIG = 25
    GET_INFLIGHT_FD = 31
    SET_INFLIGHT_FD = 32
    RESET_DEVICE = 34
    GET_MAX_MEM_SLOTS = 36
    ADD_MEM_REG = 37
    REM_MEM_REG = 38


class Feature(enum.IntFlag):
    SIZE_MAX = 1 << 1
    SEG_MAX = 1 << 2
    RO = 1 << 5
    BLK_SIZE = 1 << 6
    FLUSH = 1 << 9
    TOPOLOGY = 1 << 10
    CONFIG_WCE = 1 << 11
    MQ = 1 << 12
    DISCARD = 1 << 13
    WRITE_ZEROES = 1 << 14
    LOG_ALL = 1 << 26
    ANY_LAYOUT = 1 << 27
    INDIRECT_DESC = 1 << 28
    EVENT_IDX = 1 << 29
    PROTOCOL_FEATURES = 1 << 30
    VERSION_1 = 1 << 32
    RING_PACKED = 1 << 34


class Protocol(enum.IntFlag):
    MQ = 1 << 0
    LOG_SHMFD = 1 << 1
    REPLY_ACK = 1 << 3
    BACKEND_REQ = 1 << 5
    CONFIG = 1 << 9
    INFLIGHT_SHMFD = 1 << 12
    RESET_DEVICE = 1 << 13
    MEM_SLOTS = 1 << 15


class Disconnected(Exception):
    """The other side has ended the session."""


class Refused(Exception):
    """The back end has answered a message with a failure."""


def pair(first, second):
    """The payload of the messages that give a ring's index and a number."""
    return struct.pack("<II", first, second)


def frame(message, payload=b"", flags=VERSION):
    return HEADER.pack(message, flags, len(payload)) + payload


def ready(fds, timeout, events=select.POLLIN):
    """Waits for some of `fds`, and returns those. Unlike select(), it takes any number."""
    poller = select.poll()
    for fd in fds:
        poller.register(fd, events)
    return [fd for fd, _ in poller.poll(timeout * 1000)]


class Connection:
    """A vhost-user socket, or the front end's side of a back channel."""

    def __init__(self, sock):
        self.sock = sock
        self.sock.settimeout(TIMEOUT)
        self.acks = False  # whether tell() asks for an acknowledgement

    @classmethod
    def open(cls, path):
        sock = socket.socket(socket.AF_UNIX)
        try:
            sock.connect(str(path))
        except OSError:
            sock.close()
            raise
        return cls(sock)

    def send_bytes(self, data, fds=()):
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else []
        try:
            self.sock.sendmsg([data], rights)
        except ConnectionError as error:
            raise Disconnected from error

    def send(self, message, payload=b"", fds=(), flags=VERSION):
        self.send_bytes(frame(message, payload, flags), fds)

    def _receive_bytes(self, count, fds):
        data = b""
        while len(data) < count:
            try:
                piece, received, _, _ = socket.recv_fds(self.sock, count - len(data), 8)
            except ConnectionError as error:
                raise Disconnected from error
            if not piece:
                raise Disconnected
            data += piece
            fds += received
        return data

    def receive(self):
        """Returns the next message's number, flags, payload and descriptors."""
        fds = []
        message, flags, size = HEADER.unpack(self._receive_bytes(HEADER.size, fds))
        return message, flags, self._receive_bytes(size, fds), fds

    def reply(self, message):
        """Returns the payload and descriptors of the reply that is owed to `message`."""
        number, flags, payload, fds = self.receive()
        assert (number, flags) == (message, VERSION | REPLY)
        return payload, fds

    def ask(self, message, payload=b"", fds=()):
        """Sends a message that has a reply of its own, and returns that."""
        self.send(message, payload, fds)
        return self.reply(message)[0]

    def ask_number(self, message):
        return U64.unpack(self.ask(message))[0]

    def tell(self, message, payload=b"", fds=()):
        """Sends a message that has no reply, and checks the acknowledgement if there is one."""
        if isinstance(payload, int):
            payload = U64.pack(payload)
        self.send(message, payload, fds, VERSION | (NEED_REPLY if self.acks else 0))
        if self.acks and U64.unpack(self.reply(message)[0])[0]:
            raise Refused(message)

    def barrier(self):
        """Returns once the back end has handled every earlier message."""
        self.ask(Message.GET_FEATURES)

    def ended(self, timeout=TIMEOUT):
        """Waits for the other side to hang up, and says whether it did."""
        return bool(ready([self.sock], timeout, select.POLLRDHUP))

    def close(self):
        self.sock.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
