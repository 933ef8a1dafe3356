"""ferrulectl against the real server."""

import json
import os
import pty
import random
import select
import shlex
import subprocess
import xml.etree.ElementTree as ET

import pytest

from ferrule_ctl import activity, cli, disks, guest, rpc, text
from harness.blk import Disk
from harness.ctl import FERRULECTL, Ctl
from harness.server import ROOT, TIMEOUT, wait_for

MIB = 1 << 20
ODD = "a b'<&\">,$(x)é"


@pytest.fixture
def server(serve):
    return serve("--disk", "ram=ram:4M", "--disk", f"{ODD}=null:1G,ro")


@pytest.fixture
def ctl(server):
    return Ctl(server.rpc_path)


def validate(document, schema):
    command = ["xmllint", "--noout", "--relaxng", f"/usr/share/libvirt/schemas/{schema}.rng", "-"]
    subprocess.run(command, input=document, text=True, check=True)


def test_an_image_is_added_grown_under_its_guest_and_removed(server, ctl, workdir):
    here = workdir / "a,b"
    here.mkdir()
    image = here / "c,d.img"
    image.write_bytes(b"x" * MIB)
    [disk] = ctl.json("add", "vm=./c,,d.img,serial=s1", cwd=here)
    assert (disk["source"], disk["size"], disk["serial"]) == (str(image), MIB, "s1")
    with Disk(disk["socket"]) as front_end:
        assert ctl("resize", "vm", "+1M").split()[7:11] == ["vm", "2M", "rw", "connected"]
        assert front_end.read(MIB - 512, 1024) == b"x" * 512 + bytes(512)
        os.truncate(image, 4 * MIB)
        assert "shrinking would lose data" in ctl.refusal("resize", "vm", "3M")
        assert ctl.json("resize", "vm")[0]["size"] == 4 * MIB
        assert "vm" in ctl.refusal("remove", "vm")
    wait_for(lambda: not server.rpc("vhost_get_controllers", name="vm")[0]["sessions"])
    assert ctl("remove", "vm") == ""
    assert "no disk named vm" in ctl.refusal("list", "vm")
    assert image.stat().st_size == 4 * MIB


def test_storage_is_replaced_from_a_relative_path_once_the_guest_has_left(server, ctl, workdir):
    (workdir / "here").mkdir()
    (workdir / "here" / "new.img").write_bytes(b"n" * MIB)
    ctl("add", "vm=ram:2M,serial=s1")
    ctl("limit", "vm", "--iops", "5000")
    with Disk(server.socket("vm")) as front_end:
        front_end.read(0, 512)
        assert "guest" in ctl.refusal("replace", "vm", "ram:1M")
        assert "guest" in ctl.refusal("replace", "vm", "ram:1M", "--force")
    wait_for(lambda: not server.rpc("vhost_get_controllers", name="vm")[0]["sessions"])
    [disk] = ctl.json("replace", "vm", "new.img", cwd=workdir / "here")
    assert (disk["source"], disk["size"]) == (str(workdir / "here" / "new.img"), MIB)
    assert (disk["serial"], disk["limits"]) == ("s1", {"iops": 5000})
    with Disk(server.socket("vm")) as front_end:
        assert front_end.read(0, 512) == b"n" * 512


def test_list_tells_why_a_disk_waits_and_for_what(serve, workdir):
    image = workdir / "vm.img"
    image.write_bytes(bytes(MIB))
    with serve("--state-file=state.json") as server:
        server.rpc("ferrule_disk_add", disk=f"vm={image}")
        server.rpc("ferrule_disk_add", disk="taken=ram:1M")
    image.rename(workdir / "away")
    (workdir / "taken").touch()
    ctl = Ctl(serve("--state-file=state.json").rpc_path)
    taken, disk = ctl.json("list")
    assert (taken["state"], "not a socket" in taken["cause"]) == ("no-socket", True)
    assert (disk["state"], disk["source"]) == ("no-storage", str(image))
    assert f"{image}: cannot open it" in disk["cause"]
    assert f"{image}: cannot open it" in ctl("list").splitlines()[-1]
    (workdir / "away").rename(image)
    wait_for(lambda: ctl.json("list", "vm")[0]["state"] == "listening")
    assert len(ctl("list", "vm").splitlines()) == 2


