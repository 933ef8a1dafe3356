"""Numbers and tables for people."""

import re
from collections.abc import Iterable, Sequence
from fractions import Fraction

from ferrule_ctl.rpc import Failure

MIB = 1 << 20


def printable(text: str) -> str:
    """Spells out whatever would steer a terminal or break a line."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A head that starts with ">" aligns its column to the right. None shows as a dash."""
    lines = [[head.lstrip(">") for head in heads]]
    lines += [["-" if cell is None else printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    pads = [str.rjust if head.startswith(">") else str.ljust for head in heads]
    return "\n".join(
        "  ".join(pad(c, width) for pad, c, width in zip(pads, line, widths, strict=True)).rstrip()
        for line in lines
    )


def _scaled(value: float | None, step: int, units: Sequence[str]) -> str | None:
    if value is None:
        return None
    power = 0
    while round(value) >= step and power < len(units) - 1:
        value, power = value / step, power + 1
    digits = 0 if value >= 100 or power == 0 else 1
    return f"{value:.{digits}f}".removesuffix(".0") + units[power]


def size(value: float | None) -> str | None:
    return _scaled(value, 1024, ["", *"KMGTPE"])


def count(value: float | None) -> str | None:
    return _scaled(value, 1000, ["", "k", "M"])


def duration(nanoseconds: float | None) -> str | None:
    return _scaled(nanoseconds, 1000, ["ns", "us", "ms", "s"])


def parse_mib(text: str) -> int:
    """A size as the server reads one, which must be a whole number of MiB."""
    match = re.fullmatch(r"([0-9]{1,20}(?:\.[0-9]{1,20})?) ?(?:([kmgtpe])i?)?b?", text.lower())
    if match:
        mib = Fraction(match[1]) * 1024 ** " kmgtpe".index(match[2] or " ") / MIB
        if mib.denominator == 1:
            return int(mib)
    raise Failure(f'"{text}" is not a whole number of MiB; write one such as 200M or 1G')
