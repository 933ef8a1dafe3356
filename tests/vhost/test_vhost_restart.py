"""The server ends, by kill -9 or SIGTERM, and another takes over the same rings."""

import collections
import os
import random
import time

import pytest

from harness.blk import Op, Status
from harness.memory import MIB
from harness.model import Workload
from harness.protocol import Feature, Protocol
from harness.rig import BACKENDS, FILE_BACKENDS
from harness.server import wait_for


def assert_all_completed_once(disk):
    """The Disk has refused any completion too many so far; no more may follow."""
    assert not disk.outstanding
    expected = [ring.next_avail for ring in disk.rings]
    assert disk.stop() == [ring.used_idx for ring in disk.rings] == expected
    if disk.inflight:
        assert not any(disk.inflight[ring.index].heads() for ring in disk.rings)


def migrate(disk):
    """Leaves the front end as on a migration's destination: used rings, but a new area."""
    disk.stop()
    disk.forget_inflight()
    disk.reconnect()


def kill_repeatedly(rig, kills, seed):
    """Runs a disk of each backend, and kills their server at random instants."""
    rng = random.Random(seed)
    exports = [rig.export(backend, size=MIB) for backend in BACKENDS]
    exports.append(rig.export("uring", size=MIB, delay_us=500))
    workloads = []
    for export in exports:
        disk = export.attach(3, without=rng.choice([0, Feature.EVENT_IDX]))
        disk.reset(first_index=0xFFFF - 50)
        keeps_data = export.backend in FILE_BACKENDS
        workloads.append(Workload(disk, rng.getrandbits(32), verify=keeps_data))
    counts = collections.Counter()
    for _ in range(kills):
        for workload in workloads:
            workload.run(rng.choice([0, 1, 30]))
            if rng.random() < 0.2:
                migrate(workload.disk)
                counts["migrations"] += 1
        for workload in workloads:
            workload.fill(publish=False)
        for workload in rng.sample(workloads, len(workloads)):
            workload.disk.publish()
        until = time.perf_counter() + 10 ** rng.uniform(-5.5, -2.7)
        while time.perf_counter() < until:
            pass
        rig.server.kill()
        counts["kills"] += 1
        for disk in (workload.disk for workload in workloads):
            for ring in disk.rings:
                queue = disk.inflight[ring.index]
                counts["requests in flight at a kill"] += len(queue.heads())
                counts["half-finished batches"] += queue.header.used_idx != ring.used_idx
        rig.start()
        for workload in workloads:
            workload.disk.reconnect(avail_as_base=rng.random() < 0.5)
    for export, workload in zip(exports, workloads, strict=True):
        model = workload.finish()
        assert_all_completed_once(workload.disk)
        if workload.verify:
            assert export.image.read_bytes() == model
        counts["requests"] += workload.completed
    return counts


def test_each_request_completes_once_over_kills_at_random_instants(own_rig):
    kill_repeatedly(own_rig, kills=12, seed=10)


@pytest.mark.slow
@pytest.mark.timeout(0)
def test_soak_of_kills(own_rig, capsys):
    seed = int(os.environ.get("FERRULE_SOAK_SEED", random.getrandbits(32)))
    print(f"FERRULE_SOAK_SEED={seed}")
    counts = kill_repeatedly(own_rig, int(os.environ.get("FERRULE_SOAK_KILLS", "1000")), seed)
    with capsys.disabled():
        print(f"\nseed {seed}:", ", ".join(f"{count} {what}" for what, count in counts.items()))


@pytest.mark.parametrize("avail_as_base", [False, True], ids=["used-base", "avail-base"])
@pytest.mark.parametrize("migrated", [False, True], ids=["booted", "migrated"])
def test_requests_are_replayed_in_their_order(own_rig, avail_as_base, migrated):
    export = own_rig.export(faults=True)
    disk = export.attach(2)
    if migrated:
        disk.reset(first_index=0xFFFA)
        disk.read(0, 512)
        migrate(disk)
    writes = [[], []]
    for ring in disk.rings:
        random.Random(ring.index).shuffle(ring.free)
    export.stall("write")
    # The second kill shows that new requests are ordered after those that were replayed.
    for last_life in False, True:
        for _ in range(5):
            for queue, requests in enumerate(writes):
                data = bytes([len(requests)]) * 512
                requests.append(disk.submit(Op.WRITE, queue * 512, data, queue=queue))
                disk.read(4096, 512, queue=queue)  # overtakes the writes
        own_rig.server.kill()
        own_rig.start()
        if last_life:
            export.warm()
        else:
            export.stall("write")
        disk.reconnect(avail_as_base)
    completed = disk.drain()
    for requests in writes:
        assert [request for request in completed if request in requests] == requests
    assert {request.status for request in completed} == {Status.OK}
    assert disk.read(0, 1024) == bytes([9]) * 1024
    assert_all_completed_once(disk)


