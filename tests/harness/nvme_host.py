"""A scripted NVMe/TCP host, which can also break every rule."""

import socket
import struct
import uuid
from dataclasses import dataclass

from harness.server import TIMEOUT

NQN = "nqn.2026-01.test:disks"
HOST = "nqn.2026-01.test:host"
DISCOVERY = "nqn.2014-08.org.nvmexpress.discovery"

IC_REQUEST, IC_RESPONSE, H2C_TERMINATE, C2H_TERMINATE = range(4)
COMMAND, RESPONSE, H2C_DATA, C2H_DATA, R2T = 4, 5, 6, 7, 9
HEADER_DIGEST, DATA_DIGEST, LAST, SUCCESS = 1, 2, 4, 8
FLUSH, WRITE, READ, WRITE_ZEROES, DATASET = 0, 1, 2, 8, 9
GET_LOG, IDENTIFY, ABORT, SET_FEATURE, GET_FEATURE, EVENT, KEEP_ALIVE = 2, 6, 8, 9, 10, 12, 24
FABRICS, PROPERTY_SET, CONNECT, PROPERTY_GET = 0x7F, 0, 1, 4
CC, CSTS = 0x14, 0x1C
CAPSULE = 8192
BLOCK = 512


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def address(port):
    return {"trtype": "TCP", "adrfam": "IPv4", "traddr": "127.0.0.1", "trsvcid": str(port)}


def _crc_of_byte(value):
    for _ in range(8):
        value = value >> 1 ^ (0x82F63B78 if value & 1 else 0)
    return value


_CRC_TABLE = [_crc_of_byte(value) for value in range(256)]


