"""File systems that tests fill."""

import contextlib
import errno
import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from harness.memory import KIB, MIB


class Volume:
    """An image, and a file that takes the space around it."""

    def __init__(self, root):
        self.image, self.filler = root / "image", root / "filler"

    def fill(self, leave=0):
        """Takes all the space that root can have, but for some bytes."""
        with self.filler.open("ab", buffering=0) as filler:
            step = 256 * MIB
            while step >= 4 * KIB:
                try:
                    os.posix_fallocate(filler.fileno(), self.filler.stat().st_size, step)
                except OSError as error:
                    if error.errno != errno.ENOSPC:
                        raise
                    step //= 2
            filler.truncate(self.filler.stat().st_size - leave)

    def make_room(self):
        os.truncate(self.filler, 0)


@contextlib.contextmanager
def small_file_system(kind, sector=4096):
    """With sectors of 4096 bytes, a guest's smaller write needs read-modify-write."""

    def run(*command):
        env = {"PATH": os.environ["PATH"] + ":/sbin"}
        return subprocess.run(command, check=True, capture_output=True, text=True, env=env).stdout

    with tempfile.TemporaryDirectory() as directory, contextlib.ExitStack() as undo:
        drive, root = Path(directory, "drive"), Path(directory, "root")
        root.mkdir()
        drive.touch()
        os.truncate(drive, 320 * MIB)  # mkfs.xfs takes no less than 300
        try:
            loop = run("losetup", "--find", "--show", f"--sector-size={sector}", drive).strip()
        except subprocess.CalledProcessError:
            pytest.skip("needs a loop device")
        undo.callback(run, "losetup", "--detach", loop)
        run(f"mkfs.{kind}", "-q", loop)
        run("mount", loop, root)
        undo.callback(run, "umount", "--lazy", root)
        yield root
