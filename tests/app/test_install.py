"""`meson install` gives programs that work away from the checkout."""

import os
import re
import shlex
import subprocess
import tomllib

import pytest

from ferrule_ctl import cli
from harness.blk import Disk
from harness.ctl import Ctl
from harness.server import BUILD, FERRULE, ROOT


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def check_serves(programs, serve, workdir):
    image = workdir / "disk.img"
    image.write_bytes(bytes(4096))
    server = serve(program=programs / "ferrule")
    Ctl(server.rpc_path, programs / "ferrulectl")("add", "vm=disk.img", cwd=workdir)
    with Disk(server.socket("vm")) as disk:
        disk.write(512, b"x" * 512)
    assert image.read_bytes() == bytes(512) + b"x" * 512 + bytes(3072)


def check_reports(programs, workdir):
    """For a second, since on a loaded machine a shorter round may complete nothing."""
    flags = ["--only=scaling", "--seconds=1", "--warmup=0", "--rounds=1", "--json-only"]
    core = f"--cpus={max(os.sched_getaffinity(0))}"
    done = run(programs / "ferrule-report", "null:1M", *flags, core, "-o", "r.html", cwd=workdir)
    assert "Ferrule reached" in done.stderr
    assert f"{programs}/ferrule-perf" in (workdir / "r.json").read_text()


def test_the_examples_of_ferrulectl_and_ferrule_perf_are_understood():
    manual = tomllib.loads((ROOT / "tools/manual.toml").read_text())
    for example in manual["ferrulectl"]["examples"]:
        assert cli.make_parser().parse_args(shlex.split(example)[1:]).action
    for example in manual["ferrule-perf"]["examples"]:
        run(BUILD / "app/ferrule-perf", *shlex.split(example)[1:], "--version")


def test_the_installed_programs_pages_and_unit_are_sound(serve, workdir):
    root = workdir / "root"
    run("meson", "install", "-C", BUILD, "--no-rebuild", "--destdir", root)
    [unit] = root.rglob("ferrule.service")
    prefix = unit.parents[3]
    check_serves(prefix / "bin", serve, workdir)
    monitoring = {file.name for file in prefix.glob("share/ferrule/monitoring/*")}
    assert monitoring == {"alerts.yml", "dashboard.json"}

    pages = {page.stem: page.read_text() for page in prefix.glob("share/man/*/*")}
    assert set(pages) == {program.name for program in prefix.glob("bin/*")}
    assert r"\-\-state\-file" in pages["ferrule"]
    assert r"\-\-read\-bandwidth" in pages["ferrulectl"]
    assert r"\-\-persist" in pages["ferrule-nvme"]
    version = run(FERRULE, "--version").stdout.split(" v")[1]
    for name, page in pages.items():
        assert {"FILES", "EXIT STATUS", "EXAMPLES"} <= set(re.findall(r'\.SH "(.*)"', page))
        assert run(prefix / "bin" / name, "--version").stdout.endswith(version)
    check_reports(prefix / "bin", workdir)

    unit.write_text(re.sub(r"^Exec\w+=", rf"\g<0>{root}", unit.read_text(), flags=re.MULTILINE))
    assert "ferrule" not in run("systemd-analyze", "verify", "--man=no", unit).stderr
    flags = re.findall(r"(?<=\s)--[\w-]+", unit.read_text())
    assert set(flags) <= set(re.findall(r"--[\w-]+", run(prefix / "bin/ferrule", "-h").stdout))


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_a_clone_installs_and_serves_a_disk(serve, workdir):
    clone, prefix = workdir / "clone", workdir / "prefix"
    run("git", "clone", ROOT.as_uri(), clone)
    run("meson", "setup", "build", f"--prefix={prefix}", cwd=clone)
    run("meson", "install", "-C", "build", cwd=clone)
    run("rm", "-rf", clone)
    check_serves(prefix / "bin", serve, workdir)
