"""Python loops over positions or chunks, which would make a graph grow with the length.

Such a function becomes one operator. It splits along the dims that independence.py proves it to keep apart, unless it
has a backward of its own. What is proved at one length holds at another only if no further code runs there,
and no other dims are named.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

import sympy
import torch
from torch import Tensor, nn

from autopar import _torch
from autopar.frontend.callers import FrameKey, FrameKeys, running
from autopar.frontend.data_dependent.independence import Follower, Mixes, Steps
from autopar.frontend.data_dependent.invocation import Outcome, keeping_nothing
from autopar.frontend.data_dependent.meter import Cost, Meter
from autopar.frontend.data_dependent.redirector import Missing
from autopar.frontend.gradients import runs_users_code
from autopar.frontend.hints import Answer, Escape
from autopar.frontend.origin import users_frame
from autopar.ir.layout import Shape

MAX_TURNS = 6
"""Shorter loops stay in the graph."""

Dims = tuple[int | None, ...]
"""Of each operand, and then of each result."""
Run = Callable[[Sequence[Tensor]], Outcome]
Site = tuple[CodeType, int, str]
"""An instruction that has run an operator, and the dims that it has named for it."""

_SLICES = (Tensor.__getitem__, Tensor.select, Tensor.narrow, torch.select, torch.narrow)
_SPLITS = (Tensor.unbind, Tensor.split, Tensor.chunk, torch.unbind, torch.split, torch.chunk)


class LoopFinder:
    """A loop is one instruction that keeps taking other slices of one activation, and comes to no new module."""

    def __init__(self, frame_keys: FrameKeys) -> None:
        self._frame_keys = frame_keys
        self._parts: dict[int, Tensor] = {}
        self._turns: dict[Hashable, tuple[set[FrameKey], set[str]]] = {}

    def see(self, func: Any, args: Any, result: Any, modules: int) -> list[FrameType] | None:
        """The frames from the loop's outwards, once it is long. `modules` counts those that have run so far."""
        if func in _SPLITS and len(result) > MAX_TURNS and not isinstance(args[0], nn.Parameter):
            self._parts.update((id(part), part) for part in result)
        is_slice = func in _SLICES and not isinstance(args[0], nn.Parameter)
        part = result if is_slice else next((x for x in args if id(x) in self._parts), None)
        if not isinstance(part, _torch.FakeTensor) or not part.is_floating_point() or not (frames := running()):
            return None
        key = (frames[0].f_code, frames[0].f_lasti, _torch.storage_id(part), modules)
        if key not in self._turns:
            self._turns[key] = {self._frame_keys[frame] for frame in frames}, set()
        first, offsets = self._turns[key]
        offsets.add(str(part.storage_offset()))
        return [frame for frame in frames if self._frame_keys.get(frame) in first] if len(offsets) > MAX_TURNS else None


@dataclass(frozen=True)
class Study:
    outcome: Outcome
    forward: Cost
    both: Cost
    """Of running it again and differentiating it."""
    splits: tuple[Dims, ...]
    sites: frozenset[Site]


class _Sites(_torch.TorchDispatchMode):
    """Notes which instructions of the model's code run operators."""

    def __init__(self) -> None:
        super().__init__()
        self._caller = users_frame()
        self.found: set[Site] = set()

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (frame := users_frame()) and frame is not self._caller:
            named = _torch.named_arguments(op, args, kwargs or {})
            dims = [item for name, item in named.items() if name.startswith("dim")]
            self.found.add((frame.f_code, frame.f_lasti, repr(dims)))
        return op(*args, **kwargs or {})


