"""ferrulectl poll: whether the server, or a disk, polls or sleeps when it has no work."""

from ferrule_ctl import disks, text
from ferrule_ctl.command import Commands, Run
from ferrule_ctl.rpc import Client, Failure, Json

MODES = ("always", "adaptive", "never", "default")


def fetch(client: Client) -> Json:
    server = client.call("framework_get_reactors")
    if "poll_mode" not in server:
        raise Failure("the running server is of a release that has no polling modes; restart it")
    return {
        "mode": server["poll_mode"],
        "reactors": [{"core": it["lcore"], "mode": it["poll_mode"]} for it in server["reactors"]],
        "disks": [
            {"name": it["ctrlr"], "mode": it["poll_mode"], "own": it["poll"] != "default"}
            for it in client.call("vhost_get_controllers")
        ],
    }


def render(modes: Json) -> str:
    rows = [["server", modes["mode"], None]]
    rows += [[f"core {it['core']}", it["mode"], None] for it in modes["reactors"]]
    rows += [
        [f"disk {it['name']}", it["mode"], "the disk" if it["own"] else "the server"]
        for it in modes["disks"]
    ]
    return text.table(["WHAT", "POLLS", "SET FOR"], rows)


def poll(run: Run) -> None:
    if run.disks:
        for disk in disks.fetch_for_guest(run.client, run.disks):
            run.client.call("vhost_controller_set_poll_mode", ctrlr=disk["name"], mode=run.mode)
    elif run.mode:
        run.client.call("ferrule_set_poll_mode", mode=run.mode)
    run.show(fetch(run.client), render)


def declare(command: Commands) -> None:
    option = command("poll", poll, "show or set whether idle cores poll or sleep")
    about = "always, adaptive or never; default drops what was set"
    option("mode", nargs="?", type=str.lower, choices=MODES, metavar="MODE", help=about)
    option("disks", nargs="*", metavar="DISK", help="default: the server")
