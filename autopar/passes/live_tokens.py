"""Letting matmuls leave out the tokens that cannot reach the loss: those without a label in the head, and padding in
all layers.

    mm(x, w)    ->    live_mm(x, w, live)

It is done only if the whole step, backward included, provably gives the same results. The proof propagates the tokens
as if each had a device of its own, and tracks two things: in which tokens a tensor may be wrong though finite, and in
which it is surely zero. A wrong token must be multiplied by a zero before tokens are mixed or anything is returned.
"""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

import torch

from autopar import ops
from autopar.analysis.cost import is_heavy
from autopar.analysis.linearity import keeps_zeros, stays_finite
from autopar.analysis.propagation import layout_after_views, strategy_keeping
from autopar.analysis.rules import is_barrier, is_recomputable
from autopar.analysis.rules.microbatches import is_marker
from autopar.frontend.origin import Origin
from autopar.ir.graph import Call, Node, Role, TensorType, Use, Value
from autopar.ir.layout import Layout, Shape, Shard
from autopar.ir.sizes import hint, is_same, settled
from autopar.passes.editing import arguments_of, call_of, calling
from autopar.passes.views import reshape

aten = torch.ops.aten

MIN_WEIGHT = 2**14
"""Elements. With a smaller weight, finding the live tokens takes as long as multiplying them all."""

_ATTENTIONS = (ops.attention, ops.attention_backward)


class Dead(IntEnum):
    """A set of tokens that cannot reach the loss. Each set includes those before it."""

    NONE = 0
    UNSEEN = 1  # without a label, and no token that has one can see them, even through others
    UNLABELLED = 2


@dataclass(frozen=True)
class _Tokens:
    """What is known of one tensor. A tensor of which nothing is known is right everywhere."""

    layout: Layout
    """Where the tokens lie, on a mesh with an axis for the rows and one for the positions."""
    wrong: Dead
    zero: Dead


class _Unproved(Exception):
    """Leaving tokens out might change a result."""


def skip_dead_tokens(origins: Mapping[Node, Origin], device: str) -> Mapping[Node, Origin]:
    """The nodes, with as many matmuls leaving out dead tokens as the proof allows."""
    losses = [node for node in origins if is_marker(node, ops.top_logit)]
    if len(losses) != 1:
        return origins
    for in_all_layers in (True, False):
        try:
            return _Proof(origins, losses[0], in_all_layers).rewritten(is_mirrored=device != "cpu")
        except _Unproved:
            continue
    return origins


