"""Interrupt coalescing, as a driver that counts its interrupts sees it."""

import pytest

from harness.blk import Op
from harness.protocol import ready
from harness.ring import take_count
from harness.server import TIMEOUT, RpcError, wait_for


def coalesce(rig, export, delay_us, threshold=100):
    setting = {"delay_base_us": delay_us, "iops_threshold": threshold}
    rig.rpc("vhost_controller_set_coalescing", ctrlr=export.name, **setting)


def complete_batch(disk):
    """Polls for a batch of reads, and returns how many interrupts have come since the last."""
    (ring,) = disk.rings
    for _ in range(16):
        disk.submit(Op.READ, 0, 512, publish=False)
    disk.publish()
    wait_for(lambda: ring.used_idx == ring.next_avail, "the reads")
    disk.reap()
    return take_count(ring.call_fd)


def hold_an_interrupt(disk):
    """Returns with the last batch's interrupt still to come."""

    def held():
        complete_batch(disk)
        return not complete_batch(disk) and not ready([disk.rings[0].call_fd], 0.02)

    wait_for(held, "an interrupt to be held back")


@pytest.mark.parametrize(("delay_us", "threshold"), [(0, 100), (1000000, 2**32 - 1)])
def test_no_interrupt_is_held_when_it_is_off_or_below_the_threshold(rig, delay_us, threshold):
    export = rig.export("null")
    disk = export.attach()
    coalesce(rig, export, 1000000)
    hold_an_interrupt(disk)
    coalesce(rig, export, delay_us, threshold)
    for _ in range(50):
        count = complete_batch(disk)
        rig.rpc("bdev_get_iostat", name=export.name)  # the reactor has then ended that batch
        assert count + take_count(disk.rings[0].call_fd) > 0


def test_a_busy_queue_gets_fewer_interrupts_and_always_the_last(rig):
    export = rig.export("null")
    disk = export.attach()
    coalesce(rig, export, 200000)
    wait_for(lambda: sum(complete_batch(disk) for _ in range(20)) < 5, "few interrupts")
    hold_an_interrupt(disk)
    assert ready([disk.rings[0].call_fd], TIMEOUT)


def test_stopping_a_queue_sends_its_held_interrupt(rig):
    export = rig.export("null")
    disk = export.attach()
    coalesce(rig, export, 1000000)
    hold_an_interrupt(disk)
    disk.stop()
    assert take_count(disk.rings[0].call_fd) == 1


def test_the_setting_is_checked_and_shown(rig):
    export = rig.export()
    coalesce(rig, export, 80, 5000)
    for setting in (80, 99), (1000001, 100):
        with pytest.raises(RpcError) as refusal:
            coalesce(rig, export, *setting)
        assert refusal.value.code == -32602
    (shown,) = rig.rpc("vhost_get_controllers", name=export.name)
    assert (shown["delay_base_us"], shown["iops_threshold"]) == (80, 5000)
