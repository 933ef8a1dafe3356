"""--state-file: what was answered is there after a crash, and nothing is lost on the way."""

import contextlib
import errno
import itertools
import json
import os
import random
import re
import resource
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.blk import Disk
from harness.cli import refusal
from harness.server import ROOT, RpcError, wait_for
from harness.views import everything, failure, names, served

MIB = 1 << 20
STATE = "--state-file=state.json"
VERSION_1 = (ROOT / "tests" / "data" / "state-v1.json").read_text()
LATENCIES = {f"{kind}_{op}_latency": 1 for kind in ("avg", "p99") for op in ("read", "write")}


def image(path, size=MIB):
    with path.open("ab") as file:
        file.truncate(size)
    return path


def saved(workdir):
    subsystems = json.loads((workdir / "state.json").read_text())["subsystems"]
    return [(call["method"], call["params"]) for part in subsystems for call in part["config"]]


def unrestored(server):
    return [call["method"] for call in server.rpc("ferrule_state_get")["unrestored"]]


def random_call(rng):
    name, other = (rng.choice(["a", "b", "EE_a", "ap0", "bp1"]) for _ in range(2))
    plain, ctrlr = rng.choice("ab"), rng.choice("xy")
    memory = {"name": plain, "num_blocks": 4096, "block_size": 512}
    latency = {
        "latency_type": rng.choice(["avg_read", "p99_write"]),
        "latency_us": rng.randrange(9),
    }
    rate = {rng.choice(["rw_ios_per_sec", "w_mbytes_per_sec"]): rng.choice([0, 1500, 3000])}
    coalescing = {"delay_base_us": rng.randrange(3), "iops_threshold": rng.randrange(99, 102)}
    kind = rng.choice(["null", "malloc", "delay", "error"])
    rate = {rng.choice(["rw_ios_per_sec", "w_mbytes_per_sec"]): rng.randrange(3) * 1000}
    spacing = {"delay_base_us": rng.randrange(3), "iops_threshold": 1000}
    polling = {"mode": rng.choice(["never", "adaptive", "default"])}
    calls = [
        ("bdev_null_create", memory),
        ("bdev_malloc_create", memory),
        ("bdev_null_resize", {"name": name, "new_size": rng.randrange(2, 9)}),
        ("bdev_delay_create", {"name": "b", "base_bdev_name": "a", **LATENCIES}),
        ("bdev_delay_update_latency", {"delay_bdev_name": "b", **latency}),
        ("bdev_error_create", {"base_name": "a"}),
        ("bdev_split_create", {"base_bdev": plain, "split_count": 2}),
        ("bdev_split_delete", {"base_bdev": plain}),
        ("bdev_set_qos_limit", {"name": name, **rate}),
        ("bdev_set_qos_limit", {"name": name, "group": rng.choice(["g", ""])}),
        ("ferrule_qos_group_set", {"group": "g", **rate}),
        ("ferrule_qos_group_delete", {"group": "g"}),
        ("vhost_controller_set_coalescing", {"ctrlr": ctrlr, **coalescing}),
        (f"bdev_{kind}_delete", {"name": name}),
        ("vhost_create_blk_controller", {"ctrlr": ctrlr, "dev_name": other}),
        ("vhost_delete_controller", {"ctrlr": ctrlr}),
        ("ferrule_disk_add", {"disk": f"{plain}=null:2M,serial=s{rng.randrange(9)}"}),
        ("ferrule_disk_remove", {"name": plain}),
        ("bdev_set_qos_limit", {"name": name, **rate}),
        ("bdev_set_qos_limit", {"name": plain, "group": rng.choice(["g", ""])}),
        ("ferrule_qos_group_set", {"group": "g", **rate}),
        ("ferrule_qos_group_delete", {"group": "g"}),
        ("vhost_controller_set_coalescing", {"ctrlr": rng.choice([ctrlr, plain]), **spacing}),
        ("vhost_controller_set_poll_mode", {"ctrlr": rng.choice([ctrlr, plain]), **polling}),
        ("ferrule_set_poll_mode", polling),
    ]
    return rng.choice(calls)


