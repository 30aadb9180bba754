"""Calls that differ only in their lengths. From the second length on, one symbolic trace serves them all."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import sympy
import torch

from autopar import _torch
from autopar.codegen.program import Program
from autopar.errors import AutoparError, CaptureError, InfeasibleError, PlanError
from autopar.ir.graph import Graph
from autopar.ir.sizes import Lengths, Symbols
from autopar.planning.tracing import Traced
from autopar.runtime.jit.driver import Driver
from autopar.runtime.jit.request import Request, shapes_of
from autopar.runtime.local_batch import Shapes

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

    def __init__(self, seen: Sequence[Shapes], request: Request, ranks: int) -> None:
        """Each group of dims that has varied together among the `seen` shapes gets a symbol."""
        self.symbols, self._example = Symbols(), shapes_of(request.example)
        self.program: Program | None = None
        self._planned, self.serial = self.symbols.hints, 0
        self.lengths, self.serves = functools.lru_cache(2**12)(self._lengths), functools.lru_cache(2**12)(self._serves)
        self._unknowns = []
        shapes = list(map(list, self._example))
        for sizes, places in _varying(seen).items():
            step = _step(sizes, ranks)
            symbol = self.symbols.new(_size(self._example, places) // step)
            self._unknowns.append(_Unknown(symbol, step, places))
            for tensor, dim in places:
                shapes[tensor][dim] = step * symbol
        with _torch.clean_slate(), self.symbols.fake_mode():
            pairs = zip(shapes, request.example.tensors, strict=True)
            fakes = [torch.empty(s, dtype=x.dtype, device="cpu", requires_grad=x.requires_grad) for s, x in pairs]
        self.request = replace(request, example=replace(request.example, tensors=fakes))
        self.traced = self.request.trace()
        is_alike = self.request.state.names == request.state.names
        if not is_alike or self.traced.at(self.symbols.hints).model != request.trace().model:
            raise CaptureError("the model does other work when its lengths are symbols")

    def adopt(self, program: Program, planned: Lengths, serial: int) -> None:
        """Serve calls with this program from now on. Emitting it may have added guards, so old answers are dropped."""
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
        predicted, factor = self.program.plan.predicted, _growth(self.traced.graph, self._planned, lengths)
        state = predicted.memory.get("parameters", 0) + predicted.memory.get("optimizer", 0)
        return state + (predicted.peak_memory - state) * factor <= predicted.memory_cap

    def viewed(self, lengths: Lengths) -> Traced:
        """The trace, with the sizes in the model's result filled in for one call."""
        capture = self.traced.capture
        result = replace(capture.result, references=tuple(map(lengths, capture.result.references)))
        return replace(self.traced, capture=capture.with_result(result))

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

    def extend(self, request: Request, driver: Driver, serials: Iterator[int]) -> Family:
        """On all ranks together: a family with a program that serves the request. Raises AutoparError."""
        if (family := self.admitting(request.shapes)) is None:
            self._traces += 1
            with driver.planner.world.all_or_none(), _as_capture_error():
                family = Family(self.seen, request, self._ranks)
        if None in map(family.lengths, request.shapes):
            raise CaptureError("the model does other work at some of these lengths")
        failure: AutoparError = PlanError("no plan holds for all of these lengths")
        for lengths in family.candidates(self.seen, request.shapes):
            try:
                with _as_capture_error():
                    family.adopt(driver.compile(family.request, lengths), lengths, next(serials))
            except InfeasibleError as error:
                failure = error
                continue
            self.families += [family] * (family not in self.families)
            if all(driver.planner.world.gather(all(map(family.serves, request.shapes)))):
                return family
        raise failure


@contextlib.contextmanager
def _as_capture_error() -> Iterator[None]:
    """Any code may balk at a symbolic size, and in any way. That only means that the lengths must stay numbers."""
    try:
        yield
    except (AutoparError, torch.distributed.DistError):
        raise
    except Exception as error:
        raise CaptureError(f"the lengths cannot be symbols ({type(error).__name__}: {error})") from error


def _growth(graph: Graph, before: Lengths, after: Lengths) -> float:
    """The most that any tensor grows by."""
    types = {use.type for node in graph.nodes for use in node.uses} | {value.type for value in graph.producer}
    return max(type.at(after).nbytes / max(1, type.at(before).nbytes) for type in types)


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
