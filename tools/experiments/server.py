"""A Ferrule server on one disk: to learn about the disk, or to serve it to a guest."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmark.process import BenchError
from experiments import drives
from experiments.drives import tool
from experiments.programs import PATIENCE, cpu_list, running, spell, tail
from experiments.settings import Settings
from experiments.storage import FABRICS, NVME, Disk, Facts, Storage
from ferrule_ctl.rpc import Client, NoServer


@contextlib.contextmanager
def access(storage: Storage) -> Iterator[list[str]]:
    """Makes the storage Ferrule's, and yields the commands that did."""
    with drives.bound(storage.disks if storage.kind == "pcie" else [], drives.VFIO) as commands:
        yield commands


def command(
    disk: Disk, writable: bool, settings: Settings, cores: int = 1, flags: Sequence[str] = ()
) -> list[object]:
    folder, mask = settings.scratch, f"[{cpu_list(settings.cpus[:cores])}]"
    words = [settings.server, "-m", mask, "-S", folder, "-r", folder / "rpc"]
    return [*words, *disk.flag(writable), *flags]


@contextlib.contextmanager
def serving(
    disk: Disk, writable: bool, settings: Settings, cores: int = 1, flags: Sequence[str] = ()
) -> Iterator[tuple[Client, str]]:
    """Yields a client and the command. The disk's socket has its name, in the scratch folder."""
    folder, cpus = settings.scratch, settings.cpus[:cores]
    rpc, log = folder / "rpc", folder / "log"
    words = command(disk, writable, settings, cores, flags)
    with (
        log.open("w") as output,
        running([*words, "--silence-noticelog"], cpus, output) as server,
    ):
        deadline = time.monotonic() + PATIENCE
        while server.poll() is None and time.monotonic() < deadline:
            try:
                client = Client([str(rpc)], PATIENCE)
                bdevs = client.call("bdev_get_bdevs")
            except NoServer:
                time.sleep(0.02)
                continue
            if bdevs and (folder / disk.name).exists():
                yield client, spell(words, cpus)
                return
            if "trying again" in tool.read(log):  # Ferrule would wait for the target for ever
                break
            time.sleep(0.02)
    lines = [line for line in tool.read(log).splitlines() if line.startswith("ferrule:")]
    message = tail("\n".join(lines)).removesuffix("; trying again")
    raise BenchError(message or f"ferrule did not open {disk.source()}; try `{spell(words)}`")


def examine(disk: Disk, settings: Settings) -> Facts:
    """Opens the disk read-only."""
    with serving(disk, False, settings) as (client, _):
        [bdev] = client.call("bdev_get_bdevs", name=disk.name)
        facts = Facts(bdev["num_blocks"] * bdev["block_size"], bdev["block_size"])
        for subsystem in ("keyring", "bdev"):
            facts.config += client.call("framework_get_config", name=subsystem)
        if disk.kind in NVME:
            [path] = bdev["driver_specific"]["nvme"]
            about = path["ctrlr_data"]
            facts.model, facts.firmware = about["model_number"], about["firmware_revision"]
            facts.serial, facts.nqn = about["serial_number"], about.get("subnqn", "")
            facts.nsid, facts.transport = path["ns_data"]["id"], path["trid"]
        if disk.kind in FABRICS:
            facts.nqn = facts.transport["subnqn"]
            facts.host_nqn = client.call("bdev_nvme_get_controllers")[0]["ctrlrs"][0]["host"]["nqn"]
    if disk.kind == "block":
        number = tool.device_number(Path(disk.address))[1:]
        facts.model = tool.read(Path("/sys/dev/block", number, "device/model"))
    return facts
