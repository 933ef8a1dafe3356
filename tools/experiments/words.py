"""Figures in few characters."""


def count(value: float) -> str:
    """Three digits and a prefix: 512, 12.5k, 1.2M."""
    value = float(f"{value:.3g}")
    for prefix, unit in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if value >= unit:
            return f"{value / unit:g}{prefix}"
    return f"{value:g}"


def duration(nanoseconds: float) -> str:
    value = float(f"{nanoseconds:.3g}")
    for name, unit in (("s", 1e9), ("ms", 1e6), ("µs", 1e3)):
        if value >= unit:
            return f"{value / unit:g} {name}"
    return f"{value:g} ns" if value else "0"