def test_kill_before_the_first_request_after_a_migration_replays_nothing(own_rig):
    disk = own_rig.export().attach()
    for _ in range(5):
        disk.read(0, 512)
    migrate(disk)
    own_rig.server.kill()
    request = disk.submit(Op.READ, 0, 512)
    own_rig.start()
    disk.reconnect(avail_as_base=True)
    disk.finish(request)
    assert_all_completed_once(disk)


@pytest.mark.parametrize(
    ("published", "cleared"),
    [(False, 0), (True, 0), (True, 1), (True, 3)],
    ids=["linked", "published", "partly-cleared", "cleared"],
)
def test_half_finished_batch_is_repaired(rig, published, cleared):
    """Stages what a server leaves when it dies at each step of completing three of six writes."""
    disk = rig.export().attach()
    disk.reset(first_index=0xFFFE)
    disk.disconnect()
    rig.exports[0].wait_unused()
    ring, queue = disk.rings[0], disk.inflight[0]
    writes = [disk.submit(Op.WRITE, number * 512, b"x" * 512) for number in range(6)]
    for counter, request in enumerate(writes):
        queue.set_entry(request.head, True, counter)
    batch = [writes[4], writes[1], writes[2]]
    for number, request in enumerate(batch):
        previous = queue.header.last_batch_head
        queue.set_entry(request.head, number >= cleared, writes.index(request), previous)
        queue.set_header(last_batch_head=request.head)
        if published:
            disk.memory.write(request.buffers[-1].address, bytes([Status.OK]))
            ring.complete(request.head, 1)
    disk.reconnect()
    assert [request.status for request in disk.drain()] == [Status.OK] * 6
    replayed = [not (published and request in batch) for request in writes]
    assert [disk.read(number * 512, 512) == b"x" * 512 for number in range(6)] == replayed
    assert_all_completed_once(disk)


@pytest.mark.parametrize("backend", FILE_BACKENDS)
def test_sigterm_drains_requests(own_rig, backend):
    export = own_rig.export(backend, delay_us=200_000)
    disk = export.attach(2)
    data = os.urandom(16 * 4096)
    for number in range(16):
        disk.submit(Op.WRITE, number * 4096, data[number * 4096 :][:4096], queue=number % 2)

    def all_taken():
        return all(
            ring.used_idx + len(disk.inflight[ring.index].heads()) >= 8 for ring in disk.rings
        )

    wait_for(all_taken, "the server to take the requests")
    own_rig.server.stop()
    assert [request.status for request in disk.reap()] == [Status.OK] * 16
    assert export.image.read_bytes()[: len(data)] == data
    assert disk.connection.ended()
    assert not export.socket.exists()


def test_front_end_without_inflight_loses_nothing_over_sigterm(own_rig):
    exports = [own_rig.export("aio", size=MIB), own_rig.export("uring", size=MIB, delay_us=2000)]
    disks = [export.attach(3, without_protocol=Protocol.INFLIGHT_SHMFD) for export in exports]
    workloads = [Workload(disk, seed=11) for disk in disks]
    for avail_as_base in False, True, False:
        for workload in workloads:
            workload.run(40)
        for workload in workloads:
            workload.fill()
        own_rig.server.stop()
        for workload in workloads:
            workload.disk.reap()
            workload.check()
            workload.fill()
        own_rig.start()
        for disk in disks:
            disk.reconnect(avail_as_base)
    for export, workload in zip(exports, workloads, strict=True):
        assert workload.finish() == export.image.read_bytes()
        assert_all_completed_once(workload.disk)
