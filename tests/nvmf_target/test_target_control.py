"""Exports, SPDK's configs, restarts, and Ferrule's own initiator as the host."""

import json
import os
import socket
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.blk import Disk
from harness.ctl import Ctl
from harness.model import Workload, assert_same
from harness.nvme_host import BLOCK, DISCOVERY, HOST, NQN, Controller, Queue, address, free_port
from harness.server import RpcError, Server, wait_for

MIB = 1 << 20
UUID = "0f8fad5b-d9cb-469f-a165-70867728950e"


def url(port, nqn=NQN):
    return f"nvme+tcp://127.0.0.1:{port}/{nqn}"


def as_calls(calls):
    return [{"method": method, "params": params} for method, params in calls.items()]


def is_closed(port):
    try:
        Queue(port, greet=False).close()
    except ConnectionRefusedError:
        return True
    return False


@pytest.fixture
def image(workdir):
    (workdir / "image").touch()
    os.truncate(workdir / "image", 4 * MIB)
    return workdir / "image"


def test_an_export_outlives_a_kill_and_waits_for_its_storage(serve, workdir, image):
    port, other_port, state = free_port(), free_port(), ("--state-file", workdir / "state")
    server = serve(*state)
    ctl = Ctl(server.rpc_path)
    ctl("add", f"d={image},no-socket")
    assert ctl("export", "d", f"{url(port)},host={HOST}") == url(port) + "\n"
    server.rpc("bdev_null_create", name="null", num_blocks=8, block_size=512)
    server.rpc("ferrule_export_add", disk="null", url=f"{url(other_port, 'nqn.other')},any-host")
    server.rpc("nvmf_subsystem_add_listener", nqn=NQN, listen_address=address(other_port))
    with Controller(port) as controller:
        identity = controller.uuid(), controller.identify(1)[4:24]
        controller.queue().write(3, b"x" * BLOCK)
        assert "a client is connected" in ctl.refusal("unexport", "d")
        server.kill()

    image.rename(workdir / "away")
    server = serve(*state)
    assert is_closed(port)
    with Queue(other_port) as early, Controller(other_port, DISCOVERY) as service:
        refusal = early.connect()
        assert (refusal.status, refusal.may_retry) == (0x181, True)
        assert [record[1] for record in service.discover()] == ["nqn.other"]
    (workdir / "away").rename(image)
    wait_for(lambda: not is_closed(port), "the listener")
    with Controller(port) as controller:
        assert (controller.uuid(), controller.identify(1)[4:24]) == identity
        assert controller.queue().read(3, BLOCK) == b"x" * BLOCK
    server.rpc("ferrule_export_remove", disk="d", url=url(other_port), force=True)
    assert server.rpc("ferrule_get_exports")[0]["urls"] == [url(port)]
    ctl("unexport", "d", "--force")
    assert is_closed(port)
    assert [it["nqn"] for it in server.rpc("nvmf_get_subsystems")] == [DISCOVERY, "nqn.other"]


def test_a_flags_export_is_the_same_at_each_start_and_is_measured(serve, image):
    port, metrics = free_port(), free_port()
    flags = ("--disk", f"d={image},no-socket", "--export", f"d={url(port)},any-host,nsid=3")
    with serve(*flags), Controller(port) as controller:
        first = controller.uuid(3)
    server = serve(*flags, "--metrics", f"127.0.0.1:{metrics}")
    with Controller(port) as controller:
        assert controller.uuid(3) == first
        controller.queue().write(0, bytes(BLOCK), nsid=3)
        with urllib.request.urlopen(f"http://127.0.0.1:{metrics}/metrics") as reply:
            lines = reply.read().decode().splitlines()
        top = Ctl(server.rpc_path).json("top", "--once", "--interval", 0.01)
    assert f'ferrule_nvmf_queue_pairs{{subsystem="{NQN}"}} 2' in lines
    commands = [line for line in lines if line.startswith("ferrule_nvmf_commands_total")]
    assert sum(int(line.split()[-1]) for line in commands) == 1
    assert [disk["name"] for disk in top["disks"]] == ["d"]


