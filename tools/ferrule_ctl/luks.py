"""The command that makes a new encrypted disk."""

import contextlib
import os
import re
import secrets
import shlex
from collections.abc import Iterator
from pathlib import Path

from ferrule_ctl import disks, text
from ferrule_ctl.command import Commands, Run, number
from ferrule_ctl.rpc import Refused

KEY_BYTES = 32
CREATES = re.compile(r" *(size|base|backing|reserve)(=.*)?", re.IGNORECASE)  # a pool's volume


def create_key(path: Path, owner: int) -> None:
    """It is text with no line end, so that QEMU and libvirt take it as it is."""
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
        os.fchown(file.fileno(), owner, -1)
        file.write(secrets.token_hex(KEY_BYTES))
        file.flush()
        os.fsync(file.fileno())
    folder = os.open(path.parent, os.O_RDONLY)
    os.fsync(folder)
    os.close(folder)


@contextlib.contextmanager
def key_file(path: Path, owner: int) -> Iterator[bool]:
    """Makes a random key if there is none, and says whether it did. A refusal removes it again."""
    if is_new := not os.path.lexists(path):
        create_key(path, owner)
    try:
        yield is_new
    except Refused:
        if is_new:
            path.unlink()
        raise


def format_source(run: Run) -> None:
    source, key = disks.resolve_source(run.source), Path(run.key_file).absolute()
    with key_file(key, owner=os.stat(run.client.path).st_uid) as is_new:
        run.client.call(
            "ferrule_luks_format",
            source=source,
            key_file=str(key),
            key_is_random=is_new or run.random_key,
            luks1=run.luks1,
            sector_size=run.sector_size,
            force=run.force,
        )
    kept = [field for field in disks.FIELD.findall(source) if not CREATES.fullmatch(field)]
    source = ",".join([*kept, "luks-key=" + str(key).replace(",", ",,")])
    lines = [f"Made a random key in {key}. Keep a copy: nothing else opens the disk."] * is_new
    lines += [f"Formatted. Serve it with: ferrulectl add {shlex.quote('NAME=' + source)}"]
    run.show(
        {"source": source, "key_is_new": is_new}, lambda _: "\n".join(map(text.printable, lines))
    )


def declare(command: Commands) -> None:
    option = command("luks-format", format_source, "make blank storage an encrypted disk")
    option("source", metavar="SOURCE[,OPTION...]", help="as for --disk; the header takes 2 MiB")
    option("key_file", metavar="KEYFILE", help="if there is none, a random key is made there")
    option("--random-key", action="store_true", help="KEYFILE cannot be guessed, so unlock quickly")
    option("--luks1", action="store_true", help="LUKS1, which QEMU reads too, and not LUKS2")
    sizes = [512, 1024, 2048, 4096]
    size = number(lambda word: int(word) if word.isdecimal() else text.parse_size(word), 512, 4096)
    option("--sector-size", type=size, choices=sizes, help="default: the storage's block size")
    option("--force", action="store_true", help="erase what it holds")
