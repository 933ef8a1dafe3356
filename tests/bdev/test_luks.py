"""LUKS disks: their data beside cryptsetup's and qemu-img's, formatting, and what is refused."""

import json
import os
import random
import shutil
from pathlib import Path

import pytest

from harness import cli, luks
from harness.blk import Disk, Op, Shape
from harness.ctl import Ctl
from harness.luks import HEADER
from harness.memory import KIB, MIB
from harness.model import Workload, assert_same, compare_with_model
from harness.rig import CPUS
from harness.server import FERRULE, RpcError, wait_for
from harness.state import SANITIZED, STATE, cause, disks, image, settle
from harness.views import names

NOBODY = 65534
SIZE = 2 * MIB
DATA = random.Random(1).randbytes(SIZE)


@pytest.fixture
def key(workdir):
    return luks.key_file(workdir / "key")


@pytest.fixture
def server(rig):
    """The module's one server, which each test leaves empty."""
    yield rig.server
    for name in disks(rig.server):
        remove(rig.server, name)
    assert names(rig.server) == []


def remove(server, name="vm"):
    wait_for(lambda: not server.rpc("vhost_get_controllers", name=name)[0]["sessions"])
    server.rpc("ferrule_disk_remove", name=name)


def add(server, path, key, options=""):
    return server.rpc("ferrule_disk_add", disk=f"vm={path},luks-key={key}{options}")["socket"]


def refusal(server, path, key):
    return cause(server, "ferrule_disk_add", disk=f"vm={path},luks-key={key}")


def read_all(disk, size=SIZE):
    return b"".join(disk.read(at, 256 * KIB) for at in range(0, size, 256 * KIB))


def formatted(server, workdir, key, **params):
    path = image(workdir / "disk", HEADER + SIZE)
    params |= {"source": str(path), "key_file": str(key), "key_is_random": True}
    server.rpc("ferrule_luks_format", **params)
    return path


# ---- Interchange ----


@pytest.mark.parametrize(("sector", "bits"), [(512, 256), (4096, 512)])
def test_reads_what_cryptsetup_wrote(server, workdir, key, sector, bits):
    options = "--sector-size", sector, "--key-size", bits
    path = luks.cryptsetup_encrypt(workdir / "disk", key, DATA, *options)
    with Disk(add(server, path, key)) as disk:
        assert disk.config().blk_size == sector
        assert_same(read_all(disk), DATA, "the disk")


@pytest.mark.parametrize(
    "params",
    [{}, {"sector_size": 4096}, pytest.param({"luks1": True}, marks=pytest.mark.slow)],
    ids=str,
)
def test_cryptsetup_reads_what_random_requests_wrote(server, workdir, key, params):
    path = formatted(server, workdir, key, **params)
    with Disk(add(server, path, key), len(CPUS)) as disk:
        assert (disk.size, disk.config().blk_size) == (SIZE, params.get("sector_size", 512))
        model = compare_with_model(disk, seed=2, count=300)
    assert_same(luks.cryptsetup_decrypt(path, key), model, "what cryptsetup reads")


def test_qemu_img_writes_and_reads(server, workdir, key):
    path = formatted(server, workdir, key, luks1=True)
    luks.qemu_write(path, key, DATA)
    with Disk(add(server, path, key)) as disk:
        assert_same(read_all(disk), DATA, "the disk")
        model = compare_with_model(disk, seed=3, count=100)
    remove(server)
    assert_same(luks.qemu_read(path, key), model, "what qemu-img reads")


@pytest.mark.slow  # qemu-img spends seconds on measuring its key derivation
def test_opens_a_volume_that_qemu_img_made(server, workdir, key):
    path, secret = workdir / "disk", f"secret,id=key,file={key}"
    luks.run(
        "qemu-img",
        "create",
        "-f",
        "luks",
        "--object",
        secret,
        "-o",
        "key-secret=key,iter-time=10",
        path,
        SIZE,
    )
    luks.qemu_write(path, key, DATA)
    with Disk(add(server, path, key)) as disk:
        assert_same(read_all(disk), DATA, "the disk")


@pytest.mark.parametrize(("sector", "block"), [(4096, 512), (512, 4096)])
def test_sectors_are_served_whatever_the_blocks(server, workdir, key, sector, block):
    path = formatted(server, workdir, key, sector_size=sector)
    with Disk(add(server, path, key, f",512e,block-size={block}"), len(CPUS)) as disk:
        assert disk.config().blk_size == 512
        model = compare_with_model(disk, seed=4, count=300, span=256 * KIB)
    remove(server)
    with Disk(add(server, path, key)) as disk:
        assert_same(read_all(disk, len(model)), model, "the disk, in its own sectors")


# ---- Requests ----


