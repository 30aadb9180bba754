"""How a tensor is spread over a mesh: one placement for each axis.

A shard owns one *digit* of a dim's index. `Shard(dim, outer)` on an axis of size n reads the dim as
(outer, n, rest) and gives device i the slice [:, i, :]. With outer = 1 that is the usual run of rows; with
outer = 3 it splits a fused (3, heads, d) dim by head. Digits are defined on the whole tensor, so several
axes may shard one dim as long as their digits do not overlap, and each can change without the others.

An axis that does not divide a dim splits it as `torch.chunk` does. Only stored parameters are laid out so.
"""

import math
import re
from dataclasses import dataclass
from itertools import pairwise, product

from torch import Tensor

from autopar.ir.mesh import Mesh
from autopar.ir.sizes import is_symbolic, settled

Shape = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Replicate:
    """Every device on the axis holds the same values."""

    def __str__(self) -> str:
        return "R"


@dataclass(frozen=True, slots=True)
class Shard:
    dim: int
    outer: int = 1

    def __post_init__(self) -> None:
        if type(self.outer) is not int:
            object.__setattr__(self, "outer", settled(self.outer))

    def __str__(self) -> str:
        return f"S{self.dim}" if self.outer == 1 else f"S{self.dim}/{self.outer}"


@dataclass(frozen=True, slots=True)
class Partial:
    """The tensor is the sum, max or min of what the devices on the axis hold."""

    op: str = "sum"
    keeps_nan: bool = True
    """False if a max or min may ignore a device's NaN, as the collectives' own do."""

    def __str__(self) -> str:
        return "P" if self.op == "sum" else f"P{self.op}"


@dataclass(frozen=True, slots=True)
class OnStage:
    """Along a pipeline's axis: one stage holds the tensor, and the others nothing. Only stored tensors lie so."""

    stage: int

    def __str__(self) -> str:
        return f"@{self.stage}"


@dataclass(frozen=True)
class Window:
    """In a chunk loop, whose turns are the last mesh axis: the run of coordinates that one turn covers."""

    start: Tensor | int
    width: int


Placement = Replicate | Shard | Partial | OnStage
Layout = tuple[Placement, ...]
Cut = int | Shard | None
"""How an axis stores a parameter: in one run of this dim, by an inner digit of a dim of its own, or whole."""
Box = tuple[slice, ...]

R = Replicate()
P = Partial()


def replicated(mesh: Mesh) -> Layout:
    return (R,) * len(mesh)


def with_placement(layout: Layout, axis: int, placement: Placement) -> Layout:
    return (*layout[:axis], placement, *layout[axis + 1 :])


def digits(layout: Layout, mesh: Mesh, dim: int) -> list[tuple[int, int, int]]:
    """The (outer, size, axis) of each shard of `dim`, most significant first."""
    return sorted((p.outer, mesh[axis], axis) for axis, p in enumerate(layout) if isinstance(p, Shard) and p.dim == dim)


def is_valid(layout: Layout, shape: Shape, mesh: Mesh) -> bool:
    if len({p.op for p in layout if isinstance(p, Partial)}) > 1:
        return False
    for dim in {p.dim for p in layout if isinstance(p, Shard)}:
        found = digits(layout, mesh, dim)
        if dim >= len(shape) or any(inner % (outer * size) for (outer, size, _), (inner, _, _) in pairwise(found)):
            return False
        outer, size, _ = found[-1]
        if shape[dim] % (outer * size) and outer > 1:
            return False
    return True


def is_uneven(placement: Placement, shape: Shape, size: int) -> bool:
    return isinstance(placement, Shard) and shape[placement.dim] % size != 0


def is_even(layout: Layout, shape: Shape, mesh: Mesh) -> bool:
    """Whether all devices hold parts of one shape."""
    if layout and isinstance(layout[0], OnStage):
        return False
    return local_shape(shape, layout, mesh) == local_shape(shape, layout, mesh, tuple(size - 1 for size in mesh))


