"""Gives an NVMe namespace to the kernel's driver or initiator for a while, as a block device."""

import contextlib
import itertools
import os
import re
import socket
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from benchmark.process import BenchError
from experiments import drives
from experiments.drives import SETTLING_SECONDS, NotRestored, tool
from experiments.programs import PATIENCE, Unsupported, run, spell, uninterrupted
from experiments.storage import PATHS, Disk

UDEV = Path("/run/udev")
_rule_numbers = itertools.count()


def controllers(nqn: str) -> set[Path]:
    found = Path("/sys/class/nvme").glob("nvme*")
    return {one for one in found if nqn and tool.read(one / "subsysnqn") == nqn}


def namespaces(of: Iterable[Path]) -> set[Path]:
    """With native multipath, a namespace's node belongs to the controller's subsystem."""
    subsystems = Path("/sys/class/nvme-subsystem")
    parents = [
        it for one in of for it in (one, *(s.parent for s in subsystems.glob(f"*/{one.name}")))
    ]
    found = (disk for parent in parents for disk in parent.glob("nvme*n*"))
    return {disk for disk in found if Path("/dev", disk.name).is_block_device()}


@contextlib.contextmanager
def _left_alone(attribute: str, value: str) -> Iterator[None]:
    """Keeps udev from starting the RAID sets, volumes and mounts that it finds on a namespace.

    They would write to it, and keep it from going back. The rule runs after the one that probes.
    """
    if not (UDEV / "control").exists():
        yield
        return
    rule = UDEV / f"rules.d/61-ferrule-report-{os.getpid()}-{next(_rule_numbers)}.rules"
    match = re.sub(r"[^\w.:-]", "?", value, flags=re.ASCII)
    rule.parent.mkdir(exist_ok=True)
    try:
        rule.write_text(
            f'SUBSYSTEM=="block", KERNEL=="nvme*", ATTRS{{{attribute}}}=="{match}", '
            'ENV{ID_FS_TYPE}="", ENV{SYSTEMD_READY}="0", ENV{UDISKS_IGNORE}="1"\n'
        )
        run(["udevadm", "control", "--reload"])
        yield
    finally:
        with uninterrupted():
            with contextlib.suppress(BenchError):  # it may not have seen the last arrival yet
                run(["udevadm", "settle", f"--timeout={SETTLING_SECONDS}"])
            rule.unlink(missing_ok=True)
            run(["udevadm", "control", "--reload"])


@contextlib.contextmanager
def kept_from_udev(disks: Iterable[Disk]) -> Iterator[None]:
    """A PCIe drive of the kernel's goes back to it after each stage, as if it were plugged in."""
    with contextlib.ExitStack() as stack:
        for drive in {drives.find(disk) for disk in disks if disk.kind == "pcie"}:
            if drive.driver == drives.KERNEL and os.geteuid() == 0:
                stack.enter_context(_left_alone("serial", drive.attribute("serial")))
        yield


def _connect_command(disk: Disk) -> list[object]:
    """With Ferrule's host NQN, so that the target admits both alike."""
    where = disk.facts.transport
    address = socket.getaddrinfo(where["traddr"].strip("[]"), None)[0][4][0]
    command: list[object] = ["nvme", "connect", f"--transport={disk.kind}", f"--traddr={address}"]
    command += [f"--trsvcid={where['trsvcid']}", f"--nqn={where['subnqn']}"]
    command.append(f"--hostnqn={disk.facts.host_nqn}")
    if "hostaddr" in disk.options:
        command.append(f"--host-traddr={disk.options['hostaddr']}")
    digests = {"hdgst": "--hdr-digest", "ddgst": "--data-digest"}
    return command + [flag for option, flag in digests.items() if disk.has(option)]


@contextlib.contextmanager
def _connected(disk: Disk) -> Iterator[list[str]]:
    nqn, module = disk.facts.nqn, f"nvme_{disk.kind}"
    if controllers(nqn):
        raise Unsupported(
            "the kernel is connected to this subsystem already, perhaps by other paths; run "
            f"`{spell(['nvme', 'disconnect', '-n', nqn])}`"
        )
    try:
        if not Path("/sys/module", module).exists():
            run(["modprobe", module])
    except BenchError as error:
        raise Unsupported(
            f"the kernel has no initiator ({error}); use a kernel with the module {module}"
        ) from error
    command = _connect_command(disk)
    with _left_alone("subsysnqn", nqn):
        ours: set[Path] = set()
        try:
            with uninterrupted():
                try:
                    run(command)
                finally:
                    ours = controllers(nqn)
            yield [spell(command)]
        finally:
            with uninterrupted():
                for controller in ours:
                    undo = ["nvme", "disconnect", "-d", controller.name]
                    try:
                        run(undo)
                    except BenchError as error:
                        raise NotRestored(
                            f"{controller.name} is still connected ({error}); run `{spell(undo)}`"
                        ) from error


def _await_node(disk: Disk) -> Path:
    """The kernel scans in the background, and its names change from one time to the next."""
    facts, deadline = disk.facts, time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        pcie = disk.kind == "pcie"
        parents = drives.find(disk).path.glob("nvme/nvme*") if pcie else controllers(facts.nqn)
        for namespace in namespaces(parents):
            found = (tool.read(namespace / "nsid"), tool.read(namespace / "size"))
            if found == (str(facts.nsid), str(facts.size // 512)):
                return Path("/dev", namespace.name)
        time.sleep(0.1)
    raise BenchError(f"the kernel shows no namespace {facts.nsid} of the same size; see dmesg")


@contextlib.contextmanager
def device(disk: Disk) -> Iterator[tuple[Path, list[str]]]:
    """Yields the disk's path, and the commands that made it."""
    if disk.kind in PATHS:
        yield Path(disk.address), []
        return
    with contextlib.ExitStack() as stack:
        if disk.kind != "pcie":
            commands = stack.enter_context(_connected(disk))
        else:
            if drives.find(disk).driver != drives.KERNEL:
                if controllers(disk.facts.nqn):
                    raise Unsupported(
                        "the kernel has another port of this drive; bind that to vfio-pci too"
                    )
                stack.enter_context(_left_alone("serial", disk.facts.serial))
            commands = stack.enter_context(drives.bound([disk], drives.KERNEL))
        yield _await_node(disk), commands
