"""Serves disks at URLs, beside their vhost sockets or in place of them."""

import os
import re
import urllib.parse

from ferrule_ctl import disks
from ferrule_ctl.command import Commands, Run

SOCKET_PATH = re.compile(r"(?<=[?&]socket=)(?!/|%2f)(?:\./)?", re.IGNORECASE)


def resolve(text: str) -> str:
    """Makes the paths in URL[,OPTION...] absolute, for a server that runs elsewhere."""
    directory = urllib.parse.quote(os.fsencode(os.path.join(os.getcwd(), "")))
    return SOCKET_PATH.sub(directory, disks.resolve_source(text) if "://" in text else text, 1)


def export(run: Run) -> None:
    report = run.client.call("ferrule_export_add", disk=run.disk, url=resolve(run.url))
    run.show(report, lambda _: "\n".join(report["urls"]))


def unexport(run: Run) -> None:
    url = {} if run.url is None else {"url": resolve(run.url)}
    run.client.call("ferrule_export_remove", disk=run.disk, force=run.force, **url)
    if run.json:
        print("true")


def admit(run: Run) -> None:
    run.client.call("nvmf_subsystem_add_host", nqn=run.subsystem, host=run.host)
    if run.json:
        print("true")


def declare(command: Commands) -> None:
    option = command("export", export, "serve a disk to other programs or hosts; prints the URL")
    option("disk", metavar="DISK", help="its name, or any bdev's")
    option("url", metavar="URL[,OPTION...]", help="as for --export: see `ferrule --help`")

    option = command("admit", admit, "let one more host connect to an NVMe-oF export, with no key")
    option("subsystem", metavar="NQN", help="the end of the export's URL")
    option("host", metavar="HOST", help="its NQN, as in its /etc/nvme/hostnqn")

    option = command("unexport", unexport, "end exports of a disk; its vhost socket stays")
    option("disk", metavar="DISK", help="its name")
    option("url", nargs="?", metavar="URL", help="as `list` shows it; default: all")
    option("--force", action="store_true", help="cut off the clients that are connected")
