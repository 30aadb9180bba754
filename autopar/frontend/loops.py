"""Python loops over positions or chunks, which would make a graph grow with the length.

Such a function becomes one operator. How that splits is found by trying: a dim splits if parts of the operands give the
same parts of the results, and NaNs in one part reach no other.
"""

import contextlib
import math
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from autopar import _torch
from autopar.frontend.callers import running
from autopar.frontend.invocation import Outcome, keeping_nothing
from autopar.frontend.meter import Cost, Meter
from autopar.ir.layout import Shape

MAX_TURNS = 6
"""Shorter loops stay in the graph."""
SMALL = 4
MAX_TRIAL_BYTES = 2**31

Dims = tuple[int | None, ...]
"""Of each operand, and then of each result."""
Run = Callable[[Sequence[Tensor]], Outcome]

_SLICES = (Tensor.__getitem__, Tensor.select, Tensor.narrow, torch.select, torch.narrow)
_SPLITS = (Tensor.unbind, Tensor.split, Tensor.chunk, torch.unbind, torch.split, torch.chunk)


class LoopFinder:
    """A loop is one instruction that keeps taking other slices of one activation, and comes to no new module."""

    def __init__(self) -> None:
        self._parts: dict[int, Tensor] = {}
        self._turns: dict[Hashable, tuple[list[FrameType], set[str]]] = {}

    def see(self, func: Any, args: Any, result: Any, modules: int) -> list[FrameType] | None:
        """The frames from the loop's outwards, once it is long. `modules` counts those that have run so far."""
        if func in _SPLITS and len(result) > MAX_TURNS and not isinstance(args[0], nn.Parameter):
            self._parts.update((id(part), part) for part in result)
        is_slice = func in _SLICES and not isinstance(args[0], nn.Parameter)
        part = result if is_slice else next((x for x in args if id(x) in self._parts), None)
        if not isinstance(part, _torch.FakeTensor) or not part.is_floating_point() or not (frames := running()):
            return None
        key = (frames[0].f_code, frames[0].f_lasti, _torch.storage_id(part), modules)
        first, offsets = self._turns.setdefault(key, (frames, set()))
        offsets.add(str(part.storage_offset()))
        return [frame for frame in frames if frame in first] if len(offsets) > MAX_TURNS else None


@dataclass(frozen=True)
class Study:
    outcome: Outcome
    forward: Cost
    both: Cost
    """Of running it again and differentiating it."""
    splits: tuple[Dims, ...]


def study(run: Run, shapes: Sequence[Shape], dtypes: Sequence[torch.dtype], splits: tuple[Dims, ...] | None) -> Study:
    """It needs no memory for the true sizes. Unless the `splits` are known, they are tried out."""
    with Meter() as meter, keeping_nothing():
        run(_empty(shapes, dtypes))
    with Meter() as both:
        outcome = run(_empty(shapes, dtypes))
        roots = [x for x in outcome.results if x.requires_grad]
        with torch.enable_grad():
            leaves = [x for x in outcome.leaves if x.requires_grad]
            _ = roots and torch.autograd.grad(roots, leaves, list(map(torch.empty_like, roots)), allow_unused=True)
    trial = _Trial(run, shapes, dtypes, [tuple(x.shape) for x in outcome.results], meter.cost)
    return Study(outcome, meter.cost, both.cost, trial.splits() if splits is None and outcome.results else splits or ())


def on_meta(run: Run, shapes: Sequence[Shape], dtypes: Sequence[torch.dtype]) -> list[Shape]:
    """The results' shapes."""
    with Meter():
        return [tuple(x.shape) for x in run(_empty(shapes, dtypes)).results]


