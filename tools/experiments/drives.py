"""Moves PCIe drives between the kernel's driver and vfio-pci, and puts them back as they were."""

import contextlib
import importlib.util
import os
import sys
import time
from collections.abc import Iterator, Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

from benchmark.process import BenchError
from experiments.programs import PATIENCE, Unsupported, run, spell, uninterrupted
from experiments.settings import TOOLS
from experiments.storage import Disk

KERNEL, VFIO = "nvme", "vfio-pci"
TOOL = (TOOLS / "ferrule-nvme").resolve()
SETTLING_SECONDS = 10  # for the helpers that udev runs on a disk that has appeared or been written


def _import_tool() -> Any:
    """It is installed as one file, so its name is not a module's."""
    loader = SourceFileLoader("ferrule_nvme", str(TOOL))
    spec = importlib.util.spec_from_loader(loader.name, loader)
    assert spec
    module = sys.modules[loader.name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


tool = _import_tool()


class NotRestored(BenchError):
    """Something is not as it was found. The message says how to put it back."""


def find(disk: Disk) -> Any:
    try:
        return tool.find_drive(disk.address)
    except tool.Refusal as refusal:
        raise BenchError(str(refusal)) from refusal


def _bind(addresses: list[str]) -> None:
    """The tool refuses a drive that is in use, as one may be for a moment by a helper of udev's."""
    deadline = time.monotonic() + SETTLING_SECONDS
    while True:
        try:
            run([TOOL, "bind", *addresses])
            return
        except BenchError as error:
            if "it is in use" not in str(error) or time.monotonic() > deadline:
                raise
        time.sleep(0.2)


@contextlib.contextmanager
def _restored(drive: Any) -> Iterator[None]:
    """`ferrule-nvme unbind` would also forget a --persist, and a new bind a --user."""
    driver, override = drive.driver, tool.read(drive.path / "driver_override")
    node = Path("/dev/vfio", drive.group)
    disks = len(drive.disks())
    access = node.stat() if driver == VFIO else None
    try:
        yield
    finally:
        with uninterrupted():
            try:
                if driver == VFIO:
                    _bind([drive.address])
                else:
                    drive.move_to(driver, "")
                    deadline = time.monotonic() + PATIENCE
                    while len(drive.disks()) < disks:  # the kernel scans in the background
                        if time.monotonic() > deadline:
                            raise BenchError("its disks have not appeared; see dmesg")
                        time.sleep(0.1)
                (drive.path / "driver_override").write_text(override.replace("(null)", "") + "\n")
                if access:
                    os.chown(node, access.st_uid, access.st_gid)
                    node.chmod(access.st_mode)
            except (BenchError, OSError, tool.Refusal) as error:
                verb = "bind" if driver == VFIO else "unbind"
                raise NotRestored(
                    f"{drive.address} is not back with {driver} ({error}); "
                    f"run `sudo ferrule-nvme {verb} {drive.address}`"
                ) from error


@contextlib.contextmanager
def bound(disks: Sequence[Disk], driver: str) -> Iterator[list[str]]:
    """Yields the commands that have the same effect."""
    moving = sorted({drive for drive in map(find, disks) if drive.driver != driver})
    addresses = [drive.address for drive in moving]
    for drive in moving:
        if drive.driver not in (KERNEL, VFIO):
            raise Unsupported(
                f"{drive.address}: its driver is {drive.driver or 'none'}, whose users cannot be "
                f"seen; stop them, and run `sudo ferrule-nvme bind {drive.address}`"
            )
        if os.geteuid() != 0:
            raise Unsupported(f"only root can hand {drive.address} to {driver}; run this with sudo")
    with contextlib.ExitStack() as restorers:
        with uninterrupted():
            for drive in moving:
                restorers.enter_context(_restored(drive))
            if moving and driver == VFIO:
                _bind(addresses)
            elif moving:
                tool.load_module(KERNEL)
                for drive in moving:
                    drive.move_to(KERNEL, "")
        verb = "bind" if driver == VFIO else "unbind"
        yield [spell(["ferrule-nvme", verb, *addresses])] if moving else []
