"""Moves a disk to other storage."""

import time
from collections.abc import Callable

from ferrule_ctl import disks, progress, text
from ferrule_ctl.command import BYTE_RATE, SECONDS, Commands, Run, complain
from ferrule_ctl.rpc import Failure, Json, Misuse, NoServer

OUTCOMES = ("done", "failed", "cancelled")


def find(run: Run, disk: str) -> Json | None:
    return next((one for one in run.client.call("ferrule_get_moves") if one["name"] == disk), None)


def _poll(run: Run, disk: str, bar: progress.Bar) -> Json | None:
    """A move outlives its server, so this waits for the next one."""
    deadline = time.monotonic() + run.timeout
    while True:
        try:
            return find(run, disk)
        except NoServer:
            if time.monotonic() > deadline:
                raise
            vars(run).pop("client", None)
            bar.update(0, 0, "waiting for the server")


def _infer(run: Run, move: Json) -> Json:
    """The outcome of a move that ended just before a restart."""
    if move["bdev"] in disks.bdevs_under(run.client, move["name"]):
        return move | {"state": "done"}
    return move | {"state": "failed", "cause": "the server's log has the cause"}


def wait(run: Run, move: Json) -> Json:
    """Fails unless the disk moves."""
    disk = move["name"]
    try:
        with progress.Bar(disk) as bar:
            while (news := _poll(run, disk, bar)) and news["id"] == move["id"]:
                move = news
                if move["state"] in OUTCOMES:
                    break
                note = ": ".join(filter(None, [move["state"], move["cause"]]))
                bar.update(move["copied"], move["size"], None if note == "copying" else note)
            else:
                move = _infer(run, move)
    except KeyboardInterrupt:
        complain(f"the move goes on; see `ferrulectl move {disk} --watch`, or --cancel")
        raise
    if move["state"] != "done":
        raise Failure(
            f"disk {disk} stays where it was: {move['cause'] or 'the move was cancelled'}"
        )
    return move


def start(run: Run, disk: str, **params: object) -> Json:
    params["bandwidth"] = run.bandwidth or 0
    params["timeout_ms"] = round(run.stall_timeout * 1000)
    return {"name": disk, **run.client.call("ferrule_move_start", name=disk, **params)}


def render(moves: list[Json]) -> str:
    def row(move: Json) -> list[object]:
        share = f"{100 * move['copied'] // move['size']}%" if move["size"] else None
        limit = text.size(move["bandwidth"] or None)
        return [move["name"], move["state"], share, text.size(move["size"]), limit, move["cause"]]

    return text.table(["DISK", "STATE", ">COPIED", ">SIZE", ">BANDWIDTH", "CAUSE"], map(row, moves))


def list_moves(run: Run) -> None:
    run.show(run.client.call("ferrule_get_moves"), render)


def move_disk(run: Run) -> None:
    if sum(map(bool, [run.destination, run.bdev, run.watch, run.cancel])) > 1:
        raise Misuse("give only one of a destination, --bdev, --watch and --cancel")
    move: Json | None
    if run.cancel:
        run.client.call("ferrule_move_cancel", name=run.disk)
        run.show_disks([run.disk])
        return
    if run.destination:
        destination = disks.resolve_source(run.destination)
        move = start(run, run.disk, destination=destination, force=run.force)
    elif run.bdev:
        move = start(run, run.disk, bdev=run.bdev, force=run.force)
    elif run.watch or run.bandwidth is not None:
        if run.bandwidth is not None:
            run.client.call("ferrule_move_set_bandwidth", name=run.disk, bandwidth=run.bandwidth)
        move, run.detach = find(run, run.disk), not run.watch
    else:
        raise Misuse(f"disk {run.disk}: give a destination, --watch, --cancel or --bandwidth")
    if not move:
        raise Failure(f"disk {run.disk} is not being moved; `ferrulectl list` shows where it is")
    if run.detach:
        run.show(list(filter(None, [find(run, run.disk)])), render)
    else:
        wait(run, move)
        run.show_disks([run.disk])


def rate_options(option: Callable[..., object]) -> None:
    option("--bandwidth", **BYTE_RATE, help="copied a second, such as 200MB/s; 0: any")
    option(
        "--stall-timeout",
        **SECONDS,
        default=10.0,
        help="how long the destination may hold a request (10)",
    )
    option("--force", action="store_true", help="overwrite a destination that is not blank")


def declare(command: Commands) -> None:
    option = command("move", move_disk, "move a disk to other storage, also under a running guest")
    option("disk", metavar="DISK", help="its name; its socket, serial, size and limits stay")
    option("destination", nargs="?", metavar="SOURCE[,OPTION...]", help="as for --disk")
    option("--bdev", help="move to a bdev that exists, such as one with several paths")
    rate_options(option)
    option("--detach", action="store_true", help="do not wait")
    option("--watch", action="store_true", help="wait for a move that is under way")
    option("--cancel", action="store_true", help="end it, and leave the disk where it was")

    command("moves", list_moves, "show moves")
