"""The faults of faults.c."""

import ctypes
import mmap
import os
import subprocess
from pathlib import Path

import pytest

from harness.state import SANITIZED


class Faults(ctypes.Structure):
    """A server that is started with `environment` obeys these counters."""

    _fields_ = tuple(
        (name, ctypes.c_int64) for name in ("allocations", "steps", "slow_opens", "syncs")
    )


@pytest.fixture(scope="session")
def faults_library(tmp_path_factory):
    if SANITIZED:
        pytest.skip("a sanitizer has its own allocator")
    path = tmp_path_factory.mktemp("faults") / "faults.so"
    source = Path(__file__).with_name("faults.c")
    subprocess.run(["cc", "-D_GNU_SOURCE", "-shared", "-fPIC", "-o", path, source], check=True)
    return path


@pytest.fixture
def faults(faults_library, workdir):
    path = workdir / "faults"
    path.write_bytes(b"\xff" * ctypes.sizeof(Faults))
    with path.open("r+b") as file:
        faults = Faults.from_buffer(mmap.mmap(file.fileno(), 0))
    faults.environment = os.environ | {
        "LD_PRELOAD": str(faults_library),
        "FERRULE_FAULTS": str(path),
    }
    return faults
