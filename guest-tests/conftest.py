"""Fixtures for the tests that boot guests."""

import tempfile
from pathlib import Path

import pytest

from lab import accelerator
from lab.kernel import CHECKOUT, host


def pytest_addoption(parser):
    parser.addoption("--kills", type=int, default=50, help="how often the soak kills the server")


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(accelerator.describe())


@pytest.fixture(scope="module")
def folder():
    """For a module's images and sockets; under /var/tmp, which is seldom a tmpfs."""
    with tempfile.TemporaryDirectory(prefix="ferrule-", dir="/var/tmp") as directory:
        yield Path(directory)


@pytest.fixture
def memory_folder():
    """For images with thousands of scattered blocks, which are slow to sync and to delete."""
    with tempfile.TemporaryDirectory(prefix="ferrule-", dir="/dev/shm") as directory:
        yield Path(directory)


@pytest.fixture(scope="module")
def image(folder):
    """image(name, size) makes a sparse file in `folder`, and returns its path."""

    def make(name, size):
        with (folder / name).open("wb") as file:
            file.truncate(size)
        return folder / name

    return make


@pytest.fixture(scope="session")
def package():
    """The Debian package, built from the checkout."""
    return Path(host(CHECKOUT / "tools/package").strip())
