"""Why a job cannot run here, with the remedy."""

import errno
import os
import shutil

from experiments.jobs import Job, Route
from experiments.settings import Settings
from experiments.storage import FABRICS, MEMORY, NVME, PATHS, Storage


def _lacks_direct_io(path: str) -> bool:
    try:
        os.close(os.open(path, os.O_RDONLY | os.O_DIRECT))
    except OSError as error:
        return error.errno == errno.EINVAL
    return False


def _kernel_obstacle(job: Job, storage: Storage, settings: Settings) -> str | None:
    disk = storage.first
    if disk.kind in MEMORY and (disk.kind, job.route) != ("null", Route.QEMU_GUEST):
        return "this disk exists only inside Ferrule; give a file, a device or an NVMe namespace"
    if disk.kind in PATHS and _lacks_direct_io(disk.address):
        return "its file system has no direct I/O; put the file on another, such as ext4 or XFS"
    if job.route == Route.KERNEL_TARGET and not settings.may_write(disk):
        return "the kernel's target opens its storage for writing; add --allow-writes if it may"
    if job.route == Route.KERNEL_TARGET and os.geteuid() != 0:
        return "only root can set up the kernel's target; run this with sudo"
    if disk.kind in NVME and os.geteuid() != 0:
        return "only root can give a namespace to the kernel's driver; run this with sudo"
    if disk.kind in FABRICS and not shutil.which("nvme"):
        return "nvme-cli is not installed; run `sudo apt install nvme-cli`"
    if disk.options.keys() & {"dhchap-key", "psk"}:
        return (
            "nvme connect would show the key to every user; give a subsystem that asks for "
            "none, or connect by hand and give the block device"
        )
    return None


def obstacle(job: Job, storage: Storage, settings: Settings) -> str | None:
    if storage.problem:
        return storage.problem
    if job.route.through_kernel and (reason := _kernel_obstacle(job, storage, settings)):
        return reason
    if job.load.writes and not settings.allow_writes:
        return "it writes; add --allow-writes if the storage's data may be destroyed"
    if job.load.writes and not all(map(settings.may_write, storage.disks[: job.disks])):
        return "it writes, and the storage was given with the option ro; drop that"
    if job.uses_fio and not shutil.which("fio"):
        return "fio is not installed; run `sudo apt install fio`"
    if job.tool == "ferrule" and not settings.engine.exists():
        return (
            "ferrule-fio.so is not built; in Ferrule's source, run `tools/fio-source && "
            "meson configure build -Dfio_source=.cache/fio && ninja -C build`, and give --build"
        )
    if job.route.in_guest and not shutil.which(qemu()):
        return f"{qemu()} is not installed; run `sudo apt install qemu-system-x86`"
    if job.route.in_guest and not all(map(shutil.which, ("busybox", "zstd", "depmod"))):
        return "a guest is made with more tools; run `sudo apt install busybox-static zstd kmod`"
    return None


def qemu() -> str:
    return os.environ.get("FERRULE_QEMU", "qemu-system-x86_64")
