"""Every program and script says what it is before anything has been set up."""

import os
import shutil
import subprocess

from harness.server import ROOT, TIMEOUT


def test_each_script_has_help_in_a_fresh_checkout_and_changes_nothing(workdir):
    top = workdir / "top"
    for folder in ("tools", "tests/harness", "guest-tests/lab", "configs/systemd", ".ci"):
        shutil.copytree(ROOT / folder, top / folder, ignore=shutil.ignore_patterns("__pycache__"))
    before = sorted(top.rglob("*"))
    scripts = [path for path in before if path.is_file() and os.access(path, os.X_OK)]
    # Those of the lab are parts of the tests' guests and hosts, which nobody runs by hand.
    scripts = [script for script in scripts if top / "guest-tests/lab" not in script.parents]
    assert len(scripts) > 15

    # With nothing else on the path, a script that ignores the flag cannot install or build.
    (workdir / "bin").mkdir()
    for program in ("python3", "sed"):
        (workdir / "bin" / program).symlink_to(f"/usr/bin/{program}")
    env = {"PATH": str(workdir / "bin"), "PYTHONDONTWRITEBYTECODE": "1"}
    for script in scripts:
        options = {"capture_output": True, "text": True, "timeout": TIMEOUT}
        done = subprocess.run([script, "--help"], cwd=workdir, env=env, check=False, **options)
        assert (done.returncode, done.stderr) == (0, ""), script
        assert any(
            line.startswith("usage: ") and script.name in line for line in done.stdout.splitlines()
        ), script
    assert sorted(top.rglob("*")) == before
