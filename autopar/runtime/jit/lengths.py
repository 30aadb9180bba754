"""Calls that differ only in their shapes. From the second on, one symbolic trace serves them all."""

import contextlib
import functools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import sympy
import torch

from autopar import _torch
from autopar.codegen.program import Program
from autopar.errors import AutoparError, CaptureError, InfeasibleError, PlanError
from autopar.ir.graph import Graph
from autopar.ir.sizes import Lengths, Symbols, is_symbolic
from autopar.passes.own_rows import with_own_rows
from autopar.passes.traced import Traced
from autopar.runtime.jit.driver import Driver
from autopar.runtime.jit.request import Request, shapes_of
from autopar.runtime.local_batch import Shapes

log = logging.getLogger("autopar")

MAX_USELESS = 4
"""After this many symbolic traces that served one shape or none, a model gets no more."""
MAX_SEEN = 64
PADDING = 8
"""Lengths that have all been multiples of at least this are taken to stay so, and can then be sharded."""

Place = tuple[int, int]
"""One of a call's tensors, and one of its dims."""
Group = tuple[int, Sequence[Place]]
"""A step, and dims that all have the same multiple of it."""


@dataclass(frozen=True)
class _Unknown:
    """These dims are all `step` times the symbol."""

    symbol: int
    step: int
    places: Sequence[Place]

    @property
    def is_batch(self) -> bool:
        return self.places[0][1] == 0


@dataclass(frozen=True)
class Member:
    """What a family's program needs to run one call."""

    lengths: Sequence[Lengths]
    """Of each rank, or one for all."""
    counts: tuple[int, ...] = ()
    """Of each rank's rows, if it runs on its own."""


