"""LUKS volumes as cryptsetup and qemu-img make and read them, with no device-mapper."""

import shutil
import subprocess

from harness.memory import MIB
from harness.server import TIMEOUT

CRYPTSETUP = shutil.which("cryptsetup", path="/usr/sbin:/sbin:/usr/bin") or "cryptsetup"
CHEAP = ["--pbkdf", "pbkdf2", "--pbkdf-force-iterations", "1000"]
HEADER = 2 * MIB  # of a volume that Ferrule formats, and of one from luks_format()


def key_file(path, key=b"correct horse battery staple, and a few words more"):
    path.write_bytes(key)
    path.chmod(0o600)
    return path


def run(*command):
    result = subprocess.run(
        [str(word) for word in command],
        capture_output=True,
        text=True,
        timeout=5 * TIMEOUT,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def cryptsetup(*args):
    return run(CRYPTSETUP, "--batch-mode", "--disable-locks", *args)


def luks_format(path, key, *options, size=4 * MIB, kdf=CHEAP):
    """Makes an image with room for `size` bytes. `key` is a file."""
    with path.open("wb") as file:
        file.truncate(HEADER + size)
    layout = ["--offset", HEADER // 512, "--sector-size", 512]
    cryptsetup("luksFormat", *kdf, *layout, *options, path, key)
    return path


def cryptsetup_encrypt(path, key, data, *options):
    """Makes a LUKS2 image of this data."""
    path.write_bytes(data + bytes(2 * HEADER))
    room = ["--reduce-device-size", 2 * HEADER, "--force-offline-reencrypt"]
    cryptsetup("reencrypt", "--encrypt", *CHEAP, *room, "--key-file", key, *options, path)
    return path


def cryptsetup_decrypt(path, key):
    """Returns the data of an image."""
    copy, header = path.with_suffix(".plain"), path.with_suffix(".header")
    shutil.copyfile(path, copy)
    header.unlink(missing_ok=True)
    if "Version:       \t1" in cryptsetup("luksDump", copy):
        cryptsetup("convert", "--type", "luks2", copy)
    cryptsetup(
        "reencrypt",
        "--decrypt",
        *CHEAP,
        "--force-offline-reencrypt",
        "--header",
        header,
        "--key-file",
        key,
        copy,
    )
    return copy.read_bytes()[:-HEADER]


def _qemu_options(path, key):
    return (
        "--object",
        f"secret,id=key,file={key}",
        f"driver=luks,key-secret=key,file.filename={path}",
    )


def qemu_write(path, key, data):
    """Puts data in a LUKS1 image."""
    *secret, image = _qemu_options(path, key)
    (plain := path.with_suffix(".plain")).write_bytes(data)
    run("qemu-img", "convert", "-n", "-f", "raw", *secret, plain, "--target-image-opts", image)


def qemu_read(path, key):
    *secret, image = _qemu_options(path, key)
    run("qemu-img", "convert", *secret, "--image-opts", image, plain := path.with_suffix(".plain"))
    return plain.read_bytes()
