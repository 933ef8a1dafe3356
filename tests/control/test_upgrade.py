"""A guest that the last release served carries on under the present build."""

import pytest

from harness.blk import Disk, Op, Status
from harness.memory import MIB
from harness.model import Workload
from harness.release import release_server
from harness.server import wait_for
from harness.state import SANITIZED, STATE, disks, image, limit, saved_state
from harness.takeover import refusal
from harness.views import served


@pytest.fixture(scope="module")
def release():
    if SANITIZED:
        pytest.skip("the host stage runs this")
    return release_server()


def test_guests_under_load_outlive_the_upgrade(release, serve, workdir):
    images = {name: image(workdir / f"{name}.img", 2 * MIB) for name in ("a", "u", "s", "e")}
    old = serve(STATE, program=release)
    old.rpc("ferrule_disk_add", disk="a=a.img,serial=first")
    old.rpc("ferrule_disk_add", disk="u=u.img,engine=uring")
    old.rpc("bdev_set_qos_limit", name="a", rw_ios_per_sec=900_000)
    old.rpc("vhost_controller_set_coalescing", ctrlr="u", delay_base_us=5, iops_threshold=1000)
    old.rpc("bdev_aio_create", name="base", filename="s.img")
    old.rpc("bdev_split_create", base_bdev="base", split_count=2)
    old.rpc("vhost_create_blk_controller", ctrlr="s", dev_name="basep0")
    old.rpc("bdev_aio_create", name="e", filename="e.img")
    old.rpc("bdev_error_create", base_name="e")
    old.rpc("vhost_create_blk_controller", ctrlr="e", dev_name="EE_e")
    uuids = {bdev["name"]: bdev["uuid"] for bdev in old.rpc("bdev_get_bdevs")}
    before = served(old)

    with (
        Disk(old.socket("a"), queues=2) as first,
        Disk(old.socket("u"), queues=3) as second,
        Disk(old.socket("s")) as part,
        Disk(old.socket("e")) as stalled,
    ):
        guests = {"a": first, "u": second, "s": part}
        loads = {name: Workload(disk, ord(name)) for name, disk in guests.items()}
        for load in loads.values():
            load.run(200)
        # Whatever the instant of the kill, these are in the release's inflight area.
        old.rpc(
            "bdev_error_inject_error", name="EE_e", io_type="write", error_type="pending", num=8
        )
        for number in range(8):
            stalled.submit(Op.WRITE, number * 512, bytes([number + 1]) * 512)
        wait_for(lambda: len(stalled.inflight[0].heads()) == 8, "the writes to be taken")
        for load in loads.values():
            load.fill()
        old.kill()
        assert saved_state(workdir)["ferrule_state"] == 1

        new = serve(STATE)
        for disk in first, second, part, stalled:
            disk.reconnect(avail_as_base=True)
        assert [request.status for request in stalled.drain()] == [Status.OK] * 8
        assert images["e"].read_bytes()[:4096:512] == bytes(range(1, 9))
        for name, load in loads.items():
            load.run(200)
            model = load.finish()
            assert images[name].read_bytes()[: len(model)] == model
        assert first.serial() == "first"

    assert served(new) == before
    assert {bdev["name"]: bdev["uuid"] for bdev in new.rpc("bdev_get_bdevs")} == uuids
    assert limit(new, "a") == 900_000
    assert new.rpc("vhost_get_controllers", name="u")[0]["delay_base_us"] == 5
    assert {disk["state"] for disk in disks(new).values()} == {"up"}
    assert saved_state(workdir)["ferrule_state"] == 2


def test_release_without_a_takeover_is_told_apart_and_serves_on(release, serve):
    old = serve(STATE, "--disk=vm=ram:1M", program=release)
    with Disk(old.socket("vm")) as disk:
        assert "restart it instead" in refusal(old, status=3)
        disk.write(0, bytes(512))
