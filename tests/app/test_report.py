"""tools/report on files and memory. No test here says how fast anything is."""

import contextlib
import ctypes
import itertools
import json
import math
import operator
import os
import random
import signal
import subprocess
from dataclasses import asdict
from html.parser import HTMLParser

import pytest

from benchmark.process import BenchError
from experiments import charts
from experiments.busy import check_free
from experiments.catalogue import EXPERIMENTS
from experiments.jobs import READ, TOO_SHORT, Job, Route
from experiments.settings import Settings
from experiments.storage import Disk, Storage, parse_disk
from experiments.verdict import verdict
from harness.server import BUILD, ROOT
from lab.accelerator import why_emulated

AWKWARD = "<img src=x>a:b,c ${HOME}$\\frac$ 'é\".img"
QUICK = ["--seconds", 0.05, "--warmup", 0, "--rounds", 1, "--depths", 2]
IN_CLOSE_WRITE = 8


def command(*args, build=BUILD):
    return list(map(str, [ROOT / "tools/report", "--build", build, *QUICK, "-o", "r.html", *args]))


def report(folder, *args, status=0, **options):
    """On a loaded machine a short round may complete nothing, and then the remedy is followed."""
    for longer in ([], ["--seconds", 1], ["--seconds", 10]):
        words = command(*args, *longer, **options)
        done = subprocess.run(words, cwd=folder, capture_output=True, text=True, check=False)
        if TOO_SHORT not in done.stderr:
            break
    assert done.returncode == status, done.stderr
    return done.stderr


def runs(folder):
    """fio's engine is an optional part of the build."""
    found = json.loads((folder / "r.json").read_text())["runs"]
    return [run for run in found if "ferrule-fio.so is not built" not in run["reason"]]


def writes(run):
    return run["job"]["load"]["read_percent"] < 100


@pytest.fixture
def image(workdir):
    (workdir / AWKWARD).write_bytes(os.urandom(1 << 20))
    return workdir / AWKWARD


def source(path):
    return path.name.replace(",", ",,")


@contextlib.contextmanager
def untouched(path):
    """The file keeps its bytes, and nothing so much as opens it for writing."""
    libc, before = ctypes.CDLL(None), path.read_bytes()
    with open(libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC), "rb", buffering=0) as events:
        assert libc.inotify_add_watch(events.fileno(), bytes(path), IN_CLOSE_WRITE) > 0
        yield
        assert events.read(4096) is None
    assert path.read_bytes() == before


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.links += [value for key, value in attrs if key.endswith(("href", "src"))]

    def handle_data(self, data):
        self.text += data


def test_without_the_flag_nothing_opens_the_storage_for_writing(workdir, image):
    with untouched(image):
        progress = report(workdir, source(image), "--only", "depths,backends", "--json-only")
    done = [run for run in runs(workdir) if run["status"] == "done"]
    assert {run["job"]["tool"] for run in done} >= {"bdev", "libaio", "io_uring"}
    assert {run["job"]["engine"] for run in done} >= {"aio", "uring"}
    assert f"step {len(done)} of {len(done)}, " in progress
    for run in runs(workdir):
        if writes(run):
            assert run["status"] == "skipped"
            assert "--allow-writes" in run["reason"]
        else:
            [sample] = run["rounds"]
            latency = sample["latency_ns"]
            assert sample["iops"] > 0 < latency["p50"] <= latency["p99.99"]
            assert sum(count for _, count in sample["histogram_ns"]) > 0


def test_on_a_file_ferrule_and_the_kernel_take_turns(workdir, image):
    progress = report(workdir, source(image), "--only", "depths", "--rounds", 2, "--json-only")
    assert progress.index("libaio") < progress.rindex("ferrule-perf")
    assert progress.index("ferrule-perf") < progress.rindex("libaio")


def test_the_option_ro_outranks_the_flag(workdir, image):
    flags = ["--allow-writes", "--precondition", "--only", "backends", "--json-only"]
    with untouched(image):
        report(workdir, f"{source(image)},RO", *flags)
    assert all(("option ro" in run["reason"]) == writes(run) for run in runs(workdir))


def test_ferrule_s_target_is_measured_read_only_and_linux_s_is_left_alone(workdir, image):
    with untouched(image):
        report(workdir, source(image), "--only", "target", "--json-only")
    done = [run["job"] for run in runs(workdir) if run["status"] == "done"]
    assert {job["route"] for job in done} == {"ferrule-target"}
    assert {job["connections"] for job in done} == {1, 2, 4, 8, 16}


