"""Offloading to a GPU's pinned host memory, with a stream for each direction.

Three rules order the copies:

1. A copy waits for all that the computing stream has been given, as that owns the device's memory.
2. The computing stream waits for every copy, also for one whose result is dropped. Until then both ends stay allocated.
3. The host waits for the last copy that touched a slab's memory before it touches that itself.

A float32 weight that a program only casts to 16 bits travels as a 16-bit copy, which stays until the weight is touched.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import psutil
import torch
from torch import Tensor

from autopar import _torch
from autopar._torch.subclasses import is_memory_shared
from autopar.errors import UsageError
from autopar.ir.layout import Shape
from autopar.ir.node import local_ranks
from autopar.ir.units import show_bytes
from autopar.runtime.offload.cores import using_the_hosts_cores
from autopar.runtime.offload.pinned import PinnedPool
from autopar.runtime.offload.tier import Slab, Tier, spanned

T = TypeVar("T")


class _Pinned(Slab):
    def __init__(self, tier: "HostMemory", shape: Shape, dtype: torch.dtype, strides: tuple[int, ...] | None) -> None:
        super().__init__(tier, shape, dtype, strides)
        self.memory = tier.pool.empty(self.count, dtype).data  # no view, so that others show
        self.copies = list(tier.latest.values())
        """The events that the host must wait for. At first they stand for the copies of the memory's last owners."""
        self._narrow: _Pinned | None = None
        self._is_narrow_current = False

    def flat(self, start: int, stop: int) -> Tensor:
        _synchronize(self.copies)
        self.copies, self._is_narrow_current = [], False
        with _torch.clean_slate():
            return self.memory[start:stop]

    def narrowed(self, dtype: torch.dtype) -> "_Pinned":
        """A copy in this dtype. It is made anew if the host may have written since, or holds a view that still can."""
        if self._narrow is None or self._narrow.dtype != dtype:
            self._narrow, self._is_narrow_current = _Pinned(self.tier, self.shape, dtype, self.strides), False  # type: ignore[arg-type]
        if not self._is_narrow_current:
            with _torch.clean_slate(), using_the_hosts_cores(self.tier.device):
                self._narrow.flat(0, self.count).copy_(self.flat(0, self.count))
            self._is_narrow_current = not is_memory_shared(self.memory)
        return self._narrow


class _Copy(Generic[T]):
    """A copy in flight. Calling it or dropping it makes the computing stream wait."""

    def __init__(self, computing: Any, event: Any, result: T, ends: Sequence[Tensor]) -> None:
        self._result = result
        self._wait = weakref.finalize(self, lambda _ends: computing.wait_event(event), ends)
        self._wait.atexit = False

    def __call__(self) -> T:
        self._wait()
        return self._result


class HostMemory(Tier):
    """A CPU that runs a GPU's plan gets the same copies, on torch's streams that do nothing."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._module = torch.get_device_module(device)
        self._inward, self._outward = self._module.Stream(), self._module.Stream()
        self.pool = PinnedPool(device)
        self.latest: dict[Any, Any] = {}
        """The event after each stream's last copy."""
        # The blocks go back to torch, which has not seen these copies.
        weakref.finalize(self, lambda _, events: _synchronize(events), self.pool, self.latest.values()).atexit = False

    def allocate(self, shape: Shape, dtype: torch.dtype, strides: tuple[int, ...] | None = None) -> _Pinned:
        return _Pinned(self, shape, dtype, strides)

    def _make_room(self, size: int) -> None:
        """The machine's other ranks are about to take as much."""
        more, ranks, free = size - self.pool.size, local_ranks(), psutil.virtual_memory().available
        if more * ranks > free:
            whom = f"each of this machine's {ranks} ranks" if ranks > 1 else "this device"
            raise UsageError(
                f"offload needs {show_bytes(more)} more of host memory for {whom}, and {show_bytes(free)} are free."
                " Pass offload_to=, a folder on a local disk."
            )
        self.pool.expected = size

    def fetch(self, slab: Slab, narrow: torch.dtype | None = None) -> Callable[[], Tensor]:
        assert isinstance(slab, _Pinned)
        if narrow and self.sends_16_bits:  # it is widened on arrival, beside a copy that the cast makes anyway
            arriving = self.fetch(slab.narrowed(narrow))
            return lambda: slab.shaped(spanned(arriving()).to(slab.dtype))
        target = torch.empty(slab.count, dtype=slab.dtype, device=self.device)
        return self._start(self._inward, slab, target, slab.memory, slab.shaped(target))

    def stash(self, tensor: Tensor) -> Callable[[], Slab]:
        slab = self.allocate(tuple(tensor.shape), tensor.dtype, tensor.stride())
        return self._start(self._outward, slab, slab.memory, spanned(tensor), slab)

    def _start(self, stream: Any, slab: _Pinned, target: Tensor, source: Tensor, result: T) -> _Copy[T]:
        computing, done = self._module.current_stream(self.device), self._module.Event()
        stream.wait_stream(computing)
        with self._module.stream(stream):
            target.copy_(source, non_blocking=True)
        done.record(stream)
        slab.copies, self.latest[stream] = [done], done
        return _Copy(computing, done, result, (target, source))


def _synchronize(events: Any) -> None:
    for event in events:
        event.synchronize()
