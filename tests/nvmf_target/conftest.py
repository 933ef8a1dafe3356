"""One server for a file's tests, each of which gets a subsystem and a port of its own."""

import contextlib
import itertools
import tempfile

import pytest

from harness.nvme_host import HOST, Controller, Queue, address, free_port
from harness.server import Server, wait_for

_numbers = itertools.count()


class Subsystem:
    def __init__(self, server, stack, **params):
        self.server, self.stack = server, stack
        self.nqn, self.port = f"nqn.2026-01.test:{next(_numbers)}", free_port()
        self.rpc("nvmf_create_subsystem", **params)
        self.rpc("nvmf_subsystem_add_host", host=HOST)
        self.rpc("nvmf_subsystem_add_listener", listen_address=address(self.port))

    def rpc(self, method, **params):
        return self.server.rpc(method, nqn=self.nqn, **params)

    def bdev(self, kind="malloc", blocks=8192):
        name = f"bdev{next(_numbers)}"
        return self.server.rpc(f"bdev_{kind}_create", name=name, num_blocks=blocks, block_size=512)

    def namespace(self, bdev=None, **params):
        """Returns the bdev's name."""
        bdev = bdev or self.bdev()
        self.rpc("nvmf_subsystem_add_ns", namespace={"bdev_name": bdev, **params})
        return bdev

    def controller(self, port=None, nqn=None, **options):
        return self.stack.enter_context(Controller(port or self.port, nqn or self.nqn, **options))

    def connection(self, **options):
        return self.stack.enter_context(Queue(self.port, **options))

    def await_queues(self, count):
        wait_for(lambda: len(self.rpc("nvmf_subsystem_get_qpairs")) == count, f"{count} queues")


@pytest.fixture(scope="module")
def transport():
    """A file overrides this to set limits."""
    return {}


@pytest.fixture(scope="module")
def target(transport):
    with tempfile.TemporaryDirectory(prefix="ferrule-") as directory, Server(directory) as server:
        server.rpc("nvmf_create_transport", trtype="tcp", **transport)
        yield server


@pytest.fixture
def subsystems(target):
    """Makes a subsystem from nvmf_create_subsystem's parameters."""
    logged = len(target.log())
    with contextlib.ExitStack() as stack:

        def make(**params):
            made = Subsystem(target, stack, **params)
            stack.callback(made.rpc, "nvmf_delete_subsystem")
            return made

        yield make
    print(target.log()[logged:])


@pytest.fixture
def subsystem(subsystems):
    return subsystems()
