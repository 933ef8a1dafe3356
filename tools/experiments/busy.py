"""Refuses storage that something else on this host is using."""

import contextlib
import errno
import os
import time
from collections.abc import Iterator
from pathlib import Path

from benchmark.process import BenchError
from experiments import drives, kernel
from experiments.drives import tool
from experiments.storage import FABRICS, Disk, identify


def _device_uses(node: Path) -> Iterator[str]:
    users, number = tool.find_users(), tool.device_number(node)
    folder = Path("/sys/dev/block", number[1:]).resolve()
    whole = [folder.parent] if (folder / "partition").exists() else []
    for device in [folder, *whole, *(file.parent for file in folder.glob("*/partition"))]:
        if use := users.get("b" + tool.read(device / "dev")):
            yield f"{device.name} {use}"
    try:
        os.close(os.open(node, os.O_RDONLY | os.O_EXCL))
    except OSError as error:  # Ferrule explains any other
        if error.errno == errno.EBUSY:
            yield f"{folder.name} is held exclusively, as by LVM, RAID or a container's mount"


def _file_uses(path: Path) -> Iterator[str]:
    names = {
        tool.read(file): f"it is behind {file.parts[3]}"
        for file in Path("/sys/block").glob("loop*/loop/backing_file")
    }
    for line in tool.read(Path("/proc/swaps")).splitlines()[1:]:
        names[line.split()[0].replace("\\040", " ")] = "it is swap space"
    for process in Path("/proc").glob("[0-9]*"):
        if tool.read(process / "comm") == "closer":  # it shares a server's descriptors
            continue
        with contextlib.suppress(OSError):  # it has ended, or is another user's
            for descriptor in (process / "fd").iterdir():
                with contextlib.suppress(OSError):
                    user = f"{tool.read(process / 'comm')} (pid {process.name})"
                    names[os.readlink(descriptor)] = f"it is open in {user}"
    if use := names.get(str(path.resolve())):
        yield use
    # Locks also show other users' servers and guests, and those that use another name.
    status = path.stat()
    inode = f" {os.major(status.st_dev):02x}:{os.minor(status.st_dev):02x}:{status.st_ino} "
    if inode in tool.read(Path("/proc/locks")):
        yield "a program has locked it"


def _uses(disk: Disk) -> Iterator[str]:
    if disk.kind == "file":
        yield from _file_uses(Path(disk.address))
    elif disk.kind == "block":
        yield from _device_uses(Path(disk.address))
    elif disk.kind == "pcie":
        yield from drives.find(disk).uses(tool.find_users())
    # The kernel may reach the same subsystem by another port or connection.
    nqn = disk.given_nqn if disk.kind in FABRICS else disk.facts.nqn
    for namespace in kernel.namespaces(kernel.controllers(nqn)):
        yield from _device_uses(Path("/dev", namespace.name))


def check_free(disk: Disk, patience: float = 0) -> None:
    if disk.identity and identify(Path(disk.address)) != disk.identity:
        raise BenchError(
            f"{disk.address} no longer leads to the storage that was given; run this again, and "
            "name a device as in /dev/disk/by-id"
        )
    deadline = time.monotonic() + patience
    while (use := next(_uses(disk), None)) and time.monotonic() < deadline:
        time.sleep(0.2)
    if use:
        raise BenchError(f"{disk.source()} is in use: {use}; end that, or give other storage")
