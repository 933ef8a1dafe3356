"""An operator's week: the commands of docs/procedures.md, as the installed package has that page.

The test adds only what an operator does not type: the guests' work, the troubles, and the checks.
docs/testing.md says what stands in for what.
"""

import json
import os
import re
import shutil
import time

import pytest

from harness.server import BUILD, wait_for
from lab import cloud
from lab.cloud import CloudGuest
from lab.cloud.data import Data
from lab.hosts import two_hosts
from lab.kernel import CHECKOUT, host
from lab.qemu import TIMEOUT

PAGE = "./usr/share/doc/ferrule/docs/procedures.md"
MIB, GIB = 1 << 20, 1 << 30


def read_procedures(package):
    """The blocks of commands under each heading."""
    page = host("sh", "-c", 'dpkg-deb --fsys-tarfile "$0" | tar -xO "$1"', package, PAGE)
    sections = (section.partition("\n") for section in page.split("\n## ")[1:])
    return {title: re.findall(r"```\w*\n(.*?)```", text, re.S) for title, _, text in sections}


def ctl(place, words):
    return json.loads(place.run(f"ferrulectl --json {words}"))


class Week:
    def __init__(self, package, host1, host2):
        self.package, self.host, self.other = package, host1, host2
        self.web = Data(CloudGuest(host1, "web"), "/var")
        self.db = Data(CloudGuest(host1, "db"), "/var")
        self.secret = Data(self.db.guest, "/srv")
        self.blocks = []

    def follow(self, *places):
        """Runs the procedure's next block of commands, and returns its output."""
        block = self.blocks.pop(0)
        if block.startswith("# In the guest db\n"):
            return self.db.guest.run(block)
        return [place.run(block) for place in places or [self.host]][-1]

    def disk(self, name):
        return ctl(self.host, f"list {name}")[0]

    def volumes(self):
        return {f"{one['pool']}/{one['name']}" for one in ctl(self.host, "volumes")}

    def pid(self):
        return self.host.run("systemctl show -P MainPID ferrule")


def booted(*folders):
    for data in folders:
        data.guest.await_agent()
        data.start_writing()


def prepare(week):
    for place in week.host, week.other:
        cloud.equip(place)
        shutil.copy(week.package, place.path("/root"))
    week.follow(week.host, week.other)