class _Proof:
    def __init__(self, origins: Mapping[Node, Origin], loss: Node, in_all_layers: bool) -> None:
        """Raises _Unproved."""
        self._origins, self._logits = origins, loss.uses[0].type
        self._producer = {value: node for node in origins for value in node.results}
        self._labelled = self._find_labelled(loss)
        self._count = math.prod(self._logits.shape[:-1])
        self._hinted = functools.cache(lambda call: call.at(hint))
        attentions = (node for node in origins if in_all_layers and is_marker(node, ops.attention))
        self._attentions = list(filter(self._is_over_tokens, attentions))
        self._masks = dict.fromkeys(map(_mask_of, self._attentions))
        shapes = {(node.uses[0].type.shape[0], node.uses[0].type.shape[2]) for node in self._attentions}
        if in_all_layers and (len(shapes) != 1 or not all(keys or causal for _, keys, causal in self._masks)):
            raise _Unproved
        self._grid: Shape = shapes.pop() if shapes else self._grid_of_logits()
        self._mesh = tuple(hint(size) for size in self._grid if hint(size) > 1)
        self._known: dict[Value, _Tokens] = {}
        self._skips: dict[Node, tuple[Any, Dead]] = {}
        """For each matmul that leaves tokens out: the operator that it becomes, and which."""
        self._start = max((i + 1 for i, node in enumerate(origins) if is_barrier(node)), default=0)
        """The first node after the last guard. The flags cannot be made earlier."""
        for index, node in enumerate(origins):
            self._see(node, index >= self._start)
        if not self._mesh or not self._skips:
            raise _Unproved

    def rewritten(self, is_mirrored: bool) -> dict[Node, Origin]:
        """The nodes, with flags for the live tokens. Those come first, so that equal blocks stay equal.

        If the host needs a mirror to read them, attention's marks get theirs at the same time.
        """
        flags = _Flags(self._producer)
        seen = labelled = reshape(flags.copied(self._labelled), self._grid)
        is_causal = all(causal for *_, causal in self._masks)
        for marks in dict.fromkeys(tuple(x and flags.copied(x) for x in mask[:2]) for mask in self._masks):
            seen = flags.made(ops.seen_tokens, [seen, *marks, is_causal], seen.type)
        flat = (settled(self._count),)
        live = {Dead.UNLABELLED: reshape(labelled, flat), Dead.UNSEEN: reshape(seen, flat)}
        marks_now: dict[Use, Use] = {}
        if is_mirrored:
            live = {dead: flags.mirrored(live[dead]) for dead in sorted({dead for _, dead in self._skips.values()})}
            marks_now = {x: flags.mirrored(flags.copied(x)) for mask in self._masks for x in mask[:2] if x}
        nodes = list(self._origins)
        at = next(i for i, node in enumerate(nodes) if i >= self._start and node.call)
        origin = replace(self._origins[nodes[at - 1 if self._start else at]], backward=False)
        found = {node: self._origins[node] for node in nodes[:at]} | dict.fromkeys(flags.nodes, origin)
        for node in nodes[at:]:
            if node in self._skips:
                op, dead = self._skips[node]
                found[_with_flags(node, op, live[dead])] = self._origins[node]
            elif marks_now and is_marker(node, *_ATTENTIONS):
                found[replace(node, uses=tuple(marks_now.get(use, use) for use in node.uses))] = self._origins[node]
            else:
                found[node] = self._origins[node]
        return _without_unread(found, {use.value for use in marks_now})

    def _find_labelled(self, loss: Node) -> Use:
        """The mask of the tokens with a label. `cross_entropy` looks each target up as `where(labelled, target, 0)`."""
        lookups = (x for x in self._origins if is_marker(x, aten.gather.default) and x.uses[0] == loss.uses[0])
        for choice in (self._producer[node.uses[1].value] for node in lookups):
            if is_marker(choice, aten.where.self):
                return choice.uses[0]
        raise _Unproved

    def _grid_of_logits(self) -> Shape:
        """The finest way in which they are viewed, such as by row and position."""
        grids = (value.type.shape[:-1] for value in self._producer if value in self._around_logits)
        return max((x for x in grids if is_same([math.prod(x)], [self._count])), key=len, default=(self._count,))

    def _is_over_tokens(self, attention: Node) -> bool:
        q, k = (arguments_of(attention)[name].type.shape for name in "qk")
        return is_same([q[0] * q[2], k[2]], [self._count, q[2]])

    def _layout(self, dim: int) -> Layout:
        """Of a tensor that has all tokens along one dim, in order."""
        return tuple(Shard(dim, math.prod(self._mesh[:axis])) for axis in range(len(self._mesh)))

    def _moved(self, layout: Layout, views: Sequence[Call]) -> Layout | None:
        return layout_after_views(tuple(map(self._hinted, views)), layout, self._mesh) if views else layout

    def _read(self, use: Use) -> _Tokens | None:
        """What is known of an operand."""
        if (known := self._known.get(use.value)) and (layout := self._moved(known.layout, use.views)):
            return replace(known, layout=layout)
        if known and known.wrong:
            raise _Unproved
        if use == self._labelled:
            flat = Use(Value("", TensorType((self._count,), torch.bool)))
            layout = self._moved(self._layout(0), reshape(flat, use.type.shape).views)
            return _Tokens(layout, Dead.NONE, Dead.UNLABELLED) if layout else None
        return None

    def _see(self, node: Node, may_skip: bool) -> None:
        """Find what is known of a node's results."""
        operands = {i: tokens for i, tokens in enumerate(map(self._read, node.uses)) if tokens}
        wrong = max((x.wrong for x in operands.values()), default=Dead.NONE)
        if wrong and not (node.call and (node.call.op in _ATTENTIONS or self._stays_finite(node, operands))):
            raise _Unproved
        if node.call and node.call.op in _ATTENTIONS:
            self._see_attention(node, operands, wrong)
        elif node.call and operands:
            self._see_others(node, operands, wrong)
        if may_skip and (skip := self._skip(node, operands)):
            self._skips[node] = op, dead = skip
            known = self._known.get(node.results[0], _Tokens(self._layout(0), Dead.NONE, Dead.NONE))
            if op is ops.live_mm and known.zero < dead:
                if known.layout != self._layout(0):
                    raise _Unproved
                self._known[node.results[0]] = replace(known, wrong=max(known.wrong, dead))

    def _see_others(self, node: Node, operands: dict[int, _Tokens], wrong: Dead) -> None:
        assert node.call is not None
        position, first = max(operands.items(), key=lambda item: item[1].wrong)
        strategy = strategy_keeping(self._hinted(node.call), position, first.layout, self._mesh)
        aligned = {i: x for i, x in operands.items() if strategy and x.layout == strategy.operands[i]}
        if any(x.wrong for i, x in operands.items() if i not in aligned):
            raise _Unproved
        if strategy is None or not aligned:
            return
        zero = self._zero_after(node, aligned)
        wrong = Dead.NONE if zero >= wrong else wrong
        for value, layout in zip(node.results, strategy.results, strict=True):
            has_tokens = all(isinstance(placement, Shard) for placement in layout)
            if wrong and not (has_tokens and value.type.dtype.is_floating_point):
                raise _Unproved
            if has_tokens and (wrong or zero):
                self._known[value] = _Tokens(layout, wrong, zero)

    def _zero_after(self, node: Node, operands: dict[int, _Tokens]) -> Dead:
        """The most tokens in which a node's results are zero."""
        for dead in sorted({x.zero for x in operands.values() if x.zero}, reverse=True):
            if keeps_zeros(node, {i for i, x in operands.items() if x.zero >= dead}, self._producer):
                return dead
        return Dead.NONE

    def _see_attention(self, node: Node, operands: dict[int, _Tokens], wrong: Dead) -> None:
        """A query that is not dead sees no dead key, so a dead key gets gradients only from dead queries."""
        assert node.call is not None
        is_backward, axes = node.call.op is ops.attention_backward, zip((0, 2), self._grid, strict=False)
        layout = tuple(Shard(dim) for dim, size in axes if hint(size) > 1)
        is_counted = _mask_of(node) in self._masks
        fits = is_counted and self._is_over_tokens(node) and all(x.layout == layout for x in operands.values())
        is_zero = is_backward and 0 in operands and operands[0].zero > Dead.NONE
        has_right_marks = max(operands, default=0) < (6 if is_backward else 3)
        if wrong and not (fits and wrong == Dead.UNSEEN and is_zero == is_backward and has_right_marks):
            raise _Unproved
        if fits and (wrong or is_zero):
            known = _Tokens(layout, Dead.NONE, Dead.UNSEEN) if is_backward else _Tokens(layout, wrong, Dead.NONE)
            self._known.update(dict.fromkeys(node.results, known))

    def _stays_finite(self, node: Node, operands: dict[int, _Tokens]) -> bool:
        """By the operator's record, or as the operand at which it has a pole is positive."""
        assert node.call is not None
        if stays_finite(node.call, {i for i, x in operands.items() if x.wrong}):
            return True
        if node.call.name in ("log", "div"):
            return is_marker(self._producer[node.uses[-1].value], ops.sum_exp)
        return node.call.name == "rsqrt" and self._is_square(node.uses[0].value, is_raised=True)  # an unrecognized norm

    def _is_square(self, value: Value, is_raised: bool = False) -> bool:
        """Whether it is a mean or sum of squares; if it `is_raised`, with a positive number added."""
        if (call := (node := self._producer[value]).call) is None or not node.uses:
            return False
        is_by_number = len(node.uses) == 1 and call.name in ("add", "div") and (call.args[1] > 0) is True
        if is_raised:
            return is_by_number and call.name == "add" and self._is_square(node.uses[0].value)
        if call.name == "sum" or (is_by_number and call.name == "div"):
            return self._is_square(node.uses[0].value)
        return (call.op is aten.pow.Tensor_Scalar and call.args[1] == 2) or (
            call.name == "mul" and node.uses[1:] == node.uses[:1]
        )

    def _skip(self, node: Node, operands: dict[int, _Tokens]) -> tuple[Any, Dead] | None:
        """The operator that a matmul becomes, and the tokens that it leaves out."""
        if node.call is None or node.call.op not in (aten.mm.default, aten.addmm.default):
            return None
        (a, b), first = (use.type.shape for use in node.uses[-2:]), len(node.uses) - 2
        if set(node.call.kwargs.values()) - {1} or (first and node.uses[0].type.ndim != 1):
            return None
        is_head = any(is_same(shape, (self._count, self._logits.shape[-1])) for shape in (a, a[::-1], b, (a[0], b[1])))
        if is_head and self._touches_logits(node):
            dead = Dead.UNLABELLED
        elif self._attentions:
            dead = Dead.UNSEEN
        else:
            return None
        zeros = {(i - first, x.layout) for i, x in operands.items() if x.zero >= dead}
        if not first and zeros & {(0, self._layout(1)), (1, self._layout(0))}:
            return (ops.live_outer, dead) if hint(a[0] * b[1]) >= MIN_WEIGHT else None
        is_backward = self._origins[node].backward or any(x.zero for x in operands.values())
        if is_backward and (0, self._layout(0)) not in zeros:
            return None
        has_tokens = is_same(a[:1], [self._count]) and hint(math.prod(b)) >= MIN_WEIGHT
        return (ops.live_mm, dead) if has_tokens and self._is_weight(node.uses[-1].value) else None

    def _is_weight(self, value: Value) -> bool:
        node = self._producer[value]
        return node.role is Role.PARAMETER or (len(node.uses) == 1 and self._is_weight(node.uses[0].value))

    def _touches_logits(self, node: Node) -> bool:
        return not self._around_logits.isdisjoint((*node.results, *(use.value for use in node.uses)))

    @functools.cached_property
    def _around_logits(self) -> set[Value]:
        """The logits and their gradient, with what lies between those and the nearest matmuls."""
        calls = [(node, node.call.op) for node in self._origins if node.call]
        found, stack = set(), [node.uses[0].value for node, op in calls if op is ops.top_logit]
        while stack:
            found.add(value := stack.pop())
            if not is_heavy(node := self._producer[value]):
                stack += [
                    x.value for x in node.uses if hint(math.prod(x.type.shape)) == hint(math.prod(self._logits.shape))
                ]
        later = set[Value]()
        for node, op in calls:
            if op is ops.logits_gradient or not (is_heavy(node) or later.isdisjoint(use.value for use in node.uses)):
                later.update(node.results)
        return found | later


