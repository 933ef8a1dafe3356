"""Backs a disk up to a qcow2 file, from a snapshot and through an NBD export; and restores one."""

import argparse
import contextlib
import fcntl
import glob
import os
import re
import secrets
import signal
import time
import urllib.parse
from collections.abc import Iterator
from typing import BinaryIO

from ferrule_ctl import chain, copier, disks, freeze, locks, text
from ferrule_ctl.command import BYTE_RATE, Commands, Run, complain
from ferrule_ctl.rpc import Failure, Json, Misuse, Refused
from ferrule_ctl.snapshots import await_shutdown, wait_option

SERIES = "[A-Za-z0-9_-]{1,24}"
SNAPSHOT = re.compile(rf"backup\.({SERIES})\.\d{{8}}T\d{{6}}Z\.[0-9a-f]{{4}}")
USUAL_SERIES = "main"


def _undo(run: Run, method: str, **params: object) -> None:
    """On a connection of its own, since a call may have been interrupted."""
    with contextlib.suppress(Failure):
        run.connect().call(method, **params)


@contextlib.contextmanager
def _turn(run: Run, name: str) -> Iterator[tuple[str, BinaryIO]]:
    """Keeps other runs from this name on this server. Gives its key, and the file of locks."""
    socket = os.path.realpath(run.client.path)
    key = locks.digest(f"{socket} {name}")
    for ending in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) == signal.SIG_DFL:
            signal.signal(ending, signal.default_int_handler)
    with locks.open_file(run) as lock:
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, int(key, 16))
        except (BlockingIOError, PermissionError) as error:
            raise Failure(
                f"disk {name}: another backup or restore is running; wait for it"
            ) from error
        yield key, lock


@contextlib.contextmanager
def _exported(run: Run, disk: str, key: str, option: str) -> Iterator[str]:
    """Beside the RPC socket, where the server may write. One that a killed run left is replaced."""
    path = os.fsencode(f"{os.path.realpath(run.client.path)}.{key}")
    url = f"nbd+unix:///?socket={urllib.parse.quote(path, safe='/:@')}"
    with contextlib.suppress(Refused):
        run.client.call("ferrule_export_remove", disk=disk, url=url, force=True)
    try:
        run.client.call("ferrule_export_add", disk=disk, url=f"{url},{option}")
        yield url
    finally:
        _undo(run, "ferrule_export_remove", disk=disk, url=url, force=True)