def test_a_write_leaves_the_guests_buffer_alone(server, workdir, key):
    path, data = formatted(server, workdir, key), DATA[: 300 * KIB]
    with Disk(add(server, path, key)) as disk:
        buffers = [disk.buffer(data[:100]), disk.buffer(data[100:])]
        disk.finish(disk.post_data(Op.WRITE, 0, buffers))
        assert b"".join(disk.memory.read(one.address, one.length) for one in buffers) == data
        assert disk.read(0, len(data), shape=Shape(segments=(1, 4095, 7))) == data
    assert data[:16] not in path.read_bytes()


@pytest.mark.parametrize("passes", [False, True])
def test_zeroes_are_written_and_discards_pass_only_if_asked(server, workdir, key, passes):
    path = formatted(server, workdir, key)
    header = path.read_bytes()[:HEADER]
    with Disk(add(server, path, key, ",luks-discard" * passes)) as disk:
        disk.write_zeroes(0, SIZE, unmap=True)
        assert read_all(disk) == bytes(SIZE)
        stored = path.read_bytes()[HEADER:]
        assert bytes(16) not in stored
        disk.discard(0, MIB)
    assert_same(
        path.read_bytes(), header + (bytes(MIB) + stored[MIB:] if passes else stored), "the image"
    )


def test_more_requests_than_buffers_wait_and_reads_pass_held_writes(rig, workdir, key):
    export = rig.export(size=HEADER + SIZE, faults=True)
    export.delete_controller()
    rig.rpc("ferrule_luks_format", name=export.top, key_file=str(key), key_is_random=True)
    rig.rpc("bdev_luks_create", name="luks", base_bdev_name=export.top, key_file=str(key))
    rig.rpc("vhost_create_blk_controller", ctrlr=export.name, dev_name="luks")
    with Disk(export.socket, queue_size=1024) as disk:
        disk.write(MIB, DATA[:4096])
        export.stall("write")
        pieces = [(at, DATA[at : at + 4096]) for at in range(0, MIB, 4096)]
        writes = [disk.submit(Op.WRITE, *piece) for piece in pieces]
        export.wait_in_flight(len(writes))
        assert disk.read(MIB, 4096) == DATA[:4096]
        export.release()
        assert [disk.wait(write).status for write in writes] == [0] * len(writes)
        assert_same(read_all(disk, MIB), DATA[:MIB], "the disk")
        export.inject("read", "failure")
        failed = disk.wait(disk.submit(Op.READ, 0, 4096))
        assert (failed.status, set(failed.data)) == (1, {0xA5})
    export.wait_unused()
    export.delete_controller()
    rig.rpc("bdev_luks_delete", name="luks")


