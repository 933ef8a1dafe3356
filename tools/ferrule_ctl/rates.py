"""Rate limits: between the server's parameters, ferrulectl's names for them, and text."""

from ferrule_ctl import text
from ferrule_ctl.rpc import Json

KEYS = {
    "iops": "ios_per_sec",
    "bandwidth": "bytes_per_sec",
    "read_bandwidth": "read_bytes_per_sec",
    "write_bandwidth": "write_bytes_per_sec",
    "burst_iops": "burst_ios_per_sec",
    "burst_bandwidth": "burst_bytes_per_sec",
    "burst_seconds": "burst_seconds",
}
# SPDK's parameter, its unit, and what it rounds to. Older servers know no other parameters.
SPDK_KEYS = {
    "iops": ("rw_ios_per_sec", 1, 1000),
    "bandwidth": ("rw_mbytes_per_sec", text.MIB, text.MIB),
    "read_bandwidth": ("r_mbytes_per_sec", text.MIB, text.MIB),
    "write_bandwidth": ("w_mbytes_per_sec", text.MIB, text.MIB),
}


def read(holder: Json) -> Json:
    """Those that a bdev or a group has, in requests or bytes a second."""
    if (exact := holder.get("rate_limits")) is not None:
        return {name: exact[key] for name, key in KEYS.items() if key in exact}
    rates = holder.get("assigned_rate_limits", holder)
    return {name: rates[key] * unit for name, (key, unit, _) in SPDK_KEYS.items() if rates[key]}


def read_group(bdev: Json) -> Json | None:
    group = bdev.get("qos_group")
    return {"name": group["name"], "limits": read(group)} if group else None


def params(limits: Json) -> Json:
    def param(name: str, value: int) -> tuple[str, int]:
        key, unit, step = SPDK_KEYS.get(name, (KEYS[name], 1, 1))
        return (KEYS[name], value) if value % step else (key, value // unit)

    return dict(param(name, value) for name, value in limits.items())


def render(limits: Json) -> str:
    return ",".join(
        f"{name.replace('_', '-')}={text.size(value) if 'bandwidth' in name else value}"
        for name, value in limits.items()
    )


def render_with_group(holder: Json) -> str | None:
    """Of what has `limits` and a `group`."""
    group = holder["group"]
    shared = f" {group['name']}({render(group['limits'])})" if group else ""
    return (render(holder["limits"]) + shared).strip() or None
