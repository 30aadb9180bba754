"""Calls that differ only in their lengths. From the second length on, one symbolic trace serves them all."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import sympy
import torch

from autopar import _torch
from autopar.analysis.lengths import graph_at, growth
from autopar.codegen.program import Program
from autopar.errors import CaptureError
from autopar.frontend.structure import Arguments
from autopar.ir.layout import Shape
from autopar.ir.sizes import Lengths, Symbols
from autopar.planning import Traced

Shapes = tuple[Shape, ...]
"""Of a call's tensors."""
Tracer = Callable[[Arguments], Traced]

MAX_TRACES = 4
"""A model that needs more symbolic traces than this gains nothing from them."""
MAX_SEEN = 64
PADDING = 8
"""Lengths that have all been multiples of at least this are taken to stay so, and can then be sharded."""


@dataclass(frozen=True)
class _Unknown:
    """These dims of these tensors are all `step` times the symbol."""

    symbol: int
    step: int
    places: Sequence[tuple[int, int]]


class Family:
    """One symbolic trace, and the latest program for it."""

    def __init__(self, seen: Sequence[Shapes], example: Arguments, ranks: int, trace: Tracer) -> None:
        self.symbols, self._example = Symbols(), shapes_of(example)
        self.program: Program | None = None
        self._planned, self.serial = self.symbols.hints, 0
        self.lengths, self.serves = functools.lru_cache(2**12)(self._lengths), functools.lru_cache(2**12)(self._serves)
        self._unknowns = []
        shapes = list(map(list, self._example))
        with self.symbols.active():
            for sizes, places in _varying(seen).items():
                step = _step(sizes, ranks)
                symbol = self.symbols.new(_size(self._example, places) // step)
                self._unknowns.append(_Unknown(symbol, step, places))
                for tensor, dim in places:
                    shapes[tensor][dim] = step * symbol
            with _torch.clean_slate(), _torch.fake_mode():
                pairs = zip(shapes, example.tensors, strict=True)
                fakes = [torch.empty(s, dtype=x.dtype, device="cpu", requires_grad=x.requires_grad) for s, x in pairs]
            self.traced = trace(replace(example, tensors=fakes))

    def adopt(self, program: Program, planned: Lengths, serial: int) -> None:
        """Emitting it may have added guards."""
        self.program, self._planned, self.serial = program, planned, serial
        self.lengths.cache_clear()
        self.serves.cache_clear()

    def _lengths(self, shapes: Shapes) -> Lengths | None:
        """None if the trace does not hold for these shapes."""
        values = [_size(shapes, each.places) // each.step for each in self._unknowns]
        wanted = list(map(list, self._example))
        for unknown, value in zip(self._unknowns, values, strict=True):
            for tensor, dim in unknown.places:
                wanted[tensor][dim] = unknown.step * value
        return self._admitted(values) if wanted == list(map(list, shapes)) else None

    def _serves(self, shapes: Shapes) -> bool:
        """Beyond the plan's lengths, all but the state is taken to grow as the fastest-growing tensor does."""
        if self.program is None or (lengths := self.lengths(shapes)) is None:
            return False
        predicted, factor = self.program.plan.predicted, growth(self.traced.graph, self._planned, lengths)
        state = predicted.memory.get("parameters", 0) + predicted.memory.get("optimizer", 0)
        return state + (predicted.peak_memory - state) * factor <= predicted.memory_cap

    def at(self, lengths: Lengths) -> Traced:
        traced, graph = self.traced, graph_at(self.traced.graph, lengths)
        model = replace(traced.model, fingerprint=graph.fingerprint)
        return replace(self.viewed(lengths), graph=graph, model=model)

    def viewed(self, lengths: Lengths) -> Traced:
        """With the inputs and the result of one call, and still the symbolic graph."""
        traced, result = self.traced, self.traced.capture.result
        capture = traced.capture.with_result(replace(result, references=tuple(map(lengths, result.references))))
        inputs = {name: replace(x, shape=tuple(map(lengths, x.shape))) for name, x in traced.inputs.items()}
        return replace(traced, capture=capture, inputs=inputs)

    def candidates(self, seen: Sequence[Shapes], needed: Sequence[Shapes]) -> Iterator[Lengths]:
        """Lengths to plan for, the longest first. Primes keep the solver from splits that would work only by luck."""
        longest, least = (self._longest(each) for each in (seen, needed))
        ahead = [[value * 5 // 4 for value in longest]] if self.program else []
        options = [*(_primes(values, 1) for values in (*ahead, longest)), _primes(longest, -1), _primes(least, 1)]
        for values in dict.fromkeys(map(tuple, (*options, least))):
            if (lengths := self._admitted(values)) is not None:
                yield lengths

    def _longest(self, calls: Sequence[Shapes]) -> list[int]:
        found = [lengths for lengths in map(self.lengths, calls) if lengths is not None]
        return [max(lengths(each.symbol) for lengths in found) for each in self._unknowns]

    def _admitted(self, values: Sequence[int]) -> Lengths | None:
        lengths = self.symbols.lengths(zip((each.symbol for each in self._unknowns), values, strict=True))
        return lengths if self.symbols.admits(lengths) else None


class History:
    """The shapes that one kind of call has had. The ranks keep equal histories, and so choose alike."""

    def __init__(self, ranks: int, serial: int) -> None:
        self.serial = serial
        self.seen: list[Shapes] = []
        self.families: list[Family] = []
        self._ranks, self._traces = ranks, 0

    def serving(self, calls: Sequence[Shapes]) -> Family | None:
        return next((family for family in reversed(self.families) if all(map(family.serves, calls))), None)

    def admitting(self, calls: Sequence[Shapes]) -> Family | None:
        found = (f for f in reversed(self.families) if all(f.lengths(shapes) is not None for shapes in calls))
        return next(found, None)

    def note(self, calls: Sequence[Shapes]) -> None:
        self.seen = list(dict.fromkeys([*self.seen[-MAX_SEEN:], *calls]))

    def is_worth_a_trace(self, shapes: Shapes) -> bool:
        varying = _varying(self.seen)
        are_long = all(_size(shapes, at) >= 2 * _step(sizes, self._ranks) for sizes, at in varying.items())
        return bool(varying) and are_long and self._traces < MAX_TRACES

    def traced(self, example: Arguments, concrete: Traced, trace: Tracer) -> Family:
        """A new family, which must agree with the `concrete` trace of the same example."""
        self._traces += 1
        family = Family(self.seen, example, self._ranks, trace)
        if family.at(family.symbols.hints).model != concrete.model:
            raise CaptureError("the model does other work when its lengths are symbols")
        family.traced = replace(family.traced, model=concrete.model)
        return family


def shapes_of(arguments: Arguments) -> Shapes:
    return tuple(tuple(tensor.shape) for tensor in arguments.tensors)


def _varying(seen: Sequence[Shapes]) -> dict[tuple[int, ...], list[tuple[int, int]]]:
    """The dims that have changed, grouped by the sizes that they have had. Dim 0 is the batch, and no length."""
    groups: dict[tuple[int, ...], list[tuple[int, int]]] = {}
    for tensor, shapes in enumerate(zip(*seen, strict=True)):
        for dim, sizes in enumerate(zip(*shapes, strict=True)):
            if dim and len(set(sizes)) > 1:
                groups.setdefault(sizes, []).append((tensor, dim))
    return groups


def _size(shapes: Shapes, places: Sequence[tuple[int, int]]) -> int:
    tensor, dim = places[0]
    return shapes[tensor][dim]


def _step(sizes: Sequence[int], ranks: int) -> int:
    step = math.gcd(*sizes, PADDING * ranks)
    return step if step >= PADDING else 1


def _primes(values: Sequence[int], direction: int) -> list[int]:
    """Distinct ones, from 11 up as smaller ones divide too many widths."""
    found: list[int] = []
    for value in values:
        value = max(value, 11) if direction > 0 else value
        while value > 2 and (value in found or not sympy.isprime(value)):
            value += direction
        found.append(value)
    return found
