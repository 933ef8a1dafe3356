"""What a host that keeps the rules gets from the target."""

import random
import struct

import pytest

from harness import nvme_host as nvme
from harness.nvme_host import BLOCK, DISCOVERY, HOST, address, free_port
from harness.server import wait_for

KIB = 1024
NAMESPACE_EVENTS, ANA_EVENTS, DISCOVERY_EVENTS = 1 << 8, 1 << 11, 1 << 31
FUA = 1 << 30
NO_FLOW_CONTROL = 4


def ranges(*pairs):
    return b"".join(struct.pack("<4xIQ", count, lba) for lba, count in pairs)


@pytest.mark.parametrize(
    ("seed", "options"),
    [
        (1, {}),
        (2, {"digests": 3, "alignment": 48}),
        (3, {"digests": 1, "alignment": 128, "flags": NO_FLOW_CONTROL}),
    ],
)
def test_random_commands_match_a_model(subsystem, seed, options):
    subsystem.namespace(subsystem.bdev(blocks=1024))
    queue = subsystem.controller().queue(**options)
    rng, model = random.Random(seed), bytearray(1024 * BLOCK)
    largest = 40 if options.get("digests") == 3 else 256  # the host's digest is slow
    for _ in range(100):
        count = rng.choice([1, 8, 16, 17, rng.randint(1, largest)])
        lba = rng.randint(0, 1024 - count)
        span = slice(lba * BLOCK, (lba + count) * BLOCK)
        kind = rng.choice(["read", "read", "write", "write", "zero", "deallocate", "flush"])
        if kind == "read":
            assert queue.read(lba, count * BLOCK) == model[span]
        elif kind == "write":
            model[span] = data = rng.randbytes(count * BLOCK)
            queue.piece = rng.choice([516, 4096, 40 * KIB, 128 * KIB])
            in_capsule = rng.choice([None, False])
            queue.write(lba, data, flags=rng.choice([0, FUA]), in_capsule=in_capsule)
        elif kind == "zero":
            model[span] = bytes(count * BLOCK)
            queue.run(nvme.WRITE_ZEROES, 1, (lba, 0, count - 1 | rng.choice([0, 1 << 25])))
        elif kind == "deallocate":
            model[span] = bytes(count * BLOCK)  # as a RAM disk then reads
            queue.run(nvme.DATASET, 1, (2, 4), ranges((lba + 1, count - 1), (0, 0), (lba, 1)))
        else:
            queue.run(nvme.FLUSH, 1)


def test_a_command_may_arrive_a_byte_at_a_time(subsystem):
    subsystem.namespace()
    controller = subsystem.controller()
    queue, data = controller.queue(digests=3), random.Random(4).randbytes(BLOCK)
    cid, pdu = queue.capsule(nvme.WRITE, 1, (7,), data)
    for at in range(len(pdu)):
        queue.send(pdu[at : at + 1])
        if at < 90 or at > len(pdu) - 8:
            controller.admin.run(nvme.KEEP_ALIVE)  # a turn of the reactor
    assert queue.wait(cid).status == 0
    assert queue.read(7, BLOCK) == data


def test_commands_wait_for_buffers(subsystem, target):
    """128 commands of 128 KiB need four times a queue's memory."""
    subsystem.namespace(subsystem.bdev(blocks=128 * 256))
    queue = subsystem.controller().queue()
    blocks = [bytes([number]) * 128 * KIB for number in range(128)]
    writes = [queue.start_write(256 * number, data) for number, data in enumerate(blocks)]
    assert [queue.wait(cid).status for cid in writes] == [0] * 128
    reads = [queue.start_read(256 * number, 128 * KIB) for number in range(128)]
    assert [queue.wait(cid).data for cid in reads] == blocks
    assert sum(it["buffer_waits"] for it in target.rpc("nvmf_get_stats")["poll_groups"]) >= 96


