"""What NBD is told of an image's holes and changes, against the bytes themselves."""

import itertools
import random
import struct

import pytest

from harness import nbd_client
from harness.memory import KIB, MIB
from harness.model import assert_same
from harness.state import cause, leave

SIZE = 8 * MIB
ZERO, DIRTY = 2, 1
KINDS = {
    "plain": ["--image-feature=layering"],
    "mapped": [],
    "clone": None,
    "striped": ["--stripe-unit=64K", "--stripe-count=2"],
}


class Exports:
    def __init__(self, server):
        self.server, self.socket = server, server.directory / "nbd.sock"

    def add(self, name, *options):
        url = f"nbd+unix:///{name}?socket={self.socket}"
        self.server.rpc("ferrule_export_add", disk="vm", url=",".join([url, *options]))
        return url

    def extents(self, name, context, start):
        """Yields the start, end and flags of each, from any sector on."""
        with nbd_client.Client(self.socket, name, contexts=[context]) as client:
            while start < SIZE:
                error, data = client.request(nbd_client.Command.STATUS, start, SIZE - start)
                assert error == 0
                for length, flags in struct.iter_unpack(">II", data):
                    yield start, start + length, flags
                    start += length


def change(disk, rng):
    for _ in range(rng.randint(1, 4)):
        length = rng.choice([512, 4 * KIB, 96 * KIB, MIB, 2 * MIB])
        offset = rng.randrange(0, SIZE - length + 1, rng.choice([512, MIB]))
        match rng.randrange(4):
            case 0:
                disk.discard(offset, length)
            case 1:
                disk.write_zeroes(offset, length, unmap=rng.random() < 0.7)
            case _:
                disk.write(offset, rng.randbytes(min(length, 96 * KIB)))


@pytest.mark.parametrize(
    ("kind", "seed"),
    [
        pytest.param(kind, seed, marks=[pytest.mark.slow] * (seed > 0 or kind != "clone"))
        for seed in range(12)
        for kind in KINDS
    ],
)
def test_zeroes_are_zero_and_every_change_is_listed(cluster, image, host, attach, kind, seed):
    rng = random.Random(seed)
    if kind == "clone":
        parent, name = f"parent-{seed}", f"clone-{seed}"
        data = b"".join(rng.choice([bytes(MIB // 2), b"p" * (MIB // 2)]) for _ in range(16))
        cluster.rbd("import", f"--object-size={rng.choice([1, 2])}M", "-", parent, input=data)
        cluster.rbd("snap", "create", f"{parent}@s")
        layout = "--object-size=1M", "--stripe-unit=1M", "--stripe-count=1"
        cluster.rbd("clone", "--rbd-default-clone-format=2", *layout, f"{parent}@s", name)
    else:
        name = image(*KINDS[kind], size="8M")
    server = host("a", f"--disk=vm={cluster.source(name)}")
    exports, disk, contents = Exports(server), attach(server), {}
    for view in "s0", "s1", "s2", "live":
        if view == "s2" and rng.random() < 0.5:
            leave(server, disk)
            server.rpc("ferrule_snapshot_rollback", name="vm", snapshot="s0")
            disk = attach(server)
        change(disk, rng)
        contents[view] = b"".join(disk.read(at, MIB) for at in range(0, SIZE, MIB))
        if view != "live":
            server.rpc("ferrule_snapshot_create", names=["vm"], snapshot=view)

    for view, content in contents.items():
        url = exports.add(view, *[f"snapshot={view}"] * (view != "live"))
        assert_same(nbd_client.content(url), content, view)
        for first in 0, rng.randrange(0, SIZE, 512):
            for start, end, flags in exports.extents(view, "base:allocation", first):
                if flags & ZERO:
                    assert_same(content[start:end], bytes(end - start), f"{view} from {start}")
    for old, new in itertools.combinations(contents, 2):
        for first in 0, rng.randrange(0, SIZE, 512):
            for start, end, flags in exports.extents(new, f"qemu:dirty-bitmap:{old}", first):
                if not flags & DIRTY:
                    what = f"{new} against {old}, from {start}"
                    assert_same(contents[new][start:end], contents[old][start:end], what)


def test_holes_are_whole_objects_and_changes_are_exact(cluster, image, host, attach):
    server = host("a", f"--disk=vm={cluster.source(image(size='8M'))}")
    exports, disk = Exports(server), attach(server)
    disk.write(2 * MIB, b"x" * MIB)
    server.rpc("ferrule_snapshot_create", names=["vm"], snapshot="s")
    disk.write(2 * MIB + 8 * KIB, b"y" * 4 * KIB)
    url = exports.add("live")
    assert [it[:2] for it in nbd_client.extents(url) if not it[2]] == [(2 * MIB, MIB)]
    changes = nbd_client.extents(url, "qemu:dirty-bitmap:s")
    assert [it[:2] for it in changes if it[2]] == [(2 * MIB + 8 * KIB, 4 * KIB)]
    exports.add("old", "snapshot=s")
    assert "is being served" in cause(server, "ferrule_snapshot_delete", name="vm", snapshot="s")