def attempt(server, calls):
    with server.connect() as client:
        for method, params in calls:
            with contextlib.suppress(RpcError):
                client.call(method, **params)


@pytest.mark.parametrize("seed", range(int(os.environ.get("FERRULE_SEEDS", "3"))))
def test_any_history_is_restored_after_a_crash(serve, seed):
    rng = random.Random(seed)
    server = serve(STATE)
    for _ in range(3):
        attempt(server, [random_call(rng) for _ in range(40)])
        before = everything(server)
        server.kill()
        server = serve(STATE)
        for now, then in zip(everything(server), before, strict=True):
            assert now == then
        assert unrestored(server) == []


def test_racing_calls_are_saved_in_the_order_that_they_took_effect(serve):
    server = serve(STATE)
    create = ("bdev_null_create", {"name": "a", "num_blocks": 8, "block_size": 512})
    calls = [create, ("bdev_null_delete", {"name": "a"})] * 25
    with ThreadPoolExecutor() as pool:
        list(pool.map(attempt, [server] * 4, [calls, calls[1:], calls[:-1], calls]))
    before = everything(server)
    server.kill()
    assert everything(serve(STATE)) == before


def test_kill_in_mid_write_loses_nothing_that_was_answered(serve):
    server, answered = serve(STATE), []

    def add_disks():
        with contextlib.suppress(OSError):
            for number in itertools.count():
                disk = {"name": f"d{number}", "num_blocks": 8, "block_size": 512}
                answered.append(server.rpc("bdev_null_create", **disk))

    with ThreadPoolExecutor() as pool:
        adding = pool.submit(add_disks)
        wait_for(lambda: len(answered) > 10)
        server.kill()
        adding.result()
    restored = names(serve(STATE))
    assert answered in (restored, restored[:-1])


def test_change_is_synced_and_renamed_before_it_is_answered(serve, workdir):
    strace = ["strace", "-Dqfyo", workdir / "trace", "-e", "trace=fsync,/^rename,sendto"]
    server = serve(STATE, prefix=strace, env=os.environ | {"ASAN_OPTIONS": "detect_leaks=0"})
    server.rpc("bdev_nvme_set_options", timeout_us=1)
    server.stop()
    steps = rf"fsync\(\d+<{workdir}/state.json.new>.*rename.*fsync\(\d+<{workdir}>.*sendto\("
    assert re.search(steps, (workdir / "trace").read_text().split("sendto(", 1)[1], re.S)


def test_state_replaces_the_config_once_it_exists(serve):
    args = STATE, "-c", ROOT / "configs" / "ram-disk.json"
    server = serve(*args)
    assert "replaces" not in server.log()
    server.rpc("vhost_delete_controller", ctrlr="vhost.0")
    server.kill()
    server = serve(*args)
    assert (names(server), served(server)) == (["Malloc0"], {})
    assert "replaces the config" in server.log()


def test_disk_flags_are_not_saved_but_their_settings_are(serve, workdir):
    server = serve(STATE, "--disk=a=null:1M")
    server.rpc("bdev_null_resize", name="a", new_size=2)
    server.rpc("ferrule_disk_add", disk="b=ram:1M")
    server.kill()
    server = serve(STATE, "--disk=a=null:1M")
    assert server.rpc("bdev_get_bdevs", name="a")[0]["num_blocks"] == 4096
    server.stop()
    line = refusal(workdir, STATE, "--silence-noticelog", "--disk=b=ram:1M")
    assert "taken in the state file" in line
    server = serve(STATE)
    assert (served(server), unrestored(server)) == ({"b": "b"}, [])


def test_paths_are_absolute_and_keys_stay_in_their_files(serve, workdir):
    (workdir / "link").symlink_to(image(workdir / "a.img"))
    key = workdir / "key"
    key.write_text("DHHC-1:00:c2VjcmV0:")
    key.chmod(0o600)
    server = serve(STATE)
    server.rpc("keyring_file_add_key", name="k", path=str(key))
    server.rpc("ferrule_disk_add", disk="a=link")
    with Disk(server.socket("a")) as disk:
        disk.write(0, b"x" * 512)
    server.kill()
    assert dict(saved(workdir))["bdev_aio_create"]["filename"] == str(workdir / "link")
    assert "c2VjcmV0" not in (workdir / "state.json").read_text()
    server = serve(f"--state-file={workdir}/state.json", cwd="/")
    assert server.rpc("keyring_get_keys") == [{"name": "k", "path": str(key)}]
    with Disk(server.socket("a")) as disk:
        assert disk.read(0, 512) == b"x" * 512


