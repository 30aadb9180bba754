"""Offloading to a GPU's pinned host memory, with a stream for each direction."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeVar

import psutil
import torch
from torch import Tensor

from autopar import _torch
from autopar.errors import UsageError
from autopar.ir.layout import Shape
from autopar.ir.units import show_bytes
from autopar.runtime.offload.tier import Slab, Tier, spanned

T = TypeVar("T")


class _Pinned(Slab):
    def __init__(self, tier: "HostMemory", shape: Shape, dtype: torch.dtype, strides: tuple[int, ...] | None) -> None:
        super().__init__(tier, shape, dtype, strides)
        with _torch.clean_slate():
            self.memory = torch.empty(self.count, dtype=dtype, device="cpu", pin_memory=tier.device.type == "cuda")
        self.copied: torch.Event | None = None
        """The end of the latest copy to or from it."""

    def flat(self, start: int, stop: int) -> Tensor:
        if self.copied:
            self.copied.synchronize()
        with _torch.clean_slate():
            return self.memory[start:stop]


class HostMemory(Tier):
    """A CPU that runs a GPU's plan gets the same copies, without the streams."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._reserved = 0
        self._inward, self._outward = (torch.cuda.Stream(device) if device.type == "cuda" else None for _ in range(2))

    def allocate(self, shape: Shape, dtype: torch.dtype, strides: tuple[int, ...] | None = None) -> _Pinned:
        return _Pinned(self, shape, dtype, strides)

    def reserve(self, size: int) -> None:
        if size - self._reserved > (free := psutil.virtual_memory().available):
            raise UsageError(
                f"offload needs {show_bytes(size)} of host memory for this device, and {show_bytes(free)} are free."
                " Pass offload_to=, a folder on a local disk."
            )
        self._reserved = max(self._reserved, size)

    def fetch(self, slab: Slab) -> Callable[[], Tensor]:
        assert isinstance(slab, _Pinned)
        target = torch.empty(slab.count, dtype=slab.dtype, device=self.device)
        with self._copying(self._inward, slab):
            target.copy_(slab.memory, non_blocking=True)
        copied = slab.copied
        return lambda: self._after(copied, slab.shaped(target))

    def stash(self, tensor: Tensor) -> Callable[[], Slab]:
        slab, source = self.allocate(tuple(tensor.shape), tensor.dtype, tensor.stride()), spanned(tensor)
        with self._copying(self._outward, slab):
            slab.memory.copy_(source, non_blocking=True)
        return lambda: self._after(slab.copied, (slab, source))[0]

    @contextlib.contextmanager
    def _copying(self, stream: torch.cuda.Stream | None, slab: _Pinned) -> Iterator[None]:
        """The device's memory belongs to the computing stream, so the copy waits for that, and that for the copy."""
        if stream is None:
            yield
            return
        stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(stream):
            yield
        slab.copied = stream.record_event()

    def _after(self, event: torch.Event | None, result: T) -> T:
        if event:
            torch.cuda.current_stream(self.device).wait_event(event)
        return result