def test_a_resize_that_cannot_be_done_changes_nothing(server, workdir):
    (workdir / "img").write_bytes(bytes(MIB))
    server.rpc("ferrule_disk_add", disk="file=img,ro")
    client = rpc.Client([str(server.rpc_path)], TIMEOUT)
    for name, size, cause in [
        ("ram", "8M", "cannot be resized"),
        ("file", "2M", "read-only"),
        ("file", "+100B", "multiple of 512"),
        ("file", "-1M", "not a size"),
        (ODD, "+4k", "multiple of 1048576"),
    ]:
        with pytest.raises(rpc.Refused, match=cause):
            client.call("ferrule_disk_resize", name=name, size=size)
    client.call("ferrule_disk_resize", name=ODD, size="+1g")
    assert [disk["size"] for disk in disks.fetch(client)] == [2048 * MIB, MIB, 4 * MIB]


@pytest.mark.parametrize(
    ("given", "sent"),
    [
        ("a=RAM:1G,ro", None),
        ("a=/dev/disk/by-id/x", None),
        ("a=nvme+tcp://h/nqn,dhchap-key=DHHC-1:00:x:", None),
        ("no-source", None),
        ("a=./ram:1,serial=b", "a=/ram:1,serial=b"),
        ("a=nvme+tcp://h/n,DHCHAP_ctrlr_key=k,,1", "a=nvme+tcp://h/n,DHCHAP_ctrlr_key=/k,,1"),
    ],
)
def test_only_relative_paths_are_rewritten(given, sent, monkeypatch):
    monkeypatch.chdir("/")
    assert disks.resolve(given) == (sent or given)


def test_limits_are_set_shared_and_lifted(server, ctl):
    assert "This group is new" in ctl("group", "gold", "--bandwidth", "1g")
    table = ctl("limit", "ram", "--iops", "1500", "--write-bandwidth", "20MiB", "--group", "gold")
    assert "iops=1500,write-bandwidth=20M gold(bandwidth=1G)" in table
    [bdev] = server.rpc("bdev_get_bdevs", name="ram")
    assert bdev["assigned_rate_limits"]["w_mbytes_per_sec"] == 20
    ctl("limit", "ram", "--burst-iops", "2k", "--burst-seconds", "5m")
    [disk] = ctl.json("limit", "ram", "--clear", "--read-bandwidth", "1.5M", "--iops", 1)
    assert (disk["limits"], disk["group"]) == ({"iops": 1, "read_bandwidth": 1.5 * MIB}, None)
    assert "has no unit" in ctl.attempt("limit", "ram", "--bandwidth", "100").stderr


def test_a_bdev_that_is_no_disk_can_be_limited(server, ctl):
    server.rpc("bdev_null_create", name="base", num_blocks=8, block_size=512)
    assert ctl("limit", "base", "--iops", 7).split() == ["BDEV", "LIMITS", "base", "iops=7"]


def test_groups_are_listed_and_only_a_limit_creates_one(server, ctl):
    assert "no group named list" in ctl.refusal("group", "list")
    assert ctl.json("group", "gold", "--iops", 500) is True
    server.rpc("bdev_set_qos_limit", name="ram", group="gold")
    assert ctl.json("group") == [{"name": "gold", "limits": {"iops": 500}, "disks": ["ram"]}]
    assert "`ferrulectl limit DISK --group ''`" in ctl.refusal("group", "gold", "--delete")


