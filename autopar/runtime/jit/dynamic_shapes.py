"""Dynamic-shape variants: one trace with symbolic sizes, and one program, for calls that differ only in shape."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import sympy
import torch

from autopar import _torch
from autopar.codegen.program import Program
from autopar.errors import CaptureError
from autopar.ir.sizes import Lengths, Symbols, is_symbolic
from autopar.passes.own_rows import with_own_rows
from autopar.passes.traced import Traced
from autopar.runtime.jit.request import Request, shapes_of
from autopar.runtime.jit.variants import Variant, fits
from autopar.runtime.local_batch import Shapes

InputDim = tuple[int, int]
"""One of a call's tensors, and one of its dims."""


@dataclass(frozen=True)
class DimGroup:
    """Dims of a call's tensors that share a symbol. Their size is `step` times its value."""

    step: int
    dims: Sequence[InputDim]

    @property
    def is_batch(self) -> bool:
        return self.dims[0][1] == 0

    def size_in(self, shapes: Shapes) -> int:
        tensor, dim = self.dims[0]
        return shapes[tensor][dim]


@dataclass(frozen=True)
class _Sizes:
    """The symbols' values in one call."""

    lengths: Sequence[Lengths]
    """Of each rank, or one for all."""
    counts: tuple[int, ...] = ()
    """How many rows each rank has, if it runs on its own."""


