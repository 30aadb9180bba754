"""Proving that a whole step, backward included, gives the same results if matmuls leave some tokens out.

The tokens of a *grid*, such as rows by positions, are propagated as if each had a device of its own. The proof tracks
in which tokens a tensor may be wrong though finite, and in which it is surely zero. Wrong tokens must be gone before
tokens are mixed or anything is returned. They go in two ways, and the proof notes each that it counts on:

    an exit       the model reads only some tokens: `where(labelled, losses, 0)`, `h * mask`, `h[:, 0]`, `h[rows, last]`
    an attention  no live query sees them

Each such note makes more tokens live, so it leaves true all that has been proved of the dead ones.
"""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, IntEnum, auto
from typing import Any, NamedTuple

import torch

from autopar import ops
from autopar.analysis.cost import is_heavy
from autopar.analysis.linearity import is_zeros, keeps_zeros, stays_finite
from autopar.analysis.propagation import layout_after_views, strategy_keeping
from autopar.analysis.rules import is_barrier, is_recomputable
from autopar.analysis.rules.experts import is_experts
from autopar.analysis.rules.microbatches import is_marker
from autopar.frontend.origin import Origin
from autopar.ir.graph import Call, Node, Role, TensorType, Use, Value
from autopar.ir.layout import Layout, Shape, Shard
from autopar.ir.sizes import hint, is_same, settled, surely
from autopar.ops.scoring import ABSORBING, Scoring
from autopar.passes.editing import arguments_of
from autopar.passes.views import reshape

aten = torch.ops.aten

MIN_WEIGHT = 2**14
"""Elements. With a smaller weight, finding the live tokens takes as long as multiplying them all."""

ATTENTIONS = (ops.attention, ops.general_attention)
_BACKWARDS = (ops.attention_backward, ops.general_attention_backward)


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
class _Tokens:
    """What is known of one tensor. A tensor of which nothing is known is right everywhere."""

    layout: Layout
    """Where the tokens lie, on a mesh with an axis for each dim of the grid that is longer than 1."""
    span: Span
    wrong: Dead = Dead.NONE
    zero: Dead = Dead.NONE
    gates: frozenset[Gate] = frozenset()
    """It is also zero in the tokens that any of these stops."""


class Unproved(Exception):
    """Leaving tokens out might change a result."""


class Step:
    """The nodes, with what the proofs for all grids ask about them."""

    def __init__(self, origins: Mapping[Node, Origin]) -> None:
        self.origins, self.producer = origins, {value: node for node in origins for value in node.results}
        self.start = max((i + 1 for i, node in enumerate(origins) if is_barrier(node)), default=0)
        """The first node after the last guard. The flags cannot be made earlier."""
        self.hinted = functools.cache(lambda call: call.at(hint))
        self.cheap = {node.results[0] for node in origins if node.role is Role.INPUT}
        """The values that can be made again from the inputs, before all else."""
        for node in origins:
            is_exact = is_marker(node, aten.argmax.default) and not node.uses[0].type.dtype.is_floating_point
            is_light = is_exact or (is_recomputable(node) and not is_heavy(node))
            if is_light and all(use.value in self.cheap for use in node.uses):
                self.cheap.update(node.results)
        softmaxes = (x for x in origins if is_marker(x, ops.top_logit, aten._log_softmax.default))
        self.heads = dict.fromkeys(head for node in softmaxes for head in self._matmuls_behind(node.uses[0].value))
        """The matmuls that make logits."""

    def _matmuls_behind(self, logits: Value) -> Iterator[Node]:
        size, stack, seen = hint(math.prod(logits.type.shape)), [logits], set[Value]()
        while stack:
            if is_marker(node := self.producer[stack.pop()], aten.mm.default, aten.addmm.default):
                yield node
            elif not is_heavy(node):
                values = dict.fromkeys(use.value for use in node.uses if use.value not in seen)
                stack += [x for x in values if hint(math.prod(x.type.shape)) >= size]
                seen.update(values)


