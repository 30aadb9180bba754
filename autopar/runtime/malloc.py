"""Making a CPU's freed tensors leave the resident set, so that a cap holds for the operating system too.

glibc maps a large block by itself, and unmaps it when it is freed. But each such free raises its idea of "large", up
to 32 MiB. Smaller tensors then come from the heap, which keeps its pages and fragments: a step that needs the cap
takes three times as much. So while a model with a cap lives, the threshold is fixed, and the heap's holes are filled.
"""

import ctypes
import os
import platform
import re
import weakref
from collections.abc import Iterator
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LOW, _HIGH = 2**16, 2**25
"""The threshold under a cap, and the one that glibc's own rises to."""

_libc = ctypes.CDLL(None)
_libc.malloc.restype, _libc.malloc.argtypes, _libc.free.argtypes = ctypes.c_void_p, [ctypes.c_size_t], [ctypes.c_void_p]
_holds: list[None] = []
_plugs: list[int] = []


def return_freed_memory(owner: object) -> None:
    """For as long as `owner` lives. It costs page faults, so afterwards malloc keeps memory again."""
    if platform.libc_ver()[0] == "glibc":
        _holds.append(None)
        weakref.finalize(owner, _let_go).atexit = False
        _set_threshold(_LOW)
        plug_holes()


def plug_holes() -> None:
    """Give the heap's free pages back, and allocate its holes without touching them, so that no tensor lands in one.

    Whatever is freed after it was allocated under a high threshold leaves a new hole, as a parameter does when it is
    sharded or offloaded.
    """
    if _holds:
        _unplug()
        _libc.malloc_trim(0)
        _plugs.extend(_holes())


def mapped_bytes() -> int | None:
    """The bytes in blocks that malloc has mapped one by one, as it does all large ones under a cap. None if unknown."""
    if not (_holds and hasattr(_libc, "mallinfo2")):
        return None
    _libc.mallinfo2.restype = _MallInfo
    return int(_libc.mallinfo2().hblkhd)


class _MallInfo(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()
    ]


def _holes() -> Iterator[int]:
    """malloc takes a hole before it maps memory. Ask for ever smaller blocks, until each lies outside the heap."""
    parts = re.findall(r"^(\w+)-(\w+) .*\[heap\]$", Path("/proc/self/maps").read_text(errors="replace"), re.MULTILINE)
    start, end = (int(parts[0][0], 16), int(parts[-1][1], 16)) if parts else (0, 0)
    size = 2**28
    while size >= _LOW:
        if (address := _libc.malloc(size)) and start <= address <= end - size:
            yield address
        else:
            _libc.free(address)
            size //= 2


def _unplug() -> None:
    while _plugs:
        _libc.free(_plugs.pop())


def _let_go() -> None:
    _holds.pop()
    if not _holds:
        _unplug()
        _set_threshold(int(os.environ.get("MALLOC_MMAP_THRESHOLD_", _HIGH)))


def _set_threshold(size: int) -> None:
    _libc.mallopt(_M_MMAP_THRESHOLD, size)
    _libc.mallopt(_M_TRIM_THRESHOLD, 2 * size)
