"""A folder that a guest keeps writing to, and what it must hold."""

import hashlib
import secrets
from typing import NamedTuple

from lab.cloud import CloudGuest

RECORD = 4096  # a block each, so that a later record cannot make up for one that was lost


class Contents(NamedTuple):
    files: dict[str, str]  # the digest of each
    records: int  # the journal has at least these


class Data:
    """Random files, and a journal that gains a synced record twice a second."""

    def __init__(self, guest: CloudGuest, folder: str) -> None:
        self.guest, self._folder = guest, folder
        self.expected = Contents({}, 0)
        self._count = f"$(($(stat -c %s {folder}/journal) / {RECORD}))"

    def start_writing(self) -> None:
        """After each boot."""
        self.guest.run(f"""
            mkdir -p {self._folder}/files /run{self._folder}; cd {self._folder}; touch journal
            n={self._count}
            truncate -s $((n * {RECORD})) journal
            while :; do
                printf '%{RECORD - 1}d\\n' $((n += 1)) >>journal; sync journal; sleep 0.5
            done >/dev/console 2>&1 &
            echo $! >/run{self._folder}/pid
        """)

    def start_file(self, kib: int) -> int:
        """Returns the job, for finish_file()."""
        name = f"files/{secrets.token_hex(4)}"
        return self.guest.start(f"""
            cd {self._folder}; set -o pipefail
            head -c {kib << 10} /dev/urandom | tee {name} | md5sum | sed s,-,{name},
            sync {name}
        """)

    def finish_file(self, job: int) -> None:
        digest, name = self.guest.wait(job).split()
        self.expected = self.expected._replace(files=self.expected.files | {name: digest})

    def add_file(self) -> None:
        self.finish_file(self.start_file(256))

    def check(self) -> None:
        """Waits for the journal to grow, and reads everything back from the disk."""
        count, journal, *files = self.guest.run(f"""
            cd {self._folder}; n={self._count}
            until [ {self._count} -gt $n ]; do
                kill -0 $(cat /run{self._folder}/pid); sleep 0.2
            done
            if dmesg | grep -E 'I/O error|EXT4-fs error' >&2; then exit 1; fi
            echo 1 >/proc/sys/vm/drop_caches
            echo $n; head -c $((n * {RECORD})) journal | md5sum; md5sum files/*
        """).splitlines()
        records = b"".join(b"%*d\n" % (RECORD - 1, n + 1) for n in range(int(count)))
        assert journal.split()[0] == hashlib.md5(records).hexdigest()
        assert int(count) >= self.expected.records
        assert {name: digest for digest, name in map(str.split, files)} == self.expected.files
        self.expected = self.expected._replace(records=int(count))
