"""Chunk loops: some of a phase's nodes, run again and again on a window of one factor.

A loop is one more mesh axis whose devices take turns, so the rules that shard an operator also chunk it. Inside a
loop every value is sharded along that axis. What the loop reads from outside is cut or read whole, and what it
leaves behind is joined or, if partial, accumulated.

A *staggered* loop hides its collectives. Each turn runs until it has started one, and then gives way to the next:

    plain:      matmul 1, send 1, wait 1, add 1, matmul 2, send 2, wait 2, add 2
    staggered:  matmul 1, send 1, matmul 2, send 2, wait 1, add 1, wait 2, add 2

It also takes in the conversions at its two ends, so a matmul and its collective are enough for one.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence

from autopar.analysis.rules import is_barrier, rule_of
from autopar.analysis.strategies import read_through, split_call
from autopar.errors import PlanError
from autopar.ir.decisions import Chunking, Decisions, Split, Strategy
from autopar.ir.graph import When
from autopar.ir.layout import Partial, Placement, Shard, is_even, is_valid
from autopar.ir.mesh import Mesh
from autopar.schedule.instructions import Convert, Instruction, Local, Loop, Order, Run

Looped = Sequence[Instruction | Loop]


def with_loops(order: Order, decisions: Decisions) -> list[Looped]:
    """Each phase's instructions, with those that the decisions chunk enclosed in loops."""
    phases: list[Looped] = list(order)
    for chunking in decisions.chunkings:
        phases[chunking.phase] = Wiring(phases[chunking.phase], decisions.mesh).enclose(chunking)
    return phases


def converts_in_chunks(conversion: Convert, cut: Placement, size: int, mesh: Mesh) -> bool:
    """Whether a loop over `size` indices can convert each chunk by itself: the mesh must leave that digit alone."""
    if not isinstance(cut, Shard) or conversion.compression or conversion.outputs[0].when is not When.EACH:
        return False
    shape, layouts = (
        conversion.inputs[0].value.type.shape,
        (x.layout for x in (*conversion.inputs, *conversion.outputs)),
    )
    return all(is_valid((*x, cut), shape, (*mesh, size)) and is_even(x, shape, mesh) for x in layouts)


