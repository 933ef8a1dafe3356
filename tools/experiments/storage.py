"""The storage that the user gives, in the spelling of `ferrule --disk`."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmark.process import BenchError
from ferrule_ctl import disks

PREFIXES = {
    "ram:": "ram",
    "null:": "null",
    "pcie://": "pcie",
    "nvme+tcp://": "tcp",
    "nvme+rdma://": "rdma",
}
TITLES = {
    "file": "File",
    "block": "Block device",
    "ram": "RAM disk",
    "null": "Null disk",
    "pcie": "PCIe NVMe",
    "tcp": "NVMe/TCP",
    "rdma": "NVMe/RDMA",
}
PATHS, MEMORY, FABRICS = ("file", "block"), ("ram", "null"), ("tcp", "rdma")
NVME = ("pcie", *FABRICS)
PCI_ADDRESS = re.compile(r"([0-9a-f]{4,8}:)?[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]", re.I)


@dataclass
class Facts:
    """What Ferrule finds when it opens a disk."""

    size: int = 0
    block_size: int = 0
    model: str = ""
    firmware: str = ""
    serial: str = ""
    nqn: str = ""
    nsid: int = 0
    host_nqn: str = ""
    transport: dict[str, str] = field(default_factory=dict)
    config: list[dict[str, Any]] = field(default_factory=list)  # the calls that make its bdev


@dataclass
class Disk:
    name: str  # of its bdev
    kind: str
    address: str  # a path, or what follows the prefix
    options: dict[str, str]
    facts: Facts = field(default_factory=Facts)
    identity: str = ""  # of what a path led to at the start
    is_pasted: bool = False  # the address is a target as another tool prints it

    @property
    def given_nqn(self) -> str:
        """Of a remote subsystem."""
        if not self.is_pasted:
            return self.address.partition("/")[2]
        found = re.search(r'(?:\b(?:sub)?nqn|(?<!\S)-n)[\s":=]+([^\s",]+)', self.source(), re.I)
        return found[1] if found else ""

    def has(self, switch: str) -> bool:
        return self.options.get(switch, "off").lower() not in ("off", "false", "no")

    def source(self, writable: bool | None = None, engine: str | None = None) -> str:
        options = self.options | ({"engine": engine} if engine else {})
        if writable is False:
            options["ro"] = ""
        prefix = next((prefix for prefix, kind in PREFIXES.items() if kind == self.kind), "")
        fields = [f"{key}={value}" if value else key for key, value in options.items()]
        address = self.address if self.is_pasted else (prefix + self.address).replace(",", ",,")
        return ",".join([address, *(text.replace(",", ",,") for text in fields)])

    def flag(self, writable: bool, engine: str | None = None) -> list[str]:
        return ["--disk", f"{self.name}={self.source(writable, engine)}"]


@dataclass
class Storage:
    """Disks of one kind. Some experiments drive them together, and the others use the first."""

    disks: list[Disk]
    problem: str = ""  # why it cannot be opened

    @property
    def first(self) -> Disk:
        return self.disks[0]

    @property
    def kind(self) -> str:
        return self.first.kind


def identify(path: Path) -> str:
    """Device names pass from one NVMe drive to another when they leave the kernel and return."""
    try:
        status = path.stat()
        if not path.is_block_device():
            return f"{status.st_dev}:{status.st_ino}"
        folder = Path(f"/sys/dev/block/{os.major(status.st_rdev)}:{os.minor(status.st_rdev)}")
        files = (folder / name for name in ("wwid", "../wwid", "start", "size"))
        return repr([file.read_bytes() for file in files if file.exists()])
    except OSError:
        return ""


def parse_disk(text: str, name: str) -> Disk:
    fields = [one.replace(",,", ",") for one in re.findall(r"(?:[^,]|,,)+", text)]
    address, *rest = fields or [""]
    is_pasted = disks.is_pasted(address) and not PCI_ADDRESS.fullmatch(address)
    while is_pasted and not all(re.fullmatch(r" *[\w-]+(=.*)?", one) for one in rest):
        address += "," + rest.pop(0)
    options = {}
    for option in rest:
        key, _, value = option.partition("=")
        options[key.strip().lower().replace("_", "-").removeprefix("allow-")] = value
    if re.search(r"[= ](DHHC|NVMeTLSkey)-", text, re.IGNORECASE):
        raise BenchError("a key would end up in the report; give the file that holds it")
    if is_pasted:
        if not (transport := re.search(r"(?<![\w.-])(tcp|rdma)(?![\w.:-])", text.lower())):
            raise BenchError(f"{address}: it is not on TCP or RDMA; give a drive's PCI address")
        return Disk(name, transport[0], address, options, is_pasted=True)
    if PCI_ADDRESS.fullmatch(address) and not Path(address).exists():
        address = f"pcie://{address}"
    for prefix, kind in PREFIXES.items():
        if address.lower().startswith(prefix):
            return Disk(name, kind, address[len(prefix) :], options)
    path = Path(address)
    if not path.is_file() and not path.is_block_device():
        raise BenchError(
            f"{address}: there is no such file or block device; give one, a PCI address, "
            "ram:SIZE, null:SIZE, nvme+tcp://HOST/NQN or nvme+rdma://HOST/NQN"
        )
    disk = Disk(name, "file" if path.is_file() else "block", str(path.absolute()), options)
    disk.identity = identify(path)
    if disk.has("mounted") or disk.has("shared"):
        raise BenchError(f"{address}: storage in use is never measured; drop mounted and shared")
    return disk


def parse(texts: Sequence[str]) -> list[Storage]:
    kinds: dict[str, list[Disk]] = {}
    for number, text in enumerate(texts):
        disk = parse_disk(text, f"disk{number}")
        kinds.setdefault(disk.kind, []).append(disk)
    return [Storage(alike) for alike in kinds.values()]
