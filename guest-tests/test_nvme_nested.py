"""The whole chain: fio in an inner guest, vhost-user, ferrule, VFIO, an emulated NVMe drive."""

import shlex

import pytest

import nvme_inner_guest
from harness.server import BUILD
from lab.guest import Guest
from lab.kernel import Kernel
from nvme_inner_guest import DRIVE, MARK, PATIENCE


@pytest.mark.slow
@pytest.mark.timeout(2 * PATIENCE)
def test_fio_verifies_in_a_guest_whose_disk_is_a_namespace(image):
    drive = image("drive", 64 << 20)
    with Guest(
        *("-device", "intel-iommu,intremap=on"),
        *("-drive", f"if=none,id=drive,format=raw,file={drive}"),
        *("-device", "nvme,drive=drive,serial=nested,addr=0x10"),
        modules=["vfio_pci", "vfio_iommu_type1"],
        append="intel_iommu=on",
        memory="2G",
    ) as outer:
        kernel = Kernel().root
        environment = {
            "FERRULE_BUILD": BUILD,
            "FERRULE_CACHE": kernel.parent,
            "FERRULE_KERNEL": kernel.name,
            "PYTHONPATH": "tests",
        }
        words = ["env", *(f"{name}={value}" for name, value in environment.items())]
        outer.run(f"tools/ferrule-nvme bind {DRIVE}")
        report = outer.run(shlex.join([*words, "python3", nvme_inner_guest.__file__]), 2 * PATIENCE)
    print(report)
    assert "err= 0" in report
    assert "READ:" in report
    assert "warning" not in report
    assert drive.read_bytes().startswith(MARK.encode())
