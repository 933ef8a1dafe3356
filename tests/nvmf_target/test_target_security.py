"""TLS and DH-HMAC-CHAP, between Ferrule's initiator and Ferrule's target."""

import itertools
import json
import socket
import ssl
import tempfile
from pathlib import Path

import pytest

from harness.blk import Disk
from harness.keys import dhchap_key, save_key, tls_key
from harness.memory import MIB
from harness.model import Workload, assert_same
from harness.nvme_host import free_port
from harness.relay import Relay
from harness.server import TIMEOUT, RpcError, Server, wait_for

HOST = "nqn.2014-08.org.example:host"


class Pair:
    """A target with a plain port and a secure one, and a host. Each test makes a subsystem."""

    def __init__(self, target, host):
        self.target, self.host, self.keys = target, host, []
        self.ports = {False: free_port(), True: free_port()}
        self._numbers = itertools.count()
        target.rpc("nvmf_create_transport", trtype="TCP")
        target.rpc("log_set_level", level="INFO")
        host.rpc("bdev_nvme_set_options", keep_alive_timeout_ms=120_000)

    def name_keys(self, server, keys):
        names = {}
        for parameter, key in keys.items():
            self.keys.append(key)
            names[parameter] = name = f"{parameter}{next(self._numbers)}"
            path = save_key(server.directory / f"{name}.key", key)
            server.rpc("keyring_file_add_key", name=name, path=path)
        return names

    def export(self, secure=None, **keys):
        self.name = f"disk{next(self._numbers)}"
        self.nqn = nqn = f"nqn.2014-08.org.example:{self.name}"
        self.image = self.target.directory / f"{self.name}.img"
        self.image.write_bytes(bytes(MIB))
        secure = "psk" in keys if secure is None else secure
        self.port, rpc = self.ports[secure], self.target.rpc
        rpc("bdev_aio_create", name=self.name, filename=str(self.image), block_size=512)
        rpc("nvmf_create_subsystem", nqn=nqn)
        rpc("nvmf_subsystem_add_ns", nqn=nqn, namespace={"bdev_name": self.name})
        rpc("nvmf_subsystem_add_host", nqn=nqn, host=HOST, **self.name_keys(self.target, keys))
        self.listen(secure)

    def listen(self, secure):
        address = {"trtype": "TCP", "traddr": "127.0.0.1", "trsvcid": str(self.ports[secure])}
        self.target.rpc(
            "nvmf_subsystem_add_listener",
            nqn=self.nqn,
            listen_address=address,
            secure_channel=secure,
        )

    def attach(self, options=None, **keys):
        path = {"trtype": "tcp", "traddr": "127.0.0.1", "trsvcid": str(self.port)}
        path |= {"name": self.name, "subnqn": self.nqn, "hostnqn": HOST, **(options or {})}
        names = self.name_keys(self.host, keys)
        return self.host.rpc("bdev_nvme_attach_controller", **path, **names)[0]

    def refusal(self, options=None, **keys):
        with pytest.raises(RpcError) as refused:
            self.attach(options, **keys)
        return f"{refused.value.message} {refused.value.data}"

    def plug(self, bdev):
        self.host.rpc("vhost_create_blk_controller", ctrlr=self.name, dev_name=bdev)
        return Disk(self.host.socket(self.name))

    def verify(self, disk, count=60):
        workload = Workload(disk, seed=count, span=MIB)
        workload.run(count)
        model = workload.finish()
        assert_same(self.image.read_bytes(), model, "the target's disk")

    def await_log(self, text):
        wait_for(lambda: text in self.target.log(), f"{text!r} in the target's log")


@pytest.fixture(scope="module")
def servers():
    with (
        tempfile.TemporaryDirectory(prefix="ferrule-") as near,
        tempfile.TemporaryDirectory(prefix="ferrule-") as far,
        Server(far) as target,
        Server(near) as host,
    ):
        yield (pair := Pair(target, host))
        shown = json.dumps(target.rpc("framework_get_config", name="nvmf"))
        shown += target.log() + host.log()
        assert not [key for key in pair.keys if key.split(":")[2][:16] in shown]


@pytest.fixture
def pair(servers):
    yield servers
    for controller in servers.host.rpc("bdev_nvme_get_controllers"):
        servers.host.rpc("bdev_nvme_detach_controller", name=controller["name"])