class Wiring:
    """The dependencies between one phase's instructions, which say what can share a loop.

    Instructions go by their position. A conversion is looked through, as it can be in a loop or outside it.
    """

    def __init__(self, instructions: Looped, mesh: Mesh) -> None:
        self.instructions, self._mesh = instructions, mesh
        self._barriers = [i for i, x in enumerate(instructions) if isinstance(x, Run) and is_barrier(x.node)]
        self.origin: dict[Local, tuple[int, Local]] = {}
        """The instruction that computes each value, and the value as that leaves it."""
        self.readers: list[list[tuple[int, int]]] = [[] for _ in instructions]
        """Of each instruction's results: the instruction, and the position among its inputs."""
        # Each instruction's ancestors and descendants, as bit masks.
        self._above, self._below = [0] * len(instructions), [0] * len(instructions)
        for index, instruction in enumerate(instructions):
            if isinstance(instruction, Convert):
                self.origin.update(
                    (instruction.outputs[0], self.origin[x]) for x in instruction.inputs if x in self.origin
                )
                continue
            for position, local in enumerate(instruction.inputs):
                if local in self.origin:
                    maker = self.origin[local][0]
                    self.readers[maker].append((index, position))
                    self._above[index] |= self._above[maker] | 1 << maker
            self.origin.update((local, (index, local)) for local in instruction.outputs)
        for index in reversed(range(len(instructions))):
            for reader, _ in self.readers[index]:
                self._below[index] |= self._below[reader] | 1 << reader

    def extended(self, index: int, split: Split, size: int) -> Strategy | None:
        """An instruction's strategy in a loop over `split`, if it has one."""
        instruction = self.instructions[index]
        if not isinstance(instruction, Run) or instruction.node.call is None or instruction.node.when is not When.EACH:
            return None
        factor = rule_of(instruction.node.call).by_name.get(split.factor)
        if factor is None or not factor.loops or any(isinstance(placement, Partial) for placement in factor.operands):
            return None
        return split_call(instruction.node.call, (*instruction.strategy.splits, split), (*self._mesh, size))

    def is_convex(self, members: Mapping[int, Strategy]) -> bool:
        """Whether no path leaves the loop and comes back, and no guard lies between its members."""
        if any(min(members) < barrier < max(members) for barrier in self._barriers):
            return False
        above = functools.reduce(operator.or_, map(self._above.__getitem__, members), 0)
        below = functools.reduce(operator.or_, map(self._below.__getitem__, members), 0)
        return not above & below & ~sum(1 << index for index in members)

    def fits(self, index: int, members: Mapping[int, Strategy], size: int) -> bool:
        """Whether a member of a loop and its neighbours in it agree on how the tensors between them are chunked."""
        edges = [(index, position) for position in range(len(self.instructions[index].inputs))] + self.readers[index]
        for reader, position in edges:
            local = self.instructions[reader].inputs[position]
            maker, made = self.origin.get(local, (-1, local))
            if maker in members and reader in members:
                given = members[maker].results[self.instructions[maker].outputs.index(made)][-1]
                if not isinstance(given, Shard) or given != self._root(reader, position, members[reader], size):
                    return False
        return True

    def enclose(self, chunking: Chunking) -> Looped:
        """The phase with a loop in it. What the loop does not need moves behind it."""
        size, members = chunking.size, {}
        for index, instruction in enumerate(self.instructions):
            if isinstance(instruction, Run) and instruction.node in chunking.splits:
                members[index] = self.extended(index, chunking.splits[instruction.node], size)
        if not members:
            return self.instructions
        valid = {index: strategy for index, strategy in members.items() if strategy}
        if valid != members or not self.is_convex(valid) or not all(self.fits(i, valid, size) for i in valid):
            raise PlanError(f"the plan is damaged: {next(iter(chunking.splits)).name} cannot be in such a loop")

        read = {local for index in valid for local in self.instructions[index].inputs}
        leading = self._leading(valid, size) if chunking.staggered else {}
        body, strategies = list[Run | Convert](), {}
        placements: dict[Local, Placement] = {}
        cuts: dict[tuple[Local, Placement], None] = {}
        for index, instruction in enumerate(self.instructions):
            if isinstance(instruction, Convert) and index in leading:
                placements[instruction.outputs[0]] = leading[index]
                cuts[instruction.inputs[0], leading[index]] = None
            elif isinstance(instruction, Convert) and (cut := placements.get(instruction.inputs[0])):
                is_trailing = chunking.staggered and converts_in_chunks(instruction, cut, size, self._mesh)
                if not is_trailing and instruction.outputs[0] not in read:
                    continue
                placements[instruction.outputs[0]] = cut
            elif isinstance(instruction, Run) and index in valid:
                strategies[instruction.node] = valid[index]
                for position, local in enumerate(instruction.inputs):
                    if local not in placements:
                        cuts[local, self._root(index, position, valid[index], size)] = None
                placements.update(
                    zip(instruction.outputs, (layout[-1] for layout in valid[index].results), strict=True)
                )
            else:
                continue
            body.append(instruction)
        how = chunking.turns, chunking.staggered
        loop = Loop(size, chunking.width, tuple(body), strategies, placements, tuple(cuts), *how)

        inside, first = set(map(id, body)), min((*valid, *leading))
        needed, before = set(loop.inputs), set(map(id, self.instructions[:first]))
        for instruction in reversed(self.instructions[first:]):
            if id(instruction) not in inside and not needed.isdisjoint(instruction.outputs):
                needed.update(instruction.inputs)
                before.add(id(instruction))
        after = [
            instruction
            for instruction in self.instructions
            if id(instruction) not in before and id(instruction) not in inside
        ]
        return [*(instruction for instruction in self.instructions if id(instruction) in before), loop, *after]

    def _leading(self, members: Mapping[int, Strategy], size: int) -> dict[int, Placement]:
        """The conversions of values from outside that the loop can make chunk by chunk, each with its cut.

        All members must read the same chunks of the copy, and nothing that has to run before the loop may read it.
        """
        wanted: dict[Local, set[Placement]] = defaultdict(set)
        for index, strategy in members.items():
            for position, local in enumerate(self.instructions[index].inputs):
                wanted[local].add(self._root(index, position, strategy, size))
        above = functools.reduce(operator.or_, map(self._above.__getitem__, members), 0)
        earlier = (x for index, x in enumerate(self.instructions) if above >> index & 1 and index not in members)
        read_earlier = {local for instruction in earlier for local in instruction.inputs}
        guard, found = max((index for index in self._barriers if index < min(members)), default=-1), {}
        for index, each in enumerate(self.instructions):
            if index < guard or not isinstance(each, Convert) or len(wanted[copy := each.outputs[0]]) != 1:
                continue
            (cut,), is_made_inside = wanted[copy], copy in self.origin and self.origin[copy][0] in members
            if not is_made_inside and copy not in read_earlier and converts_in_chunks(each, cut, size, self._mesh):
                found[index] = cut
        return found

    def _root(self, index: int, position: int, strategy: Strategy, size: int) -> Placement:
        instruction = self.instructions[index]
        assert isinstance(instruction, Run)
        return read_through(
            instruction.node.uses[position].views, strategy.operands[position], (*self._mesh, size)
        ).root[-1]