@pytest.mark.parametrize("size", [4 * KIB, 64 * KIB])
def test_a_null_disk_shows_nothing_of_other_requests(subsystem, target, size):
    subsystem.namespace()
    subsystem.namespace(subsystem.bdev("null"))
    layer = {"base_bdev_name": subsystem.bdev("null"), "name": f"layer{size}"}
    subsystem.namespace(target.rpc("bdev_passthru_create", **layer))
    queue = subsystem.controller().queue()
    for nsid in (2, 3):
        queue.write(0, b"secret.." * (size // 8))
        assert queue.read(0, size, nsid) == bytes(size)


def test_bad_commands_get_their_statuses(subsystem, target):
    subsystem.namespace()
    subsystem.namespace(readonly=True)
    faulty = "EE_" + (base := subsystem.bdev())
    target.rpc("bdev_error_create", base_name=base)
    target.rpc("bdev_error_inject_error", name=faulty, io_type="all", error_type="failure", num=2)
    subsystem.namespace(faulty)
    controller = subsystem.controller()
    queue, admin, block = controller.queue(), controller.admin, b"x" * BLOCK
    cases = [
        (0x080, queue.start_read(8192, BLOCK)),
        (0x080, queue.start_write(8191, 2 * block)),
        (0x080, queue.start_write(1 << 55, block)),  # in bytes it would wrap to 0
        (0x080, queue.start(nvme.DATASET, 1, (1, 4), ranges((0, 1), (8192, 1)))),
        (0x00B, queue.start_read(0, BLOCK, nsid=4)),
        (0x00B, queue.start(nvme.FLUSH, 0xFFFFFFFF)),
        (0x001, queue.start(0x05, 1, data=block)),
        (0x002, queue.start_read(0, 256 * KIB)),
        (0x00F, queue.start(nvme.READ, 1, (0, 0, 1), length=BLOCK)),
        (0x00F, queue.start(nvme.WRITE, 1, (0, 0, 1), block, sgl=(0, 2 * BLOCK, 1))),
        (0x00F, queue.start(nvme.DATASET, 1, (1, 4), ranges((0, 1)))),
        (0x011, queue.start(nvme.READ, 1, data=block)),
        (0x011, queue.start(nvme.READ, 1, sgl=(0, BLOCK, 0x40))),
        (0x016, queue.start(nvme.WRITE, 1, data=block, sgl=(8, BLOCK, 1))),
        (0x020, queue.start_write(0, block, nsid=2)),
        (0x020, queue.start(nvme.WRITE_ZEROES, 2)),
        (0x020, queue.start(nvme.DATASET, 2, (0, 4), ranges((0, 1)))),
        (0x281, queue.start_read(0, BLOCK, nsid=3)),
        (0x280, queue.start(nvme.FLUSH, 3)),
        (0x001, queue.start(nvme.FABRICS, nvme.PROPERTY_GET)),
    ]
    answers = [queue.wait(cid) for _, cid in cases]
    assert [(it.status, it.data) for it in answers] == [(status, b"") for status, _ in cases]
    assert queue.read(0, BLOCK) == bytes(BLOCK)
    assert admin.attempt(0x80).status == 0x001
    assert admin.attempt(nvme.IDENTIFY, 0, (0x55,), length=4096).status == 0x002
    assert admin.attempt(nvme.IDENTIFY, 0, (1,), length=512).status == 0x00F
    assert admin.attempt(nvme.GET_LOG, 0, (0x70,), length=4).status == 0x109
    assert admin.attempt(nvme.GET_LOG, 0, (2 | 255 << 16,), length=4).status == 0x00F
    assert admin.attempt(nvme.GET_LOG, 0, (2, 0, 1024), length=4).status == 0x002
    assert admin.attempt(nvme.SET_FEATURE, 0, (7, 1)).status == 0x00C


def test_the_controller_reports_what_it_has(subsystems, target):
    subsystem = subsystems(serial_number="S1", model_number="M1", min_cntlid=7, max_cntlid=7)
    bdev = subsystem.namespace(nsid=5, eui64="0102030405060708")
    controller = subsystem.controller()
    page = controller.identify(1)
    assert (page[4:24].rstrip(), page[24:64].rstrip(), controller.cntlid) == (b"S1", b"M1", 7)
    assert struct.unpack_from("<H", page, 386) == (1000,)  # the command quiesce time
    assert controller.namespaces() == [5] and controller.size(5) == 8192 * BLOCK
    assert controller.uuid(5) == target.rpc("bdev_get_bdevs", name=bdev)[0]["uuid"]
    assert controller.identify(0, 5)[120:128] == bytes(range(1, 9))
    assert controller.identify(0, 4) == bytes(4096)
    assert subsystem.connection().connect(subsystem.nqn).status == 0x181  # no id is left

    def listed(page, offset=0):
        words = struct.unpack_from("<256I", controller.log(page), offset)
        return {number for number, word in enumerate(words) if word & 1}

    def served(attempt, refusal):
        return {number for number in range(256) if attempt(number).status != refusal}

    queue, admin = controller.queue(), controller.admin
    assert listed(5, 1024) == served(lambda it: queue.attempt(it, 5), 0x001) - {nvme.FABRICS}
    assert listed(0) == served(lambda it: admin.attempt(nvme.GET_LOG, 0, (it,), length=4), 0x109)
    features = served(lambda it: admin.attempt(nvme.GET_FEATURE, 0, (it,), length=16), 0x002)
    assert listed(0x12) == features
    queue.write(0, bytes(BLOCK), nsid=5)
    assert struct.unpack_from("<Q", controller.log(2, 512), 80) == (1,)


def test_namespaces_come_grow_and_go_under_a_host(subsystem, target):
    subsystem.namespace()
    controller = subsystem.controller()
    queue = controller.queue()

    def changed_by(action):
        request = controller.expect_event(NAMESPACE_EVENTS)
        action()
        assert controller.admin.wait(request).result == 0x040002
        return struct.unpack_from("<II", controller.log(4))

    null = subsystem.bdev("null")
    assert changed_by(lambda: subsystem.namespace(null)) == (2, 0)
    queue.write(0, bytes(BLOCK), nsid=2)
    assert changed_by(lambda: target.rpc("bdev_null_resize", name=null, new_size=8)) == (2, 0)
    assert controller.size(2) == 8 << 20
    queue.write(16383, bytes(BLOCK), nsid=2)
    assert changed_by(lambda: subsystem.rpc("nvmf_subsystem_remove_ns", nsid=1)) == (1, 0)
    assert changed_by(lambda: target.rpc("bdev_null_delete", name=null)) == (2, 0)
    assert controller.namespaces() == []
    assert queue.wait(queue.start_read(0, BLOCK)).status == 0x00B
    assert changed_by(lambda: subsystem.namespace(nsid=2)) == (2, 0)
    assert queue.read(controller.size(2) // BLOCK - 1, BLOCK, nsid=2) == bytes(BLOCK)


def test_event_requests_are_limited_and_can_be_aborted(subsystem):
    admin = subsystem.controller().admin
    requests = [admin.start(nvme.EVENT) for _ in range(4)]
    assert admin.attempt(nvme.EVENT).status == 0x105
    assert admin.run(nvme.ABORT, 0, (requests[1] << 16,)).result == 0
    assert admin.wait(requests[1]).status == 0x007
    assert admin.run(nvme.ABORT, 0, (requests[1] << 16,)).result == 1


def test_ana_states_are_each_listeners_own(subsystems):
    subsystem, other_port = subsystems(ana_reporting=True), free_port()
    subsystem.namespace()
    subsystem.namespace()
    where = {"listen_address": address(other_port)}
    subsystem.rpc("nvmf_subsystem_add_listener", **where, ana_state="non_optimized")
    near, far = subsystem.controller(), subsystem.controller(other_port)

    def states(controller):
        log = controller.log(0x0C)
        assert struct.unpack_from("<8xH", log) == (2,)
        return list(struct.iter_unpack("<I4x8xB15xI", log[16:88]))

    assert states(far) == [(1, 2, 1), (2, 2, 2)]
    request = far.expect_event(ANA_EVENTS)
    change = {"ana_state": "inaccessible", "anagrpid": 2}
    subsystem.rpc("nvmf_subsystem_listener_set_ana_state", **where, **change)
    assert far.admin.wait(request).result == 0x0C0302
    assert (states(near), states(far)) == ([(1, 1, 1), (2, 1, 2)], [(1, 2, 1), (2, 3, 2)])
    queue = far.queue()
    barred = queue.wait(queue.start_write(0, bytes(BLOCK), nsid=2))
    assert (barred.status, barred.may_retry) == (0x302, True)
    near.queue().write(0, bytes(BLOCK), nsid=2)
    subsystem.rpc("nvmf_subsystem_set_ns_ana_group", nsid=2, anagrpid=1)
    queue.write(0, bytes(BLOCK), nsid=2)


def test_discovery_lists_what_a_host_may_use(subsystems, target):
    ours, theirs = subsystems(), subsystems()
    theirs.rpc("nvmf_subsystem_remove_host", host=HOST)
    service = ours.controller(nqn=DISCOVERY, keep_alive=60_000)
    own = (2, ours.nqn, "127.0.0.1", ours.port)
    assert service.discover() == [own]

    def changed_by(method, **params):
        # Reading the log lets the next event through, of which one may be from before.
        request = service.expect_event(DISCOVERY_EVENTS)
        target.rpc(method, **params)
        assert service.admin.wait(request).result == 0x70F002
        return service.discover()

    other = (2, theirs.nqn, "127.0.0.1", theirs.port)
    assert changed_by("nvmf_subsystem_add_host", nqn=theirs.nqn, host=HOST) == [own, other]
    referral = (1, DISCOVERY, "127.0.0.1", 9)
    assert changed_by("nvmf_discovery_add_referral", address=address(9)) == [own, other, referral]
    assert changed_by("nvmf_discovery_remove_referral", address=address(9)) == [own, other]


def test_only_named_hosts_connect_and_only_to_their_own_controllers(subsystems):
    subsystem, elsewhere, stranger = subsystems(), subsystems(), "nqn.2026-01.test:stranger"
    nqn, queue = subsystem.nqn, subsystem.connection()
    assert queue.attempt(nvme.IDENTIFY, 0, (1,), length=4096).status == 0x00C
    refusal = queue.connect(nqn, stranger)
    assert (refusal.status, refusal.may_retry) == (0x184, True)
    unknown = queue.connect(elsewhere.nqn)
    assert (unknown.status, unknown.result, unknown.may_retry) == (0x182, 0x10100, True)
    assert queue.connect("n" * 256).status == queue.connect("\udcff").status == 0x182
    assert queue.connect(nqn, size=129).result == queue.connect(nqn, size=0).result == 44

    subsystem.rpc("nvmf_subsystem_allow_any_host", allow_any_host=True)
    named, unnamed = subsystem.controller(), subsystem.controller(host=stranger)
    named_queue, unnamed_queue = named.queue(), unnamed.queue()
    assert queue.connect(nqn, stranger, 2, named.cntlid).status == 0x182
    assert queue.connect(nqn, HOST, 128, named.cntlid).result == 42
    assert queue.connect(nqn, HOST, 1, named.cntlid).status == 0x00C
    assert named_queue.connect(nqn, HOST, 2, named.cntlid).status == 0x00C

    subsystem.rpc("nvmf_subsystem_allow_any_host", allow_any_host=False)
    unnamed_queue.await_end()
    [left] = subsystem.rpc("nvmf_subsystem_get_controllers")
    assert (left["hostnqn"], left["num_io_qpairs"]) == (HOST, 1)
    subsystem.rpc("nvmf_subsystem_remove_host", host=HOST)
    named_queue.await_end()
    subsystem.await_queues(0)


def test_a_reset_closes_the_io_queues_and_the_controller_starts_again(subsystem):
    subsystem.namespace()
    controller = subsystem.controller()
    queue = controller.queue()
    controller.set_property(nvme.CC, 0)
    queue.await_end()
    wait_for(lambda: controller.get_property(nvme.CSTS) == 0)
    assert controller.admin.attempt(nvme.IDENTIFY, 0, (1,), length=4096).status == 0x00C
    controller.set_property(nvme.CC, 0x460001)
    assert controller.queue().read(0, BLOCK) == bytes(BLOCK)
    controller.set_property(nvme.CC, 0x464001)
    wait_for(lambda: controller.get_property(nvme.CSTS) == 0b1001)


def test_a_stream_of_writes_is_served_to_its_last_command(subsystem):
    """Such a stream is left to gather in the socket, and what follows it is too small to."""
    subsystem.namespace(subsystem.bdev(blocks=128 * 16))
    queue, rng = subsystem.controller().queue(), random.Random(5)
    for count in [127] * 8 + [64, 17, 1, 127, 2]:
        data = [rng.randbytes(16) * 512 for _ in range(count)]
        writes = [queue.capsule(nvme.WRITE, 1, (16 * n, 0, 15), it) for n, it in enumerate(data)]
        queue.send(b"".join(pdu for _, pdu in writes))
        assert [queue.wait(cid).status for cid, _ in writes] == [0] * count
        assert queue.read(16 * (count - 1), 8 * KIB) == data[-1]