def test_bad_exports_and_missing_features_are_refused_by_name(subsystem, target):
    first, second = subsystem.namespace(), subsystem.bdev()
    here, free = url(subsystem.port, subsystem.nqn), url(free_port())
    before = target.rpc("framework_get_config", name="nvmf")
    exports = [
        (second, "nvme+tcp://127.0.0.1:4420", "no NQN"),
        (second, "nvme+tcp://localhost/nqn.a", "give an IP address"),
        (second, "nvme+tcp://127.0.0.1:99999/nqn.a", "not a port"),
        (second, f"{free},nsid=257", "max_namespaces"),
        (second, f"{free},psk=key", "give host=NQN"),
        (second, f"{free},host=h,dhchap-key=DHHC-1:00:abc:", "takes a file"),
        (second, f"{here},any-host", "all of its hosts see all"),
        (second, f"{here},host=nqn.new", "all of its hosts see all"),
        (first, here, "exported there already"),
        (first, f"{url(free_port(), subsystem.nqn)},nsid=7", "on all its URLs"),
    ]
    calls = [("ferrule_export_add", {"disk": d, "url": u}, words) for d, u, words in exports]
    nqn = {"nqn": subsystem.nqn}
    calls += [
        ("nvmf_create_transport", {"trtype": "FC"}, "TCP, RDMA"),
        ("nvmf_create_transport", {"trtype": "RDMA", "dif_insert_or_strip": True}, "protection"),
        ("nvmf_create_subsystem", {"nqn": "nqn.b", "passthrough": True}, "passing commands"),
        ("nvmf_create_subsystem", {"nqn": "nqn.b", "serial_number": "s" * 21}, "up to 20"),
        ("nvmf_ns_add_host", nqn | {"nsid": 1, "host": HOST}, "only some"),
        ("nvmf_subsystem_add_host", nqn | {"host": "h", "psk": "none"}, "no key named none"),
        ("nvmf_subsystem_add_ns", nqn | {"namespace": {"bdev_name": "none"}}, "does not exist"),
        ("nvmf_subsystem_add_ns", nqn | {"namespace": {"bdev_name": first}}, "already"),
        (
            "nvmf_subsystem_add_ns",
            nqn | {"namespace": {"bdev_name": second, "ptpl_file": "/tmp/f"}},
            "reservations",
        ),
        (
            "nvmf_subsystem_add_ns",
            nqn | {"namespace": {"bdev_name": second, "nguid": "12"}},
            "32 hex digits",
        ),
        (
            "nvmf_subsystem_add_listener",
            {"nqn": DISCOVERY, "listen_address": address(1), "ana_groups": {"1": "optimised"}},
            "ana_groups must",
        ),
        (
            "nvmf_subsystem_listener_set_ana_state",
            nqn | {"listen_address": address(subsystem.port), "ana_state": "optimized"},
            "ana_reporting",
        ),
    ]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        busy = {"disk": second, "url": url(taken.getsockname()[1])}
        for method, params, words in [*calls, ("ferrule_export_add", busy, "another port")]:
            with pytest.raises(RpcError, match=words):
                target.rpc(method, **params)
    assert target.rpc("framework_get_config", name="nvmf") == before


