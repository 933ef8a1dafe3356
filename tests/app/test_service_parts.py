"""What the unit runs besides the server: --detach, and the wait before a restart."""

import os
import select
import signal
import subprocess

import pytest

from harness.blk import Disk
from harness.cli import refusal
from harness.server import ROOT, TIMEOUT


def test_a_detached_takeover_ends_with_its_outcome_and_leaves_the_server_running(serve, workdir):
    flags = "--disk=vm=ram:1M", "-f", "pid", "--qemu-version=9.2"
    server = serve(*flags)
    with Disk(server.socket("vm")) as disk:
        disk.write(0, b"x" * 512)
        assert server.start_successor("--detach").wait(TIMEOUT) == 1  # it lacks the disk
        command = server.start_successor(*flags, "--detach")
        assert (command.wait(TIMEOUT), server.process.wait(TIMEOUT)) == (0, 0), server.log()
        pid = int((workdir / "pid").read_text())
        successor = os.pidfd_open(pid)
        try:
            assert pid not in (server.pid, command.pid)
            assert disk.read(0, 512) == b"x" * 512
        finally:
            signal.pidfd_send_signal(successor, signal.SIGTERM)
            select.select([successor], [], [], TIMEOUT)
            os.close(successor)


def test_a_detached_start_that_fails_says_why(workdir):
    assert "missing.img" in refusal(workdir, "--detach", "--disk=vm=missing.img")


@pytest.fixture
def back_off(workdir):
    """Returns the seconds that the script would sleep after a service that ended so."""
    (workdir / "sleep").write_text('#!/bin/sh\necho "slept $1"\n')
    (workdir / "sleep").chmod(0o755)

    def run(result="signal"):
        env = {"PATH": workdir, "RUNTIME_DIRECTORY": workdir, "SERVICE_RESULT": result}
        said = subprocess.check_output(ROOT / "configs/systemd/back-off", env=env, text=True)
        return float(said.partition("slept")[2] or 0)

    return run


def test_a_first_crash_has_no_wait_and_later_ones_wait_longer(back_off):
    assert [back_off() for _ in range(10)] == [0, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 6.4, 6.4]
    assert back_off("success") == 0


@pytest.mark.parametrize("failures", ["7 -61\n", "\n"], ids=["a-minute-ago", "unwritten"])
def test_the_count_starts_afresh(back_off, workdir, failures):
    (workdir / ".failures").write_text(failures)
    assert [back_off(), back_off()] == [0, 0.1]
