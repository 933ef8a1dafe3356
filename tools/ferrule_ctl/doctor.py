"""Checks the host against what the server uses. A feature that nothing uses cannot fail."""

import contextlib
import grp
import os
import pwd
import re
import shlex
import stat
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ferrule_ctl import causes, disks, text
from ferrule_ctl.command import Commands, Run
from ferrule_ctl.rpc import Client, Failure, Json

QEMU_USERS = ("libvirt-qemu", "qemu")  # as Debian and Fedora name libvirt's
CAP_IPC_LOCK = 1 << 14
USUAL_TIMEOUT = 20.0  # a server that is out of descriptors never answers
LOW_SPACE = 0.1  # of a file system
LOW_DESCRIPTORS = 0.1  # of the server's limit
GUEST_DESCRIPTORS = 16  # a guest with a few queues takes so many
AIO_EVENTS = 64  # of fs.aio-max-nr, for each reactor that serves an aio bdev


class Finding(NamedTuple):
    check: str
    status: str  # ok, unused, warning or failed
    detail: str
    remedy: str | None = None


class User(NamedTuple):
    uid: int
    groups: list[int]

    def may(self, path: Path, bits: int) -> bool:
        """By mode bits alone: ACLs and security modules are not consulted."""

        def allows(file: Path, wanted: int) -> bool:
            status = file.stat()
            shift = 6 if status.st_uid == self.uid else 3 if status.st_gid in self.groups else 0
            return self.uid == 0 or status.st_mode >> shift & wanted == wanted

        try:
            return allows(path, bits) and all(allows(up, os.X_OK) for up in path.parents)
        except OSError:
            return False


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _link(path: Path) -> str:
    return path.resolve().name if path.exists() else ""


@dataclass
class Host:
    root: Path = Path("/")  # of sys, proc and dev
    pid: int | None = None  # the server's
    rpc_socket: str | None = None
    reactors: list[Json] = field(default_factory=list)
    disks: list[Json] = field(default_factory=list)
    paths: list[Json] = field(default_factory=list)
    unrestored: list[Json] = field(default_factory=list)
    health: dict[str, Json] = field(default_factory=dict)
    state: Json = field(default_factory=dict)  # of the state file
    aio_bdevs: list[str] = field(default_factory=list)

    def ask(self, client: Client) -> None:
        self.pid = client.server_pid()  # known even if the server cannot take the connection
        reply = client.call("framework_get_reactors")
        self.pid, self.reactors, self.rpc_socket = reply["pid"], reply["reactors"], client.path
        self.health = disks.health(client, check=True)
        self.disks, self.paths = disks.fetch(client), disks.paths(client)
        self.state = client.call("ferrule_state_get")
        self.unrestored = self.state["unrestored"]
        bdevs = client.call("bdev_get_bdevs")
        self.aio_bdevs = [bdev["name"] for bdev in bdevs if "aio" in bdev["driver_specific"]]

    def storage(self) -> list[Json]:
        """The health of the bdevs that are no layers."""
        return [report for name, report in self.health.items() if report["storage"] == name]

    def users(self, *storage: Json) -> str:
        """Names the disks on these bdevs, or with none, the bdevs."""
        names = [report["name"] for report in storage]
        on_them = [name for name, report in self.health.items() if report["storage"] in names]
        users = [disk["name"] for disk in self.disks if disk["bdev"] in on_them]
        noun, users = ("disk", users) if users else ("bdev", names)
        return f"{noun}{'s' * (len(users) > 1)} {', '.join(users)}"

    def addresses(self, transport: str) -> list[str]:
        """Those that the server uses, or would if it could."""
        trids = [path["trid"] for path in self.paths]
        trids += [call.get("params", {}) for call in self.unrestored]
        return sorted({t["traddr"] for t in trids if t.get("trtype", "").lower() == transport})

    def pci(self, address: str) -> Path:
        return self.root / "sys/bus/pci/devices" / address

    def drives(self) -> list[str]:
        """Also those that are bound and not yet attached."""
        bound = [
            device.name
            for device in self.pci("").glob("*")
            if _read(device / "class") == "0x010802" and _link(device / "driver") == "vfio-pci"
        ]
        return sorted({*bound, *self.addresses("pcie")})

    def process(self, file: str, key: str) -> list[str]:
        """The words after `key` in a file on the server, or with none, on this process."""
        content = _read(self.root / "proc" / str(self.pid or "self") / file)
        line = re.search(f"^{key}(.*)", content, re.MULTILINE)
        return line[1].split() if line else []

    def user(self) -> User:
        groups = self.process("status", "Gid:")[-1:] + self.process("status", "Groups:")
        uids = self.process("status", "Uid:")
        return User(int(uids[-1]) if uids else os.geteuid(), [*map(int, groups)])

    def severity(self, *transports: str) -> str:
        return "failed" if any(map(self.addresses, transports)) else "warning"


