"""Says in plain words what holds a disk back, from a report of activity.py."""

import re
import shlex
from collections.abc import Iterator

from ferrule_ctl import rates, text
from ferrule_ctl.rpc import Json

NOTABLE_SHARE = 0.1  # of the requests' time
BUSY_SHARE = 0.9  # of a reactor's
PATH_STATES = {
    "enabled": "connected",
    "reconnect_is_delayed": "down, and will be tried again",
    "resetting": "connecting",
    "deleting": "being removed",
}


def path_error(path: Json) -> str:
    """Without the address that the server puts first."""
    return re.sub(r"^nvme .*?: ", "", path.get("last_error") or "")


def path_text(path: Json) -> str:
    state = PATH_STATES.get(path["state"], path["state"])
    detail = ", ".join(path["ana"]) if path["state"] == "enabled" else path_error(path)
    return f"{path['uri']} is {state}" + f" ({detail})" * bool(detail)


def _is_usable(path: Json) -> bool:
    return path["state"] == "enabled" and (
        not path["ana"] or any("optimized" in state for state in path["ana"])
    )


def _limits(disk: Json) -> Iterator[str]:
    for depth, layer in enumerate(disk["stack"]):
        owner = f"the limit of bdev {layer['bdev']} under it" if depth else "its limit"
        if layer["limits"]:
            spent = ", whose burst is used up" if layer["burst_seconds_left"] == 0 else ""
            yield f"{owner} ({rates.render(layer['limits'])}){spent}"
        if (group := layer["group"]) and group["limits"]:
            yield f"the limit of group {group['name']} ({rates.render(group['limits'])})"


def _limit_remedy(disk: Json) -> str:
    commands = []
    for depth, layer in enumerate(disk["stack"]):
        if layer["limits"]:
            commands.append(["limit", layer["bdev"] if depth else disk["name"]])
        if layer["group"] and layer["group"]["limits"]:
            commands.append(["group", layer["group"]["name"]])
    return " or ".join(f"`ferrulectl {shlex.join(words)}`" for words in commands)


def _path_cause(paths: list[Json], lead: str | None) -> str | None:
    down = ", and ".join(path_text(path) for path in paths if not _is_usable(path))
    if not any(map(_is_usable, paths)) and paths:
        lead = f"{lead} one" if lead else "its storage is out of reach"
        return f"no path: {lead}: {down}; check the target and the network to it"
    if not lead:
        return None
    cause = f"no path: {lead} one: {down or 'it is back now'}"
    if hold_ms := max((path["write_hold_ms"] or 0 for path in paths), default=0):
        cause += "; writes that were unanswered when a path or a server was lost are held for up "
        cause += f"to {text.duration(hold_ms * 1e6)}, and then go on by themselves"
    return cause


def _waits(disk: Json, paths: list[Json]) -> Iterator[str]:
    shares = disk["waits"] or {}

    def spent(cause: str) -> str | None:
        share = shares.get(cause, 0)
        return (
            f"its requests spend {share:.0%} of their time waiting for"
            if share >= NOTABLE_SHARE
            else None
        )

    if lead := spent("limit"):
        limits = " or ".join(_limits(disk))
        rest = f"{limits}; {_limit_remedy(disk)} changes that" if limits else "a limit, now lifted"
        yield f"throttled: {lead} {rest}"
    if lead := spent("space"):
        cause = f": {disk['cause']}; {disk['remedy']}" if disk["health"] == "full" else ""
        yield f"out of space: {lead} room{cause}"
    own = [path for path in paths if path["uri"] in disk["stack"][-1]["paths"]]
    if lost := _path_cause(own, spent("path")):
        yield lost


def holding_back(disk: Json, report: Json) -> list[str]:
    """Each starts with a word or two that name the cause."""
    if disk["storage_state"] not in ("up", None) or not disk["stack"]:
        cause = disk["cause"] or "`ferrulectl doctor` says why"
        return [f"no storage: a guest's requests wait until it is there: {cause}"]
    found = list(_waits(disk, report["paths"]))
    shares = disk["waits"] or {}
    is_told = disk["health"] == "full" and shares.get("space", 0) >= NOTABLE_SHARE
    if disk["health"] not in ("ok", None) and not is_told:
        found.append(f"{disk['health']}: {disk['cause']}; {disk['remedy']}")
    if not found and disk["is_stuck"]:
        count = f"{disk['in_flight']} request{'s' * (disk['in_flight'] > 1)}"
        found.append(
            f"no answer: its storage has {count}, and has answered none in the last "
            f"{text.duration(report['seconds'] * 1e9)}"
        )
    found += [
        f"busy core: the reactor on core {reactor['core']} is {reactor['busy']:.0%} busy; "
        "give the server more cores with -m"
        for reactor in report["reactors"]
        if reactor["busy"] >= BUSY_SHARE and reactor["core"] in disk["cores"] and disk["waits"]
    ]
    return found


def verdict(disk: Json) -> list[str]:
    """Likewise, but it also has words for a disk that nothing holds back."""
    if disk["causes"]:
        return list(disk["causes"])
    if not disk["mean_latency_ns"]:
        return ["idle: no request has ended"]
    return [
        "not held back: no limit, lack of space or lost path delays it; "
        f"its storage takes {text.duration(disk['mean_latency_ns'])} for a request, "
        f"at a mean depth of {disk['mean_depth']:.1f}"
    ]
