"""Checkpointing schedules for a chain of layers, as baselines.

Chen et al., "Training Deep Nets with Sublinear Memory Cost" (2016), and Rotor: Herrmann et al., "Optimal checkpointing
for heterogeneous chains" (2019). A schedule is a list: a number runs that layer and keeps all that its backward needs,
and a nested list runs under a checkpoint.
"""

import functools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

Schedule = list[Any]


class Chain(nn.Module):
    def __init__(self, layers: Sequence[nn.Module], schedule: Schedule) -> None:
        super().__init__()
        self.layers, self.schedule = nn.ModuleList(layers), schedule

    def forward(self, x: Tensor, **kwargs: Any) -> Tensor:
        def run(schedule: Schedule, x: Tensor) -> Tensor:
            for item in schedule:
                if isinstance(item, int):
                    x = self.layers[item](x, **kwargs)
                elif torch.is_grad_enabled():
                    x = checkpoint(functools.partial(run, item), x, use_reentrant=True)
                else:
                    x = run(item, x)
            return x

        return run(self.schedule, x)


def chen(count: int) -> Schedule:
    """Segments of about the square root of the count. The last needs no checkpoint."""
    length = round(math.sqrt(count))
    *earlier, last = (list(range(start, min(start + length, count))) for start in range(0, count, length))
    return [*earlier, *last]


@dataclass(frozen=True)
class Stage:
    seconds: float
    """Of its forward pass."""
    output: int
    saved: int
    """Bytes that its backward needs, the output included."""

    @staticmethod
    def measure(run: Callable[[], Tensor], parameters: nn.Module) -> "Stage":
        saved: dict[int, int] = {}

        def note(x: Tensor) -> Tensor:
            saved[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
            return x

        start = time.perf_counter()
        with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            output = note(run())
        own = {parameter.data_ptr() for parameter in parameters.parameters()}
        return Stage(time.perf_counter() - start, output.nbytes, sum(n for at, n in saved.items() if at not in own))


def rotor(stages: Sequence[Stage], budget: int) -> Schedule | None:
    """The schedule that recomputes the least within `budget` bytes of activations, if there is one."""

    @functools.cache
    def best(first: int, last: int, room: int) -> tuple[float, Schedule]:
        if first > last:
            return 0.0, []
        options: list[tuple[float, Schedule]] = [(math.inf, [])]
        if stages[first].saved <= room:
            seconds, rest = best(first + 1, last, room - stages[first].saved)
            options.append((seconds, [first, *rest]))
        for cut in range(first + 1, last + 1):
            if stages[cut - 1].output <= room:
                late, early = best(cut, last, room - stages[cut - 1].output), best(first, cut - 1, room)
                again = sum(stage.seconds for stage in stages[first:cut])
                options.append((again + late[0] + early[0], [early[1], *late[1]]))
        return min(options, key=lambda option: option[0])

    seconds, schedule = best(0, len(stages) - 1, budget)
    return schedule if seconds < math.inf else None
