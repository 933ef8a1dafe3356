"""The fio engine on each NVMe transport, and the example job files in a guest."""

import json
import shlex

import pytest

from harness.memory import MIB
from harness.server import BUILD, Server
from lab import roce
from lab.guest import Guest, vhost_disk
from lab.target import Target

pytestmark = pytest.mark.slow

SIZE = 8 * MIB
JOBS = 4
DRIVE = "0000:00:10.0"  # with fewer queues than there are jobs


@pytest.fixture(scope="module")
def guest(folder, image):
    with Server(folder, f"--disk=vm={image('vm.img', SIZE)}") as server:
        devices = [
            *("-device", "intel-iommu,intremap=on"),
            *("-drive", f"if=none,id=drive,format=raw,file={image('drive.img', SIZE)}"),
            *("-device", "nvme,serial=drive,drive=drive,addr=0x10,max_ioqpairs=2"),
            *vhost_disk(server.socket("vm"), "vm"),
        ]
        modules = ["virtio_blk", "vfio_iommu_type1", "vfio-pci", *roce.MODULES]
        with Guest(*devices, modules=modules, memory="2G", append="intel_iommu=on") as guest:
            roce.Network(guest)
            guest.run("ip link set lo up")
            yield guest


def fio(guest, command):
    guest.run(f"{command} --output-format=json --output=/run/report", timeout=600)
    return json.loads(guest.run("cat /run/report"))["jobs"]


@pytest.mark.parametrize("transport", ["pcie", "tcp", "rdma"])
def test_jobs_verify_a_namespace(guest, transport):
    if transport == "pcie":
        guest.run(f"tools/ferrule-nvme bind {DRIVE}")
        path = {"traddr": DRIVE}
    else:
        address = roce.TARGET if transport == "rdma" else "127.0.0.1"
        target = Target(guest, transport=transport, address=address)
        subsystem = target.subsystem()
        subsystem.namespace(size=SIZE)
        service = target.port(subsystem).service
        path = {"traddr": address, "trsvcid": str(service), "subnqn": subsystem.nqn}
    params = {"name": "r", "trtype": transport, **path}
    call = {"method": "bdev_nvme_attach_controller", "params": params}
    config = json.dumps({"subsystem": "bdev", "config": [call]})
    guest.run(f"echo {shlex.quote(config)} >/run/config.json")
    # The first job sleeps for most of its life, while others may depend on its queue.
    jobs = fio(
        guest,
        f"fio --ioengine={BUILD}/app/ferrule-fio.so --thread --ferrule_conf=/run/config.json "
        f"--filename=rn1 --name=idle --thinktime=500ms --number_ios=4 --name=verify "
        f"--numjobs={JOBS} --size={SIZE // JOBS} --offset_increment={SIZE // JOBS} --rw=randwrite "
        "--bs=16k --iodepth=16 --fsync=32 --verify=crc32c --verify_state_save=0 "
        "--name=trim --stonewall --rw=trim --bs=1m",
    )
    assert [job["read"]["io_bytes"] for job in jobs[1:-1]] == [SIZE // JOBS] * JOBS
    assert jobs[-1]["trim"]["io_bytes"] == SIZE
    if transport != "pcie":
        target.clear()


@pytest.mark.parametrize("name", ["guest-read", "guest-write"])
def test_a_guest_runs_its_job_files(guest, name):
    guest.run(f"sed s/runtime=10/runtime=1/ configs/{name}.fio >/run/jobs.fio")
    jobs = fio(guest, f"DISK=/dev/{guest.disk('vm')} fio /run/jobs.fio")
    assert [job["read"]["io_bytes"] + job["write"]["io_bytes"] > 0 for job in jobs] == [True] * 3
