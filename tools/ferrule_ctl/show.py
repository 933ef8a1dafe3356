"""One disk's whole story, from its guest to its storage."""

import contextlib
import pwd
import time
from collections.abc import Iterator
from pathlib import Path

from ferrule_ctl import activity, causes, disks, rates, text
from ferrule_ctl.command import SECONDS, Commands, Run
from ferrule_ctl.rpc import Client, Json, Refused

MODULES = {
    "aio": "file, through libaio",
    "uring": "file, through io_uring",
    "lvol": "volume",
    "luks": "LUKS encryption",
    "crypto": "encryption",
    "malloc": "RAM",
    "nvme": "NVMe namespace",
    "rbd": "Ceph image",
    "split": "part of a split",
    "error_disk": "error injection",
}

# ---- Finding out ----


def guest_name(words: list[str]) -> str | None:
    """From QEMU's -name, which libvirt gives as guest=NAME,debug-threads=on."""
    if "-name" not in words[:-1]:
        return None
    fields = disks.FIELD.findall(words[words.index("-name") + 1])
    names = [field for field in fields if field.startswith("guest=") or "=" not in field]
    return names[0].removeprefix("guest=").replace(",,", ",") if names else None


def process(pid: int | None) -> Json:
    """All but the pid are None if it cannot be seen from here."""
    found: Json = {"pid": pid or None, "program": None, "name": None, "user": None}
    folder = Path(f"/proc/{pid}")
    with contextlib.suppress(OSError, KeyError, IndexError):
        words = (folder / "cmdline").read_text(errors="replace").split("\0")[:-1]
        found["program"], found["name"] = Path(words[0]).name, guest_name(words)
        found["user"] = str(uid := folder.stat().st_uid)
        found["user"] = pwd.getpwuid(uid).pw_name
    return found


def recent_errors(client: Client, stack: list[Json]) -> Json:
    """The disk's own failed requests, and the troubles of its storage."""
    with contextlib.suppress(Refused, IndexError):
        return dict(client.call("ferrule_get_errors", name=stack[0]["bdev"]))
    return {"requests": [], "troubles": []}


def gather(client: Client, name: str, interval: float) -> Json:
    old = activity.take(client, [name])
    time.sleep(interval)
    new = activity.take(client, [name])
    report = activity.compare(client, old, new)
    [disk], [rates_now] = new.disks, report["disks"]
    session, stack = disk.pop("session"), disk["stack"]
    health = disks.health(client)
    controllers = [one for one in client.call("vhost_get_controllers") if one["ctrlr"] == name]
    for layer in stack:
        layer["space"] = health.get(layer["bdev"], {}).get("space")
        layer["is_storage"] = health.get(layer["bdev"], {}).get("storage") == layer["bdev"]
    return disk | {
        "verdict": causes.verdict(rates_now),
        "guest": process(session.get("pid")) if session else None,
        "queues": session.get("queues", []),
        "reactors": [one for one in report["reactors"] if one["core"] in disk["cores"]],
        "paths": [path for path in report["paths"] if stack and path["uri"] in stack[-1]["paths"]],
        "move": next(
            (
                one
                for one in disks.list_if_known(client, "ferrule_get_moves")
                if one["name"] == name
            ),
            None,
        ),
        "coalescing_us": controllers[0]["delay_base_us"] if controllers else 0,
        "seconds": report["seconds"],
        "activity": {key: value for key, value in rates_now.items() if key not in activity.FACTS},
        "recent_errors": recent_errors(client, stack),
    }


# ---- Telling ----


def _time(milliseconds: int) -> str:
    for unit, seconds in ("d", 86400), ("h", 3600), ("min", 60):
        if milliseconds >= 2000 * seconds:
            return f"{milliseconds // (1000 * seconds)} {unit}"
    return f"{milliseconds // 1000} s"


def _disk(story: Json) -> Iterator[str]:
    words = [story["name"], "read-only" if story["read_only"] else "writable"]
    if story["size"] is not None:
        words.append(f"{text.size(story['size'])} in blocks of {story['block_size']}")
    yield ", ".join(words + [f"serial {story['serial']}"] * bool(story["serial"]))


def _guest(story: Json) -> Iterator[str]:
    if not (guest := story["guest"]):
        yield "none is connected"
    elif not guest["pid"]:
        yield "connected; the server cannot see its process"
    else:
        details = [
            f"pid {guest['pid']}",
            guest["program"],
            guest["user"] and f"user {guest['user']}",
        ]
        yield ", ".join(filter(None, [guest["name"], *details]))


def _queues(story: Json) -> Iterator[str]:
    for reactor in story["reactors"]:
        queues = [queue for queue in story["queues"] if queue["core"] == reactor["core"]]
        line = f"{', '.join(str(queue['index']) for queue in queues)} on core {reactor['core']}: "
        line += f"{sum(queue['in_flight'] for queue in queues)} in flight; its reactor is "
        yield line + f"{reactor['busy']:.0%} busy, and serves {reactor['queues']} in all"
    if moves := sum(queue.get("moves", 0) for queue in story["queues"]):
        yield f"moves between cores: {moves}"
    if story["coalescing_us"]:
        yield f"interrupts are coalesced, with a delay base of {story['coalescing_us']} us"


