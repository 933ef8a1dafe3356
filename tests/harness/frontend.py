"""A vhost-user front end: the part that QEMU plays, one step at a time or all at once."""

import socket
import struct

from harness.memory import DirtyLog, GuestMemory, InflightArea
from harness.protocol import Connection, Feature, Message, Protocol, Refused, pair
from harness.ring import Ring


class FrontEnd:
    """Connects, shares `memory` (which it then owns) and starts `queues` rings.

    It takes every feature that is offered but those in `without` and `without_protocol`. Memory
    goes by slots unless MEM_SLOTS is left out. With start=False it only negotiates.
    """

    def __init__(
        self,
        path,
        queues=1,
        queue_size=128,
        *,
        memory=None,
        without=0,
        without_protocol=0,
        start=True,
    ):
        self.path = path
        self.memory = memory or GuestMemory()
        self.rings = [Ring(self.memory, index, queue_size) for index in range(queues)]
        self._wanted = sum(Feature) & ~int(without | Feature.LOG_ALL | Feature.RING_PACKED)
        self._wanted_protocol = sum(Protocol) & ~int(without_protocol)
        self.connection = self.back_channel = self.inflight = self.log = None
        self._closed = False
        try:
            self.connect()
            if start:
                self.start()
        except BaseException:
            self.close()
            raise

    def tell(self, message, payload=b"", fds=()):
        self.connection.tell(message, payload, fds)

    def connect(self):
        self.connection = connection = Connection.open(self.path)
        self.offered = Feature(connection.ask_number(Message.GET_FEATURES))
        self.features = self.offered & self._wanted
        self.offered_protocol = self.protocol = Protocol(0)
        if Feature.PROTOCOL_FEATURES in self.features:
            self.offered_protocol = Protocol(connection.ask_number(Message.GET_PROTOCOL_FEATURES))
            self.protocol = self.offered_protocol & self._wanted_protocol
            self.tell(Message.SET_PROTOCOL_FEATURES, self.protocol)
            connection.acks = Protocol.REPLY_ACK in self.protocol
        if Protocol.BACKEND_REQ in self.protocol:
            ours, theirs = socket.socketpair()
            self.back_channel = Connection(ours)
            with theirs:
                self.tell(Message.SET_BACKEND_REQ_FD, fds=[theirs.fileno()])
        self.tell(Message.SET_OWNER)
        self._memory_shared = False

    def read_config(self, size, offset=0):
        request = struct.pack("<III", offset, size, 0)
        reply = self.connection.ask(Message.GET_CONFIG, request + bytes(size))
        if not reply:
            raise Refused(Message.GET_CONFIG)
        assert (reply[:8], len(reply)) == (request[:8], len(request) + size)
        return reply[len(request) :]

    def set_features(self):
        self.tell(Message.SET_FEATURES, self.features | (Feature.LOG_ALL if self.log else 0))

    def share_inflight(self, queue_size=None):
        """Hands over the inflight area, after asking for one if there is none."""
        if not self.inflight:
            shape = len(self.rings), queue_size or self.rings[0].size
            self.connection.send(Message.GET_INFLIGHT_FD, InflightArea.PAYLOAD.pack(0, 0, *shape))
            payload, (fd,) = self.connection.reply(Message.GET_INFLIGHT_FD)
            self.inflight = InflightArea(fd, *InflightArea.PAYLOAD.unpack(payload)[:2], *shape)
        self.tell(Message.SET_INFLIGHT_FD, self.inflight.describe(), [self.inflight.fd])

    def forget_inflight(self):
        if self.inflight:
            self.inflight.close()
        self.inflight = None

    def send_table(self):
        regions = self.memory.regions
        table = pair(len(regions), 0) + b"".join(region.describe() for region in regions)
        self.tell(Message.SET_MEM_TABLE, table, [region.fd for region in regions])

    def send_region(self, message, region):
        self.tell(message, bytes(8) + region.describe(), [region.fd])

    def share_memory(self):
        if Protocol.MEM_SLOTS not in self.protocol:
            self.send_table()
        elif not self._memory_shared:
            for region in self.memory.regions:
                self.send_region(Message.ADD_MEM_REG, region)
        self._memory_shared = True

    def _change_memory(self, message, region):
        if Protocol.MEM_SLOTS in self.protocol:
            self.send_region(message, region)
        else:
            self.send_table()

    def plug(self, region):
        self.memory.add(region)
        self._change_memory(Message.ADD_MEM_REG, region)
        return region

    def unplug(self, region):
        """The region is the caller's again, to look at and to close."""
        self.memory.remove(region)
        self._change_memory(Message.REM_MEM_REG, region)

    def prepare(self):
        """Everything that comes between negotiation and the rings."""
        self.set_features()
        if Protocol.INFLIGHT_SHMFD in self.protocol:
            self.share_inflight()
        self.share_memory()
        if self.log:
            self._send_log()

    def enable_ring(self, ring, enabled=True):
        if Feature.PROTOCOL_FEATURES in self.features:
            self.tell(Message.SET_VRING_ENABLE, pair(ring.index, enabled))

    def start_ring(self, ring, base=None):
        ring.event_idx = Feature.EVENT_IDX in self.features
        self.tell(Message.SET_VRING_NUM, pair(ring.index, ring.size))
        self.tell(Message.SET_VRING_BASE, pair(ring.index, ring.used_idx if base is None else base))
        self.tell(Message.SET_VRING_ADDR, ring.describe(log=bool(self.log)))
        self.tell(Message.SET_VRING_ERR, ring.index, [ring.error_fd])
        self.tell(Message.SET_VRING_KICK, ring.index, [ring.kick_fd])
        self.tell(Message.SET_VRING_CALL, ring.index, [ring.call_fd])
        self.enable_ring(ring)

    def start(self, avail_as_base=False):
        self.prepare()
        for ring in self.rings:
            self.start_ring(ring, ring.avail[1] if avail_as_base else None)
        self.connection.barrier()

    def stop_ring(self, ring):
        """Returns the index at which the ring is to be resumed."""
        reply = self.connection.ask(Message.GET_VRING_BASE, pair(ring.index, 0))
        index, base = struct.unpack("<II", reply)
        assert index == ring.index
        return base

    def stop(self):
        for ring in self.rings:
            self.enable_ring(ring, False)
        return [self.stop_ring(ring) for ring in self.rings]

    def reset(self, first_index=0):
        """What a reboot of the guest does: empty rings and a new inflight area."""
        self.stop()
        self.forget_inflight()
        for ring in self.rings:
            ring.reset(first_index)
        self.start()

    def _send_log(self):
        self.connection.ask(Message.SET_LOG_BASE, self.log.describe(), [self.log.fd])

    def set_log(self, log):
        """Switches running rings to a DirtyLog, which it then owns, or with None to no log."""
        old, self.log = self.log, log
        if log:
            self._send_log()
        self.set_features()
        for ring in self.rings:
            self.tell(Message.SET_VRING_ADDR, ring.describe(log=bool(log)))
        self.connection.barrier()
        if old:
            old.close()

    def start_logging(self):
        self.set_log(DirtyLog(self.memory.regions[-1].end))
        return self.log

    def disconnect(self):
        for connection in self.connection, self.back_channel:
            if connection:
                connection.close()
        self.connection = self.back_channel = None

    def reconnect(self, avail_as_base=False):
        """Takes the rings and the inflight area, as they are, to whoever now listens at `path`."""
        self.disconnect()
        self.connect()
        self.start(avail_as_base)

    def close(self):
        if self._closed:
            return
        self._closed = True
        self.disconnect()
        for part in *self.rings, self.inflight, self.log, self.memory:
            if part:
                part.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
