"""The commands for pools and their volumes."""

import contextlib
import os
from collections.abc import Iterator

from ferrule_ctl import disks, progress, text
from ferrule_ctl.command import Commands, Run, complain, number
from ferrule_ctl.rpc import Failure, Json, Misuse, Refused

SCHEME = "pool://"


def render_pools(pools: list[Json]) -> str:
    sizes = ("size", "used", "reserved", "free", "provisioned")

    def row(pool: Json) -> list[object]:
        amounts = (text.size(pool.get(key)) for key in sizes)
        counts = pool.get("volumes"), pool.get("snapshots")
        return [pool["name"], pool["state"], *amounts, *counts, pool["source"]]

    numbers = (f">{key.upper()}" for key in (*sizes, "volumes", "snapshots"))
    table = text.table(["POOL", "STATE", *numbers, "SOURCE"], map(row, pools))
    troubles = [text.printable(f"{one['name']}: {one['cause']}") for one in pools if one["cause"]]
    return "\n".join([table, *[""] * bool(troubles), *troubles])


def show_pools(run: Run, names: list[str]) -> None:
    pools = {pool["name"]: pool for pool in run.client.call("ferrule_get_pools")}
    if missing := [name for name in names if name not in pools]:
        raise Failure(f"there is no pool named {missing[0]}; `ferrulectl pool list` shows them")
    run.show([pools[name] for name in names or sorted(pools)], render_pools)


def place(spec: str) -> Json:
    """The parameters for NAME=SOURCE, or for NAME=bdev:BDEV."""
    name, _, source = spec.partition("=")
    if not source:
        raise Misuse(f'"{spec}" has no source; write NAME=SOURCE, such as fast=/dev/nvme0n1')
    if source.startswith("bdev:"):
        return {"name": name, "bdev": source.removeprefix("bdev:")}
    return {"name": name, "source": disks.resolve_source(source)}


@contextlib.contextmanager
def new_file(run: Run, source: str) -> Iterator[None]:
    """The server makes it, and so owns it. A refusal removes it again."""
    if not source.startswith("/"):
        raise Misuse(f"{run.spec}: --size makes a file; give a path, or leave it out")
    path = disks.FIELD.findall(source)[0].replace(",,", ",")
    if not run.client.call("ferrule_image_create", filename=path, size=run.size * text.MIB):
        raise Failure(f"{path} exists; leave out --size to use it as it is")
    try:
        yield
    except Refused:
        os.unlink(path)
        raise


def create(run: Run) -> None:
    params = place(run.spec)
    with new_file(run, params.get("source", "")) if run.size else contextlib.nullcontext():
        run.client.call("ferrule_pool_create", **params, force=run.force)
    show_pools(run, [params["name"]])


def open_pool(run: Run) -> None:
    run.client.call("ferrule_pool_open", **place(run.spec), take_over=run.take_over)
    show_pools(run, [place(run.spec)["name"]])


def take_over(run: Run) -> None:
    run.client.call("ferrule_pool_take_over", name=run.pool)
    print("true" if run.json else "It opens within seconds; see `ferrulectl pool list`.")


def close(run: Run) -> None:
    run.client.call("ferrule_pool_close", name=run.pool)
    if run.json:
        print("true")


def destroy_pool(run: Run) -> None:
    run.client.call("ferrule_pool_destroy", name=run.pool, force=run.force)
    if run.json:
        print("true")


def grow(run: Run) -> None:
    size = {} if run.size is None else {"size": run.size}
    run.client.call("ferrule_pool_grow", name=run.pool, **size)
    show_pools(run, [run.pool])


def check(run: Run) -> None:
    def render(found: Json) -> str:
        return text.printable(
            f"pool {found['name']} is sound: {found['volumes']} volumes and "
            f"{found['snapshots']} snapshots hold {text.size(found['used'])}"
        )

    params = place(run.spec) if "=" in run.spec else {"name": run.spec}
    run.show(run.client.call("ferrule_pool_check", **params), render)


def render_volumes(volumes: list[Json]) -> str:
    def row(one: Json) -> list[object]:
        kind = "snapshot" if one["snapshot"] else "reserved" if one["reserved"] else "thin"
        sizes = text.size(one["size"]), text.size(one["used"])
        return [f"{one['pool']}/{one['name']}", kind, *sizes, one["bdev"], one["base"]]

    return text.table(["VOLUME", "KIND", ">SIZE", ">USED", "OPEN AS", "BASE"], map(row, volumes))


def list_volumes(run: Run) -> None:
    params = {"pool": run.pool} if run.pool else {}
    run.show(run.client.call("ferrule_get_volumes", **params), render_volumes)


