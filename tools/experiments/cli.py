"""The command line of tools/report."""

import argparse
import importlib.util
import json
import os
import re
import tempfile
import time
from pathlib import Path

from benchmark.process import BenchError
from experiments.busy import check_free
from experiments.catalogue import EXPERIMENTS
from experiments.context import FORMAT, context
from experiments.drives import NotRestored, tool
from experiments.kernel import kept_from_udev
from experiments.plan import Plan
from experiments.programs import interrupt_once, uninterrupted
from experiments.progress import say
from experiments.runner import Runner, examine
from experiments.settings import BUILD, COMMAND, Settings
from experiments.storage import PATHS, Storage, parse
from experiments.verdict import verdict, why_nothing_ran
from ferrule_ctl import VERSION
from ferrule_ctl.command import number
from ferrule_ctl.text import parse_seconds

MOST_DEFAULT_CORES = 12
INTERRUPTED = 130


def _depths(text: str) -> tuple[int, ...]:
    return tuple(sorted(set(map(number(int, 1, 4096), text.split(",")))))


def _cpus(text: str) -> tuple[int, ...]:
    cpus: list[int] = []
    if re.fullmatch("0x[0-9a-f]+", text.lower()):
        cpus += (cpu for cpu, bit in enumerate(f"{int(text, 16):b}"[::-1]) if bit == "1")
    else:
        for part in text.strip("[]").split(","):
            ends = list(map(number(int, 0, 8191), part.split("-", 1)))
            cpus += range(ends[0], ends[-1] + 1)
    if not cpus or not set(cpus) <= os.sched_getaffinity(0):
        raise argparse.ArgumentTypeError(f"choose from {sorted(os.sched_getaffinity(0))}")
    return tuple(dict.fromkeys(cpus))


def _default_cpus() -> tuple[int, ...]:
    """One thread of each core. The first core does the host's chores, if it can be spared."""
    cores: dict[object, int] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        threads = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(tool.read(threads) or cpu, cpu)
    return tuple(cores.values())[len(cores) > 2 :][:MOST_DEFAULT_CORES]


def _names(text: str) -> list[str]:
    names = [name.strip().lower() for name in text.split(",")]
    if unknown := [name for name in names if name not in EXPERIMENTS]:
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is none of {', '.join(EXPERIMENTS)}")
    return names


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog=COMMAND,
        description="Runs the standard storage experiments and writes an HTML report.",
        allow_abbrev=False,  # so that nothing short of the whole flag allows writes
    )
    add = parser.add_argument
    sources = "a file, a block device, a PCI address, an NVMe-oF URI, ram:SIZE or null:SIZE"
    add("storage", nargs="*", metavar="STORAGE", help=f"{sources}, as for ferrule --disk")
    add("--allow-writes", action="store_true", help="run the experiments that DESTROY its data")
    add("--precondition", action="store_true", help="first overwrite all of it, three times")
    names = f"run only these experiments, of {', '.join(EXPERIMENTS)}"
    add("--only", type=_names, default=list(EXPERIMENTS), metavar="A,B", help=names)
    add("-o", "--output", type=Path, metavar="FILE", help="the HTML; the JSON goes beside it")
    add(
        "--seconds",
        type=number(parse_seconds, 0.01, 86400),
        default=5,
        help="the length of a round (5)",
    )
    add(
        "--warmup",
        type=number(parse_seconds, 0, 86400),
        help="seconds before each round (a fifth of its length)",
    )
    add("--rounds", type=number(int, 1, 1000), default=3, help="rounds of each measurement (3)")
    add(
        "--depths",
        type=_depths,
        default=tuple(2**n for n in range(10)),
        help="queue depths to try (1,2,4,...,512)",
    )
    add("--cpus", type=_cpus, default=_default_cpus(), help="cores to use, such as 2-9")
    add(
        "--build",
        type=Path,
        default=BUILD,
        metavar="DIR",
        help="measure the programs of this build",
    )
    add("--json-only", action="store_true", help="write no HTML")
    add("--from-json", type=Path, metavar="FILE", help="measure nothing, and make its HTML again")
    add("--version", action="version", version=f"ferrule-report {VERSION}")
    options = parser.parse_intermixed_args()
    if bool(options.storage) == bool(options.from_json):
        parser.error("give either storage, such as null:1G, or --from-json")
    if options.precondition and not options.allow_writes:
        parser.error("--precondition destroys the storage's data; add --allow-writes if it may")
    if options.output and options.output.suffix.lower() not in (".html", ".htm"):
        parser.error(f"{options.output}: the report's name must end in .html")
    return options


