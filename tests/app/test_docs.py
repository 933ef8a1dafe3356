"""The manual names only what exists."""

import re

import pytest

from harness.server import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_each_promise_names_tests_that_exist():
    sources = [*ROOT.glob("*tests/**/test_*.py"), *ROOT.glob("tests/*/*.c")]
    tests = {name for path in sources for name in re.findall(r"\btest_(\w+)", path.read_text())}
    rows = re.findall(r"^\|.*\| (`.*`) \|$", (ROOT / "docs/reliability.md").read_text(), re.M)
    named = {name for row in rows for name in re.findall(r"`(\w+)`", row)}
    assert named
    assert named - tests == set()
