"""Runs programs so that an interrupt ends them in order, and never cuts a clean-up short."""

import contextlib
import os
import shlex
import signal
import subprocess
from collections.abc import Iterator, Sequence
from typing import IO

from benchmark.process import BenchError, pinned

PATIENCE = 120  # seconds for a program to start, or to end after its time is up
INTERRUPTS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Unsupported(BenchError):
    """The storage, the rights or the machine rule something out. The message has the remedy."""


def interrupt_once() -> None:
    """The first signal raises KeyboardInterrupt. Later ones would only stop the clean-up."""

    def handle(*_: object) -> None:
        for number in INTERRUPTS:
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    for number in INTERRUPTS:
        if number == signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            signal.signal(number, handle)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds interrupts back, also from the programs that are started meanwhile."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, INTERRUPTS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def cpu_list(cpus: Sequence[int]) -> str:
    return ",".join(map(str, cpus))


def spell(command: Sequence[object], cpus: Sequence[int] = ()) -> str:
    """As a shell would take it."""
    prefix = ["taskset", "-c", cpu_list(cpus)] if cpus else []
    return shlex.join(map(str, [*prefix, *command]))


def tail(text: str) -> str:
    return "\n".join(text.strip().splitlines()[-8:])


@contextlib.contextmanager
def running(
    command: Sequence[object], cpus: Sequence[int] = (), output: int | IO[str] = subprocess.PIPE
) -> Iterator[subprocess.Popen[str]]:
    with pinned(cpu_list(cpus or sorted(os.sched_getaffinity(0))), command, output) as process:
        for pipe in (process.stdout, process.stderr):
            if pipe:  # a message may quote a name that is not UTF-8
                pipe.reconfigure(errors="replace")  # type: ignore[attr-defined]
        try:
            yield process
        finally:
            process.terminate()  # so that a drive is shut down in order
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)


def run(command: Sequence[object], cpus: Sequence[int] = (), seconds: float = 0) -> str:
    """Returns the output of a program that must succeed, and should take about `seconds`."""
    name = os.path.basename(str(command[0]))
    with running(command, cpus) as process:
        try:
            output, errors = process.communicate(timeout=seconds + PATIENCE)
        except subprocess.TimeoutExpired as error:
            raise BenchError(f"{name} hung; see whether dmesg names the storage") from error
    if process.returncode:
        raise BenchError(tail(errors or output) or f"{name} ended with status {process.returncode}")
    return output
