"""Peak memory, measured from outside the model."""

import gc
import platform
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from torch import Tensor

from autopar import _torch
from autopar.runtime import malloc
from autopar.runtime.parameters.ledger import Ledger
from autopar.runtime.parameters.tensors import Sharded
from autopar.runtime.tenancy.gauge import status


def peak_bytes(step: Callable[[], object], state: Callable[[], Iterable[Tensor]], device: str = "cpu") -> int:
    """On a GPU, the allocator's peak. On a CPU, the bytes of `state` plus the rise of the resident high-water mark."""
    step()
    for ledger in filter(None, {Ledger.of(x.share.form.world) for x in state() if isinstance(x, Sharded)}):
        ledger.parts.unpin()  # or the last step's gradients would be freed in this one, and hide some of its rise
    gc.collect()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        step()
        return torch.cuda.max_memory_allocated()
    rise = rise_in_memory(step)
    return rise + sum(
        _torch.local_of(x).nbytes for x in state() if not (isinstance(x, Sharded) and x.share.is_offloaded)
    )


def rise_in_memory(work: Callable[[], object]) -> int:
    """The bytes that `work` needs at once. Meanwhile freed memory is returned, as it is under a cap."""
    if platform.libc_ver()[0] != "glibc":
        raise NotImplementedError("a CPU's peak memory can be measured only on Linux with glibc")
    malloc.return_freed_memory(meanwhile := lambda: work())
    before = resident()
    return resident_peak(meanwhile) - before


def resident() -> int:
    """The bytes of this process that are in memory now."""
    return status("VmRSS")


def resident_peak(work: Callable[[], object]) -> int:
    """The most that `resident` is during `work`, as the operating system sees it."""
    Path("/proc/self/clear_refs").write_text("5")
    work()
    return status("VmHWM")
