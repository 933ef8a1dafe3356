"""Images that QEMU's tools make."""

import random
import subprocess


def qemu(tool, *args, **options):
    command = [f"qemu-{tool}", *map(str, args)]
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout


def content(size, seed=0):
    """Runs of noise, of text that compresses, and of zeroes, which fit no cluster."""
    chance, parts = random.Random(seed), bytearray()
    while len(parts) < size:
        length = chance.choice((700, 5000, 150_000))
        text = (b"line %d\n" % len(parts) * length)[:length]
        parts += chance.choice((chance.randbytes(length), text, text, bytes(length)))
    return bytes(parts[:size])


def convert(path, data, *options):
    """Makes a qcow2 image of these bytes, with qemu-img's options."""
    raw = path.with_suffix(".source")
    raw.write_bytes(data)
    qemu("img", "convert", "-f", "raw", "-O", "qcow2", *options, raw, path)
    raw.unlink()
    return path


def unpacked(path):
    """The disk's bytes, as QEMU reads them."""
    raw = path.with_suffix(".unpacked")
    qemu("img", "convert", "-f", "qcow2", "-O", "raw", path, raw)
    return raw.read_bytes()