def test_the_page_stands_alone_and_names_stay_text(workdir, image):
    before = image.read_bytes()
    flags = ["--allow-writes", "--precondition", "--only", "backends", "--json-only"]
    report(workdir, source(image), *flags)
    assert {run["status"] for run in runs(workdir)} == {"done"}
    after = image.read_bytes()
    assert all(before[at : at + 512] != after[at : at + 512] for at in range(0, len(after), 512))

    image.unlink()
    raw = workdir / "r.json"
    raw.write_text(raw.read_text(), encoding="utf-8-sig", newline="\r\n")
    report(workdir, "--from-json", raw)
    page = Page(workdir / "r.html")
    assert page.tags.count("svg") == 4
    assert "img" not in page.tags
    assert all(link.startswith("#") for link in page.links)
    assert source(image) in page.text
    assert "ferrule-perf -w randwrite" in page.text
    assert page.text.count("it was not chosen") == 7
    assert page.text.index("Ferrule reached") < page.text.index("Before you quote")


def test_a_failure_and_an_interrupt_lose_no_other_result(workdir, image):
    programs = workdir / "build/app"
    programs.mkdir(parents=True)
    (programs / "ferrule").symlink_to(BUILD / "app/ferrule")
    (programs / "ferrule-perf").write_text(
        '#!/bin/sh\ncase "$*" in\n'
        '*"-q 2 "*uring*) echo "ferrule-perf: out of luck" >&2; exit 1 ;;\n'
        '*"-q 4 "*aio*) exec sleep 600 ;;\n'
        f'esac\nexec {BUILD}/app/ferrule-perf "$@" -t 100 --ios 50\n'
    )
    (programs / "ferrule-perf").chmod(0o755)
    flags = ["--only", "backends", "--depths", "2,4"]
    words = command(source(image), *flags, build=programs.parent)
    with subprocess.Popen(words, cwd=workdir, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "aio, 4 KiB random read, depth 4" in line)
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    statuses = [run["status"] for run in runs(workdir) if not writes(run)]
    assert statuses == ["failed", "done", "done", "unfinished"]
    page = Page(workdir / "r.html")
    assert page.tags.count("svg") == 2
    assert "out of luck" in page.text
    assert "was interrupted" in page.text


def test_an_image_that_a_server_has_open_is_refused(workdir, image, serve):
    serve("--disk", f"vm={source(image)},ro")
    assert "it is open in ferrule" in report(workdir, source(image), "--allow-writes", status=1)
    assert not (workdir / "r.json").exists()


def test_a_path_that_has_come_to_name_other_storage_is_refused(workdir):
    for name in ("given", "other"):
        (workdir / name).write_bytes(bytes(4096))
    disk = parse_disk(str(workdir / "given"), "d")
    check_free(disk)
    (workdir / "other").replace(workdir / "given")
    with pytest.raises(BenchError, match="no longer leads"):
        check_free(disk)


@pytest.mark.parametrize(
    ("args", "status", "words"),
    [
        (["null:1G", "--precondition"], 2, "add --allow-writes"),
        (["null:1G", "--allow"], 2, "unrecognized"),
        (["null:1G", "--only", "dpeths"], 2, "is none of scaling"),
        (["missing.img"], 1, "no such file or block device"),
        (["null:1X", "--json-only"], 1, "is not a size"),
        (["null:1G", "--only", "fabrics", "--json-only"], 1, "measured:\n  fabrics: it does not"),
    ],
)
def test_a_mistake_gets_its_cause(workdir, args, status, words):
    assert words in report(workdir, *args, status=status)


def test_a_report_that_skips_everything_fails_with_each_reason(workdir):
    programs = workdir / "build/app"  # with no engine for fio
    programs.mkdir(parents=True)
    for name in ("ferrule", "ferrule-perf"):
        (programs / name).symlink_to(BUILD / "app" / name)
    said = report(workdir, "null:1G", "--only=latency", build=programs.parent, status=1)
    for text in (said, Page(workdir / "r.html").text):
        reasons = text.partition("othing was measured")[2]
        assert "meson configure build -Dfio_source" in reasons
        assert "exists only inside Ferrule" in reasons


