"""NBD exports as operators and the usual clients use them."""

import random
import socket
import stat

import pytest

from harness.blk import Disk
from harness.ctl import Ctl
from harness.memory import KIB, MIB
from harness.nbd_client import Client, Command, content, extents, info, run
from harness.server import wait_for
from harness.state import cause, config, image


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def test_the_usual_clients_read_and_write_a_guests_disk(serve, workdir):
    rng = random.Random(1)
    with (workdir / "vm.img").open("wb") as file:
        file.truncate(16 * MIB)
        file.seek(MIB)
        file.write(rng.randbytes(MIB))
    server = serve("--disk=vm=vm.img", "--export=vm=nbd+unix:///?socket=ro.sock")
    ctl, url = Ctl(server.rpc_path), f"nbd+unix:///?socket={workdir}/ro.sock"
    [export] = info(url)
    assert (export["export-size"], export["contexts"]) == (16 * MIB, ["base:allocation"])
    assert (export["is_read_only"], export["can_multi_conn"]) == (True, True)
    assert stat.S_IMODE((workdir / "ro.sock").stat().st_mode) == 0o600
    with Disk(server.socket("vm")) as guest:
        guest.write(8 * MIB, b"g" * 64 * KIB)
        data = [(MIB, MIB, 0), (8 * MIB, 64 * KIB, 0)]
        assert [extent for extent in extents(url) if extent[2] != 3] == data
        assert content(url) == (workdir / "vm.img").read_bytes()
        run("qemu-img", "compare", "-f", "raw", "-F", "raw", url, workdir / "vm.img")

        tcp = f"nbd://127.0.0.1:{free_port()}/vm"
        assert ctl("export", "vm", f"{tcp},writable") == f"{tcp}\n"
        for copy in (["nbdcopy"], ["qemu-img", "convert", "-n", "-f", "raw", "-O", "raw"]):
            image(workdir / "new.img", 16 * MIB, rng.randbytes(5 * MIB + 512))
            run(*copy, workdir / "new.img", tcp)
            new = (workdir / "new.img").read_bytes()
            assert content(url) == new
            assert guest.read(5 * MIB, 4 * KIB) == new[5 * MIB :][: 4 * KIB]


def test_exports_are_listed_saved_and_removed(serve, workdir):
    image(workdir / "a.img", MIB, b"a" * 512)
    with serve("--state-file=state.json") as server:
        ctl = Ctl(server.rpc_path)
        ctl("add", "a=a.img,no-socket", cwd=workdir)
        server.rpc("bdev_malloc_create", name="b", num_blocks=4096, block_size=512)
        url = ctl("export", "a", "NBD+unix:///a,,1 é?socket=./s", cwd=workdir).strip()
        assert url == f"nbd+unix:///a%2C1%20%C3%A9?socket={workdir}/s"
        server.rpc("ferrule_export_add", disk="b", url="nbd+unix:///b?socket=s,writable")
        assert not server.socket("a").exists()
        assert "no vhost socket" in ctl.refusal("xml", "a")
        saved = config(server)
        server.kill()
    server = serve("--state-file=state.json")
    assert config(server) == saved
    assert [one["export-name"] for one in info(url, "--list")] == ["a,1 é", "b"]
    assert content(url)[:513] == b"a" * 512 + b"\0"
    with Client(workdir / "s", "a,1 é") as client:
        rows = [line.split() for line in ctl("list").splitlines()]
        assert [row[:4] for row in rows[1:3]] == [
            ["a", "1M", "rw", "exported"],
            ["b", "2M", "rw", "exported"],
        ]
        assert ["a", "ro", "up", "1", url] in rows
        assert "a client is connected" in ctl.refusal("remove", "a")
        assert "--force" in ctl.refusal("unexport", "a")
        assert client.request(Command.READ, 0, 512) == (0, b"a" * 512)
        ctl("unexport", "a", url, "--force")
        assert client.is_dropped()
    assert [one["export-name"] for one in info(url, "--list")] == ["b"]
    assert ctl.json("list", "a")[0]["state"] == "no-socket"
    ctl("remove", "b")
    assert (server.rpc("ferrule_get_exports"), (workdir / "s").exists()) == ([], False)


