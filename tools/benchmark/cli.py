"""Compares Ferrule with other vhost-user-blk servers, on one core and with one client."""

import argparse
import dataclasses
import json
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmark import curve, limits, luks, move, nbd, pools, rbd, report, scaling, takeover, targets
from benchmark.fabrics import TCP_WORKLOADS, TcpBench
from benchmark.measure import Bench
from benchmark.process import BenchError
from benchmark.servers import Ferrule, QemuStorageDaemon, Server, Spdk
from benchmark.stats import Figure
from benchmark.workloads import (
    BDEV_ALONE,
    CURVES,
    FOOTPRINT,
    IDLE_DISKS,
    RATE_LIMITS,
    SCALING,
    WORKLOADS,
    Workload,
)

ROOT = Path(__file__).resolve().parents[2]
OTHERS = (
    BDEV_ALONE,
    SCALING,
    IDLE_DISKS,
    *CURVES,
    FOOTPRINT,
    RATE_LIMITS,
    *pools.WORKLOADS,
    luks.LUKS,
    nbd.NBD,
    move.MOVE,
    takeover.TAKEOVER,
)
CHOICES = {**WORKLOADS, **{it.name: it for it in OTHERS}, **TCP_WORKLOADS, **rbd.RBD_WORKLOADS}
CHOICES |= targets.TARGET_WORKLOADS


def _parse_arguments() -> argparse.Namespace:
    listing = "\n".join(f"  {name:18}{it.title}" for name, it in CHOICES.items())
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
    bdevperf = _program(args.bdevperf, remedy) if args.bdevperf else None
    nvmf_tgt = _program(args.nvmf_tgt, remedy) if args.nvmf_tgt else None
    tcp = None
    if nvmf_tgt and args.spdk_perf:
        tcp = TcpBench(bench, nvmf_tgt, _program(args.spdk_perf, remedy))
    machine = report.hardware()
    versions = {server.name: _version(server) for server in servers}
    method = {
        key: getattr(args, key) for key in ("server_cpu", "client_cpu", "rounds", "round_seconds")
    }
    print(report.describe(machine), *versions.values(), sep="\n")
    print(
        f"Servers on CPU {args.server_cpu}, the client on CPU {args.client_cpu}; "
        f"{args.rounds} round(s) of {args.round_seconds} s each",
        flush=True,
    )
    # The benchmark's own work must not land on the core that is being measured.
    os.sched_setaffinity(0, {args.client_cpu})

    names = list(dict.fromkeys(args.workloads or CHOICES))
    comparisons = [bench.compare(WORKLOADS[name]) for name in names if name in WORKLOADS]
    contests: dict[Workload, Callable[[], Figure]] = {
        BDEV_ALONE: partial(scaling.bdev_alone, bench, bdevperf),
        SCALING: partial(scaling.two_reactors, bench),
        IDLE_DISKS: partial(scaling.idle_disks, bench),
        **pools.contests(bench),
    }
    figures = {it.name: measure() for it, measure in contests.items() if it.name in names}
    figures |= luks.measure(bench) if luks.LUKS.name in names else {}
    pauses = pools.pause(bench) if pools.PAUSE.name in names else {}
    curves = {it.name: curve.measure(bench, it) for it in CURVES if it.name in names}
    footprints = {it.name: bench.footprint(it) for it in servers if FOOTPRINT.name in names}
    initiators = [tcp.compare(TCP_WORKLOADS[it]) for it in names if tcp and it in TCP_WORKLOADS]
    accuracies = [limits.accuracy(bench, it) for it in limits.CASES if RATE_LIMITS.name in names]
    copies = nbd.measure(bench) if nbd.NBD.name in names else {}
    moves = move.measure(bench) if move.MOVE.name in names else {}
    takeovers = takeover.measure(bench) if takeover.TAKEOVER.name in names else {}
    on_ceph = [rbd.RBD_WORKLOADS[it] for it in names if it in rbd.RBD_WORKLOADS]
    images = rbd.compare(bench, on_ceph) if on_ceph else []
    loads = [load for name, load in targets.TARGET_WORKLOADS.items() if name in names]
    served = targets.measure(bench, nvmf_tgt, loads) if loads else None
    _progress("")
    if comparisons:
        print(f"\n{report.speed_table(comparisons, list(versions))}")
    for name, figure in figures.items():
        print(f"\n{report.figure_table(CHOICES[name].title if name in CHOICES else name, figure)}")
    if pauses:
        print(f"\n{report.pause_table(pauses)}")
    for name, points in curves.items():
        print(f"\n{report.curve_table(CHOICES[name].title, points)}")
    if footprints:
        print(f"\n{report.footprint_table(footprints)}")
    if initiators:
        print(f"\n{report.initiator_table(initiators)}")
    if images:
        print(f"\n{report.initiator_table(images)}")
    if accuracies:
        print(f"\n{report.accuracy_table(accuracies)}")
    if copies:
        print(f"\n{report.nbd_table(copies)}")
    if served:
        print(f"\n{report.target_table(served)}")
    if moves:
        print(f"\n{report.spread_table('Moves', moves)}")
    if takeovers:
        print(f"\n{report.spread_table('Takeovers, ms', takeovers)}")
    if args.json:
        results = {
            "hardware": machine,
            "versions": versions,
            "method": method,
            "workloads": {result.workload.name: result for result in comparisons},
            "contests": figures,
            "snapshot_pause_ms": pauses,
            "curves": curves,
            "footprint": footprints,
            "rate_limits": accuracies,
            "nbd": copies,
            "moves": moves,
            "takeovers_ms": takeovers,
            "rbd": {result.workload.name: result for result in images},
            "targets": served,
            "initiators": {result.workload.name: result for result in initiators},
        }
        args.json.write_text(json.dumps(results, indent=1, default=dataclasses.asdict) + "\n")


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
