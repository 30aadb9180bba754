"""Matmuls that may leave out tokens which cannot reach the loss. passes/dead_tokens/ proves where that is exact.

`live` has a flag for each token. An operator is free to ignore it, as these definitions do. The linker puts
codegen/backend/live.py in their place.
"""

import torch
from torch import Tensor

from autopar.ops.defining import define
from autopar_kernels import empty_aligned


def _seen_tokens(live: Tensor, query_marks: Tensor | None, key_marks: Tensor | None, causal: bool) -> Tensor:
    """`live`, and the keys that any query may see; if `causal`, only those before a row's last live token."""
    seen = live.flip(1).cumsum(1).flip(1) > 0 if causal else torch.ones_like(live)
    if query_marks is not None and key_marks is not None:
        seen = seen & (key_marks <= query_marks.amax(1, keepdim=True)).all(-1)
    return live | seen


def _blind_rows(live: Tensor, query_marks: Tensor, key_marks: Tensor, is_own: bool) -> Tensor:
    """`live`, and each row in which a query may see no key, as under a finite fill it then attends to all.

    If the queries are the tokens' own, only the live ones count. Each is tried with the first key, and its own.
    """
    blind = (query_marks < key_marks[:, :1]).any(-1)
    if is_own:
        blind = blind & (query_marks < key_marks).any(-1) & live
    return live | blind.any(1, keepdim=True)


def _live_first(live: Tensor, width: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each group's first `width` tokens, once its live ones have been moved to the front. `live` is (groups, rows, n).

    Returns each one's index in its group; its row, counted from the group's end, or 0 if it is dead; and for each of
    the group's tokens its index among them, or 0 if it is dead.
    """
    flat = live.flatten(1)
    order = (~flat).to(torch.uint8).argsort(dim=1, stable=True)[:, :width].contiguous()
    return order, (order // live.size(2) - live.size(1)) * flat.gather(1, order), (flat.cumsum(1) - 1) * flat


def _blank_order(live: Tensor, width: int) -> tuple[Tensor, ...]:
    sizes = width, width, live.size(1) * live.size(2)
    return tuple(live.new_empty(live.size(0), size, dtype=torch.int64) for size in sizes)


def _live_mm(
    bias: Tensor | None, a: Tensor, b: Tensor, _live: Tensor, transposed: bool = False, aligned: bool = False
) -> Tensor:
    b = b.T if transposed else b
    result = torch.mm(a, b) if bias is None else torch.addmm(bias, a, b)
    return empty_aligned(a, (len(a), b.size(1)), a.dtype).copy_(result) if aligned else result


seen_tokens = define(
    "seen_tokens(Tensor live, Tensor? query_marks, Tensor? key_marks, bool causal) -> Tensor", _seen_tokens
)
blind_rows = define("blind_rows(Tensor live, Tensor query_marks, Tensor key_marks, bool is_own) -> Tensor", _blind_rows)
live_first = define("live_first(Tensor live, SymInt width) -> (Tensor, Tensor, Tensor)", _live_first, _blank_order)
# The rows of `a` are tokens. The result's other rows may be zero. Emitted code may give `b` as it is stored,
# `transposed`, and ask for an `aligned` result, as in ops/matmuls.py.
live_mm = define(
    "live_mm(Tensor? bias, Tensor a, Tensor b, Tensor live, *, bool transposed=False, bool aligned=False) -> Tensor",
    _live_mm,
)
# The sum is over tokens, and the others add zero.
live_outer = define("live_outer(Tensor a, Tensor b, Tensor live) -> Tensor", lambda a, b, live: torch.mm(a, b))
live_outer_ = define(
    "add_live_outer_(Tensor(a!) total, Tensor a, Tensor b, Tensor live) -> Tensor(a!)",
    lambda total, a, b, live: total.addmm_(a, b),
)
