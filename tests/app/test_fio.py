"""Debian's fio runs jobs on bdevs through the engine."""

import json
import os
import re
import signal
import subprocess

import pytest

from harness.memory import KIB, MIB
from harness.server import BUILD, ROOT, TIMEOUT, wait_for

ENGINE = BUILD / "app/ferrule-fio.so"
SIZE = 2 * MIB
GLOBALS = f"ioengine=external:{ENGINE} thread=1 ferrule_conf=config.json"
VERIFY = "verify=crc32c verify_state_save=0"


def memory(name, module="malloc", block_size=512):
    params = {"name": name, "num_blocks": SIZE // block_size, "block_size": block_size}
    return f"bdev_{module}_create", params


def faulty(io_type, error_type="failure", **params):
    """The bdev EE_ram."""
    fault = {"name": "EE_ram", "io_type": io_type, "error_type": error_type, **params}
    layer = "bdev_error_create", {"base_name": "ram"}
    return memory("ram"), layer, ("bdev_error_inject_error", fault)


class Fio:
    """A job is its options, with spaces between them."""

    def __init__(self, folder):
        self.folder = folder

    def image(self, name, module="aio", **params):
        path = self.folder / f"{name}.img"
        path.write_bytes(b"\xff" * SIZE)
        return f"bdev_{module}_create", {"name": name, "filename": str(path), **params}

    def configure(self, *calls):
        config = [{"method": method, "params": params} for method, params in calls]
        text = json.dumps({"subsystem": "bdev", "config": config})
        (self.folder / "config.json").write_text(text)

    def start(self, *jobs, common=GLOBALS, text=None, env=None):
        sections = [f"[global] {common}", *(f"[job{i}] {job}" for i, job in enumerate(jobs))]
        (self.folder / "jobs.fio").write_text(text or "\n".join(" ".join(sections).split()))
        return subprocess.Popen(
            ["fio", "--output-format=json", "--output=report", "jobs.fio"],
            cwd=self.folder,
            env=os.environ | (env or {}),
            stderr=subprocess.PIPE,
            text=True,
        )

    def finish(self, process):
        try:
            self.errors = process.communicate(timeout=TIMEOUT)[1]
        finally:
            process.kill()
        _, brace, rest = (self.folder / "report").read_text().partition("{\n")
        self.jobs = json.loads(brace + rest)["jobs"] if brace else []
        return process.returncode

    def attempt(self, *jobs, **options):
        return self.finish(self.start(*jobs, **options))

    def run(self, *jobs, **options):
        assert (self.attempt(*jobs, **options), self.errors) == (0, "")
        return self.jobs

    def refusal(self, *jobs, **options):
        """The engine's one message. fio adds a line of its own for each job."""
        assert self.attempt(*jobs, **options) > 0
        [message] = re.findall(r"^fio: error: (.*)", self.errors, re.M)
        return message


@pytest.fixture
def fio(workdir):
    return Fio(workdir)


def moved(job):
    return [job[kind]["io_bytes"] for kind in ("read", "write", "trim")]


def test_jobs_verify_every_kind_of_bdev_at_once(fio):
    latencies = {f"{k}_{op}_latency": 200 for k in ("avg", "p99") for op in ("read", "write")}
    fio.configure(
        memory("ram"),
        memory("4k", block_size=4096),
        fio.image("aio"),
        fio.image("uring", "uring"),
        memory("base"),
        ("bdev_delay_create", {"name": "slow", "base_bdev_name": "base", **latencies}),
        ("bdev_split_create", {"base_bdev": "slow", "split_count": 2}),
    )
    batches = "iodepth_batch_submit=7 iodepth_batch_complete_min=0 iodepth_batch_complete_max=9"
    jobs = fio.run(
        "filename=ram bs=512 iodepth=1 sync=1 pre_read=1",
        "filename=4k bs=64k iodepth=5 verify_async=2",
        f"filename=aio bs=8k fsync=32 {batches}",
        "filename=uring bs=16k end_fsync=1 verify_backlog=16",
        "filename=slowp0:slowp1 bs=4k iodepth_batch=8 fsync_on_close=1 openfiles=1",
        common=f"{GLOBALS} {VERIFY} rw=randwrite iodepth=24",
    )
    assert [moved(job) for job in jobs] == [[SIZE, SIZE, 0]] * 5
    assert jobs[2]["sync"]["total_ios"] > 0


def test_a_job_takes_all_that_has_completed_unless_it_says_how_many(fio):
    fio.configure(memory("null", "null"))
    jobs = fio.run(
        "",
        "iodepth_batch_complete_max=1",
        "iodepth_batch_complete=16 iodepth_low=48",
        common=f"{GLOBALS} filename=null rw=read iodepth=64",
    )
    # fio counts each call under the first of 4, 8, 16, 32 and 64 that its completions fit in.
    usual = [max(it["iodepth_complete"], key=it["iodepth_complete"].get) for it in jobs]
    assert usual == ["64", "4", "16"]
    assert [moved(job) for job in jobs] == [[SIZE, 0, 0]] * 3


def test_writes_and_trims_land_where_the_job_says(fio):
    fio.configure(fio.image("disk"))
    (fio.folder / "disk").write_text("only a namesake")
    fio.run(
        "rw=write offset=64k size=64k offset_increment=128k numjobs=3 buffer_pattern=0x5a",
        "rw=trim offset=1m size=512k bs=64k unlink=1",
        common=f"{GLOBALS} filename=disk iodepth=8 scramble_buffers=0",
    )
    written = (b"\xff" * 64 * KIB + b"\x5a" * 64 * KIB) * 3
    expected = (written.ljust(MIB, b"\xff") + bytes(512 * KIB)).ljust(SIZE, b"\xff")
    assert (fio.folder / "disk.img").read_bytes() == expected
    assert (fio.folder / "disk").exists()


@pytest.mark.parametrize("order", ["stonewall", "wait_for=job0 create_serialize=0"])
def test_a_ram_disk_keeps_its_data_from_one_job_to_the_next(fio, order):
    fio.configure(memory("ram"))
    common = f"{GLOBALS} {VERIFY} filename=ram"
    jobs = fio.run("rw=write do_verify=0", f"rw=read {order}", common=common)
    assert [moved(job) for job in jobs] == [[0, SIZE, 0], [SIZE, 0, 0]]


def test_a_job_file_for_spdk_needs_only_its_engine_changed(fio):
    fio.configure(memory("null", "null"), *faulty("flush"))
    common = f"ioengine={ENGINE} thread=1 spdk_json_conf=config.json spdk_mem=512 direct=1"
    jobs = fio.run("filename=* rw=read numjobs=2", common=common)
    assert [moved(job) for job in jobs] == [[2 * SIZE, 0, 0]] * 2  # null and EE_ram


def test_timed_jobs_keep_to_their_rates(fio):
    fio.configure(memory("null", "null"))
    common = f"{GLOBALS} filename=null rw=randread time_based=1 runtime=200ms iodepth=4"
    for job in fio.run("rate_iops=50", "thinktime=20ms", common=common):
        assert 0 < job["read"]["total_ios"] <= 50 * job["job_runtime"] / 1000 + 4


def test_a_log_of_requests_is_replayed(fio):
    fio.configure(fio.image("disk"))
    log = "fio version 2 iolog\ndisk add\ndisk open\ndisk write 512 65536\ndisk close\n"
    (fio.folder / "log").write_text(log)
    fio.run("read_iolog=log zero_buffers=1")
    assert (fio.folder / "disk.img").read_bytes() == (b"\xff" * 512 + bytes(65536)).ljust(
        SIZE, b"\xff"
    )


@pytest.mark.parametrize(
    ("fault", "job"),
    [
        ("read", "rw=read"),
        ("write", "rw=write"),
        ("unmap", "rw=trim"),
        ("flush", "rw=write fsync=4"),
        ("flush", "rw=write end_fsync=1"),
    ],
)
def test_an_error_of_the_bdev_fails_the_job(fio, fault, job):
    fio.configure(*faulty(fault))
    assert fio.attempt(f"filename=EE_ram iodepth=8 iodepth_batch=3 {job}") == 1
    assert fio.jobs[0]["error"] == 5


def test_verification_finds_changed_data(fio):
    fio.configure(*faulty("write", "corrupt_data", corrupt_offset=100, corrupt_value=1))
    assert fio.attempt(f"filename=EE_ram rw=write {VERIFY}") == 1
    assert "verify failed" in fio.errors


@pytest.mark.parametrize(
    ("common", "job", "words"),
    [
        (GLOBALS, "filename=4k thread=0", "add thread=1"),
        (GLOBALS, "filename=4k thread=0 create_serialize=0 numjobs=1", "add thread=1"),
        (f"ioengine={ENGINE} thread=1", "filename=4k", "add ferrule_conf=FILE"),
        (GLOBALS, "filename=4k ferrule_conf=absent.json", "absent.json: cannot open it"),
        (GLOBALS, "filename=5k", "bdev 5k does not exist; set filename to one of: 4k, ro"),
        (GLOBALS, "size=1m", "job job0 names no bdev"),
        (GLOBALS, "filename=4k bs=512", "bs=512 splits its blocks; give a multiple of 4096"),
        (GLOBALS, "filename=4k rw=randread ba=512", "blockalign=512 splits"),
        (GLOBALS, "filename=4k offset=512", "offset=512 splits"),
        (GLOBALS, "filename=ro rw=rw", "bdev ro is read-only"),
        (GLOBALS, "filename=4k io_submit_mode=offload", "remove io_submit_mode"),
        (GLOBALS, "filename=4k iomem=mmap", "remove iomem"),
        (GLOBALS, "filename=4k zonemode=zbd", "a bdev has no zones"),
        (GLOBALS, "filename=4k zone_append=1", "SPDK has zoned disks"),
        (GLOBALS, "filename=4k rw=read:512", "the skip of rw=512 splits"),
        (GLOBALS, "filename=4k bsrange=4k-1024g iodepth=1024", "cannot allocate"),
    ],
    ids=lambda value: "" if "ioengine" in value else value,
)
def test_a_mistake_gets_one_message(fio, common, job, words):
    fio.configure(memory("4k", block_size=4096), fio.image("ro", readonly=True))
    assert words in fio.refusal(job, common=f"{common} numjobs=3")


def test_an_image_that_a_server_holds_is_refused(fio, serve):
    fio.configure(fio.image("disk"))
    serve("--disk", "vm=disk.img")
    assert "disk.img" in fio.refusal("filename=disk rw=write")
    assert (fio.folder / "disk.img").read_bytes() == b"\xff" * SIZE


@pytest.mark.parametrize("stalled", [False, True])
def test_ctrl_c_ends_a_job_with_its_report(fio, stalled):
    fault = {"name": "EE_disk", "io_type": "write", "error_type": "pending", "queue_depth": 2}
    stall = [("bdev_error_inject_error", fault)] if stalled else []
    fio.configure(fio.image("disk"), ("bdev_error_create", {"base_name": "disk"}), *stall)
    process = fio.start("filename=EE_disk rw=write iodepth=8 time_based=1 runtime=1h")
    try:
        wait_for(lambda: set((fio.folder / "disk.img").read_bytes()[-4096:]) != {255}, "writes")
    finally:
        process.send_signal(signal.SIGINT)
        assert fio.finish(process) == 128 + stalled
    assert fio.jobs[0]["write"]["total_ios"] > 0
    assert ("gave up on 1 requests" in fio.errors) == stalled


def shortened(name):
    return (ROOT / "configs" / name).read_text().replace("runtime=10\n", "runtime=20ms\n")


@pytest.mark.parametrize("name", sorted(path.name for path in ROOT.glob("configs/*.fio")))
def test_the_example_job_files_run_and_only_on_a_disk_that_is_named(fio, name):
    fio.configure(fio.image("disk"))
    image = fio.folder / "disk.img"
    env = {"ENGINE": str(ENGINE), "CONFIG": "config.json", "BDEV": "", "DISK": ""}
    assert fio.attempt(text=shortened(name), env=env) > 0
    assert image.read_bytes() == b"\xff" * SIZE
    assert len(list(fio.folder.iterdir())) == 4

    jobs = fio.run(text=shortened(name), env=env | {"BDEV": "disk", "DISK": str(image)})
    assert [sum(moved(job)) > 0 for job in jobs] == [True] * 3
    assert (image.read_bytes() != b"\xff" * SIZE) == ("write" in name)


def test_a_servers_own_config_works(fio):
    [job] = fio.run(f"ferrule_conf={ROOT}/configs/ram-disk.json filename=Malloc0 size=1m")
    assert moved(job) == [MIB, 0, 0]
