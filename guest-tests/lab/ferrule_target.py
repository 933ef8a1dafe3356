"""Ferrule's NVMe-oF target inside a guest, and that guest's own kernel as its host."""

import json
import os
import shlex
import uuid
from collections.abc import Iterable, Sequence
from typing import Any

from lab.guest import Guest
from lab.kernel import CHECKOUT

PROGRAMS = CHECKOUT / os.environ.get("FERRULE_BUILD", "build") / "app"
NQN = "nqn.2014-08.org.example:ferrule"
HOST_ID = "5f0c2a0e-6f43-4d0b-9a57-3a8f1d6c7b21"
HOST = f"nqn.2014-08.org.nvmexpress:uuid:{HOST_ID}"
PORT = 4430
IMAGE = "/run/target/image"
CALLER = """
import _socket, sys
server = _socket.socket(_socket.AF_UNIX)
server.connect("/run/target/rpc")
server.sendall(sys.argv[1].encode())
print(open(server.detach()).readline())
"""

Call = tuple[str, dict[str, Any]]


def config_text(calls: Iterable[Call]) -> str:
    config = [{"method": method, "params": params} for method, params in calls]
    return json.dumps({"subsystems": [{"subsystem": "bdev", "config": config}]})


class FerruleTarget:
    """Offers IMAGE, or else a null disk, to HOST. `keys` are by add_host's parameter."""

    def __init__(
        self,
        guest: Guest,
        transport: str,
        address: str,
        keys: dict[str, str] | None = None,
        null: bool = False,
        prefix: Sequence[str] = (),
        timeout_ms: int = 120_000,
    ) -> None:
        self.guest, self.transport, self.address = guest, transport, address
        self.uri = f"nvme+{transport}://{address}:{PORT}/{NQN}"
        self._prefix, keys = prefix, keys or {}
        where = {"trtype": transport, "traddr": address, "trsvcid": str(PORT)}
        namespace = {"bdev_name": "disk", "uuid": str(uuid.uuid4())}
        calls: list[Call] = [
            *(("keyring_file_add_key", {"name": n, "path": f"/run/target/{n}"}) for n in keys),
            ("bdev_null_create", {"name": "disk", "num_blocks": 1 << 20, "block_size": 512})
            if null
            else ("bdev_aio_create", {"name": "disk", "filename": IMAGE, "block_size": 512}),
            ("nvmf_create_transport", {"trtype": transport, "host_timeout_ms": timeout_ms}),
            ("nvmf_create_subsystem", {"nqn": NQN}),
            ("nvmf_subsystem_add_ns", {"nqn": NQN, "namespace": namespace}),
            ("nvmf_subsystem_add_host", {"nqn": NQN, "host": HOST, **{n: n for n in keys}}),
            (
                "nvmf_subsystem_add_listener",
                {"nqn": NQN, "listen_address": where, "secure_channel": "psk" in keys},
            ),
        ]
        files = keys | {"config": config_text(calls)}
        guest.run(
            f"umask 077; rm -rf /run/target; mkdir /run/target; truncate -s 256M {IMAGE}\n"
            + "".join(f"echo {shlex.quote(text)} >/run/target/{n}\n" for n, text in files.items())
        )
        self.start()

    def start(self) -> None:
        flags = ["-S", "/run/target", "-r", "/run/target/rpc", "-c", "/run/target/config"]
        self.job = self.guest.start(
            "exec " + shlex.join([*self._prefix, str(PROGRAMS / "ferrule"), *flags])
        )
        self.await_log("listens on")

    def rpc(self, method: str, **params: object) -> Any:
        request = json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
        reply = json.loads(self.guest.run(shlex.join(["python3", "-S", "-c", CALLER, request])))
        assert "error" not in reply, reply["error"]
        return reply["result"]

    def await_log(self, text: str, timeout: float = 300) -> None:
        self.job.await_output(text, timeout)

    def stop(self) -> str:
        """Returns the log."""
        self.job.signal()
        status, log = self.job.wait()
        assert status == 0, log
        return log

    def connect(self, options: str = "") -> str:
        """Has the kernel connect, and returns the namespace's device. nvme-cli starts slowly."""
        where = f"transport={self.transport},traddr={self.address},trsvcid={PORT},nqn={NQN}"
        words = [where, f"hostnqn={HOST},hostid={HOST_ID},reconnect_delay=1,keep_alive_tmo=120"]
        self.guest.run(f"echo {','.join(filter(None, [*words, options]))} >/dev/nvme-fabrics")
        return self.guest.run("until ls /dev/nvme?n1 2>/dev/null; do sleep 0.1; done")

    def disconnect(self) -> None:
        files = "/sys/class/nvme/*/delete_controller"
        self.guest.run(f"for file in {files}; do [ ! -e $file ] || echo 1 >$file; done")
