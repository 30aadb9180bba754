"""Leaving out the tokens that cannot reach a result, wherever passes/dead_tokens/ proves that exact.

mm(x, w)                    ->    live_mm(x, w, live)
attention(q, k, v, marks)   ->    attention(q, k, v, where(live, marks, least))
routed_experts(x, choices)  ->    routed_experts(x, where(live, choices, -1))
"""

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from autopar import ops
from autopar.analysis.rules import Bottleneck, operator_of
from autopar.analysis.rules.experts import is_experts
from autopar.analysis.rules.microbatches import is_marker
from autopar.frontend.origin import Origin
from autopar.ir.graph import Node, Use
from autopar.ir.layout import Shape
from autopar.ir.sizes import hint, is_same
from autopar.passes.dead_tokens.attention import ATTENTIONS, BACKWARDS
from autopar.passes.dead_tokens.flags import Flags
from autopar.passes.dead_tokens.matmuls import Reach
from autopar.passes.dead_tokens.proof import Proof, Skip, Unproved
from autopar.passes.dead_tokens.step import Step
from autopar.passes.dead_tokens.walk import prove
from autopar.passes.editing import arguments_of, call_of, calling, new_node, without_dead
from autopar.passes.views import reshape

aten = torch.ops.aten


def skip_dead_tokens(origins: Mapping[Node, Origin], device: str) -> Mapping[Node, Origin]:
    """The nodes, with flags for the live tokens."""
    step = Step(origins)
    if not (proofs := find_proofs(step)):
        return origins
    flags = Flags(step, is_mirrored=device != "cpu")
    return with_flags(step, flags, skipping(step, proofs, flags))


def skipping(step: Step, proofs: list[Proof], flags: Flags) -> dict[Node, list[Node]]:
    """What takes the place of each node that leaves tokens out."""
    found = {
        node: [with_live(node, skip, flags.of_rows(proof, skip))]
        for proof in proofs
        for node, skip in proof.skips.items()
    }
    return found | _with_new_marks(step, proofs, flags) | _with_new_choices(step, proofs, flags)


def with_live(matmul: Node, skip: Skip, live: Use) -> Node:
    bias = [None] if skip.op is ops.live_mm and len(matmul.uses) == 2 else []
    return calling(matmul, skip.op, [*bias, *matmul.uses, live])


def with_flags(step: Step, flags: Flags, new: Mapping[Node, list[Node]]) -> Mapping[Node, Origin]:
    """The step, with the `new` nodes in place of the old. The flags come first, so that equal blocks stay equal."""
    origins, nodes = step.origins, list(step.origins)
    at = next(i for i, node in enumerate(nodes) if i >= step.start and node.call)
    origin = replace(origins[nodes[at - 1 if step.start else at]], backward=False)
    found = {node: origins[node] for node in nodes[:at]} | dict.fromkeys(flags.made.values(), origin)
    return without_dead(found | {x: origins[node] for node in nodes[at:] for x in new.get(node, [node])})


def find_proofs(step: Step) -> list[Proof]:
    """One for the tokens of each masked self-attention, and failing that, one for each head alone."""
    found: list[Proof] = []

    def attempt(grid: Shape, in_all_layers: bool) -> None:
        if hint(math.prod(grid)) <= 1:
            return
        for tail in dict.fromkeys([_tail(step, grid), frozenset()]):
            with contextlib.suppress(Unproved):
                proof = prove(step, grid, Reach(in_all_layers, tail))
                if all(x.skips.keys().isdisjoint(proof.skips) for x in found):
                    found.append(proof)
                    return

    for grid in dict.fromkeys(_grids_of_attentions(step)):
        attempt(grid, in_all_layers=True)
    for grid in dict.fromkeys(_grid_of(x) for x in step.heads if not any(x in proof.skips for proof in found)):
        attempt(grid, in_all_layers=False)
    return found


def _tail(step: Step, grid: Shape) -> frozenset[Node]:
    """The nodes after the last attention, in both passes, of a model that labels its tokens and is not causal.

    A causal model labels most tokens that can be seen, so its last block is better left equal to the others.
    """
    nodes = list(step.origins)
    attentions = [node for node in nodes if is_marker(node, *ATTENTIONS)]
    if not attentions or any(arguments_of(node)["causal"] for node in attentions):
        return frozenset()
    if not any(is_same(_grid_of(head), grid) for head in step.heads):
        return frozenset()
    later = nodes[nodes.index(attentions[-1]) + 1 :]
    return frozenset(itertools.takewhile(lambda node: not is_marker(node, *BACKWARDS), later))


def _grids_of_attentions(step: Step) -> Iterator[Shape]:
    for named in (arguments_of(node) for node in step.origins if is_marker(node, *ATTENTIONS)):
        queries, keys = (named[name].type.shape[:3:2] for name in "qk")
        if (named["key_marks"] or named["causal"]) and is_same(queries, keys):
            yield queries


def _grid_of(head: Node) -> Shape:
    """The finest way in which its input is viewed, such as by row and position."""
    a = head.uses[-2]
    grids = (type.shape[:-1] for type in (a.value.type, *(view.results[0] for view in a.views)))
    return max((grid for grid in grids if is_same([math.prod(grid)], a.type.shape[:1])), key=len)


def _with_new_marks(step: Step, proofs: list[Proof], flags: Flags) -> dict[Node, list[Node]]:
    """The attentions, in which dead queries see nothing. Backward must do as forward did, so equal marks go together.

    If the host needs mirrors to read the flags, the marks get theirs at the same time.
    """
    groups: dict[tuple[Use, Use], list[Node]] = {}
    for node in list(step.origins)[step.start :]:
        if node.call and operator_of(node.call.op).bottleneck is Bottleneck.ATTENTION:
            marks = [arguments_of(node)[name] for name in ("query_marks", "key_marks")]
            if all(x and x.value in step.cheap for x in marks):
                groups.setdefault((flags.copied(marks[0]), flags.copied(marks[1])), []).append(node)
    found: dict[Node, list[Node]] = {}
    for (queries, keys), nodes in groups.items():
        if proof := next((proof for proof in proofs if proof.idle.issuperset(nodes)), None):
            queries = flags.without_dead_queries(proof, queries)
        elif not flags.is_mirrored:
            continue
        marks = [flags.mirrored(queries), flags.mirrored(keys)]
        found |= {node: [with_arguments(node, query_marks=marks[0], key_marks=marks[1])] for node in nodes}
    return found


def _with_new_choices(step: Step, proofs: list[Proof], flags: Flags) -> dict[Node, list[Node]]:
    """The layers of experts, in which dead tokens choose none."""
    groups: dict[Use, list[Node]] = {}
    for node in filter(is_experts, step.origins):
        groups.setdefault(arguments_of(node)["choices"], []).append(node)
    found: dict[Node, list[Node]] = {}
    for choices, nodes in groups.items():
        if proof := next((proof for proof in proofs if proof.idle.issuperset(nodes)), None):
            dead = reshape(flags.dead(proof), (choices.type.shape[0], 1))
            mask = new_node(
                f"{nodes[0].name}.live", aten.masked_fill.Scalar, [choices, dead, -1], choices.type, nodes[0]
            )
            found |= {node: [with_arguments(node, choices=Use(mask.results[0]))] for node in nodes}
            found[nodes[0]].insert(0, mask)
    return found


def with_arguments(node: Node, **changed: Any) -> Node:
    assert node.call is not None
    call, uses = call_of(node.call.op, list((arguments_of(node) | changed).values()), node.call.results)
    return replace(node, uses=uses, call=replace(node.call, args=call.args, operands=call.operands))