def test_a_sector_reads_true_while_its_neighbour_is_written(serve, workdir, key):
    """Without VAES, libgcrypt parks tweaks in its output, which on a RAM disk is the storage."""
    source, library = Path(__file__).with_name("no_vaes.c"), workdir / "no_vaes.so"
    luks.run("cc", "-shared", "-fPIC", "-o", library, source, "-lgcrypt")
    preload = {} if SANITIZED else {"LD_PRELOAD": str(library)}
    server = serve("-m", str(CPUS).replace(" ", ""), env=os.environ | preload)
    server.rpc("bdev_malloc_create", name="ram", block_size=512, num_blocks=(HEADER + SIZE) // 512)
    params = {"key_file": str(key), "key_is_random": True, "sector_size": 4096}
    server.rpc("ferrule_luks_format", name="ram", **params)
    server.rpc("bdev_luks_create", name="luks", base_bdev_name="ram", key_file=str(key))
    server.rpc("vhost_create_blk_controller", ctrlr="vm", dev_name="luks", emulate_512=True)
    with Disk(server.socket("vm"), 2, 256) as disk:
        disk.write(0, DATA[:4096])
        for _ in range(30):
            for _ in range(64):
                disk.submit(Op.WRITE, 0, DATA[:512], publish=False)
            reads = [disk.submit(Op.READ, 512, 3584, queue=1, publish=False) for _ in range(64)]
            disk.publish()
            disk.drain()
            assert all(read.data == DATA[512:4096] for read in reads)


def test_it_grows_with_its_base(server, workdir, key):
    path = formatted(server, workdir, key, sector_size=4096)
    with Disk(add(server, path, key)) as disk:
        server.rpc("ferrule_disk_resize", name="vm", size="+1M")
        assert path.stat().st_size == HEADER + SIZE + MIB
        wait_for(lambda: disk.size == SIZE + MIB)
        for more, shown in (512, 0), (4096 + 512, 4096):
            os.truncate(path, HEADER + SIZE + MIB + more)
            server.rpc("ferrule_disk_resize", name="vm")
            wait_for(lambda shown=shown: disk.size == SIZE + MIB + shown)
        disk.write(SIZE + MIB, DATA[:4096])
        assert disk.read(SIZE + MIB, 4096) == DATA[:4096]


@pytest.mark.parametrize("kills", [2, pytest.param(200, marks=pytest.mark.slow)])
def test_no_write_is_lost_to_kills(serve, workdir, key, kills):
    path = luks.luks_format(workdir / "disk", key, "--sector-size", 4096, size=SIZE)
    server = serve(STATE)
    with Disk(add(server, path, key, ",512e"), 2) as disk:
        workload = Workload(disk, seed=5)
        for _ in range(kills):
            workload.run(50)
            workload.fill()
            server.kill()
            server = settle(serve(STATE))
            disk.reconnect()
        workload.finish()


# ---- The command ----


def test_ferrulectl_formats_with_a_new_key_and_serves(server, workdir):
    ctl, path = Ctl(server.rpc_path), image(workdir / "disk", HEADER + SIZE)
    assert "Made a random key" in ctl("luks-format", "disk", "key", cwd=workdir)
    assert (workdir / "key").stat().st_mode & 0o777 == 0o600
    metadata = json.loads(luks.cryptsetup("luksDump", "--dump-json-metadata", path))
    assert metadata["keyslots"]["0"]["kdf"]["iterations"] == 1000
    assert metadata["digests"]["0"]["iterations"] == 1000
    [disk] = ctl.json("add", "vm=disk,luks-key=key", cwd=workdir)
    assert (disk["size"], disk["source"]) == (SIZE, f"luks on {path}")
    before = path.read_bytes()
    assert "writes this image" in ctl.refusal("luks-format", "--force", path, workdir / "other")
    ctl("remove", "vm")
    assert "--force" in ctl.refusal("luks-format", path, workdir / "other")
    assert path.read_bytes() == before
    assert not (workdir / "other").exists()
    ctl("luks-format", "--force", path, workdir / "other")
    assert "wrong key" in refusal(server, path, workdir / "key")


@pytest.mark.skipif(os.geteuid() != 0, reason="every other test then shows it")
def test_it_needs_no_root(serve, workdir):
    nobody = {"user": NOBODY, "group": NOBODY, "extra_groups": []}
    for path in workdir, image(workdir / "disk", HEADER + SIZE):
        os.chown(path, NOBODY, NOBODY)
    server = serve(STATE, program=shutil.copy(FERRULE, workdir), **nobody)
    Ctl(server.rpc_path)("luks-format", "disk", "key", cwd=workdir)
    with Disk(add(server, workdir / "disk", workdir / "key")) as disk:
        disk.write(0, DATA[:4096])
        assert disk.read(0, 4096) == DATA[:4096]


@pytest.mark.slow
@pytest.mark.parametrize("luks1", [False, True])
def test_a_passphrase_gets_a_costly_derivation(server, workdir, key, luks1):
    path = image(workdir / "disk", HEADER + SIZE)
    server.rpc("ferrule_luks_format", source=str(path), key_file=str(key), luks1=luks1)
    dump = luks.cryptsetup("luksDump", path)
    assert int(dump.split("Iterations:")[1].split()[0]) > 50000 if luks1 else "argon2id" in dump
    add(server, path, key)


@pytest.mark.parametrize(
    ("params", "size", "words"),
    [
        ({"luks1": True, "sector_size": 4096}, 4 * MIB, "LUKS1 has only"),
        ({"sector_size": 8192}, 4 * MIB, "no sectors of 8192"),
        ({}, HEADER, "make it larger"),
        ({"name": "x"}, 4 * MIB, "either a source or"),
    ],
)
def test_a_format_that_cannot_be_made_changes_nothing(server, workdir, key, params, size, words):
    path = image(workdir / "disk", size)
    assert words in cause(
        server, "ferrule_luks_format", source=str(path), key_file=str(key), **params
    )
    assert path.read_bytes() == bytes(size)


def test_a_bdev_in_use_is_not_formatted(server, key):
    server.rpc("ferrule_disk_add", disk="vm=ram:4M")
    params = {"name": "vm", "key_file": str(key), "force": True}
    assert "in use" in cause(server, "ferrule_luks_format", **params)


# ---- Headers and key files ----


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--cipher", "aes-cbc-essiv:sha256"], "its cipher is aes-cbc-essiv"),
        (["--cipher", "aes-xts-plain"], "its cipher is aes-xts-plain with"),
    ],
)
def test_other_ciphers_are_refused(server, workdir, key, options, words):
    assert words in refusal(server, luks.luks_format(workdir / "disk", key, *options), key)