def test_a_raw_call_types_its_parameters_and_layers_show_their_base(ctl):
    assert (
        ctl("rpc", "bdev_null_create", "name=7", "num_blocks=8", '{"block_size": 512}') == '"7"\n'
    )
    ctl("rpc", "bdev_error_create", "-", input='\ufeff{"base_name": "7"}\r\n')
    ctl("rpc", "vhost_create_blk_controller", "ctrlr=e", "dev_name=EE_7")
    assert ctl.json("list", "e")[0]["source"] == "error_disk on null"
    assert 'did you mean "bdev_get_bdevs"' in ctl.refusal("rpc", "bdev_get_bdev")
    assert "not a JSON object" in ctl.refusal("rpc", "bdev_get_bdevs", "-", input="[" * 100_000)


def test_names_stay_text(server, ctl):
    path = str(server.socket(ODD))
    words = shlex.split(ctl("qemu", ODD, "--memory", "2G"))
    assert "memory-backend-memfd,id=mem,size=2048M,share=on" in words
    assert words[words.index("-chardev") + 1] == shlex.split(server.output())[-3]
    assert ET.fromstring(ctl("xml", ODD)).find("source").get("path") == path
    assert text.table(["A"], [["\x1b[2J\n\x9b\u202e"]]) == "A\n\\x1b[2J\\n\\x9b\\u202e"
    assert "XML cannot hold" in ctl.refusal("xml", "ram", "--domain", "a\x01")


def test_libvirts_schema_accepts_the_xml(ctl):
    document = ctl("xml", "ram", ODD, "--domain", "vm<0>", "--target", "vdz", "--queues", 2)
    domain = ET.fromstring(document)
    assert [target.get("dev") for target in domain.iterfind("*/disk/target")] == ["vdz", "vdaa"]
    assert domain.find("devices/memballoon").get("model") == "virtio"
    assert domain.find("devices/video") is not None  # or GRUB hangs
    validate(document, "domain")
    example = ET.parse(ROOT / "configs/libvirt/domain.xml").getroot()
    example.find("devices").append(ET.parse(ROOT / "configs/libvirt/disk.xml").getroot())
    validate(guest.xml(example), "domain")


def test_an_arm64_host_gets_an_arm64_domain(monkeypatch):
    monkeypatch.setattr(os, "uname", lambda: os.uname_result(("Linux", "", "", "", "aarch64")))
    domain = guest.domain("vm", [], memory_mib=1024, cpus=2, balloon=True)
    assert domain.find("os/type").attrib == {"arch": "aarch64", "machine": "virt"}
    validate(guest.xml(domain), "domain")


def test_a_guest_gets_no_balloon_while_its_storage_is_unknown(serve, workdir):
    state = ("--state-file", workdir / "state.json")
    (workdir / "img").write_bytes(bytes(MIB))
    with serve(*state) as server:
        server.rpc("ferrule_disk_add", disk="vm=img")
    (workdir / "img").unlink()
    ctl = Ctl(serve(*state).rpc_path)
    assert '<memballoon model="none" />' in ctl("xml", "vm", "--domain", "vm")
    assert "no balloon" in ctl.attempt("qemu", "vm").stderr
    result = ctl.attempt("doctor")
    assert result.returncode == 1
    assert f"not restored: {workdir}/img" in result.stdout


@pytest.mark.parametrize(
    ("trtype", "copy", "pins"),
    [("PCIe", False, True), ("RDMA", False, True), ("RDMA", True, False), ("TCP", False, False)],
)
def test_pinning_is_seen_through_layers(server, trtype, copy, pins):
    [controller] = server.rpc("vhost_get_controllers", name="ram")
    controller["backend_specific"]["block"]["copy"] = copy
    [part] = server.rpc("bdev_get_bdevs", name="ram")
    part["driver_specific"] = {"split": {"base_bdev": "drive"}}
    trid = {"trtype": trtype, "traddr": "::1", "trsvcid": "4420", "subnqn": "nqn"}
    bdevs = {"ram": part, "drive": {"driver_specific": {"nvme": [{"trid": trid}]}}}
    assert disks.describe(controller, bdevs)["pins_guest_memory"] == pins


