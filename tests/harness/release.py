"""The last release, built from git."""

import fcntl
import os
import platform
import shutil
import subprocess

import pytest

from harness.server import ROOT

RELEASE = "0f52a68"
CACHE = ROOT / os.environ.get("FERRULE_CACHE", ".cache")
# The release links DPDK statically, by a list of libraries that is whole only for this version.
RELEASE_DPDK = "22.11"


def output(*command, **options):
    return subprocess.run(command, capture_output=True, check=False, **options)


def build_release(folder):
    archive = output("git", "archive", RELEASE, cwd=ROOT)
    if archive.returncode != 0:
        pytest.skip(f"this checkout lacks the release's commit, {RELEASE}")
    source = folder / "source"
    shutil.rmtree(source, ignore_errors=True)
    source.mkdir()
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=source, check=True)
    options = "-Db_lto=false", "-Doptimization=0", "-Ddebug=false"
    subprocess.run(["meson", "setup", "build", *options], cwd=source, check=True)
    subprocess.run(["ninja", "-C", "build", "app/ferrule"], cwd=source, check=True)
    (source / "build" / "app" / "ferrule").rename(folder / "ferrule")
    shutil.rmtree(source)


def release_server():
    """The release's server, which is built once and kept in the cache."""
    dpdk = output("pkg-config", "--modversion", "libdpdk", text=True).stdout
    if platform.machine() != "x86_64" or not dpdk.startswith(RELEASE_DPDK):
        pytest.skip(f"the release builds only for x86-64, with DPDK {RELEASE_DPDK}")
    folder = CACHE / f"release-{RELEASE}"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "ferrule").exists():
            build_release(folder)
    return folder / "ferrule"
