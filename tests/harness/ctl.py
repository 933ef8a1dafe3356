"""Runs ferrulectl against one server."""

import json
import os
import subprocess
import sys

from harness.server import ROOT, TIMEOUT

FERRULECTL = ROOT / "tools" / "ferrulectl"


class Ctl:
    def __init__(self, rpc_path, program=FERRULECTL):
        self.command = [sys.executable, "-S", program] if program == FERRULECTL else [program]
        self.env = os.environ | {"FERRULE_RPC_SOCKET": str(rpc_path)}

    def attempt(self, *args, **options):
        command = [*self.command, *map(str, args)]
        options |= {"capture_output": True, "text": True, "timeout": TIMEOUT}
        return subprocess.run(command, env=self.env, check=False, **options)

    def __call__(self, *args, **options):
        result = self.attempt(*args, **options)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def json(self, *args, **options):
        return json.loads(self("--json", *args, **options))

    def refusal(self, *args, **options):
        """Returns the one line of a run that fails."""
        result = self.attempt(*args, **options)
        assert (result.returncode, result.stdout) == (1, ""), result.stderr
        [line] = result.stderr.splitlines()
        return line