def check_storage(host: Host) -> Iterator[Finding]:
    retry = "put that right, and the server takes it up within a second; or remove the disk"
    for call in host.unrestored:
        yield Finding("storage", "failed", f"not restored: {call['error']}", retry)
    for path in host.paths:
        if path["state"] != "enabled":
            detail = causes.path_text(path | {"uri": disks.uri(path["trid"])})
            yield Finding("storage", "failed", detail, "check the target and the way to it")
    for disk in host.disks:
        if not disk["bdev"]:
            detail = f"disk {disk['name']} has no storage, so its guest waits"
            detail += f": {disk['cause']}" if disk.get("cause") else ""
            remedy = "bring the storage back, give it other with `ferrulectl replace`, or remove it"
            yield Finding("storage", "failed", detail, remedy)
        elif disk.get("storage_state") == "waiting":
            cause, _, remedy = disk["cause"].partition("; ")
            detail = f"disk {disk['name']} keeps its guest waiting: {cause}"
            yield Finding("storage", "failed", detail, remedy)
    for report in host.storage():
        if report["state"] != "ok":
            detail = f"{host.users(report)}: {report['state']}: {report['cause']}"
            yield Finding("storage", "failed", detail, report["remedy"])


def check_space(host: Host) -> Iterator[Finding]:
    file_systems: dict[int, list[Json]] = {}
    for report in host.storage():
        if "space" in report:
            file_systems.setdefault(report["space"]["file_system"], []).append(report)
    for images in file_systems.values():
        free, total = images[0]["space"]["free"], images[0]["space"]["total"]
        growth = sum(image["space"]["unallocated"] for image in images)
        detail = f"{text.size(free)} of {text.size(total)} is free for {host.users(*images)}, "
        detail += f"which may take {text.size(growth)} more"
        if free < total * LOW_SPACE:
            remedy = "free space there, grow the file system, or run fstrim in the guests"
            yield Finding("space", "warning", detail, remedy)
        else:
            yield Finding("space", "ok", detail)


def check_state(host: Host) -> Iterator[Finding]:
    if "unsaved" not in host.state:
        return
    file, error = host.state["file"], host.state["error"]
    if error:
        detail = f"{file} cannot be written ({error}), so changes are refused or not saved"
        remedy = "make room there, or put its file system right; the server then saves by itself"
        yield Finding("state", "failed", detail, remedy)
    elif host.state["unsaved"]:
        detail = "there is no state file, so a restart loses what was changed since the start"
        remedy = "start the server with --state-file, and make those changes again"
        yield Finding("state", "warning", detail, remedy)
    elif file:
        yield Finding("state", "ok", f"saved in {file}")
    else:
        yield Finding("state", "unused", "no state file, and nothing has changed since the start")


def check_descriptors(host: Host) -> Iterator[Finding]:
    limit = host.process("limits", "Max open files")
    try:
        numbers = [int(name) for name in os.listdir(host.root / f"proc/{host.pid}/fd")]
    except OSError:
        return
    if not limit:
        return
    most = int(limit[0])
    free = most - sum(number < most for number in numbers)
    detail = f"the server has {len(numbers)} open, and may have {most}"
    remedy = f"raise its LimitNOFILE or `ulimit -n`; until a restart, `prlimit --pid {host.pid} "
    remedy += f"--nofile={max(2 * most, 4096)}`"
    if free < GUEST_DESCRIPTORS:
        yield Finding("files", "failed", f"{detail}, so guests cannot connect", remedy)
    elif free < most * LOW_DESCRIPTORS:
        yield Finding("files", "warning", detail, remedy)
    else:
        yield Finding("files", "ok", detail)


