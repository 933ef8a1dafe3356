"""The commands that set the rate limits of disks, and of groups of them."""

from collections.abc import Callable

from ferrule_ctl import disks, rates, text
from ferrule_ctl.command import BYTE_RATE, REQUEST_RATE, Commands, Run, number
from ferrule_ctl.rpc import Client, Failure, Json, Misuse


def given_limits(run: Run) -> Json:
    given = {name: getattr(run, name) for name in rates.KEYS}
    return {name: round(value) for name, value in given.items() if value is not None}


def is_only_a_bdev(client: Client, name: str) -> bool:
    """As a pool's storage is, or the base of a split."""
    return all(disk["name"] != name for disk in disks.fetch(client)) and any(
        bdev["name"] == name for bdev in client.call("bdev_get_bdevs")
    )


def render_bdevs(bdevs: list[Json]) -> str:
    return text.table(
        ["BDEV", "LIMITS"], [[one["name"], rates.render_with_group(one)] for one in bdevs]
    )


def limit(run: Run) -> None:
    is_disk = not is_only_a_bdev(run.client, run.disk)
    name = disks.bdev_of(run.client, run.disk) if is_disk else run.disk

    def describe() -> Json:
        [bdev] = run.client.call("bdev_get_bdevs", name=name)
        return {"name": name, "limits": rates.read(bdev), "group": rates.read_group(bdev)}

    lifted = dict.fromkeys(describe()["limits"], 0) if run.clear else {}
    params = rates.params(lifted | given_limits(run))
    if run.clear or run.group is not None:
        params["group"] = run.group or ""
    if params:
        run.client.call("bdev_set_qos_limit", name=name, **params)
    if is_disk:
        run.show_disks([run.disk])
    else:
        run.show([describe()], render_bdevs)


def fetch_groups(client: Client) -> list[Json]:
    """A member that is no disk's bdev keeps its own name."""
    names = {disk["bdev"]: disk["name"] for disk in disks.fetch(client)}
    return [
        {
            "name": group["name"],
            "limits": rates.read(group),
            "disks": sorted(names.get(bdev, bdev) for bdev in group["bdevs"]),
        }
        for group in sorted(client.call("ferrule_qos_get_groups"), key=lambda one: one["name"])
    ]


def render_groups(groups: list[Json]) -> str:
    rows = [
        [group["name"], rates.render(group["limits"]) or None, " ".join(group["disks"]) or None]
        for group in groups
    ]
    return text.table(["GROUP", "LIMITS", "DISKS"], rows)


def show_groups(run: Run) -> None:
    groups = [one for one in fetch_groups(run.client) if run.group in (None, one["name"])]
    if run.group is not None and not groups:
        raise Failure(
            f"there is no group named {run.group}; `ferrulectl group` lists them, and giving a "
            "limit such as --iops 10k creates one"
        )
    run.show(groups, render_groups)


def set_group(run: Run, limits: Json) -> None:
    known = disks.list_if_known(run.client, "ferrule_qos_get_groups")
    run.client.call("ferrule_qos_group_set", group=run.group, **rates.params(limits))
    if run.json:
        print("true")
    elif disks.list_if_known(run.client, "ferrule_qos_get_groups"):
        show_groups(run)
        if all(group["name"] != run.group for group in known):
            print("\nThis group is new. `ferrulectl limit DISK --group GROUP` puts a disk in it.")


def group(run: Run) -> None:
    limits = given_limits(run)
    if run.group is None and (limits or run.delete):
        raise Misuse("name the group, as in `ferrulectl group gold --iops 10k`")
    if run.delete and limits:
        raise Misuse("--delete takes no limits; give one or the other")
    if run.delete:
        run.client.call("ferrule_qos_group_delete", group=run.group)
        if run.json:
            print("true")
    elif limits:
        set_group(run, limits)
    else:
        show_groups(run)


def declare_rates(option: Callable[..., object]) -> None:
    option("--iops", **REQUEST_RATE, help="reads and writes a second, such as 500 or 10k")
    option("--bandwidth", **BYTE_RATE, help="read and written a second, such as 200M")
    option("--read-bandwidth", **BYTE_RATE, help="read a second")
    option("--write-bandwidth", **BYTE_RATE, help="written a second")
    option("--burst-iops", **REQUEST_RATE, help="what --iops may rise to after a lull")
    option("--burst-bandwidth", **BYTE_RATE, help="what --bandwidth may rise to after a lull")
    seconds = number(text.parse_seconds, 1, 86400)
    option("--burst-seconds", type=seconds, metavar="SECONDS", help="how long it may last (60)")


def declare(command: Commands) -> None:
    option = command("limit", limit, "limit a disk's rates; 0 lifts a limit")
    option("disk", metavar="DISK", help="its name, or any bdev's")
    declare_rates(option)
    option("--group", help="also share the limits of this group; '' leaves it")
    option("--clear", action="store_true", help="first lift all its limits, and leave its group")

    option = command("group", group, "list groups of disks, or set the limits that one shares")
    option("group", nargs="?", metavar="GROUP", help="default: all; giving a limit creates it")
    declare_rates(option)
    option("--delete", action="store_true", help="delete a group that has no disks")
