"""Takes a guest's local disks to another server, so that the guest can migrate there."""

import subprocess
import time
import uuid
from dataclasses import dataclass

from ferrule_ctl import disks, move, peer, rates, text
from ferrule_ctl.command import Commands, Run
from ferrule_ctl.rpc import Client, Failure, Json, Refused

# An evacuation's NQNs are random, but for this start, by which a later run knows them.
MARK = "e7ac0a7e"
NQN = f"nqn.2014-08.org.nvmexpress:uuid:{MARK}"
INCOMING = "~incoming"
LEAVE_SECONDS = 30  # for the old QEMU to exit, and its server to disconnect


def new_nqn() -> str:
    return NQN + str(uuid.uuid4())[len(MARK) :]


def say(run: Run, line: str) -> None:
    if not run.json:
        print(text.printable(line), flush=True)


def find_export(disk: Json) -> str | None:
    return next((url for one in disk["exports"] for url in one["urls"] if NQN in url), None)


def is_using(client: Client, name: str, url: str) -> bool:
    [disk] = disks.fetch(client, [name])
    return url[url.index(NQN) :].partition(",")[0] in (disk["source"] or "")


def release(client: Client, method: str, **params: object) -> None:
    """Makes a call that is refused until a guest or a host has disconnected."""
    deadline = time.monotonic() + LEAVE_SECONDS
    while True:
        try:
            client.call(method, **params)
            return
        except Refused as error:
            if "connected" not in str(error) or time.monotonic() > deadline:
                raise
            time.sleep(0.1)


def same_data(run: Run) -> None:
    there, proofs = peer.connect(run.peer, run.timeout), {}
    for pair in run.disks:
        name, _, their_name = pair.partition("=")
        proofs[name] = peer.prove(run.client, there, name, their_name or name)
        say(run, f"{name}: the same data: {proofs[name]}")
    if run.json:
        run.show(proofs, str)


@dataclass
class Evacuee:
    """One disk. Each step looks at what is done already, so a run can be repeated."""

    run: Run
    there: Client
    name: str
    source: str  # as the peer is to have it

    def __post_init__(self) -> None:
        [self.disk] = disks.fetch(self.run.client, [self.name])
        self.address, *options = disks.FIELD.findall(self.source) or [""]
        self.options = {disks.option_name(option): option for option in options}
        self.is_encrypted = "luks-key" in self.options
        # The peer cannot unlock what has yet to arrive, so ciphertext goes to a disk of its own.
        self.receiver = self.name + INCOMING * self.is_encrypted

    def their_disk(self, name: str) -> Json | None:
        return next((disk for disk in disks.fetch(self.there) if disk["name"] == name), None)

    def their_export(self) -> str | None:
        disk = self.their_disk(self.receiver)
        return find_export(disk) if disk else None

    def their_socket(self) -> str | None:
        """It has none until all the data is there, so no guest can migrate onto a part."""
        return (self.their_disk(self.name) or {}).get("socket")

    def has_moved(self) -> bool:
        url = self.their_export()
        return bool(url and is_using(self.run.client, self.name, url))

    def check(self) -> None:
        layers = (self.disk["source"] or "").split(" on ")[:-1]
        if not self.source:
            raise Failure(f"disk {self.name}: say where the peer is to keep it, as DISK=SOURCE")
        if not (self.disk["bdev"] and self.disk["socket"]):
            raise Failure(f"disk {self.name} lacks its storage or a socket; see `ferrulectl list`")
        if self.disk["read_only"]:
            raise Failure(f"disk {self.name} is read-only; copy it to the peer, and add it there")
        if "crypto" in layers or ("luks" in layers) != self.is_encrypted:
            raise Failure(f"disk {self.name}: give luks-key= if it has one here, and only then")
        is_path = not (disks.NOT_A_PATH.match(self.address) or disks.PASTED.match(self.address))
        if is_path and not self.address.startswith("/"):
            raise Failure(f"disk {self.name}: give the peer's path in full, from /")
        if self.is_encrypted and not self.address.startswith("/"):
            raise Failure(f"disk {self.name}: evacuate it to an image or a device; then move it")
        if kept := self.options.keys() & {"ro", "serial", "512e", "no-socket"}:
            raise Failure(f"disk {self.name}: what its guest sees stays; leave out {min(kept)}")
        is_leftover = self.their_export() and not self.their_socket()
        if self.their_disk(self.name) and not (is_leftover or self.has_moved()):
            raise Failure(f"the peer has a disk named {self.name} already; remove that one")

    def storage(self, size: int) -> str:
        """The source of the peer's disk that receives the copy."""
        options = {
            key: it for key, it in self.options.items() if not disks.DISK_OPTION.fullmatch(key)
        }
        if self.is_encrypted:
            options["shared"] = "shared"
        elif self.address.startswith(("/", "pool://", "ram:")):
            options.setdefault("block-size", f"block-size={self.disk['block_size']}")
        if self.address.startswith("pool://"):
            options.setdefault("size", f"size={size}")
            volumes = self.there.call("ferrule_get_volumes")
            if any(self.address == f"pool://{one['pool']}/{one['name']}" for one in volumes):
                options = {key: options[key] for key in options.keys() - disks.NEW_VOLUME_OPTIONS}
        return ",".join([self.address, *options.values(), "no-socket"])

    def add_socket(self) -> None:
        """It shows the guest what ours does."""
        [controller] = self.run.client.call("vhost_get_controllers", name=self.name)
        block = controller["backend_specific"]["block"]
        params = {key: block[key] for key in ("serial", "emulate_512", "copy")}
        params["copy"] |= "copy" in self.options
        if controller.get("poll", "default") != "default":
            params["poll"] = controller["poll"]
        layer = [self.address, "shared", "no-socket"]
        for key, option in self.options.items():
            if key.startswith("socket-") or key == "poll":
                params[key.replace("-", "_")] = option.partition("=")[2]
            elif key not in ("copy", "shared"):
                layer.append(option)
        if not self.their_disk(self.name):
            self.there.call("ferrule_disk_add", disk=f"{self.name}={','.join(layer)}")
        self.there.call(
            "vhost_create_blk_controller", ctrlr=self.name, dev_name=self.name, **params
        )

    def stored_size(self) -> int:
        stack = disks.bdevs_under(self.run.client, self.name)
        layers = self.disk["source"].split(" on ")
        name = stack[layers.index("luks") + 1 if self.is_encrypted else 0]
        [bdev] = self.run.client.call("bdev_get_bdevs", name=name)
        return int(bdev["num_blocks"] * bdev["block_size"])

    def make_room(self) -> None:
        size = self.stored_size()
        if self.address.startswith("/"):
            path = self.address.replace(",,", ",")
            self.there.call("ferrule_image_create", filename=path, size=size)
        self.there.call("ferrule_disk_add", disk=f"{self.receiver}={self.storage(size)}")
        if (found := (self.their_disk(self.receiver) or {}).get("size")) != size:
            self.there.call("ferrule_disk_remove", name=self.receiver)
            raise Failure(
                f"disk {self.name} needs exactly {size} bytes, and the peer's has {found}"
            )

    def start_move(self) -> Json:
        """Only a host of a name that nobody else knows is admitted."""
        if self.their_export():  # of a move that failed
            release(self.there, "ferrule_disk_remove", name=self.receiver)
        self.make_room()
        address, *options = disks.FIELD.findall(self.run.via)
        url, host = ",".join([f"{address.rstrip('/')}/{new_nqn()}", *options]), new_nqn()
        try:
            self.there.call("ferrule_export_add", disk=self.receiver, url=f"{url},host={host}")
            destination = f"{url},hostnqn={host}"
            return move.start(self.run, self.name, destination=destination, force=self.run.force)
        except Refused:
            release(self.there, "ferrule_disk_remove", name=self.receiver)
            raise

    def send(self) -> None:
        under_way = move.find(self.run, self.name)
        if not self.has_moved():
            if not (self.their_export() and under_way and under_way["state"] not in move.OUTCOMES):
                under_way = self.start_move()
            move.wait(self.run, under_way)
        if not self.their_socket():
            self.add_socket()
        if limits := self.disk["limits"]:
            bdev = disks.bdev_of(self.there, self.name)
            self.there.call("bdev_set_qos_limit", name=bdev, **rates.params(limits))

    def prove(self) -> None:
        proof = peer.prove(self.run.client, self.there, self.name, self.name)
        socket = self.their_socket()
        say(self.run, f"{self.name}: the same data as {socket} on {self.run.peer}: {proof}")


