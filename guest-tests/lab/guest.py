"""A Linux guest that boots once and then runs any number of shell commands."""

import itertools
import re
import shlex
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from lab.initramfs import write_initramfs
from lab.kernel import CHECKOUT, Kernel
from lab.qemu import TIMEOUT, GuestError, Qemu, reconnect_option

ADDRESS = "10.0.2.15"  # the guest's own, on the private network behind `forward`
KERNEL_ARGUMENTS = "console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests no_timer_check"


class Result(NamedTuple):
    status: int
    output: str  # standard output and standard error


def _escape(path: Path | str) -> str:
    return str(path).replace(",", ",,")


def vhost_disk(socket: Path | str, name: str, options: str = "num-queues=1") -> list[str]:
    """QEMU's arguments for a vhost-user disk that reconnects to a restarted server."""
    return [
        *("-chardev", f"socket,id={name},path={_escape(socket)},{reconnect_option()}"),
        *("-device", f"vhost-user-blk-pci,id={name},chardev={name},{options}"),
    ]


def load_directly(kernel: Kernel, initramfs: Path, arguments: str) -> list[str]:
    return ["-kernel", str(kernel.elf), "-initrd", str(initramfs), "-append", arguments]


class Guest:
    """Boots in the constructor; a context manager. Commands start in the checkout's folder.

    devices   more arguments for QEMU; they come first, as an IOMMU must
    modules   kernel modules to load at boot
    programs  None: the guest sees the host's whole file system, under an overlay that takes its
              writes, and `modprobe` works. A list: it has only busybox and these programs, and
              can migrate
    share     a host folder that the guest reads and writes at the same path, uncached
    forward   TCP ports of the guest (at ADDRESS); `ports` maps each to one on the host's 127.0.0.1
    memory    as for QEMU's -m; None if `devices` sets up the memory
    append    more kernel arguments
    kernel    a kernel package other than the default: see Kernel
    loader    returns the QEMU arguments that start the kernel
    """

    def __init__(
        self,
        *devices: object,
        modules: Sequence[str] = (),
        programs: Sequence[str | Path] | None = None,
        share: Path | None = None,
        forward: Sequence[int] = (),
        cpus: int = 1,
        memory: str | None = "1G",
        append: str = "",
        kernel: str | None = None,
        loader: Callable[[Kernel, Path, str], list[str]] = load_directly,
    ) -> None:
        linux = Kernel(kernel)
        self._scratch = tempfile.TemporaryDirectory(prefix="guest-")
        self._folder = Path(self._scratch.name)
        self._jobs = itertools.count()
        self._devices = [str(device) for device in devices]
        self._machine = ["-smp", str(cpus)]
        needed = ["virtio_pci", "virtio_console"]
        if memory:
            size = memory.split(",")[0]
            self._machine += ["-m", memory, "-machine", "memory-backend=ram"]
            self._machine += ["-object", f"memory-backend-memfd,id=ram,size={size},share=on"]
        exports = {}
        if programs is None:
            exports["root"] = "path=/,readonly=on,multidevs=remap"
        if share:
            exports["share"] = f"path={_escape(share)}"
        for tag, export in exports.items():
            self._machine += ["-fsdev", f"local,id={tag},security_model=none,{export}"]
            self._machine += ["-device", f"virtio-9p-pci,bus=pcie.0,fsdev={tag},mount_tag={tag}"]
            needed += ["9pnet_virtio", "9p", "overlay"]
        if forward:
            rules = "".join(f",hostfwd=tcp:127.0.0.1:0-:{port}" for port in forward)
            self._machine += ["-netdev", f"user,id=net,restrict=on,ipv6=off{rules}"]
            self._machine += ["-device", "virtio-net-pci,netdev=net,romfile="]
            needed.append("virtio_net")

        config = {
            "root": "/merged" if programs is None else "/",
            "share": share or "",
            "modules": linux.modules,
            "directory": CHECKOUT,
            "network": f"{ADDRESS}/24" if forward else "",
        }
        initramfs = self._folder / "initramfs"
        write_initramfs(initramfs, config, linux.module_files([*needed, *modules]), programs or ())
        self._machine += loader(linux, initramfs, f"{KERNEL_ARGUMENTS} {append}")
        self.qemu = Qemu(self._devices + self._machine, self._folder / "log")
        self._exchange(b"", "the boot", TIMEOUT)
        self.emulated = not self.qmp("query-kvm")["enabled"]
        table = self.qmp("human-monitor-command", command_line="info usernet")
        rows = re.findall(r"HOST_FORWARD\]\s+\d+\s+\S+\s+(\d+)\s+\S+\s+(\d+)", table)
        self.ports = {int(inside): int(outside) for outside, inside in rows}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        """Pulls the plug: what the guest has not written to its disks is lost."""
        self.qemu.stop()
        self._scratch.cleanup()

    def qmp(self, command: str, /, **arguments: object) -> Any:
        return self.qemu.qmp(command, **arguments)

    def _exchange(self, request: bytes, what: str, timeout: float) -> Result:
        try:
            self.qemu.port.settimeout(timeout)
            self.qemu.port.sendall(request)
            status, length = map(int, self.qemu.replies.readline().split())
            return Result(status, self.qemu.replies.read(length).decode(errors="replace"))
        except TimeoutError as error:
            raise self.qemu.failure(f"{what} took over {timeout:g} s") from error
        except (OSError, ValueError) as error:
            raise self.qemu.failure(f"the guest was gone before {what} ended") from error
        except BaseException:  # an interrupt: the reply would be taken for the next command's
            self.qemu.stop()
            raise

    def attempt(self, script: str, timeout: float = TIMEOUT) -> Result:
        """Runs `script` with `sh -e`. A time-out ends the guest."""
        line = script.replace("\\", "\\\\").replace("\n", "\\n") + "\n"
        return self._exchange(line.encode(), f"`{script}`", timeout)

    def run(self, script: str, timeout: float = TIMEOUT) -> str:
        """Runs a script that must succeed, and returns its output, stripped."""
        status, output = self.attempt(script, timeout)
        if status:
            raise GuestError(f"`{script}` gave status {status}:\n{output}")
        return output.strip()

    def until(self, condition: str, timeout: float = TIMEOUT) -> None:
        """Waits until a command succeeds."""
        self.run(f"until {condition}; do sleep 0.1; done", timeout)

    def start(self, script: str) -> "Job":
        """Starts a script in the background."""
        return Job(self, f"/run/jobs/{next(self._jobs)}", script)

    def disk(self, serial: str) -> str:
        """Waits for the virtio disk with this serial number, and returns its name, such as vda."""
        search = f"grep -lxF {shlex.quote(serial)} /sys/block/vd*/serial 2>/dev/null"
        return self.run(f"until {search}; do sleep 0.1; done").split("/")[3]

    def reboot(self) -> None:
        """Resets the machine at once, whatever it is doing, and waits until it is up again."""
        self.qmp("set-action", reboot="reset")
        self._exchange(b"echo b >/proc/sysrq-trigger\n", "the reboot", TIMEOUT)
        self.qmp("set-action", reboot="shutdown")

    def migrate(self, *devices: object) -> dict[str, Any]:
        """Moves the running guest to a new QEMU with these devices; returns QEMU's statistics."""
        channel = f"unix:{self._folder}/migration"
        self._devices = [str(device) for device in devices]
        source = self.qemu
        self.qemu = Qemu([*self._devices, *self._machine, "-incoming", channel], source.log)
        try:
            events = [{"capability": "events", "state": True}]
            source.qmp("migrate-set-capabilities", capabilities=events)
            source.qmp("migrate-set-parameters", max_bandwidth=1 << 30)
            source.qmp("migrate", uri=channel)
            source.event("MIGRATION", status="completed")
            statistics: dict[str, Any] = source.qmp("query-migrate")
            return statistics
        finally:
            source.stop()


