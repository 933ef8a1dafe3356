"""Keys for NVMe over Fabrics, as nvme-cli would make them."""

import base64
import os
import zlib


def _encode(prefix, transform, size):
    secret = os.urandom(size)
    body = base64.b64encode(secret + zlib.crc32(secret).to_bytes(4, "little")).decode()
    return f"{prefix}:{transform:02}:{body}:"


def dhchap_key(transform=0, size=32):
    return _encode("DHHC-1", transform, size)


def tls_key(transform=1, size=32):
    return _encode("NVMeTLSkey-1", transform, size)


def save_key(path, key):
    path.touch(0o600)
    path.write_text(f"{key}\n")
    return str(path)
