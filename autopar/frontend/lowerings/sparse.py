"""Embeddings with `sparse=True`, whose gradients become dense ones that can be planned and sharded like any other.

`SparseAdam` must know which rows were looked up, also where their gradient is zero. So those rows get `MARK` added,
which is far below rounding, and the others stay exactly zero. See runtime/parameters/sparse_adam.py.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

MARK = 1e-30


def look_up(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Any:
    """`F.embedding` or `F.embedding_bag`, if its gradient would be sparse."""
    named = inspect.signature(function).bind(*args, **kwargs).arguments
    table, rows, padding = named["weight"], named["input"], named.get("padding_idx")
    if not (named.get("sparse") and table.requires_grad and torch.is_grad_enabled()):
        return NotImplemented
    # Backward runs in reverse, so the mark is added last, and outlasts gradients that cancel.
    zero = _Marked.apply(table, rows, -1 if padding is None else padding % len(table))
    return function(**named | {"sparse": False}) + zero


def as_dense(gradient: Tensor) -> Tensor:
    """A gradient that autograd has made outside a graph, with the same marks if it is sparse."""
    if not gradient.is_sparse:
        return gradient
    (gradient := gradient.coalesce().clone()).values().add_(MARK)
    return gradient.to_dense()


class _Marked(torch.autograd.Function):
    """A zero, whose backward marks these rows of the table."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, rows: Tensor, padding: int) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.shape, ctx.padding = table.shape, padding
        return table.new_zeros(())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (rows,) = ctx.saved_tensors
        marks = torch.full((*rows.shape, 1), MARK, dtype=grad.dtype, device=grad.device)
        by_row = torch.ops.aten.embedding_dense_backward(marks, rows, ctx.shape[0], ctx.padding, False)
        return by_row.expand(ctx.shape), None, None