def check_aio(host: Host) -> Iterator[Finding]:
    used, most = (_read(host.root / "proc/sys/fs" / name) for name in ("aio-nr", "aio-max-nr"))
    if not (used and most):
        return
    detail = f"the host uses {used} of fs.aio-max-nr, which is {most}"
    remedy = f"sysctl fs.aio-max-nr={max(2 * int(most), 1 << 20)}, and keep it in /etc/sysctl.d"
    free = int(most) - int(used)
    was_refused = any("aio-max-nr" in call["error"] for call in host.unrestored)
    if not host.aio_bdevs and not was_refused:
        yield Finding("aio", "unused", f"{detail}; only the aio engine needs it")
    elif free < AIO_EVENTS:
        yield Finding(
            "aio", "failed", f"{detail}, so no more guests of aio disks can start", remedy
        )
    elif free < AIO_EVENTS * len(host.reactors) * len(host.aio_bdevs) and free < int(most) / 2:
        detail += f"; each aio disk may take {AIO_EVENTS * len(host.reactors)}"
        yield Finding("aio", "warning", detail, remedy)
    else:
        yield Finding("aio", "ok", detail)


def check_iommu(host: Host) -> Iterator[Finding]:
    if groups := len(list(host.root.glob("sys/kernel/iommu_groups/*"))):
        yield Finding("iommu", "ok", f"on, with {groups} groups")
    elif host.drives():
        remedy = "turn on VT-d or AMD-Vi in the firmware, and boot with intel_iommu=on"
        yield Finding("iommu", host.severity("pcie"), "off, and pcie:// disks need it", remedy)
    else:
        yield Finding("iommu", "unused", "off; only pcie:// disks need it")


def check_vfio(host: Host) -> Iterator[Finding]:
    user = host.user()
    if not host.drives():
        yield Finding("vfio", "unused", "no NVMe drive is bound to vfio-pci")
    for address in host.drives():
        device = host.pci(address)
        driver, group = _link(device / "driver"), _link(device / "iommu_group")
        status = "failed" if address in host.addresses("pcie") else "warning"
        bind = f"ferrule-nvme bind --persist --user {user.uid} {shlex.quote(address)}"
        if not device.exists():
            yield Finding("vfio", status, f"{address} is not there", "see `ferrule-nvme list`")
        elif driver != "vfio-pci":
            yield Finding("vfio", status, f"{address} is bound to {driver or 'no driver'}", bind)
        elif not user.may(host.root / "dev/vfio" / group, os.R_OK | os.W_OK):
            yield Finding("vfio", status, f"the server may not open /dev/vfio/{group}", bind)
        else:
            yield Finding("vfio", "ok", f"{address} is bound to vfio-pci, in group {group}")


def check_memlock(host: Host) -> Iterator[Finding]:
    limit = [*host.process("limits", "Max locked memory"), "0"][0]
    capabilities = int([*host.process("status", "CapEff:"), "0"][0], 16)
    if limit == "unlimited" or capabilities & CAP_IPC_LOCK:
        yield Finding("memlock", "ok", "unlimited")
    elif host.drives() or host.addresses("rdma"):
        detail = f"{text.size(int(limit))}, and all the memory of PCIe and RDMA guests is pinned"
        remedy = "start the server with LimitMEMLOCK=infinity, or after `ulimit -l unlimited`"
        # A large limit may have been chosen to fit the guests.
        status = host.severity("pcie", "rdma") if int(limit) < 1 << 30 else "warning"
        yield Finding("memlock", status, detail, remedy)
    else:
        yield Finding("memlock", "unused", f"{text.size(int(limit))}; only PCIe and RDMA need more")


def check_numa(host: Host) -> Iterator[Finding]:
    nodes = host.root / "sys/devices/system/node"
    devices = {address: host.pci(address) for address in host.addresses("pcie")}
    if host.addresses("rdma"):
        devices |= {one.name: one / "device" for one in host.root.glob("sys/class/infiniband/*")}
    if len(list(nodes.glob("node[0-9]*"))) < 2 or not devices:
        yield Finding("numa", "unused", "there is one node, or no PCIe or RDMA disk")
        return
    for name, device in devices.items():
        node = int(_read(device / "numa_node") or -1)
        if node < 0 or any(reactor["numa_id"] == node for reactor in host.reactors):
            yield Finding("numa", "ok", f"{name} has a reactor near it")
        else:
            remedy = f"add one of the cores {_read(nodes / f'node{node}/cpulist')} to -m"
            yield Finding("numa", "warning", f"{name} is on node {node}, with no reactor", remedy)


