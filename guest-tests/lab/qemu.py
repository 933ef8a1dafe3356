"""One QEMU process, its monitor (QMP), and the serial port that carries commands to its guest."""

import functools
import json
import socket
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lab import accelerator

TIMEOUT = 180.0  # seconds; generous, since an emulated guest may share a busy machine


class GuestError(AssertionError):
    """A command failed, or the guest died or hung."""


@functools.cache
def reconnect_option() -> str:
    command = [accelerator.QEMU, "-chardev", "socket,help"]
    options = subprocess.run(command, capture_output=True, check=False).stdout
    return "reconnect-ms=1000" if b"reconnect-ms" in options else "reconnect=1"


class Qemu:
    def __init__(self, arguments: Sequence[str], log: Path) -> None:
        """`log` gets the guest's console and QEMU's own messages."""
        self.log = log
        self.events: list[dict[str, Any]] = []
        monitor, far_monitor = socket.socketpair()
        self.port, far_port = socket.socketpair()
        monitor.settimeout(TIMEOUT)
        command = [
            *("setpriv", "--pdeathsig", "KILL"),  # no guest outlives a killed test run
            accelerator.QEMU,
            *("-nodefaults", "-no-user-config", "-display", "none", "-no-reboot"),
            *accelerator.arguments(),
            *("-cpu", "max", "-machine", "q35,sata=off,smbus=off"),
            *("-serial", "stdio"),
            *arguments,
            *("-chardev", f"socket,id=lab-qmp,fd={far_monitor.fileno()}"),
            *("-mon", "lab-qmp,mode=control"),
            *("-chardev", f"socket,id=lab-port,fd={far_port.fileno()}"),
            *("-device", "virtio-serial-pci,id=lab-serial,bus=pcie.0,max_ports=2"),
            *("-device", "virtserialport,bus=lab-serial.0,chardev=lab-port,name=commands"),
        ]
        with far_monitor, far_port, monitor, log.open("ab") as output:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=(far_monitor.fileno(), far_port.fileno()),
            )
            self._monitor = monitor.makefile("rwb", buffering=0)
        self.replies = self.port.makefile("rb")
        self._receive()
        self.qmp("qmp_capabilities")

    def failure(self, what: str) -> GuestError:
        """Ends QEMU, whose channels are now out of step, and explains with the end of its log."""
        self.stop()
        tail = "\n".join(self.log.read_text(errors="replace").splitlines()[-40:])
        return GuestError(f"{what}; QEMU's log ends with:\n{tail}")

    def _receive(self) -> dict[str, Any]:
        try:
            message: dict[str, Any] = json.loads(self._monitor.readline())
        except (OSError, ValueError) as error:
            raise self.failure("QEMU ended, or its monitor hangs") from error
        if "event" in message:
            self.events.append(message)
        return message

    def qmp(self, command: str, /, **arguments: object) -> Any:
        """Runs a monitor command. Underscores in the names of its arguments become hyphens."""
        named = {key.replace("_", "-"): value for key, value in arguments.items()}
        self._monitor.write(json.dumps({"execute": command, "arguments": named}).encode())
        while "event" in (reply := self._receive()):
            pass
        if "error" in reply:
            raise GuestError(f"{command}: {reply['error']['desc']}")
        return reply["return"]

    def event(self, name: str, **data: object) -> None:
        """Waits for an event that has this data, and consumes it."""
        while True:
            for event in self.events:
                if event["event"] == name and data.items() <= event.get("data", {}).items():
                    self.events.remove(event)
                    return
            self._receive()

    def stop(self) -> None:
        self.process.terminate()
        try:
            self.process.wait(10)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        for channel in (self._monitor, self.replies, self.port):
            channel.close()
