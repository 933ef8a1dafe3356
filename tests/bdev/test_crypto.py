"""SPDK's methods for encryption, and the standard's vectors through them."""

import hashlib
import json
import random

import pytest

from harness import cli
from harness.blk import Disk, Op, Status
from harness.ctl import Ctl
from harness.memory import KIB, MIB
from harness.model import compare_with_model
from harness.rig import CPUS
from harness.server import wait_for
from harness.state import STATE, cause, config, disks, image, settle
from harness.views import failure, names

E = "2718281828459045235360287471352662497757247093699959574966967627"
PI = "3141592653589793238462643383279502884197169399375105820974944592"
KEY = {"cipher": "AES_XTS", "key": E, "key2": PI}
COUNTING = bytes(range(256)) * 2

# IEEE 1619-2007, annex B: a key's hex digits, the sector, and both ends of its ciphertext.
VECTORS = {
    4: (32, 0, "27a7479befa1d476489f308cd4cfa6e2", "0a282df920147beabe421ee5319d0568"),
    10: (64, 0xFF, "1c3b3a102f770386e4836c99e370cf9b", "c4f36ffda9fcea70b9c6e693e148c151"),
    11: (64, 0xFFFF, "77a31251618a15e6b92d1d66dffe7b50", "a4f9e27b42af8100cb9d59cef9645803"),
    12: (64, 0xFFFFFF, "e387aaa58ba483afa7e8eb469778317e", "2263a1eef52dd6888c309f5a7d712826"),
    13: (64, 0xFFFFFFFF, "bf53d2dade78e822a4d949a9bc6766b0", "4c82f335abb152c4a93411373aaa8220"),
}

# By a key's hex digits and the block size: the SHA-256 of the file that spdk_dd, of SPDK 26.09-pre
# with its software module, made of SPDK_DATA through bdev_crypto.
SPDK_DATA = random.Random(1).randbytes(256 * KIB)
SPDK_WROTE = {
    (32, 512): "0db5499f406d5d5acd19e357b73846bd4b5f9c94add69877e75b73056a5b68db",
    (32, 4096): "fa1b0f2fba9719cab5e92198dec0f56a94e147e4f5d1be59b35e96622bcb0b8e",
    (64, 512): "7f7dd40aa5edf341c4cd487fc700f87516e7171518cf8abfbe454652763145cb",
    (64, 4096): "4edfd2f2b1ae6cb722d887ee53b720cf5bede6a658eaa0601a5327f56b3eef55",
}


class Stack:
    """A crypto bdev `top` on a bdev `base`, each behind a socket."""

    def __init__(self, rig, backend="malloc", key=KEY, **options):
        self.rig, self.export = rig, rig.export(backend, readonly=True, **options)
        rig.rpc("accel_crypto_key_create", name="key", **key)
        rig.rpc("bdev_crypto_create", name="top", base_bdev_name=self.export.name, key_name="key")
        rig.rpc("vhost_create_blk_controller", ctrlr="top", dev_name="top")

    def __enter__(self):
        self.top = Disk(self.rig.directory / "top", len(CPUS))
        self.base = self.export.attach()
        return self

    def __exit__(self, *_):
        self.top.close()
        wait_for(lambda: not self.rig.rpc("vhost_get_controllers", name="top")[0]["sessions"])
        self.rig.rpc("vhost_delete_controller", ctrlr="top")
        self.rig.rpc("bdev_crypto_delete", name="top")
        self.rig.rpc("accel_crypto_key_destroy", key_name="key")


@pytest.mark.parametrize("number", VECTORS)
def test_ieee_1619_vectors(rig, number):
    digits, sector, head, tail = VECTORS[number]
    key = KEY | {"key": E[:digits], "key2": PI[:digits], "tweak_mode": "CRYPTODEV_LBA"}
    with Stack(rig, "aio", key, size=(sector + 1) * 512) as stack:
        stack.top.write(sector * 512, COUNTING)
        stored = stack.base.read(sector * 512, 512).hex()
        assert (stored[:32], stored[-len(tail) :]) == (head, tail)
        assert stack.top.read(sector * 512, 512) == COUNTING


@pytest.mark.parametrize(("digits", "block_size"), SPDK_WROTE)
def test_it_writes_and_reads_the_bytes_that_spdk_writes(rig, digits, block_size):
    key, size = KEY | {"key": E[:digits], "key2": PI[:digits]}, len(SPDK_DATA)
    with Stack(rig, "aio", key, size=size, block_size=block_size) as stack:
        stack.top.write(0, SPDK_DATA)
        stored = stack.base.read(0, size)
        assert hashlib.sha256(stored).hexdigest() == SPDK_WROTE[digits, block_size]
        assert stack.top.read(0, size) == SPDK_DATA


@pytest.mark.parametrize("block_size", [512, 4096])
def test_a_ram_disk_holds_what_a_file_does(rig, block_size):
    """The layer works in a RAM disk's own memory, and for any other in buffers."""
    stored = []
    for backend in "malloc", "aio":
        with Stack(rig, backend, size=256 * KIB, block_size=block_size) as stack:
            if not stored:
                model = compare_with_model(stack.top, seed=1, count=300)
            else:
                stack.top.write(0, model)
            stored.append(stack.base.read(0, len(model)))
    assert stored[0] == stored[1] != model


