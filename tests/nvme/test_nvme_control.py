"""The NVMe methods and URIs, as far as they go with no drive and no target that answers."""

import errno
import json
import socket

import pytest

from harness.cli import refusal
from harness.server import RpcError, wait_for

NQN = "nqn.2025-01.example:disk/one"
SECRET = "DHHC-1:00:ia6zGodOr4SEG0Zzaw398rpY0wqipUWj4jWjUh4HWUz6aQ2n:"


@pytest.fixture
def down():
    """A port of ours that refuses connections."""
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        yield port.getsockname()[1]


@pytest.fixture
def silent():
    """A port of ours that takes connections, and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as port:
        yield port.getsockname()[1]


def remote(port, **more):
    address = {"trtype": "tcp", "traddr": "127.0.0.1", "trsvcid": str(port), "subnqn": NQN}
    return {"name": "Nvme0", **address, **more}


def config(workdir, *calls):
    entries = [{"method": method, "params": params} for method, params in calls]
    (workdir / "config.json").write_text(json.dumps({"subsystem": "bdev", "config": entries}))
    return workdir / "config.json"


def serves(name):
    return "vhost_create_blk_controller", {"ctrlr": "vm0", "dev_name": name}


def failure(server, method, **params):
    with pytest.raises(RpcError) as caught:
        server.rpc(method, **params)
    return caught.value.code, caught.value.data or caught.value.message


def path(server, name):
    return server.rpc("bdev_nvme_get_controllers", name=name)[0]["ctrlrs"][0]


def test_a_silent_target_delays_neither_the_start_nor_the_stop(serve, workdir, silent):
    patient = "bdev_nvme_set_options", {"tcp_connect_timeout_ms": 3_600_000}
    uri = f"NVMe+TCP://127.0.0.1:{silent}/{NQN}"
    server = serve("--disk", f"a={uri}", "--disk", "b=ram:1M", "-c", config(workdir, patient))
    assert server.socket("a").is_socket()
    assert [bdev["name"] for bdev in server.rpc("bdev_get_bdevs")] == ["b"]
    assert path(server, "a")["state"] == "resetting"
    assert failure(server, "bdev_nvme_get_controller_health_info", name="a")[0] == -32603


@pytest.mark.parametrize("name", ["Nvme0n1", "Nvme0n4294967294", "EE_Nvme0n2", "EE_EE_Nvme0n2"])
def test_a_controller_awaits_what_a_target_may_bring(serve, workdir, down, name):
    layers = [("bdev_error_create", {"base_name": base}) for base in ("EE_Nvme0n2", "Nvme0n2")]
    fault = "bdev_error_inject_error", {"name": "EE_Nvme0n2", "io_type": "clear"}
    attach = "bdev_nvme_attach_controller", remote(down)
    server = serve("-c", config(workdir, serves(name), fault, *layers, attach))
    assert server.socket("vm0").is_socket()
    assert "refused" in wait_for(lambda: path(server, "Nvme0").get("last_error"))
    assert "waits for its base" not in server.log()


@pytest.mark.parametrize(
    "name", ["Nvme0", "Nvme1n1", "Nvme0n", "Nvme0n0", "Nvme0n01", "Nvme0n4294967295", "EE_Nvme0n1"]
)
def test_a_name_that_nothing_could_bring_is_an_error(workdir, silent, name):
    file = config(workdir, ("bdev_nvme_attach_controller", remote(silent)), serves(name))
    assert f"bdev {name} does not exist" in refusal(workdir, "-c", file)


def test_an_attach_over_rpc_reports_a_target_that_is_down(serve, down):
    server = serve()
    code, message = failure(server, "bdev_nvme_attach_controller", **remote(down))
    assert (code, f"127.0.0.1:{down}" in message) == (-errno.ECONNREFUSED, True)
    assert server.rpc("bdev_nvme_get_controllers") == []


def test_a_uri_gives_the_address_and_detach_matches_any_spelling(serve, down):
    mapped = "::ffff:127.0.0.1"
    server = serve("--disk", f"a=nvme+tcp://[{mapped}]:{down}/{NQN},hostnqn=nqn.me,hdgst,copy")
    found = path(server, "a")
    address = {"trtype": "TCP", "adrfam": "IPv6", "traddr": mapped, "trsvcid": str(down)}
    assert (found["trid"], found["host"]["nqn"]) == (address | {"subnqn": NQN}, "nqn.me")
    assert server.rpc("vhost_get_controllers")[0]["backend_specific"]["block"]["copy"]
    detach = "bdev_nvme_detach_controller"
    assert failure(server, detach, name="a", trtype="rdma")[0] == -errno.ENXIO
    assert server.rpc(detach, name="a", traddr="0:0:0:0:0:FFFF:7f00:1")
    assert failure(server, detach, name="a")[0] == -errno.ENODEV
    assert failure(server, "bdev_nvme_get_controllers", name="a")[0] == -errno.EINVAL


@pytest.mark.parametrize("given", [{}, {"trtype": "tcp"}])
def test_detach_does_not_take_an_ipv4_address_for_a_pci_one(serve, down, given):
    server = serve("--disk", f"a=nvme+tcp://127.0.0.1:{down}/{NQN}")
    assert server.rpc("bdev_nvme_detach_controller", name="a", traddr="127.0.0.1", **given)


def test_a_disk_whose_target_never_answered_can_be_removed(serve, down):
    server = serve("--disk", f"a=nvme+tcp://127.0.0.1:{down}/{NQN}")
    server.rpc("ferrule_disk_remove", name="a")
    assert server.rpc("bdev_nvme_get_controllers") == []


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("nvme+tcp://127.0.0.1:{}", "HOST[:PORT]/NQN"),
        ("nvme+tcp://::1:{}/nqn.a", "in brackets"),
        ("nvme+tcp://127.0.0.1:x/nqn.a", "not a port"),
        ("nvme+tcp://127.0.0.1:{}/nqn.a,nsid=one", "whole number"),
        ("nvme+tcp://127.0.0.1:{}/nqn.a,nsid=-1", "from 0 to"),
        ("nvme+tcp://127.0.0.1:{}/nqn.a,block-size=4k", "unknown option"),
        ("nvme+tcp://127.0.0.1:{}/nqn.a,dhchap-key=" + SECRET, "takes a file"),
        ("nvme+tcp://127.0.0.1:{}/nqn.a,dhchap-key=missing", "No such file"),
        ("nvme+rdma://127.0.0.1:{}/nqn.a,hdgst", "unknown option"),
        ("nvme://127.0.0.1:{}/nqn.a", "nvme+tcp://HOST/NQN"),
        ("nvme+tcp://127.0.0.1:{}/nqn.a,quirks=no-sgl+slow", 'unknown quirk "slow"'),
        ("nvme+tcp://127.0.0.1:{}/nqn.a,command-quiesce-time-ms=3600001", "at most an hour"),
        ("pcie://drive", "PCI address"),
    ],
)
def test_a_bad_uri_is_explained(workdir, down, source, message):
    line = refusal(workdir, "--disk", "a=" + source.format(down))
    assert message in line
    assert SECRET not in line


def test_spdk_defaults_are_obeyed_with_one_warning(serve, workdir, down):
    off = {"ctrlr_loss_timeout_sec": 0, "reconnect_delay_sec": 0, "fast_io_fail_timeout_sec": 0}
    options = {"action_on_timeout": "none", "timeout_us": 0, "enable_flush": False, **off}
    calls = [
        ("bdev_nvme_attach_controller", remote(down, psk="", prchk_guard=False, **off)),
        ("bdev_nvme_set_options", options | {"retry_count": 4, "keep_alive_timeout_ms": 0}),
        ("bdev_nvme_set_hotplug", {"period_us": 100000, "enable": False}),
    ]
    server = serve("-c", config(workdir, *calls))
    wait_for(lambda: path(server, "Nvme0")["state"] == "failed")
    server.stop()
    [warning] = [line for line in server.log().splitlines() if "warning" in line]
    assert "time-outs off" in warning
    assert "reconnection off" in warning
    assert "keep-alive stays on" in server.log()


def test_options_that_cannot_be_met_are_refused(serve, down):
    server = serve()
    for params in (
        {"ctrlr_loss_timeout_sec": 0, "reconnect_delay_sec": 1},
        {"ctrlr_loss_timeout_sec": 5, "reconnect_delay_sec": 6},
        {"ctrlr_loss_timeout_sec": 5, "fast_io_fail_timeout_sec": 6},
        {"reconnect_delay_sec": 0},
        {"dhchap_digests": ["md5"]},
        {"dhchap_dhgroups": []},
    ):
        assert failure(server, "bdev_nvme_set_options", **params)[0] == -errno.EINVAL, params
    for params, message in (
        ({"psk": "key0"}, "keyring_file_add_key"),
        ({"trtype": "FC"}, "PCIe, TCP, RDMA"),
        ({"num_io_queues": 0}, "from 1 to"),
        ({"subnqn": "n" * 300}, "subnqn"),
        ({"dhchap_key": "key0"}, "keyring_file_add_key"),
    ):
        assert (
            message in failure(server, "bdev_nvme_attach_controller", **remote(down, **params))[1]
        )


def test_hot_plug_is_saved_while_it_is_on(serve):
    server = serve()
    for enable in True, True, False, False:
        assert server.rpc("bdev_nvme_set_hotplug", enable=enable, period_us=1000)
        saved = [call["method"] for call in server.rpc("framework_get_config", name="bdev")]
        assert saved.count("bdev_nvme_set_hotplug") == enable


def test_the_keyring_takes_only_private_files_and_shows_no_key(serve, workdir, down):
    server, key = serve(), workdir / "key"
    key.write_text(SECRET)
    key.chmod(0o640)
    add = "keyring_file_add_key"
    for file in str(key), "key", SECRET:
        code, message = failure(server, add, name="key0", path=file)
        assert (code, SECRET in message) == (-errno.EPERM, False)
    key.chmod(0o600)
    assert server.rpc(add, name="key0", path=str(key))
    assert failure(server, add, name="key0", path=str(key))[0] == -errno.EEXIST
    assert server.rpc("keyring_get_keys") == [{"name": "key0", "path": str(key)}]
    attach = "bdev_nvme_attach_controller"
    assert "dhchap_key too" in failure(server, attach, **remote(down, dhchap_ctrlr_key="key0"))[1]
    assert SECRET not in failure(server, attach, **remote(down, dhchap_key=SECRET))[1]
    assert server.rpc("keyring_file_remove_key", name="key0")
    assert failure(server, "keyring_file_remove_key", name="key0")[0] == -errno.ENOKEY
