"""The benchmark's arithmetic, and that it runs. No test here says how fast anything is."""

import json
import os
import re
import subprocess

import pytest

from benchmark.instructions import Slice, mean_per_call, per_call
from benchmark.measure import Round, summarise
from benchmark.process import BenchError
from benchmark.stats import Spread, median_bounds, ratio, spread
from benchmark.workloads import WORKLOADS
from harness.server import BUILD, ROOT


def bench(*args, env=None):
    command = [ROOT / "tools" / "bench", "--build", BUILD, *args]
    words = list(map(str, command))
    return subprocess.run(words, capture_output=True, text=True, check=False, env=env)


def test_a_disturbed_round_moves_neither_median_nor_quartiles():
    assert spread([3, 1, 900, 2, 4]) == Spread(median=3, low=2, high=4)
    assert spread([7]) == Spread(7, 7, 7)


@pytest.mark.parametrize(
    ("count", "ranks"),
    [(5, None), (6, (1, 6)), (21, (6, 16)), (100, (40, 61)), (2000, (956, 1045))],
)
def test_the_bounds_of_a_median_are_those_of_the_sign_test(count, ranks):
    assert median_bounds(range(count, 0, -1)) == ranks


def test_a_drift_that_both_servers_share_cancels_out():
    assert ratio([30, 3, 300, 60], [10, 1, 100, 20]) == Spread(3, 3, 3)


@pytest.mark.parametrize(
    ("workload", "busy", "limited"),
    [("null-qd128", 0.6, True), ("null-qd128", 0.97, False), ("null-qd1", 0.3, False)],
)
def test_a_server_left_waiting_under_a_deep_queue_is_flagged(workload, busy, limited):
    rounds = {"ferrule": [Round(8, 0, busy)], "peer": [Round(2, 0, 0)]}
    result = summarise(WORKLOADS[workload], rounds)
    assert result.client_limited == limited
    assert result.ratios == {"peer": Spread(4, 4, 4)}


PROFILE = """\
fn=bdev_submit_batch
0 {instructions}
cfn=null_submit.lto_priv.0
calls={calls} 0
0 70
fn=null_submit_twice
cfn=null_submit'2
calls={calls} 0
0 70
cfn=null_submit_twice
calls=9 0
0 70

totals: {instructions}
"""


def slices(*figures):
    return [Slice.parse(PROFILE.format(instructions=it, calls=calls)) for it, calls in figures]


def test_a_count_leaves_out_the_start_and_the_end():
    run = slices((9000, 0), (9000, 1), (600, 1), (1200, 2), (3000, 5), (9000, 1), (9000, 0))
    assert per_call(run, "null_submit") == Spread(300, 300, 300)
    assert mean_per_call(run, "null_submit") == 300


def test_a_run_with_no_steady_part_gives_no_count():
    with pytest.raises(BenchError, match="too few calls of null_submit"):
        per_call(slices((9000, 1), (9000, 1)), "null_submit")


def test_a_baseline_that_is_not_given_or_not_there_is_named():
    assert "needs --baseline" in bench("baseline").stderr
    if len(os.sched_getaffinity(0)) > 1:
        assert "/no/ferrule: no such program" in bench("--baseline", "/no/ferrule").stderr


def measured(workdir, key, *args):
    result = bench(*args, "--rounds", 1, "--json", workdir / "out.json")
    assert result.returncode == 0, result.stderr
    return json.loads((workdir / "out.json").read_text())[key]


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it needs two CPUs")
def test_small_batches_cost_the_driver_more_instructions(workdir):
    rows = measured(workdir, "nvme_driver", "nvme-driver")
    alone, batched = (rows[f"{it} a poll: driver, instructions"]["median"] for it in (1, 128))
    assert alone > batched > rows["128 a poll: the bdev adds, instructions"]["median"] > 0
    assert rows["128 a poll: driver, ns"]["median"] > 0


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it needs two CPUs")
@pytest.mark.slow
def test_a_build_counts_the_same_as_itself(workdir):
    rows = measured(workdir, "baseline", "baseline", "--baseline", BUILD / "app/ferrule")
    assert list(rows["RAM write, depth 128: IOPS"]["medians"]) == ["ferrule", "baseline"]
    ratio = rows["null read, depth 128: instructions"]["ratios"]["baseline"]["median"]
    assert ratio == pytest.approx(1, abs=0.1)


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it needs two CPUs")
@pytest.mark.slow
@pytest.mark.skipif(not (BUILD / "app/ferrule-fio.so").exists(), reason="the engine is not built")
def test_batches_cost_fio_fewer_instructions(workdir):
    rows = measured(workdir, "fio_engine", "fio-engine")
    found = {title: row["medians"]["ferrule"]["median"] for title, row in rows.items()}
    assert found["one completion a call: instructions"] > found["batches of 32: instructions"] > 0
    assert found["fio's defaults: IOPS"] > 0


