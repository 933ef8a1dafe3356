"""A server with one disk to back up, and a model of that disk's bytes."""

import contextlib
import os
import random
import signal
import subprocess

from harness import nbd_client, pool
from harness.ctl import FERRULECTL, Ctl
from harness.memory import KIB, MIB
from harness.server import wait_for
from harness.state import image


def backup_ctl(server):
    """It runs on the system's Python, which has libnbd."""
    return Ctl(server.rpc_path, str(FERRULECTL))


class Site:
    def __init__(self, serve, folder, source=None):
        self.folder, self._serve, self._rng = folder, serve, random.Random(1)
        self.server = serve("--state-file=state.json")
        self.ctl = backup_ctl(self.server)
        if not source:
            image(folder / "pool.img", 96 * MIB)
            self.server.rpc("ferrule_pool_create", name="p", source="pool.img")
        self.server.rpc("ferrule_disk_add", disk=f"vm={source or 'pool://p/vm,size=8M'}")
        self.model = bytearray(8 * MIB)

    def restart(self):
        self.server.kill()
        self.server = self._serve("--state-file=state.json")
        wait_for(lambda: self.server.rpc("ferrule_get_disks")[0]["state"] == "up")

    def read(self, name):
        return pool.read(self.server, name)

    def _change(self, changes):
        with pool.guest(self.server, "vm") as disk:
            for offset, data in changes:
                self.model[offset : offset + len(data)] = data
                if not any(data):
                    disk.write_zeroes(offset, len(data), unmap=True)
                    continue
                for at in range(0, len(data), 256 * KIB):
                    disk.write(offset + at, data[at : at + 256 * KIB])

    def write(self, offset, data):
        self._change([(offset, data)])

    def scribble(self, count, rng=None):
        rng = rng or self._rng
        lengths = [512 * rng.randint(1, rng.choice([8, 300])) for _ in range(count)]
        self._change(
            (
                rng.randrange(0, len(self.model) - n, 512),
                rng.choice([rng.randbytes] * 2 + [bytes])(n),
            )
            for n in lengths
        )

    def snapshots(self):
        return [one["name"] for one in self.server.rpc("ferrule_snapshot_list", name="vm")]

    def check(self, file):
        """QEMU alone must read the model from it."""
        raw = self.folder / "check.raw"
        nbd_client.run("qemu-img", "convert", "-O", "raw", self.folder / file, raw)
        assert raw.read_bytes() == self.model

    def backup(self, file, *options):
        report = self.ctl.json("backup", "vm", file, *options, cwd=self.folder)
        self.check(file)
        return report

    def refusal(self, *words):
        return self.ctl.refusal(*words, cwd=self.folder)

    def install_virsh(self, script):
        (self.folder / "virsh").write_text(script)
        (self.folder / "virsh").chmod(0o755)
        self.ctl.env["PATH"] = f"{self.folder}:{os.environ['PATH']}"

    def begin(self, *words):
        options = {"stderr": subprocess.PIPE, "text": True, "start_new_session": True}
        command = [*self.ctl.command, *words]
        return subprocess.Popen(command, env=self.ctl.env, cwd=self.folder, **options)

    @contextlib.contextmanager
    def slow_backup(self, *words):
        """The backup has written some data, and is stopped until the block ends."""
        for partial in self.folder.glob("*.partial"):
            partial.write_bytes(b"")

        def has_begun():
            with contextlib.suppress(FileNotFoundError):
                return any(path.stat().st_size > MIB for path in self.folder.glob("*.partial"))

        with self.begin("backup", "vm", *words, "--bandwidth=8M") as backup:
            wait_for(has_begun, "the backup to begin")
            backup.send_signal(signal.SIGSTOP)
            try:
                yield backup
            finally:
                backup.send_signal(signal.SIGCONT)
            assert "Traceback" not in backup.communicate()[1]