def _remove_file(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def _sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


# ---- Backing up ----


def _series_of(snapshot: str) -> str | None:
    return match[1] if (match := SNAPSHOT.fullmatch(snapshot)) else None


def _check_unused(path: str) -> None:
    if os.path.lexists(path):
        raise Failure(f"{path} exists, and a later backup may stand on it; give a new name")


def _check_earlier(run: Run, path: str, snapshots: list[Json]) -> chain.Label:
    label = chain.check(path)
    if all((label.snapshot, label.id) != (one["name"], one["id"]) for one in snapshots):
        raise Failure(
            f"disk {run.disk} does not have the snapshot of {run.since}; give the latest backup "
            "of this disk, or leave out --since"
        )
    return label


def _choose_partial(folder: str, key: str) -> str:
    """Removes those that killed runs left. Other hosts may share the folder, and the key."""
    prefix = os.path.join(folder, f"ferrule-{locks.digest(f'{os.uname().nodename} {key}')}-")
    for stale in glob.glob(f"{glob.escape(prefix)}*.partial"):
        _remove_file(stale)
    return f"{prefix}{secrets.token_hex(4)}.partial"


def _write(run: Run, url: str, partial: str, since: str | None, earlier: str | None) -> int:
    with contextlib.ExitStack() as stack:
        title = f"disk {run.disk}"
        source = stack.enter_context(copier.Export(title, url))
        ranges: Iterator[copier.Range] = iter([(0, source.size)])
        if since:
            changes = stack.enter_context(copier.Export(title, url, copier.BITMAP + since))
            ranges = changes.clusters(0, source.size, copier.DIRTY, copier.DIRTY)
        chain.create(partial, source.size, earlier)
        target = stack.enter_context(chain.open_to_write(run.file, partial))
        return copier.copy(source, target, ranges, not since, run.bandwidth)


def _prune(run: Run, bdev: str, series: str, snapshots: list[Json]) -> None:
    for name in (one["name"] for one in snapshots if _series_of(one["name"]) == series):
        try:
            run.connect().call("ferrule_snapshot_delete", name=bdev, snapshot=name)
        except Failure as error:
            complain(f"the backup is whole, but snapshot {name} stays until the next: {error}")


def backup(run: Run) -> None:
    folder = os.path.realpath(os.path.dirname(run.file))
    path = os.path.join(folder, os.path.basename(run.file))
    earlier = os.path.realpath(run.since) if run.since is not None else None
    if not os.access(folder + "/", os.W_OK | os.X_OK):
        raise Failure(f"{folder} is not a folder that you may write; create it, or give another")
    _check_unused(path)
    bdev = disks.bdev_of(run.client, run.disk)
    block_size, encrypted = disks.storage_format(run.client, bdev)

    with _turn(run, bdev) as (key, lock), contextlib.ExitStack() as undo:
        older = run.client.call("ferrule_snapshot_list", name=bdev)
        parent = _check_earlier(run, earlier, older) if earlier else None
        series = run.series or (parent and _series_of(parent.snapshot)) or USUAL_SERIES
        now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        name = f"backup.{series}.{now}.{secrets.token_hex(2)}"
        partial = _choose_partial(folder, key)
        undo.callback(_remove_file, partial)
        undo.callback(_undo, run, "ferrule_snapshot_delete", name=bdev, snapshot=name)

        with freeze.frozen(run.freeze, lock):
            run.client.call("ferrule_snapshot_create", names=[bdev], snapshot=name)
        listed = run.client.call("ferrule_snapshot_list", name=bdev)
        [taken] = [one for one in listed if one["name"] == name]
        with _exported(run, run.disk, key, f"snapshot={name}") as url:
            copied = _write(run, url, partial, parent.snapshot if parent else None, earlier)
        parent_id = parent.id if parent else None
        chain.seal(partial, chain.Label(name, taken["id"], parent_id, block_size, encrypted))
        _sync(partial)
        _check_unused(path)

        # The new snapshot stays before the file has its name, and the old until that is durable.
        undo.pop_all()
        os.rename(partial, path)
        _sync(folder)
        _prune(run, bdev, series, older)

    report = {"file": path, "since": earlier, "snapshot": name, "size": taken["size"]}
    kind = f"the changes to {run.disk} since {run.since}" if earlier else f"all of {run.disk}"
    line = f"{run.file}: {kind}, {text.size(copied)} of data"
    run.show(report | {"copied": copied}, lambda _: text.printable(line))


# ---- Restoring ----


def _create_image(run: Run, path: str, size: int) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as image:
        try:
            image.truncate(size)
            if os.geteuid() == 0:
                server = os.stat(run.client.path)
                os.fchown(image.fileno(), server.st_uid, server.st_gid)
        except OSError:
            os.unlink(path)
            raise
    _sync(os.path.dirname(path))


def _open_storage(
    run: Run, name: str, fields: list[str], size: int, undo: contextlib.ExitStack
) -> bool:
    """Adds a disk with no socket. Returns whether its storage is new, which `undo` then deletes."""
    address = fields[0].replace(",,", ",")
    is_volume = address.lower().startswith("pool://") and not run.force
    is_image = address.startswith("/") and not os.path.lexists(address)
    is_new = is_volume or is_image
    if not (is_new or run.force):
        raise Failure(
            f"{address} may hold data; give a new image or volume, or --force to erase it"
        )
    if is_image:
        _create_image(run, address, size)
        undo.callback(_remove_file, address)
    if is_volume and "size" not in map(disks.option_name, fields[1:]):
        fields = [*fields, f"size={size}"]
    run.client.call("ferrule_disk_add", disk=f"{name}={','.join(fields)},no-socket")
    if is_volume:
        undo.callback(_undo, run, "ferrule_volume_destroy", volume=address)
    undo.callback(_undo, run, "ferrule_disk_remove", name=name)
    return is_new


def _check_name(run: Run, name: str, options: set[str]) -> None:
    if not run.replace:
        if any(disk["name"] == name for disk in disks.fetch(run.client)):
            raise Failure(f"disk {name} exists; restore under another name, or give --replace")
        return
    if kept := [one for one in options if disks.DISK_OPTION.fullmatch(one) and "luks" not in one]:
        raise Misuse(f"disk {name}: with --replace its socket stays; leave out {min(kept)}")
    if run.wait:
        await_shutdown(run, name)
    if disks.fetch_for_guest(run.client, [name])[0]["state"] == "connected":
        raise Failure(
            f"disk {name} has a guest connected; shut it down first, and give --wait DOMAIN"
        )


def restore(run: Run) -> None:
    """No guest can see the storage until all of it is there: only then is the disk added."""
    name, _, source = disks.resolve(run.spec).partition("=")
    if not name or not source or source.startswith(","):
        raise Misuse(f'"{run.spec}" is not NAME=SOURCE; write one such as vm0=pool://fast/vm0')
    address, *options = disks.FIELD.findall(source)
    given = set(map(disks.option_name, options))
    _check_name(run, name, given)
    label = chain.check(path := os.path.realpath(run.file))
    if label.encrypted and not given & {"luks-key", "no-socket"}:
        raise Failure(f"{run.file} is encrypted; add ,luks-key=FILE to the source")
    if "luks-key" in given and not label.encrypted:
        raise Failure(f"{run.file} is not encrypted; leave out luks-key")
    if "base" in given or address.lower().startswith(("ram:", "null:")):
        raise Failure(f"{source} cannot take a restore; give lasting storage, with no base")
    is_volume = address.lower().startswith("pool://")
    takes_block_size = address.startswith("/") or (is_volume and not run.force)
    if label.block_size != 512 and takes_block_size and "block-size" not in given:
        options.append(f"block-size={label.block_size}")
    if address.startswith("/") and "raw" not in given:
        options.append("raw")

    interim = f"{name}~restore"
    storage = [
        address,
        *(one for one in options if not disks.DISK_OPTION.fullmatch(disks.option_name(one))),
    ]
    with (
        _turn(run, name) as (key, _),
        chain.open_to_read(path) as image,
        contextlib.ExitStack() as undo,
    ):
        is_new = _open_storage(run, interim, storage, image.size, undo)
        with (
            _exported(run, interim, key, "writable") as url,
            copier.Export(f"disk {name}", url) as disk,
        ):
            if disk.size < image.size:
                raise Failure(f"{address} is too small; the backup has {image.size} bytes")
            found, _ = disks.storage_format(run.client, interim)
            if found != label.block_size and "block-size" not in given:
                raise Failure(
                    f"{address} has blocks of {found} bytes, and the backup's disk had "
                    f"{label.block_size}; restore it elsewhere, and then move it here"
                )
            if not is_new:
                disk.zero_from(image.size)
            copier.copy(image, disk, [(0, image.size)], is_new, run.bandwidth)
        run.client.call("ferrule_disk_remove", name=interim)
        undo.pop_all()
    for_creating = disks.NEW_VOLUME_OPTIONS if is_volume else ()
    kept = ",".join(
        [address, *(one for one in options if disks.option_name(one) not in for_creating)]
    )
    try:
        if run.replace:
            run.client.call("ferrule_disk_replace", name=name, source=kept)
        else:
            run.client.call("ferrule_disk_add", disk=f"{name}={kept}")
    except Failure as error:
        command = "replace" if run.replace else "add"
        raise Failure(
            f"{address} is restored, but `ferrulectl {command}` must serve it: {error}"
        ) from error
    run.show_disks([name])


def _series(word: str) -> str:
    if not re.fullmatch(SERIES, word):
        raise argparse.ArgumentTypeError("give 1 to 24 letters, digits, - and _")
    return word


def declare(command: Commands) -> None:
    option = command("backup", backup, "back a disk up to a qcow2 file, also under its guest")
    option("disk", metavar="DISK", help="in a pool, or on Ceph")
    option("file", metavar="FILE.qcow2", help="a new file")
    option("--since", metavar="EARLIER.qcow2", help="write only what changed since that backup")
    option("--freeze", metavar="DOMAIN", help="have libvirt freeze that guest for the snapshot")
    option("--series", type=_series, metavar="NAME", help="keep it apart from other backups")
    option("--bandwidth", **BYTE_RATE, help="read a second at most, such as 200MB/s")

    option = command("restore", restore, "make a new disk of a backup")
    option("file", metavar="FILE.qcow2", help="a full backup, or an incremental one")
    option("spec", metavar="NAME=SOURCE[,OPTION...]", help="as for add; an image or volume is made")
    option("--replace", action="store_true", help="in place of disk NAME's storage, which is kept")
    wait_option(option)
    option("--force", action="store_true", help="overwrite storage that exists")
    option("--bandwidth", **BYTE_RATE, help="written a second at most")