def test_keys_are_listed_without_their_bytes_and_kept_while_in_use(rig):
    with Stack(rig):
        listed = [{"name": "key", "cipher": "AES_XTS", "tweak_mode": "SIMPLE_LBA"}]
        assert rig.rpc("accel_crypto_keys_get") == listed
        assert "in use" in cause(rig.server, "accel_crypto_key_destroy", key_name="key")
        assert "taken" in cause(rig.server, "accel_crypto_key_create", name="key", **KEY)
        [top] = rig.rpc("bdev_get_bdevs", name="top")
        assert top["driver_specific"]["crypto"]["key_name"] == "key"
    assert failure(rig.server, "accel_crypto_keys_get", key_name="key").code == -32602


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"cipher": "AES_CBC"}, "only the cipher AES_XTS"),
        ({"key2": E}, "are equal"),
        ({"key2": PI[:32]}, "hex digits"),
        ({"key": E[:-1] + "x"}, "hex digits"),
        ({"key": [E]}, "must be a string"),
        ({"tweak_mode": "INCR_512_FULL_LBA"}, "must be one of"),
    ],
)
def test_a_bad_key_is_refused_and_not_repeated(rig, change, words):
    message = cause(rig.server, "accel_crypto_key_create", name="key", **KEY | change)
    assert words in message
    assert E[:16] not in message
    assert rig.rpc("accel_crypto_keys_get") == []


def test_a_key_that_comes_with_its_bdev_goes_with_it(rig):
    base = {"name": "top", "base_bdev_name": rig.export(readonly=True).name}
    assert "no key of that name" in cause(rig.server, "bdev_crypto_create", **base, key_name="k")
    assert "tweak" in cause(
        rig.server, "bdev_crypto_create", **base, **KEY, crypto_pmd="crypto_qat"
    )
    assert "taken" in cause(
        rig.server, "bdev_crypto_create", **KEY, name=base["base_bdev_name"], base_bdev_name="other"
    )
    assert rig.rpc("bdev_crypto_create", **base, **KEY) == "top"
    assert [key["name"] for key in rig.rpc("accel_crypto_keys_get")] == ["top_AES_XTS"]
    assert E not in json.dumps([config(rig.server), rig.rpc("bdev_get_bdevs")])
    rig.rpc("bdev_crypto_delete", name="top")
    assert rig.rpc("accel_crypto_keys_get") == []


def test_after_a_restart_a_guest_waits_until_its_own_key_is_given(serve, workdir):
    server, data = serve(STATE), random.Random(2).randbytes(4096)
    server.rpc("bdev_aio_create", name="base", filename=str(image(workdir / "disk", MIB)))
    server.rpc("accel_crypto_key_create", name="key", **KEY)
    server.rpc("bdev_crypto_create", name="top", base_bdev_name="base", key_name="key")
    server.rpc("vhost_create_blk_controller", ctrlr="vm", dev_name="top")
    with Disk(server.socket("vm")) as disk:
        disk.write(0, data)
        server.kill()
        server = settle(serve(STATE))
        wait_for(lambda: disks(server)["vm"]["cause"])
        assert "vm: waiting: bdev top: it waits for its key key" in Ctl(server.rpc_path)("list")
        for wrong in {"key": E[::-1]}, {"tweak_mode": "CRYPTODEV_LBA"}:
            assert "wrong key" in cause(
                server, "accel_crypto_key_create", name="key", **KEY | wrong
            )
        server.rpc("accel_crypto_key_create", name="key", **KEY)
        disk.reconnect()
        assert disk.read(0, len(data)) == data
    server.stop()
    assert E[:16] not in (workdir / "state.json").read_text() + server.log()


def test_a_config_that_spdk_saved_loads(serve, workdir):
    def write_config(*accel):
        bdevs = [
            ("bdev_crypto_create", {"base_bdev_name": "base", "name": "top", "key_name": "key"}),
            ("bdev_malloc_create", {"name": "base", "num_blocks": 64, "block_size": 512}),
        ]
        subsystems = [
            {
                "subsystem": name,
                "config": [{"method": it, "params": params} for it, params in calls],
            }
            for name, calls in {"accel": accel, "bdev": bdevs}.items()
        ]
        (workdir / "config.json").write_text(json.dumps({"subsystems": subsystems}))

    write_config()
    assert "accel_crypto_key_create" in cli.refusal(workdir, "-c", "config.json")
    write_config(("accel_crypto_key_create", {"name": "key", "tweak_mode": "SIMPLE_LBA", **KEY}))
    assert names(serve("-c", "config.json")) == ["base", "top"]


@pytest.mark.parametrize("backend", ["malloc", "aio"])
def test_long_requests_that_share_a_reactor_are_ciphered_whole(rig, backend):
    """They are cut into turns, with reads and writes waiting for theirs together."""
    size, rng = 2048 * KIB, random.Random(1)
    with Stack(rig, backend, size=4 * size) as stack:
        rig.export("null").attach(2 * len(CPUS))
        disk, data = stack.top, [rng.randbytes(size) for _ in range(4)]
        for _ in range(2):  # into new memory, and then in place
            disk.write(0, data[0])
            disk.write(size, data[1])
        requests = [disk.submit(Op.READ, i * size, size, publish=False) for i in (0, 1)]
        requests += [disk.submit(Op.WRITE, i * size, data[i], publish=False) for i in (2, 3)]
        disk.publish()
        disk.drain()
        assert [it.status for it in requests] == [Status.OK] * 4
        found = [it.data for it in requests[:2]] + [disk.read(i * size, size) for i in (2, 3)]
        assert [a == b for a, b in zip(found, data, strict=True)] == [True] * 4
