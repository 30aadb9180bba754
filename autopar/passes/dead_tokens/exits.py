"""The operators by which a model reads only some tokens, and their backward: masks, slices and indexing."""

import math
from collections.abc import Mapping
from dataclasses import replace

import torch

from autopar.analysis.linearity import is_zeros
from autopar.analysis.rules.microbatches import is_marker
from autopar.ir.graph import Node, Role, TensorType, Use, Value
from autopar.ir.sizes import is_same, settled, surely
from autopar.passes.dead_tokens.proof import Dead, Gate, Proof, Span, Test, Tokens
from autopar.passes.dead_tokens.step import Step
from autopar.passes.views import reshape

aten = torch.ops.aten


def exit_by_gates(proof: Proof, node: Node) -> None:
    """A mask becomes an exit only where the proof needs one, as a later mask may stop more tokens."""
    for use in node.uses:
        if (known := proof.known.get(use.value)) and known.wrong and known.gates:
            proof.add_exit(*known.gates)
            proof.known[use.value] = replace(known, wrong=Dead.NONE, zero=Dead.UNREAD)


def gate_of(proof: Proof, node: Node, operands: Mapping[int, Tokens]) -> tuple[int, Tokens] | None:
    """The operand that a node masks tokens with. Backward, which may know no other, repeats forward's gates."""
    call, positions, test = node.call, [0, 1], Test.NONZERO
    assert call is not None
    if call.op is aten.where.self and is_zeros(proof.step.producer[node.uses[2].value]):
        positions = [0]
    elif call.op is aten.masked_fill.Scalar and surely(call.args[2] == 0):
        positions, test = [1], Test.ZERO
    elif call.op is not aten.mul.Tensor or len(node.uses) != 2:
        return None
    spans = dict.fromkeys(x.span for x in operands.values() if x.wrong)
    for position in positions:
        if position in operands or (mask := _mask_behind(proof.step, node.uses[position])) is None:
            continue
        for span in spans or dict.fromkeys(gate.span for gate in proof.gates):
            if not is_same([math.prod(mask.type.shape)], [proof.count(span)]):
                continue
            gate = Gate(span, test, reshape(mask, (*proof.grid[:-1], span.length)))
            flat = Use(Value("", TensorType((settled(proof.count(span)),), torch.bool)))
            layout = proof.moved(proof.flat(0, span), span, reshape(flat, mask.type.shape).views)
            if layout and (spans or gate in proof.gates):
                proof.gates[gate] = None
                return position, Tokens(layout, span, gates=frozenset([gate]))
    return None


def _mask_behind(step: Step, use: Use) -> Use | None:
    """An operand before its casts and its expansion, if it can be made again without any rounding."""
    if use.value not in step.cheap:
        return None
    if use.views and (view := use.views[-1]).op is aten.expand.default and view.operands[0].ndim == use.type.ndim:
        return _mask_behind(step, Use(use.value, use.views[:-1]))
    node = step.producer[use.value]
    if node.role is Role.INPUT or not use.type.dtype.is_floating_point:
        return use
    is_cast = is_marker(node, aten._to_copy.default) and all(x.op is aten.reshape.default for x in use.views)
    return _mask_behind(step, reshape(node.uses[0], use.type.shape)) if is_cast else None


def see_pad(proof: Proof, node: Node, known: Tokens | None) -> bool:
    """Whether it puts zeros around a span, as the backward of a slice does."""
    assert node.call is not None
    (_, widths, fill), (before,), (after,) = node.call.args, node.call.operands, node.call.results
    dim = before.ndim - len(widths) // 2
    if fill or not widths or not is_same(widths[:-2], [0] * (len(widths) - 2)):
        return False
    if known and proof.has_positions(known, before, dim):
        span = Span(settled(known.span.start - widths[-2]), after.shape[dim])
        if not all(surely(x >= 0) for x in (*widths, span.start, proof.grid[-1] - span.start - span.length)):
            return False
        proof.known[node.results[0]] = replace(known, span=span)
        return True
    is_pick = frozenset([Gate(Span(widths[-2], before.shape[dim]))]) in proof.exits
    rows = [d for d, size in enumerate(after.shape) if d != dim and is_same([size], proof.grid[:1])]
    if known or not (is_pick and len(proof.grid) == 2 and rows and is_same([after.shape[dim]], proof.grid[1:])):
        return False
    proof.known[node.results[0]] = Tokens(proof.along(rows[0], dim), proof.whole, zero=Dead.UNREAD)
    return True


def see_index(proof: Proof, node: Node, operands: Mapping[int, Tokens]) -> bool:
    """Whether it is `x[arange(rows), positions]`, or the backward of that."""
    assert node.call is not None
    if len(indices := node.call.bind(node.uses)[0][1]) != 2 or None in indices or operands.keys() - {0}:
        return False
    (rows, positions), x = indices, node.uses[0]
    counts = not rows.views and is_marker(proof.step.producer[rows.value], aten.arange.default)
    fits = rows.type.ndim == 1 and is_same(x.type.shape[:2], proof.grid) and positions.type.dtype == torch.int64
    if not (counts and fits and is_same((*rows.type.shape, *positions.type.shape), proof.grid[:1] * 2)):
        return False
    gate, tokens = Gate(proof.whole, Test.INDEXED, positions), Tokens(proof.along(0, 1), proof.whole)
    if node.call.op is aten.index_put.default:
        if is_exit := frozenset([gate]) in proof.exits and is_zeros(proof.step.producer[x.value]):
            proof.known[node.results[0]] = replace(tokens, zero=Dead.UNREAD)
        return is_exit
    if is_exit := 0 in operands and operands[0].is_at(tokens) and positions.value in proof.step.cheap:
        proof.add_exit(gate)
    return is_exit
