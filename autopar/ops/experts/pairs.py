"""A *pair* is a token with one of its choices. Rows are moved from tokens' order to that of sorted pairs, and back."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass(frozen=True)
class Pairs:
    """A run of sorted pairs."""

    positions: Tensor
    """Of each pair, among the flattened choices."""
    tokens: Tensor
    slots: Tensor | None
    """For the Triton kernels: each token's places in the whole order, with -1 for the pairs that are left out."""
    first: int = 0

    @staticmethod
    def of(order: Tensor, is_wanted: Tensor, is_tuned: bool) -> "Pairs":
        """`is_wanted` has the choices' shape, and `order` ends with the other pairs."""
        slots = None
        if is_tuned:
            places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
            slots = torch.where(is_wanted, places.view(is_wanted.shape), -1)
        return Pairs(order, order // is_wanted.size(1), slots)

    def __len__(self) -> int:
        return len(self.positions)

    def part(self, start: int, stop: int | None = None) -> "Pairs":
        run = slice(start, stop)
        return replace(self, positions=self.positions[run], tokens=self.tokens[run], first=self.first + start)

    def rows_of(self, x: Tensor) -> Tensor:
        """Each pair's token's row."""
        if self.slots is None:
            return x.index_select(0, self.tokens)
        from autopar_kernels.routing import permute

        return permute(x, self.tokens)

    def entries_of(self, gates: Tensor) -> Tensor:
        """As a column."""
        return gates.take(self.positions)[:, None]

    def add(self, total: Tensor, rows: Tensor, gates: Tensor | None = None) -> None:
        """Add each pair's row, times its gate, to its token's."""
        if self.slots is not None:
            from autopar_kernels.routing import combine_

            combine_(total, rows, self.slots, self.first, gates)
            return
        rows = (rows if gates is None else rows * self.entries_of(gates)).to(total.dtype)
        if total.is_cuda:  # where `index_add_` would add a token's rows in any order
            total.index_put_((self.tokens,), rows, accumulate=True)
        else:
            total.index_add_(0, self.tokens, rows)


def new_total(like: Tensor, rows: int | None = None) -> Tensor:
    """Zeros to add rows to, in at least 32 bits."""
    shape = (len(like) if rows is None else rows, like.size(1))
    return like.new_zeros(shape, dtype=torch.promote_types(like.dtype, torch.float32))


def in_range(choices: Tensor, experts: int) -> Tensor:
    """The choices, with the number of experts in place of each that names none."""
    return torch.where(choices >= 0, choices.long(), experts).clamp(max=experts)
