"""Backup files. Each is a qcow2 with a *label*: the name of an empty dirty bitmap.

The label says which snapshot the file holds, and which one its backing file must hold. QEMU marks
the bitmap when it writes to the file, so a backup that a guest has run on shows that too.
"""

import dataclasses
import json
import os
import subprocess

from ferrule_ctl import copier
from ferrule_ctl.rpc import Failure

LABEL_PREFIX = "ferrule-backup-"
VERSION = 1
ELSEWHERE = "take a full backup; `qemu-img convert` reads any qcow2 without these checks"


@dataclasses.dataclass(frozen=True)
class Label:
    snapshot: str
    id: str
    parent_id: str | None
    block_size: int
    encrypted: bool


def _qemu_img(*words: object) -> str:
    try:
        command = ["qemu-img", *map(str, words)]
        done = subprocess.run(command, capture_output=True, errors="replace", check=False)
    except FileNotFoundError as error:
        raise Failure("backups need qemu-img and qemu-nbd; install qemu-utils") from error
    if done.returncode:
        raise Failure("; ".join(done.stderr.splitlines()) or "qemu-img was killed; try again")
    return done.stdout


def create(path: str, size: int, earlier: str | None) -> None:
    """The backing file's name is relative, so that a folder of backups can move."""
    os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
    backing = []
    if earlier:
        name = os.path.relpath(earlier, os.path.dirname(path))
        backing = ["-u", "-F", "qcow2", "-b", "./" * (":" in name) + name]  # or it is a protocol
    options = f"compat=1.1,cluster_size={copier.CLUSTER}"
    _qemu_img("create", "-q", "-f", "qcow2", "-o", options, *backing, path, size)


def open_to_write(title: str, path: str) -> copier.Export:
    return copier.Export(title, ["-f", "qcow2", "--discard=unmap", "--detect-zeroes=unmap", path])


def open_to_read(path: str) -> copier.Export:
    return copier.Export(path, ["-f", "qcow2", "--read-only", path])


def seal(path: str, label: Label) -> None:
    """Makes the file a backup."""
    name = f"{LABEL_PREFIX}{VERSION} {json.dumps(dataclasses.asdict(label))}"
    _qemu_img("bitmap", "--add", "-f", "qcow2", path, name)
    try:
        _examine(path)  # qemu-img stores the bitmap as it exits, and succeeds even if that fails
    except Failure as error:
        raise Failure(f"{path} could not be completed; check its file system's space") from error


def _is_written_to(path: str, bitmap: str) -> bool:
    alone = {"driver": "qcow2", "backing": None, "file": {"driver": "file", "filename": path}}
    arguments = [
        "--read-only",
        f"--bitmap={bitmap}",
        f"json:{json.dumps(alone, ensure_ascii=False)}",
    ]
    with copier.Export(path, arguments, copier.BITMAP + bitmap) as image:
        return any(image.clusters(0, image.size, copier.DIRTY, copier.DIRTY))


def _examine(path: str) -> tuple[Label, str | None]:
    """Its label, and its backing file."""
    info = json.loads(_qemu_img("info", "--output=json", "-f", "qcow2", path))
    details = info["format-specific"]["data"]
    labels = [one for one in details.get("bitmaps", ()) if one["name"].startswith(LABEL_PREFIX)]
    if len(labels) != 1 or "data-file" in details:
        raise Failure(f"{path} is not a finished backup of Ferrule's; {ELSEWHERE}")
    version, _, fields = labels[0]["name"].removeprefix(LABEL_PREFIX).partition(" ")
    if version != str(VERSION):
        raise Failure(f"{path} is a backup of version {version}; use the Ferrule that wrote it")
    try:
        label = Label(**json.loads(fields))
    except (ValueError, TypeError) as error:
        raise Failure(f"{path}: its label is damaged; {ELSEWHERE}") from error
    if labels[0]["flags"] != ["auto"] or _is_written_to(path, labels[0]["name"]):
        raise Failure(f"{path} has been written to since the backup; {ELSEWHERE}")
    return label, info.get("full-backing-filename")


def check(path: str) -> Label:
    """Its label, if it and every file under it are still the backups that they were."""
    top, backing = _examine(path)
    label, seen = top, {top.id}
    while label.parent_id or backing:
        if not backing or not os.path.isabs(backing) or not os.path.exists(backing):
            raise Failure(f"{path}: its backing file {backing or ''} is missing; put that back")
        parent, lower = _examine(backing)
        if parent.id != label.parent_id or parent.id in seen:
            raise Failure(f"{backing} is not the backup that {path} was made on; put that back")
        seen.add(parent.id)
        label, path, backing = parent, backing, lower
    return top
