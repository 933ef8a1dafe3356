"""User-mode Linux: a guest that is a process, with the kernel's own vhost-user front end.

Inside an emulated guest it is far quicker than a second QEMU, which would be emulated twice over.
"""

import json
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from lab.fio import verify_command
from lab.kernel import host
from lab.qemu import TIMEOUT

BACKLOG = 64  # writes are read back after this many
VIRTIO_BLOCK = 2


def unpack(folder: Path) -> Path:
    """Returns the root of Debian's package, which is never installed."""
    host("apt-get", "download", "user-mode-linux", cwd=folder)
    host("dpkg", "--extract", *folder.glob("user-mode-linux_*.deb"), folder / "uml")
    return folder / "uml"


class UserModeLoad:
    """A guest that sees this machine's files, and runs a verifying fio on the disk at `socket`."""

    def __init__(self, root: Path, socket: Path) -> None:
        self._scratch = tempfile.TemporaryDirectory(dir=socket.parent)
        init = Path(self._scratch.name, "init")
        [driver] = root.glob("usr/lib/uml/modules/*/kernel/drivers/block/virtio_blk.ko")
        # System calls are dear here, so they go in batches and fio leaves the clock alone.
        options = (
            f"--bs=4k --verify_backlog={BACKLOG} --thread --output-format=json --eta=never "
            "--iodepth_batch=16 --iodepth_batch_complete=16 --gtod_reduce=1 --disk_util=0"
        )
        init.write_text(
            "#!/bin/sh\n"
            "busybox mount -t proc proc /proc; busybox mount -t sysfs sysfs /sys\n"
            f"busybox insmod {driver}\n"
            f"{verify_command('/dev/vda', options)} &\n"
            "read -r _; kill $!; wait\n"
            "echo in flight: $(busybox cat /sys/block/vda/inflight)\n"
            "busybox stty sane; busybox poweroff -f\n"  # stty waits for the output to leave
        )
        init.chmod(0o755)
        command = [
            str(root / "usr/bin/linux.uml"),
            *("mem=192M", "rootfstype=hostfs", "ro", "quiet", "con=null", "con0=fd:0,fd:1"),
            *(f"init={init}", f"uml_dir={init.parent}"),
            f"virtio_uml.device={socket}:{VIRTIO_BLOCK}",
        ]
        # It signals its whole process group as it ends. Its console must be a pipe, for epoll.
        keys, self._keyboard = os.pipe()  # closing it would hang the console up
        self._process = subprocess.Popen(
            command,
            stdin=keys,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        os.close(keys)

    def finish(self) -> int:
        """Checks that no request failed, hung or read wrong data; returns the blocks verified."""
        os.write(self._keyboard, b"\n")
        console = self._process.communicate(timeout=TIMEOUT)[0].decode(errors="replace")
        assert "in flight: 0 0" in console, console
        report: dict[str, Any] = json.JSONDecoder().raw_decode(console[console.index("{") :])[0]
        [job] = report["jobs"]
        assert job["error"] == 0, console
        return int(job["read"]["total_ios"])

    def stop(self) -> str:
        """Returns the console."""
        self._process.terminate()
        console = self._process.communicate(timeout=TIMEOUT)[0]
        os.close(self._keyboard)
        self._scratch.cleanup()
        return console.decode(errors="replace")
