"""A disk leaves one server for another, and ferrulectl proves that both have the same data."""

import os
import shlex
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import luks, move, pool
from harness.blk import Disk
from harness.ctl import Ctl
from harness.memory import KIB, MIB
from harness.model import Workload, assert_same
from harness.nvme_host import free_port
from harness.server import Server, wait_for
from harness.state import config, image, limit


class Hosts:
    def __init__(self, here, there):
        self.here, self.there, self.ctl = here, there, Ctl(here.rpc_path)
        self.via = f"nvme+tcp://127.0.0.1:{free_port()}"
        self.peer = "--peer", there.rpc_path
        self.new = there.directory / "new.img"

    def evacuate(self, source, *more):
        return "evacuate", f"vm={source}", *self.peer, "--via", self.via, *more

    def migrate(self, disk):
        disk.stop()
        disk.disconnect()
        disk.forget_inflight()
        disk.path = self.there.socket("vm")
        disk.reconnect()


@pytest.fixture
def hosts(serve, workdir):
    (workdir / "peer").mkdir()
    move.sparse_image(workdir / "a.img")
    with Server(workdir / "peer", *move.SERVER) as there, serve(*move.SERVER) as here:
        yield Hosts(here, there)


def test_peer_is_called_over_one_login(hosts, workdir):
    """This ssh does as the real one: it hands its words to a shell."""

    def install(name, script):
        (programs / name).write_text(f"#!/bin/sh\n{script}\n")
        (programs / name).chmod(0o755)

    (programs := workdir / "bin").mkdir()
    ssh = f'shift 3; FERRULE_RPC_SOCKET={hosts.there.rpc_path} exec sh -c "$*"'
    install("ssh", f"echo login >>{workdir}/logins; {ssh}")
    install("ferrulectl", f'exec {shlex.join(map(str, hosts.ctl.command))} "$@"')
    ctl = hosts.ctl
    ctl.env["PATH"] = f"{programs}:{os.environ['PATH']}"
    hosts.here.rpc("ferrule_disk_add", disk="vm=a.img")
    hosts.peer = "--peer", "root@peer"
    assert "root@peer: /a b;$c/d: cannot create" in ctl.refusal(*hosts.evacuate("/a b;$c/d"))
    assert (workdir / "logins").read_text() == "login\n"
    install("ssh", f"echo Welcome; {ssh}")
    assert "its shell prints more" in ctl.refusal(*hosts.evacuate(hosts.new))
    install("ssh", "echo 'No route to host' >&2; exit 255")
    assert "root@peer: No route to host" in ctl.refusal(*hosts.evacuate(hosts.new))
    assert "--peer" in ctl.refusal("relay", input="[]\n")


def test_guest_follows_its_disk(hosts, workdir):
    ctl, here, there = hosts.ctl, hosts.here, hosts.there
    here.rpc("ferrule_disk_add", disk="vm=a.img,serial=a b;$c,,d,block-size=4096")
    here.rpc("bdev_set_qos_limit", name="vm", rw_ios_per_sec=90_000)
    with Disk(here.socket("vm"), 2) as disk:
        workload = Workload(disk, 1, span=MIB)
        workload.run(50)
        assert "not being evacuated" in ctl.refusal(*hosts.evacuate(hosts.new, "--finish"))
        failed = ctl.attempt(*hosts.evacuate(hosts.new, "--migrate", "false"))
        assert "the guest runs on" in failed.stderr
        workload.run(50)
        assert "the peer's export" in ctl(*hosts.evacuate(hosts.new))
        assert "this server's export" in Ctl(there.rpc_path)(
            "same-data", "vm", "--peer", here.rpc_path
        )
        workload.finish()
        hosts.migrate(disk)
        ctl(*hosts.evacuate(hosts.new, "--finish"))
        workload.run(50)
        expected = workload.finish() + (workdir / "a.img").read_bytes()[MIB:]
        assert (disk.serial(), disk.config().blk_size) == ("a b;$c,d", 4096)
    assert_same(hosts.new.read_bytes(), expected, "the peer's image")
    assert move.allocated(hosts.new) < 3 * MIB
    assert (config(here), there.rpc("ferrule_get_exports"), limit(there, "vm")) == ([], [], 90_000)


