"""The end of tools/demo: a guest runs fio on a disk, with the QEMU arguments that ferrule gives."""

import shlex
import sys
import tempfile
from pathlib import Path

from harness.server import Server
from lab import accelerator
from lab.fio import verify_command
from lab.guest import Guest
from lab.qemu import GuestError


def demonstrate() -> None:
    with tempfile.TemporaryDirectory(prefix="ferrule-") as folder:
        with Path(folder, "disk.img").open("wb") as image:
            image.truncate(1 << 30)
        print("\n$ ferrule --disk vm0=disk.img")
        with Server(folder, "--disk", "vm0=disk.img") as server:
            arguments = server.output().strip()
            print(f"{arguments}\n\n{accelerator.describe()}")
            print("Booting a guest with these QEMU arguments...")
            devices = shlex.split(arguments)
            with Guest(*devices, memory=None, modules=["virtio_blk"], programs=["fio"]) as guest:
                command = verify_command(f"/dev/{guest.disk('vm0')}", "--bs=4k --size=32M")
                print(f"\nguest$ {command}")
                status, output = guest.attempt(command)
    print(output)
    if status:
        raise GuestError(f"fio failed with status {status}")
    print("Verified: the guest read back every block that it wrote.")
    if guest.emulated:
        print("The guest was emulated: these figures show QEMU's speed, not ours.")


def main() -> int:
    try:
        demonstrate()
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        print(f"demo: {str(error).strip() or repr(error)}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
