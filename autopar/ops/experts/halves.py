"""The forward pass of experts whose joined gate and up weight is split in plain runs, as a parameter is stored.

    4 ranks hold      g0 g1 | g2 g3 | u0 u1 | u2 u3     of the first matmul's columns
    and exchange for  g0 u0 | g1 u1 | g2 u2 | g3 u3     which fit their rows of the second

So hidden values travel, and no weight does. Every rank reads an equal part of each chosen expert.
"""

from typing import Any

import torch
from torch import Tensor

from autopar import _torch
from autopar.ops import autotune
from autopar.ops.defining import define
from autopar.ops.experts import few
from autopar.ops.experts.activation import activation_of
from autopar.ops.grouped import grouped_mm

ELEMENTS = 2**26
"""Of the inputs and hidden values of the tokens that are worked on at a time."""


def tokens_at_a_time(choices: int, features: int, hidden: int) -> int:
    return max(1, ELEMENTS // (choices * (features + hidden)))


def _forward(x: Tensor, choices: Tensor, gates: Tensor, *rest: Any) -> Tensor:
    up, up_bias, down, down_bias, activation, transposed, group, ranks, rank, *tuned = rest
    up, down = (up, down) if transposed else (up.mT, down.mT)
    is_tuned = any(tuned) and autotune.on_gpu(x)
    times = _raced if is_tuned and few.are_few(choices.numel(), len(up), x.dtype, False) else _sorted

    def part(x: Tensor, choices: Tensor, gates: Tensor) -> Tensor:
        hidden = _paired(times(x, up, up_bias, choices), group, ranks, rank)
        return times(activation_of(activation, is_tuned).forward(hidden), down, down_bias, choices, gates)

    step = tokens_at_a_time(choices.size(1), *up.shape[1:])
    parts = list(map(part, *(each.split(step) for each in (x, choices, gates))))
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _paired(hidden: Tensor, group: str, ranks: int, rank: int) -> Tensor:
    """This rank's part of each half of the hidden values, given its run of them. With no `group`, it runs alone."""
    if not group:
        return hidden
    targets, sources = (2 * rank % ranks, (2 * rank + 1) % ranks), (rank // 2, (ranks + rank) // 2)
    parts = hidden.chunk(2, 1)
    sent = torch.stack(parts if targets[0] < targets[1] else parts[::-1])
    counts = ([int(other in peers) for other in range(ranks)] for peers in (sources, targets))
    return torch.cat(_torch.arrived(_torch.collectives.all_to_all_single(sent, *counts, group)).unbind(), 1)


def _raced(*args: Any) -> Tensor:
    """Each matmul is raced by itself, as the ranks must not differ in their collectives."""
    from autopar_kernels.experts import times_chosen

    key = ("few experts' matmul", *(x is not None and (x.shape, x.stride(), x.dtype) for x in args))
    ways: autotune.Kernels = {"sorted experts": _sorted, "chosen experts": times_chosen}
    return autotune.fastest(key, ways, lambda: args)(*args)  # type: ignore[no-any-return]


def _sorted(x: Tensor, weights: Tensor, biases: Tensor | None, choices: Tensor, gates: Tensor | None = None) -> Tensor:
    """As the kernel `times_chosen`, for any number of tokens."""
    count = len(weights)
    chosen, order = torch.where(choices >= 0, choices, count).flatten().sort()
    ends = torch.searchsorted(chosen, torch.arange(count, device=x.device), right=True)
    rows = grouped_mm(x[order // choices.size(1) if gates is None else order], weights, ends)
    if biases is not None:
        rows += torch.cat([biases, torch.zeros_like(biases[:1])])[chosen.clamp(max=count)]
    rows = torch.empty_like(rows).index_copy_(0, order, rows)
    return rows if gates is None else (rows.unflatten(0, gates.shape) * gates[..., None]).sum(1).to(x.dtype)


# The first result of `routed_experts`, as a partial sum over the `ranks` of the `group`.
experts_by_halves = define(
    """experts_by_halves(Tensor x, Tensor choices, Tensor gates, Tensor up, Tensor? up_bias, Tensor down,
    Tensor? down_bias, str activation, bool transposed, str group, int ranks, int rank, bool tuned=False) -> Tensor""",
    _forward,
    lambda x, *_: x.new_empty(x.shape),
)
