"""The Debian package, installed in a guest, with its unit under a real systemd.

The tests share one guest, and each leaves the service running.
"""

import contextlib
import json
import re
import shlex

import pytest

from harness.release import RELEASE, release_server
from lab.guest import Guest
from lab.kernel import CHECKOUT, host

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

# As process 1 of new namespaces, with none of the host's packages, and no unit but the journal.
BOOT = """
cp /lib/systemd/system/systemd-journald.service /lib/systemd/system/systemd-journald.socket /tmp
for folder in /lib/systemd/system /lib/systemd/system-generators /etc/systemd/system \\
    /var/lib/dpkg /var/lib/ferrule /var/log
do mount -t tmpfs tmpfs $folder --mkdir; done
cp /tmp/systemd-journald.s* /etc/systemd/system
for target in basic sysinit; do
    printf '[Unit]\\nDefaultDependencies=no\\nWants=systemd-journald.service\\n' \\
        >/etc/systemd/system/$target.target
done
rm -f /usr/sbin/policy-rc.d
echo 0123456789abcdef0123456789abcdef >/etc/machine-id
mount -t cgroup2 cgroup2 /sys/fs/cgroup
exec unshare --pid --fork --mount-proc env container=test /lib/systemd/systemd --unit=basic.target
"""
TIMEOUT = 600
SOCKETS = "/run/ferrule/file /run/ferrule/device"
VERIFY = f"ferrule-perf -w verify --interrupts -k {TIMEOUT} {SOCKETS}"
OPTIONS = "/etc/default/ferrule"


def list_processes(name):
    return f"grep -slx {name} /proc/[0-9]*/comm | cut -d/ -f3 | sort -n"


class Host:
    """The guest, as its administrator sees it."""

    def __init__(self, guest, package):
        self.guest = guest
        self._systemd = guest.run(list_processes("systemd")).split()[0]
        self.install = f"dpkg --force-depends --no-triggers -i {shlex.quote(str(package))}"

    def inside(self, script):
        return f"nsenter -m -p -r -w -t {self._systemd} sh -ec {shlex.quote(script)}"

    def run(self, script):
        return self.guest.run(self.inside(script), TIMEOUT)

    def fail(self, script):
        """Returns the output of a script that must fail."""
        status, output = self.guest.attempt(self.inside(script), TIMEOUT)
        assert status != 0, output
        return output

    def show(self, name):
        return self.run(f"systemctl show -P {name} ferrule")

    def journal(self):
        return self.run("journalctl --sync; journalctl -q -o cat -u ferrule")

    def set_options(self, options):
        self.run(f"echo FERRULE_OPTIONS={shlex.quote(options)} >{OPTIONS}")

    def crash(self):
        self.run(
            f"""
            kill -9 {(pid := self.show("MainPID"))}
            while [ -e /proc/{pid} ] || ! systemctl -q is-active ferrule; do sleep 0.5; done
            """
        )

    @contextlib.contextmanager
    def load(self):
        """A client that verifies its data, and fails if it is disconnected. Yields advance()."""
        log = "/run/load.log"
        command = f"echo $$ >/run/load.pid; exec {VERIFY} -q 8 --rate 100 -t 9999 -S 1 >{log} 2>&1"
        self.run(f": >{log}")
        job = self.guest.start(self.inside(command))

        def advance():
            self.run("ferrulectl rpc bdev_reset_iostat >/dev/null")
            while not all(it["num_write_ops"] for it in self.rpc("bdev_get_iostat")["bdevs"]):
                assert job.running(), self.run(f"cat {log}")

        advance()
        try:
            yield advance
            advance()
        finally:
            self.guest.attempt(self.inside("kill -INT $(cat /run/load.pid)"))
        assert job.wait(TIMEOUT).status == 130, self.run(f"cat {log}")

    def rpc(self, method):
        return json.loads(self.run(f"ferrulectl rpc {method}"))


@pytest.fixture(scope="module")
def system(package):
    with Guest(modules=["loop"]) as guest:
        guest.start(BOOT)
        guest.run("until [ -S /run/systemd/private ]; do sleep 1; done", TIMEOUT)
        system = Host(guest, package)
        system.run(f"""
            id libvirt-qemu || useradd -r libvirt-qemu
            {system.install}
            systemctl is-enabled ferrule
            cd /var/lib/ferrule
            truncate -s 4M a.img b.img
            loop=$(losetup -f --show b.img)
            chown ferrule a.img $loop
            ferrulectl add file=a.img
            ferrulectl add device=$loop,engine=uring
        """)
        yield system
        print(system.journal())


