"""Input as operators type it, or paste it from other tools."""

import json
import os
import pwd
import random
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from experiments.storage import parse_disk
from ferrule_ctl import cli, disks, rpc, text
from ferrule_ctl.rpc import Failure
from harness.cli import refusal, run
from harness.ctl import Ctl
from harness.nvme_host import free_port
from harness.server import BUILD, FERRULE, ROOT, TIMEOUT, RpcError, Server, wait_for

MIB = 1 << 20
PERF = BUILD / "app/ferrule-perf"


@pytest.mark.parametrize(
    ("parse", "value", "spellings"),
    [
        (text.parse_count, 10_000, ["10000", "10k", "10K", "10 k", "10,000", "0.01M", "10k IOPS"]),
        (text.parse_count, 1500, ["1.5k", "1_500", " 1500 ", "1500/s"]),
        (text.parse_rate, 200 * MIB, ["200M", "200MB/s", "200 MiB/s", "200mb/s", "200MBps"]),
        (text.parse_rate, 200 * MIB, ["200m/sec", "200Mb", "209715200", "204800k"]),
        (text.parse_rate, 512, ["512B/s", "0.5k"]),
        (text.parse_rate, 0, ["0", "0M"]),
        (text.parse_size, 4096, ["4k", "4KiB", "4096B"]),
        (text.parse_mib, 1536, ["1.5G", "1536MB", "1610612736"]),
        (text.parse_seconds, 120, ["120", "120s", "2m", "2 min", "1.2e2", "120000ms"]),
    ],
)
def test_spellings_of_one_amount_agree(parse, value, spellings):
    assert [parse(word) for word in spellings] == [value] * len(spellings)


@pytest.mark.parametrize(
    ("parse", "cause", "words"),
    [
        (text.parse_rate, "counts bits", ["1Gbit/s", "100Mbps", "100Mb/s", "10gbit", "1 Gibit/s"]),
        (text.parse_rate, "has no unit", ["200", "200/s"]),
        (text.parse_mib, "has no unit; write one such as 4096M", ["4096"]),
        (text.parse_rate, "not a number", ["", "fast", "-1M", "1,5G", "200MB/h"]),
        (text.parse_count, "not a whole number", ["10.000", "1,5k", "1.0005k", "10kb", ""]),
        (text.parse_seconds, "not a time", ["soon", "1d", "1,5", "", "nan"]),
    ],
)
def test_an_amount_that_could_be_misread_is_refused(parse, cause, words):
    for word in words:
        with pytest.raises(Failure, match=cause):
            parse(word)


def test_what_is_printed_can_be_typed_back():
    rng = random.Random(1)
    for _ in range(500):
        value = int(2 ** rng.uniform(10, 30))
        assert text.parse_rate(text.size(value)) == pytest.approx(value, rel=0.05)
        assert text.parse_count(text.count(value)) == pytest.approx(value, rel=0.05)


# ---- Drives and targets, as other tools print them ----

NQN, HOST = "nqn.2026-01.org.example:disk", "nqn.2026-01.org.example:host"
TARGETS = [
    "trtype:TCP adrfam:IPv4 traddr:127.0.0.1 trsvcid:{port} subnqn:{nqn} ns:1",
    "trtype=tcp traddr=127.0.0.1 trsvcid={port} subnqn={nqn}",
    "sudo nvme connect -t tcp -a 127.0.0.1 -s {port} \\\n  -n {nqn} -g",
    "--transport=tcp --traddr 127.0.0.1 --trsvcid={port} --nqn={nqn} --ctrl-loss-tmo -1",
    "nqn={nqn},transport=tcp,traddr=127.0.0.1,trsvcid={port}",
    "nvme-subsys0 - NQN={nqn}\n\\\n"
    " +- nvme0 tcp traddr=127.0.0.1,trsvcid={port},src_addr=127.0.0.1 live\n",
    "\nDiscovery Log Number of Records 1, Generation counter 2\n=====Discovery Log Entry 0======\n"
    "trtype:  tcp\nadrfam:  ipv4\nsubtype: nvme subsystem\n"
    "treq:    not specified, sq flow control disable supported\nportid:  1\ntrsvcid: {port}\n"
    "subnqn:  {nqn}\ntraddr:  127.0.0.1\neflags:  none\nsectype: none",
    '{{\r\n "trtype": "TCP",\r\n "adrfam": "IPv4",\r\n "traddr": "127.0.0.1",\r\n'
    ' "trsvcid": "{port}",\r\n "subnqn": "{nqn}"\r\n}}',
]


