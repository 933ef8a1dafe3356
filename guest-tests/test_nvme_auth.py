"""DH-HMAC-CHAP against Linux's target, over TCP. Debian 12's default kernel is built without it."""

import json
import secrets

import pytest

from harness.blk import Disk
from harness.memory import KIB
from harness.model import assert_same, compare_with_model
from harness.server import RpcError, Server
from lab.kernel import Kernel, host
from lab.target import Target

pytestmark = pytest.mark.skipif(
    not Kernel().has("NVME_TARGET_AUTH"),
    reason="the guests' kernel lacks it; see tools/test debian13",
)
HOST = "nqn.2014-08.org.example:host"


def new_key(transform=0, size=32):
    secret = secrets.token_hex(size)
    return host(
        "nvme", "gen-dhchap-key", "-n", HOST, "-m", transform, "-l", size, "-s", secret
    ).strip()


class Remote:
    """A subsystem that admits HOST alone, and a server with a keyring."""

    def __init__(self, target, server):
        self.server, self.keys = server, []
        self.subsystem = target.subsystem()
        self.namespace = self.subsystem.namespace(size=256 * KIB)
        self.host = self.subsystem.allow(HOST)
        self.port = target.port(self.subsystem)

    def save_key(self, name, key):
        self.keys.append(key)
        path = self.server.directory / f"{name}.key"
        path.touch(0o600)
        path.write_bytes(f"\ufeff{key}\r\n".encode())
        return path

    def attach(self, **keys):
        """Each key's name in the keyring is that of its parameter."""
        for name, key in keys.items():
            self.server.rpc("keyring_file_add_key", name=name, path=str(self.save_key(name, key)))
        return self.server.rpc(
            "bdev_nvme_attach_controller",
            name="remote",
            trtype="tcp",
            traddr="127.0.0.1",
            trsvcid=str(self.port.outside),
            subnqn=self.subsystem.nqn,
            hostnqn=HOST,
            fabrics_connect_timeout_us=50_000_000,  # an emulated target takes long over a DH value
            **{name: name for name in keys},
        )

    def refusal(self, **keys):
        with pytest.raises(RpcError) as refused:
            self.attach(**keys)
        text = f"{refused.value.message} {refused.value.data}"
        self.assert_no_key_in(text)
        return text

    def verify(self, bdev):
        self.server.rpc("vhost_create_blk_controller", ctrlr="vm", dev_name=bdev)
        with Disk(self.server.socket("vm")) as disk:
            model = compare_with_model(disk, seed=1, count=30)
        assert_same(self.namespace.contents(), model, "the target's disk")

    def assert_no_key_in(self, text):
        assert not [key for key in self.keys if key.split(":")[2][:16] in text]


@pytest.fixture(scope="module")
def target(folder):
    (folder / "share").mkdir()
    with Target.boot(folder / "share") as target:
        yield target


@pytest.fixture
def remote(request, target, folder):
    request.addfinalizer(target.clear)
    with Server(folder) as server:
        server.rpc("log_set_level", level="DEBUG")
        server.rpc("bdev_nvme_set_options", keep_alive_timeout_ms=120_000)
        remote = Remote(target, server)
        yield remote
        remote.assert_no_key_in(json.dumps(server.rpc("framework_get_config", name="bdev")))
        remote.assert_no_key_in(json.dumps(server.rpc("framework_get_config", name="keyring")))
        remote.assert_no_key_in(json.dumps(server.rpc("bdev_nvme_get_controllers")))
    remote.assert_no_key_in(server.log())


@pytest.mark.parametrize(
    ("ways", "digest", "group", "transform", "size"),
    [
        ("one way", "sha256", "null", 0, 32),
        ("one way", "sha512", "ffdhe2048", 2, 48),
        ("both ways", "sha256", "null", 1, 32),
        ("both ways", "sha384", "ffdhe2048", 0, 64),
        ("both ways", "sha512", "ffdhe3072", 3, 64),
        ("both ways", "sha256", "ffdhe4096", 2, 48),
        ("both ways", "sha384", "ffdhe6144", 1, 32),
        ("both ways", "sha512", "ffdhe8192", 0, 48),
    ],
)
def test_the_right_keys_give_a_working_disk(remote, ways, digest, group, transform, size):
    keys = {"dhchap_key": new_key(transform, size)}
    remote.host.set(**keys)
    if ways == "both ways":
        keys["dhchap_ctrlr_key"] = new_key(transform, size)
        remote.host.set(dhchap_ctrl_key=keys["dhchap_ctrlr_key"])
    remote.host.set(dhchap_hash=f"hmac({digest})", dhchap_dhgroup=group)
    remote.server.rpc("bdev_nvme_set_options", dhchap_digests=[digest])
    remote.verify(*remote.attach(**keys))
    assert f"authenticated {ways} with {digest} and DH group {group}" in remote.server.log()


def test_a_wrong_host_key_is_named(remote):
    remote.host.set(dhchap_key=new_key())
    assert "key dhchap_key; it must be the key" in remote.refusal(dhchap_key=new_key())


def test_a_missing_host_key_is_asked_for(remote):
    remote.host.set(dhchap_key=new_key())
    assert "the target demands authentication" in remote.refusal()


def test_a_wrong_controller_key_is_named(remote):
    remote.host.set(dhchap_key=(key := new_key()), dhchap_ctrl_key=new_key())
    refusal = remote.refusal(dhchap_key=key, dhchap_ctrlr_key=new_key())
    assert "does not prove that it has controller key dhchap_ctrlr_key" in refusal


def test_a_target_without_the_controller_key_is_refused(remote):
    remote.host.set(dhchap_key=(key := new_key()))
    assert "needs a controller key" in remote.refusal(dhchap_key=key, dhchap_ctrlr_key=new_key())


def test_a_target_that_asks_for_nothing_cannot_skip_the_controller_key(remote):
    refusal = remote.refusal(dhchap_key=new_key(), dhchap_ctrlr_key=new_key())
    assert "offers no authentication" in refusal


def test_a_group_that_the_policy_forbids_is_refused(remote):
    remote.host.set(dhchap_key=(key := new_key()), dhchap_dhgroup="null")
    remote.server.rpc("bdev_nvme_set_options", dhchap_dhgroups=["ffdhe2048"])
    assert "dhchap_dhgroups" in remote.refusal(dhchap_key=key)


def test_a_reconnection_reads_the_key_file_again(remote):
    remote.host.set(dhchap_key=(key := new_key()))
    [bdev] = remote.attach(dhchap_key=key)
    remote.host.set(dhchap_key=(key := new_key()))
    remote.save_key("dhchap_key", key)
    remote.server.rpc("bdev_nvme_reset_controller", name="remote")
    remote.verify(bdev)
