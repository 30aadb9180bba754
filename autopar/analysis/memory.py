"""What the solver and the simulation both say about memory."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from autopar.ir.options import Options
from autopar.ir.units import show_bytes

SLACK = 0.015
"""The share that is added to every peak, for the allocator's rounding and for small buffers that nothing counts."""


@dataclass(frozen=True)
class Footprint:
    """The predicted memory of a step on one device."""

    phases: tuple[int, ...]
    """The peak bytes of each phase, and last of the optimizer's step."""
    kinds: dict[str, int]
    """What the highest peak is made of."""
    stages: tuple[int, ...] = ()
    """With microbatches, each stage's peak. The last phase then also has what runs once, after them all."""
    host: int = 0
    """The most bytes that a device has offloaded."""

    @property
    def peak(self) -> int:
        return max(self.phases)

    def __str__(self) -> str:
        return ", ".join(f"{kind} {show_bytes(size)}" for kind, size in self.kinds.items() if size)


def optimizer_scratch(sizes: Sequence[int], dtypes: Sequence[torch.dtype], options: Options, device: str) -> list[int]:
    """How many copies of each trained parameter the optimizer's step holds at its peak."""
    if (ratio := options.outside.optimizer_copies) is not None:  # the largest stand for what is not a whole copy of all
        copies, left = [int(ratio)] * len(sizes), ratio % 1 * sum(sizes)
        for index in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
            if sizes[index] <= left:
                copies[index], left = copies[index] + 1, left - sizes[index]
        return copies
    if not sizes or not options.optimizer_bytes(4):
        return [0] * len(sizes)
    if device == "cuda":  # the foreach form makes every denominator at once, and the fused one none
        is_fused = options.optimizer == "adamw" and options.backend == "inductor"
        return [0 if is_fused and dtype == torch.float32 else 1 for dtype in dtypes]
    # The plain form makes two temporaries for one parameter while it still holds the last one's denominator.
    worst = max(range(len(sizes)), key=lambda i: 2 * sizes[i] + (sizes[i - 1] if i else 0))
    return [{worst: 2, worst - 1: 1}.get(i, 0) for i in range(len(sizes))]
