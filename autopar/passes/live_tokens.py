"""Leaving out the tokens that cannot reach a result, wherever passes/dead_tokens/ proves that exact.

mm(x, w)                    ->    live_mm(x, w, live)
attention(q, k, v, marks)   ->    attention(q, k, v, where(live, marks, least))
routed_experts(x, choices)  ->    routed_experts(x, where(live, choices, -1))
"""

import contextlib
import functools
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
from autopar.ir.graph import Call, Node, Role, TensorType, Use, Value
from autopar.ir.layout import Shape
from autopar.ir.sizes import hint, is_same, settled
from autopar.passes.dead_tokens.attention import ATTENTIONS, BACKWARDS
from autopar.passes.dead_tokens.matmuls import Reach
from autopar.passes.dead_tokens.proof import Dead, Gate, Proof, Skip, Test, Unproved
from autopar.passes.dead_tokens.step import Step
from autopar.passes.dead_tokens.walk import prove
from autopar.passes.editing import arguments_of, call_of, calling, new_node, without_dead
from autopar.passes.views import narrow, permute, reshape

aten = torch.ops.aten


def skip_dead_tokens(origins: Mapping[Node, Origin], device: str) -> Mapping[Node, Origin]:
    """The nodes, with flags for the live tokens. Those come first, so that equal blocks stay equal."""
    step = Step(origins)
    if not (proofs := _proofs(step)):
        return origins
    flags, nodes, new = _Flags(step, is_mirrored=device != "cpu"), list(origins), {}
    for proof in proofs:
        for node, skip in proof.skips.items():
            bias = [None] if skip.op is ops.live_mm and len(node.uses) == 2 else []
            new[node] = [calling(node, skip.op, [*bias, *node.uses, flags.of_rows(proof, skip)])]
    new |= _with_new_marks(step, proofs, flags) | _with_new_choices(step, proofs, flags)
    at = next(i for i, node in enumerate(nodes) if i >= step.start and node.call)
    origin = replace(origins[nodes[at - 1 if step.start else at]], backward=False)
    found = {node: origins[node] for node in nodes[:at]} | dict.fromkeys(flags.made.values(), origin)
    return without_dead(found | {x: origins[node] for node in nodes[at:] for x in new.get(node, [node])})


def _proofs(step: Step) -> list[Proof]:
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


def _with_new_marks(step: Step, proofs: list[Proof], flags: "_Flags") -> dict[Node, list[Node]]:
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
        found |= {node: [_with_arguments(node, query_marks=marks[0], key_marks=marks[1])] for node in nodes}
    return found


def _with_new_choices(step: Step, proofs: list[Proof], flags: "_Flags") -> dict[Node, list[Node]]:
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
            found |= {node: [_with_arguments(node, choices=Use(mask.results[0]))] for node in nodes}
            found[nodes[0]].insert(0, mask)
    return found


def _with_arguments(node: Node, **changed: Use) -> Node:
    assert node.call is not None
    call, uses = call_of(node.call.op, list((arguments_of(node) | changed).values()), node.call.results)
    return replace(node, uses=uses, call=replace(node.call, args=call.args, operands=call.operands))


