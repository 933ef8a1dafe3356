"""fio in a guest, writing at random and checking what it reads back."""

import json
import secrets
from typing import Any

from lab.guest import Guest

BACKLOG = 128  # a Load reads its writes back after this many


def verify_command(path: str, options: str) -> str:
    """Each command has its own pattern, so that older data cannot pass for a write that was lost.

    For the same reason no block is written twice: fio's time_based accepts a block's old content.
    """
    return (
        f"fio --name=verify --filename={path} --direct=1 --ioengine=libaio --iodepth=32 "
        f"--rw=randwrite --verify=crc32c --verify_pattern=0x1{secrets.token_hex(4)[1:]} "
        f"--verify_fatal=1 --verify_state_save=0 {options}"
    )


class Load:
    """Verified I/O at depth 32 from each vCPU, until it is stopped. Give it a large sparse disk."""

    def __init__(self, guest: Guest, serial: str, more_options: str = "", path: str = "") -> None:
        """For an NVMe disk, give its name as `serial`, and the `path` that counts its requests."""
        name = serial if path else guest.disk(serial)
        self._guest, self._disk = guest, path or name
        self._cpus = int(guest.run("nproc"))
        share = f"{100 // self._cpus}%"
        options = (
            f"--bs=4k --verify_backlog={BACKLOG} --size={share} --offset_increment={share} "
            f"--numjobs={self._cpus} --cpus_allowed=0-{self._cpus - 1} --cpus_allowed_policy=split "
            f"--thread --group_reporting --output-format=json {more_options}"
        )
        self.job = guest.start("exec " + verify_command(f"/dev/{name}", options))
        self.advance()

    def advance(self) -> None:
        """Waits until fio has read back more than it can have had outstanding."""
        reads = f"read -r reads _ </sys/block/{self._disk}/stat"
        self._guest.run(
            f"{reads}; goal=$((reads + {2 * BACKLOG * self._cpus}))\n"
            f"until {reads}; [ $reads -ge $goal ] || {self.job.ended}; do sleep 0.1; done"
        )
        assert self.job.running(), f"fio ended early:\n{self.job.output()}"

    def result(self) -> dict[str, Any]:
        """Waits for fio to end, and returns its report, with its other output as "messages"."""
        messages, brace, rest = self.job.wait().output.partition("{")
        assert brace, f"fio gave no report:\n{messages}"
        report: dict[str, Any] = json.JSONDecoder().raw_decode(brace + rest)[0]["jobs"][0]
        return report | {"messages": messages}

    def finish(self) -> int:
        """Checks that no request failed, hung or read wrong data; returns the blocks verified."""
        self.advance()
        self.job.signal()
        report = self.result()
        assert report["error"] == 0, report["messages"]
        in_flight = self._guest.run(f"cat /sys/block/{self._disk}/inflight")
        assert in_flight.split() == ["0", "0"], f"requests were never completed: {in_flight}"
        return int(report["read"]["total_ios"])
