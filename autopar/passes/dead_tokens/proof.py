"""The state of a proof: where a grid's tokens lie in each tensor, and in which of them it is wrong or zero."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, IntEnum, auto
from typing import Any, NamedTuple

import torch

from autopar.analysis.propagation import layout_after_views
from autopar.ir.graph import Call, Node, TensorType, Use, Value
from autopar.ir.layout import Layout, Shape, Shard
from autopar.ir.sizes import hint, is_same, settled
from autopar.passes.dead_tokens.step import Step

aten = torch.ops.aten


class Dead(IntEnum):
    """A set of tokens that cannot reach a result. Each set includes those before it."""

    NONE = 0
    UNSEEN = 1  # no exit reads them, and no token that one reads can see them, even through others
    UNREAD = 2


class Span(NamedTuple):
    """Consecutive positions, in each row of the grid."""

    start: int
    length: int


class Test(Enum):
    """Which of its span's tokens a gate lets through."""

    ALL = auto()
    NONZERO = auto()
    ZERO = auto()
    INDEXED = auto()  # in each row, that at the position which the tensor names


class Gate(NamedTuple):
    span: Span
    test: Test = Test.ALL
    tensor: Use | None = None


class Sight(NamedTuple):
    """What an attention lets its queries see of the grid."""

    query_marks: Use | None
    key_marks: Use | None
    causal: bool
    has_fill: bool
    is_own: bool
    """Whether the queries are the grid's tokens too."""


class Skip(NamedTuple):
    """The operator that a matmul becomes, the tokens that it leaves out, and those that its rows stand for."""

    op: Any
    dead: Dead
    span: Span
    is_by_position: bool
    """Whether all rows' first tokens come first."""


@dataclass(frozen=True)
class Tokens:
    """What is known of one tensor. A tensor of which nothing is known is right everywhere."""

    layout: Layout
    """Where the tokens lie, on a mesh with an axis for each dim of the grid that is longer than 1."""
    span: Span
    wrong: Dead = Dead.NONE
    zero: Dead = Dead.NONE
    gates: frozenset[Gate] = frozenset()
    """It is also zero in the tokens that any of these stops."""

    def is_at(self, other: "Tokens") -> bool:
        """Whether both have the same tokens in the same places."""
        return self.layout == other.layout and is_same(self.span, other.span)


class Unproved(Exception):
    """Leaving tokens out might change a result."""


class Proof:
    """What is known so far of the tokens of one grid, and what that counts on."""

    def __init__(self, step: Step, grid: Shape) -> None:
        self.step, self.grid = step, grid
        self.whole = Span(0, grid[-1])
        self.exits: dict[frozenset[Gate], None] = {}
        """The model reads the tokens that pass all gates of any of these."""
        self.sights: dict[Sight, None] = {}
        """Of the attentions whose keys may be wrong."""
        self.skips: dict[Node, Skip] = {}
        self.idle = set[Node]()
        """Attentions and experts, in both passes, in which it does not matter what unseen tokens see or choose."""
        self.gates: dict[Gate, None] = {}
        """In the order in which the model applies them."""
        self.known: dict[Value, Tokens] = {}

    def read(self, use: Use) -> Tokens | None:
        """What is known of an operand. Raises Unproved if its views lose track of wrong tokens."""
        known = self.known.get(use.value)
        for view in use.views:
            known = known and self._viewed(known, view)
        return known

    def add_exit(self, *gates: Gate) -> None:
        """Count as read the tokens that pass all of these."""
        self.gates.update(dict.fromkeys(gates))
        self.exits[frozenset(gates)] = None

    def mesh(self, span: Span) -> tuple[int, ...]:
        return tuple(hint(size) for size in (*self.grid[:-1], span.length) if hint(size) > 1)

    def along(self, *dims: int) -> Layout:
        """The layout of a tensor that has these dims for the grid's."""
        return tuple(Shard(dim) for dim, size in zip(dims, self.grid, strict=True) if hint(size) > 1)

    def flat(self, dim: int, span: Span, is_by_position: bool = False) -> Layout:
        """The layout of a tensor that has all tokens along one dim."""
        mesh = self.mesh(span)
        outer = (mesh[axis + 1 :] if is_by_position else mesh[:axis] for axis in range(len(mesh)))
        return tuple(Shard(dim, math.prod(sizes)) for sizes in outer)

    def count(self, span: Span) -> int:
        return math.prod(self.grid[:-1]) * span.length

    def moved(self, layout: Layout, span: Span, views: Sequence[Call]) -> Layout | None:
        return layout_after_views(tuple(map(self.step.hinted, views)), layout, self.mesh(span)) if views else layout

    def has_positions(self, known: Tokens, type: TensorType, dim: int) -> bool:
        """Whether one of a tensor's dims is the positions, and nothing else."""
        is_last = hint(known.span.length) > 1 and known.layout[-1] == Shard(dim)
        return is_last and is_same([type.shape[dim]], [known.span.length])

    def _viewed(self, known: Tokens, view: Call) -> Tokens | None:
        if view.op is aten.slice.Tensor and self.has_positions(known, view.operands[0], view.args[1]):
            _, dim, start, _, step = view.args
            span = Span(settled(known.span.start + start), view.results[0].shape[dim])
            if hint(span.length) > 1 and step == 1:
                return replace(known, span=span)
            if known.wrong and is_same([span.length], [1]):
                self.add_exit(Gate(span))
                return None
        elif layout := self.moved(known.layout, known.span, [view]):
            return replace(known, layout=layout)
        if known.wrong:
            raise Unproved
        return None