class Job:
    """A script that runs in the background of a guest, in a process group of its own."""

    def __init__(self, guest: Guest, files: str, script: str) -> None:
        self._guest, self._files = guest, files
        self.ended = f"[ -s {files}.status ]"  # a condition for the guest's shell
        leader = shlex.quote(f"echo $$ >{files}.pid; {script}")
        guest.run(
            f"(set +e; setsid sh -ec {leader}; echo $? >{files}.status) >{files}.out 2>&1 &\n"
            f"until [ -s {files}.pid ]; do sleep 0.02; done"
        )

    def running(self) -> bool:
        return self._guest.attempt(self.ended).status != 0

    def output(self) -> str:
        """What it has printed so far."""
        return self._guest.run(f"cat {self._files}.out")

    def await_output(self, text: str, timeout: float = TIMEOUT) -> None:
        printed = f"grep -qF {shlex.quote(text)} {self._files}.out"
        self._guest.until(f"{printed} || {self.ended}", timeout)
        assert text in self.output(), self.output()

    def signal(self, name: str = "TERM") -> None:
        """Signals all its processes. Begin the script with `exec` to get a program's own status."""
        self._guest.attempt(f"kill -{name} -$(cat {self._files}.pid)")

    def wait(self, timeout: float = TIMEOUT) -> Result:
        self._guest.until(self.ended, timeout)
        return self._guest.attempt(f"cat {self._files}.out; exit $(cat {self._files}.status)")
