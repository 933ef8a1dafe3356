"""Rate limits of disks, and of groups of them."""

from collections.abc import Callable

from ferrule_ctl import disks, text
from ferrule_ctl.command import Commands, Run, number
from ferrule_ctl.rpc import Json


def given_rates(run: Run) -> Json:
    given = {key: getattr(run, name) for name, key in disks.LIMITS.items()}
    return {key: rate for key, rate in given.items() if rate is not None}


def limit(run: Run) -> None:
    params = dict.fromkeys(disks.LIMITS.values(), 0) | {"group": ""} if run.clear else {}
    params |= given_rates(run) | ({} if run.group is None else {"group": run.group})
    if params:
        run.client.call("bdev_set_qos_limit", name=disks.bdev_of(run.client, run.disk), **params)
    run.show_disks([run.disk])


def limit_group(run: Run) -> None:
    method = "ferrule_qos_group_delete" if run.delete else "ferrule_qos_group_set"
    run.client.call(method, group=run.group, **given_rates(run))
    if run.json:
        print("true")


def declare(command: Commands) -> None:
    option: Callable[..., object]

    def rate_options() -> None:
        option("--iops", type=number(int, 0, 1 << 31), metavar="N", help="rounded up to thousands")
        rate: Json = {"type": number(text.parse_mib, 0, 1 << 31), "metavar": "SIZE"}
        option("--bandwidth", **rate, help="read and written a second, such as 200M")
        option("--read-bandwidth", **rate, help="read a second")
        option("--write-bandwidth", **rate, help="written a second")

    option = command("limit", limit, "limit a disk's rates; 0 lifts a limit")
    option("disk", metavar="DISK", help="its name")
    rate_options()
    option("--group", help="also share the limits of this group; '' leaves it")
    option("--clear", action="store_true", help="first lift all its limits, and leave its group")

    option = command("group", limit_group, "set limits that several disks share; 0 lifts one")
    option("group", metavar="GROUP", help="its name")
    rate_options()
    option("--delete", action="store_true", help="delete a group that has no disks")