def check_rdma(host: Host) -> Iterator[Finding]:
    ports = host.root.glob("sys/class/infiniband/*/ports/*/state")
    active = sorted({port.parts[-4] for port in ports if _read(port).endswith(": ACTIVE")})
    nodes = host.root / "dev/infiniband"
    if not host.addresses("rdma"):
        detail = f"no disk uses it; active devices: {', '.join(active) or 'none'}"
        yield Finding("rdma", "unused", detail)
    elif not active:
        remedy = "load the adapter's driver, and bring its link up: see `rdma link`"
        yield Finding("rdma", "failed", "no device has an active port", remedy)
    elif all(host.user().may(node, os.W_OK) for node in [nodes / "rdma_cm", *nodes.glob("uv*")]):
        yield Finding("rdma", "ok", f"active devices: {', '.join(active)}")
    else:
        remedy = "install rdma-core, which loads rdma_ucm and sets the modes"
        yield Finding("rdma", "failed", "the server may not open /dev/infiniband/*", remedy)


def _check_socket(path: Path, is_rpc: bool) -> Iterator[Finding]:
    try:
        status = path.stat()
    except OSError as error:
        yield Finding("sockets", "failed", f"{path}: {error.strerror}", "restart the server")
        return
    if is_rpc and status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        remedy = f"chmod 600 {shlex.quote(str(path))}"
        yield Finding("sockets", "failed", f"others can control the server by {path}", remedy)
    elif status.st_mode & stat.S_IWOTH and User(-1, []).may(path, os.W_OK):
        remedy = "give the server --socket-group GROUP, with no wider --socket-mode than 0660"
        yield Finding("sockets", "failed", f"every user can read and write {path}", remedy)
    for qemu in pwd.getpwall() if not is_rpc else ():
        if qemu.pw_name not in QEMU_USERS:
            continue
        if not User(qemu.pw_uid, os.getgrouplist(qemu.pw_name, qemu.pw_gid)).may(path, os.W_OK):
            remedy = "give the server a --socket-group of that user's, and an -S that it can enter"
            if status.st_gid and User(-1, [status.st_gid]).may(path, os.W_OK):
                with contextlib.suppress(KeyError):
                    remedy = f"usermod -aG {grp.getgrgid(status.st_gid).gr_name} {qemu.pw_name}"
            yield Finding("sockets", "warning", f"libvirt's QEMU cannot connect to {path}", remedy)


def check_sockets(host: Host) -> Iterator[Finding]:
    if host.rpc_socket:
        found = list(_check_socket(Path(host.rpc_socket).absolute(), is_rpc=True))
        for disk in host.disks:
            if disk["socket"]:
                found += _check_socket(Path(disk["socket"]), is_rpc=False)
        yield from found or [Finding("sockets", "ok", "closed to other users")]


def examine(host: Host) -> list[Finding]:
    hardware = check_iommu, check_vfio, check_memlock, check_numa, check_rdma
    checks = (
        check_storage,
        check_space,
        check_state,
        check_descriptors,
        check_aio,
        *hardware,
        check_sockets,
    )
    return [finding for check in checks for finding in check(host)]


def render(findings: list[Finding]) -> str:
    rows: list[list[object]] = []
    for finding in findings:
        rows.append([finding.check, finding.status, finding.detail])
        if finding.remedy:
            rows.append(["", "", f"remedy: {finding.remedy}"])
    return text.table(["CHECK", "STATUS", "DETAIL"], rows)


def run_doctor(run: Run) -> None:
    host = Host()
    run.timeout = vars(run).get("timeout", USUAL_TIMEOUT)
    try:
        host.ask(run.client)
        first = Finding("server", "ok", f"pid {host.pid} answers at {host.rpc_socket}")
    except Failure as error:
        detail, _, remedy = str(error).partition("; ")
        first = Finding("server", "failed", detail, remedy)
    findings = [first, *examine(host)]
    run.show([finding._asdict() for finding in findings], lambda _: render(findings))
    sys.exit(any(finding.status == "failed" for finding in findings))


def declare(command: Commands) -> None:
    command("doctor", run_doctor, "check the host; exits with 1 if a check fails")