class Family:
    """One symbolic trace, and the latest program for it."""

    def __init__(self, groups: Sequence[Group], request: Request, ranks: int) -> None:
        """Each group gets a symbol. Several `ranks` share out the first's rows."""
        self.symbols, self._example, self.ranks = Symbols(), shapes_of(request.example), ranks
        self.program: Program | None = None
        self.planned, self.serial = self.symbols.hints, 0
        self._members, self._serves = (functools.lru_cache(2**12)(each) for each in (self._member, self._fits))
        self.unknowns = [_Unknown(self.symbols.new(_size(self._example, at) // step), step, at) for step, at in groups]

    def trace(self, request: Request) -> None:
        shapes = self._shapes([each.symbol for each in self.unknowns])
        with _torch.clean_slate(), self.symbols.fake_mode():
            pairs = zip(shapes, request.example.tensors, strict=True)
            fakes = [torch.empty(s, dtype=x.dtype, device="cpu", requires_grad=x.requires_grad) for s, x in pairs]
        self.request = request.but(example=replace(request.example, tensors=fakes))
        self.traced, plain = self.request.trace(), request.trace()
        at_hints = plain.at(plain.graph.symbols.hints if plain.graph.symbols else None)
        if (
            self.request.state.names != request.state.names
            or self.traced.at(self.symbols.hints).model != at_hints.model
        ):
            raise CaptureError("the model does other work when its lengths are symbols")
        if self.ranks > 1:
            self.traced = self._with_own_rows(bool(request.ragged))

    def coarser(self) -> list[Group] | None:
        """If the model has needed a size to be a multiple of something, the groups with that in their steps."""
        divisors = [
            1 if self.ranks > 1 and i == 0 else self.symbols.divisor(x.symbol) for i, x in enumerate(self.unknowns)
        ]
        groups = [(x.step * divisor, x.places) for x, divisor in zip(self.unknowns, divisors, strict=True)]
        return (
            groups if max(divisors) > 1 and all(_size(self._example, at) >= 2 * step for step, at in groups) else None
        )

    @property
    def is_useful(self) -> bool:
        return any(is_symbolic(size) for value in self.traced.graph.producer for size in value.type.shape)

    def member(self, request: Request) -> Member | None:
        """None if the trace does not hold for the call's shapes."""
        return self._members(request.shapes, request.counts)  # type: ignore[return-value]

    def serves(self, request: Request) -> bool:
        return bool(self._serves(request.shapes, request.counts))

    def adopt(self, program: Program, planned: Lengths, serial: int) -> None:
        """Serve calls with this program from now on. Emitting it may have added guards, so old answers are dropped."""
        self.program, self.planned, self.serial = program, planned, serial
        self._members.cache_clear()
        self._serves.cache_clear()

    def candidates(self, seen: Sequence[Shapes], request: Request) -> Iterator[Lengths]:
        """Lengths to plan for, the longest first. Primes keep the solver from splits that would work only by luck."""
        longest, least = (self._longest(each) for each in (seen, request.shapes))
        ahead = [[value * 5 // 4 for value in longest]] if self.program else []
        options = [self._primes(values, 1) for values in (*ahead, longest)]
        options += [self._primes(longest, -1), self._primes(least, 1), least]
        for values in dict.fromkeys(map(tuple, options)):
            own = max(2, -(-values[0] // self.ranks), *request.counts)
            if (lengths := self._admitted(values, own)) is not None:
                yield self.symbols.reserving(lengths)

    def _with_own_rows(self, is_ragged: bool) -> Traced:
        traced, (batch, *others) = self.traced, self.unknowns
        first = len(traced.capture.names) - len(traced.inputs)
        ports = [port for port, index in enumerate(traced.used) if (index - first, 0) in batch.places]
        lengths = [self.symbols.symbol(each.symbol) for each in others if is_ragged]
        graph, rows = with_own_rows(traced.graph, batch.symbol, self.ranks, ports, lengths, traced.returned)
        return replace(traced, graph=graph, own_rows=rows)

    def _shapes(self, values: Sequence[int]) -> list[list[int]]:
        shapes = list(map(list, self._example))
        for unknown, value in zip(self.unknowns, values, strict=True):
            for tensor, dim in unknown.places:
                shapes[tensor][dim] = unknown.step * value
        return shapes

    def _values(self, shapes: Shapes) -> list[int] | None:
        values = [_size(shapes, each.places) // each.step for each in self.unknowns]
        return values if self._shapes(values) == list(map(list, shapes)) else None

    def _member(self, calls: Sequence[Shapes], counts: tuple[int, ...]) -> Member | None:
        values = [found for found in map(self._values, calls) if found]
        if len(values) < len(calls):
            return None
        if (rows := self.traced.own_rows) is None:
            return Member([only]) if (only := self._admitted(values[0], 0)) else None
        counts = counts or tuple((values[0][0] + rank) // self.ranks for rank in range(self.ranks))
        pairs = zip(values * (self.ranks // len(values)), counts, strict=True)
        found = [lengths for lengths in (self._admitted(*pair) for pair in pairs) if lengths]
        if len(found) < self.ranks or min(counts) < 1:
            return None
        pool = rows.whole, [each.unknowns | {rows.whole: each.unknowns[rows.own]} for each in found]
        found = [each.given({}) for each in found]
        for lengths in found if rows.lengths else ():
            lengths.pool = pool
        return Member(found, counts)

    def _fits(self, calls: Sequence[Shapes], counts: tuple[int, ...]) -> bool:
        if self.program is None or (member := self._members(calls, counts)) is None:
            return False
        distinct = {tuple(each.unknowns.values()): each for each in member.lengths}.values()  # type: ignore[union-attr]
        return all(fits(self.program, self.planned, self.symbols.reserving(each)) for each in distinct)

    def _longest(self, calls: Sequence[Shapes]) -> list[int]:
        found = [values for values in map(self._values, calls) if values and self._admitted(values, 0)]
        return [max(column) for column in zip(*found, strict=True)]

    def _admitted(self, values: Sequence[int], own: int) -> Lengths | None:
        """Without `own` rows, as if the ranks had as many as they can."""
        lengths = self.symbols.lengths(zip((each.symbol for each in self.unknowns), values, strict=True))
        if rows := self.traced.own_rows:
            lengths = lengths.given({rows.own: own or -(-values[0] // self.ranks)})
        return lengths if self.symbols.admits(lengths, is_final=not self.symbols.late) else None

    def _primes(self, values: Sequence[int], direction: int) -> list[int]:
        """Distinct ones. A length's is at least 11, as less divides too many widths. A batch's divides none."""
        widths = {n for value in self.traced.graph.producer for n in value.type.shape if not is_symbolic(n) and n}
        found: list[int] = []
        for value, unknown in zip(values, self.unknowns, strict=True):
            if unknown is self.unknowns[0] and self.ranks > 1:  # the solver does not choose how rows split
                found.append(-(-value // self.ranks) * self.ranks)
                continue
            value = max(value, 3 if unknown.is_batch else 11) if direction > 0 else value
            while value > 2 and (value in found or not sympy.isprime(value) or _divides_any(value, widths, direction)):
                value += direction
            found.append(value)
        return found


class History:
    """The shapes that one kind of call has had. The ranks keep equal histories, and so choose alike."""

    def __init__(self, ranks: int, serial: int, seen: Sequence[Shapes] = ()) -> None:
        self.serial, self.seen = serial, list(seen)
        self._families: list[Family] = []
        self._ranks, self._useless, self._tries_own_rows = ranks, 0, ranks > 1

    @property
    def families(self) -> list[Family]:
        """Those that share the rows out furthest come first, and then the latest."""
        return sorted(self._families, key=lambda family: family.ranks * _batch_step(family.unknowns))[::-1]

    def note(self, calls: Sequence[Shapes]) -> None:
        self.seen = list(dict.fromkeys([*self.seen[-MAX_SEEN:], *calls]))

    def extend(
        self, request: Request, driver: Driver, serials: Iterator[int], suits: Callable[[Family], bool]
    ) -> Family:
        """On all ranks together: a family with a program that serves the request. Raises AutoparError."""
        if known := next((each for each in self.families if each.member(request) and suits(each)), None):
            return self._compiled(known, request, driver, serials)
        if request.ragged:
            return self._compiled(self._traced(request, driver, self._ranks), request, driver, serials)
        sharing = driver.planner.ranks_by_rows()
        if self._tries_own_rows and sharing == self._ranks and self._has_rows_for_all(request):
            try:
                return self._compiled(self._traced(request, driver, sharing), request, driver, serials)
            except AutoparError as error:
                log.info("the ranks cannot each run a number of rows of their own: %s", error)
                self._tries_own_rows = False
        return self._compiled(self._traced(request, driver, 1, sharing), request, driver, serials)

    def _has_rows_for_all(self, request: Request) -> bool:
        places = self._batch(request)
        if not places or len({_size(shapes, places) for shapes in self.seen}) == 1:
            return False
        return min(request.counts or [_size(request.shapes[0], places) // self._ranks]) > 0

    def _batch(self, request: Request) -> list[Place]:
        """The first dims that are the batch: under `batch="global"`, the most that have varied together."""
        if request.batch:
            return [(tensor, 0) for tensor, has in enumerate(request.batch.has_rows) if has]
        return max((at for _, at in _varying(self.seen) if at[0][1] == 0), key=len, default=[])

    def _traced(self, request: Request, driver: Driver, ranks: int, sharing: int = 1) -> Family:
        """With one of the `ranks`, the batch is a multiple of `sharing` if it is so now."""
        example, batch = shapes_of(request.example), self._batch(request) if ranks > 1 else []
        groups: list[Group] = [(1, batch)] if batch else []
        for sizes, places in (group for group in _varying(self.seen) if group[1][0] not in batch):
            size = _size(example, places)
            step = _step(sizes, self._ranks) if places[0][1] or min(sizes) > 16 * PADDING else sharing
            step = step if places[0][1] or (size % step == 0 and size >= 2 * step) else 1
            groups += [(step, places)] * (size >= 2 * step)
        if not groups or (self._useless >= MAX_USELESS and not request.ragged):
            raise CaptureError("symbols would gain nothing")
        self._useless += 1
        with driver.planner.world.all_or_none(), as_capture_error():
            family = _traced_family(groups, request, ranks)
        if family.member(request) is None:
            raise CaptureError("the model does other work at some of these lengths")
        return family

    def _compiled(self, family: Family, request: Request, driver: Driver, serials: Iterator[int]) -> Family:
        failure: AutoparError = PlanError("no plan holds for all of these lengths")
        for lengths in family.candidates(self.seen, request):
            try:
                with as_capture_error():
                    family.adopt(driver.compile(family.request, family.traced, lengths), lengths, next(serials))
            except InfeasibleError as error:
                failure = error
                continue
            if family not in self._families:
                self._families = [*self._families[-MAX_SEEN:], family]
                self._useless -= family.is_useful
            if all(driver.planner.world.gather(family.serves(request))):
                return family
        raise failure


def _traced_family(groups: Sequence[Group], request: Request, ranks: int) -> Family:
    """`x.view(-1, 4)` of n elements leaves sizes such as n // (n // 4), which a symbol for n / 4 avoids."""
    family = Family(groups, request, ranks)
    try:
        family.trace(request)
    except Exception:
        if family.coarser() is None:
            raise
    if coarser := family.coarser():
        (family := Family(coarser, request, ranks)).trace(request)
    return family


def fits(program: Program, planned: Lengths, lengths: Lengths) -> bool:
    """Beyond the plan's lengths, all but the state is taken to grow as the fastest-growing tensor does."""
    if all(value <= planned.unknowns.get(symbol, value) for symbol, value in lengths.unknowns.items()):
        return True
    complete = planned.given(lengths.unknowns)
    predicted, factor = program.plan.predicted, _growth(program.schedule.graph, planned, complete)
    state = predicted.memory.get("parameters", 0) + predicted.memory.get("optimizer", 0)
    return state + (predicted.peak_memory - state) * factor <= predicted.memory_cap


@contextlib.contextmanager
def as_capture_error() -> Iterator[None]:
    """Any code may balk at a symbolic size, and in any way. That only means that the sizes must stay numbers."""
    try:
        yield
    except (AutoparError, torch.distributed.DistError):
        raise
    except Exception as error:
        raise CaptureError(f"the lengths cannot be symbols ({type(error).__name__}: {error})") from error


def _growth(graph: Graph, before: Lengths, after: Lengths) -> float:
    """The most that any tensor grows by."""
    return max(type.at(after).nbytes / max(1, type.at(before).nbytes) for type in graph.types)


def _varying(seen: Sequence[Shapes]) -> list[tuple[tuple[int, ...], list[Place]]]:
    """The dims that have changed, grouped by the sizes that they have had. First dims stay apart, and come first."""
    groups: dict[tuple[bool, tuple[int, ...]], list[Place]] = {}
    for tensor, shapes in enumerate(zip(*seen, strict=True)):
        for dim, sizes in enumerate(zip(*shapes, strict=True)):
            if len(set(sizes)) > 1:
                groups.setdefault((dim > 0, sizes), []).append((tensor, dim))
    return [(sizes, places) for (_, sizes), places in sorted(groups.items(), key=lambda group: group[0][0])]


def _size(shapes: Shapes, places: Sequence[Place]) -> int:
    tensor, dim = places[0]
    return shapes[tensor][dim]


def _step(sizes: Sequence[int], ranks: int) -> int:
    step = math.gcd(*sizes, PADDING * ranks)
    return step if step >= PADDING else 1


def _batch_step(unknowns: Sequence[_Unknown]) -> int:
    return max((each.step for each in unknowns if each.is_batch), default=1)


def _divides_any(prime: int, widths: set[int], direction: int) -> bool:
    return direction > 0 and prime < 11 and any(width % prime == 0 for width in widths)