def test_it_serves_libvirts_user_and_no_other(system):
    system.run(f"setpriv --reuid=libvirt-qemu --regid=nogroup --init-groups {VERIFY} --ios 100")
    stranger = "setpriv --reuid=nobody --regid=nogroup --clear-groups"
    assert "Permission denied" in system.fail(f"{stranger} {VERIFY}")
    findings = json.loads(system.run("ferrulectl doctor --json"))
    statuses = {one["check"]: one["status"] for one in findings}
    assert statuses["memlock"] == statuses["sockets"] == "ok"


def test_a_client_stays_connected_over_crashes_a_reload_an_upgrade_and_a_restart(system):
    steps = [
        system.crash,
        lambda: system.run("systemctl reload ferrule"),
        system.crash,
        lambda: system.run(system.install),
        system.crash,
        lambda: system.run("systemctl restart ferrule"),
    ]
    pids = [system.show("MainPID")]
    with system.load() as advance:
        for step in steps:
            step()
            pids.append(system.show("MainPID"))
            assert system.run(list_processes("ferrule")) == pids[-1]
            advance()
            assert system.show("NFileDescriptorStore") == "2"
    assert len(set(pids)) == len(steps) + 1
    journal = system.journal()
    assert journal.count("has taken over") == 2
    assert journal.count("connection is resumed") == 2 * 4
    assert "not our child" not in journal
    system.run("until [ $(systemctl show -P NFileDescriptorStore ferrule) = 0 ]; do sleep 1; done")


def test_a_failed_check_or_an_outsider_leaves_the_server_alone(system):
    pid = system.show("MainPID")
    system.set_options("--no-such-flag")
    said = system.fail(system.install)
    assert "the old one serves on" in said
    system.set_options("")
    flags = "-S /run/ferrule -r /run/ferrule/rpc.sock --state-file /var/lib/ferrule/state.json"
    assert "use systemctl reload" in system.fail(f"ferrule {flags} --takeover")
    assert system.show("MainPID") == pid
    assert "unknown flag --no-such-flag" in system.journal()
    system.run("dpkg --force-depends --configure ferrule")
    assert system.show("MainPID") != pid


def test_an_upgrade_that_leaves_it_down_fails_and_the_restarts_back_off(system):
    system.run("systemctl stop ferrule; rm -f /run/ferrule/.failures")
    logged = len(system.journal())
    system.set_options("--no-such-flag")
    assert "THE SERVICE IS DOWN" in system.fail(system.install)
    while len(delays := re.findall(r"next start is in (\S+) s", system.journal()[logged:])) < 3:
        pass
    assert delays[:3] == ["0.1", "0.2", "0.4"]
    system.set_options("")
    system.run("dpkg --force-depends --configure ferrule; systemctl is-active ferrule")


def test_an_upgrade_from_a_release_with_no_takeover_restarts_and_says_so(system):
    unit = host("git", "-C", CHECKOUT, "show", f"{RELEASE}:configs/systemd/ferrule.service.in")
    system.run(f"""
        systemctl stop ferrule
        mv /var/lib/ferrule/state.json /var/lib/ferrule/newer.json
        install {release_server()} /usr/bin/ferrule
        printf %s {shlex.quote(unit.replace("@bindir@", "/usr/bin"))} \\
            >/lib/systemd/system/ferrule.service
        systemctl daemon-reload
        systemctl start ferrule
        ferrulectl rpc ferrule_disk_add disk=file=/var/lib/ferrule/a.img
    """)
    pid = system.show("MainPID")
    assert "has no takeover, so it is restarted" in system.run(system.install)
    assert system.show("MainPID") not in (pid, "0")
    system.run("ferrule-perf -w verify --ios 10 /run/ferrule/file")


def test_an_upgrade_of_a_server_with_no_rpc_socket_restarts_it(system):
    system.set_options("--no-rpc-server")
    system.run("systemctl restart ferrule")
    assert "has no takeover, so it is restarted" in system.run(system.install)
    system.set_options("")
    system.run("systemctl restart ferrule")


def test_a_purge_stops_it_and_leaves_the_images(system):
    system.run("dpkg --no-triggers --purge ferrule; test -e /var/lib/ferrule/a.img")
    system.run("test ! -e /usr/share/ferrule; test ! -e /usr/libexec/ferrule")
    assert system.run(list_processes("ferrule")) == ""
