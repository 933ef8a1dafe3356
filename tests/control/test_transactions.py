"""A call takes effect whole or not at all: over a kill, a failed save, or a lack of memory."""

import contextlib
import errno
import itertools
import json
import os
import resource
import select
import socket
import subprocess
from pathlib import Path

import pytest

from harness.blk import Disk
from harness.server import RpcError, wait_for
from harness.state import SANITIZED, STATE, cause, config, image, saved, settle
from harness.views import served

OFF = -1
MARK = b"the guest's".ljust(512)
SPLIT = {"base_bdev": "spare", "split_count": 2, "split_size_mb": 1}
COALESCING = {"ctrlr": "vm", "iops_threshold": 1000}

# A call, and the calls that undo it.
CHANGES = {
    "add": [
        ("ferrule_disk_add", {"disk": "new=new.img"}),
        ("ferrule_disk_remove", {"name": "new"}),
    ],
    "remove": [
        ("ferrule_disk_remove", {"name": "idle"}),
        ("ferrule_disk_add", {"disk": "idle=null:1M"}),
    ],
    "replace": [
        ("ferrule_disk_replace", {"name": "idle", "source": "null:2M"}),
        ("ferrule_disk_remove", {"name": "idle"}),
        ("ferrule_disk_add", {"disk": "idle=null:1M"}),
    ],
    "split": [("bdev_split_create", SPLIT), ("bdev_split_delete", {"base_bdev": "spare"})],
    "delete": [
        ("bdev_null_delete", {"name": "idle"}),
        ("vhost_delete_controller", {"ctrlr": "idle"}),
        ("ferrule_disk_add", {"disk": "idle=null:1M"}),
    ],
    "limit": [
        ("bdev_set_qos_limit", {"name": "vm", "rw_ios_per_sec": 7000}),
        ("bdev_set_qos_limit", {"name": "vm", "rw_ios_per_sec": 9000}),
    ],
    "coalescing": [
        ("vhost_controller_set_coalescing", COALESCING | {"delay_base_us": 7}),
        ("vhost_controller_set_coalescing", COALESCING | {"delay_base_us": 9}),
    ],
}


def populate(server, workdir):
    image(workdir / "new.img")
    server.rpc("ferrule_disk_add", disk=f"vm={image(workdir / 'vm.img', first_bytes=MARK)}")
    server.rpc("ferrule_disk_add", disk="idle=null:1M")
    server.rpc("bdev_null_create", name="spare", num_blocks=4096, block_size=512)
    make(server, CHANGES["limit"][1:] + CHANGES["coalescing"][1:])
    return server


def make(server, calls):
    for method, params in calls:
        server.rpc(method, **params)


def live(server):
    """What is in effect, without the UUIDs, which differ each time that a call is made."""
    bdevs = {
        bdev["name"]: (bdev["num_blocks"], bdev["assigned_rate_limits"])
        for bdev in server.rpc("bdev_get_bdevs")
    }
    sockets = {
        item["ctrlr"]: (item["backend_specific"], item["delay_base_us"])
        for item in server.rpc("vhost_get_controllers")
    }
    return bdevs, sockets


def without_uuids(calls):
    return sorted(json.dumps([method, params | {"uuid": 0}]) for method, params in calls)


def rehearse(server, workdir, change):
    """Returns what is in effect and what is saved, before the change and after it."""
    before = live(server), without_uuids(saved(workdir))
    make(server, CHANGES[change][:1])
    after = live(server), without_uuids(saved(workdir))
    make(server, CHANGES[change][1:])
    assert before != after
    return before, after


@pytest.mark.parametrize("change", ["add", "remove", "replace"])
def test_kill_at_any_step_of_a_call_leaves_all_of_it_or_none(faults, serve, workdir, change):
    server = populate(serve(STATE, env=faults.environment), workdir)
    before, after = rehearse(server, workdir, change)
    seen = []
    for steps in itertools.count():
        faults.steps = steps
        try:
            make(server, CHANGES[change][:1])
            answered = True
        except ConnectionError:
            answered = False
        server.kill()
        faults.steps = OFF
        server = settle(serve(STATE, env=faults.environment))
        seen.append((live(server), without_uuids(saved(workdir))))
        assert seen[-1] in ([after] if answered else [before, after]), f"after {steps} steps"
        if answered:
            break
        if seen[-1] == after:
            make(server, CHANGES[change][1:])
    assert before in seen