def digest(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc = crc >> 8 ^ _CRC_TABLE[(crc ^ byte) & 0xFF]
    return struct.pack("<I", crc ^ 0xFFFFFFFF)


@dataclass
class Answer:
    status: int  # its type and code
    result: int = 0
    may_retry: bool = True
    data: bytes = b""
    sq_head: int | None = None  # None if the data stood for the response


class Queue:
    """One connection. `start` sends a command, and `wait` serves R2Ts until it is answered."""

    def __init__(self, port, digests=0, alignment=4, greet=True, receive_buffer=None):
        self.sock = socket.socket()
        if receive_buffer:
            self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        self.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.sock.settimeout(TIMEOUT)
        self.digests, self.alignment = digests, alignment
        self.piece = 1 << 20  # of H2CData
        self.answers = {}
        self._outgoing, self._incoming, self._cid = {}, {}, 0
        try:
            self.sock.connect(("127.0.0.1", port))
            if greet:
                self._greet()
        except OSError:
            self.sock.close()
            raise

    def _greet(self):
        header = struct.pack("<BBBBI", IC_REQUEST, 0, 128, 0, 128)
        self.send(header + struct.pack("<HBB116x", 0, self.alignment // 4 - 1, self.digests))
        reply = self._read(128)
        assert (reply[0], reply[11]) == (IC_RESPONSE, self.digests)

    def send(self, data):
        self.sock.sendall(data)

    def _read(self, size):
        data = b""
        while len(data) < size:
            if not (more := self.sock.recv(size - len(data))):
                raise ConnectionResetError("the target closed the connection")
            data += more
        return data

    def pdu(self, kind, specific, data=b"", flags=0):
        flags |= self.digests & (HEADER_DIGEST | (DATA_DIGEST if data else 0))
        start = 8 + len(specific) + (4 if flags & HEADER_DIGEST else 0)
        tail = data + (digest(data) if flags & DATA_DIGEST else b"")
        header = struct.pack(
            "<BBBBI", kind, flags, 8 + len(specific), start if data else 0, start + len(tail)
        )
        header += specific
        return header + (digest(header) if flags & HEADER_DIGEST else b"") + tail

    def receive(self):
        """Returns a PDU's type, flags, specific header and data, having checked its form."""
        header = self._read(24)
        kind, flags, size, offset, length = struct.unpack_from("<BBBBI", header)
        rest = header + self._read(length - 24)
        if kind == C2H_TERMINATE:
            return kind, flags, header[8:], b""
        assert size == 24 and offset % self.alignment == 0
        if self.digests & HEADER_DIGEST:
            assert rest[24:28] == digest(header)
        data = rest[offset:] if offset else b""
        if data and self.digests & DATA_DIGEST:
            data, sent = data[:-4], data[-4:]
            assert sent == digest(data)
        return kind, flags, header[8:], data

    def capsule(self, opcode, nsid=0, dwords=(), data=b"", length=0, in_capsule=None, sgl=None):
        """Returns a new command's id and its PDU."""
        self._cid = cid = (self._cid + 1) % 0xFFFF
        in_capsule = 0 < len(data) <= CAPSULE if in_capsule is None else in_capsule
        sgl = sgl or (0, len(data) or length, 0x01 if in_capsule else 0x5A)
        words = [*dwords, *[0] * (6 - len(dwords))]
        sqe = struct.pack("<BBHI16xQI3xB6I", opcode, 0x40, cid, nsid, *sgl, *words)
        self._outgoing[cid] = data
        return cid, self.pdu(COMMAND, sqe, data if in_capsule else b"")

    def start(self, *args, **options):
        cid, pdu = self.capsule(*args, **options)
        self.send(pdu)
        return cid

    def data_pdu(self, cid, tag, offset, data, flags=LAST):
        return self.pdu(H2C_DATA, struct.pack("<HHII4x", cid, tag, offset, len(data)), data, flags)

    def step(self):
        kind, flags, specific, data = self.receive()
        if kind == RESPONSE:
            result, head, _, cid, status = struct.unpack("<QHHHH", specific)
            data = self._incoming.pop(cid, b"")
            self.answers[cid] = Answer(status >> 1 & 0x7FF, result, not status >> 15, data, head)
            return
        cid, tag, offset, length = struct.unpack("<HHII4x", specific)
        if kind == R2T:
            for at in range(offset, offset + length, self.piece):
                end = min(at + self.piece, offset + length)
                last = LAST if end == offset + length else 0
                self.send(self.data_pdu(cid, tag, at, self._outgoing[cid][at:end], last))
            return
        assert (kind, offset, length) == (C2H_DATA, 0, len(data)) and flags & LAST
        if flags & SUCCESS:
            self.answers[cid] = Answer(0, data=data)
        else:
            self._incoming[cid] = data

    def wait(self, cid):
        while cid not in self.answers:
            self.step()
        self._outgoing.pop(cid, None)
        return self.answers.pop(cid)

    def attempt(self, *args, **options):
        return self.wait(self.start(*args, **options))

    def run(self, *args, **options):
        answer = self.attempt(*args, **options)
        assert answer.status == 0, f"status {answer.status:#x}"
        return answer

    def connect(self, nqn=NQN, host=HOST, qid=0, cntlid=0xFFFF, size=31, flags=0, keep_alive=0):
        data = struct.pack(
            "<16sH238x256s256s256x",
            uuid.uuid5(uuid.NAMESPACE_URL, ascii(host)).bytes,
            cntlid,
            nqn.encode(errors="surrogateescape"),
            host.encode(errors="surrogateescape"),
        )
        return self.attempt(FABRICS, CONNECT, (qid << 16, size | flags << 16, keep_alive), data)

    def start_write(self, lba, data, nsid=1, flags=0, **options):
        dwords = (lba & 0xFFFFFFFF, lba >> 32, len(data) // BLOCK - 1 | flags)
        return self.start(WRITE, nsid, dwords, data, **options)

    def start_read(self, lba, size, nsid=1):
        return self.start(READ, nsid, (lba & 0xFFFFFFFF, lba >> 32, size // BLOCK - 1), length=size)

    def write(self, *args, **options):
        status = self.wait(self.start_write(*args, **options)).status
        assert status == 0, f"status {status:#x}"

    def read(self, *args, **options):
        answer = self.wait(self.start_read(*args, **options))
        assert answer.status == 0, f"status {answer.status:#x}"
        return answer.data

    def await_end(self):
        """Reads until the target closes. Returns the status of its C2HTermReq, if it sent one."""
        fault = None
        try:
            while True:
                kind, _, specific, _ = self.receive()
                fault = specific[0] if kind == C2H_TERMINATE else fault
        except ConnectionError:
            return fault

    def close(self):
        self.sock.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


class Refused(Exception):
    """A Connect has failed."""


class Controller:
    """An enabled controller."""

    def __init__(self, port, nqn=NQN, host=HOST, keep_alive=0):
        self.port, self.nqn, self.host = port, nqn, host
        self.admin = Queue(port)
        self.queues = [self.admin]
        try:
            self.cntlid = self._join(self.admin, keep_alive=keep_alive) & 0xFFFF
            self.set_property(CC, 0x460001)
        except BaseException:
            self.close()
            raise

    def _join(self, queue, *args, **options):
        answer = queue.connect(self.nqn, self.host, *args, **options)
        if answer.status:
            raise Refused(f"status {answer.status:#x}")
        return answer.result

    def set_property(self, offset, value):
        self.admin.run(FABRICS, PROPERTY_SET, (0, offset, value))

    def get_property(self, offset):
        return self.admin.run(FABRICS, PROPERTY_GET, (offset == 0, offset)).result

    def queue(self, flags=0, **options):
        queue = Queue(self.port, **options)
        self.queues.append(queue)
        self._join(queue, len(self.queues) - 1, self.cntlid, 127, flags)
        return queue

    def identify(self, what, nsid=0):
        return self.admin.run(IDENTIFY, nsid, (what,), length=4096).data

    def namespaces(self):
        return [nsid for (nsid,) in struct.iter_unpack("<I", self.identify(2)) if nsid]

    def size(self, nsid=1):
        return struct.unpack_from("<Q", self.identify(0, nsid))[0] * BLOCK

    def uuid(self, nsid=1):
        page, at = self.identify(3, nsid), 0
        while page[at] != 3:
            at += 4 + page[at + 1]
        return str(uuid.UUID(bytes=page[at + 4 : at + 20]))

    def log(self, page, size=4096, offset=0, nsid=0):
        dwords = (page | size // 4 - 1 << 16, 0, offset)
        return self.admin.run(GET_LOG, nsid, dwords, length=size).data

    def expect_event(self, mask):
        """Returns the id of a request, whose result names the log to read."""
        self.admin.run(SET_FEATURE, 0, (0x0B, mask))
        return self.admin.start(EVENT)

    def discover(self):
        """The records as (subtype, NQN, address, port)."""
        (count,) = struct.unpack_from("<8xQ", self.log(0x70, 1024))
        records = self.log(0x70, 1024 * count, 1024) if count else b""
        fields = struct.iter_unpack("<2xB29x32s192x256s256s256x", records)
        return [
            (subtype, nqn.rstrip(b"\0").decode(), traddr.decode().rstrip(), int(port))
            for subtype, port, nqn, traddr in fields
        ]

    def close(self):
        for queue in self.queues:
            queue.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
