"""ferrulectl doctor: on this host, and on made-up ones for the hardware that it lacks."""

import json
import resource
import shutil

import pytest

from ferrule_ctl import doctor, rpc
from harness.ctl import Ctl
from harness.server import TIMEOUT, RpcError, wait_for

DRIVE = "0000:3b:00.0"
DEVICE = f"sys/bus/pci/devices/{DRIVE}"
HEALTHY = {
    f"{DEVICE}/class": "0x010802",
    f"{DEVICE}/numa_node": "1",
    "sys/kernel/iommu_groups/7/type": "DMA",
    "sys/bus/pci/drivers/vfio-pci/bind": "",
    "sys/devices/system/node/node0/cpulist": "0-3",
    "sys/devices/system/node/node1/cpulist": "4-7",
    "sys/class/infiniband/mlx5_0/ports/1/state": "4: ACTIVE",
    "dev/vfio/7": "",
    "dev/infiniband/rdma_cm": "",
    "proc/9/limits": "Max locked memory         unlimited            unlimited            bytes",
    "proc/9/status": "Uid:\t0\t0\t0\t0\nGid:\t0\t0\t0\t0\nGroups:\t\nCapEff:\t0000000000000000",
}


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content + "\n")


@pytest.fixture
def host(workdir):
    write(workdir, HEALTHY)
    (workdir / DEVICE / "driver").symlink_to(workdir / "sys/bus/pci/drivers/vfio-pci")
    (workdir / DEVICE / "iommu_group").symlink_to(workdir / "sys/kernel/iommu_groups/7")
    trids = [{"trtype": "PCIe", "traddr": DRIVE}, {"trtype": "RDMA", "traddr": "192.0.2.1"}]
    paths = [{"state": "enabled", "trid": trid} for trid in trids]
    return doctor.Host(workdir, pid=9, reactors=[{"numa_id": 1}], paths=paths)


def troubles(host):
    return {one.check: (one.status, one.remedy) for one in doctor.examine(host) if one.remedy}


def test_a_healthy_host_passes_every_check(host):
    assert {finding.status for finding in doctor.examine(host)} == {"ok"}


@pytest.mark.parametrize(
    ("file", "content", "check", "status", "remedy"),
    [
        ("sys/kernel/iommu_groups", None, "iommu", "failed", "intel_iommu=on"),
        ("sys/bus/pci/drivers", None, "vfio", "failed", f"bind --persist --user 0 {DRIVE}"),
        ("proc/9/status", "Uid:\t4242\t4242\t4242\t4242", "vfio", "failed", "--user 4242"),
        ("proc/9/limits", "Max locked memory  8388608  8388608", "memlock", "failed", "MEMLOCK"),
        (f"{DEVICE}/numa_node", "0", "numa", "warning", "cores 0-3"),
        ("sys/class/infiniband/mlx5_0/ports/1/state", "1: DOWN", "rdma", "failed", "rdma link"),
        ("dev/infiniband", None, "rdma", "failed", "rdma-core"),
    ],
)
def test_a_fault_has_its_remedy_and_fails_only_if_used(host, file, content, check, status, remedy):
    if content is None:
        shutil.rmtree(host.root / file)
    else:
        write(host.root, {file: content})
    assert troubles(host)[check][0] == status
    assert remedy in troubles(host)[check][1]
    host.paths = []
    assert "failed" not in {finding.status for finding in doctor.examine(host)}


def test_sockets_that_are_open_to_all_fail(serve, workdir):
    server = serve("--disk", "closed=null:1M,socket-mode=600")
    ctl = Ctl(server.rpc_path)
    workdir.chmod(0o755)
    assert "memlock" in ctl("doctor")
    server.rpc("ferrule_disk_add", disk="open=null:1M,socket-mode=666")
    server.rpc_path.chmod(0o660)
    result = ctl.attempt("doctor", "--json")
    assert result.returncode == 1
    assert [one["detail"] for one in json.loads(result.stdout) if one["status"] == "failed"] == [
        f"others can control the server by {server.rpc_path}",
        f"every user can read and write {server.socket('open')}",
    ]


def examine(server, check):
    host = doctor.Host()
    host.ask(rpc.Client([str(server.rpc_path)], TIMEOUT))
    [finding] = check(host)
    return finding


def test_changes_that_no_state_file_keeps_are_a_warning(serve):
    server = serve("--disk=a=null:1M")
    server.take_over()
    assert examine(server, doctor.check_state).status == "unused"
    server.rpc("ferrule_disk_add", disk="b=null:1M")
    assert examine(server, doctor.check_state).status == "warning"
    server.take_over()
    assert "a restart loses" in examine(server, doctor.check_state).detail


def test_a_state_file_that_cannot_be_written_fails_until_it_can(serve, workdir):
    (workdir / "lib").mkdir()
    server = serve("--state-file", workdir / "lib/state.json")
    assert examine(server, doctor.check_state).status == "ok"
    (workdir / "lib").rename(workdir / "away")
    with pytest.raises(RpcError):
        server.rpc("ferrule_disk_add", disk="b=null:1M")
    finding = examine(server, doctor.check_state)
    assert (finding.status, "No such file" in finding.detail) == ("failed", True)
    (workdir / "away").rename(workdir / "lib")
    server.rpc("ferrule_state_sync")
    wait_for(lambda: examine(server, doctor.check_state).status == "ok")


def test_exhausted_descriptors_are_found_though_the_server_cannot_answer(serve):
    server = serve()
    assert examine(server, doctor.check_descriptors).status == "ok"
    old = resource.prlimit(server.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(server.pid, resource.RLIMIT_NOFILE, (3, old[1]))
    result = Ctl(server.rpc_path).attempt("doctor", "--timeout=100ms")
    resource.prlimit(server.pid, resource.RLIMIT_NOFILE, old)
    print(result.stdout)
    assert result.returncode == 1
    assert "may have 3, so guests cannot connect" in result.stdout
    assert f"prlimit --pid {server.pid} --nofile=4096" in result.stdout


@pytest.mark.parametrize(
    ("used", "status"), [(64, "ok"), (65536 - 100, "warning"), (65536 - 63, "failed")]
)
def test_aio_max_nr_matters_only_to_aio_disks(host, used, status):
    write(host.root, {"proc/sys/fs/aio-nr": str(used), "proc/sys/fs/aio-max-nr": "65536"})
    assert [finding.status for finding in doctor.check_aio(host)] == ["unused"]
    host.aio_bdevs = ["a", "b"]
    assert [finding.status for finding in doctor.check_aio(host)] == [status]


def test_an_aio_disk_is_noticed(serve, workdir):
    (workdir / "img").write_bytes(bytes(4096))
    finding = examine(serve("--disk=a=img,engine=aio"), doctor.check_aio)
    assert finding.status != "unused"
