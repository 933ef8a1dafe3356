"""A progress bar for long work that the server does by itself."""

import collections
import shutil
import sys
import time

from ferrule_ctl import text

POLL_SECONDS = 0.05
RATE_SECONDS = 5.0  # the rate is that of so long a past
LINE_SECONDS = 10.0  # between lines, where there is no terminal
WIDTH = 24


def clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}".removeprefix("0:")


class Bar:
    """Draws on standard error. Call update() in a loop, which it paces, inside `with`."""

    def __init__(self, label: str) -> None:
        self.label = label
        self._samples: collections.deque[tuple[float, int]] = collections.deque()
        self._printed = time.monotonic()
        self._drawn = False

    def _rate(self, now: float, done: int) -> float:
        samples = self._samples
        if samples and done < samples[-1][1]:  # the work has begun again
            samples.clear()
        samples.append((now, done))
        while now - samples[0][0] > RATE_SECONDS:
            samples.popleft()
        return (done - samples[0][1]) / (now - samples[0][0] or 1)

    def update(self, done: int, total: int, note: str | None = None) -> None:
        self.draw(done, total, note)
        time.sleep(POLL_SECONDS)

    def draw(self, done: int, total: int, note: str | None = None) -> None:
        """Both are bytes. A note takes the place of the rate and the time left."""
        now = time.monotonic()
        rate, share = self._rate(now, done), done / (total or 1)
        if not note and rate:
            note = f"{text.size(rate)}/s, {clock((total - done) / rate)} left"
        bar = ("#" * int(share * WIDTH)).ljust(WIDTH, "-")
        amount = f"{int(share * 100):3}% of {text.size(total)}"
        line = text.printable(f"{self.label} [{bar}] {amount}  {note or ''}".rstrip())
        if sys.stderr.isatty():
            room = shutil.get_terminal_size().columns - 1
            print(f"\r{line[:room]}\x1b[K", end="", file=sys.stderr, flush=True)
            self._drawn = True
        elif now - self._printed >= LINE_SECONDS:
            print(line, file=sys.stderr, flush=True)
            self._printed = now

    def __enter__(self) -> "Bar":
        return self

    def __exit__(self, *_: object) -> None:
        if self._drawn:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
