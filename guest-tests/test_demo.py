"""The choice between KVM and emulation, and how the demo fails."""

import os
import subprocess
import sys

import pytest

from lab import accelerator
from lab.kernel import CHECKOUT
from lab.qemu import TIMEOUT


def test_the_trial_tells_a_guest_that_boots_from_one_that_hangs_or_never_starts():
    assert accelerator.boots_linux("-accel", "tcg", timeout=TIMEOUT)
    assert not accelerator.boots_linux("-accel", "tcg", "-S", timeout=0.5)
    assert not accelerator.boots_linux("-accel", "absent")


@pytest.mark.parametrize("name", ["kvm", "tcg"])
def test_a_variable_forces_the_accelerator(name, monkeypatch):
    monkeypatch.setenv("FERRULE_ACCEL", name)
    monkeypatch.setattr(accelerator, "why_emulated", accelerator.why_emulated.__wrapped__)
    assert accelerator.arguments()[1].split(",")[0] == name


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        ("FERRULE_ACCEL", "fast", "set it to kvm or tcg"),
        ("FERRULE_BUILD", "no-build", "no-build/app/ferrule"),
        ("FERRULE_KERNEL", "absent.deb", "absent.deb"),
        ("FERRULE_QEMU", "absent-qemu", "absent-qemu"),
    ],
)
def test_a_failure_of_the_demo_is_one_message(variable, value, cause):
    env = os.environ | {"PYTHONPATH": "tests:guest-tests", variable: value}
    command = [sys.executable, "-m", "lab.demo"]
    done = subprocess.run(
        command, cwd=CHECKOUT, env=env, capture_output=True, text=True, check=False
    )
    assert done.returncode == 1
    assert done.stderr.startswith("demo: ")
    assert cause in done.stderr
    assert "Traceback" not in done.stderr