@pytest.fixture
def target(workdir):
    """The port of a target that admits HOST."""
    (workdir / "target").mkdir()
    port = free_port()
    export = f"--export=t=nvme+tcp://127.0.0.1:{port}/{NQN},host={HOST}"
    with Server(workdir / "target", "--disk=t=ram:3M,no-socket", export):
        yield port


def test_a_pasted_target_is_served_with_the_options_after_it(serve, target):
    server = serve()
    client = rpc.Client([str(server.rpc_path)], TIMEOUT)
    for number, form in enumerate(TARGETS):
        source = form.format(port=target, nqn=NQN) + f",hostnqn={HOST}, ro,serial=s{number}"
        assert disks.resolve_source(source) == source
        client.call("ferrule_disk_add", disk=f"vm{number}={source}")
    assert [
        (disk["source"], disk["size"], disk["read_only"], disk["serial"])
        for disk in disks.fetch(client)
    ] == [
        (f"nvme+tcp://127.0.0.1:{target}/{NQN}", 3 * MIB, True, f"s{number}")
        for number in range(len(TARGETS))
    ]
    ctl = Ctl(server.rpc_path)
    assert f"vm0         enabled  nvme+tcp://127.0.0.1:{target}/{NQN}" in ctl("paths")
    assert ctl("reconnect", "vm0") == ""
    assert "`ferrulectl paths`" in ctl.refusal("reconnect", "other")


def test_the_remedy_for_a_host_that_a_target_refuses_works(serve, target, workdir):
    ours, theirs = Ctl(serve().rpc_path), Ctl(workdir / "target/rpc.sock")
    disk = f"vm=nvme+tcp://127.0.0.1:{target}/{NQN},hostnqn={HOST}2"
    ours.refusal("add", disk)
    wait_for(lambda: "`ferrulectl admit NQN HOST`" in (workdir / "target/ferrule.log").read_text())
    theirs("admit", NQN, f"{HOST}2")
    assert ours.json("add", disk)[0]["size"] == 3 * MIB


def test_a_report_hands_a_pasted_target_on_as_it_is():
    for form in TARGETS:
        source = form.format(port=4420, nqn=NQN) + ",ro"
        disk = parse_disk(source, "d")
        assert (disk.kind, disk.given_nqn, disk.has("ro")) == ("tcp", NQN, True)
        assert disk.source() == source


def test_ferrule_perf_takes_spdks_target_and_units(target):
    source = TARGETS[0].format(port=target, nqn=NQN) + f" hostnqn:{HOST}"
    words = ["-r", source, "--ios", "0.1k", "--rate", "10k", "-k", "2m", "--json"]
    results = json.loads(subprocess.check_output([PERF, *words], timeout=TIMEOUT))
    assert results["total"]["reads"] == 100


@pytest.mark.parametrize(
    "source",
    [
        "3B:00.0,nsid=2",
        "trtype:PCIe traddr:0000.3b.00.0",
        f"nvme-subsys1 - NQN={NQN}\n\\\n +- nvme1 pcie 0000:3b:00.0 live",
    ],
)
def test_a_pci_address_names_a_drive(workdir, source):
    assert disks.resolve_source(source) == source
    assert "0000:3b:00.0" in refusal(workdir, "-B", "3b:00.0", f"--disk=a={source}")


def test_a_file_that_is_named_like_an_address_stays_a_file(serve, workdir):
    (workdir / "3b:00.0").write_bytes(bytes(MIB))
    ctl = Ctl(serve("--disk=a=3b:00.0,ro").rpc_path)
    ctl("add", "b=3b:00.0,ro", cwd=workdir)
    assert [disk["size"] for disk in ctl.json("list")] == [MIB, MIB]


