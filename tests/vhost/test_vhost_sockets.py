"""A disk's socket appears once, ready."""

import concurrent.futures
import contextlib
import ctypes
import os
import signal
import socket
import struct

import pytest

from harness.protocol import Connection, Message

IN_ATTRIB, IN_MOVED_FROM, IN_MOVED_TO, IN_CREATE, IN_DELETE = 0x4, 0x40, 0x80, 0x100, 0x200
EVENT = struct.Struct("iIII")


@contextlib.contextmanager
def watch(directory):
    """Yields a function that returns the (name, mask) of each change in the directory so far."""
    libc = ctypes.CDLL(None)
    with open(libc.inotify_init1(os.O_CLOEXEC | os.O_NONBLOCK), "rb", buffering=0) as file:
        masks = IN_ATTRIB | IN_MOVED_FROM | IN_MOVED_TO | IN_CREATE | IN_DELETE
        assert libc.inotify_add_watch(file.fileno(), bytes(directory), masks) >= 0

        def changes():
            data = file.read(1 << 20)
            while data:
                _, mask, _, length = EVENT.unpack_from(data)
                yield data[EVENT.size :][:length].rstrip(b"\0").decode(), mask
                data = data[EVENT.size + length :]

        yield changes


@pytest.mark.parametrize("longest", [False, True], ids=["short", "longest"])
def test_socket_appears_once_and_with_its_mode(rig, longest):
    name = "n" * (107 - len(f"{rig.directory}/") if longest else 1)
    bdev = rig.export().name
    before = set(os.listdir(rig.directory))
    with watch(rig.directory) as changes:
        rig.rpc("vhost_create_blk_controller", ctrlr=name, dev_name=bdev, socket_mode="0640")
        assert [mask for changed, mask in changes() if changed == name] == [IN_MOVED_TO]
    assert (rig.directory / name).stat().st_mode & 0o777 == 0o640
    assert set(os.listdir(rig.directory)) == before | {name}
    rig.rpc("vhost_delete_controller", ctrlr=name)


def test_draft_that_a_crash_left_is_replaced(rig):
    bdev = rig.export().name
    with socket.socket(socket.AF_UNIX) as draft:
        draft.bind(str(rig.directory / ".vm~"))
    rig.rpc("vhost_create_blk_controller", ctrlr="vm", dev_name=bdev)
    assert not (rig.directory / ".vm~").exists()
    rig.rpc("vhost_delete_controller", ctrlr="vm")


def test_200_clients_that_connect_as_their_sockets_appear_are_all_served(own_rig):
    bdev = own_rig.export("null").name
    names = [f"vm{number}" for number in range(200)]

    def create(name):
        own_rig.rpc("vhost_create_blk_controller", ctrlr=name, dev_name=bdev)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        created = [pool.submit(create, name) for name in names]
        for name, creation in zip(names, created, strict=True):
            path = own_rig.directory / name
            while not (path.exists() or creation.done()):
                pass
            with Connection.open(path) as connection:
                assert connection.ask_number(Message.GET_FEATURES)


def test_200_clients_fit_in_one_socket_s_backlog(own_rig):
    """A client that does not block, as QEMU's, fails when the backlog is full."""
    export = own_rig.export("null")
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(socket.socket(socket.AF_UNIX)) for _ in range(200)]
        with contextlib.ExitStack() as stopped:
            own_rig.server.process.send_signal(signal.SIGSTOP)
            stopped.callback(own_rig.server.process.send_signal, signal.SIGCONT)
            for client in clients:
                client.setblocking(False)
                client.connect(str(export.socket))
        assert Connection(clients[0]).ask_number(Message.GET_FEATURES)
        assert all(Connection(client).ended() for client in clients[1:])
