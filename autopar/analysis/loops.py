"""Chunk loops: some of a stage's nodes, run again and again on a window of one factor.

A loop is one more mesh axis whose devices take turns, so the rules that shard an operator also chunk it. Inside a
loop every value is sharded along that axis. What the loop reads from outside is cut or read whole, and what it
leaves behind is joined or, if partial, accumulated.
"""

import functools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from autopar.analysis.rules import rule_of
from autopar.analysis.schedule import Convert, Instruction, Local, Run, Schedule
from autopar.analysis.strategies import read_through, split_call
from autopar.errors import PlanError
from autopar.ir.decisions import Chunking, Decisions, Split, Strategy
from autopar.ir.graph import Node
from autopar.ir.layout import Partial, Placement, Shard
from autopar.ir.mesh import Mesh


@dataclass(frozen=True, eq=False)
class Loop:
    size: int
    width: int
    body: tuple[Run | Convert, ...]
    strategies: Mapping[Node, Strategy]
    """With the loop as their last axis."""
    placements: Mapping[Local, Placement]
    """Along the loop, of each value that the body makes."""
    cuts: tuple[tuple[Local, Placement], ...]
    """What the body reads from outside, and how."""
    turns: int = 0
    """As in `Chunking`."""

    @property
    def count(self) -> int:
        return -(-self.size // self.width)

    @property
    def inputs(self) -> tuple[Local, ...]:
        return tuple(dict.fromkeys(local for local, _ in self.cuts))

    @property
    def outputs(self) -> tuple[Local, ...]:
        """Only those that something else reads are ever whole."""
        return tuple(self.placements)


Looped = Sequence[Instruction | Loop]


def with_loops(steps: Schedule, decisions: Decisions) -> list[Looped]:
    stages: list[Looped] = list(steps)
    for chunking in decisions.chunkings:
        stages[chunking.stage] = Wiring(stages[chunking.stage], decisions.mesh).enclose(chunking)
    return stages


class Wiring:
    """What depends on what in one stage. Sets of instructions are bit masks; conversions count as wires."""

    def __init__(self, steps: Looped, mesh: Mesh) -> None:
        self.steps, self._mesh = steps, mesh
        self.origin: dict[Local, tuple[int, Local]] = {}
        """The instruction that computes each value, and the value as that leaves it."""
        self.readers: list[list[tuple[int, int]]] = [[] for _ in steps]
        """Of each instruction's results: the instruction, and the position among its inputs."""
        self._above, self._below = [0] * len(steps), [0] * len(steps)
        for index, step in enumerate(steps):
            if isinstance(step, Convert):
                self.origin.update((step.outputs[0], self.origin[x]) for x in step.inputs if x in self.origin)
                continue
            for position, local in enumerate(step.inputs):
                if local in self.origin:
                    maker = self.origin[local][0]
                    self.readers[maker].append((index, position))
                    self._above[index] |= self._above[maker] | 1 << maker
            self.origin.update((local, (index, local)) for local in step.outputs)
        for index in reversed(range(len(steps))):
            for reader, _ in self.readers[index]:
                self._below[index] |= self._below[reader] | 1 << reader

    def extended(self, index: int, split: Split, size: int) -> Strategy | None:
        """An instruction's strategy in a loop over `split`, if it has one."""
        step = self.steps[index]
        if not isinstance(step, Run) or step.node.call is None:
            return None
        factor = rule_of(step.node.call).by_name.get(split.factor)
        if factor is None or not factor.loops or any(isinstance(placement, Partial) for placement in factor.operands):
            return None
        return split_call(step.node.call, (*step.strategy.splits, split), (*self._mesh, size))

    def is_convex(self, members: Mapping[int, Strategy]) -> bool:
        """Whether no path leaves the loop and comes back."""
        above = functools.reduce(operator.or_, map(self._above.__getitem__, members), 0)
        below = functools.reduce(operator.or_, map(self._below.__getitem__, members), 0)
        return not above & below & ~sum(1 << index for index in members)

    def fits(self, index: int, members: Mapping[int, Strategy], size: int) -> bool:
        """Whether a member reads, and is read by, the other members chunk for chunk."""
        edges = [(index, position) for position in range(len(self.steps[index].inputs))] + self.readers[index]
        for reader, position in edges:
            local = self.steps[reader].inputs[position]
            maker, made = self.origin.get(local, (-1, local))
            if maker in members and reader in members:
                given = members[maker].results[self.steps[maker].outputs.index(made)][-1]
                if not isinstance(given, Shard) or given != self._root(reader, position, members[reader], size):
                    return False
        return True

    def enclose(self, chunking: Chunking) -> Looped:
        """The stage with a loop in it. What the loop does not need moves behind it."""
        size, members = chunking.size, {}
        for index, step in enumerate(self.steps):
            if isinstance(step, Run) and step.node in chunking.splits:
                members[index] = self.extended(index, chunking.splits[step.node], size)
        if not members:
            return self.steps
        valid = {index: strategy for index, strategy in members.items() if strategy}
        if valid != members or not self.is_convex(valid) or not all(self.fits(i, valid, size) for i in valid):
            raise PlanError(f"the plan is damaged: {next(iter(chunking.splits)).name} cannot be in such a loop")

        read = {local for index in valid for local in self.steps[index].inputs}
        body, strategies = [], {}
        placements: dict[Local, Placement] = {}
        cuts: dict[tuple[Local, Placement], None] = {}
        for index, step in enumerate(self.steps):
            if isinstance(step, Convert) and step.inputs[0] in placements and step.outputs[0] in read:
                placements[step.outputs[0]] = placements[step.inputs[0]]
            elif isinstance(step, Run) and index in valid:
                strategies[step.node] = valid[index]
                for position, local in enumerate(step.inputs):
                    if local not in placements:
                        cuts[local, self._root(index, position, valid[index], size)] = None
                placements.update(zip(step.outputs, (layout[-1] for layout in valid[index].results), strict=True))
            else:
                continue
            body.append(step)
        loop = Loop(size, chunking.width, tuple(body), strategies, placements, tuple(cuts), chunking.turns)

        inside, first = set(map(id, body)), min(valid)
        needed, before = set(loop.inputs), set(map(id, self.steps[:first]))
        for step in reversed(self.steps[first:]):
            if id(step) not in inside and not needed.isdisjoint(step.outputs):
                needed.update(step.inputs)
                before.add(id(step))
        after = [step for step in self.steps if id(step) not in before and id(step) not in inside]
        return [*(step for step in self.steps if id(step) in before), loop, *after]

    def _root(self, index: int, position: int, strategy: Strategy, size: int) -> Placement:
        step = self.steps[index]
        assert isinstance(step, Run)
        return read_through(step.node.uses[position].views, strategy.operands[position], (*self._mesh, size)).root[-1]
