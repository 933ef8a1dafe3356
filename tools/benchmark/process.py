"""Child processes that are pinned to a core and never outlive the benchmark."""

import contextlib
import subprocess
from collections.abc import Iterator, Sequence
from typing import IO


class BenchError(Exception):
    """A failure whose message is meant for the user."""


@contextlib.contextmanager
def pinned(
    cpu: int | str, command: Sequence[object], output: int | IO[str] = subprocess.PIPE
) -> Iterator[subprocess.Popen[str]]:
    # SIGKILL, because a server that is stopped when the benchmark dies would ignore anything else.
    words = ["setpriv", "--pdeathsig", "KILL", "taskset", "-c", str(cpu), *map(str, command)]
    with subprocess.Popen(
        words, stdin=subprocess.DEVNULL, stdout=output, stderr=output, text=True
    ) as process:
        try:
            yield process
        finally:
            process.kill()
