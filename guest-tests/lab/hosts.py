"""Hosts that boot a real systemd, with libvirt and ssh: containers on a network of their own.

Each one's root is an overlay of this machine's, which it never changes. They need root.
"""

import contextlib
import os
import shutil
import subprocess
import uuid
from collections.abc import Iterator
from pathlib import Path

from harness.server import wait_for
from lab.kernel import CACHE, host
from lab.qemu import TIMEOUT

LAB = Path(__file__).parent
ADDRESSES = {"host1": "192.0.2.1", "host2": "192.0.2.2"}
DIES_WITH_US = ["setpriv", "--pdeathsig", "KILL"]
NAMESPACES = ["unshare", "--mount", "--pid", "--uts", "--ipc", "--cgroup", "--kill-child"]
ENVIRONMENT = {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin", "HOME": "/root", "LC_ALL": "C.UTF-8"}


def _install(folder: Path) -> str:
    """Returns the layers of a host's root. This alone uses the machine's network, for apt."""
    (downloads := CACHE / "host-packages").mkdir(parents=True, exist_ok=True)
    (folder / "changes/etc").mkdir(parents=True)
    (folder / "srv").symlink_to(downloads)
    for name in ("hosts", "resolv.conf"):  # often mounts or links, which an overlay does not follow
        shutil.copy(f"/etc/{name}", folder / "changes/etc")
    proxies = [f"{name}={value}" for name, value in os.environ.items() if name.endswith("_proxy")]
    command = ["env", *proxies, "bash", "-c", (LAB / "host-install").read_text()]
    host(*DIES_WITH_US, *NAMESPACES, LAB / "host-init", folder, "/", *command)
    return f"{folder}/changes:/"


class Host:
    """It has the bridge br0, with its address. Its network outlives a reboot."""

    def __init__(self, name: str, folder: Path, layers: str) -> None:
        self.name, self._folder, self._layers = name, folder, layers
        names = "".join(f"{address} {other}\n" for other, address in ADDRESSES.items())
        files = {"hostname": name, "machine-id": uuid.uuid4().hex}
        (folder / "changes/etc").mkdir(parents=True)
        for file, line in (files | {"hosts": f"{names}127.0.0.1 localhost"}).items():
            (folder / "changes/etc" / file).write_text(f"{line}\n")

        mount = host("findmnt", "--types=cgroup2", "--output=TARGET", "--noheadings").split()[0]
        ours = Path("/proc/self/cgroup").read_text().rpartition("0::")[2].strip()
        self._cgroup = Path(f"{mount}{ours}/ferrule-{files['machine-id']}")
        holder = [*DIES_WITH_US, "unshare", "--net", "sh", "-c", "echo; exec sleep infinity"]
        self.network = subprocess.Popen(holder, stdout=subprocess.PIPE)
        assert self.network.stdout and self.network.stdout.readline()
        self._on_network = ["nsenter", "--net", f"--target={self.network.pid}"]
        self._container: subprocess.Popen[bytes] | None = None

    def connect(self) -> None:
        """A bridge with no MAC address of its own may take a new guest's, and lose its peers."""
        script = f"""
            ip link add br0 address 02:00:00:00:00:0{self.name[-1]} up type bridge
            ip link set eth0 up master br0
            ip address add {ADDRESSES[self.name]}/24 dev br0
        """
        host(*self._on_network, "sh", "-ec", script)

    def power_on(self) -> None:
        self._cgroup.mkdir()
        join = ["sh", "-ec", 'echo $$ >"$0"; exec "$@"', self._cgroup / "cgroup.procs"]
        init = [LAB / "host-init", self._folder, self._layers]
        systemd = ["/lib/systemd/systemd", "--unit=multi-user.target"]
        command = [*DIES_WITH_US, *join, *self._on_network, *NAMESPACES, *init, *systemd]
        self._container = subprocess.Popen(list(map(str, command)), stdin=subprocess.DEVNULL)
        first = self._cgroup / "init.scope/cgroup.procs"
        children = Path(f"/proc/{self._container.pid}/task/{self._container.pid}/children")
        wait_for(first.exists, f"the systemd of {self.name}", TIMEOUT)
        self._systemd = int(children.read_text())
        wait_for(self.path("/run/systemd/private").exists, f"the boot of {self.name}", TIMEOUT)
        self.attempt("systemctl is-system-running --wait")

    def await_power_off(self) -> None:
        assert self._container
        self._container.wait(TIMEOUT)
        self._container = None
        events = self._cgroup / "cgroup.events"
        wait_for(lambda: "populated 0" in events.read_text(), f"the end of {self.name}", TIMEOUT)
        for folder, _, _ in os.walk(self._cgroup, topdown=False):
            os.rmdir(folder)

    def stop(self) -> None:
        self.network.kill()
        self.network.communicate()
        if self._container:
            self._container.kill()
            self.await_power_off()

    def path(self, path: str) -> Path:
        """Where this process finds a file of the host's."""
        return Path(f"/proc/{self._systemd}/root{path}")

    def attempt(self, script: str) -> subprocess.CompletedProcess[str]:
        """Runs it as root, in root's home, until a command fails."""
        enter = ["nsenter", "--all", "--root", "--wdns=/root", f"--target={self._systemd}"]
        return subprocess.run(
            [*enter, "bash", "-eo", "pipefail", "-c", script],
            env=ENVIRONMENT,
            input="",
            capture_output=True,
            text=True,
            timeout=TIMEOUT,
            check=False,
        )

    def run(self, script: str) -> str:
        """Returns the standard output of a script that must succeed."""
        done = self.attempt(script)
        assert not done.returncode, f"{self.name}:\n{script}\n{done.stdout}{done.stderr}"
        return done.stdout.strip()

    def logs(self) -> str:
        """The end of the journal and of each guest's logs."""
        if not self._container:
            return f"{self.name} is off"
        return self.attempt("journalctl --lines=60; tail -n 20 /var/log/libvirt/qemu/*").stdout


@contextlib.contextmanager
def two_hosts(folder: Path) -> Iterator[list[Host]]:
    """`folder` takes their files, and cannot be on the machine's root file system."""
    layers = _install(folder / "installed")
    with contextlib.ExitStack() as stack:
        hosts = []
        for name in ADDRESSES:
            hosts.append(Host(name, folder / name, layers))
            stack.callback(hosts[-1].stop)
        one, other = (["eth0", "netns", it.network.pid] for it in hosts)
        host("ip", "link", "add", *one, "type", "veth", "peer", *other)
        for it in hosts:
            it.connect()
            it.power_on()
        yield hosts
