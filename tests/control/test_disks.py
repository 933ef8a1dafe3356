"""Disks made and removed in one step, and who may connect to their sockets."""

import errno
import os
import socket
import stat

import pytest

from harness.blk import Disk
from harness.cli import refusal
from harness.server import TIMEOUT
from harness.views import failure, names, served

NOBODY = 65534
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files away")


def contents(server):
    return names(server), list(served(server))


def access(path):
    status = path.stat()
    return status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode)


def test_disk_is_added_and_removed_in_one_step(serve):
    server = serve()
    added = server.rpc("ferrule_disk_add", disk="a=ram:1M,serial=s1")
    assert added == {"name": "a", "bdev": "a", "socket": str(server.socket("a"))}
    with Disk(server.socket("a")):
        assert failure(server, "ferrule_disk_remove", name="a").code == -errno.EBUSY
        assert contents(server) == (["a"], ["a"])
    server.rpc("ferrule_disk_remove", name="a")
    assert contents(server) == ([], [])
    assert failure(server, "ferrule_disk_remove", name="a").code == -errno.ENODEV


def test_disk_that_cannot_be_served_leaves_no_bdev(serve):
    server = serve("--disk=a=ram:1M")
    for disk, words in [
        ("a=null:1M", "name is taken"),
        ("x/b=ram:1M", "no slash"),
        ("b=ram:1M,socket-group=no-such", "no such group"),
        ("ram:1M", "NAME=SOURCE"),
    ]:
        assert words in failure(server, "ferrule_disk_add", disk=disk).data
        assert contents(server) == (["a"], ["a"])


def test_disk_that_something_else_uses_is_not_removed(serve):
    server = serve("--disk=a=ram:1M", "--disk=b=ram:1M")
    server.rpc("vhost_create_blk_controller", ctrlr="other", dev_name="a")
    server.rpc("bdev_error_create", base_name="b")
    assert "other serves it" in failure(server, "ferrule_disk_remove", name="a").data
    assert "stacked" in failure(server, "ferrule_disk_remove", name="b").data
    assert contents(server) == (["a", "b", "EE_b"], ["a", "b", "other"])


@as_root
def test_sockets_get_their_owner_group_and_mode_but_the_rpc_socket_does_not(serve):
    disks = ["--disk=a=ram:1M", "--disk=b=ram:1M,socket-owner=nobody,socket-mode=606"]
    server = serve(f"--socket-group={NOBODY}", *disks, umask=0)
    server.rpc("vhost_create_blk_controller", ctrlr="c", dev_name="a", socket_group="root")
    assert [access(server.socket(name)) for name in ("a", "b", "c", "rpc.sock")] == [
        (0, NOBODY, 0o660),
        (NOBODY, NOBODY, 0o606),
        (0, 0, 0o660),
        (0, 0, 0o600),
    ]


def test_socket_has_its_mode_before_it_listens(serve, workdir):
    trace = workdir / "trace"
    strace = ["strace", "-Dqfo", trace, "-e", "trace=bind,listen,/chmod"]
    environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}
    serve("--socket-mode=600", "--disk=a=ram:1M", prefix=strace, env=environment).stop()
    calls = trace.read_text().split("bind(")
    binds = [text.split("listen(")[0] for text in calls if f'"{workdir}/.a~"' in text]
    assert binds
    assert all("0600" in text for text in binds)


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--socket-owner=no-such", "no such user"),
        ("--socket-group=-1", "no such group"),
        ("--socket-mode=rw", "octal"),
        ("--socket-mode=4755", "octal"),
    ],
)
def test_bad_access_is_a_flag_error(workdir, flag, words):
    assert words in refusal(workdir, flag, status=2)


def test_systemd_hears_of_readiness_once_the_sockets_listen(serve, workdir):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(workdir / "notify"))
        systemd.settimeout(TIMEOUT)
        server = serve("--disk=a=ram:1M", env=os.environ | {"NOTIFY_SOCKET": f"{workdir}/notify"})
        assert systemd.recv(64) == b"READY=1"
        assert server.socket("a").is_socket()
        server.stop()
        assert systemd.recv(64) == b"STOPPING=1"
