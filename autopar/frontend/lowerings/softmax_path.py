"""Reading what lies between two matmuls of a trace as the parts of an attention.

    scores = (q @ k.mT * scale).masked_fill(~mask, fill) + bias        scale, masks, fill, terms
    weights = dropout(cat([scores, sinks], -1).softmax(-1)[..., :-1])  sinks, dropout
    out = weights @ v

It reads ATen's operators, in which `@`, `einsum` and `baddbmm` are alike. Each step is an identity, up to rounding.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import fx

from autopar import _torch, ops
from autopar.frontend.lowerings import axes
from autopar.frontend.lowerings.axes import MOVES, Dim, Dims, digits, require, shape_of
from autopar.ir.sizes import is_same, surely

aten = torch.ops.aten

MAX_STEPS = 48

_PRODUCTS = (aten.bmm.default, aten.baddbmm.default)
_ON_WEIGHTS = frozenset(("mul", "div", "slice"))
_ON_SCORES = frozenset((*_ON_WEIGHTS, "add", "sub", "tanh", "where", "masked_fill", "cat"))
_EITHER: dict[Any, tuple[int, ...]] = {aten.add.Tensor: (0, 1), aten.mul.Tensor: (0, 1), aten.where.self: (1, 2)}
"""The places of the operands that the path may go through, where it is not only the first."""
_SOFTMAXES = frozenset(("_softmax", "exp"))


class Operand(NamedTuple):
    """A tensor that enters the path from the side."""

    node: fx.Node
    dims: Dims
    factor: float = 1.0
    """For a term of the scores, its multiplier. For a mask, -1 if it marks what is hidden; for a divisor too."""


class _Stage(IntEnum):
    SCORES = 0
    WITH_SINKS = 1
    SHIFTED = 2  # by their maximum
    EXPONENTIALS = 3
    WEIGHTS = 4


def path_to(node: Any, are_weights: bool = True, steps: int = MAX_STEPS) -> list[fx.Node] | None:
    """The nodes from a matmul through a softmax to this one, if all are of kinds that attention has."""
    if not isinstance(node, fx.Node) or not isinstance(node.target, _torch.OpOverload) or not steps:
        return None
    name = _name(node)
    if node.target in _PRODUCTS:
        return None if are_weights else [node]
    is_softmax = are_weights and name in _SOFTMAXES
    if not (is_softmax or node.target in MOVES or name in (_ON_WEIGHTS if are_weights else _ON_SCORES)):
        return None
    for source in _sources(node):
        if path := path_to(source, are_weights and not is_softmax, steps - 1):
            return [*path, node]
    return None


def _name(node: fx.Node) -> str:
    """The same for an operator's form in place."""
    is_atens = isinstance(node.target, _torch.OpOverload) and node.target.namespace == "aten"
    return node.target.overloadpacket.__name__.removesuffix("_") if is_atens and "out" not in node.kwargs else ""  # type: ignore[union-attr]


def _sources(node: fx.Node) -> list[Any]:
    """The operands that may be the scores, or the weights."""
    if node.target is aten.cat.default:
        return list(node.args[0])  # type: ignore[arg-type]
    if node.target in MOVES or node.target is aten.slice.Tensor:
        return [node.args[0]]
    places = _EITHER.get(node.target, (0,))
    operands = (node.args[place] for place in places)
    return [x for x in operands if _is_tensor(x) and is_same(shape_of(x), shape_of(node))]  # type: ignore[arg-type]


def _is_tensor(x: Any) -> bool:
    return isinstance(x, fx.Node) and isinstance(x.meta.get("val"), torch.Tensor)


