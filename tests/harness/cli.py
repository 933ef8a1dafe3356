"""Runs ferrule where it is expected to end by itself."""

import os
import subprocess

from harness.server import FERRULE, TIMEOUT


def environment(directory):
    """Moves the default RPC socket into `directory`, away from any real server's."""
    return os.environ | {"FERRULE_RPC_SOCKET": str(directory / "default.sock")}


def run(directory, *args):
    return subprocess.run(
        [FERRULE, *map(str, args)],
        cwd=directory,
        env=environment(directory),
        capture_output=True,
        text=True,
        errors="replace",
        timeout=TIMEOUT,
        check=False,
    )


def refusal(directory, *args, status=1):
    """Returns the one line of a start that fails, having checked that it left nothing behind."""
    before = set(directory.iterdir())
    result = run(directory, *args)
    assert (result.returncode, result.stdout) == (status, ""), result.stderr
    assert len(result.stderr.splitlines()) == 1, result.stderr
    assert set(directory.iterdir()) == before
    return result.stderr
