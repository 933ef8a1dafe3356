"""ferrule --check agrees with a real start, and changes nothing."""

import json
import os
import re
import shlex
import subprocess

import pytest

from harness.blk import Disk
from harness.cli import refusal, run
from harness.server import FERRULE, ROOT, TIMEOUT

STATE = "--state-file=state.json"
CHANGES = r"O_CREAT|O_WRONLY|O_RDWR|\b(flock|bind|mkdir|unlink|rename|link|chmod|chown)\w*\("
OWN = r"/proc/self|/tsan\.rodata"


def config(workdir, *calls):
    entries = [{"method": method, "params": params} for method, params in calls]
    text = json.dumps({"subsystems": [{"subsystem": "bdev", "config": entries}]})
    (workdir / "config.json").write_text(text)
    return "-c", "config.json"


def files(directory):
    stats = {path: path.lstat() for path in (directory, *directory.iterdir())}
    return {path: (it.st_ino, it.st_size, it.st_mtime_ns) for path, it in stats.items()}


@pytest.mark.parametrize(
    ("args", "status", "words"),
    [
        ("--dsik a=ram:1M", 2, "did you mean --disk?"),
        ("-m [1000]", 1, "1000"),
        ("-S nowhere", 1, "nowhere: No such file"),
        ("-r nowhere/rpc", 1, "nowhere/rpc"),
        ("--metrics 127.0.0.1", 2, "is not a port"),
        ("--state-file nowhere/state", 1, "nowhere/state"),
        ("--state-file plain", 1, "is refused"),
        ("-c nothing.json", 1, "nothing.json: cannot open"),
        ("-c plain", 1, "config plain"),
        ("--disk a=missing.img", 1, "missing.img"),
        ("--disk a=ram:lots", 1, "not a size"),
        ("--disk a=ram:1M,luks-key=missing.key", 1, "missing.key"),
        ("--disk plain=ram:1M", 1, "not a socket"),
        ("--disk " + "b" * 120 + "=ram:1M", 1, "too long"),
        ("--pool p=missing.img", 1, "missing.img"),
        ("--export nobody=nbd+unix:///?socket=nbd", 1, "nobody"),
    ],
)
def test_it_refuses_the_flags_that_a_start_refuses(workdir, args, status, words):
    (workdir / "plain").write_text("{")
    assert words in refusal(workdir, "--check", *shlex.split(args), status=status)
    assert run(workdir, *shlex.split(args)).returncode == status


NULL = "bdev_null_create", {"name": "n", "num_blocks": 8, "block_size": 512}
SOCKET = {"ctrlr": "vm", "dev_name": "n"}


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (("bdev_null_creat", {}), "did you mean"),
        (("bdev_aio_create", {"name": "a", "filename": "missing.img"}), "missing.img"),
        (("bdev_set_qos_limit", {"name": "typo", "rw_ios_per_sec": 1000}), "typo"),
        (("vhost_create_blk_controller", SOCKET | {"dev_name": "typo"}), "typo"),
        (("vhost_create_blk_controller", SOCKET | {"cpumask": "[999]"}), "no reactor"),
    ],
)
def test_it_names_the_entry_of_a_config_that_a_start_refuses(workdir, call, words):
    flags = config(workdir, NULL, call)
    assert re.search(f"entry 2.*{words}", refusal(workdir, "--check", *flags))
    assert run(workdir, *flags).returncode == 1
    assert run(workdir, "--check", "--json-ignore-init-errors", *flags).returncode == 0


@pytest.mark.parametrize("name", ["ram-disk", "slow-faulty-disk", "nvme/local"])
def test_the_example_configs_pass(workdir, name):
    result = run(workdir, "--check", "-c", ROOT / "configs" / f"{name}.json")
    assert (result.returncode, list(workdir.iterdir())) == (0, []), result.stderr


def test_beside_a_running_server_it_changes_nothing(serve, workdir, tmp_path):
    for name in "a.img", "b.img", "pool.img":
        with (workdir / name).open("wb") as image:
            image.truncate(256 << 20)
    flags = STATE, "--disk=a=a.img", "--pool=p=pool.img", "-f", "pid", "--qemu-version=9.2"
    server = serve(*flags)
    server.rpc("ferrule_disk_add", disk="b=b.img")
    with Disk(server.socket("a")) as disk:
        disk.write(0, b"a" * 512)
        server.rpc("ferrule_state_sync")
        before = files(workdir)
        strace = ["strace", "-fqo", tmp_path / "trace", "-e", "trace=%file,%network,flock"]
        places = ["-S", workdir, "-r", server.rpc_path]
        result = subprocess.run(
            [*strace, FERRULE, "--check", *places, *flags],
            cwd=workdir,
            env=os.environ | {"ASAN_OPTIONS": "detect_leaks=0"},
            capture_output=True,
            text=True,
            timeout=TIMEOUT,
            check=False,
        )
        assert (result.returncode, result.stdout) == (0, ""), result.stderr
        assert "no fault found in the flags or the state file" in result.stderr
        calls = (tmp_path / "trace").read_text().splitlines()
        assert [it for it in calls if re.search(CHANGES, it) and not re.search(OWN, it)] == []
        assert files(workdir) == before
        assert disk.read(0, 512) == b"a" * 512


def test_a_saved_disk_whose_image_is_away_is_a_warning_and_a_newer_file_an_error(serve, workdir):
    (workdir / "a.img").write_bytes(bytes(4096))
    server = serve(STATE)
    server.rpc("ferrule_disk_add", disk="a=a.img")
    server.stop()
    (workdir / "a.img").unlink()
    result = run(workdir, "--check", STATE)
    assert result.returncode == 0
    assert re.search("go on despite this.*a.img", result.stderr)

    state = workdir / "state.json"
    state.write_text(re.sub(r"(?<=: )\d+", "99", state.read_text(), count=1))
    assert "version 99" in refusal(workdir, "--check", STATE)
