"""A guest verifies an encrypted RBD image across kills, a takeover and a live migration."""

import contextlib

from harness.ceph import Cluster
from harness.ctl import Ctl
from harness.server import Server
from harness.state import settle
from lab.fio import Load
from lab.guest import Guest, vhost_disk

SECRET = "the-guest-wrote-this-in-plain-text"


def test_encrypted_image_outlives_kills_and_a_migration(folder):
    here, there, key = folder / "source", folder / "destination", folder / "vm.key"
    with contextlib.ExitStack() as stack:

        def serve(place, *flags):
            place.mkdir(exist_ok=True)
            return settle(stack.enter_context(Server(place, *flags)))

        cluster = stack.enter_context(Cluster())
        # Small objects, since the OSD keeps each in memory up to its last byte that was written.
        cluster.rbd("create", "vm", "--size=4G", "--object-size=16K")
        with serve(here) as server:
            Ctl(server.rpc_path)("luks-format", cluster.source("vm"), key)
        disk = f"--disk=vm={cluster.source('vm')},luks-key={key}"

        source = serve(here, disk)
        devices = vhost_disk(source.socket("vm"), "vm")
        guest = stack.enter_context(Guest(*devices, modules=["virtio_blk"], programs=["fio"]))
        load = Load(guest, "vm")
        source.kill()
        source = serve(here, disk)
        load.advance()
        source.take_over()
        load.advance()
        assert len(cluster.blocklist()) == 1

        destination = serve(there, f"{disk},shared")
        guest.migrate(*vhost_disk(destination.socket("vm"), "vm"))
        load.advance()
        source.stop()
        assert len(cluster.blocklist()) == 1
        destination.kill()
        serve(there, disk)
        assert load.finish() > 0

        device = f"/dev/{guest.disk('vm')}"
        guest.run(f"echo {SECRET} | dd of={device} bs=4096 conv=sync oflag=direct")
        assert SECRET in guest.run(f"dd if={device} bs=4096 count=1 iflag=direct | tr -d '\\0'")
        prefix = cluster.ask("info", "vm")["block_name_prefix"]
        header, data = (
            cluster.run("rados", "-p", "rbd", "get", f"{prefix}.{number:016x}", "-")
            for number in (0, (2 << 20) // (16 << 10))
        )
        assert header.startswith(b"LUKS")
        assert any(data[:4096]) and SECRET.encode() not in data
