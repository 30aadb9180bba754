"""Cutting the pairs, sorted by expert, into blocks of a bounded size, and multiplying those by the weights."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from autopar.ops.experts import float8
from autopar.ops.experts.pairs import Pairs
from autopar.ops.float8 import Scaled

SMALL_PAIRS = 1024
LARGE_ELEMENTS = 2**28
"""Of a large block's inputs and hidden values.

Each block writes a gradient for all weights. So it may be as large as those are, up to twice this.
"""


class Run(NamedTuple):
    """Consecutive pairs of one expert."""

    expert: int
    length: int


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
class Looped:
    """A block for a device without a grouped matmul. It takes one matmul for each expert, and shares all other work."""

    pairs: Pairs
    experts: Tensor
    """Each pair's."""
    runs: Sequence[Run]

    def after(self, count: int) -> "Looped":
        runs = []
        skipped = count
        for expert, length in self.runs:
            if length > skipped:
                runs.append(Run(expert, length - skipped))
            skipped = max(0, skipped - length)
        return Looped(self.pairs.part(count), self.experts[count:], runs)

    def times(self, rows: Tensor, weights: Tensor, biases: Tensor | None = None) -> Tensor:
        result = rows.new_empty(len(rows), weights.size(2))
        for expert, x, out in self._by_expert(rows, result):
            if biases is None:
                torch.mm(x, weights[expert], out=out)
            else:
                torch.addmm(biases[expert], x, weights[expert], out=out)
        return result

    def scaled_times(self, rows: Scaled, weights: Scaled) -> Tensor:
        """A CPU's emulation of the grouped float8 matmul."""
        result = rows[1].new_empty(len(self.pairs), weights[0].size(1))
        for expert, x, out in self._by_expert(rows[0], result):
            torch.mm(x.float(), weights[0][expert].float().T, out=out)
        return result.mul_(rows[1][:, None]).mul_(weights[1][self.experts]).bfloat16()

    def add_outer(self, total: Sum, a: Tensor, b: Tensor) -> None:
        for expert, x, y in self._by_expert(a, b):
            part, is_first = total.tensor[expert].view(a.size(1), b.size(1)), expert in total.unwritten
            if part.dtype == a.dtype:
                torch.addmm(part, x.T, y, beta=not is_first, out=part)
            else:
                (part.copy_ if is_first else part.add_)(x.T @ y)
            total.unwritten.discard(expert)

    def add_rows(self, total: Sum, rows: Tensor) -> None:
        self.add_outer(total, rows.new_ones(len(rows), 1), rows)

    def _by_expert(self, a: Tensor, b: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
        experts, lengths = zip(*self.runs, strict=True)
        return zip(experts, a.split(lengths), b.split(lengths), strict=True)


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
        return result if biases is None else result.add_(biases[self.experts])

    def scaled_times(self, rows: Scaled, weights: Scaled) -> Tensor:
        return float8.grouped_product(rows, weights, self.ends)

    def add_outer(self, total: Sum, a: Tensor, b: Tensor) -> None:
        self._add(total, F.grouped_mm(a.T, b, offs=self.ends))

    def add_rows(self, total: Sum, rows: Tensor) -> None:
        self._add(total, F.grouped_mm(rows.new_ones(len(rows), 8).T, rows, offs=self.ends)[:, 0])

    def _add(self, total: Sum, part: Tensor) -> None:
        if total.unwritten and part.dtype == total.tensor.dtype and part.is_contiguous():
            total.tensor = part
        else:
            (total.tensor.copy_ if total.unwritten else total.tensor.add_)(part)
        total.unwritten.clear()


Block = Looped | Grouped


def block_size(features: int, hidden: int, weights: int, is_large: bool) -> int:
    """The most pairs in a block. Large blocks need kernels that keep the activation's temporaries out of memory."""
    elements = min(max(LARGE_ELEMENTS, weights), 2 * LARGE_ELEMENTS)
    return max(SMALL_PAIRS, elements // (features + hidden)) if is_large else SMALL_PAIRS


class Sorted:
    """The pairs of some choices, sorted by expert, and the two ways to cut them into blocks of at `most` so many.

    `banks` has the number of experts in each, and choices count through them. Those beyond are left out.
    Each block comes with the index of its bank.
    """

    def __init__(self, choices: Tensor, banks: Sequence[int], is_tuned: bool) -> None:
        self._chosen, order = choices.flatten().sort(stable=True)
        self._banks = list(pairwise(accumulate(banks, initial=0)))
        experts = torch.arange(sum(banks), device=choices.device)
        self._ends = torch.searchsorted(self._chosen, experts, right=True, out_int32=True)
        self._pairs = Pairs.of(order, choices < sum(banks), is_tuned)

    def looped(self, most: int) -> Iterator[tuple[int, Block]]:
        """The host waits to learn each expert's pairs."""
        stops = [0, *self._ends.tolist()]
        for bank, (low, high) in enumerate(self._banks):
            start = stops[low]
            for runs in _packed(stops[low : high + 1], most):
                stop = start + sum(run.length for run in runs)
                yield bank, Looped(self._pairs.part(start, stop), self._chosen[start:stop] - low, runs)
                start = stop

    def grouped(self, most: int, counts: Sequence[int] | None) -> Iterator[tuple[int, Block]]:
        """`counts` has each bank's pairs, or for the last a bound. If it is None, the host waits to learn them."""
        if counts is None:
            stops = [0, *self._ends.tolist()]
            counts = [stops[high] - stops[low] for low, high in self._banks]
        for bank, (low, high) in enumerate(self._banks):
            first = sum(counts[:bank])
            for a, b in _spans(first, first + counts[bank], most):
                own = (self._chosen[a:b] - low).clamp(max=high - low - 1)
                yield bank, Grouped(self._pairs.part(a, b), own, self._ends[low:high].clamp(a, b) - a)


def _packed(stops: Sequence[int], most: int) -> Iterator[list[Run]]:
    """Runs of the experts whose pairs lie between these `stops`, block by block. Only an expert too large is cut."""
    runs, room = list[Run](), most
    for expert, span in enumerate(pairwise(stops)):
        for start, stop in _spans(*span, most):
            if stop - start > room:
                yield runs
                runs, room = [], most
            runs.append(Run(expert, stop - start))
            room -= stop - start
    if runs:
        yield runs


def _spans(first: int, last: int, most: int) -> Iterator[tuple[int, int]]:
    """The fewest spans of equal lengths, of at most `most`, that cover a range."""
    count = -((first - last) // most)
    return pairwise(first + (last - first) * index // count for index in range(count + 1)) if count else iter(())
