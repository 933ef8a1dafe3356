"""With a state file, a namespace that takes another's place is never served as that one."""

import json

import pytest

from harness.blk import Disk, Op, Status
from harness.server import Server, wait_for
from harness.state import cause, limit
from harness.views import names, served
from lab.target import Target

DATA = b"the first disk".ljust(512)


@pytest.fixture(scope="module")
def target(folder):
    (folder / "share").mkdir()
    with Target.boot(folder / "share") as target:
        yield target


@pytest.fixture(autouse=True)
def clear(target):
    """The target has only a few ports."""
    yield
    target.clear()


def identities(state):
    return json.loads(state.read_text())["namespaces"]


def test_other_namespace_is_refused_until_it_is_attached_anew(target, folder):
    subsystem = target.subsystem()
    first = subsystem.namespace()
    disk = f"vm=nvme+tcp://127.0.0.1:{target.port(subsystem).outside}/{subsystem.nqn}"

    def start():
        return Server(folder, "--state-file=state.json")

    def identity():
        return identities(folder / "state.json").get("vm", "")

    with start() as server:
        server.rpc("ferrule_disk_add", disk=disk)
        assert first.uuid.replace("-", "") in identity()
        server.rpc("bdev_enable_histogram", name="vm", enable=True)
        with Disk(server.socket("vm")) as guest:
            guest.write(0, DATA)
        server.kill()
    with start() as server, Disk(server.socket("vm")) as guest:
        assert guest.read(0, 512) == DATA
        wait_for(lambda: not server.rpc("ferrule_state_get")["unrestored"], "the setting")

    first.remove()
    second = subsystem.namespace()
    with start() as server:
        wait_for(lambda: "the state file has it as" in server.log(), "the refusal")
        assert (names(server), served(server)) == ([], {"vm": None})
        assert first.uuid.replace("-", "") in identity()
        server.rpc("ferrule_disk_remove", name="vm")
        server.rpc("ferrule_disk_add", disk=disk)
        assert second.uuid.replace("-", "") in identity()


def test_namespace_of_a_disk_flag_is_remembered_too(target, folder):
    subsystem = target.subsystem()
    first = subsystem.namespace()
    disk = f"vm=nvme+tcp://127.0.0.1:{target.port(subsystem).outside}/{subsystem.nqn}"
    state = folder / "flag.json"
    args = f"--state-file={state}", f"--disk={disk}"
    with Server(folder, *args):
        wait_for(lambda: disk in identities(state), "the identity")
    first.remove()
    subsystem.namespace()
    with Server(folder, *args) as server:
        wait_for(lambda: "remove its line" in server.log(), "the refusal")
        assert names(server) == []
    state.write_text(json.dumps(json.loads(state.read_text()) | {"namespaces": {}}))
    with Server(folder, *args) as server:
        wait_for(lambda: served(server) == {"vm": "vm"}, "the new namespace")


@pytest.mark.slow
def test_identity_is_saved_whenever_in_the_start_the_namespace_appears(target, folder):
    subsystem = target.subsystem()
    subsystem.namespace()
    disk = f"vm=nvme+tcp://127.0.0.1:{target.port(subsystem).outside}/{subsystem.nqn}"
    state = folder / "race.json"
    for _ in range(300):
        with Server(folder, f"--state-file={state}", f"--disk={disk}"):
            wait_for(lambda: disk in identities(state), "the identity")
        state.unlink()


def source(target, subsystem):
    return f"nvme+tcp://127.0.0.1:{target.port(subsystem).outside}/{subsystem.nqn}"


def attach_and_serve(server, target, subsystem):
    where = {"trtype": "tcp", "traddr": "127.0.0.1", "trsvcid": str(target.port(subsystem).outside)}
    server.rpc("bdev_nvme_attach_controller", name="Nvme0", subnqn=subsystem.nqn, **where)
    server.rpc("vhost_create_blk_controller", ctrlr="vm", dev_name="Nvme0n1")


def test_namespace_is_added_twice_only_if_shared_or_read_only(target, folder):
    subsystem = target.subsystem()
    subsystem.namespace()
    url = source(target, subsystem)
    with Server(folder) as server:
        server.rpc("ferrule_disk_add", disk=f"first={url}")
        server.rpc("ferrule_disk_add", disk="other=ram:1M")
        assert ",shared" in cause(server, "ferrule_disk_add", disk=f"second={url}")
        assert ",shared" in cause(server, "ferrule_disk_replace", name="other", source=url)
        assert served(server) == {"first": "first", "other": "other"}
        assert names(server) == ["first", "other"]
        server.rpc("ferrule_disk_add", disk=f"reader={url},ro")
        server.rpc("ferrule_disk_add", disk=f"second={url},shared")
        with Disk(server.socket("first")) as first, Disk(server.socket("second")) as second:
            first.write(0, DATA)
            assert second.read(0, 512) == DATA


def test_nvme_controller_is_not_removed_as_a_disk(target, folder):
    subsystem = target.subsystem()
    subsystem.namespace()
    with Server(folder) as server:
        attach_and_serve(server, target, subsystem)
        with Disk(server.socket("vm")) as guest:
            assert "no disk named Nvme0" in cause(server, "ferrule_disk_remove", name="Nvme0")
            guest.write(0, DATA)
            assert guest.read(0, 512) == DATA


@pytest.mark.parametrize("how", ["added", "attached"])
def test_socket_serves_its_namespace_when_that_is_back_and_no_substitute(target, folder, how):
    subsystem = target.subsystem()
    own = subsystem.namespace()
    # With no state file, the substitute for an attached namespace becomes a bdev of its name.
    with Server(folder, *["--state-file=back.json"] * (how == "added")) as server:
        if how == "added":
            server.rpc("ferrule_disk_add", disk=f"vm={source(target, subsystem)},nsid=1")
        else:
            attach_and_serve(server, target, subsystem)
        (bdev,) = names(server)
        server.rpc("bdev_set_qos_limit", name=bdev, rw_ios_per_sec=5000)
        with Disk(server.socket("vm")) as guest:
            guest.write(0, DATA)
            own.set(enable=0)
            wait_for(lambda: served(server) == {"vm": None}, "the namespace to vanish")
            own.set(enable=1)
            wait_for(lambda: served(server) == {"vm": bdev}, "the namespace to be back")
            assert (guest.read(0, 512), limit(server, bdev)) == (DATA, 5000)

            own.remove()
            wait_for(lambda: served(server) == {"vm": None}, "the namespace to vanish")
            substitute = subsystem.namespace()
            wait_for(
                lambda: names(server) or "is back, but" in server.log(),
                "the substitute to be seen",
            )
            server.rpc("ferrule_state_sync")
            assert served(server) == {"vm": None}
            assert guest.wait(guest.submit(Op.WRITE, 0, DATA)).status == Status.IOERR
            assert not any(substitute.contents())

            substitute.remove()
            subsystem.namespace(device_uuid=own.uuid, device_path=own.device)
            wait_for(lambda: served(server) == {"vm": bdev}, "the namespace to be back")
            assert guest.read(0, 512) == DATA
