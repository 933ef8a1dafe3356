"""A guest under verified load, whose queues never stop moving between reactors."""

import pytest

from harness import move
from harness.placement import queues, shuffling
from harness.server import Server, wait_for
from harness.state import image
from lab.fio import Load
from lab.guest import Guest, vhost_disk

pytestmark = pytest.mark.slow


def test_guest_sees_nothing_of_queues_that_move(memory_folder):
    disk = f"--disk=vm={image(memory_folder / 'vm.img', 256 << 20)}"
    with (
        Server(memory_folder, *move.SERVER, disk) as server,
        shuffling(lambda: server, "vm", 2) as shuffler,
        Guest(
            *vhost_disk(server.socket("vm"), "vm", "num-queues=2"),
            modules=["virtio_blk"],
            programs=["fio"],
            cpus=2,
        ) as guest,
    ):

        def go_on():
            goal = shuffler.moves + 500
            load.advance()
            wait_for(lambda: shuffler.moves >= goal, "500 moves")

        load = Load(guest, "vm")
        go_on()
        assert len(queues(server, "vm")) == 2
        guest.qmp("stop")
        guest.qmp("cont")
        go_on()
        server.take_over()
        go_on()
        assert load.finish() > 0