@pytest.mark.parametrize(("transform", "size", "digests"), [(1, 32, False), (2, 48, True)])
def test_tls_carries_a_disk_and_shows_none_of_it(pair, transform, size, digests):
    pair.export(psk=(key := tls_key(transform, size)))
    seen = []
    with Relay(pair.port, rewriter=lambda: lambda data: seen.append(data) or data) as relay:
        path = {"trsvcid": str(relay.port), "hdgst": digests, "ddgst": digests}
        with pair.plug(pair.attach(path, psk=key)) as disk:
            pair.verify(disk, count=150)
            disk.write(0, secret := b"top secret text." * 256)
            assert disk.read(0, len(secret)) == secret
    assert b"secret text" not in b"".join(seen)


def test_record_that_is_changed_on_the_way_is_read_again(pair):
    pair.export(psk=(key := tls_key()))
    with Relay(pair.port) as relay:
        with pair.plug(pair.attach({"trsvcid": str(relay.port)}, psk=key)) as disk:
            disk.write(0, data := b"a" * 4096)
            relay.links[-1].tamper = lambda record: record[:-1] + bytes([record[-1] ^ 1])
            assert disk.read(0, 4096) == data
        assert "Bad message" in pair.host.log()


def test_tls_needs_the_right_key_host_and_port(pair):
    pair.export(psk=(key := tls_key()))
    assert "the target has key psk" in pair.refusal(psk=tls_key())
    assert "TLS handshake failed" in pair.refusal({"hostnqn": f"{HOST}2"}, psk=key)
    assert "give psk if it has TLS" in pair.refusal()
    assert "gen-tls-key" in pair.refusal(psk=dhchap_key())
    pair.listen(secure=False)
    plain = {"trsvcid": str(pair.ports[False])}
    assert "refuses host" in pair.refusal(plain)
    assert "check that the port has TLS" in pair.refusal(plain, psk=key)


def test_clients_without_a_key_get_nothing_and_delay_nobody(pair):
    pair.export(psk=(key := tls_key()))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    with socket.create_connection(("127.0.0.1", pair.port), TIMEOUT) as silent:
        silent.sendall(b"\x16\x03\x01\x01")  # the start of a record
        with (
            socket.create_connection(("127.0.0.1", pair.port), TIMEOUT) as keyless,
            pytest.raises((ssl.SSLError, ConnectionError)),
        ):
            context.wrap_socket(keyless)
        assert pair.attach(psk=key)


def test_source_option_names_the_key_s_file(pair, serve, workdir):
    pair.export(psk=(key := tls_key()))
    source = f"nvme+tcp://127.0.0.1:{pair.port}/{pair.nqn},hostnqn={HOST}"
    save_key(workdir / "tls.key", key)
    server = serve("--disk", f"vm={source},psk=tls.key")
    with Disk(server.socket("vm")) as disk:
        pair.verify(disk)
    assert [Path(one["path"]).name for one in server.rpc("keyring_get_keys")] == ["tls.key"]


@pytest.mark.parametrize(
    ("ways", "digest", "group"),
    [
        ("one way", "sha256", "null"),
        ("both ways", "sha384", "ffdhe2048"),
        ("both ways", "sha512", "ffdhe4096"),
    ],
)
def test_dhchap_with_the_right_keys_gives_a_working_disk(pair, ways, digest, group):
    keys = {"dhchap_key": dhchap_key(1), "dhchap_ctrlr_key": dhchap_key(3, 64)}
    pair.export(**keys)
    if ways == "one way":
        del keys["dhchap_ctrlr_key"]
    pair.host.rpc("bdev_nvme_set_options", dhchap_digests=[digest], dhchap_dhgroups=[group])
    with pair.plug(pair.attach(**keys)) as disk:
        pair.verify(disk)
    for queue in (0, 1):
        proof = f"authenticated {ways} with {digest} and DH group {group}"
        pair.await_log(f"{pair.nqn}: queue {queue} of {HOST} {proof}")


def test_dhchap_refuses_a_wrong_or_missing_key_at_either_end(pair):
    pair.export(dhchap_key=(key := dhchap_key()), dhchap_ctrlr_key=dhchap_key())
    assert "the target demands authentication" in pair.refusal()
    assert "it must be the key" in pair.refusal(dhchap_key=dhchap_key())
    assert "an impostor" in pair.refusal(dhchap_key=key, dhchap_ctrlr_key=dhchap_key())
    pair.export(dhchap_key=key)
    assert "needs a controller key" in pair.refusal(dhchap_key=key, dhchap_ctrlr_key=key)


def test_dhchap_runs_inside_tls(pair):
    pair.export(**(keys := {"psk": tls_key(0), "dhchap_key": dhchap_key()}))
    assert "the target demands authentication" in pair.refusal(psk=keys["psk"])
    with pair.plug(pair.attach(**keys)) as disk:
        pair.verify(disk)
