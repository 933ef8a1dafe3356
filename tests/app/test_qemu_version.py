"""The server and ferrulectl print arguments that suit the installed QEMU, or the one named."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest

from harness.blk import Disk
from harness.ctl import Ctl
from harness.server import FERRULE, wait_for

OLD, NEW = "reconnect=1", "reconnect-ms=1000"


def reconnect_option(line):
    words = shlex.split(line)
    return words[words.index("-chardev") + 1].rpartition(",")[2]


@pytest.fixture
def install_qemu(workdir, monkeypatch):
    """Puts a script first in PATH, under QEMU's name."""

    def install(script):
        program = workdir / f"qemu-system-{os.uname().machine}"
        program.write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)
        monkeypatch.delenv("FERRULE_QEMU", raising=False)
        monkeypatch.setenv("PATH", f"{workdir}:{os.environ['PATH']}")

    return install


@pytest.mark.parametrize(
    ("version", "option"), [("7.2.19", OLD), ("9.1.50", OLD), ("9.2.0", NEW), ("11.1.0", NEW)]
)
def test_the_installed_version_decides(serve, install_qemu, version, option):
    install_qemu(f"echo 'QEMU emulator version {version} (Debian 1:8.0)'")
    server = serve("--disk=vm=null:1M")
    assert reconnect_option(server.output()) == option
    assert reconnect_option(Ctl(server.rpc_path)("qemu", "vm")) == option


@pytest.mark.parametrize(("version", "option"), [("9", OLD), ("9.10", NEW), ("10.0.13", NEW)])
def test_the_flag_wins_and_no_qemu_is_run(serve, install_qemu, workdir, version, option):
    install_qemu(f"touch {workdir}/asked")
    flag = f"--qemu-version={version}"
    server = serve("--disk=vm=null:1M", flag)
    assert reconnect_option(server.output()) == option
    assert reconnect_option(Ctl(server.rpc_path)("qemu", "vm", flag)) == option
    assert not (workdir / "asked").exists()


@pytest.mark.parametrize("text", ["", "new", "-9", "9,2", "9.x", "9."])
def test_text_that_is_no_version_is_refused(workdir, text):
    flag = f"--qemu-version={text}"
    server = subprocess.run([FERRULE, flag, "-v"], capture_output=True, text=True, check=False)
    for done in (server, Ctl(workdir / "none").attempt("qemu", "vm", flag)):
        assert done.returncode == 2
        assert "such as 9.2" in done.stderr


@pytest.mark.parametrize("program", ["absent-qemu", "false", "echo"])
def test_without_an_answer_the_arguments_come_with_a_notice(serve, monkeypatch, program):
    monkeypatch.setenv("FERRULE_QEMU", program)
    server = serve("--disk=vm=null:1M")
    wait_for(lambda: "--qemu-version" in server.log())
    done = Ctl(server.rpc_path).attempt("qemu", "vm")
    assert "--qemu-version" in done.stderr
    assert reconnect_option(server.output()) == reconnect_option(done.stdout) == OLD


def test_a_qemu_that_hangs_holds_up_nothing_and_is_ended(serve, install_qemu, workdir):
    install_qemu(f"echo $$ >{workdir}/pid.new; mv {workdir}/pid.new {workdir}/pid; exec sleep 600")
    output = workdir / "arguments"
    with output.open("w") as file:
        server = serve("--disk=vm=ram:1M", stdout=file)
    with Disk(server.socket("vm")) as disk:
        disk.write(0, bytes(512))
    assert output.read_text() == ""
    wait_for((workdir / "pid").exists)
    child = Path("/proc", (workdir / "pid").read_text().strip())
    wait_for(lambda: len(os.listdir(child / "fd")) == 3, "it to hold none of the server's files")
    assert reconnect_option(wait_for(output.read_text)) == OLD
    assert not child.exists()
