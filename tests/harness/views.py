"""Short views of what a server holds, for tests to compare."""

import pytest

from harness.server import RpcError


def names(server):
    return [bdev["name"] for bdev in server.rpc("bdev_get_bdevs")]


def served(server):
    """The bdev of each controller; None if it is missing."""
    controllers = server.rpc("vhost_get_controllers")
    return {c["ctrlr"]: c["backend_specific"]["block"]["bdev"] for c in controllers}


def everything(server):
    """All that must be the same after a restart."""
    bdevs = {bdev["name"]: bdev for bdev in server.rpc("bdev_get_bdevs")}
    controllers = server.rpc("vhost_get_controllers")
    return bdevs, {c["ctrlr"]: c for c in controllers if c["backend_specific"]["block"]["bdev"]}


def failure(server, method, /, **params):
    with pytest.raises(RpcError) as caught:
        server.rpc(method, **params)
    return caught.value