@dataclass
class Parts:
    """What a path does to the product of its first matmul."""

    q: Operand = field(init=False)
    k: Operand = field(init=False)
    v: Operand = field(init=False)
    scale: float = 1.0
    query_factors: list[Operand] = field(default_factory=list)
    cap: float = 0.0
    terms: list[Operand] = field(default_factory=list)
    terms_dtype: torch.dtype = field(init=False)
    """The widest in which they are added or scaled."""
    ignored: fx.Node | None = None
    """The term of a `baddbmm` whose `beta` is 0."""
    masks: list[Operand] = field(default_factory=list)
    fill: float = -math.inf
    replaces: str = "all"
    sinks: Operand | None = None
    dropout: float = 0.0
    output_scale: float = 1.0
    output_factors: list[Operand] = field(default_factory=list)
    scores: Dims = field(default_factory=list)
    """As the softmax sees them."""
    keys: Dim = ()
    output: Dims = field(default_factory=list)
    total: fx.Node | None = None
    """The sum, if the softmax is written out too."""


def read(path: list[fx.Node], last: fx.Node, number: Callable[[Any], float | None]) -> Parts:
    """The parts of the attention that ends in the matmul `last`. Raises `Mismatch` if there is none.

    `number` gives an argument's value, if that is a constant.
    """
    reader = _Reader(path[0], number)
    for source, node in zip(path, path[1:], strict=False):
        reader.step(source, node)
    return reader.finish(path[-1], last)