def test_what_is_no_whole_volume_is_refused(server, workdir, key):
    assert "no LUKS header" in refusal(server, image(workdir / "plain", MIB, b"text"), key)
    assert "no LUKS header" in refusal(server, "ram:512", key)
    path = luks.luks_format(workdir / "disk", key)
    assert "luks-key" in cause(server, "ferrule_disk_add", disk=f"vm={path}")
    assert "goes with luks-key" in cause(server, "ferrule_disk_add", disk="vm=ram:1M,luks-discard")
    luks.cryptsetup(
        "reencrypt",
        "--init-only",
        *luks.CHEAP,
        "--force-offline-reencrypt",
        "--key-file",
        key,
        path,
    )
    assert "encrypted anew" in refusal(server, path, key)
    os.truncate(luks.luks_format(path, key), HEADER)
    assert "no data behind it" in refusal(server, path, key)
    luks.cryptsetup("erase", luks.luks_format(path, key))
    assert "erased" in refusal(server, path, key)


def test_the_second_header_stands_in_and_nothing_is_repaired(server, workdir, key):
    path = luks.luks_format(workdir / "disk", key)
    with path.open("r+b") as file:
        file.write(bytes(4096))
    before = path.read_bytes()
    add(server, path, key)
    assert path.read_bytes() == before


@pytest.mark.parametrize("kind", ["luks1", "luks2"])
def test_a_damaged_header_opens_or_is_refused(server, workdir, key, kind):
    path, rng = luks.luks_format(workdir / "disk", key, "--type", kind), random.Random(6)
    good = path.read_bytes()[: 32 * KIB]
    # Not LUKS1's counts of iterations, since a large one is no damage but only slow.
    places = [*range(164), *range(168, 212), *range(216, 256), *range(4096, 4800)]
    for _ in range(12):
        header = bytearray(good)
        for at in rng.sample(places[:248] if kind == "luks1" else places, 2):
            header[at] = header[at + 16 * KIB] = rng.choice([0, 1, 0x80, 0xFF])
        with path.open("r+b") as file:
            file.write(header)
        try:
            add(server, path, key)
        except RpcError as error:
            assert error.data.startswith("bdev vm: ")
        else:
            server.rpc("ferrule_disk_remove", name="vm")


def test_any_slot_opens_with_a_key_as_it_was_typed(server, workdir, key):
    path, other = luks.luks_format(workdir / "disk", key), workdir / "other"
    kdf = "--pbkdf", "argon2id", "--pbkdf-force-iterations", 4, "--pbkdf-memory", 64
    luks.cryptsetup("luksAddKey", *kdf, "--key-file", key, path, luks.key_file(other, b"typed"))
    luks.cryptsetup(
        "luksAddKey", *luks.CHEAP, "--key-file", key, path, luks.key_file(other, b"line\n")
    )
    for text in b"typed", b"typed\n", b"\xef\xbb\xbftyped\r\n", b"line\n":
        add(server, path, luks.key_file(other, text))
        server.rpc("ferrule_disk_remove", name="vm")
    assert "wrong key" in refusal(server, path, luks.key_file(other, b"Typed"))


def test_a_key_file_that_will_not_do_is_named(server, workdir, key):
    path = luks.luks_format(workdir / "disk", key)
    os.mkfifo(workdir / "pipe", 0o600)
    assert "not a plain file" in refusal(server, path, workdir / "pipe")
    assert "No such file" in refusal(server, path, workdir / "absent")
    for size in 0, 1 << 30:
        os.truncate(key, size)
        assert "1 byte to 8 MiB" in refusal(server, path, key)
    key.chmod(0o644)
    assert "chmod" in refusal(server, path, key)


def test_a_flag_opens_it_and_a_wrong_key_ends_the_start(serve, workdir, key):
    luks.luks_format(workdir / "disk", key)
    luks.key_file(workdir / "wrong", b"wrong")
    assert "wrong key" in cli.refusal(workdir, "-S", workdir, "--disk", "vm=disk,luks-key=wrong")
    server = serve("--disk", "vm=disk,luks-key=key,ro")
    with Disk(server.socket("vm")) as disk:
        assert disk.wait(disk.submit(Op.WRITE, 0, bytes(512))).status == 1
        assert disk.read(0, 512) != bytes(512)


def test_replace_puts_and_takes_the_layer(server, workdir, key):
    path = luks.luks_format(workdir / "disk", key)
    server.rpc("ferrule_disk_add", disk="vm=ram:1M")
    server.rpc("ferrule_disk_replace", name="vm", source=f"{path},luks-key={key}")
    assert disks(server)["vm"]["source"] == f"luks on {path}"
    params = {"ctrlr": "under", "dev_name": "vm~base"}
    assert "would write under" in cause(server, "vhost_create_blk_controller", **params)
    server.rpc("ferrule_disk_replace", name="vm", source="ram:1M")
    assert names(server) == ["vm"]
