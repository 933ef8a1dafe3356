"""The messages of VMMs other than QEMU, in the order in which each sends them."""

import os

import pytest

from harness.blk import CONFIG, HEADER, Disk, Op, Status
from harness.memory import GIB, MIB, PAGE, GuestMemory, Region
from harness.protocol import Connection, Feature, Message, Protocol, Refused, pair
from harness.ring import Buffer
from harness.server import wait_for


class TableFirst(Disk):
    """The handshake that the Rust VMMs share: the owner first, and memory in one table."""

    FEATURES = Feature(sum(Feature)) & ~Feature.LOG_ALL
    PROTOCOL = Protocol.CONFIG

    def open(self):
        self.connection = Connection.open(self.path)
        self.tell(Message.SET_OWNER)
        self.features = self.FEATURES & self.connection.ask_number(Message.GET_FEATURES)

    def set_protocol(self):
        self.tell(Message.SET_PROTOCOL_FEATURES, self.protocol)
        self.connection.acks = Protocol.REPLY_ACK in self.protocol

    def connect(self):
        self.open()
        self.protocol = self.PROTOCOL & self.connection.ask_number(Message.GET_PROTOCOL_FEATURES)
        self.set_protocol()
        if Protocol.MQ in self.protocol:
            assert self.connection.ask_number(Message.GET_QUEUE_NUM) >= len(self.rings)
        self.first_config = self.read_config(CONFIG.size)

    def set_sizes(self):
        self.set_features()
        self.send_table()
        for ring in self.rings:
            self.tell(Message.SET_VRING_NUM, pair(ring.index, ring.size))

    def set_up(self, ring):
        ring.event_idx = Feature.EVENT_IDX in self.features
        self.tell(Message.SET_VRING_ADDR, ring.describe())
        self.tell(Message.SET_VRING_BASE, pair(ring.index, ring.avail[1]))
        self.tell(Message.SET_VRING_CALL, ring.index, [ring.call_fd])
        self.tell(Message.SET_VRING_KICK, ring.index, [ring.kick_fd])


class CloudHypervisor(TableFirst):
    PROTOCOL = Protocol(sum(Protocol)) & ~(Protocol.BACKEND_REQ | Protocol.RESET_DEVICE)

    def start(self, avail_as_base=True):
        self.set_sizes()
        self.share_inflight()
        for ring in self.rings:
            self.set_up(ring)
        for ring in self.rings:
            self.enable_ring(ring)

    def reconnect(self, avail_as_base=True):
        """It does not ask for the protocol features or the config again."""
        self.disconnect()
        self.open()
        self.set_protocol()
        self.start()


class Firecracker(TableFirst):
    FEATURES = Feature.VERSION_1 | Feature.EVENT_IDX | Feature.PROTOCOL_FEATURES | Feature.RO

    def start(self, avail_as_base=True):
        self.set_sizes()
        self.set_up(self.rings[0])
        self.enable_ring(self.rings[0])


class Crosvm(TableFirst):
    PROTOCOL = Protocol.CONFIG | Protocol.MQ | Protocol.REPLY_ACK

    def start(self, avail_as_base=True):
        self.set_features()
        self.send_table()
        for ring in self.rings:
            self.tell(Message.SET_VRING_NUM, pair(ring.index, ring.size))
            self.set_up(ring)
            self.enable_ring(ring)


def assert_every_region_is_served(disk):
    """Writes from the last page of each region, and reads into those pages in the other order."""
    pages = [region.end - PAGE for region in disk.memory.regions]
    data = [os.urandom(PAGE) for _ in pages]
    for page, content in zip(pages, data, strict=True):
        disk.memory.write(page, content)
    disk.finish(disk.post_data(Op.WRITE, 0, [Buffer(page, PAGE) for page in pages]))
    disk.finish(disk.post_data(Op.READ, 0, [Buffer(page, PAGE, True) for page in pages[::-1]]))
    assert [disk.memory.read(page, PAGE) for page in pages[::-1]] == data


@pytest.mark.parametrize("regions", [1, 8, 9, 15, 16, 32])
@pytest.mark.parametrize("vmm", [CloudHypervisor, Firecracker, Crosvm])
def test_handshake_with_a_table_of_many_regions(rig, vmm, regions):
    export = rig.export()
    with vmm(export.socket, memory=GuestMemory.adjacent([MIB] * regions)) as disk:
        assert CONFIG.unpack(disk.first_config)[0] * 512 == export.size
        assert_every_region_is_served(disk)


def test_cloud_hypervisor_reconnects_with_its_plugged_memory_in_one_table(own_rig):
    export = own_rig.export(faults=True)
    with CloudHypervisor(export.socket, 2) as disk:
        for number in range(31):
            disk.plug(Region(GIB + number * MIB, MIB))
        export.stall()
        for queue in 0, 1:
            disk.submit(Op.WRITE, queue * 512, b"x" * 512, queue=queue)
        export.wait_in_flight(2)
        own_rig.server.kill()
        own_rig.start()
        disk.reconnect()
        assert [request.status for request in disk.drain()] == [Status.OK] * 2
        assert disk.read(0, 1024) == b"x" * 1024
        assert_every_region_is_served(disk)


def test_crosvm_s_ring_is_served_when_it_is_full(rig):
    size = 32768
    with Crosvm(rig.export("null").socket, queue_size=size) as disk:
        (ring,) = disk.rings
        status = disk.buffer(b"\xff", writable=True)
        chain = [disk.buffer(HEADER.pack(Op.READ, 0)), disk.buffer(bytes(512), True), status]
        # Twice, so that the indexes wrap.
        for _ in range(2):
            for _ in range(size):
                ring.add(None, chain, direct=0)
            ring.publish()
            wait_for(lambda: ring.used_idx == ring.next_avail, "the whole ring")
            assert [length for _, length in ring.reap()] == [513] * size
        assert disk.memory.read(status.address, 1)[0] == Status.OK


def test_rings_past_the_total_are_refused_with_the_remedy(rig):
    disk = rig.export("null").attach(start=False)
    for index in [*range(32), 0]:
        disk.tell(Message.SET_VRING_NUM, pair(index, 32768))
    with pytest.raises(Refused):
        disk.tell(Message.SET_VRING_NUM, pair(32, 1))
    wait_for(lambda: "use fewer queues, or smaller ones" in rig.server.log(), "the remedy")