class DynamicVariant:
    """One symbolic trace, and the latest program for it."""

    request: Request
    """The call that was traced, with symbolic stand-ins for its tensors."""

    def __init__(self, groups: Sequence[DimGroup], request: Request, ranks: int) -> None:
        """With several `ranks`, the first group is the batch, and each rank runs a number of rows of its own."""
        self._groups, self._ranks, self._example = groups, ranks, shapes_of(request.example)
        self._symbols = Symbols()
        self._unknowns = [self._symbols.new(group.size_in(self._example) // group.step) for group in groups]
        self._program: Program | None = None
        self._planned, self._serial = self._symbols.hints, 0
        self._sizes = functools.lru_cache(2**12)(self._find_sizes)
        self._fits = functools.lru_cache(2**12)(self._check_fit)

    @property
    def traced(self) -> Traced:
        return self.request.trace()

    @property
    def row_sharing(self) -> int:
        """Among how many ranks its batch can always be shared out."""
        return self._ranks * max((group.step for group in self._groups if group.is_batch), default=1)

    @property
    def is_useful(self) -> bool:
        """Whether any size is still a symbol. The model may have made numbers of them all."""
        return any(is_symbolic(size) for value in self.traced.graph.producer for size in value.type.shape)

    def trace(self, request: Request) -> None:
        """Raises CaptureError unless the symbolic graph, at the call's sizes, equals the call's own."""
        shapes = self._shapes(self._unknowns)
        with _torch.clean_slate(), self._symbols.fake_mode():
            pairs = zip(shapes, request.example.tensors, strict=True)
            fakes = [torch.empty(s, dtype=x.dtype, device="cpu", requires_grad=x.requires_grad) for s, x in pairs]
        self.request = request.but(example=replace(request.example, tensors=fakes))
        symbolic, static = self.request.trace(), request.trace()
        at_hints = static.at(static.graph.symbols.hints if static.graph.symbols else None)
        if self.request.state.names != request.state.names or symbolic.at(self._symbols.hints).model != at_hints.model:
            raise CaptureError("the model does other work when its lengths are symbols")
        if self._ranks > 1:
            self.request = self.request.rewritten(self._with_own_rows(symbolic, bool(request.ragged)))

    def coarser(self) -> list[DimGroup] | None:
        """If the model has needed a size to be a multiple of something, the groups with that in their steps."""
        divisors = [self._symbols.divisor(unknown) for unknown in self._unknowns]
        if self._ranks > 1:
            divisors[0] = 1
        groups = [replace(x, step=x.step * divisor) for x, divisor in zip(self._groups, divisors, strict=True)]
        return groups if max(divisors) > 1 and all(x.size_in(self._example) >= 2 * x.step for x in groups) else None

    def holds_for(self, request: Request) -> bool:
        """Whether the trace holds for the call's shapes."""
        return self._sizes(request.shapes, request.counts) is not None

    def serves(self, request: Request) -> bool:
        """Whether the program, too, keeps to the cap at the call's shapes."""
        return self._fits(request.shapes, request.counts)

    def variant_for(self, request: Request, rank: int) -> Variant:
        """The program, at the sizes that a call has on one rank. The trace must hold for them."""
        sizes = self._sizes(request.shapes, request.counts)
        assert sizes and self._program
        lengths = sizes.lengths[rank if sizes.counts else 0]
        return Variant(self.traced, self._program, self._serial, lengths, self._planned, sizes.counts)

    def adopt(self, program: Program, planned: Lengths, serial: int) -> None:
        """Serve calls with this program from now on. Emitting it may have added guards, so old answers are dropped."""
        self._program, self._planned, self._serial = program, planned, serial
        self._sizes.cache_clear()
        self._fits.cache_clear()

    def lengths_to_plan(self, seen: Sequence[Shapes], request: Request) -> Iterator[Lengths]:
        """Lengths to plan for, the longest first. Primes keep the solver from splits that would work only by luck."""
        longest, least = (self._longest(each) for each in (seen, request.shapes))
        ahead = [[value * 5 // 4 for value in longest]] if self._program else []
        options = [self._primes(values, 1) for values in (*ahead, longest)]
        options += [self._primes(longest, -1), self._primes(least, 1), least]
        for values in dict.fromkeys(map(tuple, options)):
            own = max(2, -(-values[0] // self._ranks), *request.counts)
            if (lengths := self._admitted(values, own)) is not None:
                yield self._symbols.reserving(lengths)

    def _with_own_rows(self, traced: Traced, is_ragged: bool) -> Traced:
        batch, *others = self._unknowns
        first = len(traced.capture.names) - len(traced.inputs)
        ports = [port for port, index in enumerate(traced.used) if (index - first, 0) in self._groups[0].dims]
        lengths = [self._symbols.symbol(each) for each in others if is_ragged]
        graph, rows = with_own_rows(traced.graph, batch, self._ranks, ports, lengths, traced.returned)
        return replace(traced, graph=graph, own_rows=rows)

    def _shapes(self, values: Sequence[int]) -> list[list[int]]:
        """The call's shapes, if the symbols have these values."""
        shapes = list(map(list, self._example))
        for group, value in zip(self._groups, values, strict=True):
            for tensor, dim in group.dims:
                shapes[tensor][dim] = group.step * value
        return shapes

    def _values(self, shapes: Shapes) -> list[int] | None:
        """The symbols' values that give these shapes, if any do."""
        values = [group.size_in(shapes) // group.step for group in self._groups]
        return values if self._shapes(values) == list(map(list, shapes)) else None

    def _find_sizes(self, calls: Sequence[Shapes], counts: tuple[int, ...]) -> _Sizes | None:
        values = [found for found in map(self._values, calls) if found]
        if len(values) < len(calls):
            return None
        if (rows := self.traced.own_rows) is None:
            return _Sizes([only]) if (only := self._admitted(values[0], 0)) else None
        counts = counts or tuple((values[0][0] + rank) // self._ranks for rank in range(self._ranks))
        pairs = zip(values * (self._ranks // len(values)), counts, strict=True)
        found = [lengths for lengths in (self._admitted(*pair) for pair in pairs) if lengths]
        if len(found) < self._ranks or min(counts) < 1:
            return None
        pool = rows.whole, [each.unknowns | {rows.whole: each.unknowns[rows.own]} for each in found]
        found = [each.given({rows.first: first}) for each, first in zip(found, accumulate((0, *counts)), strict=False)]
        if rows.lengths:
            for lengths in found:
                lengths.pool = pool
        return _Sizes(found, counts)

    def _check_fit(self, calls: Sequence[Shapes], counts: tuple[int, ...]) -> bool:
        if self._program is None or (sizes := self._sizes(calls, counts)) is None:
            return False
        distinct = {tuple(each.unknowns.values()): each for each in sizes.lengths}.values()
        return all(fits(self._program, self._planned, self._symbols.reserving(each)) for each in distinct)

    def _longest(self, calls: Sequence[Shapes]) -> list[int]:
        found = [values for values in map(self._values, calls) if values and self._admitted(values, 0)]
        return [max(column) for column in zip(*found, strict=True)]

    def _admitted(self, values: Sequence[int], own: int) -> Lengths | None:
        """These values as lengths, if the guards hold. Without `own` rows, a rank has its share, rounded up."""
        lengths = self._symbols.lengths(zip(self._unknowns, values, strict=True))
        if rows := self.traced.own_rows:
            lengths = lengths.given({rows.own: own or -(-values[0] // self._ranks), rows.first: 0})
        return lengths if self._symbols.admits(lengths, is_final=not self._symbols.late) else None

    def _primes(self, values: Sequence[int], direction: int) -> list[int]:
        """The next distinct primes, up or down. Upwards, a length's is at least 11, as less divides many widths."""
        widths = {n for value in self.traced.graph.producer for n in value.type.shape if not is_symbolic(n) and n}
        found: list[int] = []

        def is_usable(value: int) -> bool:
            divides_a_width = direction > 0 and value < 11 and any(width % value == 0 for width in widths)
            return value not in found and sympy.isprime(value) and not divides_a_width

        for value, group in zip(values, self._groups, strict=True):
            if self._ranks > 1 and not found:  # the solver does not choose how the ranks' own rows split
                found.append(math.ceil(value / self._ranks) * self._ranks)
                continue
            if direction > 0:
                value = max(value, 3 if group.is_batch else 11)
            while value > 2 and not is_usable(value):
                value += direction
            found.append(value)
        return found
