"""A private, unprivileged libvirtd, and a guest that it runs."""

import itertools
import os
import pwd
import shutil
import socket
import subprocess
import xml.etree.ElementTree as ET
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from harness.server import wait_for
from lab.guest import KERNEL_ARGUMENTS, Guest
from lab.initramfs import write_initramfs
from lab.kernel import Kernel
from lab.qemu import TIMEOUT, Qemu


class Libvirt:
    """Keeps all its files in the new folder `home`. Started by root, it runs as nobody."""

    def __init__(self, home: Path) -> None:
        self.home = home
        user = pwd.getpwuid(os.geteuid()) if os.geteuid() else pwd.getpwnam("nobody")
        self.gid = user.pw_gid
        for folder in (home, home / "libvirt"):
            folder.mkdir()
            os.chown(folder, user.pw_uid, self.gid)
        self.write("libvirt/qemu.conf", 'stdio_handler = "file"\n')  # so no virtlogd is needed
        names = ("HOME", "XDG_CONFIG_HOME", "XDG_CACHE_HOME", "XDG_RUNTIME_DIR")
        self._prefix = ["setpriv", "--pdeathsig", "KILL"]
        if not os.geteuid():
            self._prefix += [f"--reuid={user.pw_uid}", f"--regid={self.gid}", "--clear-groups"]
        self._prefix += ["env", "-i", *(f"{name}={home}" for name in names)]
        self._prefix += ["PATH=/usr/sbin:/usr/bin", "LIBVIRT_AUTOSTART=0"]
        self.virsh_command = [*self._prefix, "virsh", "-qc", "qemu:///session"]
        self._daemon = subprocess.Popen([*self._prefix, "libvirtd"], cwd=home)
        wait_for((home / "libvirt/libvirt-sock").exists, "libvirtd", TIMEOUT)

    def write(self, name: str, text: str) -> Path:
        (self.home / name).write_text(text)
        (self.home / name).chmod(0o644)
        return self.home / name

    def virsh(self, *words: object) -> str:
        command = [*self.virsh_command, *map(str, words)]
        return subprocess.check_output(command, cwd=self.home, text=True, timeout=TIMEOUT)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            for name in self.virsh("list", "--name").split():  # they would outlive the daemon
                self.virsh("destroy", name)
        finally:
            self._daemon.terminate()
            self._daemon.wait()


class _Port(Qemu):
    """Only the command port: the process and its monitor are libvirt's."""

    def __init__(self, path: Path, log: Path) -> None:
        self.log = log
        self.port = socket.socket(socket.AF_UNIX)
        self.port.connect(str(path))
        self.replies = self.port.makefile("rb")

    def stop(self) -> None:
        self.replies.close()
        self.port.close()


class Domain(Guest):
    """Creates the domain of `xml`, with a kernel, busybox and fio added. It runs commands only."""

    def __init__(
        self,
        libvirt: Libvirt,
        xml: str,
        more_modules: Sequence[str] = (),
        programs: Sequence[str] = ("fio",),
    ) -> None:
        linux, home = Kernel(), libvirt.home
        modules = linux.module_files(["virtio_pci", "virtio_console", "virtio_blk", *more_modules])
        config = {"root": "/", "share": "", "modules": "", "directory": "/", "network": ""}
        write_initramfs(home / "initramfs", config, modules, list(programs))
        shutil.copy(linux.elf, home / "kernel")
        for name in ("kernel", "initramfs"):
            (home / name).chmod(0o644)

        root = ET.fromstring(xml)
        root.set("type", "qemu")  # libvirt's user may have no KVM
        boot = {"kernel": home / "kernel", "initrd": home / "initramfs"}
        [system], [devices] = root.findall("os"), root.findall("devices")
        for tag, value in (boot | {"cmdline": KERNEL_ARGUMENTS}).items():
            ET.SubElement(system, tag).text = str(value)
        [console] = devices.findall("console")
        ET.SubElement(console, "log", file=str(home / "console"))
        channel = ET.SubElement(devices, "channel", type="unix")
        ET.SubElement(channel, "source", mode="bind", path=str(home / "port"))
        ET.SubElement(channel, "target", type="virtio", name="commands")
        libvirt.virsh("create", "--validate", libvirt.write("vm.xml", ET.tostring(root, "unicode")))

        self._libvirt, self._name = libvirt, root.findtext("name")
        self._jobs = itertools.count()
        self.qemu = _Port(home / "port", home / "console")
        self._exchange(b"", "the boot", TIMEOUT)

    def save_and_restore(self) -> None:
        """Migrates it to a new QEMU, through a file."""
        home = self._libvirt.home
        self._libvirt.virsh("save", self._name, home / "saved")
        self.qemu.stop()
        self._libvirt.virsh("restore", home / "saved")
        self.qemu = _Port(home / "port", home / "console")

    def stop(self) -> None:
        self.qemu.stop()
