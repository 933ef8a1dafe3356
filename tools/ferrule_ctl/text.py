"""Numbers and tables for people, and numbers as they type them."""

import math
import re
import string
from collections.abc import Iterable, Sequence
from fractions import Fraction

from ferrule_ctl.rpc import Failure

MIB = 1 << 20
DECIMAL = r"[0-9]{1,20}(?:\.[0-9]{1,20})?"
SECONDS = {"": 1, "ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}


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


def _whole(text: str, value: Fraction, unit: str, example: str) -> int:
    if value.denominator != 1:
        raise Failure(f'"{text}" is not a whole number of {unit}; write one such as {example}')
    return int(value)


def _bytes(text: str, amount: str, example: str) -> Fraction:
    """Every unit is a power of 1024, as in the server. A small bare number lacks its unit."""
    match = re.fullmatch(rf"({DECIMAL}) ?(?:([kmgtpe])i?)?(b?)", amount.strip().lower())
    if not match:
        raise Failure(f'"{text}" is not a number with a unit; write one such as {example}')
    digits, prefix, byte = match.groups()
    if not (prefix or byte) and 0 < Fraction(digits) < MIB:
        raise Failure(f'"{text}" has no unit; write one such as {digits}M or {digits}G')
    return Fraction(digits) * (1 << 10 * " kmgtpe".index(prefix or " "))


def parse_size(text: str) -> int:
    """In bytes."""
    return _whole(text, _bytes(text, text, "200M or 1G"), "bytes", "200M or 1G")


def parse_mib(text: str) -> int:
    return _whole(text, _bytes(text, text, "200M or 1G") / MIB, "MiB", "200M or 1G")


def parse_rate(text: str) -> int:
    """In bytes a second, rounded up: 200M, 200MB/s, 1.5 GiB/s, 200MBps."""
    if re.search(r"(?i:bits?(/s(ec)?)?)$|bps$|[KMGT]i?b/s(ec)?$", text.strip()):
        raise Failure(f'"{text}" counts bits; divide it by 8, and write bytes, such as 200MB/s')
    amount = re.sub(r"(?i:/s(ec)?)$|(?<=B)ps$", "", text.strip())
    return math.ceil(_bytes(text, amount, "200M or 200MB/s"))


def parse_count(text: str) -> int:
    """Of requests, say: 500, 10,000, 10k, 1.5M. Here k is 1000."""
    word = re.sub(r" ?(iops|/s)$", "", text.strip().lower())
    if match := re.fullmatch(rf"({DECIMAL}) ?([kmg])", word):
        value = Fraction(match[1]) * 1000 ** " kmg".index(match[2])
        return _whole(text, value, "requests", "500 or 10k")
    try:
        return int(word.replace(",", "") if re.fullmatch(r"\d{1,3}(,\d{3})+", word) else word)
    except ValueError:
        raise Failure(f'"{text}" is not a whole number; write one such as 500 or 10k') from None


def parse_seconds(text: str) -> float:
    """30, 30s, 500ms, 2m or 1h."""
    word = text.strip().lower()
    number = word.rstrip(string.ascii_lowercase)
    try:
        return float(number) * SECONDS[word.removeprefix(number)]
    except (ValueError, KeyError):
        raise Failure(f'"{text}" is not a time; write one such as 30, 500ms or 2m') from None
