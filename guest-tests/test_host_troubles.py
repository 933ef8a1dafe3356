"""Ferrule runs in a guest, whose kernel has device-mapper and quotas for it to meet."""

import shlex

import pytest

from harness.server import BUILD, wait_for
from lab.guest import Guest
from nvme_agent import RemoteAgent

pytestmark = pytest.mark.slow

SET_UP = """
modprobe -a loop dm_mod xfs
mkdir /run/drives /run/mount-point; cd /run/drives
truncate -s 320M origin; truncate -s 16M raw
for name in origin raw; do
    loop=$(losetup --find --show $name)
    dmsetup create $name --noudevsync --table "0 $(blockdev --getsz $loop) linear $loop 0"
done
dmsetup mknodes
mkfs.xfs -q /dev/mapper/origin; mount -o usrquota /dev/mapper/origin /run/mount-point
"""
IMAGE = "/run/mount-point/image"


@pytest.fixture(scope="module")
def booted(folder):
    agent = RemoteAgent(folder)
    with Guest(*agent.devices, cpus=2) as guest:
        agent.launch(guest, f"FERRULE_BUILD={shlex.quote(str(BUILD))}")
        guest.run(SET_UP)
        yield guest, agent


@pytest.fixture
def machine(booted):
    guest, agent = booted
    guest.run(f"rm -f {IMAGE}; truncate -s 8M {IMAGE}")
    yield booted
    print(agent.end())


def serve(agent, source):
    """Both disks are on one reactor."""
    agent.start("-m", "1", "--disk", f"vm={source}", "--disk", "neighbour=ram:8M")
    agent.connect("vm")
    agent.connect("neighbour")


def state(agent):
    [health] = [one for one in agent.rpc("ferrule_get_health") if one["name"] == "vm"]
    return health["state"]


# Suspending a device freezes its file system, which is how LVM begins a snapshot.
@pytest.mark.parametrize("engine", ["aio", "uring"])
@pytest.mark.parametrize(("device", "path"), [("raw", "/dev/mapper/raw"), ("origin", IMAGE)])
def test_a_suspended_device_pauses_its_own_guest_alone(machine, device, path, engine):
    guest, agent = machine
    serve(agent, f"{path},engine={engine}")
    agent.work("vm", 20)
    guest.run(f"dmsetup suspend --noudevsync {device}")
    try:
        agent.fill("vm")
        agent.work("neighbour", 50)
        wait_for(lambda: state(agent) == "stalled", "the report")
        agent.rpc("bdev_get_iostat")
    finally:
        guest.run(f"dmsetup resume --noudevsync {device}")
    agent.work("vm", 20)
    agent.finish("vm")
    wait_for(lambda: state(agent) == "ok", "the end of the report")


def test_a_spent_quota_is_a_pause(machine):
    guest, agent = machine
    quota = "xfs_quota -x -c 'limit bhard={} nobody' /run/mount-point"
    guest.run(f"chown nobody {IMAGE}")
    serve(agent, IMAGE)
    agent.work("vm", 1)
    guest.run(quota.format("4k"))
    agent.load("vm")
    wait_for(lambda: state(agent) == "full", "the report")
    agent.work("neighbour", 20)
    guest.run(quota.format("0"))
    agent.advance("vm")
    agent.finish("vm")
