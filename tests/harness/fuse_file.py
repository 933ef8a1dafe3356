"""`fuse_file.py FILE DIRECTORY` serves the file, uncached, under any name in a FUSE mount.

It prints a line once it has mounted. SIGSTOP makes the mount silent.
"""

import ctypes
import errno
import os
import stat
import struct
import sys

LOOKUP, FORGET, GETATTR, OPEN, READ, WRITE, STATFS, RELEASE = 1, 2, 3, 14, 15, 16, 17, 18
FSYNC, INIT, INTERRUPT, BATCH_FORGET = 20, 26, 36, 42
ROOT, FILE = 1, 2
FOPEN_DIRECT_IO = 1
MAX_WRITE = 1 << 17
FOR_EVER = 1 << 30
IN_HEADER = struct.Struct("=IIQQ16x")


def attributes(node, size):
    mode = stat.S_IFDIR | 0o755 if node == ROOT else stat.S_IFREG | 0o644
    return struct.pack("=QQQ36xII12xI4x", node, size, size // 512, mode, 1, 4096)


def answer(backing, opcode, node, body):
    """The reply's body, or None for a request that is not implemented."""
    size = os.fstat(backing).st_size
    if opcode == READ:
        offset, length = struct.unpack_from("=8xQI", body)
        return os.pread(backing, length, offset)
    if opcode == WRITE:
        (offset,) = struct.unpack_from("=8xQ", body)
        return struct.pack("=I4x", os.pwrite(backing, body[40:], offset))
    return {
        INIT: struct.pack("=II12xI40x", 7, 31, MAX_WRITE),
        LOOKUP: struct.pack("=Q8xQQ8x", FILE, FOR_EVER, FOR_EVER) + attributes(FILE, size),
        GETATTR: struct.pack("=Q8x", FOR_EVER) + attributes(node, size),
        OPEN: struct.pack("=8xI4x", FOPEN_DIRECT_IO),
        STATFS: struct.pack("=QQQ16xIII28x", *[1 << 20] * 3, 4096, 255, 4096),
        RELEASE: b"",
        FSYNC: b"",
    }.get(opcode)


def requests(device):
    try:
        while True:
            yield os.read(device, 2 * MAX_WRITE)
    except OSError as error:
        if error.errno != errno.ENODEV:  # unmounted
            raise


def main(path, directory):
    backing, device = os.open(path, os.O_RDWR), os.open("/dev/fuse", os.O_RDWR)
    options = f"fd={device},rootmode=40000,user_id=0,group_id=0".encode()
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.mount(b"file", os.fsencode(directory), b"fuse", 0, options):
        sys.exit(os.strerror(ctypes.get_errno()))
    print("mounted", flush=True)
    for request in requests(device):
        _, opcode, unique, node = IN_HEADER.unpack_from(request)
        if opcode not in (FORGET, BATCH_FORGET, INTERRUPT):
            body = answer(backing, opcode, node, request[IN_HEADER.size :])
            error, body = (-errno.ENOSYS, b"") if body is None else (0, body)
            os.write(device, struct.pack("=IiQ", 16 + len(body), error, unique) + body)


if __name__ == "__main__":
    main(*sys.argv[1:])