def test_an_export_waits_for_its_storage_and_takes_no_other(serve, workdir):
    path, url = workdir / "a.img", f"nbd+unix:///?socket={workdir}/s"
    image(path, MIB, b"a")
    with serve("--state-file=state.json") as server:
        server.rpc("ferrule_disk_add", disk="a=a.img,no-socket")
        server.rpc("ferrule_export_add", disk="a", url=url)
    path.rename(workdir / "away")
    server = serve("--state-file=state.json")
    with pytest.raises(AssertionError, match="opt_go"):
        info(url)
    assert "a.img" in Ctl(server.rpc_path)("list").splitlines()[-1]
    (workdir / "away").rename(path)
    with Client(workdir / "s") as client:
        wait_for(lambda: client.go("") == 1)
        assert client.request(Command.READ, 0, 512)[1][0] == ord("a")
        server.rpc("bdev_aio_delete", name="a")
        server.rpc("bdev_malloc_create", name="a", num_blocks=2048, block_size=512)
        assert client.request(Command.READ, 0, 512) == (5, b"")
    with pytest.raises(AssertionError, match="opt_go"):
        info(url)


def test_a_bad_export_is_refused_and_leaves_nothing(serve, workdir):
    server = serve("--disk=rw=ram:1M", "--disk=ro=ram:1M,ro", "--disk=bare=ram:1M,ro,no-socket")
    assert "bare" not in server.output()
    (workdir / "file").touch()
    good = "nbd+unix:///?socket=s"
    server.rpc("ferrule_export_add", disk="rw", url="nbd+unix:///?socket=taken")
    before = config(server)
    with socket.create_server(("127.0.0.1", 0)) as busy:
        for disk, url, words in [
            ("none", good, "does not exist"),
            ("ro", f"{good},writable", "is read-only"),
            ("bare", f"{good},writable", "is read-only"),
            ("rw", "ftp://127.0.0.1", "nbd://HOST"),
            ("rw", "nbd://", "HOST[:PORT]"),
            ("rw", "nbd://127.0.0.1:65536", "HOST[:PORT]"),
            ("rw", "nbd://[::1/a", "brackets"),
            ("rw", f"nbd://127.0.0.1:{busy.getsockname()[1]}", "in use"),
            ("rw", "nbd://127.0.0.1:1,socket-mode=600", "only a Unix socket"),
            ("rw", "nbd+unix://s", "?socket=PATH"),
            ("rw", "nbd+unix:///%0?socket=s", "stray %"),
            ("rw", f"nbd+unix:///{'n' * 256}?socket=s", "over 255"),
            ("rw", good + "s" * 107, "over 107"),
            ("rw", "nbd+unix:///?socket=file", "not a socket"),
            ("rw", "nbd+unix:///?socket=rw", "in use"),
            ("ro", "nbd+unix:///?socket=taken", "taken"),
            ("ro", "nbd+unix:///b?socket=taken,socket-mode=666", "another owner"),
            ("rw", f"{good},writeable", "writable"),
            ("rw", f"{good},ro,writable", "disagree"),
            ("rw", f"{good},max-connections=many", "1 to 256"),
            ("rw", f"{good},snapshot=s", "keeps no snapshots"),
            ("rw", f"{good},snapshot=s,writable", "cannot be written"),
        ]:
            assert words in cause(server, "ferrule_export_add", disk=disk, url=url), url
    assert "has no export" in cause(server, "ferrule_export_remove", disk="rw", url=good)
    assert "socket's" in cause(server, "ferrule_disk_add", disk="x=ram:1M,no-socket,serial=1")
    assert (config(server), (workdir / "s").exists()) == (before, False)
