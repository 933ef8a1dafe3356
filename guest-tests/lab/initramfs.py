"""A guest's first file system: busybox, `init`, kernel modules and chosen programs of the host."""

import lzma
import re
import shlex
import shutil
import stat
from collections.abc import Iterable, Mapping
from pathlib import Path

from lab.kernel import PATH, host

INIT = Path(__file__).with_name("init")


def _locate(program: str | Path) -> Path:
    found = shutil.which(program, path=PATH)
    if not found:
        raise FileNotFoundError(f"{program}: no such program; run tools/setup")
    return Path(found).absolute()


def write_initramfs(
    path: Path,
    config: Mapping[str, object],
    modules: Iterable[Path],
    programs: Iterable[str | Path],
    init: Path = INIT,
) -> None:
    """`config` becomes the variables of `init`. Programs keep their paths and libraries."""
    files = {
        "/init": init.read_bytes(),
        "/bin/busybox": _locate("busybox").read_bytes(),
        "/config": "".join(f"{k}={shlex.quote(str(v))}\n" for k, v in config.items()).encode(),
    }
    for order, module in enumerate(modules):
        data = module.read_bytes()
        name = f"/modules/{order:03}-{module.name.removesuffix('.xz')}"
        files[name] = lzma.decompress(data) if module.suffix == ".xz" else data
    for program in map(_locate, programs):
        for name in [str(program), *re.findall(r"(/.*) \(0x", host("ldd", program))]:
            files[name] = Path(name).read_bytes()

    folders = {str(folder) for name in files for folder in Path(name).parents}
    folders |= {"/dev", "/mnt", "/proc", "/sys", "/tmp"}
    entries = [(name, stat.S_IFDIR, b"") for name in sorted(folders)]
    entries += [(name, stat.S_IFREG, data) for name, data in files.items()]
    with path.open("wb") as archive:  # cpio's "newc" format
        for inode, (name, kind, data) in enumerate([*entries, ("TRAILER!!!", 0, b"")]):
            label = name.encode() + b"\0"
            fields = (inode, kind | 0o755, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(label), 0)
            for part in (b"070701" + b"%08x" * 13 % fields + label, data):
                archive.write(part + bytes(-len(part) % 4))