def _polling(story: Json) -> Iterator[str]:
    if story.get("poll_mode"):
        yield story["poll_mode"]


def _stack(story: Json) -> Iterator[str]:
    if story["socket"]:
        yield f"socket {story['socket']}"
    for export in story["exports"]:
        for url in export["urls"]:
            yield f"export {url}: {export['state']}, clients: {export['clients']}"
    for layer in story["stack"]:
        kind = MODULES.get(layer["module"], layer["module"])
        source = f": {layer['source']}" if layer["source"] and not layer["paths"] else ""
        yield f"bdev {layer['bdev']}, {text.size(layer['size'])}, {kind}{source}"
    if not story["stack"] and story["source"]:
        yield f"missing: {story['source']}"
    for path in story["paths"]:
        counts = f"resets: {path['resets']}, time-outs: {path['timeouts']}"
        yield f"path {causes.path_text(path)}; {counts}"


def _move(story: Json) -> Iterator[str]:
    if move := story["move"]:
        line = (
            f"{move['state']}: {text.size(move['copied'])} of {text.size(move['size'])} is copied"
        )
        yield line + f"; {move['cause']}" * bool(move["cause"])


def _limits(story: Json) -> Iterator[str]:
    for depth, layer in enumerate(story["stack"]):
        lead = f"under it, bdev {layer['bdev']}: " if depth else ""
        if layer["limits"]:
            left = layer["burst_seconds_left"]
            burst = "" if left is None else f"; burst left: {left} s"
            yield lead + rates.render(layer["limits"]) + burst
        if group := layer["group"]:
            shared = rates.render(group["limits"]) or "none"
            yield f"{lead}shared in group {group['name']}: {shared}"


def _space(story: Json) -> Iterator[str]:
    for layer in story["stack"]:
        if layer["is_storage"] and (space := layer["space"]):
            place = (
                "its pool" if layer["module"] == "lvol" else f"the file system of {layer['source']}"
            )
            yield (
                f"{text.size(space['free'])} of {text.size(space['total'])} is free in {place}; "
                f"it may take {text.size(space['unallocated'])} more"
            )


def _activity(story: Json) -> Iterator[str]:
    now = story["activity"]
    yield (
        ", ".join(
            f"{text.count(now[f'{op}_iops'])} {op}s/s ({text.size(now[f'{op}_bytes_per_sec'])}B/s)"
            for op in ("read", "write")
        )
        + f", {now['in_flight']} in flight"
    )
    if now["mean_latency_ns"]:
        latencies = {"mean": now["mean_latency_ns"], **now["latency_ns"]}
        yield "latency: " + ", ".join(
            f"{key} {text.duration(ns)}" for key, ns in latencies.items() if ns
        )
    if now["waits"]:
        yield "time: " + ", ".join(f"{cause} {share:.0%}" for cause, share in now["waits"].items())


def _errors(story: Json) -> Iterator[str]:
    errors = story["recent_errors"]
    if total := story["activity"]["errors"]:
        yield f"failed requests: {total}"
    for one in errors["requests"]:
        place = f" of {text.size(one['length'])} at byte {one['offset']}" if one["length"] else ""
        yield f"{_time(one['age_ms'])} ago: {one['op']}{place}: {one['error']}"
    for one in errors["troubles"]:
        began, ended = one["began_ms_ago"], one.get("ended_ms_ago")
        lasted = "ever since" if ended is None else f"for {_time(began - ended)}"
        yield f"{_time(began)} ago: its storage was {one['state']}, {lasted}"
    for path in story["paths"]:
        if path["last_error"]:
            yield f"last on {path['uri']}: {causes.path_error(path)}"


def render(story: Json) -> str:
    sections = {
        "Verdict": story["verdict"],
        "Disk": _disk(story),
        "Guest": _guest(story),
        "Queues": _queues(story),
        "Polling": _polling(story),
        "Stack": _stack(story),
        "Move": _move(story),
        "Limits": list(_limits(story)) or ["none"],
        "Space": _space(story),
        "Now": _activity(story),
        "Errors": list(_errors(story)) or ["none"],
    }
    return "\n".join(
        f"{'' if number else head:9}{text.printable(line)}"
        for head, lines in sections.items()
        for number, line in enumerate(lines)
    )


def show(run: Run) -> None:
    run.show(gather(run.client, run.disk, run.interval), render)


def declare(command: Commands) -> None:
    option = command("show", show, "tell one disk's whole story, and what slows it")
    option("disk", metavar="DISK", help="its name")
    option("--interval", **SECONDS, default=1.0, help="how long to watch it (1)")