class _Trial:
    def __init__(
        self, run: Run, shapes: Sequence[Shape], dtypes: Sequence[torch.dtype], results: Sequence[Shape], cost: Cost
    ) -> None:
        self._run, self._shapes, self._dtypes, self._results, self._cost = run, shapes, dtypes, results, cost

    def splits(self) -> tuple[Dims, ...]:
        found = [dims for dims in map(self._followed, dict.fromkeys(self._candidates())) if dims]
        free = {(index, dim) for dims in found for index, dim in enumerate(dims[: len(self._shapes)])}
        longest = max(size for shape in self._results for size in (*shape, 1))
        kept = {longest, *self._results[0]} - {self._shapes[i][dim] for i, dim in free if dim is not None}
        accepted: dict[int | None, Dims] = {}
        for dims in found:
            if dims[len(self._shapes)] not in accepted and self._is_independent(dims, free, kept):
                accepted[dims[len(self._shapes)]] = dims
        return tuple(accepted.values())

    def _candidates(self) -> Iterator[Dims]:
        """For each dim of the first result, the dims of the operands that have its size."""
        shape = self._results[0]
        for dim, size in enumerate(shape):
            rank = shape[:dim].count(size)  # among equal sizes, order tells them apart
            places = [[d for d, other in enumerate(each) if other == size] for each in self._shapes]
            for least in (1, 2, 3) if size > 1 else ():
                pairs = zip(places, self._shapes, strict=True)
                yield tuple(at[min(rank, len(at) - 1)] if at and len(each) >= least else None for at, each in pairs)

    def _followed(self, dims: Dims) -> Dims | None:
        """With the results' dims, if a part of the true sizes takes the same steps, and shortens each result alike."""
        size = next((shape[dim] for shape, dim in zip(self._shapes, dims, strict=True) if dim is not None), 0)
        with contextlib.suppress(Exception), Meter() as meter:
            shapes = [_with(shape, dim, 2 * size) for shape, dim in zip(self._shapes, dims, strict=True)]
            limited = _Limited(self._cost.kernels * 5 // 4, meter)
            with limited:
                results = [tuple(x.shape) for x in self._run(_empty(shapes, self._dtypes)).results]
            pairs = zip(self._results, results, strict=True)
            found = [next(d for d in range(len(a)) if a[d] == size and _with(a, d, 2 * size) == b) for a, b in pairs]
            return (*dims, *found)
        return None

    def _is_independent(self, dims: Dims, free: set[tuple[int, int | None]], kept: set[int]) -> bool:
        """On small tensors. Dims that the loop may run along keep their sizes."""
        own = set(enumerate(dims))

        def shrunk(few: Container[tuple[int, int | None]], shrinks_others: bool) -> list[Shape]:
            def size(place: tuple[int, int], n: int) -> int:
                is_other = shrinks_others and (place in free or n not in kept)
                return min(n, 3) if place in few else min(n, SMALL) if is_other else n

            return [tuple(size((i, d), n) for d, n in enumerate(shape)) for i, shape in enumerate(self._shapes)]

        first = {(i, d) for i, d in free if d == 0 and self._shapes[i][0] == self._results[0][0]}
        for shapes in (shrunk(first, True), shrunk(free, False), shrunk(own | first, False)):
            share = sum(map(math.prod, shapes)) / sum(map(math.prod, self._shapes))
            with contextlib.suppress(Exception):
                if self._cost.peak * share <= MAX_TRIAL_BYTES:
                    whole = self._values(operands := _random(shapes, self._dtypes))
                    break
        else:
            return False
        with contextlib.suppress(Exception):
            return self._parts_agree(dims, operands, whole)
        return False

    def _parts_agree(self, dims: Dims, operands: list[Tensor], whole: list[Tensor]) -> bool:
        def part(tensors: Sequence[Tensor], at: Dims, which: int) -> list[Tensor]:
            return [x if d is None else x.tensor_split([1], d)[which] for x, d in zip(tensors, at, strict=True)]

        before, after = dims[: len(operands)], dims[len(operands) :]
        for which in (0, 1):
            wanted, poisoned = part(whole, after, which), [x.clone() for x in operands]
            for x, dim in zip(part(poisoned, before, 1 - which), before, strict=True):
                _ = dim is not None and x.is_floating_point() and x.fill_(math.nan)
            for found in (self._values(part(operands, before, which)), part(self._values(poisoned), after, which)):
                if not all(map(_is_close, found, wanted)):
                    return False
        return True

    def _values(self, operands: Sequence[Tensor]) -> list[Tensor]:
        with keeping_nothing():
            return [x.detach() for x in self._run(operands).results]


class _Limited(_torch.TorchDispatchMode):
    """A dim that the loop runs along takes more steps when it is longer."""

    def __init__(self, kernels: int, meter: Meter) -> None:
        super().__init__()
        self._kernels, self._meter = kernels, meter

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._meter.cost.kernels > self._kernels:
            raise OverflowError
        return op(*args, **kwargs or {})


def _is_close(found: Tensor, wanted: Tensor) -> bool:
    tolerance = 0.05 if found.dtype.itemsize == 2 else 1e-3
    return found.shape == wanted.shape and bool(
        (found.double() - wanted.double()).norm() < tolerance * wanted.double().norm()
    )


def _with(shape: Shape, dim: int | None, size: int) -> Shape:
    return tuple(size if d == dim else other for d, other in enumerate(shape))


def _empty(shapes: Sequence[Shape], dtypes: Sequence[torch.dtype]) -> list[Tensor]:
    return [torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in zip(shapes, dtypes, strict=True)]


def _random(shapes: Sequence[Shape], dtypes: Sequence[torch.dtype]) -> list[Tensor]:
    """Small and positive, so that roots are real and a long recurrence stays finite."""
    generator = torch.Generator().manual_seed(0)
    draws = (torch.rand(shape, generator=generator, device="cpu") for shape in shapes)
    return [
        (x / 64 if dtype.is_floating_point else x.round()).to(dtype) for x, dtype in zip(draws, dtypes, strict=True)
    ]