def test_failed_copy_gives_the_peer_no_socket_and_can_be_repeated(hosts, workdir):
    ctl, here, there = hosts.ctl, hosts.here, hosts.there
    (workdir / "a.img").write_bytes(data := os.urandom(8 * MIB))
    here.rpc("ferrule_disk_add", disk="vm=a.img")
    there.rpc("ferrule_pool_create", name="p", source=str(image(workdir / "pool", 64 * MIB)))
    words = hosts.evacuate("pool://p/vm,socket-mode=0640")
    with ThreadPoolExecutor() as threads:
        refusal = threads.submit(ctl.refusal, *words, "--bandwidth=1M")
        wait_for(lambda: (move.status(here) or {}).get("copied", 0) > 256 * KIB, "the copy")
        here.rpc("ferrule_move_cancel", name="vm")
        assert "stays where it was" in refusal.result()
    assert not there.socket("vm").exists()
    ctl(*words, "--force")
    assert there.socket("vm").stat().st_mode & 0o777 == 0o640
    assert_same(pool.read(there, "vm"), data, "the peer's volume")

    # A copy that was finished is never taken for a leftover.
    move.move(here, "back.img")
    assert "has a disk named vm" in ctl.refusal(*words, "--force")
    assert "yet to move" in ctl.refusal(*words, "--finish")


def test_encrypted_disk_is_evacuated_as_ciphertext(hosts, workdir):
    key = luks.key_file(workdir / "key")
    old = luks.luks_format(workdir / "b.img", key)
    hosts.here.rpc("ferrule_disk_add", disk=f"vm={old},luks-key={key}")
    with Disk(hosts.here.socket("vm")) as disk:
        disk.write(0, b"s" * 512)
    assert "luks-key" in hosts.ctl.refusal(*hosts.evacuate(hosts.new))
    hosts.ctl(*hosts.evacuate(f"{hosts.new},luks-key={key}", "--migrate", "true"))
    assert hosts.new.read_bytes() == old.read_bytes()
    assert [disk["name"] for disk in hosts.there.rpc("ferrule_get_disks")] == ["vm"]
    with Disk(hosts.there.socket("vm")) as disk:
        assert disk.read(0, 512) == b"s" * 512


def test_only_the_same_storage_passes_for_the_same_data(hosts, workdir):
    def refusal(theirs):
        return hosts.ctl.refusal("same-data", f"vm={theirs}", *hosts.peer)

    hosts.here.rpc("ferrule_disk_add", disk="vm=a.img,shared")
    shutil.copy(workdir / "a.img", workdir / "copy.img")
    for name, source in {
        "same": f"{workdir}/a.img,shared,serial=vm",
        "copy": f"{workdir}/copy.img,serial=vm",
        "empty": "ram:8M,serial=vm",
        "other": "ram:8M",
    }.items():
        hosts.there.rpc("ferrule_disk_add", disk=f"{name}={source}")
    assert "one image" in hosts.ctl("same-data", "vm=same", *hosts.peer)
    assert "not a copy" in refusal("copy")
    assert "samples differ" in refusal("empty")
    assert "serial is vm here and other there" in refusal("other")


def test_disk_is_not_moved_onto_its_own_export(hosts):
    hosts.here.rpc("ferrule_disk_add", disk="vm=ram:8M")
    url = f"{hosts.via}/nqn.2026-01.org.example:vm"
    hosts.here.rpc("ferrule_export_add", disk="vm", url=f"{url},any-host")
    assert "has this namespace" in hosts.ctl.refusal("move", "vm", url)
