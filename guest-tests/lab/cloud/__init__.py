"""Guests of a host's libvirt, with their root on its Ferrule, commanded through the guest agent."""

import base64
import json
import shlex
import shutil
import time
from pathlib import Path
from typing import Any

from lab.guest import KERNEL_ARGUMENTS
from lab.hosts import Host
from lab.initramfs import write_initramfs
from lab.kernel import Kernel
from lab.qemu import TIMEOUT

FOLDER = "/usr/local/lib/cloud"
POLL_SECONDS = 0.25  # each look starts a virsh
MODULES = ["virtio_pci", "virtio_console", "virtio_blk", "crc32c_generic", "ext4"]


def equip(host: Host) -> None:
    """Gives the host these scripts, and the guests' kernel."""
    linux, folder = Kernel(), host.path(FOLDER)
    shutil.copytree(Path(__file__).parent, folder)
    shutil.copy(linux.elf, folder / "kernel")
    write_initramfs(folder / "initrd", {}, linux.module_files(MODULES), [], folder / "initrd-init")
    (folder / "arguments").write_text(KERNEL_ARGUMENTS)
    host.run(f"chmod -R a+rX {FOLDER}; ln -s {FOLDER}/virsh /usr/local/bin")


def make_image(host: Host, name: str) -> None:
    host.run(f"{FOLDER}/make-image {shlex.quote(name)}")


class CloudGuest:
    def __init__(self, host: Host, name: str) -> None:
        self.host, self.name = host, name

    def _virsh(self, command: str, **arguments: object) -> str:
        request = json.dumps({"execute": command, "arguments": arguments})
        return f"virsh qemu-agent-command {self.name} --block {shlex.quote(request)}"

    def _ask(self, command: str, **arguments: object) -> Any:
        return json.loads(self.host.run(self._virsh(command, **arguments)))["return"]

    def await_agent(self) -> None:
        self.host.run(f"until {self._virsh('guest-ping')}; do sleep 1; done")

    def start(self, script: str) -> int:
        """Runs it with `sh -e`, in the background."""
        arguments = {"path": "/bin/sh", "arg": ["-ec", script], "capture-output": True}
        return int(self._ask("guest-exec", **arguments)["pid"])

    def wait(self, job: int) -> str:
        """Returns the output of a job, which must succeed."""
        deadline = time.monotonic() + TIMEOUT
        status: dict[str, Any] = {"exited": False}
        while not status["exited"]:
            assert time.monotonic() < deadline, f"a command in {self.name} hangs"
            time.sleep(POLL_SECONDS)
            status = self._ask("guest-exec-status", pid=job)
        out, err = (base64.b64decode(status.get(f"{it}-data", "")) for it in ("out", "err"))
        assert status.get("exitcode") == 0, f"{self.name}: {out + err!r}"
        return out.decode().strip()

    def run(self, script: str) -> str:
        return self.wait(self.start(script))
