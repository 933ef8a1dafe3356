"""A guest under verified load goes through the procedures of docs/moves.md, as they are written."""

import re
import shlex

from harness import move
from harness.ctl import Ctl
from harness.nvme_host import free_port
from harness.server import ROOT, Server
from harness.state import image
from lab.fio import Load
from lab.guest import Guest, vhost_disk

SIZE = 256 << 20
PAGE = (ROOT / "docs/moves.md").read_text()
MOVE, EVACUATE, PROVE = re.findall(r"```sh\n(.*?)\n```", PAGE, re.S)


def free_address():
    return f"127.0.0.1:{free_port()}"


def test_disk_moves_to_a_namespace_and_the_guest_is_evacuated(memory_folder):
    folder = memory_folder
    for name in "store", "host1", "host2":
        (folder / name).mkdir()
    with (
        Server(
            folder / "store", f"--disk=vm0={image(folder / 'store.img', SIZE)},no-socket"
        ) as store,
        Server(folder / "host2", *move.SERVER) as host2,
        Server(folder / "host1", *move.SERVER) as host1,
    ):
        ctl, address = Ctl(host1.rpc_path), free_address()
        url = f"nvme+tcp://{address}/nqn.2026-01.org.example:vm0"
        store.rpc("ferrule_export_add", disk="vm0", url=f"{url},any-host")
        ctl("add", f"vm0={image(folder / 'first.img', SIZE)}")
        ctl("limit", "vm0", "--write-bandwidth=1M")  # or fio fills the disk
        places = {
            "192.0.2.7": address,
            "192.0.2.8": free_address(),
            "/srv/disks": str(host2.directory),
            "--peer host2": f"--peer {host2.rpc_path}",
        }

        def follow(script):
            for old, new in places.items():
                script = script.replace(old, new)
            for program, *words in map(shlex.split, script.splitlines()):
                if program == "virsh":
                    follow(PROVE)
                    guest.migrate(*vhost_disk(host2.socket("vm0"), "vm0"))
                else:
                    ctl(*words)
                load.advance()

        disk = vhost_disk(host1.socket("vm0"), "vm0")
        with Guest(*disk, modules=["virtio_blk"], programs=["fio"]) as guest:
            # fio checks each write soon after it. These bytes must outlast every step.
            head = f"dd if=/dev/{guest.disk('vm0')} bs=64k count=16 iflag=direct | md5sum"
            guest.run(
                f"dd if=/dev/urandom of=/dev/{guest.disk('vm0')} bs=64k count=16 oflag=direct"
            )
            digest, load = guest.run(head), Load(guest, "vm0", "--offset=1M --size=250M")
            follow(MOVE)
            assert ctl.json("list")[0]["source"] == url
            ctl("move", "vm0", folder / "local.img")
            follow(EVACUATE)
            assert (ctl.json("list"), host2.rpc("ferrule_get_exports")) == ([], [])
            assert load.finish() > 0
            assert guest.run(head) == digest