def local_shape(shape: Shape, layout: Layout, mesh: Mesh, coordinate: Mesh | None = None) -> Shape:
    """The shape on the device at `coordinate`; by default on the first, whose shards are the largest."""
    if coordinate and layout and isinstance(layout[0], OnStage) and layout[0].stage != coordinate[0]:
        return (0, *shape[1:])
    local = list(shape)
    for axis, placement in enumerate(layout):
        if isinstance(placement, Shard):
            whole = local[placement.dim]
            if is_symbolic(whole):  # only parameters are split unevenly
                local[placement.dim] = settled(whole // mesh[axis])
                continue
            chunk = -(-whole // mesh[axis])
            local[placement.dim] = max(0, min(chunk, whole - chunk * (coordinate[axis] if coordinate else 0)))
    return tuple(local)


def local_outer(shard: Shard, layout: Layout, mesh: Mesh) -> int:
    """`shard.outer` as counted on one device, where the digits that `layout` shards are gone."""
    return shard.outer // math.prod(size for outer, size, _ in digits(layout, mesh, shard.dim) if outer < shard.outer)


def stored(dims: tuple[Cut, ...], mesh: Mesh) -> Layout:
    """The layout of a DTensor that each axis shards on its entry of `dims`: outer axes take the leading digits."""
    return tuple(
        Shard(dim, math.prod(mesh[a] for a in range(axis) if dims[a] == dim)) if isinstance(dim, int) else dim or R
        for axis, dim in enumerate(dims)
    )


def by_rows(mesh: Mesh) -> Layout:
    """The layout in which each device holds a run of rows, in the order of the ranks."""
    return stored(tuple(0 if size > 1 else None for size in mesh), mesh)


def stored_dims(layout: Layout) -> tuple[Cut, ...]:
    """The inverse of `stored`."""
    dims = [p.dim for p in layout if isinstance(p, Shard)]
    return tuple(
        None if not isinstance(p, Shard) else p if p.outer > 1 and dims.count(p.dim) == 1 else p.dim for p in layout
    )


def boxes(shape: Shape, layout: Layout, mesh: Mesh, coordinate: Mesh) -> list[tuple[Box, Box]]:
    """The blocks of a stored tensor that a device holds: where each lies in the whole, and where in the device's part.

    There is one, unless an inner digit is sharded, or the tensor is on another stage.
    """
    if layout and isinstance(layout[0], OnStage) and layout[0].stage != coordinate[0]:
        return []
    starts, lengths = [[0] for _ in shape], list(shape)
    for cut, size, index in zip(stored_dims(layout), mesh, coordinate, strict=True):
        if cut is not None:
            dim, runs = (cut.dim, cut.outer) if isinstance(cut, Shard) else (cut, 1)
            length = lengths[dim] // runs
            chunk = -(-length // size)
            skipped = min(length, chunk * index)
            starts[dim] = [starts[dim][0] + run * length + skipped for run in range(runs)]
            lengths[dim] = min(chunk, length - skipped)
    spans = (
        [(slice(start, start + length), slice(run * length, (run + 1) * length)) for run, start in enumerate(own)]
        for own, length in zip(starts, lengths, strict=True)
    )
    return [(tuple(whole for whole, _ in box), tuple(local for _, local in box)) for box in product(*spans)]


def show_layout(layout: Layout) -> str:
    return ",".join(map(str, layout))


def parse_layout(text: str) -> Layout:
    """The inverse of `show_layout`. Raises ValueError."""
    placements: list[Placement] = []
    for part in text.split(","):
        if match := re.fullmatch(r"S([0-9]{1,2})(?:/([1-9][0-9]{0,17}))?", part):
            placements.append(Shard(int(match[1]), int(match[2] or 1)))
        elif part in ("R", "P", "Pmax", "Pmin"):
            placements.append(R if part == "R" else Partial(part[1:] or "sum"))
        else:
            raise ValueError(f"{text!r} is not a layout")
    return tuple(placements)
