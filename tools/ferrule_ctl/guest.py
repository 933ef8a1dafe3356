"""What QEMU and libvirt need to know to use some disks."""

import os
import re
import string
import xml.etree.ElementTree as ET

from ferrule_ctl import qemu
from ferrule_ctl.rpc import Failure, Json, Misuse

RECONNECT_SECONDS = 1


def _qemu_id(name: str) -> str:
    """As the server makes them: different names give different ids."""
    plain = (string.ascii_letters + string.digits + "-.").encode()
    return "ferrule-" + "".join(chr(c) if c in plain else f"_{c:02x}" for c in name.encode())


def qemu_arguments(
    disks: list[Json], memory_mib: int, queues: int | None, version: qemu.Version | None
) -> list[str]:
    reconnect = qemu.reconnect_option(version, RECONNECT_SECONDS)
    words = ["-m", f"{memory_mib}M", "-machine", "memory-backend=mem"]
    words += ["-object", f"memory-backend-memfd,id=mem,size={memory_mib}M,share=on"]
    for disk in disks:
        name, path = _qemu_id(disk["name"]), disk["socket"].replace(",", ",,")
        options = f",num-queues={queues}" if queues else ""
        words += ["-chardev", f"socket,id={name},path={path},{reconnect}"]
        words += ["-device", f"vhost-user-blk-pci,id={name},chardev={name}{options}"]
    return words


def _add(parent: ET.Element, tag: str, text: str | None = None, /, **keys: str) -> ET.Element:
    element = ET.SubElement(parent, tag, keys)
    element.text = text
    return element


def _next_target(target: str) -> str:
    """vda, vdb... vdz, vdaa."""
    stem = target[2:].rstrip("z")
    carried = "a" * (len(target) - 2 - len(stem))
    return "vd" + (stem[:-1] + chr(ord(stem[-1]) + 1) if stem else "a") + carried


def disk_elements(disks: list[Json], target: str, queues: int | None) -> list[ET.Element]:
    """libvirt refuses <readonly> and <serial> for such a disk: the server sets both."""
    if not re.fullmatch("vd[a-z]+", target):
        raise Misuse(f'"{target}" is not the name of a virtio disk; give one such as vdb')
    elements = []
    for disk in disks:
        element = ET.Element("disk", type="vhostuser", device="disk", snapshot="no")
        driver = _add(element, "driver", name="qemu", type="raw")
        if queues:
            driver.set("queues", str(queues))
        source = _add(element, "source", type="unix", path=disk["socket"])
        _add(source, "reconnect", enabled="yes", timeout=str(RECONNECT_SECONDS))
        _add(element, "target", dev=target, bus="virtio")
        elements.append(element)
        target = _next_target(target)
    return elements


def domain(
    name: str, disks: list[ET.Element], memory_mib: int, cpus: int, balloon: bool
) -> ET.Element:
    root = ET.Element("domain", type="kvm")
    _add(root, "name", name)
    _add(root, "memory", str(memory_mib), unit="MiB")
    _add(root, "vcpu", str(cpus))
    backing = _add(root, "memoryBacking")
    _add(backing, "source", type="memfd")
    _add(backing, "access", mode="shared")
    if os.uname().machine == "aarch64":  # which has ACPI only with UEFI, and no named CPU under KVM
        _add(_add(root, "os", firmware="efi"), "type", "hvm", arch="aarch64", machine="virt")
        _add(root, "cpu", mode="host-passthrough")
    else:
        _add(_add(root, "os"), "type", "hvm", arch="x86_64", machine="q35")
        _add(root, "cpu", mode="host-model")
    _add(_add(root, "features"), "acpi")
    devices = _add(root, "devices")
    devices.extend(disks)
    # Each device takes a port, hot-plugged ones too, and libvirt would leave one spare.
    _add(devices, "controller", type="pci", model="pcie-root")
    for _ in range(len(disks) + 7):
        _add(devices, "controller", type="pci", model="pcie-root-port")
    if os.uname().machine != "aarch64":  # with no display, GRUB's video drivers hang the boot
        _add(_add(devices, "video"), "model", type="vga")
    _add(devices, "console", type="pty")
    agent = _add(devices, "channel", type="unix")  # `backup --freeze` needs it
    _add(agent, "target", type="virtio", name="org.qemu.guest_agent.0")
    _add(devices, "memballoon", model="virtio" if balloon else "none")
    return root


def xml(element: ET.Element) -> str:
    ET.indent(element)
    text: str = ET.tostring(element, encoding="us-ascii").decode()
    if bad := re.search(r"[\x00-\x08\x0b-\x1f\x7f]", text):
        raise Failure(f"XML cannot hold the character {bad[0]!a}; choose a name without it")
    return text