def test_missing_image_stays_saved_and_is_served_when_it_returns(serve, workdir):
    server = serve(STATE)
    for name in "abc":
        server.rpc("ferrule_disk_add", disk=f"{name}={image(workdir / f'{name}.img')}")
    server.rpc("bdev_enable_histogram", name="a", enable=True)
    server.kill()
    (workdir / "a.img").unlink()
    (workdir / "b.img").unlink()
    server = serve(STATE)
    assert served(server) == {"a": None, "b": None, "c": "c"}
    assert "a is not restored" in server.log()
    assert "a.img" in server.rpc("ferrule_state_get")["unrestored"][0]["error"]
    server.rpc("ferrule_disk_remove", name="b")
    assert unrestored(server) == ["bdev_aio_create", "bdev_enable_histogram"]
    assert len(saved(workdir)) == 5
    image(workdir / "a.img")
    assert server.rpc("ferrule_state_sync")["unrestored"] == []
    with Disk(server.socket("a")) as disk:
        assert disk.size == MIB
    assert len(saved(workdir)) == 5


def test_parts_stay_where_they_were_when_their_base_grows(serve, workdir):
    server = serve(STATE)
    server.rpc("bdev_split_create", base_bdev="a", split_count=3)
    server.rpc("bdev_aio_create", name="a", filename=str(image(workdir / "a.img")))
    before = server.rpc("bdev_get_bdevs", name="ap2")
    server.kill()
    image(workdir / "a.img", 3 * MIB)
    assert serve(STATE).rpc("bdev_get_bdevs", name="ap2") == before


def test_layer_that_failed_when_its_base_came_can_be_deleted(serve, workdir):
    server = serve(STATE)
    server.rpc("bdev_split_create", base_bdev="a", split_count=2, split_size_mb=9)
    server.rpc("bdev_null_create", name="a", num_blocks=8, block_size=512)
    server.rpc("bdev_split_delete", base_bdev="a")
    assert [method for method, _ in saved(workdir)] == ["bdev_null_create"]


def test_paths_to_a_target_that_is_down_are_kept_until_each_is_detached(serve, workdir):
    with socket.socket() as first, socket.socket() as second:
        first.bind(("127.0.0.1", 0))
        second.bind(("127.0.0.1", 0))
        ports = [str(unanswering.getsockname()[1]) for unanswering in (first, second)]
        target = {"name": "r", "trtype": "tcp", "traddr": "127.0.0.1", "subnqn": "nqn.2014-08.a:b"}
        calls = [
            {"method": "bdev_nvme_attach_controller", "params": target | {"trsvcid": port}}
            for port in ports
        ]
        calls.append({"method": "bdev_enable_histogram", "params": {"name": "rn1", "enable": True}})
        (workdir / "c.json").write_text(json.dumps({"subsystem": "bdev", "config": calls}))
        serve(STATE, "-c", "c.json").kill()
        server = serve(STATE)
        assert len(server.rpc("bdev_nvme_get_controllers")[0]["ctrlrs"]) == 2
        server.rpc("bdev_nvme_detach_controller", name="r", trsvcid=ports[0])
        assert [params.get("trsvcid") for _, params in saved(workdir)] == [ports[1], None]
        server.rpc("bdev_nvme_detach_controller", name="r")
        assert saved(workdir) == []


