"""ferrule_disk_replace: other storage behind a socket that has no guest."""

import errno

import pytest

from harness.blk import Disk
from harness.server import wait_for
from harness.state import STATE, cause, config, disks, image, limit, saved, saved_state, settle
from harness.views import failure, names, served

OLD, NEW = b"old".ljust(512), b"new".ljust(512)


@pytest.fixture
def server(serve, workdir):
    image(workdir / "old.img", first_bytes=OLD)
    image(workdir / "new.img", 2 << 20, first_bytes=NEW)
    server = serve(STATE)
    server.rpc("ferrule_disk_add", disk="vm=old.img,serial=mine")
    return server


def wait_for_no_guest(server):
    wait_for(lambda: not disks(server)["vm"]["guest"], "the guest to leave")


def first_sector(server):
    with Disk(server.socket("vm")) as guest:
        data = guest.read(0, 512)
    wait_for_no_guest(server)
    return data


def test_socket_serial_and_limits_stay(server, serve, workdir):
    server.rpc("bdev_set_qos_limit", name="vm", rw_ios_per_sec=5000)
    server.rpc("vhost_controller_set_coalescing", ctrlr="vm", delay_base_us=7, iops_threshold=1000)
    socket = server.socket("vm").stat()
    controllers = server.rpc("vhost_get_controllers")
    server.rpc("ferrule_disk_replace", name="vm", source="new.img,engine=uring")
    now = server.socket("vm").stat()
    assert (now.st_ino, now.st_ctime_ns) == (socket.st_ino, socket.st_ctime_ns)
    assert "old.img" not in str(saved(workdir))
    for _ in range(2):
        assert server.rpc("vhost_get_controllers") == controllers
        assert (names(server), limit(server, "vm")) == (["vm"], 5000)
        with Disk(server.socket("vm")) as guest:
            assert (guest.read(0, 512), guest.size, guest.serial()) == (NEW, 2 << 20, "mine")
        server.kill()
        server = settle(serve(STATE))
    server.rpc("ferrule_disk_add", disk="other=old.img")


@pytest.mark.parametrize("force", [False, True])
def test_disk_with_a_guest_is_refused(server, workdir, force):
    before = saved(workdir)
    with Disk(server.socket("vm")) as guest:
        error = failure(server, "ferrule_disk_replace", name="vm", source="new.img", force=force)
        assert error.code == -errno.EBUSY
        assert guest.read(0, 512) == OLD
        assert disks(server)["vm"]["guest"]
    assert saved(workdir) == config(server) == before


@pytest.mark.parametrize("end", ["kill", "stop"])
@pytest.mark.parametrize("returns", [False, True], ids=["forced", "returns"])
def test_guest_that_has_not_returned_still_counts(server, serve, workdir, end, returns):
    with Disk(server.socket("vm")) as guest:
        guest.read(0, 512)
        wait_for(lambda: '"guest": true' in (workdir / "state.json").read_text(), "the save")
        for _ in range(2):
            getattr(server, end)()
            server = settle(serve(STATE))
            error = failure(server, "ferrule_disk_replace", name="vm", source="new.img")
            assert "--force" in error.data
        if returns:
            guest.reconnect()
            assert guest.read(0, 512) == OLD
    if returns:
        wait_for_no_guest(server)
    server.rpc("ferrule_disk_replace", name="vm", source="new.img", force=not returns)
    assert first_sector(server) == NEW


def test_bad_source_changes_nothing(server, workdir):
    image(workdir / "cow.img", first_bytes=b"QFI\xfb")
    server.rpc("ferrule_disk_add", disk=f"other={image(workdir / 'taken.img')}")
    assert first_sector(server) == OLD
    before = server.rpc("bdev_get_bdevs"), saved(workdir)
    for source, words in {
        "missing.img": "No such file",
        "cow.img": "qcow2",
        "taken.img": "taken.img",
        "ram:lots": "lots",
        "new.img,colour=red": "colour",
        "new.img,serial=other": "stays as it is",
        "new.img,ro": "stays as it is",
    }.items():
        assert words in cause(server, "ferrule_disk_replace", name="vm", source=source)
        assert (server.rpc("bdev_get_bdevs"), saved(workdir)) == before
    assert failure(server, "ferrule_disk_replace", name="no", source="ram:1M").code == -errno.ENODEV
    assert first_sector(server) == OLD


@pytest.mark.parametrize("loss", ["deleted", "missing"])
def test_disk_whose_storage_is_gone_gets_other_storage(server, serve, workdir, loss):
    if loss == "deleted":
        server.rpc("bdev_aio_delete", name="vm")
    else:
        server.kill()
        (workdir / "old.img").unlink()
        server = settle(serve(STATE))
    assert served(server) == {"vm": None}
    server.rpc("ferrule_disk_replace", name="vm", source="new.img")
    assert first_sector(server) == NEW
    assert "old.img" not in str(saved_state(workdir))


def test_disk_of_a_flag_is_refused(serve):
    server = serve(STATE, "--disk=vm=ram:1M")
    error = failure(server, "ferrule_disk_replace", name="vm", source="ram:2M", force=True)
    assert "--disk flag" in error.data
    assert server.rpc("bdev_get_bdevs")[0]["num_blocks"] == 2048
