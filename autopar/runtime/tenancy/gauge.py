"""Measuring what a script allocates between a model's forward and backward passes, as for a loss.

The script's code is left alone. The gauge reads the high-water mark of a GPU's allocator, or of a CPU's resident set,
which it has to reset.
"""

import contextlib
import re
from pathlib import Path

import torch

from autopar.runtime import malloc

NOISE = 2**21
"""Bytes by which a CPU's resident set may be off, as libraries are paged in. Twice as many count as none."""
SMALL = 2**20
"""A GPU's allocator takes twice so many bytes from the device at a time, so fewer count as none."""


class Gauge:
    """The bytes that are allocated while it runs: at most, and in the end."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._start: int | None = None
        self._peak = self._level = 0

    def resume(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._device)
            self._start = torch.cuda.memory_allocated(self._device)
            return
        with contextlib.suppress(OSError):  # only Linux has a mark to reset
            malloc.plug_holes()
            Path("/proc/self/clear_refs").write_text("5")
            self._start = malloc.mapped_bytes()

    def pause(self) -> None:
        if self._start is None:
            return
        if self._device.type == "cuda":
            now = torch.cuda.memory_allocated(self._device)
            freed = torch.cuda.max_memory_allocated(self._device) - now
        else:
            now, freed = malloc.mapped_bytes() or 0, status("VmHWM") - status("VmRSS")
        self._level += now - self._start
        self._peak, self._start = max(self._peak, self._level + freed), None

    def result(self, tangents: int) -> tuple[int, int]:
        """What came and went, and what stays apart from the bytes of the model's `tangents`."""
        self.pause()
        staying = max(0, self._level - tangents)
        if self._device.type == "cuda":
            return (self._peak - staying, staying) if self._peak >= SMALL else (0, 0)
        return (self._peak - staying + NOISE, staying) if self._peak > 2 * NOISE else (0, 0)


def status(field: str) -> int:
    """One of the sizes that Linux reports for this process, in bytes."""
    return int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024
