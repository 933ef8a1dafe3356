"""Compares Ferrule with other vhost-user-blk servers, on one core and with one client."""

import argparse
import dataclasses
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmark import catalogue, costs
from benchmark.baseline import BASELINE
from benchmark.catalogue import CHOICES
from benchmark.fabrics import TCP_WORKLOADS
from benchmark.machine import describe, hardware
from benchmark.measure import Bench
from benchmark.process import BenchError
from benchmark.servers import Ferrule, QemuStorageDaemon, Server, Spdk

ROOT = Path(__file__).resolve().parents[2]


def _parse_arguments() -> argparse.Namespace:
    listing = "\n".join(f"  {name:20}{it.title}" for name, it in CHOICES.items())
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"workloads:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    cpus = sorted(os.sched_getaffinity(0))
    build = ROOT / os.environ.get("FERRULE_BUILD", "build")
    add = parser.add_argument
    add("workloads", nargs="*", metavar="WORKLOAD", help="default: all")
    add("--spdk", metavar="PATH", help="also compare with this SPDK vhost program")
    add("--bdevperf", metavar="PATH", help="SPDK's bdevperf, for bdev-null")
    add("--nvmf-tgt", metavar="PATH", help="SPDK's target, for the tcp-* and target-* workloads")
    add("--spdk-perf", metavar="PATH", help="spdk_nvme_perf, for the tcp-* workloads")
    add("--spdk-fio", metavar="PATH", help="SPDK's spdk_bdev engine, for fio-engine")
    add("--baseline", metavar="PATH", help="another build's ferrule, for the baseline workload")
    add("--qsd", metavar="PATH", default="qemu-storage-daemon", help="default: the one on PATH")
    add("--build", metavar="DIR", type=Path, default=build, help="Ferrule's build directory")
    add("--rounds", metavar="N", type=int, default=21, help="for each server (%(default)s)")
    add("--round-seconds", metavar="S", type=float, default=0.15, help="default: %(default)s")
    add("--idle-seconds", metavar="S", type=float, default=3, help="default: %(default)s")
    add("--server-cpu", metavar="N", type=int, default=cpus[0], help="default: the first")
    add("--client-cpu", metavar="N", type=int, default=cpus[-1], help="default: the last")
    add("--directory", metavar="DIR", type=Path, default="/var/tmp", help="for the files served")
    add("--json", metavar="FILE", type=Path, help="also write the results and every round here")
    args = parser.parse_args()
    if unknown := [name for name in args.workloads if name not in CHOICES]:
        parser.error(f"no workload {unknown[0]}; choose from {', '.join(CHOICES)}")
    wants_tcp = args.spdk_perf or TCP_WORKLOADS.keys() & args.workloads
    if wants_tcp and not (args.nvmf_tgt and args.spdk_perf):
        parser.error("the tcp-* workloads need both --nvmf-tgt and --spdk-perf")
    if BASELINE.name in args.workloads and not args.baseline:
        parser.error("the baseline workload needs --baseline, with the ferrule to compare with")
    if not all(value > 0 for value in (args.rounds, args.round_seconds, args.idle_seconds)):
        parser.error("--rounds, --round-seconds and --idle-seconds must be above 0")
    if len({args.server_cpu, args.client_cpu}.intersection(cpus)) != 2:
        parser.error(f"the server and the client need a CPU each, out of {cpus}")
    for directory in (args.directory, (args.json or Path()).parent):
        if not directory.is_dir():
            parser.error(f"{directory} is not a directory")
    return args


def _program(name: str | Path, remedy: str) -> Path:
    if not (found := shutil.which(name)):
        raise BenchError(f"{name}: no such program; {remedy}")
    return Path(found).absolute()


def _version(server: Server) -> str:
    reply = subprocess.run([server.program, "--version"], capture_output=True, check=False)
    return reply.stdout.decode(errors="replace").partition("\n")[0]


def _progress(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\033[K{text}", end="", file=sys.stderr, flush=True)
    elif text:
        print(text, file=sys.stderr)


def _measure(section: catalogue.Section, failures: list[str]) -> object:
    """Prints its table. A workload that fails costs no other its figures."""
    found: dict[str, Any] = {}
    for name, measure in section.parts.items():
        try:
            found |= measure()
        except (BenchError, OSError) as error:
            _progress("")
            print(f"bench: {name}: {error}", file=sys.stderr)
            failures.append(name)
    _progress("")
    if found:
        print(f"\n{section.table(found)}", flush=True)
    return section.for_json(found)


def _run(args: argparse.Namespace) -> None:
    build_it = "build Ferrule, or give --build"
    servers = [
        Ferrule(_program(args.build / "app/ferrule", build_it)),
        QemuStorageDaemon(
            _program(
                args.qsd, "install qemu-utils (on Debian 12, qemu-system-common), or give --qsd"
            )
        ),
    ]
    if args.spdk:
        servers.append(Spdk(_program(args.spdk, "give --spdk the path of SPDK's build/bin/vhost")))
    bench = Bench(
        perf=_program(args.build / "app/ferrule-perf", build_it),
        servers=servers,
        server_cpu=args.server_cpu,
        client_cpu=args.client_cpu,
        rounds=args.rounds,
        round_seconds=args.round_seconds,
        idle_seconds=args.idle_seconds,
        image_directory=args.directory,
        progress=_progress,
    )
    remedy = "give the path of the program in SPDK's build directory"
    paths = args.bdevperf, args.nvmf_tgt, args.spdk_perf, args.spdk_fio
    peers = catalogue.Peers(*(_program(path, remedy) if path else None for path in paths))
    if args.baseline:
        peers.baseline = _program(args.baseline, "give --baseline another build's app/ferrule")
    machine = hardware()
    versions = {server.name: _version(server) for server in servers}
    method = {
        key: getattr(args, key) for key in ("server_cpu", "client_cpu", "rounds", "round_seconds")
    }
    print(describe(machine), *versions.values(), sep="\n")
    print(
        f"Servers on CPU {args.server_cpu}, the client on CPU {args.client_cpu}; "
        f"{args.rounds} round(s) of {args.round_seconds} s each",
        flush=True,
    )
    # The benchmark's own work must not land on the core that is being measured.
    os.sched_setaffinity(0, {args.client_cpu})

    names = list(dict.fromkeys(args.workloads or CHOICES))
    if not args.workloads and not costs.has_fio_engine(bench):
        names.remove(costs.FIO.name)
    results: dict[str, object] = {"hardware": machine, "versions": versions, "method": method}
    failures: list[str] = []
    try:
        for section in catalogue.sections(bench, names, peers):
            results[section.key] = _measure(section, failures)
    finally:
        if args.json:
            args.json.write_text(json.dumps(results, indent=1, default=dataclasses.asdict) + "\n")
    if failures:
        raise BenchError(f"no figures for {', '.join(failures)}; the causes are above")


def main() -> int:
    args = _parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        _run(args)
    except (BenchError, OSError) as error:
        _progress("")
        print(f"bench: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        _progress("")
        return 130
    return 0