class Proof:
    """For one grid. It raises Unproved."""

    def __init__(self, step: Step, grid: Shape, in_all_layers: bool) -> None:
        self._step, self._producer, self.grid, self._in_all_layers = step, step.producer, grid, in_all_layers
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
        self._known: dict[Value, _Tokens] = {}
        self._at_heads = {use.value for head in step.heads for use in head.uses[-2:]}
        for index, node in enumerate(step.origins):
            try:
                self._see(node)
            except Unproved:
                self._exit_by_gates(node)
                self._see(node)
            if index >= step.start and is_marker(node, aten.mm.default, aten.addmm.default):
                self._see_matmul(node)
        if not self.skips:
            raise Unproved

    # Where tokens lie

    def _mesh(self, span: Span) -> tuple[int, ...]:
        return tuple(hint(size) for size in (*self.grid[:-1], span.length) if hint(size) > 1)

    def _along(self, *dims: int) -> Layout:
        """Of a tensor that has these dims for the grid's."""
        return tuple(Shard(dim) for dim, size in zip(dims, self.grid, strict=True) if hint(size) > 1)

    def _flat(self, dim: int, span: Span, is_by_position: bool = False) -> Layout:
        """Of a tensor that has all tokens along one dim."""
        mesh = self._mesh(span)
        outer = (mesh[axis + 1 :] if is_by_position else mesh[:axis] for axis in range(len(mesh)))
        return tuple(Shard(dim, math.prod(sizes)) for sizes in outer)

    def _count(self, span: Span) -> int:
        return math.prod(self.grid[:-1]) * span.length

    def _moved(self, layout: Layout, span: Span, views: Sequence[Call]) -> Layout | None:
        return layout_after_views(tuple(map(self._step.hinted, views)), layout, self._mesh(span)) if views else layout

    def _has_positions(self, known: _Tokens, type: TensorType, dim: int) -> bool:
        """Whether one of a tensor's dims is the positions, and nothing else."""
        is_last = hint(known.span.length) > 1 and known.layout[-1] == Shard(dim)
        return is_last and is_same([type.shape[dim]], [known.span.length])

    def _read(self, use: Use) -> _Tokens | None:
        """What is known of an operand."""
        known = self._known.get(use.value)
        for view in use.views:
            known = known and self._viewed(known, view)
        return known

    def _viewed(self, known: _Tokens, view: Call) -> _Tokens | None:
        if view.op is aten.slice.Tensor and self._has_positions(known, view.operands[0], view.args[1]):
            _, dim, start, _, step = view.args
            span = Span(settled(known.span.start + start), view.results[0].shape[dim])
            if hint(span.length) > 1 and step == 1:
                return replace(known, span=span)
            if known.wrong and is_same([span.length], [1]):
                self._exit(Gate(span))
                return None
        elif layout := self._moved(known.layout, known.span, [view]):
            return replace(known, layout=layout)
        if known.wrong:
            raise Unproved
        return None

    # Exits

    def _exit(self, *gates: Gate) -> None:
        self.gates.update(dict.fromkeys(gates))
        self.exits[frozenset(gates)] = None

    def _exit_by_gates(self, node: Node) -> None:
        """A mask becomes an exit only where the proof needs one, as a later mask may stop more tokens."""
        for use in node.uses:
            if (known := self._known.get(use.value)) and known.wrong and known.gates:
                self._exit(*known.gates)
                self._known[use.value] = replace(known, wrong=Dead.NONE, zero=Dead.UNREAD)

    def _gate(self, node: Node, operands: Mapping[int, _Tokens]) -> tuple[int, _Tokens] | None:
        """The operand that a node masks tokens with. Backward, which may know no other, repeats forward's gates."""
        call, positions, test = node.call, [0, 1], Test.NONZERO
        assert call is not None
        if call.op is aten.where.self and is_zeros(self._producer[node.uses[2].value]):
            positions = [0]
        elif call.op is aten.masked_fill.Scalar and surely(call.args[2] == 0):
            positions, test = [1], Test.ZERO
        elif call.op is not aten.mul.Tensor or len(node.uses) != 2:
            return None
        spans = dict.fromkeys(x.span for x in operands.values() if x.wrong)
        for position in positions:
            if position in operands or (mask := self._mask_behind(node.uses[position])) is None:
                continue
            for span in spans or dict.fromkeys(gate.span for gate in self.gates):
                if not is_same([math.prod(mask.type.shape)], [self._count(span)]):
                    continue
                gate = Gate(span, test, reshape(mask, (*self.grid[:-1], span.length)))
                flat = Use(Value("", TensorType((settled(self._count(span)),), torch.bool)))
                layout = self._moved(self._flat(0, span), span, reshape(flat, mask.type.shape).views)
                if layout and (spans or gate in self.gates):
                    self.gates[gate] = None
                    return position, _Tokens(layout, span, gates=frozenset([gate]))
        return None

    def _mask_behind(self, use: Use) -> Use | None:
        """An operand before its casts and its expansion, if it can be made again without any rounding."""
        if use.value not in self._step.cheap:
            return None
        if use.views and (view := use.views[-1]).op is aten.expand.default and view.operands[0].ndim == use.type.ndim:
            return self._mask_behind(Use(use.value, use.views[:-1]))
        node = self._producer[use.value]
        if node.role is Role.INPUT or not use.type.dtype.is_floating_point:
            return use
        is_cast = is_marker(node, aten._to_copy.default) and all(x.op is aten.reshape.default for x in use.views)
        return self._mask_behind(reshape(node.uses[0], use.type.shape)) if is_cast else None

    def _see_pad(self, node: Node, known: _Tokens | None) -> bool:
        """Whether it puts zeros around a span, as the backward of a slice does."""
        assert node.call is not None
        (_, widths, fill), (before,), (after,) = node.call.args, node.call.operands, node.call.results
        dim = before.ndim - len(widths) // 2
        if fill or not widths or not is_same(widths[:-2], [0] * (len(widths) - 2)):
            return False
        if known and self._has_positions(known, before, dim):
            span = Span(settled(known.span.start - widths[-2]), after.shape[dim])
            if not all(surely(x >= 0) for x in (*widths, span.start, self.grid[-1] - span.start - span.length)):
                return False
            self._known[node.results[0]] = replace(known, span=span)
            return True
        is_pick = frozenset([Gate(Span(widths[-2], before.shape[dim]))]) in self.exits
        rows = [d for d, size in enumerate(after.shape) if d != dim and is_same([size], self.grid[:1])]
        if known or not (is_pick and len(self.grid) == 2 and rows and is_same([after.shape[dim]], self.grid[1:])):
            return False
        self._known[node.results[0]] = _Tokens(self._along(rows[0], dim), self.whole, zero=Dead.UNREAD)
        return True

    def _see_index(self, node: Node, operands: Mapping[int, _Tokens]) -> bool:
        """Whether it is `x[arange(rows), positions]`, or the backward of that."""
        assert node.call is not None
        if len(indices := node.call.bind(node.uses)[0][1]) != 2 or None in indices or operands.keys() - {0}:
            return False
        (rows, positions), x = indices, node.uses[0]
        counts = not rows.views and is_marker(self._producer[rows.value], aten.arange.default)
        fits = rows.type.ndim == 1 and is_same(x.type.shape[:2], self.grid) and positions.type.dtype == torch.int64
        if not (counts and fits and is_same((*rows.type.shape, *positions.type.shape), self.grid[:1] * 2)):
            return False
        gate, tokens = Gate(self.whole, Test.INDEXED, positions), _Tokens(self._along(0, 1), self.whole)
        if node.call.op is aten.index_put.default:
            if is_exit := frozenset([gate]) in self.exits and is_zeros(self._producer[x.value]):
                self._known[node.results[0]] = replace(tokens, zero=Dead.UNREAD)
            return is_exit
        if is_exit := 0 in operands and _is_at(operands[0], tokens) and positions.value in self._step.cheap:
            self._exit(gate)
        return is_exit

    # Nodes

    def _see(self, node: Node) -> None:
        """Find what is known of a node's results."""
        operands = {i: tokens for i, tokens in enumerate(map(self._read, node.uses)) if tokens}
        wrong = max((x.wrong for x in operands.values()), default=Dead.NONE)
        if is_marker(node, *ATTENTIONS, *_BACKWARDS):
            return self._see_attention(node, wrong)
        if is_marker(node, aten.constant_pad_nd.default) and self._see_pad(node, operands.get(0)):
            return None
        if is_marker(node, aten.index.Tensor, aten.index_put.default) and self._see_index(node, operands):
            return None
        if wrong and not (node.call and self._stays_finite(node, operands)):
            raise Unproved
        return self._see_others(node, operands, wrong) if node.call else None

    def _see_others(self, node: Node, operands: dict[int, _Tokens], wrong: Dead) -> None:
        assert node.call is not None
        gate = self._gate(node, operands)
        if not (operands := operands | dict([gate] if gate else [])):
            return
        position, first = max(operands.items(), key=lambda item: item[1].wrong)
        strategy = strategy_keeping(self._step.hinted(node.call), position, first.layout, self._mesh(first.span))
        wanted = [_Tokens(layout, first.span) for layout in strategy.operands] if strategy else []
        aligned = {i: x for i, x in operands.items() if wanted and _is_at(x, wanted[i])}
        if any(x.wrong for i, x in operands.items() if i not in aligned):
            raise Unproved
        if strategy is None or not aligned:
            return
        gates = aligned.pop(gate[0]).gates if gate and gate[0] in aligned else frozenset()
        for each in frozenset[Gate]().union(*(x.gates for x in aligned.values())):
            if keeps_zeros(node, {i for i, x in aligned.items() if each in x.gates}, self._producer):
                gates |= {each}
        zero = Dead.UNREAD if any(exit <= gates for exit in self.exits) else self._zero_after(node, aligned)
        wrong = Dead.NONE if zero >= wrong else wrong
        for value, layout in zip(node.results, strategy.results, strict=True):
            has_tokens = all(isinstance(placement, Shard) for placement in layout)
            if wrong and not (has_tokens and (value.type.dtype.is_floating_point or node.call.op is aten.topk.default)):
                raise Unproved
            if has_tokens and (wrong or zero or gates):
                self._known[value] = _Tokens(layout, first.span, wrong, zero, gates)
        if is_experts(node) and first.wrong and _is_at(first, _Tokens(self._flat(0, self.whole), self.whole)):
            self.idle.add(node)

    def _zero_after(self, node: Node, operands: dict[int, _Tokens]) -> Dead:
        """The most tokens in which a node's results are zero."""
        for dead in sorted({x.zero for x in operands.values() if x.zero}, reverse=True):
            if keeps_zeros(node, {i for i, x in operands.items() if x.zero >= dead}, self._producer):
                return dead
        return Dead.NONE

    def _see_attention(self, node: Node, wrong: Dead) -> None:
        """A live query gives a dead key no weight, so a dead key gets gradients only from dead queries."""
        assert node.call is not None
        named = arguments_of(node)
        known = {name: x for name, use in named.items() if isinstance(use, Use) and (x := self._read(use))}
        is_own, has_keys = (is_same(named[name].type.shape[:3:2], self.grid) for name in "qk")
        if not (is_own or has_keys):
            if wrong:
                raise Unproved
            return
        tokens = _Tokens(self._along(0, 2), self.whole)
        allowed = ("grad", "q", "out", "lse", "top", "log_total") * is_own + ("k", "v") * has_keys
        if any(x.wrong and not (name in allowed and _is_at(x, tokens)) for name, x in known.items()):
            raise Unproved
        if of_keys := max((known[name].wrong for name in "kv" if name in known), default=Dead.NONE):
            if of_keys > Dead.UNSEEN:
                raise Unproved
            self.sights[self._sight(named, is_own)] = None
        zero = known["grad"].zero if is_own and "grad" in known and _is_at(known["grad"], tokens) else Dead.NONE
        if "grad" not in named:
            results = [replace(tokens, wrong=wrong) if is_own and wrong else None] * 3
        elif is_own and zero < wrong:
            raise Unproved
        else:
            of_key = replace(tokens, zero=Dead.UNSEEN) if of_keys else None
            results = [replace(tokens, zero=zero) if zero else None, of_key, of_key, None]
        self._known.update(
            (value, x) for value, i in zip(node.results, node.call.returned, strict=True) if (x := results[i])
        )
        if is_own and wrong and not _scoring(named).has_fill:
            self.idle.add(node)

    def _sight(self, named: Mapping[str, Any], is_own: bool) -> Sight:
        """Under a fill, the marks must suffice to tell that a query sees a key which outweighs the hidden ones."""
        scoring, marks = _scoring(named), (named["query_marks"], named["key_marks"])
        if scoring.has_fill and (scoring.fill > ABSORBING or named["mask"] or not self._is_moderate(named["bias"])):
            raise Unproved
        is_causal = scoring.causal and is_own
        if not (is_causal or marks[1]) or not all(x.value in self._step.cheap for x in marks if x):
            raise Unproved
        if scoring.has_fill and scoring.causal and not is_own:
            raise Unproved
        return Sight(*marks, is_causal, scoring.has_fill and marks[1] is not None, is_own)

    def _is_moderate(self, bias: Use | None) -> bool:
        """Whether it is none, or a look-up in a learned table. Any other may hold a mask's fill."""
        if bias is None or (node := self._producer[bias.value]).role is Role.PARAMETER:
            return True
        return is_marker(node, aten.embedding.default, aten._to_copy.default) and self._is_moderate(node.uses[0])

    def _stays_finite(self, node: Node, operands: Mapping[int, _Tokens]) -> bool:
        """By the operator's record, or as the operand at which it has a pole is positive."""
        assert node.call is not None
        if stays_finite(node.call, {i for i, x in operands.items() if x.wrong}):
            return True
        if node.call.name in ("log", "div"):
            return self._is_positive(node.uses[-1].value)
        return node.call.name == "rsqrt" and self._is_square(node.uses[0].value, is_raised=True)  # an unrecognized norm

    def _is_positive(self, value: Value) -> bool:
        """Whether it is a softmax's denominator, or a sum of a router's greatest probabilities."""
        node = self._producer[value]
        if not is_marker(node, aten.sum.dim_IntList) or node.uses[0].views:
            return is_marker(node, ops.sum_exp)
        top = self._producer[node.uses[0].value]
        if not is_marker(top, aten.topk.default) or node.uses[0].value is not top.results[0] or top.uses[0].views:
            return False
        softmax, last = self._producer[top.uses[0].value], (-1, top.uses[0].type.ndim - 1)
        if not (is_marker(softmax, aten._softmax.default) and arguments_of(top)["largest"]):
            return False
        dims = arguments_of(softmax)["dim"], arguments_of(top)["dim"], *(arguments_of(node)["dim"] or last)
        return all(dim in last for dim in dims)

    def _is_square(self, value: Value, is_raised: bool = False) -> bool:
        """Whether it is a mean or sum of squares; if it `is_raised`, with a number added.

        A dead token may be all zeros. That number must then keep the derivative of `rsqrt` within the dtype's range.
        """
        if (call := (node := self._producer[value]).call) is None or not node.uses:
            return False
        is_by_number = len(node.uses) == 1 and call.name in ("add", "div") and (call.args[1] > 0) is True
        if is_raised:
            if not (is_by_number and call.name == "add"):
                return False
            is_enough = call.args[1] * call.kwargs.get("alpha", 1) > torch.finfo(value.type.dtype).max ** (-2 / 3)
            return is_enough is True and self._is_square(node.uses[0].value)
        if call.name == "sum" or (is_by_number and call.name == "div"):
            return self._is_square(node.uses[0].value)
        return (call.op is aten.pow.Tensor_Scalar and call.args[1] == 2) or (
            call.name == "mul" and node.uses[1:] == node.uses[:1]
        )

    # Matmuls

    def _see_matmul(self, node: Node) -> None:
        """Let it leave tokens out, if they add nothing to a gradient, or else may as well be wrong."""
        assert node.call is not None
        (a, b), has_bias = node.uses[-2:], len(node.uses) == 3
        is_head = not self._at_heads.isdisjoint((a.value, b.value))
        if set(node.call.kwargs.values()) - {1} or (has_bias and node.uses[0].type.ndim != 1):
            return
        if not (is_head or self._in_all_layers):
            return
        dead, left, right = Dead.UNREAD if is_head else Dead.UNSEEN, self._read(a), self._read(b)
        for known, dim in () if has_bias else ((left, 1), (right, 0)):
            if known and known.zero and (skip := self._skip(ops.live_outer, min(known.zero, dead), known, a, dim)):
                if hint(math.prod(node.results[0].type.shape)) >= MIN_WEIGHT:
                    self.skips[node] = skip
                return
        if hint(math.prod(b.type.shape)) < MIN_WEIGHT or not self._is_weight(b.value):
            return
        if left and left.zero and not has_bias:
            dead = min(left.zero, dead)
        elif self._step.origins[node].backward or not (node in self._step.heads or self._in_all_layers):
            return
        elif node not in self._step.heads:
            dead = Dead.UNSEEN
        if (left := left or self._guessed(a)) and (skip := self._skip(ops.live_mm, dead, left, a, 0)):
            known = self._known.get(result := node.results[0], _Tokens(left.layout, left.span))
            self.skips[node] = skip
            self._known[result] = known if known.zero >= dead else replace(known, wrong=max(known.wrong, dead))

    def _skip(self, op: Any, dead: Dead, known: _Tokens, a: Use, dim: int) -> Skip | None:
        """If the tokens, and nothing else, lie along an operand's `dim`."""
        if is_same([a.type.shape[op is ops.live_outer]], [self._count(known.span)]):
            for is_by_position in (False, True)[: len(self.grid)]:
                if known.layout == self._flat(dim, known.span, is_by_position):
                    return Skip(op, dead, known.span, is_by_position)
        return None

    def _guessed(self, a: Use) -> _Tokens:
        """How the tokens lie in an operand of which nothing is known. If they lie otherwise, the proof fails later."""
        shapes = [a.value.type.shape, *(view.results[0].shape for view in a.views)]
        grid = next((shape[:-1] for shape in reversed(shapes) if len(shape) == 3), self.grid)
        is_by_position = is_same(grid[::-1], self.grid) and not is_same(grid, self.grid)
        return _Tokens(self._flat(0, self.whole, is_by_position), self.whole)

    def _is_weight(self, value: Value) -> bool:
        node = self._producer[value]
        return node.role is Role.PARAMETER or (len(node.uses) == 1 and self._is_weight(node.uses[0].value))


def _is_at(known: _Tokens, other: _Tokens) -> bool:
    return known.layout == other.layout and is_same(known.span, other.span)


def _scoring(named: Mapping[str, Any]) -> Scoring:
    return Scoring(**{name: named[name] for name in Scoring._fields if name in named})
