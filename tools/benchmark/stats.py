"""Summaries that a few disturbed rounds do not move."""

import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Spread:
    """A median, and the quartiles between which half of the values lie."""

    median: float
    low: float
    high: float


def spread(values: Sequence[float]) -> Spread:
    if len(values) == 1:
        return Spread(values[0], values[0], values[0])
    low, median, high = statistics.quantiles(values, n=4, method="inclusive")
    return Spread(median, low, high)


def ratio(ours: Sequence[float], theirs: Sequence[float]) -> Spread:
    """Divides round by round, so that a drift which both servers share cancels out."""
    return spread([a / b for a, b in zip(ours, theirs, strict=True)])


def median_bounds(values: Sequence[float]) -> tuple[float, float] | None:
    """Where the true median lies, with 95% confidence or more. Under 6 values give no bounds."""
    count, ordered = len(values), sorted(values)
    # The number of values below the true median is binomial.
    below = itertools.accumulate(math.comb(count, it) for it in range(count))
    rank = sum(ways / 2**count <= 0.025 for ways in below)
    return (ordered[rank - 1], ordered[-rank]) if rank else None


@dataclass
class Figure:
    """One quantity, for each contestant, and the first one's ratio to each of the others."""

    rounds: dict[str, list[float]]
    medians: dict[str, Spread]
    ratios: dict[str, Spread]

    @classmethod
    def of(cls, rounds: dict[str, list[float]]) -> "Figure":
        (_, first), *others = rounds.items()
        medians = {name: spread(values) for name, values in rounds.items()}
        return cls(rounds, medians, {name: ratio(first, values) for name, values in others})
