"""--poll: whether a reactor with no work polls or sleeps, for the server and for one disk."""

import json
import random
import socket
import time

import pytest

from harness.blk import Disk
from harness.cli import refusal
from harness.ctl import Ctl
from harness.memory import KIB
from harness.model import Workload
from harness.nbd_client import Client, Command
from harness.protocol import Feature
from harness.rig import CPUS
from harness.ring import NO_NOTIFY
from harness.server import RpcError, Server, wait_for
from harness.state import STATE, config, image

MODES = ["always", "adaptive", "never"]


def reactors(server):
    return server.rpc("framework_get_reactors")["reactors"]


def time_asleep(server, index=0):
    time.sleep(0.005)  # to be asked is work
    return reactors(server)[index]["asleep"]


def check_polls(server, index=0):
    assert reactors(server)[index]["poll_mode"] == "always"
    assert time_asleep(server, index) == time_asleep(server, index) == time_asleep(server, index)


def check_sleeps(server, index=0):
    before = time_asleep(server, index)
    wait_for(lambda: time_asleep(server, index) > before, "the reactor to sleep")


def modes(server):
    disks = {it["ctrlr"]: it["poll_mode"] for it in server.rpc("vhost_get_controllers")}
    return server.rpc("framework_get_reactors")["poll_mode"], disks


def wants_kicks(disk):
    return not disk.rings[0].used[0] & NO_NOTIFY


def test_the_flags_choose_the_mode(serve, workdir):
    for flags, mode in {
        (): "adaptive",
        ("--poll", "Always"): "always",
        ("--interrupt-mode", "--poll=never"): "never",
    }.items():
        server = serve(*flags, "--disk=a=null:1M")
        assert modes(server) == (mode, {"a": mode})
        assert reactors(server)[0]["in_interrupt"] == (mode == "never")
        (check_polls if mode == "always" else check_sleeps)(server)
        server.stop()
    for word in "often", "default", "":
        assert "give always, adaptive or never" in refusal(workdir, "--poll", word, status=2)
    assert "remove one" in refusal(workdir, "--poll=always", "--interrupt-mode", status=2)
    assert "adaptive" in refusal(workdir, "--disk=a=null:1M,poll=often")
    assert "no-socket" in refusal(workdir, "--disk=a=null:1M,poll=never,no-socket")


def test_a_disk_that_always_polls_keeps_only_its_own_reactor_awake(own_rig):
    server = own_rig.server
    server.rpc("ferrule_set_poll_mode", mode="never")
    export = own_rig.export(poll="always", cpumask=f"[{CPUS[1]}]")
    check_sleeps(server, 1)
    disk = export.attach(without=Feature.EVENT_IDX)
    disk.read(0, 512)
    check_polls(server, 1)
    check_sleeps(server, 0)
    assert not wants_kicks(disk)

    server.rpc("vhost_controller_set_poll_mode", ctrlr=export.name, mode="default")
    check_sleeps(server, 1)
    assert wants_kicks(disk)
    server.rpc("ferrule_set_poll_mode", mode="always")
    assert not wants_kicks(disk)
    server.rpc("vhost_controller_set_poll_mode", ctrlr=export.name, mode="always")
    server.rpc("ferrule_set_poll_mode", mode="default")
    disk.close()
    check_sleeps(server, 1)


def test_exports_follow_the_server_beside_a_disk_that_never_polls(serve, workdir):
    export = "--export=a=nbd+unix:///?socket=nbd.sock"
    server = serve("--poll=always", "--disk=a=ram:1M,poll=never", export)
    with Disk(server.socket("a")) as disk:
        disk.write(0, b"x" * 512)
        check_sleeps(server)
        with Client(workdir / "nbd.sock", "") as client:
            assert client.request(Command.READ, 0, 512) == (0, b"x" * 512)
            check_polls(server)
            server.rpc("ferrule_set_poll_mode", mode="never")
            check_sleeps(server)
            assert client.request(Command.READ, 0, 512) == (0, b"x" * 512)


def test_the_target_follows_the_server(serve, workdir):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        url = f"nvme+tcp://127.0.0.1:{probe.getsockname()[1]}/nqn.2026-01.test:a"
    target = serve("--poll=never", "--disk=a=ram:1M,no-socket", f"--export=a={url},any-host")
    (workdir / "host").mkdir()
    with (
        Server(workdir / "host", "--poll=never", f"--disk=a={url}") as host,
        Disk(host.socket("a")) as disk,
    ):
        for mode in reversed(MODES):
            target.rpc("ferrule_set_poll_mode", mode=mode)
            (check_polls if mode == "always" else check_sleeps)(target)
            disk.write(0, mode.encode().ljust(512))
            assert disk.read(0, 512).strip() == mode.encode()


@pytest.mark.parametrize("backend", ["aio", "uring"])
def test_no_request_is_lost_while_the_modes_change(own_rig, backend):
    rng, export = random.Random(1), own_rig.export(backend)
    load = Workload(export.attach(2), 1, span=256 * KIB)
    for _ in range(30):
        own_rig.rpc("ferrule_set_poll_mode", mode=rng.choice(MODES))
        load.run(4)
        mode = rng.choice([*MODES, "default"])
        own_rig.rpc("vhost_controller_set_poll_mode", ctrlr=export.name, mode=mode)
    load.finish()


def test_modes_outlast_a_crash_a_takeover_and_a_saved_config(serve, workdir):
    flags = STATE, "--poll=always", f"--disk=a={image(workdir / 'a.img')}"
    server = serve(*flags)
    ctl = Ctl(server.rpc_path)
    ctl("add", "b=null:1M,poll=adaptive")
    ctl("add", "c=null:1M")
    ctl("poll", "NEVER")
    ctl("poll", "always", "a")
    expected = "never", {"a": "always", "b": "adaptive", "c": "never"}
    assert modes(server) == expected
    server.kill()
    server = serve(*flags)
    assert modes(server) == expected
    assert "the saved polling mode never holds, and not --poll always" in server.log()
    with Disk(server.socket("a")) as disk:
        disk.read(0, 512)
        server.take_over()
        assert modes(server) == expected
        disk.read(0, 512)
        check_polls(server)

    calls = [{"method": method, "params": params} for method, params in config(server)]
    (workdir / "saved.json").write_text(json.dumps({"subsystem": "bdev", "config": calls}))
    assert [line.split() for line in ctl("poll", "default").splitlines()[1:]] == [
        ["server", "always", "-"],
        ["core", str(CPUS[0]), "always", "-"],
        ["disk", "a", "always", "the", "disk"],
        ["disk", "b", "adaptive", "the", "disk"],
        ["disk", "c", "always", "the", "server"],
    ]
    server.stop()
    assert modes(serve("-c", "saved.json")) == expected


def test_a_bad_call_changes_nothing(serve):
    server = serve("--disk=a=null:1M")
    for method, params in [
        ("ferrule_set_poll_mode", {"mode": "often"}),
        ("vhost_controller_set_poll_mode", {"ctrlr": "a", "mode": ""}),
        ("vhost_controller_set_poll_mode", {"ctrlr": "b", "mode": "never"}),
    ]:
        with pytest.raises(RpcError) as refused:
            server.rpc(method, **params)
        assert refused.value.code == -32602
    assert modes(server) == ("adaptive", {"a": "adaptive"})
