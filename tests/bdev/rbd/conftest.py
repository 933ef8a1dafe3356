"""One Ceph cluster for all of these tests, and new images on it."""

import contextlib
import itertools

import pytest

from harness.blk import Disk
from harness.ceph import Cluster
from harness.server import Server
from harness.state import settle

NUMBERS = itertools.count()


@pytest.fixture(scope="session")
def cluster():
    with Cluster() as cluster, pytest.MonkeyPatch.context() as patch:
        patch.setenv("CEPH_CONF", str(cluster.conf))  # so that no default leads elsewhere
        yield cluster


@pytest.fixture
def image(cluster):
    """image(*options) makes one of 16 MiB, in objects of 1 MiB, and returns its name."""

    def make(*options, name=None, size="16M", object_size="1M"):
        name = name or f"image{next(NUMBERS)}"
        cluster.rbd("create", f"rbd/{name}", "--size", size, "--object-size", object_size, *options)
        return name

    return make


@pytest.fixture
def host(workdir):
    """host(name, *args) starts a server in a folder of that name, and waits for its storage."""

    def start(name, *args, **options):
        (workdir / name).mkdir(exist_ok=True)
        return settle(servers.enter_context(Server(workdir / name, *args, **options)))

    with contextlib.ExitStack() as servers:
        yield start


@pytest.fixture
def attach():
    with contextlib.ExitStack() as guests:
        yield lambda server, name="vm", *args: guests.enter_context(
            Disk(server.socket(name), *args)
        )
