"""A Debian kernel for guests, unpacked into a cache folder and never installed."""

import fcntl
import os
import shutil
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("FERRULE_CACHE", CHECKOUT / ".cache")).resolve()
PATH = os.environ["PATH"] + ":/usr/sbin:/sbin"  # Debian gives these only to root


def host(*command: object, cwd: Path | None = None) -> str:
    """Runs a program on the host, which must succeed, and returns its output."""
    words = [str(word) for word in command]
    env = os.environ | {"PATH": PATH, "LC_ALL": "C"}
    done = subprocess.run(words, cwd=cwd, env=env, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{words}: status {done.returncode}\n{done.stdout}{done.stderr}")
    return done.stdout


class Kernel:
    """`package` is a .deb file or a name for apt, such as linux-image-amd64/bookworm-backports."""

    def __init__(self, package: str | None = None) -> None:
        package = package or os.environ.get("FERRULE_KERNEL", "linux-image-amd64")
        CACHE.mkdir(parents=True, exist_ok=True)
        self.root = CACHE / package.replace("/", "_")
        with (CACHE / "kernel.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not self.root.exists():
                with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
                    _unpack(_download(package, Path(scratch)), Path(scratch, "root"))
                    Path(scratch, "root").rename(self.root)
        [self.modules] = (self.root / "lib/modules").iterdir()
        [self.compressed] = self.root.glob("boot/vmlinuz-*")
        self.elf = self.root / "vmlinux"

    def has(self, option: str) -> bool:
        """Whether it was built with an option, such as NVME_TARGET_AUTH."""
        return f"\nCONFIG_{option}=" in next(self.root.glob("boot/config-*")).read_text()

    def module_files(self, names: Iterable[str]) -> list[Path]:
        """The files of these modules and of those they need, in loading order."""
        where = ["-C", "/dev/null", "-d", self.root, "-S", self.modules.name]
        lines = host("modprobe", *where, "--all", "--show-depends", *names).splitlines()
        files = (line.removeprefix("insmod ").strip() for line in lines if line[:7] == "insmod ")
        return [Path(file) for file in dict.fromkeys(files)]


def _download(package: str, folder: Path) -> Path:
    if package.endswith(".deb"):
        return Path(package)
    for line in host("apt-cache", "depends", package).splitlines():
        if line.strip().startswith("Depends: linux-image-"):  # a meta-package
            package = line.split()[1]
    host("apt-get", "download", package, cwd=folder)
    return next(folder.glob("*.deb"))


def _unpack(deb: Path, root: Path) -> None:
    host("dpkg", "--extract", deb, root)
    if not (root / "lib").exists():
        (root / "lib").symlink_to("usr/lib")
    [modules] = (root / "lib/modules").iterdir()
    for unused in ("sound", "drivers/gpu", "drivers/media", "drivers/net/wireless"):
        shutil.rmtree(modules / "kernel" / unused, ignore_errors=True)
    host("depmod", "--basedir", root, modules.name)

    # QEMU boots the ELF file directly (PVH), which spares an emulated CPU the decompression.
    # The offsets are those of the x86 boot header; the payload ends with its unpacked size.
    image = next(root.glob("boot/vmlinuz-*")).read_bytes()
    offset, length = struct.unpack_from("<II", image, 0x248)
    start = (image[0x1F1] + 1) * 512 + offset
    with (root / "vmlinux").open("wb") as elf:  # zstd reads xz too
        subprocess.run(["zstd", "-d"], input=image[start:][: length - 4], stdout=elf, check=True)


if __name__ == "__main__":
    try:
        Kernel()
    except (OSError, RuntimeError) as error:
        sys.exit(f"cannot fetch the guests' kernel: {str(error).strip()}")
