"""The walk over a step's nodes, and what any operator does to a proof by its rule."""

import torch

from autopar.analysis.linearity import keeps_zeros
from autopar.analysis.propagation import strategy_keeping
from autopar.analysis.rules.experts import is_experts
from autopar.analysis.rules.microbatches import is_marker
from autopar.ir.graph import Node
from autopar.ir.layout import Shape, Shard
from autopar.passes.dead_tokens.attention import ATTENTIONS, BACKWARDS, see_attention
from autopar.passes.dead_tokens.exits import exit_by_gates, gate_of, see_index, see_pad
from autopar.passes.dead_tokens.finite import keeps_finite
from autopar.passes.dead_tokens.matmuls import Reach, see_matmul
from autopar.passes.dead_tokens.proof import Dead, Gate, Proof, Tokens, Unproved
from autopar.passes.dead_tokens.step import Step

aten = torch.ops.aten


def prove(step: Step, grid: Shape, reach: Reach) -> Proof:
    """A proof that the heads, and the matmuls within `reach`, may leave tokens out. Raises Unproved."""
    proof = Proof(step, grid)
    for index, node in enumerate(step.origins):
        try:
            _see(proof, node)
        except Unproved:
            exit_by_gates(proof, node)
            _see(proof, node)
        if index >= step.start and is_marker(node, aten.mm.default, aten.addmm.default):
            see_matmul(proof, node, reach)
    if not proof.skips:
        raise Unproved
    return proof


def _see(proof: Proof, node: Node) -> None:
    """Find what is known of a node's results."""
    operands = {i: tokens for i, tokens in enumerate(map(proof.read, node.uses)) if tokens}
    wrong = max((x.wrong for x in operands.values()), default=Dead.NONE)
    if is_marker(node, *ATTENTIONS, *BACKWARDS):
        return see_attention(proof, node, wrong)
    if is_marker(node, aten.constant_pad_nd.default) and see_pad(proof, node, operands.get(0)):
        return None
    if is_marker(node, aten.index.Tensor, aten.index_put.default) and see_index(proof, node, operands):
        return None
    if wrong and not (node.call and keeps_finite(proof.step, node, operands)):
        raise Unproved
    return _see_others(proof, node, operands, wrong) if node.call else None


def _see_others(proof: Proof, node: Node, operands: dict[int, Tokens], wrong: Dead) -> None:
    assert node.call is not None
    gate = gate_of(proof, node, operands)
    if not (operands := operands | dict([gate] if gate else [])):
        return
    position, first = max(operands.items(), key=lambda item: item[1].wrong)
    strategy = strategy_keeping(proof.step.hinted(node.call), position, first.layout, proof.mesh(first.span))
    wanted = [Tokens(layout, first.span) for layout in strategy.operands] if strategy else []
    aligned = {i: x for i, x in operands.items() if wanted and x.is_at(wanted[i])}
    if any(x.wrong for i, x in operands.items() if i not in aligned):
        raise Unproved
    if strategy is None or not aligned:
        return
    gates = aligned.pop(gate[0]).gates if gate and gate[0] in aligned else frozenset()
    for each in frozenset[Gate]().union(*(x.gates for x in aligned.values())):
        if keeps_zeros(node, {i for i, x in aligned.items() if each in x.gates}, proof.step.producer):
            gates |= {each}
    zero = Dead.UNREAD if any(exit <= gates for exit in proof.exits) else _zero_after(proof.step, node, aligned)
    wrong = Dead.NONE if zero >= wrong else wrong
    for value, layout in zip(node.results, strategy.results, strict=True):
        has_tokens = all(isinstance(placement, Shard) for placement in layout)
        if wrong and not (has_tokens and (value.type.dtype.is_floating_point or node.call.op is aten.topk.default)):
            raise Unproved
        if has_tokens and (wrong or zero or gates):
            proof.known[value] = Tokens(layout, first.span, wrong, zero, gates)
    if is_experts(node) and first.wrong and first.is_at(Tokens(proof.flat(0, proof.whole), proof.whole)):
        proof.idle.add(node)


def _zero_after(step: Step, node: Node, operands: dict[int, Tokens]) -> Dead:
    """The most tokens in which a node's results are zero."""
    for dead in sorted({x.zero for x in operands.values() if x.zero}, reverse=True):
        if keeps_zeros(node, {i for i, x in operands.items() if x.zero >= dead}, step.producer):
            return dead
    return Dead.NONE
