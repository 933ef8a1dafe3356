"""With a state file, a namespace that takes another's place is never served as that one."""

import json

import pytest

from harness.blk import Disk
from harness.server import Server, wait_for
from harness.views import names, served
from lab.target import Target

DATA = b"the first disk".ljust(512)


@pytest.fixture(scope="module")
def target(folder):
    (folder / "share").mkdir()
    with Target.boot(folder / "share") as target:
        yield target


def test_other_namespace_is_refused_until_it_is_attached_anew(target, folder):
    subsystem = target.subsystem()
    first = subsystem.namespace()
    disk = f"vm=nvme+tcp://127.0.0.1:{target.port(subsystem).outside}/{subsystem.nqn}"

    def start():
        return Server(folder, "--state-file=state.json")

    def identity():
        return json.loads((folder / "state.json").read_text())["namespaces"].get("vm", "")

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
    args = "--state-file=flag.json", f"--disk={disk}"
    with Server(folder, *args):
        wait_for(lambda: disk in (folder / "flag.json").read_text(), "the identity")
    first.remove()
    subsystem.namespace()
    with Server(folder, *args) as server:
        wait_for(lambda: "remove its line" in server.log(), "the refusal")
        assert names(server) == []


@pytest.mark.slow
def test_identity_is_saved_whenever_in_the_start_the_namespace_appears(target, folder):
    subsystem = target.subsystem()
    subsystem.namespace()
    disk = f"vm=nvme+tcp://127.0.0.1:{target.port(subsystem).outside}/{subsystem.nqn}"
    state = folder / "race.json"
    for _ in range(300):
        with Server(folder, f"--state-file={state}", f"--disk={disk}"):
            wait_for(lambda: disk in state.read_text(), "the identity")
        state.unlink()
