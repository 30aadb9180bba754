"""Cutting the pairs, sorted by expert, into blocks of a bounded size, and multiplying those by the weights."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from autopar.ops.experts import float8
from autopar.ops.experts.pairs import Pairs
from autopar.ops.float8 import Scaled

ONE_EXPERTS_PAIRS = 1024
GROUPED_ELEMENTS = 2**28
"""Of a grouped block's inputs and hidden values."""


class Sum:
    """A gradient with a part for each expert. Parts hold anything until they are first written."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.unwritten = tensor, set(range(len(tensor)))

    def finished(self) -> Tensor:
        for expert in self.unwritten:
            self.tensor[expert].zero_()
        self.unwritten.clear()
        return self.tensor


@dataclass(frozen=True)
class OneExpert:
    """A block whose pairs all have one expert."""

    pairs: Pairs
    expert: int

    def after(self, count: int) -> "OneExpert":
        return replace(self, pairs=self.pairs.part(count))

    def times(self, rows: Tensor, weights: Tensor, biases: Tensor | None = None) -> Tensor:
        weight = weights[self.expert]
        return torch.mm(rows, weight) if biases is None else torch.addmm(biases[self.expert], rows, weight)

    def scaled_times(self, rows: Scaled, weights: Scaled) -> Tensor:
        """A CPU's emulation of the grouped float8 matmul."""
        result = rows[0].float() @ weights[0][self.expert].float().T
        return result.mul_(rows[1][:, None]).mul_(weights[1][self.expert]).bfloat16()

    def own(self, biases: Tensor) -> Tensor:
        return biases[self.expert]

    def add_outer(self, total: Sum, a: Tensor, b: Tensor) -> None:
        part, is_first = total.tensor[self.expert].view(a.size(1), b.size(1)), self.expert in total.unwritten
        if part.dtype == a.dtype:
            torch.addmm(part, a.T, b, beta=not is_first, out=part)
        else:
            (part.copy_ if is_first else part.add_)(a.T @ b)
        total.unwritten.discard(self.expert)

    def add_rows(self, total: Sum, rows: Tensor) -> None:
        self.add_outer(total, rows.new_ones(len(rows), 1), rows)


@dataclass(frozen=True)
class Grouped:
    """A block for torch's grouped matmul, so that the host need not know where each expert's rows end."""

    pairs: Pairs
    experts: Tensor
    """Each pair's."""
    ends: Tensor
    """Rows past the last end belong to no expert. Their results may be anything, and nothing reads them."""

    def after(self, count: int) -> "Grouped":
        return Grouped(self.pairs.part(count), self.experts[count:], (self.ends - count).clamp(min=0))

    def times(self, rows: Tensor, weights: Tensor, biases: Tensor | None = None) -> Tensor:
        result = F.grouped_mm(rows, weights, offs=self.ends)
        return result if biases is None else result.add_(self.own(biases))

    def scaled_times(self, rows: Scaled, weights: Scaled) -> Tensor:
        return float8.grouped_product(rows, weights, self.ends)

    def own(self, biases: Tensor) -> Tensor:
        return biases[self.experts]

    def add_outer(self, total: Sum, a: Tensor, b: Tensor) -> None:
        self._add(total, F.grouped_mm(a.T, b, offs=self.ends))

    def add_rows(self, total: Sum, rows: Tensor) -> None:
        self._add(total, F.grouped_mm(rows.new_ones(len(rows), 8).T, rows, offs=self.ends)[:, 0])

    def _add(self, total: Sum, part: Tensor) -> None:
        (total.tensor.copy_ if total.unwritten else total.tensor.add_)(part)
        total.unwritten.clear()


Block = OneExpert | Grouped


def grouped_pairs(features: int, hidden: int) -> int:
    return max(ONE_EXPERTS_PAIRS, GROUPED_ELEMENTS // (features + hidden))


def blocks(
    choices: Tensor, banks: Sequence[int], counts: Sequence[int] | None, grouped: int
) -> Iterator[tuple[int, Block]]:
    """The pairs of these choices, sorted by expert and cut into blocks, each with the index of its bank.

    `banks` has the number of experts in each, and choices count through them. Those beyond are left out. `counts` has
    each bank's pairs, or for the last a bound. If it is None, the host waits to learn them.
    `grouped` is the size of grouped blocks. With 0 each block has one expert, and the host waits for their sizes.
    """
    chosen, order = choices.flatten().sort(stable=True)
    ends = torch.searchsorted(chosen, torch.arange(sum(banks), device=choices.device), right=True, out_int32=True)
    pairs = Pairs.of(order, choices < sum(banks), bool(grouped))
    if not grouped:
        experts = ((bank, expert) for bank, size in enumerate(banks) for expert in range(size))
        for (bank, expert), run in zip(experts, pairwise([0, *ends.tolist()]), strict=True):
            yield from ((bank, OneExpert(pairs.part(a, b), expert)) for a, b in _runs(*run, ONE_EXPERTS_PAIRS))
        return
    if counts is None:
        stops = [0, *ends.tolist()]
        counts = [stops[high] - stops[low] for low, high in pairwise(accumulate(banks, initial=0))]
    for bank, size in enumerate(banks):
        low, first = sum(banks[:bank]), sum(counts[:bank])
        for a, b in _runs(first, first + counts[bank], grouped):
            own = (chosen[a:b] - low).clamp(max=size - 1)
            yield bank, Grouped(pairs.part(a, b), own, ends[low : low + size].clamp(a, b) - a)


def _runs(first: int, last: int, most: int) -> Iterator[tuple[int, int]]:
    """The fewest runs of equal lengths, of at most `most`, that cover a range."""
    count = -((first - last) // most)
    return pairwise(first + (last - first) * index // count for index in range(count + 1)) if count else iter(())
