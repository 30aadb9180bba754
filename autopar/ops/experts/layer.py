"""The forward and backward pass of the experts that one device holds."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from autopar.ops.experts.activation import activation_of
from autopar.ops.experts.blocks import Block, Float8Expert, OneExpert, Sum, blocks, grouped_pairs
from autopar.ops.grouped import has_kernel


class Layer:
    """One pass, which may take its tokens in several calls.

    `kept` has room for the hidden values of an even share of the pairs. Forward fills it in order. Backward reads it in
    the same order, and computes again what did not fit.
    """

    def __init__(
        self,
        weights: Sequence[Tensor | None],
        activation: str,
        transposed: bool,
        kept: Tensor | None,
        tuned: bool,
        float8: bool,
    ) -> None:
        """`weights` are the first matmul's, its bias, the second's, and its bias."""
        up, self._up_bias, down, self._down_bias = self._weights = weights
        assert up is not None and down is not None
        up, down = (x if x.is_contiguous() or x.mT.is_contiguous() else x.contiguous() for x in (up, down))
        self._up, self._down = (up, down) if transposed else (up.mT, down.mT)
        self._transposed, (self.experts, features, hidden) = transposed, self._up.shape
        self._float8 = float8
        self.is_tuned = tuned and not float8 and has_kernel(up, features, hidden, self._down.size(1))
        self._grouped = grouped_pairs(features, hidden) if self.is_tuned else 0
        self._activation = activation_of(activation, self.is_tuned)
        flat = up.new_empty(0) if kept is None else kept.view(-1)
        self._room = flat[: len(flat) // hidden * hidden].view(-1, hidden)

    def forward(self, x: Tensor, choices: Tensor, gates: Tensor, count: int | None) -> Tensor:
        total = new_total(x)
        for block, kept in self._blocks(choices, count):
            hidden = block.times(block.pairs.rows_of(x), self._up, self._up_bias)
            kept.copy_(hidden[: len(kept)])
            block.pairs.add(total, block.times(self._activation.forward(hidden), self._down, self._down_bias), gates)
        return total.to(x.dtype)

    def sums(self, wanted: Sequence[bool], dtype: torch.dtype) -> list[Sum | None]:
        """Where `backward` adds up the weights' gradients."""
        pairs = zip(self._weights, wanted, strict=True)
        return [Sum(x.new_empty(x.shape, dtype=dtype)) if want and x is not None else None for x, want in pairs]

    def backward(
        self, grad: Tensor, x: Tensor, choices: Tensor, gates: Tensor, count: int | None, sums: Sequence[Sum | None]
    ) -> tuple[Tensor, Tensor]:
        """The gradients of `x` and of `gates`."""
        dx, dgates = new_total(x), new_total(gates)
        for block, kept in self._blocks(choices, count):
            self._differentiate(block, kept, grad, x, gates, dx, dgates, sums)
        return dx.to(x.dtype), torch.where(choices < self.experts, dgates, 0).to(gates.dtype)

    def _differentiate(
        self,
        block: Block,
        kept: Tensor,
        grad: Tensor,
        x: Tensor,
        gates: Tensor,
        dx: Tensor,
        dgates: Tensor,
        sums: Sequence[Sum | None],
    ) -> None:
        dup, dup_bias, ddown, ddown_bias = sums
        rows, dout, gate = block.pairs.rows_of(x), block.pairs.rows_of(grad), block.pairs.entries_of(gates)
        hidden = kept
        if len(kept) < len(rows):
            rest = block.after(len(kept)).times(rows[len(kept) :], self._up, self._up_bias)
            hidden = torch.cat([kept, rest]) if len(kept) else rest
        active, dhidden, dgate = self._activation.backward(block.back(dout, self._down.mT), hidden, gate)
        if self._down_bias is not None:
            dgate = dgate + (dout * block.own(self._down_bias)).sum(-1, dtype=dgate.dtype)
        dgates.view(-1)[block.pairs.positions] = dgate.to(dgates.dtype)
        for total, operands in ((ddown, (dout, active)), (dup, (dhidden, rows))):
            if total:
                block.add_outer(total, *(operands[::-1] if self._transposed else operands), not self._transposed)
        if ddown_bias:
            block.add_rows(ddown_bias, (dout * gate).to(dout.dtype))
        if dup_bias:
            block.add_rows(dup_bias, dhidden)
        block.pairs.add(dx, block.back(dhidden, self._up.mT))

    def _blocks(self, choices: Tensor, count: int | None) -> Iterator[tuple[Block, Tensor]]:
        """The blocks of pairs, each with its part of `kept`, which may have fewer rows than it has pairs."""
        for block in blocks(choices, self.experts, count, self._grouped):
            kept, self._room = self._room[: len(block.pairs)], self._room[len(block.pairs) :]
            yield (
                Float8Expert(block.pairs, block.expert) if self._float8 and isinstance(block, OneExpert) else block,
                kept,
            )


def new_total(like: Tensor) -> Tensor:
    return like.new_zeros(like.shape, dtype=torch.promote_types(like.dtype, torch.float32))