def test_the_verdict_counts_only_real_differences():
    def run(route, depth, iops, emulated=False):
        job = asdict(Job(route, "libaio", READ, depth))
        rounds = [{"iops": value, "latency_ns": {"mean": 1e9 / value}} for value in iops]
        state = {"status": "done", "passes": 0, "storage": 0, "emulated": emulated}
        return state | {"job": job, "rounds": rounds}

    rows = {
        1: ([2000], [1000]),
        2: ([1040], [1000]),
        4: ([800, 1200, 1600], [900, 1000, 1100]),  # the quartiles overlap
        8: ([5000], [10000]),
    }
    runs, points = [], []
    for depth, (ours, theirs) in rows.items():
        for name, route, iops in ("A", Route.FERRULE, ours), ("B", Route.KERNEL, theirs):
            points.append({"series": name, "x": depth, "run": len(runs)})
            runs.append(run(route, depth, iops))
    for name, route, iops in ("A", Route.FERRULE_GUEST, [9e6]), ("B", Route.QEMU_GUEST, [1]):
        points.append({"series": name, "x": 16, "run": len(runs)})
        runs.append(run(route, 16, iops, emulated=True))
    panels = [{"storage": 0, "points": points}] * 2  # panels share runs
    results = {"runs": runs, "experiments": [{"panels": panels}], "storage": [{"title": "File"}]}
    assert verdict(results)["File"] == [
        "Ferrule reached 5k IOPS (4 KiB random read, depth 8).",
        "One 4 KiB read at a time took 500 µs on average.",
        "A against B, in 4 loads: faster in 1, level in 2, slower in 1. At best 2.00 times the "
        "IOPS (4 KiB random read, depth 1); at worst 0.50 times the IOPS (4 KiB random read, "
        "depth 8).",
        "The emulated guests are left out of this.",
        "Measurements: 10 done.",
    ]


# Full vision; then protanopia, deuteranopia and tritanopia, after Machado, Oliveira and Fernandes.
SIGHTS = [
    [(1, 0, 0), (0, 1, 0), (0, 0, 1)],
    [(0.152, 1.053, -0.205), (0.115, 0.786, 0.099), (-0.004, -0.048, 1.052)],
    [(0.367, 0.861, -0.228), (0.280, 0.673, 0.047), (-0.012, 0.043, 0.969)],
    [(1.256, -0.077, -0.179), (-0.078, 0.931, 0.148), (0.005, 0.691, 0.304)],
]
TO_XYZ = [(0.434, 0.376, 0.190), (0.213, 0.715, 0.072), (0.018, 0.109, 0.873)]


def seen(colour, sight):
    """In CIELAB, where a distance of 2 can just be noticed."""
    light = [(byte / 255) ** 2.2 for byte in bytes.fromhex(colour[1:])]
    for matrix in (sight, TO_XYZ):
        light = [max(0, sum(map(operator.mul, row, light))) for row in matrix]
    x, y, z = (v ** (1 / 3) if v > 0.008856 else 7.787 * v + 16 / 116 for v in light)
    return 116 * y - 16, 500 * (x - y), 200 * (y - z)


def test_the_series_of_each_chart_differ_in_colour_also_to_the_colour_blind(workdir):
    settings = Settings(BUILD, workdir, (0,), (1,), 1, 0, 1, False, False)
    storage = Storage([Disk("d", "tcp", "host/nqn", {})])
    panels = [panel for it in EXPERIMENTS.values() for panel in it.panels(storage, settings)]
    pairs = {pair for panel in panels for pair in itertools.combinations(panel.series, 2)}
    assert len(pairs) > 10
    for pair, sight in itertools.product(pairs, SIGHTS):
        assert math.dist(*(seen(charts.colour(name), sight) for name in pair)) > 30, pair


def test_any_source_survives_being_read_and_written_again():
    choices = random.Random(1)
    for _ in range(500):
        nqn = "".join(choices.choices("a,=: $", k=6)) + "z"
        disk = Disk("d", "tcp", f"host/{nqn}", {"hostnqn": nqn, "ro": ""})
        assert parse_disk(disk.source(), "d") == disk


def test_a_key_on_the_command_line_stays_out_of_the_report():
    with pytest.raises(BenchError, match="give the file"):
        parse_disk("nvme+tcp://host/nqn,dhchap-key=DHHC-1:00:secret:", "d")


@pytest.mark.slow
def test_both_guests_get_the_storage_read_only(workdir, image):
    with untouched(image):
        report(workdir, source(image), "--only", "guest", "--seconds", 0.3)
    done = [run for run in runs(workdir) if run["status"] == "done"]
    assert [run["job"]["route"] for run in done] == ["ferrule-guest", "qemu-guest"] * 3
    emulated = bool(why_emulated())
    assert ("IOPS (emulated)" in Page(workdir / "r.html").text) == emulated