def test_a_config_as_spdk_saves_it_loads_and_is_printed_again(serve, workdir):
    port, nqn = free_port(), {"nqn": NQN}
    namespace = {"nsid": 2, "bdev_name": "m", "nguid": "AB" * 16, "uuid": UUID, "anagrpid": 1}
    nvmf = {
        "nvmf_set_config": {"discovery_filter": "match_any", "admin_cmd_passthru": {"x": False}},
        "nvmf_set_max_subsystems": {"max_subsystems": 1024},
        "nvmf_set_crdt": {"crdt1": 0, "crdt2": 0, "crdt3": 0},
        "nvmf_create_transport": {
            "trtype": "TCP",
            "max_queue_depth": 256,
            "in_capsule_data_size": 4096,
            "io_unit_size": 131072,
            "buf_cache_size": 4294967295,
            "c2h_success": True,
        },
        "nvmf_subsystem_add_listener": nqn | {"listen_address": address(port)},
        "nvmf_create_subsystem": nqn | {"max_namespaces": 8, "ana_reporting": True},
        "nvmf_subsystem_add_host": nqn | {"host": HOST},
        "nvmf_subsystem_add_ns": nqn | {"namespace": namespace | {"no_auto_visible": False}},
    }
    bdevs = {"bdev_malloc_create": {"name": "m", "num_blocks": 64, "block_size": 4096}}

    def load(**subsystems):
        listed = [{"subsystem": name, "config": calls} for name, calls in subsystems.items()]
        (workdir / "config").write_text(json.dumps({"subsystems": listed}))
        return serve("-c", workdir / "config")

    with load(bdev=as_calls(bdevs), nvmf=as_calls(nvmf)) as server:
        change = {"listen_address": address(port), "ana_state": "inaccessible", "anagrpid": 1}
        server.rpc("nvmf_subsystem_listener_set_ana_state", **nqn, **change)
        saved = {name: server.rpc("framework_get_config", name=name) for name in ("bdev", "nvmf")}
    server = load(**saved)
    assert server.rpc("framework_get_config", name="nvmf") == saved["nvmf"]
    [listed] = server.rpc("nvmf_get_subsystems", **nqn)
    assert listed["namespaces"] == [namespace | {"name": "m"}]
    with Controller(port) as controller:
        assert controller.get_property(0) & 0xFFFF == 256
        assert controller.identify(0, 2)[130] == 12 and controller.log(0x0C)[32] == 3


def test_a_configs_file_keeps_its_identity_with_no_state_file(serve, workdir, image):
    calls = {
        "bdev_aio_create": {"name": "d", "filename": str(image)},
        "nvmf_create_subsystem": {"nqn": NQN},
        "nvmf_subsystem_add_ns": {"nqn": NQN, "namespace": {"bdev_name": "d"}},
    }
    (workdir / "config").write_text(json.dumps({"subsystem": "nvmf", "config": as_calls(calls)}))
    seen = []
    for _ in range(2):
        with serve("-c", workdir / "config") as server:
            seen += server.rpc("nvmf_get_subsystems", nqn=NQN)[0]["namespaces"]
    assert len(seen) == 2 and seen[0] == seen[1]


def test_a_front_end_works_through_two_servers_while_the_disk_moves(serve, workdir, image):
    port, state = free_port(), ("--state-file", workdir / "state")
    target = serve(*state)
    target.rpc("ferrule_disk_add", disk=f"d={image},no-socket")
    target.rpc("ferrule_export_add", disk="d", url=f"{url(port)},any-host")
    [before] = target.rpc("nvmf_get_subsystems", nqn=NQN)[0]["namespaces"]
    (near := workdir / "near").mkdir()
    with (
        Server(near, "--disk", f"vm={url(port)},hdgst,ddgst") as initiator,
        Disk(initiator.socket("vm")) as disk,
        ThreadPoolExecutor() as threads,
    ):
        load = Workload(disk, seed=1)
        load.run(100)
        move = threads.submit(Ctl(target.rpc_path), "move", "d", workdir / "moved")
        while not move.done():
            load.run(20)
        move.result()
        load.run(100)
        assert_same(load.finish(), (workdir / "moved").read_bytes(), "the new image")
    target.kill()
    [after] = serve(*state).rpc("nvmf_get_subsystems", nqn=NQN)[0]["namespaces"]
    assert after["uuid"] == before["uuid"] and after["bdev_name"] != before["bdev_name"]
