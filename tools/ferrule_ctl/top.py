"""A table of what each disk, NVMe path and reactor is doing, drawn again at intervals."""

import contextlib
import itertools
import json
import os
import select
import shutil
import sys
import termios
import textwrap
import time
import tty
from collections.abc import Callable

from ferrule_ctl import rates, text
from ferrule_ctl.activity import RATES, WAITS, watch
from ferrule_ctl.command import SECONDS, Commands, Run
from ferrule_ctl.rpc import Client, Json, NoServer

SCREEN_CAUSES = 4
DISK_HEADS = (
    "DISK >R/s >W/s >RB/s >WB/s >P50 >P99 >P99.9 >DEPTH >NOW >ERRORS "
    ">LIMIT >SPACE >PATH >DEVICE LIMITS"
)


def render(report: Json, width: int | None = None, most_causes: int | None = None) -> str:
    """What holds disks back comes first, since a terminal may be too small for the tables."""

    def disk_row(disk: Json) -> list[object]:
        return [
            disk["name"],
            *((text.count if "iops" in key else text.size)(disk[key]) for key in RATES),
            *map(text.duration, disk["latency_ns"].values()),
            f"{disk['mean_depth']:.1f}",
            disk["in_flight"],
            disk["errors"],
            *(f"{disk['waits'][cause]:.0%}" if disk["waits"] else None for cause in WAITS),
            rates.render_with_group(disk),
        ]

    def path_row(path: Json) -> list[object]:
        counts = [path["resets"], path["timeouts"]]
        ana = ",".join(path["ana"]) or None
        return [path["controller"], path["state"], ana, *counts, path["uri"], path["last_error"]]

    def reactor_row(reactor: Json) -> list[object]:
        shares = (f"{reactor[key]:.0%}" for key in ("busy", "polling", "asleep"))
        return [reactor["core"], reactor["queues"], *shares]

    sections = [
        ("reactors", reactor_row, "CORE >QUEUES >BUSY >POLLING >ASLEEP"),
        ("paths", path_row, "NVME STATE ANA >RESETS >TIMEOUTS PATH LAST-ERROR"),
        ("disks", disk_row, DISK_HEADS),
    ]
    tables = [
        text.table(heads.split(), map(row, report[key]))
        for key, row, heads in sections
        if report[key] or key == "disks"
    ]
    causes = [f"{disk['name']}: {cause}" for disk in report["disks"] for cause in disk["causes"]]
    lines = [text.printable(cause) for cause in causes[:most_causes]]
    if width:
        lines = [textwrap.fill(line, max(width, 20), subsequent_indent="  ") for line in lines]
    if len(lines) < len(causes):
        lines.append(f"... and {len(causes) - len(lines)} more; `top --once` shows all")
    return "\n\n".join(["\n".join(lines)] * bool(lines) + tables)


def _draw(page: str) -> None:
    columns, rows = shutil.get_terminal_size()
    lines = page.split("\n")
    if len(lines) > rows:
        lines[rows - 1 :] = [f"... and {len(lines) - rows + 1} more; `top --once` shows all"]
    cut = (line[: columns - 1] for line in lines)
    print("\x1b[H" + "\x1b[K\n".join(cut), end="\x1b[J", flush=True)


def show(client: Client, connect: Callable[[], Client], interval: float) -> None:
    """Fills the terminal, troubled and busy disks first, until q. It outlives a restart."""
    leaving = False

    def pause() -> bool:
        nonlocal leaving
        if select.select([sys.stdin], [], [], interval)[0]:
            leaving = os.read(sys.stdin.fileno(), 1) in (b"q", b"Q", b"")
        return not leaving

    modes = termios.tcgetattr(sys.stdin)
    title = f"{text.printable(client.path)}, every {interval:g} s; q quits\n\n"
    try:
        tty.setcbreak(sys.stdin)
        print("\x1b[?1049h\x1b[?25l", end="")  # the alternate screen, with no cursor
        _draw(title)
        while not leaving:
            try:
                for report in watch(client, pause):
                    report["disks"].sort(
                        key=lambda disk: (
                            not disk["causes"],
                            -disk["read_iops"] - disk["write_iops"],
                        )
                    )
                    page = render(report, shutil.get_terminal_size().columns - 1, SCREEN_CAUSES)
                    _draw(f"{time.strftime('%T')} {title}{page}")
            except NoServer:
                _draw(title + "The server has gone; waiting for it.")
                with contextlib.suppress(NoServer):
                    client = connect() if pause() else client
    finally:
        print("\x1b[?25h\x1b[?1049l", end="", flush=True)
        termios.tcsetattr(sys.stdin, termios.TCSAFLUSH, modes)


def run_top(run: Run) -> None:
    def pause() -> bool:
        time.sleep(run.interval)
        return True

    if sys.stdin.isatty() and sys.stdout.isatty() and not (run.once or run.json):
        show(run.client, run.connect, run.interval)
        return
    for report in itertools.islice(watch(run.client, pause), 1 if run.once else None):
        print(json.dumps(report) if run.json else render(report) + "\n", flush=True)


def declare(command: Commands) -> None:
    option = command("top", run_top, "watch disks and what they wait for, NVMe paths and reactors")
    option("--interval", **SECONDS, default=1.0, help="between reports (1)")
    option("--once", action="store_true", help="print one report")
