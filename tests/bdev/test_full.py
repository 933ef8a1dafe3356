"""A file system that is really full pauses the writes that need space, and nothing else."""

import json
import os
import random
import socket
import time
import urllib.request

import pytest

from harness.blk import Disk, Op, Shape, Status
from harness.ctl import Ctl
from harness.full import Volume, small_file_system
from harness.memory import KIB, MIB
from harness.protocol import Protocol
from harness.rig import FILE_BACKENDS
from harness.server import TIMEOUT, wait_for

IMAGE_SIZE = 32 * MIB
GRACE = 10


@pytest.fixture(scope="module", params=["ext4", "xfs"])
def mounted(request):
    with small_file_system(request.param) as root:
        yield root


@pytest.fixture
def volume(mounted):
    volume = Volume(mounted)
    for file, size in (volume.filler, 0), (volume.image, 0), (volume.image, IMAGE_SIZE):
        file.touch()
        os.truncate(file, size)
    return volume


ext4_only = pytest.mark.parametrize("mounted", ["ext4"], indirect=True)


def state(server):
    return server.rpc("ferrule_get_health", check=True)[0]["state"]


def wait_held(server):
    def held():
        return any("space wait" in (one["cause"] or "") for one in server.rpc("ferrule_get_health"))

    wait_for(held, "a write to be held")


@pytest.mark.parametrize("engine", FILE_BACKENDS)
def test_writes_wait_for_room_and_the_rest_is_served(serve, volume, engine):
    chance = random.Random(os.environ.get("FERRULE_SEED", "1") + engine)
    server = serve(f"--disk=vm={volume.image},engine={engine}")
    model = bytearray(IMAGE_SIZE)

    def write(offset, length, skew=0):
        model[offset : offset + length] = data = chance.randbytes(length)
        return disk.submit(
            Op.WRITE, offset, data, queue=chance.randrange(2), shape=Shape(skew=skew)
        )

    with Disk(server.socket("vm"), queues=2) as disk:
        disk.finish(write(0, 64 * KIB))
        if engine == "aio":  # otherwise the first read-modify-write finds writes held
            disk.finish(write(512, 512))
        volume.fill(leave=128 * KIB)
        held = [write(MIB, 2 * MIB, skew=1)]  # it fits in part, and outgrows the bounce memory
        wait_held(server)
        held.append(disk.submit_range(Op.WRITE_ZEROES, 3 * MIB, 2 * MIB))
        volume.fill()
        places = chance.sample(range(5 * MIB, IMAGE_SIZE, 128 * KIB), 24)
        others = [
            write(at + 512 * chance.randrange(8), 512 << chance.randrange(8)) for at in places
        ]

        disk.finish(write(4 * KIB, 4 * KIB))
        disk.finish(write(9 * KIB, 512))
        disk.flush()
        assert disk.read(0, 128 * KIB) == model[: 128 * KIB]
        assert state(server) == "full"
        assert [request.status for request in held] == [None, None]
        assert {request.status for request in others} <= {None, Status.OK}
        assert None in {request.status for request in others}

        volume.make_room()
        disk.drain()
        assert {request.status for request in held + others} == {Status.OK}
        assert state(server) == "ok"
    assert volume.image.read_bytes() == model


@ext4_only
@pytest.mark.parametrize("engine", FILE_BACKENDS)
def test_on_full_fail_gives_errors_and_is_saved(serve, volume, engine):
    with serve("--state-file=state.json") as server:
        server.rpc("ferrule_disk_add", disk=f"vm={volume.image},engine={engine},on-full=fail")
    server = serve("--state-file=state.json")
    with Disk(server.socket("vm")) as disk:
        volume.fill()
        assert disk.wait(disk.submit(Op.WRITE, 0, bytes(MIB))).status == Status.IOERR
        assert state(server) == "full"
        volume.make_room()
        disk.write(0, bytes(MIB))
        assert state(server) == "ok"


@ext4_only
def test_a_held_write_is_left_to_the_next_server(serve, volume):
    flag, data = f"--disk=vm={volume.image}", os.urandom(MIB)
    server = serve(flag)
    with Disk(server.socket("vm")) as disk:
        volume.fill()
        request = disk.submit(Op.WRITE, 0, data)
        wait_held(server)
        server.stop()
        assert not disk.reap()
        server = serve(flag)
        disk.reconnect()
        wait_held(server)
        volume.make_room()
        disk.finish(request)
        assert disk.read(0, MIB) == data


