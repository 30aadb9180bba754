"""Following a tensor's dims through views, which may split, merge and permute them."""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, fx

from autopar.ir.sizes import hint, is_same, surely

aten = torch.ops.aten

_RESHAPES = (
    *(aten.view.default, aten._unsafe_view.default, aten.reshape.default, aten.unsqueeze.default),
    *(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.clone.default, aten._to_copy.default),
)
_PERMUTES = (aten.permute.default, aten.transpose.int)
MOVES = frozenset((*_RESHAPES, *_PERMUTES, aten.expand.default))
"""The operators that only move or cast elements."""


class Mismatch(Exception):
    """The graph is not of the form that was looked for."""


@dataclass(eq=False)
class Axis:
    """One digit of a dim's index. When a view splits it, it stands for its two parts from then on."""

    size: int
    parts: tuple["Axis", ...] = ()


Dim = Sequence[Axis]
"""Its digits, the outermost first. One of size 1 has none."""
Dims = list[Dim]


def require(condition: object) -> None:
    if not condition:
        raise Mismatch


def shape_of(node: fx.Node) -> torch.Size:
    return node.meta["val"].shape  # type: ignore[no-any-return]


def new_dim(size: int) -> Dim:
    return [] if surely(size == 1) else [Axis(size)]


def digits(*dims: Iterable[Axis]) -> list[Axis]:
    """The finest parts of these dims, in order."""
    return [part for dim in dims for axis in dim for part in (digits(axis.parts) if axis.parts else [axis])]


def size_of(dim: Dim) -> int:
    return dim[0].size if len(dim) == 1 else math.prod(axis.size for axis in dim)


def broadcast(dims: Dims, shape: Sequence[int]) -> Dims:
    """The dims of an operand of this shape, which is broadcast to `dims`."""
    own = dims[len(dims) - len(shape) :]
    return [[] if surely(size == 1) else dim for dim, size in zip(own, shape, strict=True)]


def after(move: fx.Node, dims: Dims) -> Dims:
    """The dims of the result of one of the `MOVES`, given those of its operand. It must not repeat elements."""
    if move.target in _PERMUTES:
        return [dims[dim] for dim in _order(move)]
    return _reshaped(dims, shape_of(move))


def before(move: fx.Node, dims: Dims) -> Dims:
    """The reverse. The dims that it expands are left empty."""
    shape = shape_of(move.all_input_nodes[0])
    if move.target in _PERMUTES:
        return [dims[_order(move).index(dim)] for dim in range(len(dims))]
    return broadcast(dims, shape) if move.target is aten.expand.default else _reshaped(dims, shape)


def moved(move: fx.Node, x: Tensor) -> Tensor:
    """The result of one of the `MOVES` on `x`."""
    if move.target in _PERMUTES:
        return x.permute(_order(move))
    if move.target is aten.expand.default:
        return x.expand(shape_of(move))
    return x.reshape(shape_of(move)).to(move.meta["val"].dtype)


def arranged(x: Tensor, dims: Dims, wanted: Dims, broadcasts: bool = False) -> Tensor:
    """`x` with the wanted dims in place of its own. If it `broadcasts`, a dim along which it is constant has size 1."""
    own = digits(*dims)
    wanted = [dim if not broadcasts or set(digits(dim)) & set(own) else [] for dim in wanted]
    order = digits(*wanted)
    require(set(own) <= set(order))
    if own != order:
        x = x.reshape([axis.size for axis in own]).permute([own.index(axis) for axis in order if axis in own])
    if len(own) < len(order):
        x = x.reshape([axis.size if axis in own else 1 for axis in order]).expand([axis.size for axis in order])
    return x.reshape([size_of(dim) for dim in wanted])


def _order(move: fx.Node) -> list[int]:
    order, args = list(range(len(shape_of(move)))), move.args[1:]
    if move.target is aten.permute.default:
        return [order[dim] for dim in args[0]]  # type: ignore[index, union-attr]
    first, second = args
    order[first], order[second] = order[second], order[first]  # type: ignore[index]
    return order


def _reshaped(dims: Dims, shape: Sequence[int]) -> Dims:
    rest, found = deque(digits(*dims)), []
    for size in shape:
        dim = []
        while not surely(size == 1):
            require(rest)
            axis = rest.popleft()
            if hint(axis.size) > hint(size):
                outer, inner = axis.parts = Axis(size), Axis(_quotient(axis.size, size))
                rest.appendleft(inner)
                axis = outer
            dim.append(axis)
            size = _quotient(size, axis.size)
        found.append(dim)
    require(not rest)
    return list(found)


def _quotient(size: int, divisor: int) -> int:
    if is_same([size], [divisor]):
        return 1
    require(hint(size) % hint(divisor) == 0 and surely(size // divisor * divisor == size))
    return size // divisor
