"""Config files, as tools save them and as people edit them."""

import json
import random

import pytest

from harness import reference
from harness.cli import refusal
from harness.server import ROOT
from harness.views import served

RAM_DISK = (ROOT / "configs" / "ram-disk.json").read_text()
STACK = (ROOT / "configs" / "slow-faulty-disk.json").read_text()
EXAMPLES = {
    "ram-disk.json": {"vhost.0": "Malloc0"},
    "image-files.json": {"vm0-root": "root", "vm0-data": "data"},
    "slow-faulty-disk.json": {"vhost.0": "EE_slow"},
}


def save(directory, content):
    path = directory / "config.json"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def config_of(*entries, subsystem="bdev"):
    return json.dumps({"subsystems": [{"subsystem": subsystem, "config": entries}]})


def with_subsystem(text):
    return RAM_DISK.replace("[", f"[{text},", 1)


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.json")), ids=lambda p: p.name)
def test_example_serves_its_disks(serve, workdir, path):
    for name in ("disk.img", "data.img"):
        (workdir / name).write_bytes(bytes(1 << 20))
    assert served(serve("-c", path)) == EXAMPLES[path.name]


SAME = {
    "bom-crlf": "\ufeff" + RAM_DISK.replace("\n", "\r\n"),
    "comments": "/*** it's **/ " + RAM_DISK.replace("512", '512 // "a": {\n') + "// end",
    "latin1-comment": b"// caf\xe9\n" + RAM_DISK.encode(),
    "decimal-point": RAM_DISK.replace("131072", "131072.0"),
    "trailing-comma": RAM_DISK.replace("512", "512,"),
    "null-config": with_subsystem('{"subsystem": "scsi", "config": null}'),
    "old-subsystem": RAM_DISK.replace('"vhost_blk"', '"vhost"'),
    "other-root-key": RAM_DISK.replace("{", '{"note": "http://a/*b", ', 1),
    "tuning": with_subsystem(
        '{"subsystem": "bdev", "config": [[{"method": "bdev_set_options", "params": {"x": 1}}]]}'
    ),
    "foreign-call": with_subsystem('{"subsystem": "nbd", "config": [{"method": "nbd_start"}]}'),
}


@pytest.mark.parametrize("form", SAME)
def test_other_spellings_give_the_same_disk(serve, workdir, form):
    server = serve("--json", save(workdir, SAME[form]))
    assert served(server) == {"vhost.0": "Malloc0"}
    assert server.rpc("bdev_get_bdevs")[0]["num_blocks"] == 131072


BAD = {
    "empty": ("\n", "it is empty"),
    "utf16": (RAM_DISK.encode("utf-16"), "save it as UTF-8"),
    "no-comma": (RAM_DISK.replace('"Malloc0",', '"Malloc0"', 1), "line 10: not valid JSON"),
    "cut-short": ('{"subsystems":\n[] // more', "line 2: the JSON ends early"),
    "garbage": ('{"subsystems": []}\n\n}', "line 3: text follows"),
    "duplicate": (RAM_DISK.replace("512", '512, "n\\u0061me": "b"'), 'line 11: the key "name"'),
    "deep": ("[" * 100000, "nested more than 32"),
    "large": (" " * (4 << 20) + RAM_DISK, "over 4 MiB"),
    "no-root": ('{"subsytems": []}', 'no key "subsystems"'),
    "not-object": ("[1]", 'no key "subsystems"'),
    "entry": (config_of(7), "bdev entry 1: expected named values"),
    "entry-key": (RAM_DISK.replace('"params"', '"parms"'), 'did you mean "params"?'),
    "key": (RAM_DISK.replace("num_blocks", "numblocks"), 'did you mean "num_blocks"?'),
    "method": (RAM_DISK.replace("malloc_", "maloc_"), 'did you mean "bdev_malloc_create"?'),
    "lacking": (config_of({"method": "bdev_raid_create"}), "bdev_raid_create"),
    "type": (RAM_DISK.replace("512", '"512"'), '"block_size" must be a whole number'),
    "base": (STACK.replace('"ram"', '"Typo"', 1), "nothing makes its base ram"),
    "dev-name": (RAM_DISK.replace('"dev_name": "Malloc0"', '"dev_name": "Typo"'), "Typo"),
}


@pytest.mark.parametrize("form", BAD)
def test_bad_config_gets_one_line_with_the_place(workdir, form):
    content, words = BAD[form]
    line = refusal(workdir, "-c", save(workdir, content))
    assert "config.json" in line
    assert words in line


@pytest.mark.parametrize("seed", range(4))
def test_entries_may_come_in_any_order(serve, workdir, seed):
    example = json.loads((ROOT / "configs" / "slow-faulty-disk.json").read_text())
    entries = [entry for subsystem in example["subsystems"] for entry in subsystem["config"]]
    random.Random(seed).shuffle(entries)
    assert served(serve("-c", save(workdir, config_of(*entries)))) == {"vhost.0": "EE_slow"}


def test_config_stacks_a_layer_on_a_disk_flag(serve, workdir):
    path = save(workdir, config_of({"method": "bdev_error_create", "params": {"base_name": "a"}}))
    server = serve("-c", path, "--disk=a=ram:1M")
    assert [bdev["name"] for bdev in server.rpc("bdev_get_bdevs")] == ["a", "EE_a"]


def test_manual_matches_the_table_of_methods(serve):
    remedy = "run `python3 -m harness.reference` in tests/"
    assert reference.PAGE.read_text() == reference.render(serve()), remedy
