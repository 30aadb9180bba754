"""Peak memory, measured from outside the model."""

import ctypes
import gc
import os
import platform
import re
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from torch import Tensor

from autopar import _torch
from autopar.runtime.parameters.tensors import Sharded

_M_MMAP_THRESHOLD = -3


def peak_bytes(step: Callable[[], object], state: Callable[[], Iterable[Tensor]], device: str = "cpu") -> int:
    """On a GPU, the allocator's peak. On a CPU, the bytes of `state` plus the rise of the resident high-water mark."""
    step()
    gc.collect()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        step()
        return torch.cuda.max_memory_allocated()
    rise = rise_in_memory(step)
    return rise + sum(_torch.local_of(x).nbytes for x in state() if not (isinstance(x, Sharded) and x.share.is_away))


def rise_in_memory(work: Callable[[], object]) -> int:
    if platform.libc_ver()[0] != "glibc":
        raise NotImplementedError("a CPU's peak memory can be measured only on Linux with glibc")
    if os.environ.get("MALLOC_MMAP_THRESHOLD_") != "65536":  # without that, freed tensors stay in the resident set
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 65536)
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _status("VmRSS")
    work()
    return _status("VmHWM") - before


def _status(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024
