"""The Debian package, installed in a guest, with its unit under a real systemd."""

import json
import shlex

import pytest

from lab.guest import Guest

# As process 1 of new namespaces, with none of the host's units and packages.
BOOT = """
for folder in /lib/systemd/system /lib/systemd/system-generators /etc/systemd/system \\
    /var/lib/dpkg /var/lib/ferrule
do mount -t tmpfs tmpfs $folder --mkdir; done
for target in basic sysinit; do
    printf '[Unit]\\nDefaultDependencies=no\\n' >/etc/systemd/system/$target.target
done
rm -f /usr/sbin/policy-rc.d
mount -t cgroup2 cgroup2 /sys/fs/cgroup
exec unshare --pid --fork --mount-proc env container=test /lib/systemd/systemd --unit=basic.target
"""
TIMEOUT = 600


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_service_serves_survives_and_is_upgraded_and_purged(package):
    with Guest(modules=["loop"]) as guest:
        guest.start(BOOT)
        guest.run("until [ -S /run/systemd/private ]; do sleep 2; done", TIMEOUT)

        def run(script):
            enter = "nsenter -m -p -r -w -t $(pgrep -ox systemd)"
            return guest.run(f"{enter} sh -ec {shlex.quote(script)}", TIMEOUT)

        def pid():
            return run("systemctl show -P MainPID ferrule")

        install = f"dpkg --force-depends --no-triggers -i {shlex.quote(str(package))}"
        run(f"id libvirt-qemu || useradd -r libvirt-qemu; {install}; systemctl is-enabled ferrule")
        run("""
            cd /var/lib/ferrule
            truncate -s 4M a.img b.img
            loop=$(losetup -f --show b.img)
            chown ferrule a.img $loop
            ferrulectl add file=a.img
            ferrulectl add device=$loop,engine=uring
        """)
        verify = "ferrule-perf -w verify --ios 100 /run/ferrule/file /run/ferrule/device"
        run(f"setpriv --reuid=libvirt-qemu --regid=nogroup --init-groups {verify}")
        stranger = "setpriv --reuid=nobody --regid=nogroup --clear-groups"
        assert "Permission denied" in run(f"! {stranger} {verify}")
        findings = {
            one["check"]: one["status"] for one in json.loads(run("ferrulectl doctor --json"))
        }
        assert findings["memlock"] == findings["sockets"] == "ok"

        first = pid()
        run(f"kill -9 {first}; sleep 1; until systemctl is-active ferrule; do sleep 1; done")
        second = pid()
        run(f"{install}; {verify}")
        assert len({first, second, pid(), "0"}) == 4

        run("dpkg --no-triggers --purge ferrule; test -e /var/lib/ferrule/a.img")
        run("! pgrep -x ferrule && ! ls -d /usr/share/ferrule")
