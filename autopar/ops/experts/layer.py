"""The forward and backward pass of the experts that one device holds."""

import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from autopar.ops import autotune
from autopar.ops.experts.activation import activation_of, compiled
from autopar.ops.experts.blocks import Block, Sorted, Sum, block_size
from autopar.ops.experts.float8 import by_row, has_scaled_kernel
from autopar.ops.experts.pairs import new_total
from autopar.ops.grouped import has_kernel

Sums = Sequence[Sum | None]
"""Where backward adds up the gradient of each of a bank's weights, if that is wanted."""


class Bank:
    """Experts whose weights are stacked: a device's own, or its guests."""

    def __init__(self, weights: Sequence[Tensor | None], transposed: bool) -> None:
        """`weights` are the first matmul's, its bias, the second's, and its bias."""
        up, self.up_bias, down, self.down_bias = self.weights = weights
        assert up is not None and down is not None
        up, down = (x if x.is_contiguous() or x.mT.is_contiguous() else x.contiguous() for x in (up, down))
        self.up, self.down = (up, down) if transposed else (up.mT, down.mT)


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
        self.banks, self._transposed = [own := Bank(weights, transposed)], transposed
        self.experts, self.features, hidden = (up := own.up).shape
        widths = (self.features, hidden, own.down.size(1))
        self.is_tuned = tuned and autotune.on_gpu(up) and up.element_size() <= 4
        """Whether kernels move the rows and compute the activation."""
        self._is_grouped = self.is_tuned and has_kernel(up, *widths)
        self._float8 = float8 and (has_scaled_kernel(up.device, *widths) if self._is_grouped else not up.is_cuda)
        self._cast = cast = compiled(by_row) if self._float8 and self._is_grouped else by_row
        self._cast_weights = functools.cache(lambda weights, back: cast(weights if back else weights.mT))
        self._put_off: Callable[[], None] | None = None
        is_large = self.is_tuned and up.element_size() == 2
        self._block_size = block_size(self.features, hidden, up.numel() + own.down.numel(), is_large)
        self._activation = activation_of(activation, self.is_tuned)
        flat = up.new_empty(0) if kept is None else kept.view(-1)
        self._room = flat[: len(flat) // hidden * hidden].view(-1, hidden)

    def host(self, weights: Sequence[Tensor | None]) -> None:
        """Take in guests, which choices number after the device's own experts."""
        self.banks.append(Bank(weights, self._transposed))

    def forward(self, x: Tensor, choices: Tensor, gates: Tensor, counts: Sequence[int] | None) -> Tensor:
        total = new_total(x)
        for index, block, kept in self._blocks(choices, counts):
            bank = self.banks[index]
            hidden = self._times(block, block.pairs.rows_of(x), bank.up, bank.up_bias)
            kept.copy_(hidden[: len(kept)])
            active = self._activation.forward(hidden)
            block.pairs.add(total, self._times(block, active, bank.down, bank.down_bias), gates)
            del hidden, active
        return total.to(x.dtype)

    def sums(self, wanted: Sequence[bool], dtype: torch.dtype) -> list[Sums]:
        """One for each bank."""

        def new(weight: Tensor | None, is_wanted: bool) -> Sum | None:
            return Sum(weight.new_empty(weight.shape, dtype=dtype)) if is_wanted and weight is not None else None

        return [list(map(new, bank.weights, wanted)) for bank in self.banks]

    def backward(
        self,
        grad: Tensor,
        x: Tensor,
        choices: Tensor,
        gates: Tensor,
        counts: Sequence[int] | None,
        sums: Sequence[Sums],
    ) -> tuple[Tensor, Tensor]:
        """The gradients of `x` and of `gates`. Each bank's `sums` are complete only after `finish`."""
        dx, dgates = new_total(x), new_total(gates)
        for index, block, kept in self._blocks(choices, counts):
            self.finish()
            self._differentiate(self.banks[index], block, kept, grad, x, gates, dx, dgates, sums[index])
        return dx.to(x.dtype), torch.where(choices < sum(self._sizes), dgates, 0).to(gates.dtype)

    def finish(self) -> None:
        """Add the last block's part to the weights' gradients. No other rank waits for that, so it is put off."""
        put_off, self._put_off = self._put_off, None
        if put_off:
            put_off()

    def _differentiate(
        self,
        bank: Bank,
        block: Block,
        kept: Tensor,
        grad: Tensor,
        x: Tensor,
        gates: Tensor,
        dx: Tensor,
        dgates: Tensor,
        sums: Sums,
    ) -> None:
        rows, dout, gate = block.pairs.rows_of(x), block.pairs.rows_of(grad), block.pairs.entries_of(gates)
        hidden = kept
        if len(kept) < len(rows):
            rest = self._times(block.after(len(kept)), rows[len(kept) :], bank.up, bank.up_bias)
            hidden = torch.cat([kept, rest]) if len(kept) else rest
        active, dhidden, dgate = self._activation.backward(self._times(block, dout, bank.down, back=True), hidden, gate)
        if bank.down_bias is not None:
            dgate = dgate + (dout * bank.down_bias[block.experts]).sum(-1, dtype=dgate.dtype)
        dgates.view(-1)[block.pairs.positions] = dgate.to(dgates.dtype)
        block.pairs.add(dx, self._times(block, dhidden, bank.up, back=True))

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
        return result if biases is None else result.add_(biases[block.experts])

    @property
    def _sizes(self) -> list[int]:
        return [len(bank.up) for bank in self.banks]

    def _blocks(self, choices: Tensor, counts: Sequence[int] | None) -> Iterator[tuple[int, Block, Tensor]]:
        """The blocks of pairs, each with its bank's index and its part of `kept`, which may be too short."""
        pairs, most = Sorted(choices, self._sizes, self.is_tuned), self._block_size
        for index, block in pairs.grouped(most, counts) if self._is_grouped else pairs.looped(most):
            kept, self._room = self._room[: len(block.pairs)], self._room[len(block.pairs) :]
            yield index, block, kept
