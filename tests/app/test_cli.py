"""The flags of ferrule, --disk, and how the process starts and ends."""

import contextlib
import os
import resource
import shlex
import shutil
import signal
import stat
import subprocess

import pytest

from harness.blk import Disk, Op, Status
from harness.cli import environment, refusal, run
from harness.server import FERRULE, TIMEOUT, RpcClient, wait_for

MIB = 1 << 20
NOBODY = 65534


def image(path, head=b""):
    path.write_bytes(head.ljust(MIB, b"\0"))
    return path


def sockets(directory):
    return sorted(path.name for path in directory.iterdir() if path.is_socket())


def test_help_and_version_exit_with_success(workdir):
    for flag, text in [("--help", "--disk"), ("-h", "-S"), ("--version", "v0"), ("-v", "v0")]:
        result = run(workdir, flag)
        assert result.returncode == 0
        assert text in result.stdout


@pytest.mark.parametrize(
    ("args", "status", "words"),
    [
        ("--dsik a=ram:1M", 2, "did you mean --disk?"),
        ("-m", 2, "-m needs a value"),
        ("-c a -c b", 2, "given twice"),
        ("disk.img", 2, "--disk NAME=SOURCE"),
        ("--disk disk.img", 2, "NAME=SOURCE"),
        ("-m [1000]", 1, "1000"),
        ("-m zebra", 2, "zebra"),
        ("-S nowhere", 1, "nowhere: No such file"),
        ("-r nowhere/rpc", 1, "nowhere/rpc"),
        ("-r disk.img", 1, "not a socket"),
        ("-r " + "x" * 120, 1, "too long"),
        ("-c nothing.json", 1, "nothing.json: cannot open"),
        ("--disk a=missing.img", 1, "missing.img"),
        ("--disk 'a=two\nlines'", 1, "lines"),
        ("--disk a=", 1, "give a path"),
        ("--disk a=iscsi://x", 1, "not a source"),
        ("--disk a=ram:lots", 1, "not a size"),
        ("--disk a=ram:-1G", 1, "not a size"),
        ("--disk a=ram:0", 1, "positive multiple"),
        ("--disk a=ram:1000B", 1, "512-byte"),
        ("--disk a=null:16E", 1, "too large"),
        ("--disk a=ram:1M,block-size=1000", 1, "power of two"),
        ("--disk a=ram:1M,seriel=x", 1, 'did you mean "serial"?'),
        ("--disk a=ram:1M,serial", 1, "needs a value"),
        ("--disk a=ram:1M,ro=maybe", 1, "on or off"),
        ("--disk a=disk.img,engine=spdk", 1, "aio, uring"),
        ("--disk a=disk,1.img", 1, "comma"),
        ("--disk a=ram:1M --disk a=ram:1M", 1, "name is taken"),
        ("--disk a=ram:1M --disk ../b=ram:1M", 1, "no slash"),
        ("--disk a=ram:1M --disk disk.img=ram:1M", 1, "not a socket"),
        ("--disk a=ram:1M --disk " + "b" * 120 + "=ram:1M", 1, "too long"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_no_socket(workdir, args, status, words):
    image(workdir / "disk.img")
    assert words in refusal(workdir, *shlex.split(args), status=status)


def test_a_start_is_spared_the_slow_parts_of_dpdk(serve, workdir):
    trace = workdir / "trace"
    strace = ["strace", "-Dqo", trace, "-e", "trace=/nanosleep,/access,/^mkdir"]
    serve(prefix=strace, env=os.environ | {"ASAN_OPTIONS": "detect_leaks=0"})
    calls = trace.read_text()
    assert "topology/core_id" in calls  # so DPDK's start was traced
    for slow in "tv_nsec=100000000", "tv_sec=1", "/node/node0/cpu", "mkdir":
        assert slow not in calls


def test_sizes_are_read_as_people_write_them(serve):
    sizes = {"4096": 4096, "4k": 4096, "64M": 64 * MIB, "1.5GB": 1536 * MIB, "2 TiB": 2 << 40}
    server = serve(*(f"--disk=d{i}=NULL:{text}" for i, text in enumerate(sizes)))
    assert [b["num_blocks"] * 512 for b in server.rpc("bdev_get_bdevs")] == list(sizes.values())


def test_disk_options_reach_the_bdev_and_the_controller(serve, workdir):
    image(workdir / "a,b.img")
    server = serve(
        "--disk=file=a,,b.img,RO,engine=uring,serial=x,,y", "--disk=ram=ram:1M,block_size=4k,ro=off"
    )
    file, ram = server.rpc("bdev_get_bdevs")
    assert file["driver_specific"]["uring"]["filename"] == "a,b.img"
    assert not file["supported_io_types"]["write"]
    assert (ram["block_size"], ram["num_blocks"]) == (4096, 256)
    blocks = [c["backend_specific"]["block"] for c in server.rpc("vhost_get_controllers")]
    assert [(b["serial"], b["readonly"]) for b in blocks] == [("x,y", True), ("ram", False)]


def test_qemu_arguments_are_quoted_for_the_shell_and_for_qemu(serve, workdir):
    words = shlex.split(serve("--disk", "it's $a,b=ram:1M", "--qemu-version=7.2").output())
    name = "ferrule-it_27s_20_24a_2cb"
    assert "memory-backend-memfd,id=mem,size=1G,share=on" in words
    assert words[-4:] == [
        "-chardev",
        f"socket,id={name},path={workdir}/it's $a,,b,reconnect=1",
        "-device",
        f"vhost-user-blk-pci,chardev={name}",
    ]


def test_image_that_looks_like_qcow2_is_served_with_a_warning_unless_it_is_raw(serve, workdir):
    image(workdir / "vm.img", b"QFI\xfb\0\0\0\3")
    for option, warned in ("", True), (",raw", False):
        with serve(f"--disk=a=vm.img{option}") as server:
            assert server.socket("a").is_socket()
            assert ("qemu-img convert" in server.log()) == warned


def test_second_writer_of_an_image_needs_the_shared_option(serve, workdir):
    image(workdir / "vm.img")
    serve("--disk=a=vm.img")
    assert "shared" in refusal(workdir, "--disk=b=vm.img")
    for option in ("shared", "allow_shared"):
        with plain_server(workdir, f"--disk=b=vm.img,{option}"):
            assert "b" in sockets(workdir)


@contextlib.contextmanager
def plain_server(directory, *args):
    """A server with neither -S nor -r. Yields what it has logged when it is ready."""
    with subprocess.Popen(
        [FERRULE, *args],
        cwd=directory,
        env=environment(directory),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as process:
        try:
            assert process.stdout.readline(), process.stderr.read()
            yield os.read(process.stderr.fileno(), 65536).decode()
        finally:
            process.terminate()
        assert process.wait(TIMEOUT) == 0


def test_instances_run_side_by_side_with_no_flag_but_disk(workdir):
    with plain_server(workdir, "--disk=a=ram:1M"), plain_server(workdir, "--disk=b=ram:1M") as log:
        assert f"RPC socket is {workdir}/b.rpc" in log
        for path, name in [("default.sock", "a"), ("b.rpc", "b")]:
            with RpcClient(workdir / path) as client:
                assert client.call("bdev_get_bdevs")[0]["name"] == name
        assert "in use" in refusal(workdir)
    assert not list(workdir.iterdir())


def test_live_sockets_are_refused_and_stale_ones_replaced(serve, workdir):
    first = serve("--disk=a=ram:1M")
    assert "in use" in refusal(workdir, "-r", first.rpc_path)
    assert "in use" in refusal(workdir, "--disk=a=ram:1M")
    first.kill()
    assert sockets(workdir) == ["a", "rpc.sock"]
    assert serve("--disk=a=ram:1M").rpc("vhost_get_controllers")[0]["ctrlr"] == "a"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_signal_ends_it_with_success_and_removes_the_sockets(serve, workdir, number):
    server = serve("--disk=a=ram:1M")
    with server.connect():
        server.process.send_signal(number)
        assert server.process.wait(TIMEOUT) == 0
    assert sorted(path.name for path in workdir.iterdir()) == ["ferrule.log", "ferrule.out"]


def test_stalled_write_holds_up_neither_other_calls_nor_shutdown(serve, workdir):
    path = image(workdir / "vm.img")
    server = serve()
    server.rpc("bdev_aio_create", name="file", filename="vm.img")
    server.rpc("bdev_error_create", base_name="file")
    latencies = {f"{kind}_{op}_latency": 1 for kind in ("avg", "p99") for op in ("read", "write")}
    server.rpc("bdev_delay_create", name="top", base_bdev_name="EE_file", **latencies)
    server.rpc("vhost_create_blk_controller", ctrlr="a", dev_name="top")
    server.rpc("bdev_error_inject_error", name="EE_file", io_type="write", error_type="pending")
    with Disk(server.socket("a")) as disk, server.connect() as deleter:
        write = disk.submit(Op.WRITE, 0, b"w" * 4096)
        wait_for(lambda: server.rpc("bdev_get_iostat", name="EE_file")["bdevs"][0]["queue_depth"])
        deleter.send({"id": 1, "method": "bdev_delay_delete", "params": {"name": "top"}})
        wait_for(lambda: disk.wait(disk.submit(Op.READ, 8192, 512)).status == Status.IOERR)
        assert len(server.rpc("bdev_get_iostat")["bdevs"]) == len(server.rpc("bdev_get_bdevs"))
        server.rpc("bdev_null_create", name="other", num_blocks=8, block_size=512)
        server.rpc("bdev_null_delete", name="other")
        server.stop()
        assert deleter.receive()["result"] is True
        disk.reap()
        assert write.status == Status.OK
    assert path.read_bytes()[:4096] == b"w" * 4096


def test_default_core_is_the_first_that_the_process_may_use(serve):
    core = max(os.sched_getaffinity(0))
    server = serve(prefix=["taskset", "-c", core])
    assert [r["lcore"] for r in server.rpc("framework_get_reactors")["reactors"]] == [core]


def test_descriptor_limit_is_raised(serve):
    server = serve(prefix=["prlimit", "--nofile=100:"])
    soft, hard = resource.prlimit(server.pid, resource.RLIMIT_NOFILE)
    assert soft == hard > 100


def test_it_serves_a_file_without_privileges(serve, workdir):
    path = image(workdir / "vm.img")
    user = {}
    if os.geteuid() == 0:
        # The build directory may be closed to that user.
        user = {"user": NOBODY, "group": NOBODY, "extra_groups": []}
        user["program"] = shutil.copy(FERRULE, workdir)
        for owned in (workdir, path):
            os.chown(owned, NOBODY, NOBODY)
    server = serve("--disk=a=vm.img", umask=0, **user)
    with Disk(server.socket("a")) as disk:
        disk.finish(disk.submit(Op.WRITE, 0, b"u" * 512))
    assert path.read_bytes()[:512] == b"u" * 512
    assert server.rpc_path.stat().st_uid != 0
    assert stat.S_IMODE(server.rpc_path.stat().st_mode) == 0o600