class _Flags:
    """Makes the nodes that flag the live tokens, with copies of the cheap ones that they need, which may come late."""

    def __init__(self, step: Step, is_mirrored: bool) -> None:
        self._producer, self.is_mirrored = step.producer, is_mirrored
        self.made: dict[Any, Node] = {}
        self._slots: dict[Use, int] = {}
        self.copied, self._live = functools.cache(self._copied), functools.cache(self._find_live)

    def of_rows(self, proof: Proof, skip: Skip) -> Use:
        """A flag for each token that a matmul goes over."""
        live = narrow(self._live(proof, skip.dead), len(proof.grid) - 1, *skip.span)
        live = permute(live, range(live.type.ndim)[::-1]) if skip.is_by_position else live
        return self.mirrored(reshape(live, (settled(math.prod(live.type.shape)),)))

    def dead(self, proof: Proof) -> Use:
        return self._new(aten.logical_not.default, [self._live(proof, Dead.UNSEEN)], proof.grid)

    def without_dead_queries(self, proof: Proof, marks: Use) -> Use:
        live = reshape(self._live(proof, Dead.UNSEEN), (*proof.grid, 1))
        least = self._new(aten.full.default, [[], torch.iinfo(marks.type.dtype).min], (), marks.type.dtype)
        return self._new(aten.where.self, [live, marks, least], (*proof.grid, marks.type.shape[2]), marks.type.dtype)

    def mirrored(self, use: Use) -> Use:
        if not self.is_mirrored:
            return use
        return self._new(
            ops.mirrored, [use, self._slots.setdefault(use, len(self._slots))], use.type.shape, use.type.dtype
        )

    def _find_live(self, proof: Proof, dead: Dead) -> Use:
        grid = proof.grid
        if dead is Dead.UNREAD:
            passed = ([self._passed(gate, grid) for gate in proof.gates if gate in gates] for gates in proof.exits)
            exits = [self._joined(aten.logical_and.default, each) for each in passed]
            return self._joined(
                aten.logical_or.default, exits or [self._new(aten.full.default, [[*grid], False], grid)]
            )
        live = self._live(proof, Dead.UNREAD)
        sights = [(x, [marks and self.copied(marks) for marks in x[:2]]) for x in proof.sights]
        # What is seen under the causal flag depends on the last live token, so those come second.
        for args in dict.fromkeys((*marks, x.causal) for x, marks in sorted(sights, key=lambda x: x[0].causal)):
            live = self._new(ops.seen_tokens, [live, *args], grid)
        for args in dict.fromkeys((*marks, x.is_own) for x, marks in sights if x.has_fill):
            live = self._new(ops.blind_rows, [live, *args], grid)
        return live

    def _passed(self, gate: Gate, grid: Shape) -> Use:
        (start, length), test, x = gate.span, gate.test, gate.tensor and self.copied(gate.tensor)
        shape = (*grid[:-1], length)
        if x is None:
            x = self._new(aten.full.default, [[*shape], True], shape)
        elif test is Test.INDEXED:
            x = self._new(aten.remainder.Scalar, [x, length], x.type.shape, torch.int64)
            positions = self._new(aten.arange.default, [length], (length,), torch.int64)
            x = self._new(aten.eq.Tensor, [reshape(x, (grid[0], 1)), positions], shape)
        elif test is Test.ZERO or x.type.dtype != torch.bool:
            x = self._new(aten.eq.Scalar if test is Test.ZERO else aten.ne.Scalar, [x, 0], shape)
        widths = [start, settled(grid[-1] - start - length)]
        return x if is_same(shape, grid) else self._new(aten.constant_pad_nd.default, [x, widths, 0], grid)

    def _joined(self, op: Any, flags: list[Use]) -> Use:
        return functools.reduce(lambda a, b: self._new(op, [a, b], a.type.shape), flags)

    def _copied(self, use: Use) -> Use:
        if (node := self._producer[use.value]).call is None:
            return use
        copy = self._node(node.call, tuple(map(self.copied, node.uses)))
        return Use(copy.results[node.results.index(use.value)], use.views)

    def _new(self, op: Any, args: list[Any], shape: Shape, dtype: torch.dtype = torch.bool) -> Use:
        return Use(self._node(*call_of(op, args, [TensorType(shape, dtype)])).results[0])

    def _node(self, call: Call, uses: tuple[Use, ...]) -> Node:
        if (call, uses) not in self.made:
            name = f":live.{call.name}.{len(self.made)}"
            results = tuple(Value(f"{name}.{i}" if i else name, type) for i, type in enumerate(call.results))
            self.made[call, uses] = Node(name, Role.COMPUTE, uses, results, call)
        return self.made[call, uses]
