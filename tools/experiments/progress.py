"""Says which step is running, and how long the rest will take."""

import contextlib
import sys
import time

from experiments.drives import tool


def say(text: str) -> None:
    # A terminal that has gone must not keep a drive from being put back.
    with contextlib.suppress(OSError):
        print("\n".join(map(tool.printable, text.splitlines())), file=sys.stderr, flush=True)


def span(seconds: float) -> str:
    minutes = round(seconds / 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min" if seconds >= 90 else f"{seconds:.0f} s"


class Progress:
    """Estimates are stretched by the time that the steps so far have taken beyond theirs."""

    def __init__(self, estimates: list[float]) -> None:
        self._steps, self._left = len(estimates), sum(estimates)
        self._step = 0
        self._overheads: list[float] = []
        self._due = 0.0

    def begin(self, title: str, estimate: float) -> None:
        typical = sorted(self._overheads)[len(self._overheads) // 2] if self._overheads else 0
        left = self._left + typical * (self._steps - self._step)
        self._step += 1
        self._left -= estimate
        self._due = time.monotonic() + estimate
        say(f"step {self._step} of {self._steps}, {span(max(left, 0))} left: {title}")

    def end(self) -> None:
        self._overheads.append(max(time.monotonic() - self._due, 0))

    def drop(self, estimate: float) -> None:
        """A step that will not run after all."""
        self._steps -= 1
        self._left -= estimate
