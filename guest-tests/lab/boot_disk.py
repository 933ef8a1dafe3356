"""A disk that the firmware boots Linux from."""

from pathlib import Path

from lab.kernel import Kernel, host


def write_boot_disk(disk: Path, kernel: Kernel, initramfs: Path, arguments: str) -> None:
    """Fills the file with FAT and SYSLINUX. The arguments are those of a Guest's `loader`."""
    config = disk.with_name("syslinux.cfg")
    config.write_text(f"DEFAULT linux initrd=initrd {arguments}\n")
    host("mformat", "-i", disk, "-T", disk.stat().st_size // 512, "-h", 16, "-s", 32, "::")
    for file, name in ((kernel.compressed, "linux"), (initramfs, "initrd"), (config, config.name)):
        host("mcopy", "-i", disk, file, f"::{name}")
    host("syslinux", "--install", disk)
