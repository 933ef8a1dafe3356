"""An image that is plainly not raw is refused once, when it is added. Later it is the guest's."""

import shutil
import subprocess

import pytest

from harness.blk import Disk
from harness.state import STATE, cause, image, settle
from harness.views import names, served

HEADER = b"QFI\xfb\0\0\0\3".ljust(512, b"\0")
LUKS = "--object secret,id=key,data=test -o key-secret=key,iter-time=1"
MAKERS = {
    "qcow2": ("qcow2", "qemu-img create -f qcow2 image 1M"),
    "qed": ("qed", "qemu-img create -f qed image 1M"),
    "vhd": ("vhd", "qemu-img create -f vpc image 1M"),
    "fixed-vhd": ("vhd", "qemu-img create -f vpc -o subformat=fixed image 1M"),
    "luks": ("LUKS", f"qemu-img create -f luks {LUKS} image 1M"),
    "luks-header": ("LUKS", r"printf 'LUKS\272\276\000\001aes' >image; truncate -s 1M image"),
    **{
        tool: (tool, f"head -c 65536 /dev/urandom | {tool} >image")
        for tool in ("gzip", "xz", "zstd")
    },
}
# qemu-img takes seconds to time the derivation of a key.
FORMS = [pytest.param(form, marks=[pytest.mark.slow] * (form == "luks")) for form in MAKERS]


@pytest.mark.parametrize("form", FORMS)
def test_image_that_is_not_raw_is_refused_by_add_and_warned_of_by_create(serve, workdir, form):
    word, command = MAKERS[form]
    if "qemu-img" in command and not shutil.which("qemu-img"):
        pytest.skip("needs qemu-img")
    subprocess.run(command, shell=True, cwd=workdir, check=True)
    server = serve()
    message = cause(server, "ferrule_disk_add", disk="a=image")
    assert word in message
    assert ",raw" in message
    assert (names(server), served(server)) == ([], {})
    server.rpc("ferrule_disk_add", disk="a=image,raw")
    server.rpc("ferrule_disk_remove", name="a")
    server.rpc("bdev_aio_create", name="a", filename="image")
    server.stop()  # so that the log is whole
    (line,) = [line for line in server.log().splitlines() if "seems to be" in line]
    assert "warning" in line
    assert word in line


@pytest.mark.parametrize("origin", ["flag", "flag-and-state", "call"])
def test_header_that_a_guest_wrote_does_not_stop_the_next_start(serve, workdir, origin):
    image(workdir / "a.img")
    args = ["--disk=b=ram:1M"]
    args += [STATE] * (origin != "flag") + ["--disk=a=a.img"] * (origin != "call")
    server = serve(*args)
    if origin == "call":
        server.rpc("ferrule_disk_add", disk="a=a.img")
    with Disk(server.socket("a")) as guest:
        guest.write(0, HEADER)
    server.kill()
    server = settle(serve(*args))
    assert served(server) == {"a": "a", "b": "b"}
    with Disk(server.socket("a")) as guest:
        assert guest.read(0, 512) == HEADER
    server.stop()
    assert ("qcow2" in server.log()) == (origin == "flag")
