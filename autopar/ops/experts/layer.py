"""The forward and backward pass of the experts that one device holds."""

import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from autopar.ops.experts.activation import activation_of, compiled
from autopar.ops.experts.blocks import Block, Sum, blocks, grouped_pairs
from autopar.ops.experts.float8 import by_row, has_scaled_kernel
from autopar.ops.experts.pairs import new_total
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
        widths = (features, hidden, self._down.size(1))
        self.is_tuned = tuned and has_kernel(up, *widths)
        self._float8 = float8 and (has_scaled_kernel(up.device, *widths) if self.is_tuned else not up.is_cuda)
        self._cast = cast = compiled(by_row) if self._float8 and self.is_tuned else by_row
        self._cast_weights = functools.cache(lambda weights, back: cast(weights if back else weights.mT))
        self._put_off: Callable[[], None] | None = None
        self._grouped = grouped_pairs(features, hidden) if self.is_tuned else 0
        self._activation = activation_of(activation, self.is_tuned)
        flat = up.new_empty(0) if kept is None else kept.view(-1)
        self._room = flat[: len(flat) // hidden * hidden].view(-1, hidden)

    def forward(self, x: Tensor, choices: Tensor, gates: Tensor, count: int | None) -> Tensor:
        total = new_total(x)
        for block, kept in self._blocks(choices, count):
            hidden = self._times(block, block.pairs.rows_of(x), self._up, self._up_bias)
            kept.copy_(hidden[: len(kept)])
            active = self._activation.forward(hidden)
            block.pairs.add(total, self._times(block, active, self._down, self._down_bias), gates)
            del hidden, active
        return total.to(x.dtype)

    def sums(self, wanted: Sequence[bool], dtype: torch.dtype) -> list[Sum | None]:
        """Where `backward` adds up the weights' gradients."""
        pairs = zip(self._weights, wanted, strict=True)
        return [Sum(x.new_empty(x.shape, dtype=dtype)) if want and x is not None else None for x, want in pairs]

    def backward(
        self, grad: Tensor, x: Tensor, choices: Tensor, gates: Tensor, count: int | None, sums: Sequence[Sum | None]
    ) -> tuple[Tensor, Tensor]:
        """The gradients of `x` and of `gates`. Those of the weights are complete only after `finish`."""
        dx, dgates = new_total(x), new_total(gates)
        for block, kept in self._blocks(choices, count):
            self.finish()
            self._differentiate(block, kept, grad, x, gates, dx, dgates, sums)
        return dx.to(x.dtype), torch.where(choices < self.experts, dgates, 0).to(gates.dtype)

    def finish(self) -> None:
        """Add the last block's part to the weights' gradients. No other rank waits for that, so it is put off."""
        put_off, self._put_off = self._put_off, None
        if put_off:
            put_off()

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
        rows, dout, gate = block.pairs.rows_of(x), block.pairs.rows_of(grad), block.pairs.entries_of(gates)
        hidden = kept
        if len(kept) < len(rows):
            rest = self._times(block.after(len(kept)), rows[len(kept) :], self._up, self._up_bias)
            hidden = torch.cat([kept, rest]) if len(kept) else rest
        active, dhidden, dgate = self._activation.backward(
            self._times(block, dout, self._down, back=True), hidden, gate
        )
        if self._down_bias is not None:
            dgate = dgate + (dout * block.own(self._down_bias)).sum(-1, dtype=dgate.dtype)
        dgates.view(-1)[block.pairs.positions] = dgate.to(dgates.dtype)
        block.pairs.add(dx, self._times(block, dhidden, self._up, back=True))

        def add_to_sums() -> None:
            dup, dup_bias, ddown, ddown_bias = sums
            for total, operands in ((ddown, (dout, active)), (dup, (dhidden, rows))):
                if total:
                    block.add_outer(total, *(operands[::-1] if self._transposed else operands))
            if ddown_bias:
                block.add_rows(ddown_bias, (dout * gate).to(dout.dtype))
            if dup_bias:
                block.add_rows(dup_bias, dhidden)

        self._put_off = add_to_sums

    def _times(
        self, block: Block, rows: Tensor, weights: Tensor, biases: Tensor | None = None, back: bool = False
    ) -> Tensor:
        """Each row times its expert's weight, or on the way `back` times the transpose of that."""
        if not self._float8:
            return block.times(rows, weights.mT if back else weights, biases)
        result = block.scaled_times(self._cast(rows), self._cast_weights(weights, back))
        return result if biases is None else result.add_(block.own(biases))

    def _blocks(self, choices: Tensor, count: int | None) -> Iterator[tuple[Block, Tensor]]:
        """The blocks of pairs, each with its part of `kept`, which may have fewer rows than it has pairs."""
        for block in blocks(choices, self.experts, count, self._grouped):
            kept, self._room = self._room[: len(block.pairs)], self._room[len(block.pairs) :]
            yield block, kept
