"""The parameters that the rpc.py of each SPDK release sends when it is given no option."""

import pytest

from harness.state import config, image
from harness.views import everything, served

UNPACKED = {"readonly": False, "packed_ring": False}
NO_METADATA = {"md_interleave": False, "dif_is_head_of_md": False}
AIO = {"readonly": False, "fallocate": False}

# What each adds to bdev_malloc_create, bdev_aio_create and vhost_create_blk_controller.
DEFAULTS = {
    "21.01-22.01": ({}, {}, {}),
    "22.05-23.05": ({}, {}, UNPACKED | {"packed_ring_recovery": False}),
    "23.09": ({}, {}, UNPACKED | {"go_client": False}),
    "24.01-24.05": ({}, {}, UNPACKED),
    "24.09-25.09": (NO_METADATA, AIO, UNPACKED),
    "26.01-26.05": (NO_METADATA, AIO | {"nowait": False}, UNPACKED),
}


@pytest.mark.parametrize("releases", DEFAULTS)
def test_controllers_are_created_saved_and_loaded(serve, workdir, releases):
    malloc, aio, controller = DEFAULTS[releases]
    path = str(image(workdir / "a.img"))
    with serve() as server:
        server.rpc("bdev_malloc_create", name="m", num_blocks=4096, block_size=512, **malloc)
        server.rpc("bdev_aio_create", name="a", filename=path, block_size=512, **aio)
        server.rpc("bdev_passthru_create", name="p", base_bdev_name="a")
        server.rpc("vhost_create_blk_controller", ctrlr="vm0", dev_name="m", **controller)
        server.rpc("vhost_create_blk_controller", ctrlr="vm1", dev_name="p", **controller)
        assert served(server) == {"vm0": "m", "vm1": "p"}
        before, calls = everything(server), config(server)
    server = serve()
    for method, params in calls:
        server.rpc(method, **params)
    assert everything(server) == before


def test_log_level_is_told_as_it_was_set(serve):
    server = serve()

    def levels():
        return {server.rpc("log_get_level"), server.rpc("log_get_print_level")}

    assert levels() == {"NOTICE"}
    server.rpc("log_set_level", level="ERROR")
    assert levels() == {"ERROR"}
    server.rpc("log_set_print_level", level="WARNING")
    assert levels() == {"WARNING"}
    assert server.rpc("log_set_flag", flag="vhost") is True
    assert levels() == {"DEBUG"}
    server.rpc("log_clear_flag", flag="vhost")
    assert levels() == {"NOTICE"}
