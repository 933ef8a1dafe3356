"""The host's end of rdma_client.py, which runs ferrule where a guest's RDMA devices are."""

import json
import os
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lab.guest import Guest
from lab.kernel import CHECKOUT, host

FAULTS = "/run/faults"


def build_faults(folder: Path) -> Path:
    """Returns rdma_faults.c as a library to preload."""
    library, source = folder / "rdma_faults.so", CHECKOUT / "guest-tests/rdma_faults.c"
    host("cc", "-D_GNU_SOURCE", "-shared", "-fPIC", "-o", library, source)
    return library


class Client:
    """Calls the methods of rdma_client.Client, in the guest."""

    def __init__(self, guest: Guest) -> None:
        self._guest = guest
        settings = [f"{k}={v}" for k, v in os.environ.items() if k.startswith("FERRULE_")]
        settings.append("PYTHONPATH=tests")
        guest.run(f"mkfifo /run/client.in /run/client.out; mkdir {FAULTS}")
        guest.start(
            f"{shlex.join(['env', *settings])} python3 -S guest-tests/rdma_client.py /run/client"
        )

    def __getattr__(self, method: str) -> Callable[..., Any]:
        def call(*args: object, **options: object) -> Any:
            request = shlex.quote(json.dumps([method, args, options]))
            script = f"printf %s {request} >/run/client.in; cat /run/client.out"
            reply = json.loads(self._guest.run(script, timeout=900))
            assert "error" not in reply, reply["error"]
            return reply["result"]

        return call
