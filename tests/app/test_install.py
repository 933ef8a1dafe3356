"""`meson install` gives programs that work away from the checkout."""

import re
import subprocess

import pytest

from harness.blk import Disk
from harness.ctl import Ctl
from harness.server import BUILD, ROOT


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