def fetch_volume(run: Run, name: str) -> list[Json]:
    """POOL/VOLUME and the snapshots that are named after it."""
    pool, _, volume = name.removeprefix(SCHEME).partition("/")
    return [
        one
        for one in run.client.call("ferrule_get_volumes", pool=pool)
        if volume in (one["uuid"], one["name"], one["name"].partition("@")[0])
    ]


def destroy(run: Run) -> None:
    run.client.call("ferrule_volume_destroy", volume=run.volume, snapshots=run.snapshots)
    if left := fetch_volume(run, run.volume):
        complain(f"its snapshots stay: {' '.join(one['name'] for one in left)}")
    if run.json:
        print("true")


def reserve(run: Run) -> None:
    run.client.call("ferrule_volume_reserve", volume=run.volume, reserve=not run.off)
    run.show(fetch_volume(run, run.volume), render_volumes)


def rebase(run: Run) -> None:
    base = run.base.replace(",", ",,")
    if not base.startswith("bdev:"):
        base = disks.resolve_source(base)
    params = {"volume": run.volume, "base": base.replace(",,", ","), "backing": run.backing}
    run.client.call("ferrule_volume_rebase", **params)
    run.show(fetch_volume(run, run.volume), render_volumes)


def flatten(run: Run) -> None:
    bdev = disks.bdev_of(run.client, run.disk)
    name = run.client.call(f"ferrule_flatten_{'stop' if run.stop else 'start'}", name=bdev)
    waits = not (run.stop or run.no_wait)

    def look() -> Json | None:
        flattens = run.client.call("ferrule_get_flattens")
        return next((one for one in flattens if one["name"] == name), None)

    with progress.Bar(run.disk) as bar:
        while waits and (work := look()):
            if work["state"] == "failed":
                raise Failure(f"disk {run.disk}: {work['cause']} (the server keeps trying)")
            bar.update(work["done"], work["total"], work["cause"])
    volumes = [one for one in run.client.call("ferrule_get_volumes") if one["bdev"] == name]
    if waits and (not volumes or volumes[0]["base"]):
        raise Failure(f"disk {run.disk}: the flatten was stopped, and its base is still needed")
    run.show(volumes, render_volumes)


def declare_pool(command: Commands) -> None:
    spec: Json = {"metavar": "NAME=SOURCE", "help": "any source of a disk, or bdev:NAME"}
    pool: Json = {"metavar": "POOL", "help": "its name"}

    option = command("list", lambda run: show_pools(run, run.pools), "show pools and their space")
    option("pools", nargs="*", metavar="POOL", help="default: all")

    option = command("create", create, "make a pool on blank storage")
    option("spec", **spec)
    size = number(text.parse_mib, 1, 1 << 40)
    option("--size", type=size, metavar="SIZE", help="first make SOURCE, a sparse file this large")
    option("--force", action="store_true", help="destroy what the storage holds")

    option = command("open", open_pool, "open a pool that exists")
    option("spec", **spec)
    option("--take-over", action="store_true", help="from another host that no longer uses it")

    option = command("take-over", take_over, "the same, for a pool that the state file has")
    option("pool", **pool)

    command("close", close, "let go of a pool; its data stays")("pool", **pool)

    option = command("grow", grow, "have a pool take up what its storage has gained")
    option("pool", **pool)
    option("size", nargs="?", metavar="SIZE", help="first grow its file: to 2T, or by +100G")

    option = command("check", check, "verify a pool's metadata; exits with 1 if it is damaged")
    option("spec", metavar="NAME[=SOURCE]", help="with a source if the server does not have it")

    option = command("destroy", destroy_pool, "close a pool and erase it")
    option("pool", **pool)
    option("--force", action="store_true", help="although it has volumes or snapshots")


def declare(command: Commands) -> None:
    declare_pool(command.group("pool", "create, open, grow, check and list pools"))
    volume: Json = {"metavar": "POOL/VOLUME", "help": "as `ferrulectl volumes` shows it"}

    option = command("volumes", list_volumes, "show volumes and snapshots, and their space")
    option("pool", nargs="?", metavar="POOL", help="default: all")

    option = command("destroy", destroy, "delete a volume or snapshot that no disk has, for good")
    option("volume", **volume)
    option("--snapshots", action="store_true", help="delete the volume's snapshots too")

    option = command("reserve", reserve, "keep room in its pool for all of a volume")
    option("volume", **volume)
    option("--off", action="store_true", help="make it thin instead")

    option = command("flatten", flatten, "copy in what a clone reads from its base")
    option("disk", metavar="DISK", help="its name; its guest runs on")
    option("--no-wait", action="store_true", help="return at once; the server goes on")
    option("--stop", action="store_true", help="end a flatten; what it copied stays")

    option = command("rebase", rebase, "tell a clone where its base is now")
    option("volume", **volume)
    option("base", metavar="BASE", help="a copy with the same bytes, which is not checked")
    option("--backing", action="store_true", help="also read the backing files that it names")
