"""Which tokens a matmul may leave out, and what that does to its result."""

import math
from collections.abc import Set
from dataclasses import replace
from typing import Any, NamedTuple

from autopar import ops
from autopar.ir.graph import Node, Role, Use, Value
from autopar.ir.sizes import hint, is_same
from autopar.passes.dead_tokens.proof import Dead, Proof, Skip, Tokens
from autopar.passes.dead_tokens.step import Step

MIN_WEIGHT = 2**14
"""Elements. With a smaller weight, finding the live tokens takes as long as multiplying them all."""


class Reach(NamedTuple):
    """The matmuls that may leave tokens out, besides the heads."""

    has_all_layers: bool
    tail: Set[Node] = frozenset()
    """Those after the last attention. Like the heads, they need only the tokens that are read."""


def see_matmul(proof: Proof, node: Node, reach: Reach) -> None:
    """Let it leave tokens out, if they add nothing to a gradient, or else may as well be wrong."""
    assert node.call is not None
    (a, b), has_bias = node.uses[-2:], len(node.uses) == 3
    is_head = node in reach.tail or not proof.step.at_heads.isdisjoint((a.value, b.value))
    if set(node.call.kwargs.values()) - {1} or (has_bias and node.uses[0].type.ndim != 1):
        return
    if not (is_head or reach.has_all_layers):
        return
    dead, left, right = Dead.UNREAD if is_head else Dead.UNSEEN, proof.read(a), proof.read(b)
    for known, dim in () if has_bias else ((left, 1), (right, 0)):
        if known and known.zero and (skip := _skip(proof, ops.live_outer, min(known.zero, dead), known, a, dim)):
            if hint(math.prod(node.results[0].type.shape)) >= MIN_WEIGHT:
                proof.skips[node] = skip
            return
    if hint(math.prod(b.type.shape)) < MIN_WEIGHT or not _is_weight(proof.step, b.value):
        return
    is_last = node in reach.tail or node in proof.step.heads
    if left and left.zero and not has_bias:
        dead = min(left.zero, dead)
    elif proof.step.origins[node].backward or not (is_last or reach.has_all_layers):
        return
    elif not is_last:
        dead = Dead.UNSEEN
    if (left := left or _guessed(proof, a)) and (skip := _skip(proof, ops.live_mm, dead, left, a, 0)):
        known = proof.known.get(result := node.results[0], Tokens(left.layout, left.span))
        proof.skips[node] = skip
        proof.known[result] = known if known.zero >= dead else replace(known, wrong=max(known.wrong, dead))


def _skip(proof: Proof, op: Any, dead: Dead, known: Tokens, a: Use, dim: int) -> Skip | None:
    """If the tokens, and nothing else, lie along an operand's `dim`."""
    if is_same([a.type.shape[op is ops.live_outer]], [proof.count(known.span)]):
        for is_by_position in (False, True)[: len(proof.grid)]:
            if known.layout == proof.flat(dim, known.span, is_by_position):
                return Skip(op, dead, known.span, is_by_position)
    return None


def _guessed(proof: Proof, a: Use) -> Tokens:
    """How the tokens lie in an operand of which nothing is known. If they lie otherwise, the proof fails later."""
    shapes = [a.value.type.shape, *(view.results[0].shape for view in a.views)]
    grid = next((shape[:-1] for shape in reversed(shapes) if len(shape) == 3), proof.grid)
    is_by_position = is_same(grid[::-1], proof.grid) and not is_same(grid, proof.grid)
    return Tokens(proof.flat(0, proof.whole, is_by_position), proof.whole)


def _is_weight(step: Step, value: Value) -> bool:
    node = step.producer[value]
    return node.role is Role.PARAMETER or (len(node.uses) == 1 and _is_weight(step, node.uses[0].value))