@pytest.mark.parametrize("change", CHANGES)
def test_call_that_cannot_be_saved_changes_nothing(serve, workdir, change):
    # The limit on the size of files would cut a log file short too.
    server = populate(serve(STATE, stderr=subprocess.DEVNULL), workdir)
    before = live(server), config(server), saved(workdir)
    method, params = CHANGES[change][0]
    limits = resource.prlimit(server.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(server.pid, resource.RLIMIT_FSIZE, (64, limits[1]))
    assert "nothing has changed" in cause(server, method, **params)
    assert (live(server), config(server), saved(workdir)) == before
    resource.prlimit(server.pid, resource.RLIMIT_FSIZE, limits)
    assert not server.socket("new").exists()
    with Disk(server.socket("idle")) as disk:
        assert disk.size == 1 << 20
        disk.read(0, 512)
    wait_for(lambda: not any(d["guest"] for d in server.rpc("ferrule_get_disks")))
    server.rpc(method, **params)
    assert config(server) == saved(workdir) != before[2]


def test_full_file_system_lets_a_removal_through(serve, workdir):
    small = workdir / "small"
    small.mkdir()
    script = 'mount -t tmpfs -o size=1m small "$0" && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, small]
    if subprocess.run([*prefix, "true"], check=False).returncode:
        pytest.skip("needs user namespaces")
    server = serve("--state-file=small/state.json", prefix=prefix)
    inside = Path(f"/proc/{server.pid}/root{small}")

    def fill():
        with (
            (inside / "filler").open("ab", buffering=0) as filler,
            pytest.raises(OSError, match=os.strerror(errno.ENOSPC)),
        ):
            while True:
                filler.write(bytes(4096))

    for name in "abc":
        server.rpc("ferrule_disk_add", disk=f"{name}=null:1M")
    for name in "abc":
        fill()
        server.rpc("ferrule_disk_remove", name=name)
        assert name not in served(server)
        assert saved(inside) == config(server)

    # What outgrows the reserve is refused, and that does not use the reserve up.
    fill()
    with pytest.raises(RpcError, match=os.strerror(errno.ENOSPC)):
        for number in range(1000):
            name = f"{number:0200}"
            server.rpc("bdev_passthru_create", name=name, base_bdev_name="x" * 200)
    assert saved(inside) == config(server)
    assert len(saved(inside)) == number
    fill()
    server.rpc("bdev_passthru_delete", name=f"{0:0200}")
    assert len(saved(inside)) == number - 1


def call_without_memory(server, faults, allocations, method, params):
    """Returns the reply, if there was memory for one, and whether the memory ran out."""
    with server.connect() as client:
        client.call("spdk_get_version")
        faults.allocations = allocations
        client.send({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
        client.sock.shutdown(socket.SHUT_WR)
        # The server may also wait for memory.
        while not select.select([client.sock], [], [], 0.1)[0] and faults.allocations:
            pass
        ran_out = faults.allocations == 0
        faults.allocations = OFF
        return client.receive(), ran_out


@pytest.mark.parametrize("change", CHANGES)
def test_call_that_runs_out_of_memory_is_whole_or_nothing(faults, serve, workdir, change):
    server = populate(serve(STATE, env=faults.environment), workdir)
    before, after = rehearse(server, workdir, change)
    stride = 1 if "FERRULE_SEEDS" in os.environ else 23
    with Disk(server.socket("vm")) as guest:
        for allocations in itertools.count(0, stride):
            reply, ran_out = call_without_memory(server, faults, allocations, *CHANGES[change][0])
            print(f"{allocations} allocations: {reply}")
            assert server.process.poll() is None
            assert reply
            kept = without_uuids(saved(workdir))
            assert kept in ([before[1], after[1]] if "error" in reply else [after[1]])
            expected = after if kept == after[1] else before
            if expected is after and "error" in reply:
                assert "check whether the call took effect" in reply["error"]["message"]
            with contextlib.suppress(AssertionError):
                wait_for(lambda expected=expected: live(server) == expected[0], timeout=10)
            assert (live(server), without_uuids(config(server))) == expected
            assert guest.read(0, 512) == MARK
            if expected is after:
                make(server, CHANGES[change][1:])
            if not ran_out:
                break
    assert allocations > 0
    assert expected is after


@pytest.mark.skipif(SANITIZED, reason="a sanitizer needs address space of its own")
def test_server_at_its_address_space_limit_keeps_its_guests(serve, workdir):
    server = populate(serve(STATE), workdir)
    with Disk(server.socket("vm")) as guest, server.connect() as client:
        client.call("spdk_get_version")
        before = live(server), saved(workdir)
        limits = resource.prlimit(server.pid, resource.RLIMIT_AS)
        resource.prlimit(server.pid, resource.RLIMIT_AS, (0, limits[1]))
        with pytest.raises(RpcError, match="memory"):
            client.call("ferrule_disk_add", disk="big=ram:256M")
        assert guest.read(0, 512) == MARK
        resource.prlimit(server.pid, resource.RLIMIT_AS, limits)
        assert (live(server), saved(workdir)) == before
        client.call("ferrule_disk_add", disk="big=ram:1M")
