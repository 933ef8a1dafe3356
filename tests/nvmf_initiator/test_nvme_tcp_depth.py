"""Deep queues from a guest to Ferrule's own target, where commands and answers go in batches."""

import json
import subprocess

import pytest

from harness.nvme_host import address, free_port
from harness.server import BUILD, TIMEOUT, Server, wait_for

NQN = "nqn.2014-08.org.example:deep"
PERF = BUILD / "app" / "ferrule-perf"


@pytest.fixture
def target(workdir):
    (workdir / "target").mkdir()
    with Server(workdir / "target") as server:
        yield server


def connect(serve, target, bdevs, **options):
    """Returns a server with a socket for each of the target's bdevs, all on one connection."""
    port = free_port()
    target.rpc("nvmf_create_transport", trtype="tcp")
    target.rpc("nvmf_create_subsystem", nqn=NQN, allow_any_host=True)
    for bdev in bdevs:
        target.rpc("nvmf_subsystem_add_ns", nqn=NQN, namespace={"bdev_name": bdev})
    target.rpc("nvmf_subsystem_add_listener", nqn=NQN, listen_address=address(port))
    host = serve()
    host.rpc("bdev_nvme_attach_controller", name="far", subnqn=NQN, **address(port), **options)
    for nsid, bdev in enumerate(bdevs, 1):
        host.rpc("vhost_create_blk_controller", ctrlr=bdev, dev_name=f"farn{nsid}")
    return host


def drive(socket, *flags):
    command = [PERF, "--json", "--interrupts", *map(str, flags), socket]
    done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["total"]


def in_flight(target):
    return max(it["in_flight"] for it in target.rpc("nvmf_subsystem_get_qpairs", nqn=NQN))


@pytest.mark.parametrize("digests", [False, True])
def test_deep_queues_keep_their_data(target, serve, digests):
    target.rpc("bdev_malloc_create", name="ram", num_blocks=16384, block_size=512)
    host = connect(serve, target, ["ram"], hdgst=digests, ddgst=digests)
    for depth, size in (16, "4k"), (200, "4k"), (32, "128k"):
        total = drive(host.socket("ram"), "-w", "verify", "-q", depth, "-o", size, "--ios", 600)
        assert total["verified_reads"] > 0


def test_answers_do_not_wait_for_those_of_a_stalled_disk(target, serve):
    """The stalled reads make the queue deep, and the mark more than the others can reach."""
    for name in "quick", "slow":
        target.rpc("bdev_null_create", name=name, num_blocks=16384, block_size=512)
    target.rpc("bdev_error_create", base_name="slow")
    stalling = "EE_slow"
    host = connect(serve, target, ["quick", stalling])
    target.rpc(
        "bdev_error_inject_error", name=stalling, io_type="read", error_type="pending", num=20
    )
    command = [PERF, "--interrupts", "-q", "20", "-o", "64k", "--ios", "20", host.socket(stalling)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as stalled:
        try:
            wait_for(lambda: in_flight(target) >= 20, "the reads to stall")
            assert (
                drive(host.socket("quick"), "-q", 3, "-o", "128k", "--ios", 2000)["reads"] == 2000
            )
            target.rpc("bdev_error_inject_error", name=stalling, io_type="clear")
            stalled.wait(TIMEOUT)
        finally:
            stalled.kill()


def test_a_deep_stream_of_reads_rides_out_resets(target, serve):
    target.rpc("bdev_null_create", name="null", num_blocks=16384, block_size=512)
    host = connect(serve, target, ["null"])

    def await_reads():
        def reads():
            return host.rpc("bdev_get_iostat")["bdevs"][0]["num_read_ops"]

        enough = reads() + 500  # for answers to begin to gather
        wait_for(lambda: reads() > enough, "reads")

    command = [PERF, "--interrupts", "-q", "32", "-o", "128k", "-t", "1000", host.socket("null")]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as guest:
        try:
            for _ in range(2):
                await_reads()
                host.rpc("bdev_nvme_reset_controller", name="far")
            await_reads()
            assert guest.poll() is None
        finally:
            guest.kill()
