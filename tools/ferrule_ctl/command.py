"""What every command of ferrulectl works with."""

import argparse
import functools
import json
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from ferrule_ctl import disks, rpc, text
from ferrule_ctl.rpc import Client, Failure, Json

Number = TypeVar("Number", int, float)


class Run(argparse.Namespace):
    """The arguments of one run, and its connection."""

    rpc_socket: str | None = None
    timeout = 120.0
    json = False

    def connect(self) -> Client:
        return Client(rpc.candidates(self.rpc_socket), self.timeout)

    @functools.cached_property
    def client(self) -> Client:
        return self.connect()

    def show(self, value: Any, render: Callable[[Any], str]) -> None:
        print(json.dumps(value, indent=2) if self.json else render(value))

    def show_disks(self, names: list[str]) -> None:
        self.show(disks.fetch(self.client, names), disks.render)


class Commands:
    """Declares commands. Completion goes by the metavars COMMAND, DISK, METHOD and PATH."""

    def __init__(self, parser: argparse.ArgumentParser, common: argparse.ArgumentParser) -> None:
        self.common = common
        self.choices = parser.add_subparsers(metavar="COMMAND", required=True)

    def parser(self, name: str, about: str) -> argparse.ArgumentParser:
        return self.choices.add_parser(name, help=about, description=about, parents=[self.common])

    def __call__(
        self, name: str, action: Callable[[Run], None], about: str
    ) -> Callable[..., object]:
        """Returns what adds an argument to the new command."""
        parser = self.parser(name, about)
        parser.set_defaults(action=action)
        return parser.add_argument

    def group(self, name: str, about: str) -> "Commands":
        """For commands of two words."""
        return Commands(self.parser(name, about), self.common)


def number(kind: Callable[[str], Number], low: float, high: float) -> Callable[[str], Number]:
    def parse(word: str) -> Number:
        try:
            if low <= (value := kind(word)) <= high:
                return value
        except Failure as error:
            raise argparse.ArgumentTypeError(text.printable(str(error))) from error
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{word!r} is not a number from {low} to {high}")

    return parse


# What several options are declared with.
SECONDS: Json = {"type": number(text.parse_seconds, 0.01, 86400), "metavar": "SECONDS"}
BYTE_RATE: Json = {"type": number(text.parse_rate, 0, 1 << 51), "metavar": "RATE"}
REQUEST_RATE: Json = {"type": number(text.parse_count, 0, 1 << 31), "metavar": "N"}


def complain(message: str) -> None:
    print(f"ferrulectl: {text.printable(message)}", file=sys.stderr)