def finish(run: Run, there: Client, name: str) -> None:
    """Removes the disk here, which its guest has left, and ends the peer's export."""
    theirs = [disk for disk in disks.fetch(there) if disk["name"] in (name, name + INCOMING)]
    exports = [(disk["name"], url) for disk in theirs if (url := find_export(disk))]
    if not exports:
        raise Failure(f"disk {name} is not being evacuated to {run.peer}")
    [(receiver, url)] = exports
    if any(disk["name"] == name for disk in disks.fetch(run.client)):
        if not (is_using(run.client, name, url) and any(disk["socket"] for disk in theirs)):
            raise Failure(f"disk {name} has yet to move; evacuate it without --finish")
        release(run.client, "ferrule_disk_remove", name=name)
    if receiver == name:
        release(there, "ferrule_export_remove", disk=name, url=url)
    else:
        release(there, "ferrule_disk_remove", name=receiver)
    say(run, f"{name}: only {run.peer} has it now")


def evacuate(run: Run) -> None:
    there = peer.connect(run.peer, run.timeout)
    pairs = [specification.partition("=")[::2] for specification in run.disks]
    if not run.finish:
        if not run.via:
            raise Failure(
                "give --via, the peer's address for the copy, such as nvme+tcp://192.0.2.8"
            )
        evacuees = [Evacuee(run, there, *pair) for pair in pairs]
        for step in Evacuee.check, Evacuee.send, Evacuee.prove:
            for evacuee in evacuees:
                step(evacuee)
        if not run.migrate:
            say(run, "Migrate the guest, and then repeat this command with --finish.")
        elif subprocess.run(run.migrate, shell=True, check=False).returncode:
            raise Failure(
                "the migration failed; the guest runs on, on the peer's storage: repeat this"
            )
    if run.finish or run.migrate:
        for name, _ in pairs:
            finish(run, there, name)
    if run.json:
        print("true")


def declare(command: Commands) -> None:
    about_peer = "a host for ssh, or the path of its RPC socket"

    option = command("evacuate", evacuate, "take a running guest's disks to another server")
    option("disks", nargs="+", metavar="DISK=SOURCE", help="where the peer is to keep each")
    option("--peer", required=True, metavar="HOST", help=about_peer)
    option(
        "--via", metavar="URL[,OPTION...]", help="where it listens, such as nvme+tcp://192.0.2.8"
    )
    option("--migrate", metavar="SCRIPT", help="run this once the disks are there, and then finish")
    option("--finish", action="store_true", help="the guest has migrated: remove its disks here")
    move.rate_options(option)

    option = command(
        "same-data", same_data, "prove that another server's disks are the same as ours"
    )
    option("disks", nargs="+", metavar="DISK", help="its name on both, or NAME=THE PEER'S")
    option("--peer", required=True, metavar="HOST", help=about_peer)

    command("relay", peer.relay, "answer another host's --peer, which runs this through ssh")
