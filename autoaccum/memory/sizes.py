"""Reads and writes amounts of memory."""

import re

from autoaccum.arguments import as_python

Size = int | float | str

_UNITS = {"b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}


def parse_size(size: Size, total: int) -> int:
    """Bytes for a byte count, a text such as "6GB", or a fraction of `total`."""
    size, amount = as_python(size), 0.0
    if isinstance(size, str):
        match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]+)\s*", size.lower())
        if match and match[2] in _UNITS:
            amount = float(match[1]) * _UNITS[match[2]]
    elif isinstance(size, float) and size <= 1:
        amount = size * total
    elif isinstance(size, int | float) and not isinstance(size, bool) and size % 1 == 0:
        amount = size
    if amount < 1:
        raise ValueError(
            f"memory_limit={size!r} is not an amount of memory. Give bytes (an int), a size such "
            'as "512MiB" or "6GB", or a fraction of the device such as 0.5.'
        )
    return int(amount)


def format_size(nbytes: float) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if abs(nbytes) >= scale:
            return f"{nbytes / scale:.1f} {unit}"
    return f"{nbytes:.0f} B"
