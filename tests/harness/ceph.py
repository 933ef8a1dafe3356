"""A real Ceph cluster on loopback: one monitor, and one OSD that keeps its data in memory.

It needs no privileges, and neither it nor its clients read /etc/ceph. The pool is `rbd`, and the
user `vm` has only the rights that a hypervisor is given.
"""

import contextlib
import json
import signal
import socket
import subprocess
import sysconfig
import tempfile
import uuid
from pathlib import Path

from harness.server import TIMEOUT, wait_for

CONFIGURATION = """\
[global]
fsid = {fsid}
mon_host = {monitor}
public_addr = 127.0.0.1
cluster_addr = 127.0.0.1
ms_bind_msgr1 = false
ms_max_backoff = 0.5
mon_client_hunt_interval = 0.5
objecter_tick_interval = 0.2
keyring = {folder}/keyring
run_dir = {folder}
crash_dir = {folder}
admin_socket =
log_file = /dev/null
osd_pool_default_size = 1
osd_pool_default_pg_autoscale_mode = off
osd_crush_chooseleaf_type = 0
[mon]
public_addr = {monitor}
mon_data = {folder}/mon
log_file = {folder}/mon.log
mon_cluster_log_file = /dev/null
mon_data_avail_crit = 0
mon_allow_pool_size_one = true
{haste}
[osd]
osd_data = {folder}/osd
log_file = {folder}/osd.log
osd_objectstore = memstore
memstore_device_bytes = 8G
osd_class_update_on_start = false
osd_class_dir = {classes}
osd_op_queue = wpq
"""
HASTE = "paxos_propose_interval = 0.02\npaxos_min_wait = 0.01"
USERS = {
    "mon.": {"mon": "allow *"},
    "osd.0": {"mon": "allow profile osd", "osd": "allow *", "mgr": "allow profile osd"},
    "client.admin": {"mon": "allow *", "osd": "allow *"},
    "client.vm": {"mon": "profile rbd", "osd": "profile rbd"},
    "client.reader": {"mon": "profile rbd", "osd": "profile rbd-read-only"},
}


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Cluster:
    """With hasty=False its monitor commits changes as seldom as one in production does."""

    def __init__(self, hasty=True):
        self._closing = contextlib.ExitStack()
        self.folder = Path(self._closing.enter_context(tempfile.TemporaryDirectory(prefix="ceph-")))
        self.conf, self.keyring = self.folder / "ceph.conf", self.folder / "keyring"
        self.monitor = f"v2:127.0.0.1:{_free_port()}"
        try:
            self._create(HASTE * hasty)
        except BaseException:
            for log in self.folder.glob("*.log"):
                print(log, *log.read_text(errors="replace").splitlines()[-20:], sep="\n")
            self.close()
            raise

    def _create(self, haste):
        fsid, osd_id, monmap = uuid.uuid4(), uuid.uuid4(), self.folder / "monmap"
        places = {"folder": self.folder, "monitor": self.monitor}
        # Debian 13's default for it is a relative path.
        places["classes"] = f"/usr/lib/{sysconfig.get_config_var('MULTIARCH')}/rados-classes"
        self.conf.write_text(CONFIGURATION.format(fsid=fsid, haste=haste, **places))
        self.keyring.write_text("".join(map(self._make_key, USERS)))
        self.run(
            "monmaptool", "--create", "--fsid", fsid, "--addv", "a", f"[{self.monitor}]", monmap
        )
        self.run("ceph-mon", "-i", "a", "--mkfs", "--monmap", monmap, "--keyring", self.keyring)
        self._start_monitor()
        (self.folder / "osd").mkdir()
        self.run("ceph-osd", "-i", 0, "--mkfs", "--osd-uuid", osd_id, "--no-mon-config")
        self.run("ceph", input=f"osd create {osd_id}\nosd pool create rbd 4\n".encode())
        self._osd = self._start("ceph-osd", "-f", "-i", 0)
        self.rbd("pool", "init", "rbd")  # which returns once the pool takes writes

    def _make_key(self, user):
        key = self.run("ceph-authtool", "--gen-print-key").decode().strip()
        caps = "".join(f'caps {daemon} = "{cap}"\n' for daemon, cap in USERS[user].items())
        return f"[{user}]\nkey = {key}\n{caps}"

    def _start(self, program, *args):
        command = ["setpriv", "--pdeathsig", "KILL", program, "-c", self.conf, *args]
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        daemon = subprocess.Popen(list(map(str, command)), **quiet)
        self._closing.callback(daemon.wait)
        self._closing.callback(daemon.kill)
        return daemon

    def _start_monitor(self):
        self._monitor = self._start("ceph-mon", "-f", "-i", "a")

    def run(self, program, *args, input=b""):
        """Runs one of Ceph's programs on this cluster, and returns its output as bytes."""
        command = list(map(str, [program, "-c", self.conf, *args]))
        result = subprocess.run(
            command, input=input, capture_output=True, timeout=TIMEOUT, check=False
        )
        assert result.returncode == 0, f"{command}: {result.stderr.decode(errors='replace')}"
        return result.stdout

    def rbd(self, *args, **options):
        return self.run("rbd", *args, **options)

    def ask(self, *args):
        """Returns what an rbd command lists."""
        return json.loads(self.rbd(*args, "--format=json"))

    def source(self, image, user="vm"):
        return f"rbd://rbd/{image},conf={self.conf},user={user}"

    def blocklist(self):
        listed = json.loads(self.run("ceph", "osd", "dump", "--format=json"))
        return set(listed["blocklist"])

    @contextlib.contextmanager
    def writing(self, image):
        """Meanwhile another program writes the image."""
        load = "--io-type=write", "--io-threads=1", "--io-total=1T", "--rbd-qos-iops-limit=20"
        with self._start("rbd", "bench", image, *load) as writer:
            try:
                wait_for(lambda: self.ask("lock", "ls", image), "it to lock the image")
                yield
            finally:
                writer.kill()

    @contextlib.contextmanager
    def without_monitor(self):
        self._monitor.kill()
        self._monitor.wait()
        try:
            yield
        finally:
            self._start_monitor()

    @contextlib.contextmanager
    def stalled(self):
        """Meanwhile the OSD answers nothing, and what is sent to it waits in its sockets."""
        self._osd.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._osd.send_signal(signal.SIGCONT)

    def close(self):
        self._closing.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