def test_a_pasted_target_that_is_unclear_is_refused(rig):
    whole = f"-t tcp -a 127.0.0.1 -s 1 -n {NQN}"
    for source, cause in [
        ("trtype:tcp traddr:127.0.0.1", "has no NQN"),
        (f"traddr:127.0.0.1 subnqn:{NQN}", "has no transport"),
        (f"trtype:FC traddr:nn-0x1:pn-0x2 subnqn:{NQN}", "does not have the transport FC"),
        (f"{whole} -a 127.0.0.2", "more than one traddr"),
        (f"{whole} -w", "hostaddr has no value"),
        (f"{whole} -i 4", 'no use for "-i"'),
        (f"{whole} adrfam:ipv4 ro", 'no use for "ro"'),
        (f"{whole} --dhchap-secret=DHHC-1:00:c2VjcmV0:", "dhchap-key=FILE"),
    ]:
        with pytest.raises(RpcError) as refused:
            rig.server.rpc("ferrule_disk_add", disk=f"a={source}")
        assert cause in refused.value.data
        assert "c2VjcmV0" not in refused.value.data


def test_a_mangled_target_never_loses_the_options_after_it(rig):
    """The last option is unknown, so nothing is ever opened."""
    rng = random.Random(1)
    for _ in range(300):
        source = rng.choice(TARGETS).format(port=1, nqn=NQN)
        for _ in range(rng.randrange(4)):
            at = rng.randrange(len(source) + 1)
            source = source[:at] + rng.choice(["", *' ,:=-"\n']) + source[at + rng.randrange(20) :]
        with pytest.raises(RpcError, match=r"target|transport|option|not a source"):
            rig.server.rpc("ferrule_disk_add", disk=f"a={source} ,bogus")


# ---- Flags, sizes and messages ----


def test_a_bare_port_is_on_this_host_alone_and_a_range_is_of_cores(serve):
    port, core = free_port(), max(os.sched_getaffinity(0))
    server = serve("--metrics", port, "-m", f"{core}-{core}")
    listeners = Path(f"/proc/{server.pid}/net/tcp").read_text()
    assert f" 0100007F:{port:04X} 00000000:0000 0A" in listeners
    assert [one["lcore"] for one in server.rpc("framework_get_reactors")["reactors"]] == [core]


def test_cores_with_commas_stay_spdks_mask_and_say_so(workdir):
    assert "read as hex, as SPDK reads it; for a list of cores, write [0,1]" in (
        run(workdir, "--check", "-m", "0,1").stderr
    )


def test_a_size_that_lacks_its_unit_asks_for_one(serve, workdir):
    for name, size in ("vm.img", MIB), ("pool.img", 64 * MIB):
        (workdir / name).touch()
        os.truncate(workdir / name, size)
    ctl = Ctl(serve("--disk=vm=vm.img", "--pool=p=pool.img").rpc_path)
    for words, size in [
        (("resize", "vm", "40"), "40"),
        (("resize", "vm", "2048"), "2048"),
        (("resize", "vm", "+10"), "+10"),
        (("pool", "grow", "p", "100"), "100"),
        (("add", "b=ram:40"), "40"),
        (("add", "b=pool://p/b,size=40"), "40"),
    ]:
        assert f"has no unit; write one such as {size}G" in ctl.refusal(*words)
    assert ctl.json("resize", "vm", "+512")[0]["size"] == MIB + 512


@pytest.mark.skipif(os.geteuid() != 0, reason="it runs the server as another user")
def test_permission_denied_names_the_servers_user(serve, workdir):
    nobody = pwd.getpwnam("nobody")
    os.chown(workdir, nobody.pw_uid, -1)
    (workdir / "vm.img").touch(0o600)
    user = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
    server = serve(program=shutil.copy(FERRULE, workdir), **user)
    for source in ("vm.img", "qcow2:vm.img"):
        line = Ctl(server.rpc_path).refusal("add", f"vm={source}", cwd=workdir)
        assert line.count("Permission denied for the server's user, nobody;") == 1

    os.seteuid(nobody.pw_uid - 1)
    try:
        with pytest.raises(Failure, match="only root and the server's user, nobody, may"):
            rpc.Client([str(server.rpc_path)], TIMEOUT)
    finally:
        os.seteuid(0)