def make_guests(week):
    cloud.make_image(week.host, "debian-12-nocloud-amd64.qcow2")
    week.follow()
    for data in week.web, week.db:
        booted(data)
        data.add_file()
        data.check()
    assert week.web.guest.run("cat /sys/block/vda/size") == str(20 * GIB // 512)


def snapshot_and_roll_back(week):
    before = week.web.expected
    week.follow()
    week.web.add_file()
    week.follow()
    week.web.expected = before
    booted(week.web)
    week.web.check()


def back_up_and_restore(week):
    week.follow()
    week.db.add_file()
    week.db.check()
    tuesday = week.db.expected
    week.follow()
    sizes = [
        week.host.path(f"/srv/backups/db-{day}.qcow2").stat().st_size for day in ("mon", "tue")
    ]
    assert sizes[1] < sizes[0]
    week.db.add_file()
    week.follow()
    week.db.expected = tuesday
    booted(week.db)
    week.follow()
    week.db.check()


def move(week):
    week.follow()
    assert week.volumes() == {"fast/web", "fast/web@before-update", "bulk/db"}
    week.db.add_file()
    week.db.check()


def stores(place, pool, text):
    """Whether the pool's file has that text anywhere."""
    with place.path(f"/var/lib/ferrule/{pool}.pool").open("rb") as file:
        end, size = 0, file.seek(0, os.SEEK_END)
        while end < size:
            try:
                start = os.lseek(file.fileno(), end, os.SEEK_DATA)
            except OSError:  # only a hole is left
                break
            end = os.lseek(file.fileno(), start, os.SEEK_HOLE)
            if text.encode() in os.pread(file.fileno(), end - start, start):
                return True
    return False


def encrypt(week):
    week.follow()
    week.db.guest.run("until [ -b /dev/vdb ]; do sleep 0.2; done")
    week.follow()
    week.secret.start_writing()
    week.secret.add_file()
    week.secret.check()
    week.db.guest.run("echo for our eyes only >/srv/note; sync /srv/note")
    week.web.guest.run("echo for all to see >/note; sync /note")
    assert stores(week.host, "fast", "for all to see")
    assert not stores(week.host, "fast", "for our eyes only")


def grow(week):
    week.follow()
    week.db.guest.run(
        f"until [ $(cat /sys/block/vdb/size) = {2 * GIB // 512} ]; do sleep 0.2; done"
    )
    week.follow()
    assert int(week.db.guest.run("stat -fc %b /srv")) * 4096 > 1.5 * GIB
    week.secret.add_file()
    week.secret.check()


def throttle(week):
    week.follow()
    assert week.disk("web")["limits"] == {"iops": 200, "bandwidth": 50 * MIB}


def find_the_slow_guest(week):
    """A guest that gets little of a busy machine may not reach its limit, so this looks again."""

    def blames_the_limit():
        said = week.host.run(look)
        assert "db: throttled" not in said
        return "web: throttled" in said and re.search(r"^Verdict +throttled", said, re.M)

    look, guest = week.blocks.pop(0), week.web.guest
    read = "dd if=/dev/vda of=/dev/null bs=4M skip=1024 count=16 iflag=direct"
    reader = guest.start(f"until [ -e /run/enough ]; do {read} 2>/dev/null; done")
    wait_for(blames_the_limit, "the verdict", TIMEOUT)
    guest.run("touch /run/enough")
    week.follow()
    guest.wait(reader)
    assert week.disk("web")["limits"] == {}
    week.web.check()


def fill(week):
    def reserve_nearly_all():
        """The guests may take some of it first."""
        free = ctl(week.host, "pool list fast")[0]["free"] // MIB
        command = f"ferrulectl add hog=pool://fast/hog,size={free - 2}M,reserve"
        return week.host.attempt(command).returncode == 0

    wait_for(reserve_nearly_all, "the reservation", TIMEOUT)
    job = week.web.start_file(4 << 10)
    wait_for(lambda: week.disk("web")["health"] == "full", "a full pool", TIMEOUT)
    assert re.search(r"^fast +full ", week.follow(), re.M)
    week.db.check()  # in another pool
    week.follow()
    week.web.finish_file(job)
    week.web.check()
    week.secret.check()


def upgrade(week):
    """libvirt 9.0 hot-plugged db-data with no `reconnect`, so it must stay connected."""
    version, pid = week.host.run("dpkg-query -Wf '${Version}' ferrule"), week.pid()
    week.host.run(f"""
        dpkg-deb --raw-extract ferrule_*.deb later; rm ferrule_*.deb
        sed -i '/^Version:/s/$/+1/' later/DEBIAN/control
        dpkg-deb -Znone --build later ferrule_{version}+1_amd64.deb
    """)
    week.follow()
    assert week.host.run("dpkg-query -Wf '${Version}' ferrule") == f"{version}+1"
    assert week.pid() != pid
    assert "has taken over" in week.host.run("journalctl --sync; journalctl -u ferrule")
    for data in week.web, week.db, week.secret:
        data.check()


def evacuate(week):
    week.host.run("ferrulectl limit db --iops 5500")
    week.follow()
    week.follow()
    assert week.host.run("virsh list --all --name") == "web"
    assert [disk["name"] for disk in ctl(week.host, "list")] == ["hog", "web"]
    db, secret = ctl(week.other, "list")
    assert (db["limits"], db["exports"], secret["exports"]) == ({"iops": 5500}, [], [])
    week.db.guest.host = week.other
    week.db.guest.await_agent()
    for data in week.db, week.secret:
        data.add_file()
        data.check()


def reboot(week):
    """Both hosts: one has a clone, and the other what an evacuation left."""

    def disks():
        return [disk | {"free_space": None} for place in hosts for disk in ctl(place, "list")]

    hosts, guests = (week.host, week.other), (week.web.guest, week.db.guest)
    before, command = disks(), week.blocks.pop(0)
    for guest in guests:
        guest.run("rm -f /shut-down")
        guest.host.attempt(command)  # which the reboot may end
    for place in hosts:
        place.await_power_off()
        place.power_on()
    booted(week.web, week.db, week.secret)
    week.follow(*hosts)
    assert disks() == before
    assert [guest.run("cat /shut-down") for guest in guests] == ["clean", "clean"]
    for data in week.web, week.db, week.secret:
        data.check()
    for place in hosts:
        place.run("ferrulectl pool check fast")


JOBS = {
    "Prepare a host": prepare,
    "Make guests from a cloud image": make_guests,
    "Snapshot and roll back": snapshot_and_roll_back,
    "Back up and restore": back_up_and_restore,
    "Move a disk": move,
    "Add an encrypted disk": encrypt,
    "Grow a disk": grow,
    "Throttle a guest": throttle,
    "Find out why a guest is slow": find_the_slow_guest,
    "When the storage is full": fill,
    "Upgrade Ferrule": upgrade,
    "Evacuate a guest to another host": evacuate,
    "Reboot the host": reboot,
}


@pytest.mark.skipif(os.geteuid() != 0, reason="its hosts are containers, which need root")
@pytest.mark.timeout(1800)
def test_a_week_from_the_package_and_its_page(memory_folder, monkeypatch):
    monkeypatch.setenv("DPKG_DEB_COMPRESSOR_TYPE", "none")
    package = host(CHECKOUT / "tools/package", "--programs", BUILD).strip()
    procedures = read_procedures(package)
    assert list(procedures) == list(JOBS)
    with two_hosts(memory_folder) as hosts:
        week = Week(package, *hosts)
        for title, job in JOBS.items():
            start, week.blocks = time.monotonic(), procedures[title]
            try:
                job(week)
            except Exception:
                for place in hosts:
                    print(place.logs())
                raise
            assert week.blocks == [], "the page has commands that were not run"
            print(f"{title}: {time.monotonic() - start:.0f} s")
