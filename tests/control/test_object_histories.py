"""Random calls from several connections, with kills, held against a model.

Calls that are sent together may take effect in any order, and one that a kill left unanswered
may have taken effect or not. So the test keeps every model that explains all that it has seen.
"""

import contextlib
import errno
import itertools
import os
import random
import time

import pytest

from harness.object_model import MIB, PARTS, Model
from harness.state import STATE, config, saved, settle

CONNECTIONS = 3
LIVES = 3
ROUNDS = 25  # in each life


def random_call(rng):
    plain, ctrlr = rng.choice("ab"), rng.choice("abx")
    bdev = rng.choice(["a", "a", "b", "b", "EE_a", "thru", "ap0", "bp1", "EE_ap0"])
    base = rng.choice(["a", "b", "EE_a"])
    size = rng.choice([2, 8])
    create = "bdev_null_create", {"name": plain, "num_blocks": size * 2048, "block_size": 512}
    export = {"ctrlr": ctrlr, "dev_name": bdev, "readonly": rng.random() < 0.3}
    split = {"base_bdev": base, "split_count": PARTS, "split_size_mb": rng.choice([1, 1, 4])}
    limit = "bdev_set_qos_limit", {"name": bdev, "rw_ios_per_sec": rng.randrange(4) * 1000}
    coalescing = {"ctrlr": ctrlr, "delay_base_us": rng.randrange(4), "iops_threshold": 1000}
    return rng.choice(
        [
            *[create, limit, ("vhost_create_blk_controller", export)] * 3,
            ("bdev_null_delete", {"name": plain}),
            ("bdev_error_create", {"base_name": "a"}),
            ("bdev_error_delete", {"name": "EE_a"}),
            ("bdev_passthru_create", {"name": "thru", "base_bdev_name": rng.choice(["b", "ap0"])}),
            ("bdev_passthru_delete", {"name": "thru"}),
            ("bdev_split_create", split),
            ("bdev_split_delete", {"base_bdev": base}),
            ("vhost_delete_controller", {"ctrlr": ctrlr}),
            ("vhost_controller_set_coalescing", coalescing),
            ("ferrule_disk_add", {"disk": f"{plain}=null:{size}M"}),
            ("ferrule_disk_remove", {"name": ctrlr}),
            ("ferrule_disk_replace", {"name": ctrlr, "source": f"null:{size}M"}),
        ]
    )


def view(server):
    found = {"bdevs": {}, "sockets": {}, "layers": {}, "splits": {}}
    for bdev in server.rpc("bdev_get_bdevs"):
        size, limits = bdev["num_blocks"] * bdev["block_size"], bdev["assigned_rate_limits"]
        found["bdevs"][bdev["name"]] = size, limits["rw_ios_per_sec"]
    for controller in server.rpc("vhost_get_controllers"):
        block = controller["backend_specific"]["block"]
        settings = block["readonly"], block["serial"], controller["delay_base_us"]
        found["sockets"][controller["ctrlr"]] = block["bdev"], *settings
    for method, params in config(server):
        if method == "bdev_error_create":
            found["layers"][f"EE_{params['base_name']}"] = params["base_name"]
        elif method == "bdev_passthru_create":
            found["layers"][params["name"]] = params["base_bdev_name"]
        elif method == "bdev_split_create":
            found["splits"][params["base_bdev"]] = params["split_size_mb"] * MIB
    return found


def outcomes(model, calls):
    """Yields each model that the (method, params, reply) can lead to, in this order."""
    if not calls:
        yield model
        return
    (method, params, reply), *rest = calls
    after = model.after(method, params)
    if after and (reply is None or "result" in reply):
        yield from outcomes(after, rest)
    if reply is None or ("error" in reply and not after):
        yield from outcomes(model, rest)


def explain(models, calls):
    orders = list(itertools.permutations(calls))
    # A call may be refused as busy by what another is changing, though that one then fails.
    busy = [call for call in calls if os.strerror(errno.EBUSY) in str(call[2])]
    if len(calls) > 1 and busy:
        orders += itertools.permutations([call for call in calls if call not in busy])
    found = [after for model in models for order in orders for after in outcomes(model, order)]
    assert found, f"no order of the calls gives these replies, from {models}"
    return list({repr(model): model for model in found}.values())


def narrow(models, server, workdir):
    seen = view(server)
    matching = [model for model in models if model.view() == seen]
    assert matching, f"the server has\n{seen}, and not one of\n{[m.view() for m in models]}"
    assert config(server) == saved(workdir)
    return matching


def make_calls(server, clients, rng, kill):
    calls = [random_call(rng) for _ in range(rng.randint(1, CONNECTIONS))]
    for client, (method, params) in zip(clients, calls, strict=False):
        client.send({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
    if kill:
        time.sleep(10 ** rng.uniform(-4, -2))
        server.kill()
    answered = [(*call, client.receive()) for client, call in zip(clients, calls, strict=False)]
    print("killed in" if kill else "together", *answered, sep="\n  ")
    assert kill or all(reply for _, _, reply in answered)
    return answered


@pytest.mark.parametrize("seed", range(int(os.environ.get("FERRULE_SEEDS", "5"))))
def test_objects_follow_the_model_over_races_and_kills(serve, workdir, seed):
    rng = random.Random(seed)
    server, models = serve(STATE), [Model()]
    for _ in range(LIVES):
        with contextlib.ExitStack() as stack:
            clients = [stack.enter_context(server.connect()) for _ in range(CONNECTIONS)]
            for _ in range(ROUNDS):
                models = explain(models, make_calls(server, clients, rng, kill=False))
                models = narrow(models, server, workdir)
            models = explain(models, make_calls(server, clients, rng, kill=True))
        server = settle(serve(STATE))
        models = narrow([model.restarted() for model in models], server, workdir)
