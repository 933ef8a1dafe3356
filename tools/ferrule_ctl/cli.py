"""Operates a running Ferrule server."""

import argparse
import contextlib
import json
import shlex
import signal
import sys
from collections.abc import Callable

from ferrule_ctl import (
    VERSION,
    backups,
    bdevs,
    disks,
    doctor,
    evacuate,
    exports,
    guest,
    limits,
    luks,
    move,
    poll,
    pools,
    qemu,
    rpc,
    show,
    snapshots,
    text,
    top,
)
from ferrule_ctl.command import SECONDS, Commands, Run, complain, number
from ferrule_ctl.rpc import Failure, Json, Misuse


def list_disks(run: Run) -> None:
    run.show(
        disks.fetch(run.client, run.disks), lambda found: disks.render(found, with_free_space=True)
    )


def add(run: Run) -> None:
    if "=" not in run.spec:
        raise Misuse(f'"{run.spec}" has no name; write NAME=SOURCE, such as vm0=disk.img')
    run.show_disks([run.client.call("ferrule_disk_add", disk=disks.resolve(run.spec))["name"]])


def remove(run: Run) -> None:
    run.client.call("ferrule_disk_remove", name=run.disk)
    if run.json:
        print("true")


def replace(run: Run) -> None:
    source = disks.resolve_source(run.source)
    run.client.call("ferrule_disk_replace", name=run.disk, source=source, force=run.force)
    run.show_disks([run.disk])


def accept(run: Run) -> None:
    run.client.call("ferrule_disk_accept", name=run.disk)
    run.show_disks([run.disk])


def resize(run: Run) -> None:
    size = {} if run.size is None else {"size": run.size}
    run.client.call("ferrule_disk_resize", name=disks.bdev_of(run.client, run.disk), **size)
    run.show_disks([run.disk])


def qemu_arguments(run: Run) -> None:
    chosen = disks.fetch_for_guest(run.client, run.disks)
    if not (version := run.qemu_version or qemu.installed_version()):
        complain(qemu.UNKNOWN)
    run.show(guest.qemu_arguments(chosen, run.memory, run.queues, version), shlex.join)
    warn_of_balloons(chosen)


def warn_of_balloons(chosen: list[Json]) -> None:
    for disk in chosen:
        if disk["pins_guest_memory"]:
            complain(
                f"disk {disk['name']} may pin the guest's memory; give the guest no balloon "
                "(in libvirt, <memballoon model='none'/>), or add the disk with ,copy"
            )


def xml(run: Run) -> None:
    chosen = disks.fetch_for_guest(run.client, run.disks)
    target = run.target or ("vda" if run.domain else "vdb")
    elements = guest.disk_elements(chosen, target, run.queues)
    if run.domain:
        # One disk of the server that pins is enough, since it could be plugged in later.
        balloon = not any(disk["pins_guest_memory"] for disk in disks.fetch(run.client))
        elements = [guest.domain(run.domain, elements, run.memory, run.cpus, balloon)]
    else:
        warn_of_balloons(chosen)
        complain(
            "if you hot-plug this: libvirt 9.0 drops <reconnect>, and the disk then hangs if the "
            "server is stopped and started; follow with `virsh managedsave` and `virsh start`"
        )
    run.show("\n".join(map(guest.xml, elements)), str)


def raw_params(run: Run) -> Json:
    """KEY=VALUE is JSON, unless the method takes a string there."""
    methods = run.client.call("rpc_describe_methods") if any("=" in w for w in run.params) else []
    described: list[Json] = next(
        (one["params"] for one in methods if one["name"] == run.method), []
    )
    strings = {one["name"] for one in described if one["type"] == "string"}
    params: Json = {}
    for word in run.params:
        key, equals, value = word.partition("=")
        if word == "-" or word.lstrip().startswith("{"):
            try:
                params |= dict(**json.loads(sys.stdin.buffer.read() if word == "-" else word))
            except (ValueError, TypeError, RecursionError) as error:
                raise Failure(f"the parameters are not a JSON object: {error}") from error
        elif equals:
            params[key] = value
            with contextlib.suppress(ValueError, RecursionError):
                params[key] = value if key in strings else json.loads(value)
        else:
            raise Misuse(f'"{word}" is not a parameter; write KEY=VALUE, or a JSON object')
    return params


def raw_call(run: Run) -> None:
    def render(methods: list[Json]) -> str:
        rows = sorted([one["name"], one["help"].partition(". ")[0].rstrip(".")] for one in methods)
        return text.table(["METHOD", "DOES"], rows)

    if run.method is None:
        run.show(run.client.call("rpc_describe_methods"), render)
    else:
        params = raw_params(run)
        print(json.dumps(run.client.call(run.method, **params), indent=2))


