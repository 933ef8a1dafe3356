"""Trouble on the host stays with the disk that has it."""

import os
import subprocess

import pytest

from harness.blk import TABLE, Op, Status
from harness.memory import KIB, MIB
from harness.protocol import ready
from harness.rig import FILE_BACKENDS, Rig
from harness.server import TIMEOUT


@pytest.mark.parametrize("seconds", [0, pytest.param(150, marks=pytest.mark.slow)])
def test_stalled_backend_delays_no_other_disk_and_loses_no_request(rig, seconds):
    export = rig.export(faults=True)
    disk = export.attach(2, 256)
    export.stall()
    for number in range(512):
        disk.submit(Op.WRITE, number * 512, b"x" * 512, queue=number % 2, shape=TABLE)
    export.wait_in_flight(512)
    assert not disk.connection.ended(seconds)
    rig.check_neighbour()
    assert not disk.reap()
    export.release()
    assert [request.status for request in disk.drain()] == [Status.OK] * 512
    assert disk.read(0, 512 * 512) == b"x" * 512 * 512


@pytest.mark.parametrize("backend", FILE_BACKENDS)
def test_full_file_system_fails_writes_until_there_is_room(workdir, backend):
    small = workdir / "small"
    small.mkdir()
    # The server gets a mount namespace of its own, with a file system of 1 MiB.
    script = 'mount -t tmpfs -o size=1m small "$0" && truncate -s 8M "$0/image" && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, small]
    if subprocess.run([*prefix, "true"], check=False).returncode:
        pytest.skip("needs user namespaces")
    with Rig(workdir, prefix=prefix) as rig:
        bdev = {"filename": str(small / "image"), "on_full": "fail"}
        disk = rig.export(backend, bdev=bdev).attach()
        data = os.urandom(768 * KIB)
        disk.write(0, data)
        # The first of these fits in part.
        for offset in MIB, 2 * MIB:
            assert disk.wait(disk.submit(Op.WRITE, offset, data)).status == Status.IOERR
        rig.check_neighbour()
        assert disk.read(0, len(data)) == data
        disk.discard(0, 2 * MIB)
        disk.write(2 * MIB, data)
        assert disk.read(2 * MIB, len(data)) == data


@pytest.mark.parametrize("closed", [False, True], ids=["unread", "closed"])
def test_log_that_nobody_reads_delays_nothing(workdir, closed):
    reader, writer = os.pipe2(os.O_NONBLOCK)
    os.write(writer, bytes(MIB))
    os.set_blocking(writer, True)
    with open(reader) as log, open(writer, "w") as stderr, Rig(workdir, stderr=stderr) as rig:
        if closed:
            log.close()
        for _ in range(20):
            export = rig.export("null")
            (ring,) = export.attach().rings
            ring.offer(0xFFFF)
            ring.publish()
            assert ready([ring.error_fd], TIMEOUT)
            assert export.connect().ended()
        rig.check_neighbour()