class _Flags:
    """Makes the nodes that flag the live tokens, with copies of the cheap ones that they need, which may come late."""

    def __init__(self, producer: Mapping[Value, Node]) -> None:
        self._producer = producer
        self._made: dict[Any, Node] = {}
        self._copies: dict[Node, Node] = {}
        self._slots: dict[Use, int] = {}

    @property
    def nodes(self) -> Iterable[Node]:
        return self._made.values()

    def copied(self, use: Use) -> Use:
        node = self._producer[use.value]
        if node.role is Role.INPUT:
            return use
        if node.call is None or is_heavy(node) or not is_recomputable(node):
            raise _Unproved
        if node not in self._copies:
            self._copies[node] = self._node(node.call, tuple(map(self.copied, node.uses)))
        return Use(self._copies[node].results[node.results.index(use.value)], use.views)

    def made(self, op: Any, args: Sequence[Any], result: TensorType) -> Use:
        return Use(self._node(*call_of(op, args, [result])).results[0])

    def mirrored(self, use: Use) -> Use:
        return self.made(ops.mirrored, [use, self._slots.setdefault(use, len(self._slots))], use.type)

    def _node(self, call: Call, uses: tuple[Use, ...]) -> Node:
        if (call, uses) not in self._made:
            name = f":live.{call.name}.{len(self._made)}"
            results = tuple(Value(f"{name}.{i}" if i else name, type) for i, type in enumerate(call.results))
            self._made[call, uses] = Node(name, Role.COMPUTE, uses, results, call)
        return self._made[call, uses]


def _with_flags(node: Node, op: Any, live: Use) -> Node:
    if op is ops.live_mm and len(node.uses) == 2:
        return calling(node, op, [None, *node.uses, live])
    return calling(node, op, [*node.uses, live])


def _without_unread(origins: Mapping[Node, Origin], replaced: set[Value]) -> dict[Node, Origin]:
    """Without the nodes that were needed only for the `replaced` values."""
    read, dropped = set[Value](), set[Node]()
    for node in reversed(list(origins)):
        if node.call and not replaced.isdisjoint(node.results) and read.isdisjoint(node.results):
            dropped.add(node)
        (replaced if node in dropped else read).update(use.value for use in node.uses)
    return {node: origin for node, origin in origins.items() if node not in dropped}


def _mask_of(attention: Node) -> tuple[Any, ...]:
    """Its queries' marks, its keys' marks, and whether it is causal."""
    named = arguments_of(attention)
    return named["query_marks"], named["key_marks"], named["causal"]
