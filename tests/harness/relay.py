"""A TCP relay on loopback that plays a faulty network."""

import contextlib
import socket
import struct
import threading


class Link:
    """One connection through the relay. While it is held, neither bytes nor a close get across."""

    def __init__(self, near, far, flowing, rewrite):
        self._ends = near, far
        self.flowing = threading.Event()
        self.held = b""  # what the client sent last, while it waits here
        self.loses_close = False  # the server never learns that the client has gone
        self.tamper = None  # may change the next bytes from the server; None if it has not
        self.sent = 0  # bytes from the client
        self._rewrite = rewrite
        if flowing:
            self.flowing.set()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    @property
    def open(self):
        return self._thread.is_alive()

    def _run(self):
        near, far = self._ends
        with near, far:
            replies = threading.Thread(target=self._pump, args=(far, near), daemon=True)
            replies.start()
            self._pump(near, far)
            replies.join()

    def _pump(self, source, sink):
        outbound = source is self._ends[0]
        source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 20):
                if outbound and not self.flowing.is_set():
                    self.held = data
                self.flowing.wait()
                if outbound:
                    self.held = b""
                    self.sent += len(data)
                elif self._rewrite:
                    data = self._rewrite(data)
                elif self.tamper and (changed := self.tamper(data)) is not None:
                    data, self.tamper = changed, None
                with contextlib.suppress(OSError):  # the other direction may still have bytes
                    sink.sendall(data)
        self.flowing.wait()
        if not (outbound and self.loses_close):
            with contextlib.suppress(OSError):
                sink.shutdown(socket.SHUT_WR)

    def hang_up(self):
        """Only the client sees the connection end."""
        with contextlib.suppress(OSError):
            self._ends[0].shutdown(socket.SHUT_WR)

    def cut(self):
        for end in self._ends:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        self.flowing.set()
        self._thread.join()


class Relay:
    """Carries connections from `port` on `address` to port `target` on 127.0.0.1.

    For each connection, `rewriter` makes a function that all of the server's bytes pass through.
    """

    def __init__(self, target, address="127.0.0.1", rewriter=None):
        self._rewriter = rewriter
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self._listener = socket.create_server((address, 0), family=family)
        self.port = self._listener.getsockname()[1]
        self.target = target
        self.accepted = 0
        self._links = []
        self._refusing = self._frozen = False
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._accept, daemon=True)
        self._thread.start()

    @property
    def links(self):
        """The open connections, oldest first."""
        return [link for link in self._links if link.open]

    @property
    def sent(self):
        """Bytes from clients, over all connections."""
        return sum(link.sent for link in self._links)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                with self._lock:
                    self._admit(near)
                    self.accepted += 1

    def _admit(self, near):
        if not self._refusing:
            with contextlib.suppress(ConnectionError):
                far = socket.create_connection(("127.0.0.1", self.target))
                rewrite = self._rewriter and self._rewriter()
                self._links.append(Link(near, far, not self._frozen, rewrite))
                return
        near.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        near.close()

    def refuse(self):
        """Resets new connections."""
        with self._lock:
            self._refusing = True

    def cut(self):
        """Ends every connection, losing what is held, and refuses new ones."""
        self.refuse()
        for link in self.links:
            link.cut()

    def hold(self):
        """Stalls the present connections. New ones work."""
        for link in self.links:
            link.flowing.clear()

    def freeze(self):
        """Drops every packet, as TCP's users see that: present and new connections stall."""
        with self._lock:
            self._frozen = True
            self.hold()

    def restore(self):
        """Ends every fault, and delivers what was held."""
        with self._lock:
            self._refusing = self._frozen = False
            for link in self.links:
                link.flowing.set()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._listener.close()
        self.cut()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
