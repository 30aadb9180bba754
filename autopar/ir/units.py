"""Quantities as people write and read them."""

import math
import re

from autopar.errors import UsageError

_BYTES = {"": 1, "b": 1}
for _power, _prefix in enumerate("kmgt", 1):
    _BYTES |= {f"{_prefix}b": 1000**_power, f"{_prefix}ib": 1024**_power}


def parse_bytes(size: int | float | str) -> int:
    """Read a positive number of bytes, or text such as "70GiB" or "70 gb"."""
    number = math.nan
    if isinstance(size, str):
        match = re.fullmatch(r"\s*(\d+\.?\d*(?:e\+?\d+)?|\.\d+)\s*([a-z]*)\s*", size.lower())
        if match and match[2] in _BYTES:
            number = float(match[1]) * _BYTES[match[2]]
    elif isinstance(size, int | float) and not isinstance(size, bool):
        number = size
    if not 1 <= number < 2**63:
        raise UsageError(f"cannot read {size!r} as a memory size: give bytes, or text such as '70GiB' or '70 GB'")
    return int(number)


def show_bytes(size: float) -> str:
    for unit, scale in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size >= scale:
            return f"{size / scale:.2f} {unit}"
    return f"{size:.0f} B"


def show_seconds(seconds: float) -> str:
    for unit, scale in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= scale:
            return f"{seconds / scale:.2f} {unit}"
    return f"{seconds * 1e6:.0f} us"