def test_an_unknown_workload_gets_the_list():
    result = bench("null-qd2")
    assert result.returncode == 2
    assert "null-qd128" in result.stderr


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it needs two CPUs")
def test_one_round_gives_every_figure(workdir):
    quick = ["--rounds", 1, "--round-seconds", 0.3, "--idle-seconds", 0.1]
    result = bench("null-qd32", "footprint", *quick, "--json", workdir / "out.json")
    assert result.returncode == 0, result.stderr
    assert "null read, depth 32" in result.stdout
    figures = json.loads((workdir / "out.json").read_text())
    speed = figures["workloads"]["null-qd32"]
    ours, theirs = (speed["iops"][name]["median"] for name in ("ferrule", "qemu-storage-daemon"))
    assert speed["ratios"]["qemu-storage-daemon"]["median"] == pytest.approx(ours / theirs)
    assert 0 < speed["busy"] <= 1
    assert list(figures["footprint"]) == ["ferrule", "qemu-storage-daemon"]
    assert all(it["start_ms"] > 0 < it["resident_mib"] for it in figures["footprint"].values())


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it needs two CPUs")
def test_the_contests_and_a_curve_are_measured_and_plotted(workdir):
    names = ["bdev-null", "scaling", "idle-disks"]
    result = bench(*names, "null-qd1", "null-loads", "--rounds", 1, "--json", workdir / "out.json")
    assert result.returncode == 0, result.stderr
    figures = json.loads((workdir / "out.json").read_text())
    assert list(figures["contests"]) == names
    assert list(figures["contests"]["scaling"]["ratios"]) == ["one reactor", "two processes"]
    curves = figures["curves"]["null-loads"]
    assert list(curves)[:3] == ["ferrule", "ferrule-poll-always", "ferrule-poll-never"]
    for points in curves.values():
        assert points[0]["offered"] == 3000
        assert all(0 < it["p50_us"] <= it["p99_us"] for it in points)

    subprocess.run([ROOT / "tools" / "bench-plots", workdir / "out.json", workdir], check=True)
    plots = {path.stem: path.read_text() for path in workdir.glob("*.svg")}
    assert plots.keys() == {"headline", "null-loads-latency", "null-loads-cpu"}
    assert "Ferrule, never" in plots["null-loads-cpu"]
    assert all("qemu-storage-daemon" in text for text in plots.values())


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it needs two CPUs")
def test_the_path_to_a_tcp_target_is_measured_with_no_peer(workdir):
    result = bench(
        "path-mix-crc", "--rounds", 1, "--round-seconds", 0.3, "--json", workdir / "out.json"
    )
    assert result.returncode == 0, result.stderr
    assert "qemu-storage-daemon has no NVMe/TCP initiator" in result.stdout
    path = json.loads((workdir / "out.json").read_text())["tcp_paths"]["path-mix-crc"]
    assert path["iops_per_core"]["medians"]["ferrule"]["median"] > 0


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it needs two CPUs")
def test_a_peer_that_does_not_start_is_named_and_costs_no_other_figures(workdir):
    flags = "--rounds", 1, "--qsd", "false", "--json", workdir / "out.json"
    result = bench("null-qd1", "bdev-null", *flags)
    assert result.returncode == 1
    assert re.search(r"null-qd1: \S*false did not start", result.stderr)
    assert list(json.loads((workdir / "out.json").read_text())["contests"]) == ["bdev-null"]


@pytest.mark.slow
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it needs two CPUs")
def test_every_flood_runs_beside_the_quiet_disk(workdir):
    result = bench("neighbours", "--rounds", 1, "--json", workdir / "out.json")
    assert result.returncode == 0, result.stderr
    alone, *floods = json.loads((workdir / "out.json").read_text())["neighbours"].values()
    assert alone["flood_mib_per_second"] == 0
    assert min(it["flood_mib_per_second"] for it in floods) > 0


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it needs two CPUs")
def test_files_are_measured_for_a_core_and_a_mount_that_is_refused_is_explained(workdir):
    mount = workdir / "mount"
    mount.write_text("#!/bin/sh\necho 'must be superuser to use mount' >&2; exit 32\n")
    mount.chmod(0o755)
    flags = "--rounds", 1, "--directory", "/dev/shm", "--json", workdir / "out.json"
    path = f"{workdir}:{os.environ['PATH']}:/sbin"
    result = bench("ram-128k-read", "btrfs-write", *flags, env=os.environ | {"PATH": path})
    assert result.returncode == 1
    assert re.search(
        r"btrfs-write: .*superuser.*\n.*needs root.*--directory on btrfs", result.stderr
    )
    (row,) = json.loads((workdir / "out.json").read_text())["files"].values()
    ours, theirs = (it["median"] for it in row["iops_per_core"]["medians"].values())
    ratio = row["iops_per_core"]["ratios"]["qemu-storage-daemon"]["median"]
    assert ratio == pytest.approx(ours / theirs)


@pytest.mark.slow
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it needs two CPUs")
def test_two_busy_guests_are_measured(workdir):
    result = bench("balance", "--rounds", 1, "--json", workdir / "out.json")
    assert result.returncode == 0, result.stderr
    figures = json.loads((workdir / "out.json").read_text())["balance"]
    assert figures["Best placement, by hand, GiB/s"]["median"] > 0
