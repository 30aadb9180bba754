"""The nodes that work out, from a call's inputs, which tokens a proof counts as live."""

import functools
import math
from typing import Any

import torch

from autopar import ops
from autopar.ir.graph import Call, Node, Role, TensorType, Use, Value
from autopar.ir.layout import Shape
from autopar.ir.sizes import is_same, settled
from autopar.passes.dead_tokens.proof import Dead, Gate, Proof, Skip, Test
from autopar.passes.dead_tokens.step import Step
from autopar.passes.editing import call_of
from autopar.passes.views import narrow, permute, reshape

aten = torch.ops.aten


class Flags:
    """Makes the nodes that flag the live tokens, with copies of the cheap ones that they need, which may come late."""

    def __init__(self, step: Step, is_mirrored: bool) -> None:
        self._producer, self.is_mirrored = step.producer, is_mirrored
        self.made: dict[Any, Node] = {}
        self._slots: dict[Use, int] = {}
        self.copied, self.live = functools.cache(self._copied), functools.cache(self._find_live)

    def of_rows(self, proof: Proof, skip: Skip) -> Use:
        """A flag for each token that a matmul goes over."""
        live = narrow(self.live(proof, skip.dead), len(proof.grid) - 1, *skip.span)
        live = permute(live, range(live.type.ndim)[::-1]) if skip.is_by_position else live
        return self.mirrored(reshape(live, (settled(math.prod(live.type.shape)),)))

    def dead(self, proof: Proof) -> Use:
        return self.new(aten.logical_not.default, [self.live(proof, Dead.UNSEEN)], proof.grid)

    def without_dead_queries(self, proof: Proof, marks: Use) -> Use:
        live = reshape(self.live(proof, Dead.UNSEEN), (*proof.grid, 1))
        least = self.new(aten.full.default, [[], torch.iinfo(marks.type.dtype).min], (), marks.type.dtype)
        return self.new(aten.where.self, [live, marks, least], (*proof.grid, marks.type.shape[2]), marks.type.dtype)

    def mirrored(self, use: Use) -> Use:
        if not self.is_mirrored:
            return use
        return self.new(
            ops.mirrored, [use, self._slots.setdefault(use, len(self._slots))], use.type.shape, use.type.dtype
        )

    def _find_live(self, proof: Proof, dead: Dead) -> Use:
        grid = proof.grid
        if dead is Dead.UNREAD:
            passed = ([self._passed(gate, grid) for gate in proof.gates if gate in gates] for gates in proof.exits)
            exits = [self._joined(aten.logical_and.default, each) for each in passed]
            return self._joined(aten.logical_or.default, exits or [self.new(aten.full.default, [[*grid], False], grid)])
        live = self.live(proof, Dead.UNREAD)
        sights = [(x, [marks and self.copied(marks) for marks in x[:2]]) for x in proof.sights]
        # What is seen under the causal flag depends on the last live token, so those come second.
        for args in dict.fromkeys((*marks, x.causal) for x, marks in sorted(sights, key=lambda x: x[0].causal)):
            live = self.new(ops.seen_tokens, [live, *args], grid)
        for args in dict.fromkeys((*marks, x.is_own) for x, marks in sights if x.has_fill):
            live = self.new(ops.blind_rows, [live, *args], grid)
        return live

    def _passed(self, gate: Gate, grid: Shape) -> Use:
        (start, length), test, x = gate.span, gate.test, gate.tensor and self.copied(gate.tensor)
        shape = (*grid[:-1], length)
        if x is None:
            x = self.new(aten.full.default, [[*shape], True], shape)
        elif test is Test.INDEXED:
            x = self.new(aten.remainder.Scalar, [x, length], x.type.shape, torch.int64)
            positions = self.new(aten.arange.default, [length], (length,), torch.int64)
            x = self.new(aten.eq.Tensor, [reshape(x, (grid[0], 1)), positions], shape)
        elif test is Test.ZERO or x.type.dtype != torch.bool:
            x = self.new(aten.eq.Scalar if test is Test.ZERO else aten.ne.Scalar, [x, 0], shape)
        widths = [start, settled(grid[-1] - start - length)]
        return x if is_same(shape, grid) else self.new(aten.constant_pad_nd.default, [x, widths, 0], grid)

    def _joined(self, op: Any, flags: list[Use]) -> Use:
        return functools.reduce(lambda a, b: self.new(op, [a, b], a.type.shape), flags)

    def _copied(self, use: Use) -> Use:
        if (node := self._producer[use.value]).call is None:
            return use
        copy = self._node(node.call, tuple(map(self.copied, node.uses)))
        return Use(copy.results[node.results.index(use.value)], use.views)

    def new(self, op: Any, args: list[Any], shape: Shape, dtype: torch.dtype = torch.bool) -> Use:
        return self.several(op, args, [TensorType(shape, dtype)])[0]

    def several(self, op: Any, args: list[Any], types: list[TensorType]) -> list[Use]:
        return list(map(Use, self._node(*call_of(op, args, types)).results))

    def _node(self, call: Call, uses: tuple[Use, ...]) -> Node:
        if (call, uses) not in self.made:
            name = f":live.{call.name}.{len(self.made)}"
            results = tuple(Value(f"{name}.{i}" if i else name, type) for i, type in enumerate(call.results))
            self.made[call, uses] = Node(name, Role.COMPUTE, uses, results, call)
        return self.made[call, uses]
