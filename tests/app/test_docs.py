"""The manual names only what exists, and explains its terms."""

import re

import pytest

from harness.blk import Disk
from harness.ctl import Ctl
from harness.nvme_host import free_port
from harness.server import ROOT, Server

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FOR_DEVELOPERS = "architecture", "formats", "pool-format", "promises", "takeover-format", "testing"
MANUAL = [page for page in PAGES if page.stem not in {*FOR_DEVELOPERS, "rpc", "terms"}]
TERMS = "reactor", "bdev", "fence", "front end", "inflight area", "state file", "takeover"


def without_blocks(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", without_blocks(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    def is_sound(path, anchor):
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", without_blocks(page))
    assert [link for link in links if not is_sound(*link)] == []


def test_a_term_is_linked_or_explained_where_a_page_first_uses_it():
    """A page explains a term where it gives it in italics."""
    unexplained = []
    for page in MANUAL:
        prose = re.sub(r"^#.*|`.*?`|(?<=\])\(.*?\)", "", without_blocks(page), flags=re.M)
        marked = [found.span() for found in re.finditer(r"\[[^]]*]|(?<!\*)\*[\w ]+\*", prose)]
        for term in TERMS:
            first = re.search(r"\b" + term.replace(" ", r"\s") + r"s?\b", prose, re.I)
            if first and not any(start < first.start() < end for start, end in marked):
                unexplained.append((page.name, term))
    assert unexplained == []


def test_each_promise_names_tests_that_exist():
    sources = [*ROOT.glob("*tests/**/test_*.py"), *ROOT.glob("tests/*/*.c")]
    tests = {name for path in sources for name in re.findall(r"\btest_(\w+)", path.read_text())}
    rows = re.findall(r"^\|.*\| (`.*`) \|$", (ROOT / "docs/promises.md").read_text(), re.M)
    named = {name for row in rows for name in re.findall(r"`(\w+)`", row)}
    assert named
    assert named - tests == set()


def test_the_multipath_example_ends_with_a_disk_on_both_paths(serve, workdir):
    section = (ROOT / "docs/nvme-of.md").read_text().split("## Multipath")[1]
    setting, *commands = re.search(r"```sh\n(.*?)\n```", section, re.S)[1].splitlines()
    nqn = setting.removeprefix("NQN=")
    (workdir / "store").mkdir()
    with Server(workdir / "store", "--disk=data=ram:1M,no-socket") as store:
        server = serve()
        for number, command in enumerate(commands, 1):
            if f"store{number}" in command:
                url = f"nvme+tcp://127.0.0.1:{(port := free_port())}/{nqn},any-host"
                store.rpc("ferrule_export_add", disk="data", url=url)
            local = re.sub(r"store\d trsvcid=4420", f"127.0.0.1 trsvcid={port}", command)
            Ctl(server.rpc_path)(*local.replace("$NQN", nqn).split()[1:])
        with Disk(server.socket("vm0")) as disk:
            disk.write(0, data := b"m" * 512)
            assert disk.read(0, 512) == data
        assert len(server.rpc("bdev_nvme_get_controllers")[0]["ctrlrs"]) == 2
        server.stop()
