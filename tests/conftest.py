"""Fixtures for the tests that run the real programs."""

import contextlib
import sys
import tempfile
from pathlib import Path

import pytest

from harness.rig import Rig
from harness.server import Server


@pytest.fixture
def workdir():
    """A directory whose path is short enough for sockets, which pytest's tmp_path is not."""
    with tempfile.TemporaryDirectory(prefix="ferrule-") as directory:
        yield Path(directory)
        # pytest shows this with the report of a test that failed, and drops it otherwise.
        for log in Path(directory).rglob("ferrule.log"):
            print(f"--- {log}\n{log.read_text(errors='replace')}", file=sys.stderr)


@pytest.fixture
def serve(workdir):
    """Starts servers in `workdir`, and checks after the test that they stop cleanly."""
    with contextlib.ExitStack() as servers:
        yield lambda *args, **options: servers.enter_context(Server(workdir, *args, **options))


@pytest.fixture(scope="module")
def shared_rigs():
    rigs = []
    with tempfile.TemporaryDirectory(prefix="ferrule-") as directory:
        yield directory, rigs
        for rig in rigs:
            rig.server.stop()


@pytest.fixture
def rig(shared_rigs):
    """An empty server. It serves a module's tests in turn, unless one of them breaks it."""
    directory, rigs = shared_rigs
    rig = rigs.pop() if rigs else Rig(directory)
    logged = len(rig.server.log())
    try:
        yield rig
        rig.clear()
        rigs.append(rig)
    except BaseException:
        rig.server.kill()
        raise
    finally:
        print(rig.server.log()[logged:])


@pytest.fixture
def own_rig(workdir):
    """A server for a test that ends it or measures it."""
    with Rig(workdir) as rig:
        yield rig
