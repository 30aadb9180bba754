"""A run's peak memory, and what to say if it runs out."""

import contextlib
import weakref
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from autopar import _torch
from autopar.ir.plan import PlanData
from autopar.ir.units import show_bytes
from autopar.runtime import malloc
from autopar.runtime.parameters.composite import leaves_of, tensors_in
from autopar.runtime.parameters.store import ParameterStore
from autopar.runtime.parameters.tensors import Spread
from autopar.runtime.tenancy.gauge import status


class _Measuring:
    """For as long as it lives, freed tensors leave the resident set."""

    def __init__(self) -> None:
        self.seen: list[weakref.ref[Tensor]] = []
        malloc.return_freed_memory(self)


class PeakMeter:
    """The most bytes that a step has held.

    A GPU's allocator knows that. On a CPU, the step after each compilation is measured, which slows it down: what the
    model holds at its end, plus how far the resident set was above that before.
    """

    def __init__(self, store: ParameterStore) -> None:
        self._store = weakref.ref(store)
        self._measuring: _Measuring | None = None
        self._is_due = False
        self._peak = 0

    @property
    def measured(self) -> int:
        """Zero if it is not known."""
        store = self._store()
        if store and store.world.device.type == "cuda":
            return torch.cuda.max_memory_allocated(store.world.device)
        return self._peak

    def forget(self) -> None:
        """There is a new program. The compiler's own memory must not count, so the next step is measured."""
        self._measuring, self._is_due = None, True

    def start_if_due(self) -> bool:
        """Returns whether the coming step is measured."""
        is_due, self._is_due, store = self._is_due, False, self._store()
        if is_due and store and store.world.device.type == "cpu":
            with contextlib.suppress(OSError):  # only Linux has a mark to reset
                measuring = _Measuring()
                Path("/proc/self/clear_refs").write_text("5")
                self._measuring = measuring
        return self._measuring is not None

    def see(self, tensors: Sequence[Tensor]) -> None:
        """A call's inputs and outputs, which the script may still hold at the step's end."""
        if self._measuring:
            self._measuring.seen += map(weakref.ref, tensors)

    def stop(self) -> None:
        if self._measuring and (store := self._store()):
            alive = [x for reference in self._measuring.seen if (x := reference()) is not None]
            held = _bytes_here([*_state_of(store), *alive])
            self._peak = max(self._peak, held + status("VmHWM") - status("VmRSS"))
        self._measuring = None


def explain_shortage(plan: PlanData, store: ParameterStore) -> str:
    """What the plan expected, and what else is on the device."""
    kinds = ", ".join(f"{show_bytes(size)} {kind}" for kind, size in plan.predicted.memory.items() if size)
    lines = [
        f"autopar: the plan expected a peak of {show_bytes(plan.peak_memory)} ({kinds}), under a cap of"
        f" {show_bytes(plan.predicted.memory_cap)}.",
        f"The model's parameters, gradients and optimizer state now take {show_bytes(_bytes_here(_state_of(store)))}.",
    ]
    if (device := store.world.device).type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        allocated, reserved = torch.cuda.memory_allocated(device), torch.cuda.memory_reserved(device)
        lines.append(
            f"Of the device's {show_bytes(total)}, this process's tensors take {show_bytes(allocated)}, the gaps"
            f" between them {show_bytes(reserved - allocated)}, and libraries and other processes"
            f" {show_bytes(max(0, total - free - reserved))}."
        )
    return "\n".join([*lines, "Lower `memory=` by what the script itself keeps on the device, or free that."])


def _state_of(store: ParameterStore) -> list[Tensor]:
    states = tensors_in([list(optimizer.state.values()) for optimizer in store.optimizers])
    gradients = (x.grad for x in store.parameters if x.is_leaf and x.grad is not None)
    return [*store.parameters, *gradients, *(leaf for x in states for leaf in leaves_of(x))]


def _bytes_here(tensors: Iterable[Tensor]) -> int:
    unique = {id(x): x for x in tensors if x.layout == torch.strided}.values()
    return sum(_torch.local_of(x).nbytes for x in unique if not (isinstance(x, Spread) and x.share.is_offloaded))
