"""Counts instructions with callgrind. A count hardly depends on the machine, or on its load."""

import collections
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from benchmark.process import BenchError
from benchmark.stats import Spread, spread

SLICE_BLOCKS = 250_000  # basic blocks: a little over a million instructions


@dataclass
class Slice:
    """A stretch of a program's run, over all its threads."""

    instructions: int
    calls: collections.Counter[str]  # by function

    @classmethod
    def parse(cls, profile: str) -> "Slice":
        calls: collections.Counter[str] = collections.Counter()
        # The compiler adds suffixes such as .lto_priv.0, and callgrind a depth of recursion.
        for function, count in re.findall(r"^cfn=(\w+).*\ncalls=(\d+)", profile, re.M):
            calls[function] += int(count)
        return cls(sum(map(int, re.findall(r"^totals: (\d+)", profile, re.M))), calls)


def callgrind(folder: Path) -> list[object]:
    """The words to put before a command, so that it leaves its slices in `folder`."""
    if not shutil.which("valgrind"):
        raise BenchError("counting instructions needs valgrind; install it")
    output = [f"--callgrind-out-file={folder}/slice", "--compress-strings=no", "--dump-line=no"]
    return ["valgrind", "-q", "--tool=callgrind", f"--dump-every-bb={SLICE_BLOCKS}", *output]


def read_slices(folder: Path, start: int = 0) -> list[Slice]:
    paths = sorted(folder.glob("slice.*"), key=lambda path: int(path.suffix[1:]))
    return [Slice.parse(path.read_text(errors="replace")) for path in paths[start:]]


def _steady(slices: list[Slice], function: str) -> list[Slice]:
    """The first and the last slice that call the function also hold a start and an end."""
    steady = [it for it in slices if it.calls[function]][1:-1]
    if not steady:
        raise BenchError(f"callgrind saw too few calls of {function}; was the program stripped?")
    return steady


def per_call(slices: list[Slice], function: str) -> Spread:
    return spread([it.instructions / it.calls[function] for it in _steady(slices, function)])


def mean_per_call(slices: list[Slice], function: str) -> float:
    """For a program whose batches are so long that no single slice is typical."""
    steady = _steady(slices, function)
    return sum(it.instructions for it in steady) / sum(it.calls[function] for it in steady)