def study(run: Run, shapes: Sequence[Shape], dtypes: Sequence[torch.dtype], splits: tuple[Dims, ...] | None) -> Study:
    """It needs no memory for the true sizes. Unless the `splits` are known, they are searched for."""
    with Meter() as meter, Steps() as steps, _Sites() as sites, keeping_nothing():
        run(_empty(shapes, dtypes))
    with Meter() as both:
        outcome = run(_empty(shapes, dtypes))
        roots = [x for x in outcome.results if x.requires_grad]
        with torch.enable_grad():
            leaves = [x for x in outcome.leaves if x.requires_grad]
            _ = roots and torch.autograd.grad(roots, leaves, list(map(torch.empty_like, roots)), allow_unused=True)
    if splits is None and outcome.results and not (outcome.has_hooks or runs_users_code(outcome.results)):
        splits = _Search(run, shapes, dtypes, [tuple(x.shape) for x in outcome.results], steps).splits()
    return Study(outcome, meter.cost, both.cost, splits or (), frozenset(sites.found))


def stays_within(
    sites: frozenset[Site],
    has_hooks: bool,
    run: Run,
    shapes: Sequence[Shape],
    dtypes: Sequence[torch.dtype],
    answer: Answer,
) -> bool:
    """Whether a run at these shapes keeps to a study's `sites` and hooks, draws nothing, and gives this `answer`."""
    with contextlib.suppress(Exception, Missing, Escape), Meter() as meter, _Sites() as seen, keeping_nothing():
        outcome = run(_empty(shapes, dtypes))
        is_within = seen.found <= sites and outcome.has_hooks <= has_hooks
        return is_within and outcome.answer == answer and not meter.cost.is_random
    return False


def on_meta(run: Run, shapes: Sequence[Shape], dtypes: Sequence[torch.dtype]) -> list[Shape]:
    """The results' shapes."""
    with Meter():
        return [tuple(x.shape) for x in run(_empty(shapes, dtypes)).results]


class _Search:
    """Torch's own derivatives keep apart what forward does, so a proof of forward is one of backward too."""

    def __init__(
        self, run: Run, shapes: Sequence[Shape], dtypes: Sequence[torch.dtype], results: Sequence[Shape], steps: Steps
    ) -> None:
        self._run, self._shapes, self._dtypes, self._results, self._steps = run, shapes, dtypes, results, steps.steps
        sizes = steps.sizes.union(*shapes) - {0}
        self._prime: int = next(p for p in sympy.primerange(1000, 2000) if all(size % p for size in sizes))

    def splits(self) -> tuple[Dims, ...]:
        accepted: dict[int | None, Dims] = {}
        for dims in filter(None, map(self._proved, dict.fromkeys(self._candidates()))):
            accepted.setdefault(dims[len(self._shapes)], dims)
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

    def _proved(self, dims: Dims) -> Dims | None:
        """With the results' dims, if no operator mixes these, and Python does the same for many indices as for few."""
        size = next((shape[dim] for shape, dim in zip(self._shapes, dims, strict=True) if dim is not None), 0)
        with contextlib.suppress(Exception, Mixes):
            results = self._at(dims, self._prime, Follower(self._prime))
            pairs = list(zip(self._results, results, strict=True))
            found = [next(d for d in range(len(a)) if a[d] == size and _with(a, d, self._prime) == b) for a, b in pairs]
            if self._at(dims, 1, contextlib.nullcontext()) == [
                _with(a, d, 1) for a, d in zip(self._results, found, strict=True)
            ]:
                return (*dims, *found)
        return None

    def _at(self, dims: Dims, size: int, mode: contextlib.AbstractContextManager[Any]) -> list[Shape]:
        operands = _empty(
            [_with(shape, dim, size) for shape, dim in zip(self._shapes, dims, strict=True)], self._dtypes
        )
        with Meter(), Steps() as steps, mode, keeping_nothing():
            results = self._run(operands).results
        if steps.steps != self._steps:
            raise Mixes
        return [tuple(x.shape) for x in results]


def _with(shape: Shape, dim: int | None, size: int) -> Shape:
    return tuple(size if d == dim else other for d, other in enumerate(shape))


def _empty(shapes: Sequence[Shape], dtypes: Sequence[torch.dtype]) -> list[Tensor]:
    return [torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in zip(shapes, dtypes, strict=True)]