@ext4_only
@pytest.mark.slow
@pytest.mark.parametrize("end", ["rings", "bdev", "layer", "server"])
def test_a_held_write_fails_ten_seconds_after_it_must_end(serve, volume, end):
    server = serve()
    server.rpc("bdev_aio_create", name="file", filename=str(volume.image))
    server.rpc("bdev_passthru_create", name="layer", base_bdev_name="file")
    server.rpc("vhost_create_blk_controller", ctrlr="vm", dev_name="layer")
    without = Protocol.INFLIGHT_SHMFD if end == "server" else 0
    with Disk(server.socket("vm"), queues=3, without_protocol=without) as disk:
        volume.fill()
        held = [disk.submit(Op.WRITE, at * MIB, bytes(MIB), queue=at) for at in range(3)]
        wait_held(server)
        start = time.monotonic()
        {
            "rings": disk.stop,
            "bdev": lambda: server.rpc("bdev_aio_delete", name="file"),
            "layer": lambda: server.rpc("bdev_passthru_delete", name="layer"),
            "server": server.stop,
        }[end]()
        disk.drain()
        assert GRACE <= time.monotonic() - start < 2 * GRACE
    assert {request.status for request in held} == {Status.IOERR}
    wait_for(lambda: "still no room" in server.log())


@ext4_only
def test_list_doctor_log_and_metrics_tell_of_space(serve, volume):
    def doctor():
        result = ctl.attempt("--json", "doctor")
        return result.returncode, {one["check"]: one for one in json.loads(result.stdout)}

    def metrics():
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics", timeout=TIMEOUT) as page:
            return page.read().decode()

    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        port = holder.getsockname()[1]
        server = serve(f"--metrics=127.0.0.1:{port}")
    server.rpc("bdev_aio_create", name="file", filename=str(volume.image))
    server.rpc("bdev_passthru_create", name="layer", base_bdev_name="file")
    server.rpc("vhost_create_blk_controller", ctrlr="vm", dev_name="layer")
    ctl = Ctl(server.rpc_path)

    volume.fill(leave=30 * MIB)
    code, findings = doctor()
    assert (code, findings["space"]["status"]) == (0, "warning")
    assert "for disk vm, which may take 32M more" in findings["space"]["detail"]
    system = os.statvfs(volume.image)
    free = system.f_bavail * system.f_frsize
    assert [(one["health"], one["free_space"]) for one in ctl.json("list")] == [("ok", free)]
    assert f'ferrule_bdev_free_bytes{{bdev="layer"}} {free}\n' in metrics()

    volume.fill()
    code, findings = doctor()
    assert code == 1
    assert findings["storage"]["detail"].startswith(f"disk vm: full: {volume.image}: ")
    remedy = findings["storage"]["remedy"]
    assert "free space" in remedy
    assert ctl("list").splitlines()[-1].startswith("vm: full: ")
    assert 'ferrule_bdev_trouble{bdev="layer",state="full"} 1\n' in metrics()
    wait_for(lambda: remedy in server.log())

    volume.make_room()
    code, findings = doctor()
    assert (code, findings["space"]["status"]) == (0, "ok")
    assert 'ferrule_bdev_trouble{bdev="layer",state="full"} 0\n' in metrics()
    wait_for(lambda: "bdev file: no longer full" in server.log())


def test_only_a_new_disk_is_told_to_create_its_image(serve, workdir):
    image = workdir / "vm.img"
    with serve("--state-file=state.json") as server:
        assert "create it" in Ctl(server.rpc_path).refusal("add", f"vm={image}")
        image.write_bytes(bytes(MIB))
        server.rpc("ferrule_disk_add", disk=f"vm={image}")
    image.unlink()
    server = serve("--state-file=state.json")
    ctl = Ctl(server.rpc_path)
    wait_for(lambda: "cannot open it" in server.log())
    for advice in ctl("list"), ctl.attempt("doctor").stdout, server.log():
        assert "cannot open it" in advice
        assert "create it" not in advice
        assert "truncate" not in advice