def make_parser() -> argparse.ArgumentParser:
    common = argparse.ArgumentParser(add_help=False, argument_default=argparse.SUPPRESS)
    option: Callable[..., object]  # adds one to the command at hand
    option = common.add_argument_group("options of every command").add_argument
    usual = ", or ".join(rpc.USUAL_SOCKETS)
    option("-r", "--rpc-socket", metavar="PATH", help=f"default: $FERRULE_RPC_SOCKET, or {usual}")
    option("--timeout", **SECONDS, help=f"for each answer ({Run.timeout:g})")
    option("--json", action="store_true", help="print JSON")

    parser = argparse.ArgumentParser("ferrulectl", description=__doc__, parents=[common])
    parser.add_argument("--version", action="version", version=f"ferrulectl {VERSION}")
    command = Commands(parser, common)

    def guest_options() -> None:
        option("disks", nargs="+", metavar="DISK", help="a disk's name")
        memory = number(text.parse_mib, 1, 1 << 31)
        option("--memory", type=memory, default=1024, metavar="SIZE", help="the guest's (1G)")
        option("--queues", type=number(int, 1, 256), metavar="N", help="default: one a vCPU")

    option = command("list", list_disks, "show disks")
    option("disks", nargs="*", metavar="DISK", help="default: all")

    option = command("add", add, "serve a disk")
    option("spec", metavar="NAME=SOURCE[,OPTION...]", help="as for --disk: see `ferrule --help`")

    option = command("remove", remove, "stop serving a disk that no guest uses; its image stays")
    option("disk", metavar="DISK", help="its name")

    option = command("replace", replace, "put other storage behind a disk that has no guest")
    option("disk", metavar="DISK", help="its name; its socket, serial and limits stay")
    option("source", metavar="SOURCE[,OPTION...]", help="as for --disk; the old storage is let go")
    option("--force", action="store_true", help="its guest from before a restart will not return")

    option = command("resize", resize, "grow a disk, also under a running guest")
    option("disk", metavar="DISK", help="its name")
    option("size", nargs="?", metavar="SIZE", help="20G, or +1G; default: the file's or device's")

    option = command("accept", accept, "give a guest that waits the image now at its disk's path")
    option("disk", metavar="DISK", help="its name; be sure that the image is right for the guest")

    pools.declare(command)
    move.declare(command)
    evacuate.declare(command)
    snapshots.declare(command)
    limits.declare(command)
    poll.declare(command)
    exports.declare(command)
    luks.declare(command)
    backups.declare(command)
    show.declare(command)
    top.declare(command)
    doctor.declare(command)

    bdevs.declare(command)

    option = command("qemu", qemu_arguments, "print QEMU's arguments for disks")
    guest_options()
    option("--qemu-version", type=qemu.parse_version, metavar="X.Y", help="default: the installed")

    option = command("xml", xml, "print libvirt's XML for disks")
    guest_options()
    option("--target", metavar="DEV", help="of the first disk (vdb; vda with --domain)")
    option("--domain", metavar="NAME", help="print a whole domain of this name")
    option("--cpus", type=number(int, 1, 4096), default=2, metavar="N", help="the domain's (2)")

    option = command("rpc", raw_call, "call any method, and print its result as JSON")
    option("method", nargs="?", metavar="METHOD", help="with none, they are listed")
    option("params", nargs="*", metavar="KEY=VALUE", help="or a JSON object, or - to read one")
    return parser


def subcommands(parser: argparse.ArgumentParser) -> dict[str, argparse.ArgumentParser]:
    groups = [one for one in parser._actions if isinstance(one, argparse._SubParsersAction)]
    return groups[0].choices if groups else {}


def complete(words: list[str]) -> list[str]:
    """What the last of a command line's words may become. None leaves it to file names."""
    run = Run(timeout=2.0)
    parser, taken, waiting = make_parser(), 0, None
    for word in words[:-1]:
        flags = parser._option_string_actions
        if waiting:
            if word != "=":  # bash splits --flag=value in three
                run.rpc_socket = word if waiting.metavar == "PATH" else run.rpc_socket
                waiting = None
        elif word in flags:
            waiting = flags[word] if flags[word].nargs != 0 else None
        elif commands := subcommands(parser):
            parser = commands.get(word, parser)
        else:
            taken += 1
    if waiting:
        return []
    places = [action for action in parser._actions if not action.option_strings]
    places = places[taken:] or [place for place in places[-1:] if place.nargs in ("*", "+")]
    kind = places[0].metavar if places else None
    choices: list[str] = []
    with contextlib.suppress(Failure):
        if words[-1].startswith("-") or not kind:
            choices = list(parser._option_string_actions)
        elif kind == "COMMAND":
            choices = list(subcommands(parser))
        elif places[0].choices:
            choices = list(places[0].choices)
        elif kind == "DISK":
            choices = [disk["name"] for disk in disks.fetch(run.client)]
        elif kind == "METHOD":
            choices = run.client.call("rpc_get_methods")
    return sorted(one for one in choices if one.startswith(words[-1]) and one.isprintable())


def main() -> int:
    if sys.argv[1:2] == ["--complete"] and sys.argv[2:]:
        sys.stdout.writelines(f"{choice}\n" for choice in complete(sys.argv[2:]))
        return 0
    run = make_parser().parse_args(namespace=Run())
    try:
        run.action(run)
        sys.stdout.flush()
    except BrokenPipeError:  # as from `| head`: end as quietly as other commands do
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        signal.raise_signal(signal.SIGPIPE)
    except (Failure, OSError) as error:
        complain(str(error))
        return 2 if isinstance(error, Misuse) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0
