"""What SPDK's command lines, saved configs and scripts rely on."""

import errno
import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.cli import environment, refusal
from harness.server import FERRULE, ROOT, TIMEOUT
from harness.views import everything, failure, names, served

RAM_DISK = ROOT / "configs" / "ram-disk.json"
SPDK_STYLE = ROOT / "tests" / "data" / "spdk-style.json"
SMALL = {"num_blocks": 8, "block_size": 512}


def save_config(server):
    """The calls that SPDK's rpc.py makes to save a config."""
    subsystems = []
    for item in server.rpc("framework_get_subsystems"):
        assert set(item["depends_on"]) <= {earlier["subsystem"] for earlier in subsystems}
        calls = server.rpc("framework_get_config", name=item["subsystem"], with_batches=False)
        subsystems.append({"subsystem": item["subsystem"], "config": calls})
    return {"subsystems": subsystems}


def load_config(server, config):
    """And to load one: each call goes in file order, once the server's state allows it."""
    calls = [call for part in config["subsystems"] for call in part["config"] or []]
    assert {call["method"] for call in calls} <= set(server.rpc("rpc_get_methods"))
    while calls:
        allowed = server.rpc("rpc_get_methods", current=True)
        for call in [call for call in calls if call["method"] in allowed]:
            server.rpc(call["method"], **call.get("params", {}))
            calls.remove(call)
        if calls:
            assert "framework_start_init" in allowed
            server.rpc("framework_start_init")


def write_config(workdir, *calls, subsystem="bdev"):
    entries = [{"method": method, "params": params} for method, params in calls]
    (workdir / "c.json").write_text(json.dumps({"subsystem": subsystem, "config": entries}))
    return workdir / "c.json"


@pytest.mark.parametrize("flags", [[], ["--wait-for-rpc"]])
def test_config_in_spdks_style_survives_loading_and_saving(serve, workdir, flags):
    server = serve("-c", SPDK_STYLE)
    assert served(server) == {"guest.a": "Scratch", "guest.b": "Voidp1"}
    assert server.log().count("warning") == 1
    before, config = everything(server), save_config(server)
    server.stop()
    for source in (json.loads(SPDK_STYLE.read_text()), config):
        with serve(*flags) as server:
            load_config(server, source)
            assert everything(server) == before
            assert save_config(server) == config


def test_saved_config_has_the_disks_of_flags_and_none_that_were_deleted(serve, workdir):
    server = serve("--disk=a=ram:1M", "--disk=b=ram:1M")
    server.rpc("bdev_malloc_delete", name=server.rpc("bdev_get_bdevs", name="b")[0]["uuid"])
    server.rpc("bdev_malloc_create", **SMALL)
    before = everything(server)
    (workdir / "c.json").write_text(json.dumps(save_config(server)))
    assert server.rpc("framework_get_config", name="nbd") == []
    assert failure(server, "framework_get_config", name="none").code == -32602
    server.stop()
    assert everything(serve("-c", "c.json")) == before


def test_flags_that_tune_spdk_are_accepted(serve, workdir):
    core = min(os.sched_getaffinity(0))
    words = """-s 1024 -n 2 -p 0 -i -1 -e bdev -gRud --huge-dir /h --iova-mode=va --no-huge
        --base-virtaddr 0x2000 --env-context=x --num-trace-entries 0 --msg-mempool-size 9
        --vfio-vf-token t --enforce-numa --disable-cpumask-locks --interrupt-mode -L vhost -L all
        --master-core 0 --max-delay 1 --tpoint-group-mask 0x8 --mem-size=1G -f pid"""
    server = serve(*words.split(), f"--lcores=(0,1)@({core}),7@{core}")
    assert (workdir / "pid").read_text() == f"{server.pid}\n"
    assert [r["lcore"] for r in server.rpc("framework_get_reactors")["reactors"]] == [core]


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ("-m 1 --lcores 0", "both name the cores"),
        ("--wait-for-rpc --no-rpc-server", "for ever"),
        ("-A ffff:ff:1f.6 -B ffff:ff:1f.7", "exclude each other"),
        ("-A nonsense", "nonsense"),
    ],
)
def test_flags_that_cannot_be_met_are_refused(workdir, args, words):
    assert words in refusal(workdir, *args.split(), status=2)


