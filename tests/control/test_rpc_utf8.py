"""Requests may hold raw UTF-8, with every version of json-c, and are otherwise strict JSON."""

import json

import pytest

from harness.ctl import Ctl

PARSE_ERROR = -32700


def request(identifier):
    return f'{{"jsonrpc":"2.0","method":"spdk_get_version","id":{identifier}}}'.encode()


def test_raw_utf8_is_read_wherever_it_lies(serve):
    """The padding moves each kind of token across the end of a run that is parsed at once."""
    with serve().connect() as client:
        for identifier in ('"é€\\né😀"', '"\\ud83d\\ude00é\\u00e9"', "-12345"):
            for padding in range(4020, 4060):
                client.send(b"{" + b" " * padding + request(identifier)[1:])
                assert client.receive()["id"] == json.loads(identifier)


@pytest.mark.parametrize("identifier", ["é", "1é", '"é",', '"é"/**/', '"\\é"', '"é","a":TRUE'])
def test_raw_utf8_makes_nothing_else_pass(serve, identifier):
    with serve().connect() as client:
        client.send(request(identifier))
        assert client.receive()["error"]["code"] == PARSE_ERROR


def test_an_image_may_have_an_accent(serve, workdir):
    (workdir / "données.img").write_bytes(bytes(4096))
    ctl = Ctl(serve().rpc_path)
    ctl("add", "vm0=données.img", cwd=workdir)
    assert "données.img" in ctl("list")