class _Reader:
    def __init__(self, first: fx.Node, number: Callable[[Any], float | None]) -> None:
        self._number, self._parts, self._stage = number, Parts(), _Stage.SCORES
        self._dims: Dims = [axes.new_dim(size) for size in shape_of(first)]
        left, right = first.args[-2:]
        assert isinstance(left, fx.Node) and isinstance(right, fx.Node)
        (batch, rows, columns), width = self._dims, axes.new_dim(shape_of(left)[2])
        self._sides = (
            (columns, Operand(right, [batch, width, columns]), Operand(left, [batch, rows, width])),
            (rows, Operand(left, [batch, rows, width]), Operand(right, [batch, width, columns])),
        )
        """For either dim that the softmax may run along: that, the keys, and the queries."""
        self._with_sink: Dim = ()
        """The keys' dim while it has a sink."""
        self._sink_is_first = False
        self._parts.terms_dtype = first.meta["val"].dtype
        if first.target is aten.baddbmm.default:
            self._parts.scale = self._required_number(first.kwargs.get("alpha", 1))
            if beta := self._required_number(first.kwargs.get("beta", 1)):
                self._parts.terms.append(self._operand(first.args[0], beta))
            else:
                self._parts.ignored = first.all_input_nodes[0]

    def step(self, source: fx.Node, node: fx.Node) -> None:
        """Follow the path from `source` to `node`."""
        name = _name(node)
        if node.target in MOVES:
            self._dims = axes.after(node, self._dims)
        elif name == "slice":
            self._slice(source, node)
        elif name in ("mul", "div"):
            self._multiply(source, node, 1 if name == "mul" else -1)
        elif name in ("add", "sub"):
            self._add(source, node, 1 if name == "add" else -1)
        elif name == "where":
            is_kept = node.args[1] is source
            self._hide(node.args[0], 1 if is_kept else -1, node.args[2 if is_kept else 1])
        elif name == "masked_fill":
            self._hide(node.args[1], -1, node.args[2])
        elif name == "tanh":
            require(self._is_bare_product())
            self._parts.cap = 1.0
        elif name == "cat":
            self._add_sink(source, node)
        elif name == "exp":
            require(self._stage is _Stage.SHIFTED)
            self._stage = _Stage.EXPONENTIALS
        else:
            self._reduce_along(node.args[1])
            self._stage = _Stage.WEIGHTS
        if self._stage is _Stage.SCORES and node.target not in MOVES:
            self._parts.terms_dtype = torch.promote_types(self._parts.terms_dtype, node.meta["val"].dtype)
        if self._stage < _Stage.EXPONENTIALS:
            self._parts.fill = rounded(self._parts.fill, node)

    def finish(self, weights: fx.Node, last: fx.Node) -> Parts:
        parts, (batch, rows, columns), (left, right) = self._parts, self._dims, last.args
        assert isinstance(left, fx.Node) and isinstance(right, fx.Node)
        require(self._stage is _Stage.WEIGHTS and left is not right)
        if weights is left:
            require(digits(columns) == digits(parts.keys))
            width = axes.new_dim(shape_of(right)[2])
            parts.v, parts.output = Operand(right, [batch, columns, width]), [batch, rows, width]
        else:
            require(digits(rows) == digits(parts.keys))
            width = axes.new_dim(shape_of(left)[1])
            parts.v, parts.output = Operand(left, [batch, width, rows]), [batch, width, columns]
        factors = (*parts.query_factors, *parts.output_factors)
        require(all(set(digits(parts.keys)).isdisjoint(digits(*x.dims)) for x in factors))
        return parts

    def _operand(self, node: Any, factor: float = 1.0) -> Operand:
        require(_is_tensor(node) and not node.meta["val"].is_complex())
        return Operand(node, axes.broadcast(self._dims, shape_of(node)), factor)

    def _required_number(self, argument: Any) -> float:
        number = self._number(argument)
        require(number is not None and not math.isnan(number))
        return float(number)  # type: ignore[arg-type]

    def _is_bare_product(self) -> bool:
        parts = self._parts
        return self._stage is _Stage.SCORES and not (parts.cap or parts.terms or parts.masks)

    def _multiply(self, source: fx.Node, node: fx.Node, power: int) -> None:
        parts, other = self._parts, _other(source, node)
        require(node.kwargs.get("rounding_mode") is None)
        if self._stage is _Stage.EXPONENTIALS:
            require(power < 0 and _is_tensor(other) and other.target is aten.sum.dim_IntList)
            self._reduce_like(other, source)
            self._stage, parts.total = _Stage.WEIGHTS, other
        elif self._number(other) is not None:
            require(0 < abs(number := self._required_number(other)) < math.inf)
            self._scale(number**power)
        elif self._stage is not _Stage.WEIGHTS:
            require(self._is_bare_product())
            parts.query_factors.append(self._operand(other, power))
        elif power > 0 and _is_dropouts_mask(other, node):
            require(not parts.dropout)
            parts.dropout = self._required_number(other.args[1])
            parts.output_scale *= 1 - parts.dropout  # the operator divides by it
        else:
            parts.output_factors.append(self._operand(other, power))

    def _scale(self, factor: float) -> None:
        parts = self._parts
        if self._stage is _Stage.WEIGHTS:
            parts.output_scale *= factor
            return
        require(self._stage is _Stage.SCORES and (factor > 0 or not (parts.masks or parts.cap)))
        parts.scale, parts.cap, parts.fill = parts.scale * factor, parts.cap * factor, parts.fill * abs(factor)
        parts.terms = [term._replace(factor=term.factor * factor) for term in parts.terms]

    def _add(self, source: fx.Node, node: fx.Node, sign: int) -> None:
        parts, other, alpha = self._parts, _other(source, node), self._required_number(node.kwargs.get("alpha", 1))
        require(len(node.args) == 2 and (alpha == 1 or node.args[0] is source))
        if sign * alpha == -1 and (maximum := _maximum(other)):
            self._reduce_like(maximum, source)
            self._stage = _Stage.SHIFTED
            return
        require(self._stage is _Stage.SCORES)
        if parts.masks and parts.fill > -math.inf and parts.replaces == "all":
            require(not parts.terms)
            parts.replaces = "product"
        if self._number(other) != 0:
            parts.terms.append(self._operand(other, sign * alpha))

    def _hide(self, mask: Any, sign: int, argument: Any) -> None:
        parts, fill = self._parts, self._required_number(argument)
        require(self._stage is _Stage.SCORES and fill < math.inf and mask.meta["val"].dtype == torch.bool)
        require(not parts.masks or (parts.replaces == "all" and math.isclose(fill, parts.fill)))
        parts.masks.append(self._operand(mask, sign))
        parts.fill = fill

    def _add_sink(self, source: fx.Node, node: fx.Node) -> None:
        tensors, dim = _torch.named_arguments(aten.cat.default, node.args, node.kwargs).values()
        require(self._stage is _Stage.SCORES and len(tensors) == 2)
        self._sink_is_first = tensors[0] is not source
        sinks = tensors[0 if self._sink_is_first else 1]
        require(len(shape_of(sinks)) == len(self._dims) and surely(shape_of(sinks)[dim] == 1))
        self._reduce_along(dim)
        self._parts.sinks, self._stage = self._operand(sinks), _Stage.WITH_SINKS
        self._dims = list(self._dims)
        self._dims[dim] = self._with_sink = axes.new_dim(shape_of(node)[dim])

    def _slice(self, source: fx.Node, node: fx.Node) -> None:
        """Only one that takes all, or all but the sink."""
        named = _torch.named_arguments(aten.slice.Tensor, node.args, node.kwargs)
        dim, start = named["dim"], named["start"] or 0
        if is_same(shape_of(node), shape_of(source)):
            return
        require(self._stage is _Stage.WEIGHTS and self._with_sink and self._dims[dim] == self._with_sink)
        require(named["step"] == 1 and type(start) is int and start == self._sink_is_first)
        require(is_same([shape_of(node)[dim]], [axes.size_of(self._parts.keys)]))
        self._dims = list(self._dims)
        self._dims[dim] = self._parts.keys

    def _reduce_like(self, reduction: fx.Node, source: fx.Node) -> None:
        """It must be a reduction of `source` along the keys."""
        named = _torch.named_arguments(reduction.target, reduction.args, reduction.kwargs)  # type: ignore[arg-type]
        dims: Any = [named["dim"]] if isinstance(named["dim"], int) else named["dim"] or ()
        is_maximum = _name(reduction) != "sum"
        require((_attached(named["self"]) if is_maximum else named["self"]) is source)
        require(named["keepdim"] and len(dims) == 1 and named.get("dtype") is None)
        self._reduce_along(dims[0])

    def _reduce_along(self, dim: Any) -> None:
        """The first reduction says which of the matmul's dims the keys are, and the others must agree."""
        parts, along = self._parts, digits(self._dims[dim])
        if parts.keys:
            require(along == digits(self._with_sink or parts.keys))
            return
        sides = [side for side in self._sides if along and digits(side[0]) == along]
        require(sides)
        parts.keys, parts.k, parts.q = sides[0]
        parts.scores = self._dims


