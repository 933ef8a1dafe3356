"""Reads the page of metrics, and runs Prometheus's checker."""

import contextlib
import shutil
import socket
import subprocess
from http.client import HTTPConnection

from harness.release import CACHE
from harness.server import TIMEOUT


@contextlib.contextmanager
def reserved_port():
    """Bound and not listening, so that the server alone can take it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def fetch(port, path="/metrics", method="GET"):
    with contextlib.closing(HTTPConnection("127.0.0.1", port, timeout=TIMEOUT)) as connection:
        connection.request(method, path)
        reply = connection.getresponse()
        return reply.status, reply.read().decode()


def promtool(*args, text=None):
    """tools/setup provides it."""
    command = [shutil.which("promtool") or CACHE / "promtool", *args]
    done = subprocess.run(
        command, input=text, capture_output=True, text=True, check=False, timeout=TIMEOUT
    )
    assert done.returncode == 0, done.stdout + done.stderr
