"""Freezes a guest's file systems through libvirt, for as short a time as possible."""

import contextlib
import fcntl
import subprocess
import time
from collections.abc import Iterator
from typing import BinaryIO

from ferrule_ctl import locks
from ferrule_ctl.rpc import Failure

LIMIT_SECONDS = 30
# A process of its own, which thaws when its input ends: so also when ferrulectl is killed.
# A freeze that reports a failure may still have happened.
GUARD = """
trap '' HUP INT QUIT TERM PIPE
thaw() { virsh domfsthaw --domain "$1" >/dev/null; }
virsh domfsfreeze --domain "$1" >/dev/null || { thaw "$1" 2>/dev/null; exit; }
echo frozen
timeout --foreground --signal=KILL "$2" cat >/dev/null
thaw "$1" || { sleep 1; thaw "$1"; }
"""


@contextlib.contextmanager
def _guarded(domain: str) -> Iterator[None]:
    """Fails afterwards unless the guest was frozen throughout, and is thawed."""
    command = ["sh", "-c", GUARD, "ferrulectl", domain, str(LIMIT_SECONDS)]
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=pipe, errors="replace", start_new_session=True
    ) as guard:
        assert guard.stdout
        if not guard.stdout.readline():
            raise Failure(
                f"domain {domain} cannot be frozen ({' '.join(guard.communicate()[1].split())}); "
                "run qemu-guest-agent in it, or leave out --freeze"
            )
        start = time.monotonic()
        try:
            yield
        finally:
            seconds = time.monotonic() - start
            errors = " ".join(guard.communicate()[1].split())
            if guard.returncode:
                raise Failure(f"domain {domain} may be frozen ({errors}); run `virsh domfsthaw`")
    if seconds > LIMIT_SECONDS - 1:
        raise Failure(
            f"domain {domain} was thawed after {LIMIT_SECONDS} s, and the snapshot took longer; "
            "`ferrulectl doctor` may say why"
        )


@contextlib.contextmanager
def frozen(domain: str | None, lock: BinaryIO) -> Iterator[None]:
    """Runs for one guest's disks take turns, or one would thaw it under the other."""
    if domain is None:
        yield
        return
    byte = 1 << 32 | int(locks.digest(domain), 16)
    fcntl.lockf(lock, fcntl.LOCK_EX, 1, byte)
    try:
        with _guarded(domain):
            yield
    finally:
        fcntl.lockf(lock, fcntl.LOCK_UN, 1, byte)
