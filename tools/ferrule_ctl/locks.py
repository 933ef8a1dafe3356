"""Runs of ferrulectl take turns by locking bytes of a file that their server keeps."""

import hashlib
import os
from typing import BinaryIO

from ferrule_ctl.command import Run


def digest(words: str) -> str:
    return hashlib.sha256(os.fsencode(words)).hexdigest()[:8]


def open_file(run: Run) -> BinaryIO:
    """Open it only once: closing any descriptor of a file drops all the process's locks on it.

    The server's own lock on it is an flock, which a byte's lock does not meet.
    """
    return open(os.open(f"{os.path.realpath(run.client.path)}.lock", os.O_WRONLY), "wb")
