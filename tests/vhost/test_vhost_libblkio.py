"""libblkio as a second real front end. Debian 12 lacks it; FERRULE_LIBBLKIO may name its file."""

import ctypes
import ctypes.util
import os
import random
from ctypes import byref, c_int, c_int64, c_size_t, c_uint64, c_void_p

import pytest

LIBRARY = os.environ.get("FERRULE_LIBBLKIO") or ctypes.util.find_library("blkio")
BLOCK, BLOCKS, DEPTH = 4096, 256, 16

pytestmark = pytest.mark.skipif(not LIBRARY, reason="no libblkio; see tools/test debian13")


class Region(ctypes.Structure):
    _fields_ = (
        ("addr", c_void_p),
        ("len", c_size_t),
        ("iova", c_uint64),
        ("fd_offset", c_int64),
        ("fd", c_int),
        ("flags", c_int),
    )


class Completion(ctypes.Structure):
    _fields_ = (("user", c_void_p), ("message", c_void_p), ("ret", c_int), ("rest", c_int * 3))


class Client:
    def __init__(self, socket):
        self.lib, self.handle = ctypes.CDLL(LIBRARY), c_void_p()
        self.lib.blkio_get_error_msg.restype = ctypes.c_char_p
        self.lib.blkio_get_queue.restype = c_void_p
        assert self.lib.blkio_create(b"virtio-blk-vhost-user", byref(self.handle)) == 0
        self.call("set_str", b"path", bytes(socket))
        self.call("connect")
        self.call("set_int", b"num-queues", 2)
        self.call("start")

    def call(self, name, *args):
        failed = getattr(self.lib, f"blkio_{name}")(self.handle, *args)
        assert not failed, self.lib.blkio_get_error_msg()

    def run(self, queue, requests):
        """Each request is the name of a blkioq call, and its arguments before the user's data."""
        queue = c_void_p(self.lib.blkio_get_queue(self.handle, queue))
        for name, *args in requests:
            getattr(self.lib, f"blkioq_{name}")(queue, *args, None, 0)
        done, patience = (Completion * len(requests))(), (c_int64 * 2)(60, 0)
        assert self.lib.blkioq_do_io(queue, done, len(done), len(done), patience) == len(done)
        assert [completion.ret for completion in done] == [0] * len(done)


def test_random_requests_on_memory_that_comes_and_goes_match_the_image(serve, workdir):
    image, model, rng = workdir / "image", bytearray(BLOCK * BLOCKS), random.Random(1)
    image.write_bytes(model)
    client = Client(serve("--disk", f"vm={image}").socket("vm"))
    for _ in range(30):
        region = Region()
        client.call("alloc_mem_region", byref(region), c_size_t(DEPTH * BLOCK))
        client.call("map_mem_region", byref(region))
        requests, reads = [("flush",)], []
        for slot, block in enumerate(rng.sample(range(BLOCKS), DEPTH)):
            span, buffer = slice(block * BLOCK, (block + 1) * BLOCK), region.addr + slot * BLOCK
            kind = rng.choice(["read", "write", "write", "write_zeroes"])
            if kind == "read":
                reads.append((buffer, span))
            else:
                model[span] = rng.randbytes(BLOCK) if kind == "write" else bytes(BLOCK)
                ctypes.memmove(buffer, bytes(model[span]), BLOCK)
            data = [] if kind == "write_zeroes" else [c_void_p(buffer)]
            requests.append((kind, c_uint64(span.start), *data, c_size_t(BLOCK)))
        client.run(rng.randrange(2), requests)
        for buffer, span in reads:
            assert ctypes.string_at(buffer, BLOCK) == model[span]
        client.lib.blkio_unmap_mem_region(client.handle, byref(region))
        client.lib.blkio_free_mem_region(client.handle, byref(region))
    client.lib.blkio_destroy(byref(client.handle))
    assert image.read_bytes() == model
