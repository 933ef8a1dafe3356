"""What live migration needs of the server: the dirty log, and rings that stop cleanly."""

import pytest

from harness.blk import Op, Status
from harness.memory import GIB, KIB, MIB, PAGE, DirtyLog, Region, pages
from harness.model import Workload
from harness.protocol import Feature, Message, pair, ready
from harness.rig import BACKENDS
from harness.ring import Buffer
from harness.server import wait_for


def written_pages(request):
    buffers = (buffer for buffer in request.buffers if buffer.writable)
    return set().union(*(pages(buffer.address, buffer.length) for buffer in buffers))


def used_pages(ring):
    return pages(ring.used_address, ring.used.nbytes)


@pytest.mark.parametrize("backend", BACKENDS)
def test_log_holds_the_pages_that_were_written_and_no_others(rig, backend):
    disk = rig.export(backend).attach()
    region = disk.plug(Region(4 * GIB, MIB))
    log = disk.start_logging()
    status = Buffer(region.end - 1, 1, True)
    spread = [
        Buffer(region.start + 100, 70 * PAGE, True),
        Buffer(region.start + 99 * PAGE, 512, True),
    ]
    for op, buffers in [
        (Op.READ, spread),
        (Op.READ, [Buffer(region.start + 7 * PAGE, 2 * PAGE, True)]),
        (Op.WRITE, [Buffer(region.start, PAGE)]),
        (Op.GET_ID, [Buffer(region.start + PAGE - 10, 20, True)]),
        (Op.FLUSH, []),
        (99, []),
    ]:
        rig.wait_asleep()
        log.clear()
        request = disk.wait(disk.post([disk.buffer(bytes([op]) + bytes(15)), *buffers, status]))
        rig.wait_asleep()
        assert log.pages() == written_pages(request) | used_pages(disk.rings[0]), op


@pytest.mark.parametrize("without", [0, Feature.EVENT_IDX], ids=["index", "flags"])
def test_log_covers_each_part_of_the_used_ring(rig, without):
    disk = rig.export().attach(queue_size=2048, without=without)
    (ring,) = disk.rings
    disk.reset(first_index=1023)  # this element lies across the second and third of five pages
    log = disk.start_logging()
    rig.wait_asleep()
    log.clear()
    disk.read(0, 512)
    expected = pages(ring.used_address, 4) | pages(ring.used_address + 4 + 8 * 1023, 8)
    if ring.event_idx:
        expected |= pages(ring.avail_event_address, 2)
    wait_for(lambda: expected <= log.pages(), "the used ring to be logged")


def test_used_ring_is_logged_at_the_address_given_for_it(rig):
    disk = rig.export().attach()
    log = disk.start_logging()
    disk.tell(Message.SET_VRING_ADDR, disk.rings[0].describe(log=True)[:-8] + pair(5 * PAGE, 0))
    disk.read(0, 512)
    wait_for(lambda: 5 in log.pages(), "the used ring to be logged")


def test_pages_are_logged_after_the_data_has_landed(rig):
    export = rig.export(faults=True)
    disk = export.attach()
    log = disk.start_logging()
    export.stall()
    request = disk.submit(Op.READ, 0, 64 * KIB)
    export.wait_in_flight(1)
    log.clear()  # the front end has copied these pages, with their old content
    export.release()
    disk.finish(request)
    assert written_pages(request) <= log.pages()


def test_request_from_before_logging_began_is_logged_if_it_ends_after(rig):
    disk = rig.export(delay_us=100_000).attach()
    request = disk.submit(Op.READ, 0, 64 * KIB)
    wait_for(lambda: disk.inflight[0].heads() or disk.reap(), "the request to be taken")
    log = disk.start_logging()
    disk.reap()
    ended_before = request.status is not None
    disk.finish(request)
    assert ended_before or written_pages(request) <= log.pages()


def test_log_is_replaced_and_switched_off_under_load(rig):
    disk = rig.export("aio").attach(2)
    workload = Workload(disk, seed=12, span=MIB)
    for offset in 0, PAGE, 0:
        workload.fill()
        disk.set_log(DirtyLog(disk.memory.regions[-1].end, offset))
        disk.drain()
        workload.check()
        workload.fill()
        assert set().union(*map(written_pages, disk.drain())) <= disk.log.pages()
        workload.check()
    log, disk.log = disk.log, None
    disk.set_log(None)
    log.clear()
    workload.run(50)
    workload.finish()
    assert not log.pages()
    log.close()


def test_stopping_a_ring_waits_for_a_stalled_backend_and_holds_up_nothing_else(rig):
    export = rig.export(faults=True)
    disk = export.attach(2)
    export.stall("write")
    writes = [disk.submit(Op.WRITE, number * 512, b"x" * 512) for number in range(3)]
    export.wait_in_flight(3)
    disk.connection.send(Message.GET_VRING_BASE, pair(0, 0))
    rig.check_neighbour()
    assert disk.read(0, 512, queue=1) == bytes(512)
    assert not ready([disk.connection.sock], 0.1)
    export.release()
    assert disk.connection.reply(Message.GET_VRING_BASE)[0] == pair(0, 3)
    disk.reap()
    assert [request.status for request in writes] == [Status.OK] * 3


def test_stopped_ring_leaves_guest_memory_alone(rig):
    disk = rig.export().attach()
    (ring,) = disk.rings
    disk.read(0, 512)
    assert disk.stop() == [1]
    request = disk.submit(Op.READ, 0, 512)
    before = bytes(ring.used)
    ring.kick()
    rig.check_neighbour()
    assert bytes(ring.used) == before
    disk.start()
    assert disk.finish(request) == bytes(512)


def test_guest_moves_between_two_servers_that_share_an_image(rig, own_rig):
    shared = {"allow_shared": True}
    source = rig.export("aio", size=MIB, bdev=shared)
    destination = own_rig.export("uring", size=MIB, bdev=shared | {"filename": str(source.image)})
    disk = source.attach(2)
    workload = Workload(disk, seed=13)
    for export in destination, source, destination:
        disk.start_logging()
        workload.run(50)
        workload.fill()
        disk.stop()
        disk.set_log(None)
        disk.forget_inflight()
        disk.path = export.socket
        disk.reconnect()
    assert workload.finish() == source.image.read_bytes()
