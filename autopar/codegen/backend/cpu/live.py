"""Matmuls on a CPU over just the live tokens: run by run where they lie together, and gathered where they do not."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, fx

from autopar import ops
from autopar.codegen.backend.cpu import matmuls

CALL = 48
"""A matmul takes as long to pack its weight as to multiply about this many rows."""
GATHERING = 1.1
"""What a row costs if it is copied in and out."""
MAX_SCRATCH = 2**24

Rows = slice | Tensor


def skip_dead_tokens(graph: fx.Graph, spare: int, uses_onednn: bool) -> None:
    """Make the matmuls leave out the rows that cannot reach the loss.

    Gathered rows are not in the plan, so they are held to a part of the `spare` bytes.
    """
    scratch, onednn = min(MAX_SCRATCH, spare // 4), min(matmuls.MAX_SCRATCH, spare // 4) if uses_onednn else None
    functions: dict[object, Callable[..., Tensor]] = {
        ops.live_mm: live_mm,
        ops.live_outer: live_outer,
        ops.live_outer_: add_live_outer,
    }
    for node in (node for node in graph.nodes if node.target in functions):
        node.target, node.args = functions[node.target], (*node.args, scratch, onednn)


def live_mm(bias: Tensor | None, a: Tensor, b: Tensor, live: Tensor, scratch: int, onednn: int | None) -> Tensor:
    if (parts := _parts(live, scratch // (a.element_size() * sum(b.shape)))) is None:
        return _product(a, b, bias, onednn)
    result, end = a.new_empty(len(a), b.size(1)), 0
    if parts and isinstance(parts[0], Tensor):
        result.zero_()
        for rows in parts:
            result[rows] = _product(a[rows], b, bias, onednn)
        return result
    for rows in parts:
        assert isinstance(rows, slice)
        result[end : rows.start].zero_()
        matmuls.matmul_into(result[rows], a[rows], b, bias, onednn or 0)
        end = rows.stop
    result[end:].zero_()
    return result


def live_outer(a: Tensor, b: Tensor, live: Tensor, scratch: int, onednn: int | None) -> Tensor:
    if (parts := _parts(live, scratch // (a.element_size() * (len(a) + b.size(1))))) is None:
        return _product(a, b, None, onednn)
    if not parts or a.element_size() < 4:  # each part would round the sum
        return _product(a, b, None, onednn) if parts else a.new_zeros(len(a), b.size(1))
    return _added(_product(a.T[parts[0]].T, b[parts[0]], None, onednn), a, b, parts[1:], onednn)


def add_live_outer(total: Tensor, a: Tensor, b: Tensor, live: Tensor, scratch: int, onednn: int | None) -> Tensor:
    parts = _parts(live, scratch // (a.element_size() * (len(a) + b.size(1))))
    return _added(total, a, b, [slice(None)] if parts is None else parts, onednn)


def _product(a: Tensor, b: Tensor, bias: Tensor | None, onednn: int | None) -> Tensor:
    if onednn is not None:
        return matmuls.matmul(a, b, bias, onednn)
    return torch.mm(a, b) if bias is None else torch.addmm(bias, a, b)


def _added(total: Tensor, a: Tensor, b: Tensor, parts: list[Rows], onednn: int | None) -> Tensor:
    for rows in parts:
        matmuls.add_matmul(a.T[rows].T, b[rows], total, onednn or 0)
    return total


def _parts(live: Tensor, most: int) -> list[Rows] | None:
    """The cheapest way to cover the live tokens, gathering at `most` so many at a time. None: take them all."""
    index = np.flatnonzero(live.numpy())
    if len(index) > len(live) - CALL // 4:
        return None
    gaps = np.flatnonzero(np.diff(index) > CALL)
    runs = [slice(int(run[0]), int(run[-1]) + 1) for run in np.split(index, gaps + 1) if len(run)]
    by_runs, whole = sum(run.stop - run.start + CALL for run in runs), len(live) + CALL
    turns = -(-len(index) // max(1, most))
    if most and GATHERING * len(index) + CALL * turns < min(by_runs, whole):
        return list(torch.from_numpy(index).tensor_split(turns))
    return list(runs) if by_runs < whole else None
