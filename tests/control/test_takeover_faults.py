"""A takeover that fails, at any step and on either side, loses nothing."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys

import pytest

from harness.blk import Disk, Op
from harness.model import Workload
from harness.protocol import Message, frame
from harness.server import TIMEOUT, wait_for
from harness.state import STATE, disks, image
from harness.takeover import HEADER, STEPS, Link, refusal, running

UNCOMMITTED = STEPS[: STEPS.index("committed")]


class Host:
    """A server with an image and a RAM disk, and a guest on each."""

    def __init__(self, serve, directory, stack):
        self.image = image(directory / "a.img")
        self.flags = STATE, "--disk", f"a={self.image}", "--disk", "b=ram:1M"
        self.server = serve(*self.flags)
        self.guests = [stack.enter_context(Disk(self.server.socket(name), 2)) for name in "ab"]
        self.workloads = [Workload(disk, seed) for seed, disk in enumerate(self.guests)]

    def check(self):
        """Its guests have lost nothing, it takes calls, and a takeover can still succeed."""
        with running(*self.workloads):
            self.server.rpc("ferrule_disk_add", disk="c=null:1M")
            self.server.take_over()
        models = [workload.finish() for workload in self.workloads]
        assert models[0] == self.image.read_bytes()


@pytest.fixture
def host(serve, workdir):
    with contextlib.ExitStack() as stack:
        yield Host(serve, workdir, stack)


def wait_given_up(server, times=1):
    wait_for(lambda: server.log().count("has not taken over") == times, "the server to go on")


def test_successor_killed_at_each_step_leaves_the_server_serving(host):
    for number, step in enumerate(UNCOMMITTED):
        with running(*host.workloads):
            link = Link(host.server)
            link.hold(step)
            link.successor.kill()
            link.successor.wait()
            link.close()
            wait_given_up(host.server, number)
    host.check()


def test_successor_that_hangs_while_guests_wait_is_given_up_and_never_writes(host):
    link = Link(host.server)
    with running(*host.workloads):
        link.hold("accepted")
        link.successor.send_signal(signal.SIGSTOP)
        wait_given_up(host.server)
    with running(*host.workloads):
        link.successor.send_signal(signal.SIGCONT)
        link.close()
        assert link.successor.wait(TIMEOUT) == 1
    host.check()


@pytest.mark.parametrize("step", STEPS[1:])
def test_predecessor_killed_at_each_step_is_a_crash_or_a_takeover(host, serve, step):
    link = Link(host.server)
    workload = host.workloads[0]
    workload.fill()
    link.hold(step)
    workload.fill()
    host.server.process.kill()
    host.server.process.wait()
    link.deliver()
    link.close()
    if step in UNCOMMITTED:
        assert link.successor.wait(TIMEOUT) == 1
        host.server.kill()
        serve(*host.flags)
        workload.disk.reconnect()
    else:
        host.server.process = link.successor
        host.workloads[1].finish()
    assert workload.finish() == host.image.read_bytes()


def test_successor_touches_nothing_before_the_commitment(host, workdir):
    host.workloads[0].finish()
    link = Link(host.server)
    link.hold("sealed")
    write = host.guests[0].submit(Op.WRITE, 0, b"w" * 512)
    files = {path: path.stat() for path in workdir.iterdir() if path.name != "ferrule.log"}
    link.hold("accepted")
    assert not host.guests[0].reap()
    for path, before in files.items():
        assert (path.stat().st_ino, path.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)
    link.finish()
    host.server.follow(link.successor)
    host.guests[0].finish(write)


def test_wrong_flags_are_refused(host, workdir):
    other = image(workdir / "other.img")
    state, _, a, _, b = host.flags
    with running(*host.workloads):
        assert "--no-such" in refusal(host.server, *host.flags, "--no-such", status=2)
        assert "give the same flags" in refusal(host.server, state, "--disk", a)
        assert "the state file" in refusal(host.server, "--disk", a, "--disk", b)
        assert "from a=" in refusal(host.server, state, "--disk", f"a={other}", "--disk", b)
    host.check()


def test_takeover_needs_a_running_server(serve):
    server = serve()
    server.stop()
    successor = server.start_successor(stderr=subprocess.PIPE, text=True)
    assert "leave out --takeover" in successor.communicate(timeout=TIMEOUT)[1]
    assert successor.returncode == 1


def test_image_that_was_swapped_is_not_given_to_the_guest(host, workdir):
    kept = host.image.rename(workdir / "kept.img")
    image(host.image)
    assert "bdev a" in refusal(host.server)
    kept.replace(host.image)
    wait_for(lambda: not host.server.rpc("ferrule_get_health")[0].get("cause"), "it to be seen")
    host.check()


def test_stalled_disk_is_named_while_the_others_go_on(host):
    server = host.server
    for name in "nm":
        server.rpc("bdev_null_create", name=name, num_blocks=2048, block_size=512)
    delays = {
        f"{kind}_{op}_latency": 100_000 for kind in ("avg", "p99") for op in ("read", "write")
    }
    server.rpc("bdev_delay_create", base_bdev_name="m", name="slow", **delays)
    server.rpc("vhost_create_blk_controller", ctrlr="slow", dev_name="slow")
    server.rpc("bdev_error_create", base_name="n")
    server.rpc("vhost_create_blk_controller", ctrlr="stuck", dev_name="EE_n")
    fault = {"name": "EE_n", "io_type": "write", "error_type": "pending"}
    server.rpc("bdev_error_inject_error", **fault)
    with Disk(server.socket("stuck")) as disk, Disk(server.socket("slow")) as slow:
        write = disk.submit(Op.WRITE, 0, bytes(512))
        link = Link(server)
        link.hold("prepared")
        slow.submit(Op.READ, 0, 512)
        wait_for(lambda: slow.inflight[0].heads() or slow.reap(), "the read to be taken")
        link.deliver()
        slow.drain()
        slow.read(0, 512)
        for workload in host.workloads:
            workload.run(50)
        assert "has not taken over" not in server.log()
        wait_given_up(server)
        link.close()
        assert link.successor.wait(TIMEOUT) == 1
        assert "has not taken over: disk stuck" in server.log()
        server.rpc("bdev_error_inject_error", **fault | {"io_type": "clear"})
        disk.finish(write)
        host.check()


def test_second_successor_waits_its_turn(host):
    link = Link(host.server)
    link.hold("described")
    second = host.server.start_successor(stderr=subprocess.PIPE, text=True)
    link.finish()
    host.server.follow(link.successor)
    # It waited as any client does, and so takes over from the first.
    host.server.follow(second)
    second.stderr.close()
    host.check()


def test_front_end_in_the_middle_of_a_message_is_hung_up_on_alone(host):
    connection = host.guests[1].connection
    connection.send_bytes(frame(Message.GET_FEATURES)[:5])
    host.guests[0].connection.barrier()
    host.server.take_over()
    assert connection.ended()
    host.guests[1].reconnect()
    host.check()


def test_server_that_is_told_to_stop_waits_for_no_successor(host):
    link = Link(host.server)
    link.hold("described")
    with host.server.connect():
        host.server.stop()
    assert "has not taken over: the running server is stopping" in host.server.log()
    link.close()
    assert link.successor.wait(TIMEOUT) == 1


def test_successor_that_is_told_to_stop_does_not_take_the_server_with_it(host):
    link = Link(host.server)
    link.hold("sealed")
    link.successor.terminate()
    with pytest.raises(AssertionError, match="told to stop"):
        link.hold("accepted")
    link.close()
    assert link.successor.wait(TIMEOUT) == 1
    host.check()


def test_successors_that_are_turned_away_do_not_disturb_the_first(host):
    hello = b'{"step":"hello","version":1,"descriptors":[]}'
    with contextlib.ExitStack() as stack:
        rivals = [stack.enter_context(host.server.connect()) for _ in range(40)]
        host.server.rpc("spdk_get_version")  # so they have all been accepted
        link = Link(host.server)
        link.hold("hello")
        link.deliver()
        for rival in rivals:
            rival.send(HEADER.pack(b"\x89FERRULE", len(hello)) + hello.replace(b"1", b"0"))
        link.finish()
        host.server.follow(link.successor)
    host.check()


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to be another user")
def test_another_user_cannot_take_over(host, workdir):
    workdir.chmod(0o755)
    host.server.rpc_path.chmod(0o666)
    hello = b'{"step":"hello","version":1,"descriptors":[]}'
    with socket.socket(socket.AF_UNIX) as client:
        script = "import os, socket, sys; os.setuid(65534)\n"
        script += "socket.socket(fileno=int(sys.argv[1])).connect(sys.argv[2])"
        command = sys.executable, "-c", script, str(client.fileno()), host.server.rpc_path
        subprocess.run(command, pass_fds=[client.fileno()], check=True)
        client.sendall(HEADER.pack(b"\x89FERRULE", len(hello)) + hello)
        _, length = HEADER.unpack(client.recv(HEADER.size, socket.MSG_WAITALL))
        answer = json.loads(client.recv(length, socket.MSG_WAITALL))
    assert (answer["step"], answer["descriptors"]) == ("failed", [])
    assert "is of user 65534" in answer["cause"]
    assert list(disks(host.server)) == ["a", "b"]


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to be another user")
def test_root_does_not_trust_a_socket_that_anyone_could_have_made(serve, workdir):
    server = serve()
    server.stop()
    workdir.chmod(0o1777)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(server.rpc_path))
        script = "import os, socket, sys; os.setuid(65534)\n"
        script += "socket.socket(fileno=int(sys.argv[1])).listen()"
        command = sys.executable, "-c", script, str(listener.fileno())
        subprocess.run(command, pass_fds=[listener.fileno()], check=True)
        successor = server.start_successor(stderr=subprocess.PIPE, text=True)
        assert "is of user 65534" in successor.communicate(timeout=TIMEOUT)[1]
    assert successor.returncode == 1
