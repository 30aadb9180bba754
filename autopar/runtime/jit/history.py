"""The shapes that one kind of call has had, and so which of its dims should be symbols."""

import math
from collections.abc import Sequence

from autopar.runtime.jit.dynamic_shapes import DimGroup, DynamicVariant, InputDim
from autopar.runtime.jit.request import Request, shapes_of
from autopar.runtime.local_batch import Shapes

MAX_SEEN = 64
PADDING = 8
"""Lengths that have all been multiples of at least this are taken to stay so, and can then be sharded."""


class ShapeHistory:
    """The shapes and dynamic-shape variants of one kind of call. The ranks keep equal ones, and so choose alike."""

    def __init__(self, ranks: int, serial: int, seen: Sequence[Shapes] = ()) -> None:
        self._ranks, self.serial, self.seen = ranks, serial, list(seen)
        self._variants: list[DynamicVariant] = []
        self.useless_traces = 0
        """How many symbolic traces have served one shape, or none."""
        self.allows_own_rows = ranks > 1
        """Until it has proved impossible for each rank to run a number of rows of its own."""

    @property
    def variants(self) -> list[DynamicVariant]:
        """Those that share the rows out furthest come first, and then the latest."""
        return sorted(self._variants, key=lambda variant: variant.row_sharing)[::-1]

    def note(self, calls: Sequence[Shapes]) -> None:
        self.seen = list(dict.fromkeys([*self.seen[-MAX_SEEN:], *calls]))

    def add(self, variant: DynamicVariant) -> None:
        if variant not in self._variants:
            self._variants = [*self._variants[-MAX_SEEN:], variant]
            if variant.is_useful:
                self.useless_traces -= 1

    def has_varying_rows(self, request: Request) -> bool:
        """Whether the batch's size has varied, and this call has a row for every rank."""
        batch = DimGroup(1, self._batch(request))
        if not batch.dims or len({batch.size_in(shapes) for shapes in self.seen}) == 1:
            return False
        return min(request.counts or [batch.size_in(request.shapes[0]) // self._ranks]) > 0

    def groups(self, request: Request, has_own_rows: bool, sharing: int = 1) -> list[DimGroup]:
        """The dims that get symbols. Without own rows, a batch that is a multiple of `sharing` is taken to stay so."""
        example, batch = shapes_of(request.example), self._batch(request) if has_own_rows else []
        groups = [DimGroup(1, batch)] if batch else []
        for sizes, dims in self._varying():
            group = DimGroup(self._padding(sizes), dims)
            size = group.size_in(example)
            if group.is_batch:
                step = group.step if min(sizes) > 16 * PADDING else sharing
                group = DimGroup(step if size % step == 0 and size >= 2 * step else 1, dims)
            if dims[0] not in batch and size >= 2 * group.step:  # PyTorch takes a symbolic size to be at least 2
                groups.append(group)
        return groups

    def _batch(self, request: Request) -> list[InputDim]:
        """The first dims that are the batch: under `batch="global"`, the most that have varied together."""
        if request.batch:
            return [(tensor, 0) for tensor, has in enumerate(request.batch.has_rows) if has]
        return max((dims for _, dims in self._varying() if dims[0][1] == 0), key=len, default=[])

    def _varying(self) -> list[tuple[tuple[int, ...], list[InputDim]]]:
        """The dims that have changed, by the sizes that they have had. First dims stay apart, and come first."""
        groups: dict[tuple[bool, tuple[int, ...]], list[InputDim]] = {}
        for tensor, shapes in enumerate(zip(*self.seen, strict=True)):
            for dim, sizes in enumerate(zip(*shapes, strict=True)):
                if len(set(sizes)) > 1:
                    groups.setdefault((dim > 0, sizes), []).append((tensor, dim))
        return [(sizes, dims) for (_, sizes), dims in sorted(groups.items(), key=lambda group: group[0][0])]

    def _padding(self, sizes: Sequence[int]) -> int:
        """The multiple that these sizes seem to be padded to, or 1."""
        step = math.gcd(*sizes, PADDING * self._ranks)
        return step if step >= PADDING else 1
