"""A libvirt guest's life, with the server operated wholly through ferrulectl."""

import contextlib
import tempfile
from pathlib import Path

import pytest

from harness.ctl import FERRULECTL, Ctl
from harness.server import FERRULE, Server, wait_for
from lab.fio import Load
from lab.kernel import host
from lab.libvirt import Domain, Libvirt
from lab.qemu import TIMEOUT

SLOW = [pytest.mark.slow, pytest.mark.timeout(1800)]


@pytest.fixture
def place():
    with tempfile.TemporaryDirectory(prefix="ferrule-", dir="/var/tmp") as directory:
        Path(directory).chmod(0o755)
        yield Path(directory)


@pytest.fixture(params=["checkout", pytest.param("package", marks=SLOW)])
def programs(request, place):
    if request.param == "checkout":
        return FERRULE, FERRULECTL
    host("dpkg", "--extract", request.getfixturevalue("package"), place / "root")
    return place / "root/usr/bin/ferrule", place / "root/usr/bin/ferrulectl"


def test_a_domain_gains_and_loses_a_disk_and_outlives_the_server(programs, place):
    host("truncate", "-s", "16G", place / "root.img")
    host("truncate", "-s", "8M", place / "data.img")
    with contextlib.ExitStack() as stack:
        libvirt = stack.enter_context(Libvirt(place / "home"))

        def start():
            flags = ("--state-file", place / "state.json", "--socket-group", libvirt.gid)
            return stack.enter_context(Server(place, *flags, program=programs[0]))

        server = start()
        ctl = Ctl(server.rpc_path, programs[1])
        ctl("add", "boot=root.img", cwd=place)
        assert server.socket("boot").stat().st_mode & 0o777 == 0o660
        xml = ctl("xml", "boot", "--domain", "vm", "--memory", "512M", "--cpus", 1)
        guest = stack.enter_context(Domain(libvirt, xml))

        ctl("add", "data=data.img", cwd=place)
        plug = libvirt.write("data.xml", ctl("xml", "data"))
        libvirt.virsh("attach-device", "vm", plug, "--live")
        data = guest.disk("data")
        ctl("resize", "data", "16M")
        guest.until(f"[ $(cat /sys/block/{data}/size) = 32768 ]")
        guest.run(f"printf written | dd of=/dev/{data} bs=1M seek=12 conv=fsync")
        assert (place / "data.img").read_bytes()[12 << 20 :].startswith(b"written")
        assert "data" in ctl.refusal("remove", "data")
        libvirt.virsh("detach-device", "vm", plug, "--live")
        wait_for(lambda: ctl.json("list", "data")[0]["state"] == "listening", "unplug", TIMEOUT)
        ctl("remove", "data")

        # Only now, since libvirt 9.0 tells QEMU not to reconnect a hot-plugged disk.
        load = Load(guest, "boot")
        assert ctl.json("top", "--once")["disks"][0]["write_iops"] > 0
        guest.save_and_restore()
        load.advance()
        server.kill()
        start()
        assert load.finish() > 0
        ctl("doctor")
        assert [(d["name"], d["state"]) for d in ctl.json("list")] == [("boot", "connected")]