def _other(source: fx.Node, node: fx.Node) -> Any:
    return node.args[1 if node.args[0] is source else 0]


def _attached(node: Any) -> Any:
    while isinstance(node, fx.Node) and node.target in (aten.detach.default, aten.alias.default):
        node = node.args[0]
    return node


def _maximum(node: Any) -> fx.Node | None:
    """The reduction, if this is a maximum along a dim. A softmax ignores it, detached or not."""
    if not _is_tensor(node := _attached(node)):
        return None
    if node.target is operator.getitem and node.args[1] == 0 and node.args[0].target is aten.max.dim:
        return node.args[0]  # type: ignore[no-any-return]
    return node if node.target is aten.amax.default else None


def _is_dropouts_mask(mask: Any, weights: fx.Node) -> bool:
    """As `functional.dropout` makes it."""
    is_drawn = _is_tensor(mask) and mask.target is aten.ge.Scalar and mask.args[0].target is ops.uniform
    return is_drawn and is_same(shape_of(mask), shape_of(weights))


def rounded(number: float, like: fx.Node) -> float:
    """As the node's dtype holds it."""
    if math.isinf(number):
        return number
    with _torch.outside_trace():
        return float(torch.tensor(number, dtype=torch.float64, device="cpu").to(like.meta["val"].dtype))
