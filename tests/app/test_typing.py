"""Input as operators type it, or paste it from other tools."""

import random

import pytest

from ferrule_ctl import text
from ferrule_ctl.rpc import Failure

MIB = 1 << 20


@pytest.mark.parametrize(
    ("parse", "value", "spellings"),
    [
        (text.parse_count, 10_000, ["10000", "10k", "10K", "10 k", "10,000", "0.01M", "10k IOPS"]),
        (text.parse_count, 1500, ["1.5k", "1_500", " 1500 ", "1500/s"]),
        (text.parse_rate, 200 * MIB, ["200M", "200MB/s", "200 MiB/s", "200mb/s", "200MBps"]),
        (text.parse_rate, 200 * MIB, ["200m/sec", "200Mb", "209715200", "204800k"]),
        (text.parse_rate, 512, ["512B/s", "0.5k"]),
        (text.parse_rate, 0, ["0", "0M"]),
        (text.parse_size, 4096, ["4k", "4KiB", "4096B"]),
        (text.parse_mib, 1536, ["1.5G", "1536MB", "1610612736"]),
        (text.parse_seconds, 120, ["120", "120s", "2m", "2 min", "1.2e2", "120000ms"]),
    ],
)
def test_spellings_of_one_amount_agree(parse, value, spellings):
    assert [parse(word) for word in spellings] == [value] * len(spellings)


@pytest.mark.parametrize(
    ("parse", "cause", "words"),
    [
        (text.parse_rate, "counts bits", ["1Gbit/s", "100Mbps", "100Mb/s", "10gbit", "1 Gibit/s"]),
        (text.parse_rate, "has no unit", ["200", "200/s"]),
        (text.parse_mib, "has no unit; write one such as 4096M", ["4096"]),
        (text.parse_rate, "not a number", ["", "fast", "-1M", "1,5G", "200MB/h"]),
        (text.parse_count, "not a whole number", ["10.000", "1,5k", "1.0005k", "10kb", ""]),
        (text.parse_seconds, "not a time", ["soon", "1d", "1,5", "", "nan"]),
    ],
)
def test_an_amount_that_could_be_misread_is_refused(parse, cause, words):
    for word in words:
        with pytest.raises(Failure, match=cause):
            parse(word)


def test_what_is_printed_can_be_typed_back():
    rng = random.Random(1)
    for _ in range(500):
        value = int(2 ** rng.uniform(10, 30))
        assert text.parse_rate(text.size(value)) == pytest.approx(value, rel=0.05)
        assert text.parse_count(text.count(value)) == pytest.approx(value, rel=0.05)
