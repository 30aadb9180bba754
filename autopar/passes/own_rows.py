"""Letting each rank run a symbolic graph on a number of rows, and at lengths, of its own.

A rank runs the graph as if every rank had what it has. So in shapes, the batch becomes the number of ranks times its
own rows. A number that is computed with, such as the count that a mean divides by, stays the whole batch's:

    div(sum(x[B, L]), B * L)    ->    div(sum(x[2 * b, L]), B * L)

schedule/ragged.py then checks that nothing of one rank's size reaches another.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch

from autopar import _torch, ops
from autopar.errors import UsageError
from autopar.ir.graph import Call, Graph, Role, leaves, map_leaves
from autopar.ir.sizes import counts_in, is_same, is_symbolic
from autopar.passes.specialize import specialize

aten = torch.ops.aten

_RANGES = (aten.arange, aten.linspace, aten.logspace)
_SIZES = re.compile(r".*sizes?|shape|N")
"""The names of the arguments that only give a shape."""


@dataclass(frozen=True)
class OwnRows:
    """The symbols of a graph that each rank runs at sizes of its own: `whole` for the batch, `own` for its rows."""

    whole: sympy.Symbol
    own: sympy.Symbol
    first: sympy.Symbol
    """The index of its first row in the batch, so that it draws what any other program would."""
    lengths: frozenset[sympy.Symbol]
    """Those that differ between the ranks."""
    ends: frozenset[str]
    """The inputs and outputs that have rows."""


def with_own_rows(
    graph: Graph, batch: Any, ranks: int, inputs: Collection[int], lengths: Collection[sympy.Symbol], returned: int
) -> tuple[Graph, OwnRows]:
    """The graph for ranks whose sizes differ, and its symbols.

    `batch` is the symbol for the rows of the `inputs`, by port, and of some of the first `returned` outputs.
    """
    symbols = graph.symbols
    assert symbols is not None
    whole, own = symbols.symbol(batch), symbols.new_rows(batch, ranks)
    first = symbols.symbol(symbols.new(2, is_size=False))

    def size(item: Any) -> Any:
        """A size in a shape, in terms of the rank's own rows."""
        if not is_symbolic(item) or whole not in (expression := item.node.expr).free_symbols:
            return item
        return symbols.size(expression.xreplace({whole: ranks * own}))

    def number(item: Any) -> Any:
        """A number that is computed with stays as it is, if the ranks' own counts can be added up to it."""
        if not is_symbolic(item) or whole not in item.node.expr.free_symbols:
            return item
        for count in counts_in(item.node.expr):
            rest, once = (count.xreplace({whole: sympy.Integer(rows)}) for rows in (0, 1))
            is_sum = rest.is_number and sympy.expand(count - rest - whole * (once - rest)) == 0
            if not is_sum and not count.free_symbols.isdisjoint(lengths):
                raise UsageError("the model computes with the batch's size and one length, as if all rows had it")
        return item

    def call(old: Call) -> Call:
        new = old.at(size)
        if _needs_equal_rows(old, whole):
            symbols.require(lambda at: at.unknowns[whole] == ranks * at.unknowns[own])
        if old.op.overloadpacket in _RANGES:
            return new
        if old.op is ops.uniform and not is_same(old.results[0].shape, new.results[0].shape):
            return replace(new, op=ops.own_uniform, args=[*new.args, symbols.size(own), symbols.size(first), batch])
        is_size = {p.name: "int" in str(p.type).lower() for p in _torch.schema(old.op).arguments}
        args = [map_leaves(x, size if flag else number) for x, flag in zip(old.args, is_size.values(), strict=False)]
        kwargs = {name: map_leaves(x, size if is_size[name] else number) for name, x in old.kwargs.items()}
        return replace(new, args=args, kwargs=kwargs)

    ends = frozenset(
        node.name
        for node in graph.nodes
        if (node.role is Role.INPUT and node.port in inputs)
        or (node.role is Role.OUTPUT and node.port < returned and is_same(node.type.shape[:1], [batch]))
    )
    rows = OwnRows(whole, own, first, frozenset(lengths), ends)
    return replace(specialize(graph, size, call), symbols=symbols), rows


def _needs_equal_rows(call: Call, batch: sympy.Symbol) -> bool:
    """Whether the call takes the batch's size for a position, as `arange(B)`, `x.roll(B, 1)` and `x[:, B]` do.

    One rank's stand-in for that size is then right only if all have as many rows.
    """

    def has_batch(item: Any) -> bool:
        return any(is_symbolic(x) and batch in x.node.expr.free_symbols for x in leaves(item))

    if call.op.namespace != "aten" or not has_batch((call.args, call.kwargs)):
        return False
    if call.op.overloadpacket in _RANGES:
        return True
    if call.op is aten.slice.Tensor:
        return not has_batch(call.operands[0].shape[call.args[1]])
    if call.op is aten.constant_pad_nd.default:
        shape = call.operands[0].shape
        return any(has_batch(width) and not has_batch(shape[-1 - i // 2]) for i, width in enumerate(call.args[1]))
    integers = (p.name for p in _torch.schema(call.op).arguments if "int" in str(p.type).lower())
    return any(has_batch(call.named.get(name)) for name in integers if not _SIZES.fullmatch(name))