def test_top_reports_what_happened_between_samples(server):
    latencies = {f"{k}_{op}_latency": 2000 for k in ("avg", "p99") for op in ("read", "write")}
    server.rpc("bdev_null_create", name="base", num_blocks=64, block_size=512)
    server.rpc("bdev_delay_create", name="slow", base_bdev_name="base", **latencies)
    server.rpc("vhost_create_blk_controller", ctrlr="vm", dev_name="slow")
    with Disk(server.socket("vm")) as disk:
        disk.write(0, bytes(512))
        client = rpc.Client([str(server.rpc_path)], TIMEOUT)
        report = next(activity.watch(client, lambda: [disk.read(0, 4096) for _ in range(5)]))
    _, idle, busy = report["disks"]
    assert (idle["read_iops"], idle["latency_ns"]["p50"], busy["write_iops"]) == (0, None, 0)
    assert busy["read_iops"] * report["seconds"] == pytest.approx(5)
    assert busy["read_bytes_per_sec"] * report["seconds"] == pytest.approx(5 * 4096)
    assert 2e6 <= busy["latency_ns"]["p50"] <= busy["latency_ns"]["p99.9"]
    assert 0 < busy["mean_depth"] < 1.1
    [reactor] = report["reactors"]
    assert reactor["busy"] + reactor["polling"] + reactor["asleep"] == pytest.approx(1)


def test_a_percentile_is_at_most_a_bucket_above_the_true_one():
    rng = random.Random(1)
    for _ in range(200):
        values = sorted(int(2 ** rng.uniform(0, 39)) for _ in range(10))
        buckets = [0] * 304
        for value in values:
            shift = max(value.bit_length() - 4, 0)
            buckets[(shift << 3) + (value >> shift)] += 1
        assert values[4] < activity.percentile(buckets, 3, 50) <= values[4] * 9 / 8 + 1


def test_top_on_a_terminal_outlives_a_restart_and_quits_on_q(server, ctl, serve):
    assert len(json.loads(ctl("top", "--once", "--json", "--interval", 0.01))["disks"]) == 2
    ours, theirs = pty.openpty()
    command = [*ctl.command, "top", "--interval", "0.05"]

    def shown(words):
        seen = b""
        while words not in seen:
            assert select.select([ours], [], [], TIMEOUT)[0], seen
            seen += os.read(ours, 4096)

    with subprocess.Popen(command, env=ctl.env, stdin=theirs, stdout=theirs) as process:
        try:
            shown(b"P99.9")
            server.stop()
            shown(b"has gone")
            serve("--disk", "successor=null:1M")
            shown(b"successor")
            os.write(ours, b"q")
            shown(b"\x1b[?1049l")
            assert process.wait(TIMEOUT) == 0
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)


def test_the_first_live_usual_socket_is_found(server, workdir, monkeypatch):
    monkeypatch.delenv("FERRULE_RPC_SOCKET", raising=False)
    monkeypatch.setattr(rpc, "USUAL_SOCKETS", (str(workdir / "none"), str(server.rpc_path)))
    assert cli.Run().client.path == str(server.rpc_path)
    assert "no server answers" in Ctl(workdir / "none").refusal("list")


def test_completion_offers_commands_options_disks_and_methods(server, ctl):
    at = ["-r", str(server.rpc_path)]
    assert cli.complete([*at, "li"]) == ["limit", "list"]
    assert cli.complete([*at, "limit", "ram", "--ba"]) == ["--bandwidth"]
    assert cli.complete([*at, "xml", "--memory", "=", "1G", "ram", ""]) == [ODD, "ram"]
    assert cli.complete([*at, "resize", "ram", ""]) == []
    assert cli.complete([*at, "rpc", "ferrule_disk_ad"]) == ["ferrule_disk_add"]
    script = """. "$1"; COMP_WORDS=("$2" remove 'a\\ '); COMP_CWORD=2; _ferrulectl "$2" 'a\\ b'
        eval "printf %s ${COMPREPLY[*]}" """
    command = ["bash", "-c", script, "-", ROOT / "configs/ferrulectl.bash", FERRULECTL]
    assert subprocess.check_output(command, env=ctl.env, text=True) == ODD
