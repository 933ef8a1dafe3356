"""The discovery and multipath methods, as far as they go without a target."""

import socket

import pytest

from harness.server import RpcError


@pytest.fixture
def silent():
    """The address of a listener that never answers."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield {"trtype": "tcp", "traddr": "127.0.0.1", "trsvcid": str(listener.getsockname()[1])}


def code_of(server, method, **params):
    with pytest.raises(RpcError) as refusal:
        server.rpc(method, **params)
    return refusal.value.code


def test_service_is_listed_until_it_is_stopped_and_cannot_be_doubled(serve, silent):
    server = serve()
    server.rpc("bdev_nvme_start_discovery", name="d", **silent)
    [info] = server.rpc("bdev_nvme_get_discovery_info")
    assert (info["name"], info["referrals"], info["paths"]) == ("d", [], [])
    assert info["trid"]["subnqn"] == "nqn.2014-08.org.nvmexpress.discovery"
    assert code_of(server, "bdev_nvme_start_discovery", name="e", **silent) == -17
    server.rpc("bdev_nvme_stop_discovery", name="d")
    assert code_of(server, "bdev_nvme_stop_discovery", name="d") == -2


def test_attach_timeout_fails_and_leaves_nothing(serve, silent):
    server = serve()
    params = {"name": "d", "attach_timeout_ms": 50, **silent}
    assert code_of(server, "bdev_nvme_start_discovery", **params) == -110
    assert server.rpc("bdev_nvme_get_discovery_info") == []


def test_only_a_name_that_discovery_could_make_is_waited_for(serve, silent):
    server = serve()
    server.rpc("bdev_nvme_start_discovery", name="d", **silent)
    for name in "d0n1", "d12n34", "8a6f7c1e-0b1d-4c58-9d53-3f0d0c2f5a11":
        server.rpc("vhost_create_blk_controller", ctrlr=name, dev_name=name)
    for name in "d", "dn1", "d0", "d0n0", "d01n1", "d1024n1", "d0n1p", "e0n1":
        assert code_of(server, "vhost_create_blk_controller", ctrlr="vm", dev_name=name) == -32602


@pytest.mark.parametrize(
    ("opts", "words"),
    [
        ({"polcy": "active_active"}, 'did you mean "policy"'),
        ({"selector": "queue_depth"}, "only with the policy active_active"),
        ({"policy": "active_active", "min_io": 0}, "at least 1"),
    ],
)
def test_bad_multipath_opts_are_explained(serve, opts, words):
    with pytest.raises(RpcError, match=words):
        serve().rpc("bdev_nvme_set_options", multipath_opts=opts)


def test_path_methods_refuse_a_bdev_that_is_not_nvme(serve):
    server = serve("--disk", "vm=ram:1M")
    policy = {"name": "vm", "policy": "active_active"}
    assert code_of(server, "bdev_nvme_set_multipath_policy", **policy) == -19
    assert code_of(server, "bdev_nvme_get_io_paths", name="vm") == -19
