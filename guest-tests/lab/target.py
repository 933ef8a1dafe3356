"""Linux's NVMe-oF target in a guest, set up through configfs. One boot serves many tests.

with Target.boot(folder) as target:
    subsystem = target.subsystem()
    namespace = subsystem.namespace()
    port = target.port(subsystem)  # on the host, it is 127.0.0.1:port.outside
    ...
    target.clear()
"""

import contextlib
import itertools
import shlex
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from lab.guest import ADDRESS, Guest

ROOT = "/sys/kernel/config/nvmet"
SERVICES = range(4420, 4426)
MIB = 1 << 20


def _assign(path: str, attributes: dict[str, object]) -> str:
    return "".join(f"echo {shlex.quote(str(v))} >{path}/{k}\n" for k, v in attributes.items())


class Node:
    """A folder in configfs, made with its attributes in the order given."""

    def __init__(self, target: "Target", path: str, **attributes: object) -> None:
        self.target, self.path = target, shlex.quote(path)
        target.guest.run(f"mkdir {self.path}\n{_assign(self.path, attributes)}")

    def set(self, **attributes: object) -> None:
        self.target.guest.run(_assign(self.path, attributes))


class Namespace(Node):
    """A loop device over a file in the guest's memory."""

    def __init__(
        self, subsystem: "Subsystem", nsid: int, size: int, block_size: int, **attributes: object
    ) -> None:
        target = subsystem.target
        self.nsid, self.uuid = nsid, str(attributes.pop("device_uuid", uuid.uuid4()))
        self.file = f"/run/namespaces/{next(target.serials)}"
        self.device = target.guest.run(
            f"truncate -s {size} {self.file}; losetup -f --show -b {block_size} {self.file}"
        )
        settings = {"device_path": self.device, "device_uuid": self.uuid, **attributes, "enable": 1}
        super().__init__(target, f"{subsystem.folder}/namespaces/{nsid}", **settings)

    def contents(self) -> bytes:
        """What the target's own disk holds. The guest must have a shared folder."""
        assert self.target.share
        copy = self.target.share / "namespace"
        self.target.guest.run(f"dd if={self.file} of={shlex.quote(str(copy))} bs=1M")
        return copy.read_bytes()

    def resize(self, size: int) -> None:
        self.target.guest.run(f"truncate -s {size} {self.file}; losetup -c {self.device}")
        self.set(revalidate_size=1)

    def remove(self) -> None:
        self.target.guest.run(f"rmdir {self.path}")


class Subsystem(Node):
    def __init__(self, target: "Target", nqn: str, **attributes: object) -> None:
        self.nqn, self.folder = nqn, f"{ROOT}/subsystems/{nqn}"
        super().__init__(target, self.folder, **attributes)

    def namespace(
        self, nsid: int = 1, size: int = 8 * MIB, block_size: int = 512, **attributes: object
    ) -> Namespace:
        """Attributes are those of configfs, such as ana_grpid and device_uuid."""
        return Namespace(self, nsid, size, block_size, **attributes)

    def allow(self, nqn: str, **attributes: object) -> Node:
        """Admits a new host, and from then on only such hosts.

        A kernel with authentication has dhchap_key, dhchap_ctrl_key, dhchap_hash, dhchap_dhgroup.
        """
        host = Node(self.target, f"{ROOT}/hosts/{nqn}", **attributes)
        self.set(attr_allow_any_host=0)
        self.target.guest.run(f"ln -s {host.path} {self.path}/allowed_hosts/")
        return host


class Port(Node):
    """It listens while it exports a subsystem. `outside` is its TCP port on the host, or 0."""

    def __init__(self, target: "Target", service: int, **attributes: object) -> None:
        self.service, self.outside = service, target.guest.ports.get(service, 0)
        super().__init__(target, f"{ROOT}/ports/{service}", addr_trsvcid=service, **attributes)

    def export(self, subsystem: Subsystem) -> None:
        self.target.guest.run(f"ln -s {subsystem.path} {self.path}/subsystems/")

    def withdraw(self, subsystem: Subsystem) -> None:
        """This also ends the subsystem's controllers on the port."""
        self.target.guest.run(f"rm {self.path}/subsystems/{shlex.quote(subsystem.nqn)}")

    def set_ana(self, state: str, group: int = 1) -> None:
        """optimized, non-optimized, inaccessible, persistent-loss or change."""
        folder = f"{self.path}/ana_groups/{group}"
        self.target.guest.run(f"mkdir -p {folder}; echo {state} >{folder}/ana_state")


class Target:
    """`guest` sees the host's file system; `share` is its shared folder, if it has one."""

    def __init__(
        self,
        guest: Guest,
        share: Path | None = None,
        transport: str = "tcp",
        address: str = ADDRESS,
    ) -> None:
        self.guest, self.share, self.transport, self.address = guest, share, transport, address
        self.serials = itertools.count()
        self._services = iter(SERVICES)
        guest.run(
            f"[ -d /sys/module/nvmet_{transport} -a -d /sys/module/loop ] ||"
            f" modprobe -a loop nvmet-{transport}\n"
            f"[ -d {ROOT} ] || mount -t configfs none /sys/kernel/config\n"
            "mkdir -p /run/namespaces"
        )

    @classmethod
    @contextlib.contextmanager
    def boot(cls, share: Path, modules: Sequence[str] = (), **options: Any) -> Iterator[Self]:
        """A guest of its own for a TCP target that the host reaches. Options go to Guest."""
        modules = ["loop", "crc32c_generic", "nvmet-tcp", *modules]
        with Guest(modules=modules, share=share, forward=SERVICES, **options) as guest:
            yield cls(guest, share)

    def subsystem(self, nqn: str | None = None, **attributes: object) -> Subsystem:
        """It admits any host, until Subsystem.allow()."""
        nqn = nqn or f"nqn.2014-08.org.example:subsystem{next(self.serials)}"
        return Subsystem(self, nqn, **{"attr_allow_any_host": 1, **attributes})

    def port(self, *subsystems: Subsystem, **attributes: object) -> Port:
        """Attributes are those of configfs, such as param_inline_data_size."""
        where = {"addr_trtype": self.transport, "addr_adrfam": "ipv4", "addr_traddr": self.address}
        port = Port(self, next(self._services), **{**where, **attributes})
        for subsystem in subsystems:
            port.export(subsystem)
        return port

    def clear(self) -> None:
        """Removes all that has been set up."""
        self._services = iter(SERVICES)
        self.guest.run(
            f"cd {ROOT}\n"
            "rm -f ports/*/subsystems/* subsystems/*/allowed_hosts/* /run/namespaces/*\n"
            "set --\n"
            "for node in ports/*/ana_groups/* ports/*/referrals/* ports/* \\\n"
            "    subsystems/*/namespaces/* subsystems/* hosts/*; do\n"
            '    case $node in *"*"* | */ana_groups/1) ;; *) set -- "$@" "$node" ;; esac\n'
            "done\n"
            '[ $# = 0 ] || rmdir "$@"\n'
            "losetup -D"
        )