def test_change_that_cannot_be_saved_is_taken_back(serve, workdir):
    server = serve(STATE)
    before = (workdir / "state.json").read_text()
    limits = resource.prlimit(server.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(server.pid, resource.RLIMIT_FSIZE, (len(before), limits[1]))
    error = failure(server, "ferrule_disk_add", disk="a=ram:1M")
    assert error.code == -errno.EFBIG
    assert "nothing has changed" in error.message
    assert (workdir / "state.json").read_text() == before
    assert (names(server), served(server), server.socket("a").exists()) == ([], {}, False)
    resource.prlimit(server.pid, resource.RLIMIT_FSIZE, limits)
    server.rpc("ferrule_disk_add", disk="a=ram:1M")
    assert len(saved(workdir)) == 2


def test_version_1_is_restored_and_keeps_its_missing_drive(serve, workdir):
    image(workdir / "root.img")
    (workdir / "state.json").write_text(VERSION_1.replace("@DIRECTORY@", str(workdir)))
    before = saved(workdir)
    server = serve(STATE)
    assert served(server) == {"vm0": "root", "vm1": "poolp1"}
    assert server.rpc("bdev_get_bdevs", name="pool")[0]["num_blocks"] == 2048
    assert unrestored(server) == ["bdev_nvme_attach_controller"]
    assert dict(saved(workdir)).keys() == dict(before).keys()
    assert "0123456789abcdef" in (workdir / "state.json").read_text()
    server.rpc("bdev_nvme_detach_controller", name="drive")
    assert "drive" not in (workdir / "state.json").read_text()


DAMAGED = {
    "empty": ("", "it is empty"),
    "zeroes": ("\0" * 4096, "not text"),
    "cut": (VERSION_1[:-40], "ends early"),
    "newer": (VERSION_1.replace('_state": 1', '_state": 3, "more": 0'), "version 3"),
    "config": ((ROOT / "configs" / "ram-disk.json").read_text(), "--state-file wrote"),
    "method": (VERSION_1.replace("bdev_null_resize", "bdev_new_thing"), "bdev_new_thing"),
    "not-saved": (VERSION_1.replace("bdev_null_resize", "bdev_set_options"), "is not a call that"),
    "key": (VERSION_1.replace("new_size", "nev_size"), "nev_size"),
    "identity": (re.sub('"eui64.*"', "7", VERSION_1), "identity of driven1"),
}


@pytest.mark.parametrize("form", DAMAGED)
def test_damaged_file_is_refused_and_left_alone(workdir, form):
    content, words = DAMAGED[form]
    (workdir / "state.json").write_text(content)
    (workdir / "state.json.lock").touch()
    assert words in refusal(workdir, STATE, "-c", ROOT / "configs" / "ram-disk.json")
    assert (workdir / "state.json").read_text() == content


def test_second_server_is_refused_even_through_a_link(serve, workdir):
    serve(STATE)
    (workdir / "link").symlink_to("state.json")
    assert "in use by a running server" in refusal(workdir, "--state-file=link")
    assert "may write" in refusal(workdir, "--state-file=nowhere/state.json")
    assert "not a plain file" in refusal(workdir, "--state-file=.")


def test_start_that_fails_writes_no_state(workdir):
    (workdir / "state.json.lock").touch()
    assert "missing.img" in refusal(workdir, STATE, "--disk=a=ram:1M", "--disk=b=missing.img")


def test_every_method_that_changes_the_configuration_is_saved(serve):
    passing = "_get|get_|describe|^log_|^framework_|_rescan|_reset_|_inject_|_kill_|_sync|_hotplug"
    passing += "|^ferrule_(move_cancel|image_create)|_move_queue"
    passing += "|_accept|^accel_crypto_key_"
    passing += "|^ferrule_(snapshot_|luks_format)|^bdev_rbd_resize"  # kept by the storage itself
    passing += "|^bdev_lvol_|_examine|^ferrule_(pool|volume)_(grow|check|destroy|reserve|rebase)"
    made_of_others = {"ferrule_disk_add", "ferrule_disk_remove", "ferrule_disk_resize"}
    methods = serve().rpc("rpc_describe_methods")
    acting = [m for m in methods if not re.search("Tunes SPDK|^Ignored:", m["help"])]
    unsaved = {m["name"] for m in acting if not m["saved"]}
    assert {name for name in unsaved if not re.search(passing, name)} == made_of_others
