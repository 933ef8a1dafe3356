"""Linux's dm-crypt and Ferrule each read what the other wrote."""

import hashlib
import random

from harness import luks
from harness.memory import MIB
from harness.model import assert_same
from harness.pool import read, write
from harness.server import Server, wait_for
from lab.guest import Guest, vhost_disk

HALF = MIB // 2
DATA = random.Random(1).randbytes(HALF)
KINDS = {"one": {"luks1": True}, "two": {}, "large": {"sector_size": 4096}}


def test_dm_crypt_copies_what_ferrule_wrote(folder, image):
    key = luks.key_file(folder / "key")
    paths = {name: image(f"{name}.img", luks.HEADER + 2 * HALF) for name in KINDS}

    with Server(folder) as server:

        def serve_all(option):
            for name, path in paths.items():
                server.rpc("ferrule_disk_add", disk=f"{name}={path},{option}")

        def remove_all():
            wait_for(lambda: not any(it["sessions"] for it in server.rpc("vhost_get_controllers")))
            for name in paths:
                server.rpc("ferrule_disk_remove", name=name)

        for name, params in KINDS.items():
            keyed = {"key_file": str(key), "key_is_random": True}
            server.rpc("ferrule_luks_format", source=str(paths[name]), **keyed, **params)
        serve_all(f"luks-key={key}")
        for name in KINDS:
            write(server, name, 0, DATA)
        remove_all()

        serve_all("raw")
        devices = [word for name in KINDS for word in vhost_disk(server.socket(name), name)]
        with Guest(
            *devices, modules=["virtio_blk", "dm_crypt", "ecb", "xts"], programs=[luks.CRYPTSETUP]
        ) as guest:
            for name in KINDS:
                digest = guest.run(f"""
                    printf '{key.read_text()}' | DM_DISABLE_UDEV=1 cryptsetup open \\
                        --disable-locks --key-file - /dev/{guest.disk(name)} {name}
                    disk=/dev/mapper/{name}
                    dd if=$disk of=$disk bs={HALF} count=1 seek=1 conv=fsync 2>/dev/null
                    head -c {HALF} $disk | md5sum
                """)
                assert hashlib.md5(DATA).hexdigest() in digest
        remove_all()

        serve_all(f"luks-key={key}")
        for name in KINDS:
            assert_same(read(server, name), DATA * 2, name)
