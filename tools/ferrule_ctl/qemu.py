"""What in QEMU's arguments depends on its version. The server's app/qemu.c does the same."""

import argparse
import os
import re
import subprocess

Version = tuple[int, int]
ANSWER_TIMEOUT = 5
UNKNOWN = (
    "no QEMU here told its version, so the arguments suit those up to 10.1; "
    "name another with --qemu-version"
)


def parse_version(text: str) -> Version:
    if not (match := re.fullmatch(r"([0-9]+)(?:\.([0-9]+)(?:\..*)?)?", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is no version; write one such as 9.2")
    return int(match[1]), int(match[2] or 0)


def _ask(program: str) -> Version | None:
    try:
        answer = subprocess.check_output(
            [program, "--version"], stderr=subprocess.DEVNULL, timeout=ANSWER_TIMEOUT
        )
    except (OSError, subprocess.SubprocessError):
        return None
    match = re.match(rb"QEMU emulator version (\d+)\.(\d+)", answer)
    return (int(match[1]), int(match[2])) if match else None


def installed_version() -> Version | None:
    if chosen := os.environ.get("FERRULE_QEMU"):
        return _ask(chosen)
    return _ask(f"qemu-system-{os.uname().machine}") or _ask("/usr/libexec/qemu-kvm")  # RHEL's


def reconnect_option(version: Version | None, seconds: int) -> str:
    """QEMU 9.2 added reconnect-ms, and 10.2 removed reconnect."""
    if version and version >= (9, 2):
        return f"reconnect-ms={seconds * 1000}"
    return f"reconnect={seconds}"