@pytest.mark.parametrize("flag", ["-Affff:ff:1f.6", "-BFFFF:FF:1F.7"])
def test_drive_that_the_flags_rule_out_is_not_attached(workdir, flag):
    assert "rule this drive out" in refusal(workdir, flag, "--disk=a=pcie://ffff:ff:1f.7")


def test_server_without_rpc_serves_its_disks(workdir):
    command = [FERRULE, "--no-rpc-server", "--silence-noticelog", "--disk=a=ram:1M"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=workdir, env=environment(workdir), **pipes) as process:
        process.stdout.readline()
        files = [path.name for path in workdir.iterdir()]
        process.terminate()
        assert (process.communicate(timeout=TIMEOUT)[1], process.returncode) == (b"", 0)
    assert files == ["a"]


def test_methods_that_are_not_allowed_are_hidden_from_clients_alone(serve):
    allowed = ["rpc_get_methods", "spdk_get_version", "bdev_get_bdevs"]
    server = serve("--rpcs-allowed", ",".join(allowed), "-c", RAM_DISK)
    assert sorted(server.rpc("rpc_get_methods")) == sorted(allowed)
    for method in ("bdev_malloc_delete", "delete_malloc_bdev"):
        assert failure(server, method, name="Malloc0").code == -32601
    assert names(server) == ["Malloc0"]


def test_start_waits_for_framework_start_init(serve):
    server = serve("--wait-for-rpc", "-c", RAM_DISK)
    assert failure(server, "bdev_get_bdevs").code == -1
    assert not server.socket("vhost.0").exists()
    server.rpc("bdev_nvme_set_options", timeout_us=1000)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(server.rpc, "framework_wait_init")
        server.rpc("framework_start_init")
        assert waiting.result() is True
    assert served(server) == {"vhost.0": "Malloc0"}
    assert "framework_start_init" not in server.rpc("rpc_get_methods", current=True)


def test_start_that_waits_can_fail_or_be_stopped(serve):
    server = serve("--wait-for-rpc")
    with server.connect() as client:
        client.send({"id": 1, "method": "framework_wait_init"})
        server.stop()
    server = serve("--wait-for-rpc", "--disk=a=missing.img")
    assert failure(server, "framework_start_init").code == -errno.ECANCELED
    assert server.process.wait(TIMEOUT) == 1
    server.kill()


def test_errors_of_a_config_can_be_passed_over(serve, workdir):
    path = write_config(
        workdir,
        ("no_such_method", {}),
        ("bdev_aio_create", {"name": "a", "filename": "missing.img"}),
        ("bdev_null_create", {"name": "b"}),
        ("bdev_null_create", {"name": "c", **SMALL}),
    )
    server = serve("--json-ignore-init-errors", "-c", path)
    assert names(server) == ["c"]
    assert server.log().count("passed over") == 3


@pytest.mark.parametrize(
    ("method", "words"),
    [
        ("bdev_lvol_set_parent", "a change of parent"),
        ("bdev_raid_create", "RAID"),
        ("dpdk_cryptodev_scan_accel_module", "DPDK's cryptodev"),
    ],
)
def test_disks_that_ferrule_lacks_are_refused_under_any_subsystem(workdir, method, words):
    line = refusal(workdir, "-c", write_config(workdir, (method, {}), subsystem="accel"))
    assert f"{method} asks for {words}" in line


def test_old_forms_still_work(serve):
    server = serve()
    assert server.rpc("construct_malloc_bdev", name="a", **SMALL) == "a"
    assert "get_bdevs" in server.rpc("rpc_get_methods", include_aliases=True)
    assert "get_bdevs" not in server.rpc("rpc_get_methods")
    assert server.rpc("log_set_print_level", level="notice") is True
    server.rpc("spdk_kill_instance", sig_name="15")
    assert server.process.wait(TIMEOUT) == 0


def test_p99_below_the_average_is_refused(serve):
    latencies = {f"{kind}_{op}_latency": 5 for kind in ("avg", "p99") for op in ("read", "write")}
    params = latencies | {"name": "d", "base_bdev_name": "a", "p99_write_latency": 4}
    assert failure(serve(), "bdev_delay_create", **params).code == -errno.EINVAL