def _write(path: Path, text: str) -> None:
    """Whole or not at all. A name that is not UTF-8 gets question marks."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    with uninterrupted():
        draft.write_text(text, encoding="utf-8", errors="replace")
        draft.replace(path)


def _render(source: Path, output: Path) -> None:
    from experiments.page import page

    try:
        results = json.loads(source.read_bytes())
        if results["format"] != FORMAT:
            raise BenchError(f"{source}: another version wrote it; use that version")
        text = page(results)
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise BenchError(
            f"{source}: these are not a report's results ({error!r}); give the JSON file that "
            f"{COMMAND} wrote"
        ) from error
    _write(output, text)
    print(f"wrote {output}")


def _check(storages: list[Storage], settings: Settings, outputs: list[Path]) -> None:
    for program in (settings.server, settings.perf):
        if not program.exists():
            raise BenchError(f"{program} is not built; run `meson setup build && ninja -C build`")
    if not os.access(outputs[0].parent, os.W_OK | os.X_OK):
        raise BenchError(f"{outputs[0].parent}: no report can be written there; change --output")
    seen = {path.resolve() for path in outputs}
    for disk in (disk for storage in storages for disk in storage.disks):
        if disk.kind in PATHS:
            if Path(disk.address).resolve() in seen:
                raise BenchError(f"{disk.address} is named twice, as storage or output; drop one")
            seen.add(Path(disk.address).resolve())
        check_free(disk)


def _measure(options: argparse.Namespace, scratch: Path, html: Path) -> int:
    settings = Settings(
        build=options.build.resolve(),
        scratch=scratch,
        warmup=round(options.seconds / 5, 3) if options.warmup is None else options.warmup,
        **{
            name: getattr(options, name)
            for name in ("cpus", "depths", "seconds", "rounds", "allow_writes", "precondition")
        },
    )
    storages = parse(options.storage)
    _check(storages, settings, [html, html.with_suffix(".json")])
    with kept_from_udev(disk for storage in storages for disk in storage.disks):
        return _run_plan(options, storages, settings, html)


def _run_plan(
    options: argparse.Namespace, storages: list[Storage], settings: Settings, html: Path
) -> int:
    about, raw = context(storages, settings), html.with_suffix(".json")
    for storage in storages:
        examine(storage, settings)
    plan, status = Plan(storages, options.only, settings), 0

    def save() -> None:
        _write(raw, json.dumps(about | plan.results()) + "\n")

    try:
        Runner(plan, save).run()
    except KeyboardInterrupt:
        status = INTERRUPTED
    except NotRestored as error:
        say(f"report: {error}")
        about["cautions"].append(str(error))
        status = 1
    save()
    results = plan.results()
    print(f"wrote {raw}", flush=True)
    if not options.json_only:
        say("drawing the plots")
        _render(raw, html)
    if reasons := why_nothing_ran(results):
        raise BenchError("\n  ".join(["nothing was measured:", *reasons]))
    for heading, lines in verdict(results).items():
        say("\n  ".join([f"{heading}:", *lines]))
    failed = any(run.status == "failed" for run in plan.runs)
    return status or int(failed or any(storage.problem for storage in storages))


def main() -> int:
    options = _arguments()
    interrupt_once()
    try:
        if not options.json_only and not importlib.util.find_spec("matplotlib"):
            raise BenchError(
                "the plots need matplotlib; run `sudo apt install python3-matplotlib`, "
                "or give --json-only"
            )
        if options.from_json:
            _render(options.from_json, options.output or options.from_json.with_suffix(".html"))
            return 0
        # In /tmp whatever $TMPDIR is, since fio and sockets need a short and plain path.
        with tempfile.TemporaryDirectory(prefix="ferrule-report-", dir="/tmp") as scratch:
            fresh = Path(time.strftime("report-%Y%m%d-%H%M%S.html"))
            return _measure(options, Path(scratch), options.output or fresh)
    except (BenchError, OSError) as error:
        say(f"report: {error}")
        return 1
    except KeyboardInterrupt:
        return INTERRUPTED