def test_no_message_offers_a_bare_method_as_its_remedy(rig):
    methods = "|".join(rig.server.rpc("rpc_get_methods"))
    literal = r'"(?:[^"\\\n]|\\.)*"'
    call = re.compile(
        rf"core_(?:fail|log|error_set)\((?:{literal}|[^;\"])*|return (?:{literal}\s*)+"
    )
    folders = ("app", "bdev", "control", "nbd", "nvm*", "vhost")
    found = []
    for path in (path for folder in folders for path in ROOT.glob(f"{folder}/**/*.c")):
        for statement in call.findall(path.read_text()):
            for message in re.findall(literal, re.sub(r'"\s+"', "", statement)):
                remedy = message.partition("; ")[2]
                found += re.findall(rf".*(?<!ferrulectl rpc )\b(?:{methods})\b.*", remedy)
    assert found == []


def test_each_command_that_a_message_or_the_manual_names_exists():
    commands = cli.subcommands(cli.make_parser())
    files = [*ROOT.glob("[a-n]*/**/*.c"), *ROOT.glob("vhost/*.c"), *ROOT.glob("docs/*.md")]
    files += ROOT.glob("tools/ferrule_ctl/*.py")
    named = {
        (path.name, word)
        for path in files
        for word in re.findall(
            r"`ferrulectl ([a-z][a-z-]*)", re.sub(r'"\s+f?"', "", path.read_text())
        )
    }
    assert len(named) > 50
    assert {pair for pair in named if pair[1] not in commands} == set()


@pytest.mark.parametrize(
    ("method", "feature"),
    [
        ("bdev_iscsi_create", "an iSCSI initiator"),
        ("bdev_xnvme_create", "xNVMe"),
        ("bdev_nvme_enable_controller", "steering NVMe paths"),
        ("vhost_create_scsi_controller", "vhost-scsi"),
        ("construct_vhost_scsi_controller", "vhost-scsi"),
        ("nbd_start_disk", "devices in the host's kernel"),
    ],
)
def test_a_feature_of_spdk_that_is_missing_is_named(rig, method, feature):
    with pytest.raises(RpcError) as refused:
        rig.server.rpc(method)
    assert refused.value.code == rpc.METHOD_NOT_FOUND
    assert f"{method} asks for {feature}" in refused.value.data


def test_a_misspelling_is_not_taken_for_a_missing_feature(rig):
    for method in ("bdev_lvol_create", "bdev_crypto_create"):
        with pytest.raises(RpcError, match=f'did you mean "{method}"'):
            rig.server.rpc(method[:-1])


@pytest.mark.parametrize("start", ["", "\ufeff# SPDK vhost\r\n;\r\n\r\n  "])
def test_an_ini_config_is_named_as_one(workdir, start):
    (workdir / "vhost.conf").write_text(f"{start}[Malloc]\n  NumberOfLuns 1\n[VhostBlk0]\n")
    assert "it is an INI config" in refusal(workdir, "-c", "vhost.conf")


def test_a_config_that_names_a_bdev_in_two_ways_shows_both(workdir):
    config = (ROOT / "configs/ram-disk.json").read_text().replace('"Malloc0"', '"Malloc0 "', 1)
    (workdir / "config.json").write_text(config)
    assert 'makes "Malloc0", or name one such as "Malloc0 "' in refusal(
        workdir, "-c", "config.json"
    )


def test_ferrulectl_tells_a_bad_command_line_from_a_failure(rig):
    ctl = Ctl(rig.server.rpc_path)
    for status, words in [
        (2, "add disk.img"),
        (2, "move vm"),
        (2, "pool create fast"),
        (2, "rpc bdev_get_bdevs name"),
        (1, "resize vm 1G"),
    ]:
        result = ctl.attempt(*words.split())
        assert (result.returncode, len(result.stderr.splitlines())) == (status, 1), words
    ctl("add", "vm=null:1G")
    assert ctl("bdevs").splitlines()[1].split() == ["vm", "1G", "512", "Null", "disk"]
    assert re.search(r"^bdev_get_bdevs +\w", ctl("rpc"), re.MULTILINE)
