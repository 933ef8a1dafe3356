"""Runs in the outer guest of test_nvme_nested.py: serves a drive to an inner guest's fio."""

import lab.guest
from harness.server import Server
from lab.fio import verify_command
from lab.guest import Guest, vhost_disk

DRIVE = "0000:00:10.0"
MARK = "written-by-the-inner-guest"
PATIENCE = 3600  # seconds: without KVM, the inner guest is emulated twice over


def main():
    lab.guest.TIMEOUT = PATIENCE
    with (
        Server("/run", "--disk", f"vm0=pcie://{DRIVE}") as server,
        Guest(
            *vhost_disk(server.socket("vm0"), "vm0"),
            *("-cpu", "qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt"),  # far quicker than "max" here
            modules=["virtio_blk"],
            memory="256M",
        ) as guest,
    ):
        print("the inner guest is up", flush=True)
        print(guest.run(verify_command("/dev/vda", "--bsrange=512-128k --size=8M"), PATIENCE))
        guest.run(f"echo {MARK} | dd of=/dev/vda conv=fsync", PATIENCE)
        print(server.log())


if __name__ == "__main__":
    main()
