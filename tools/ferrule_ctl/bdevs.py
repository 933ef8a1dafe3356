"""The commands for what lies under disks: bdevs, and the paths of NVMe controllers."""

from ferrule_ctl import disks, text
from ferrule_ctl.command import Commands, Run
from ferrule_ctl.rpc import Json


def list_bdevs(run: Run) -> None:
    def row(bdev: Json) -> list[object]:
        size = text.size(bdev["num_blocks"] * bdev["block_size"])
        return [bdev["name"], size, bdev["block_size"], bdev["product_name"]]

    heads = ["BDEV", ">SIZE", ">BLOCK", "KIND"]
    run.show(run.client.call("bdev_get_bdevs"), lambda found: text.table(heads, map(row, found)))


def list_paths(run: Run) -> None:
    def row(path: Json) -> list[object]:
        return [path["controller"], path["state"], disks.uri(path["trid"])]

    heads = ["CONTROLLER", "STATE", "PATH"]
    run.show(disks.paths(run.client), lambda found: text.table(heads, map(row, found)))


def reconnect(run: Run) -> None:
    run.client.call("bdev_nvme_reset_controller", name=run.controller)
    if run.json:
        print("true")


def declare(command: Commands) -> None:
    command("bdevs", list_bdevs, "show the block devices and layers that disks are made of")
    command("paths", list_paths, "show NVMe controllers and their paths")

    option = command("reconnect", reconnect, "reset an NVMe controller now; its requests wait")
    option("controller", metavar="CONTROLLER", help="as `ferrulectl paths` shows it")
