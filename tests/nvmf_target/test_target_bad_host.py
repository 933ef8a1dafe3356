"""Hosts that break the rules lose their own connection, and delay nobody."""

import contextlib
import resource
import struct

import pytest

from harness import nvme_host as nvme
from harness.nvme_host import BLOCK, Controller, Queue, free_port
from harness.server import wait_for

KIB = 1024
HEADER_FIELD, SEQUENCE, HEADER_DIGEST, OUT_OF_RANGE, LIMIT, UNSUPPORTED = range(1, 7)


def patched(pdu, offset, value):
    return pdu[:offset] + value + pdu[offset + len(value) :]


def write_capsule(queue, size=BLOCK):
    return queue.capsule(nvme.WRITE, 1, (0, 0, size // BLOCK - 1), b"x" * size, in_capsule=True)[1]


def asked_for(queue):
    """Starts a write of two blocks, and returns its id and the tag of its R2T."""
    queue.start_write(0, b"x" * 2 * BLOCK, in_capsule=False)
    return struct.unpack_from("<HH", queue.receive()[2])


def after_a_write(queue):
    cid, tag = asked_for(queue)
    queue.send(queue.data_pdu(cid, tag, 0, bytes(2 * BLOCK)))
    assert queue.wait(cid).status == 0
    return queue.data_pdu(cid, tag, 0, b"x" * BLOCK)


def too_many(queue):
    starts = (queue.capsule(nvme.WRITE, 1, data=bytes(BLOCK), in_capsule=False) for _ in range(129))
    return b"".join(pdu for _, pdu in starts)


BAD_PDUS = {
    "type": (HEADER_FIELD, lambda q: patched(write_capsule(q), 0, b"\x09")),
    "second greeting": (HEADER_FIELD, lambda q: struct.pack("<BBBBI120x", 0, 0, 128, 0, 128)),
    "header length": (HEADER_FIELD, lambda q: patched(write_capsule(q), 2, b"\x18")),
    "data inside the header": (HEADER_FIELD, lambda q: patched(write_capsule(q), 3, b"\x08")),
    "short": (HEADER_FIELD, lambda q: patched(write_capsule(q), 4, bytes(4))),
    "endless": (LIMIT, lambda q: patched(write_capsule(q), 4, b"\xff" * 4)),
    "large capsule": (LIMIT, lambda q: write_capsule(q, 8 * KIB + BLOCK)),
    "too many commands": (SEQUENCE, too_many),
    "unasked data": (HEADER_FIELD, lambda q: q.data_pdu(0, 0, 0, b"x" * BLOCK)),
    "wild tag": (HEADER_FIELD, lambda q: q.data_pdu(asked_for(q)[0], 0xFFFF, 0, b"x" * BLOCK)),
    "another id": (HEADER_FIELD, lambda q: q.data_pdu(999, asked_for(q)[1], 0, b"x" * BLOCK)),
    "data after the end": (HEADER_FIELD, after_a_write),
    "gap": (OUT_OF_RANGE, lambda q: q.data_pdu(*asked_for(q), BLOCK, b"x" * BLOCK)),
    "excess": (OUT_OF_RANGE, lambda q: q.data_pdu(*asked_for(q), 0, b"x" * 3 * BLOCK)),
    "termination": (None, lambda q: q.pdu(nvme.H2C_TERMINATE, bytes(16))),
}


def test_a_bad_pdu_ends_its_connection_alone(subsystem):
    subsystem.namespace()
    controller = subsystem.controller()
    bystander = controller.queue()
    for name, (fault, make) in BAD_PDUS.items():
        queue = controller.queue()
        queue.send(make(queue))
        assert queue.await_end() == fault, name
        assert bystander.read(0, 2 * BLOCK) == bytes(2 * BLOCK), name
    subsystem.await_queues(2)


def test_a_bad_greeting_is_refused(subsystem):
    greeting = struct.pack("<BBBBI120x", 0, 0, 128, 0, 128)
    for fault, text in [
        (HEADER_FIELD, b"GET / HTTP/1.0\r\n\r\n"),
        (UNSUPPORTED, patched(greeting, 8, b"\x01")),
        (HEADER_FIELD, patched(greeting, 10, b"\x20")),
    ]:
        queue = subsystem.connection(greet=False)
        queue.send(text)
        assert queue.await_end() == fault


def test_damaged_data_fails_its_command_and_a_damaged_header_its_connection(subsystem):
    subsystem.namespace()
    queue = subsystem.controller().queue(digests=3)
    cid, pdu = queue.capsule(nvme.WRITE, 1, data=b"x" * BLOCK)
    queue.send(patched(pdu, 100, b"y"))
    answer = queue.wait(cid)
    assert (answer.status, answer.may_retry) == (0x022, True)
    cid, tag = asked_for(queue)
    queue.send(patched(queue.data_pdu(cid, tag, 0, b"x" * BLOCK, 0), 100, b"y"))
    queue.send(queue.data_pdu(cid, tag, BLOCK, b"x" * BLOCK))
    assert queue.wait(cid).status == 0x022
    assert queue.read(0, 2 * BLOCK) == bytes(2 * BLOCK)
    queue.send(patched(write_capsule(queue), 48, b"\x01"))
    assert queue.await_end() == HEADER_DIGEST


def never_read(queue):
    queue.send(b"".join(queue.capsule(2, 1, (0, 0, 255), length=128 * KIB)[1] for _ in range(128)))


def never_send(queue):
    for _ in range(128):
        queue.start_write(0, bytes(128 * KIB))


def test_hosts_that_hold_all_their_buffers_delay_nobody(subsystem):
    subsystem.namespace()
    hoarder = subsystem.controller()
    for hoard in (never_read, never_send) * 2:
        hoard(hoarder.queue(receive_buffer=4096))
    queue = subsystem.controller().queue()
    queue.write(0, b"x" * 128 * KIB)
    assert queue.read(0, 128 * KIB) == b"x" * 128 * KIB
    subsystem.rpc("nvmf_subsystem_remove_ns", nsid=1)
    assert len(subsystem.rpc("nvmf_subsystem_get_qpairs")) == 7


def test_hosts_that_stop_halfway_are_timed_out(serve):
    port = free_port()
    server = serve("--disk", "d=ram:1M,no-socket")
    server.rpc("nvmf_create_transport", trtype="TCP", host_timeout_ms=1500)
    url = f"nvme+tcp://127.0.0.1:{port}/{nvme.NQN},any-host"
    server.rpc("ferrule_export_add", disk="d", url=url)
    with Controller(port) as patient, Controller(port) as mortal:
        idle, orphaned = patient.queue(), mortal.queue()
        never_read(patient.queue(receive_buffer=4096))
        never_send(patient.queue())
        patient.queue().send(write_capsule(idle)[:40])
        patient.queue().send(write_capsule(idle)[:200])
        mortal.admin.run(nvme.SET_FEATURE, 0, (0x0F, 100))
        with Queue(port, greet=False) as silent, Queue(port) as shy:
            assert silent.await_end() is shy.await_end() is orphaned.await_end() is None
        wait_for(lambda: len(server.rpc("nvmf_subsystem_get_qpairs", nqn=nvme.NQN)) == 2)
        assert idle.read(0, BLOCK) == bytes(BLOCK)
    assert sum(it["dropped_qpairs"] for it in server.rpc("nvmf_get_stats")["poll_groups"]) == 7


@pytest.mark.parametrize("discover", [False, True])
def test_silent_connections_make_way_for_a_host(serve, discover):
    """128 descriptors leave room for 32 connections."""
    port = free_port()
    serve(
        *("--disk", "d=ram:1M,no-socket"),
        *("--export", f"d=nvme+tcp://127.0.0.1:{port}/{nvme.NQN},any-host"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128)),
    )
    with contextlib.ExitStack() as stack:
        early = stack.enter_context(Controller(port)).queue()
        silent = []
        for number in range(50):
            silent.append(stack.enter_context(Queue(port)))
            # Those that have made way count towards the address's share until they have ended.
            allowed = (0,) if number < 30 else (0, 0x181)
            assert not discover or silent[-1].connect(nvme.DISCOVERY).status in allowed
        late = stack.enter_context(Controller(port)).queue()
        assert early.read(0, BLOCK) == late.read(0, BLOCK) == bytes(BLOCK)
        assert silent[0].await_end() is None


def test_an_address_has_a_share_of_discovery(subsystem):
    for _ in range(32):
        subsystem.controller(nqn=nvme.DISCOVERY)
    refusal = subsystem.connection().connect(nvme.DISCOVERY)
    assert (refusal.status, refusal.may_retry) == (0x181, True)


@pytest.mark.parametrize("ending", ["close", "keep-alive", "reset"])
def test_no_write_overtakes_one_that_a_lost_host_left_stuck(subsystem, target, ending):
    base = subsystem.bdev()
    target.rpc("bdev_error_create", base_name=base)
    faulty = subsystem.namespace(f"EE_{base}")
    subsystem.namespace()
    target.rpc("bdev_error_inject_error", name=faulty, io_type="write", error_type="pending")

    def counts():
        [stats] = target.rpc("bdev_get_iostat", name=faulty)["bdevs"]
        return stats["queue_depth"], stats["num_write_ops"]

    lost = subsystem.controller()
    old = lost.queue()
    old.start_write(0, b"o" * BLOCK)
    wait_for(lambda: counts() == (1, 0))
    if ending == "close":
        old.close()
    elif ending == "keep-alive":
        lost.admin.run(nvme.SET_FEATURE, 0, (0x0F, 100))
    else:
        lost.set_property(nvme.CC, 0)
        assert lost.get_property(nvme.CSTS) == 1  # the reset is not done
    wait_for(
        lambda: [
            it
            for it in subsystem.rpc("nvmf_subsystem_get_qpairs")
            if (it["qid"], it["state"]) == (1, "deactivating")
        ]
    )

    controller = subsystem.controller()
    new, fleeting = controller.queue(), controller.queue()
    retry = new.start_write(0, b"n" * BLOCK)
    fleeting.start_write(1, b"f" * BLOCK)
    assert new.read(0, BLOCK) == fleeting.read(1, BLOCK) == bytes(BLOCK)
    new.write(0, b"n" * BLOCK, nsid=2)
    assert retry not in new.answers and counts() == (1, 0)
    fleeting.close()
    subsystem.await_queues(3 if ending == "keep-alive" else 4)
    target.rpc("bdev_error_inject_error", name=faulty, io_type="clear")
    assert new.wait(retry).status == 0
    assert new.read(0, 2 * BLOCK) == b"n" * BLOCK + bytes(BLOCK)
