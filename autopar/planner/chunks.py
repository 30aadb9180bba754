"""Choosing chunk loops: find a phase's peak, loop over what is alive there, and take the largest chunks that fit."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

from autopar import ops
from autopar.analysis.cost import local_bytes
from autopar.ir.decisions import Chunking, Decisions, Split, Strategy
from autopar.ir.graph import Node, Value
from autopar.ir.layout import Shard
from autopar.planner.chunk_growth import Members, loops_around
from autopar.schedule.instructions import Local, Loop, Order, Run, is_sink, is_source, structure
from autopar.schedule.loops import Looped, Wiring
from autopar.schedule.order import order
from autopar.schedule.timing import loop_overhead
from autopar.solver.problem import Problem

COUNTS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)
"""How many chunks a loop may have."""
MAX_LOOPS = 4
"""In one phase."""
ANCHORS = 3
"""How many of the largest values at a peak are tried."""
LOSS_OVERHEAD = 0.04
"""Whatever the cap, a fused loss runs in as many chunks as this share of its time pays for."""

Shrinkable = dict[tuple[Value, bool], int]
"""For a value in forward (False) or backward (True): the most chunks that it can be made in."""


@dataclass(frozen=True)
class _Phase:
    instructions: Looped
    lasting: frozenset[Local]
    """What is still alive afterwards."""

    @cached_property
    def whole(self) -> frozenset[Local]:
        """What is read outside the loop that makes it."""
        return self.lasting.union(*(instruction.inputs for instruction in self.instructions))

    def with_loop(self, index: int, loop: Loop) -> "_Phase":
        return _Phase([*self.instructions[:index], loop, *self.instructions[index + 1 :]], self.lasting)


class Chunker:
    def __init__(self, problem: Problem) -> None:
        self._problem, self._mesh, self._fused = problem, problem.mesh, problem.costs.fused

    def with_loops(self, decisions: Decisions, excess: Sequence[float]) -> Decisions:
        """The decisions with loops that take `excess` bytes off each phase's peak, and one around a fused loss."""
        graph, chunkings = self._problem.graph, []
        instructions = order(graph, decisions)
        losses = {index for index, region in enumerate(graph.regions) if any(map(_is_loss, region.forward))}
        # Equal phases that need a loop get the same one, so that it is compiled once.
        for phase, indices in self._distinct(
            instructions, [i for i in range(len(instructions)) if excess[i] > 0 or i in losses]
        ):
            looped = self._shrunk(phase, self._levels(phase)[0] - max(excess[index] for index in indices))
            looped = self._over_logits(looped) if indices[0] in losses else looped
            for loop, index in (
                (loop, index) for loop in looped.instructions if isinstance(loop, Loop) for index in indices
            ):
                pairs = zip(instructions[indices[0]], instructions[index], strict=True)
                twin = {a.node: b.node for a, b in pairs if isinstance(a, Run) and isinstance(b, Run)}
                splits = {twin[node]: split for node, split in _splits(loop.strategies).items()}
                chunkings.append(Chunking(index, loop.size, loop.width, splits))
        return replace(decisions, chunkings=tuple(sorted(chunkings, key=lambda chunking: chunking.phase)))

    def savings(self, decisions: Decisions, wanted: Sequence[int]) -> dict[int, float]:
        """The most bytes that loops can take off each of the `wanted` phases."""
        found = {}
        for phase, indices in self._distinct(order(self._problem.graph, decisions), wanted):
            saved = self._levels(phase)[0] - self._levels(self._shrunk(phase, -math.inf))[0]
            found.update(dict.fromkeys(indices, saved))
        return found

    def shrinkable(self, decisions: Decisions) -> Shrinkable:
        """What loops can do for the integer program, if it recomputes what it need not keep."""
        graph, twins = self._problem.graph, self._problem.blocks
        instructions = order(
            graph, Decisions(self._mesh, decisions.strategies, frozenset(n for n in graph.nodes if n.call))
        )
        found: Shrinkable = {}
        for index, phase in _phases(
            instructions, [i for leader in twins.groups for i in (leader, graph.mirror(leader))]
        ):
            looped = self._shrunk(phase, -math.inf)
            whole = {local.value for local in looped.whole}
            for loop in (instruction for instruction in looped.instructions if isinstance(instruction, Loop)):
                inner = (x.value for x, at in loop.placements.items() if isinstance(at, Shard) and x.value not in whole)
                found.update(((value, index >= len(graph.regions)), loop.size) for value in inner)
        return found

    def _distinct(self, instructions: Order, wanted: Sequence[int]) -> Iterator[tuple[_Phase, list[int]]]:
        groups: dict[Hashable, tuple[_Phase, list[int]]] = {}
        for index, phase in _phases(instructions, wanted):
            lasting = (
                local in phase.lasting
                for instruction in phase.instructions
                for local in (*instruction.inputs, *instruction.outputs)
            )
            groups.setdefault((structure(instructions[index]), *lasting), (phase, []))[1].append(index)
        return iter(groups.values())

    def _over_logits(self, phase: _Phase) -> _Phase:
        for instruction in (
            instruction
            for instruction in phase.instructions
            if isinstance(instruction, Run) and _is_loss(instruction.node)
        ):
            wiring = Wiring(phase.instructions, self._mesh)
            found = (
                self._enclosed(phase, wiring, *loop)
                for loop in loops_around(wiring, instruction.outputs[0], self._mesh)
            )
            if loops := [
                each for each in found if each[0].whole.isdisjoint((instruction.inputs[0], *instruction.outputs))
            ]:
                phase = max(loops, key=lambda each: each[2].size)[0]
                break
        for at, loop in enumerate(phase.instructions):
            if isinstance(loop, Loop) and any(map(_is_loss, loop.strategies)):
                costs, runs = (
                    self._problem.costs,
                    (instruction for instruction in loop.body if isinstance(instruction, Run)),
                )
                budget = LOSS_OVERHEAD * sum(
                    costs.compute(instruction.node, instruction.strategy) for instruction in runs
                )
                cheap = [each for each in _widths(loop) if loop_overhead(each, phase.whole, costs) <= budget]
                phase = phase.with_loop(at, min(loop, *cheap[-1:], _widths(loop)[0], key=lambda each: each.width))
        return phase

    def _enclosed(self, phase: _Phase, wiring: Wiring, size: int, members: Members) -> tuple[_Phase, int, Loop]:
        """The phase with a new loop of one turn, and where that is."""
        nodes = {s.node: members[i] for i, s in enumerate(phase.instructions) if i in members and isinstance(s, Run)}
        instructions = wiring.enclose(Chunking(0, size, size, _splits(nodes)))
        at, loop = next(
            (i, s) for i, s in enumerate(instructions) if isinstance(s, Loop) and s not in phase.instructions
        )
        return _Phase(instructions, phase.lasting), at, loop

    def _shrunk(self, phase: _Phase, target: float) -> _Phase:
        for _ in range(MAX_LOOPS):
            peak, alive, _ = self._levels(phase)
            options = list(self._options(phase, alive, peak, target)) if peak > target else []
            if not options:
                break
            phase = min(options, key=lambda option: option[0])[1]
        return phase

    def _options(
        self, phase: _Phase, alive: dict[Local, int], peak: float, target: float
    ) -> Iterator[tuple[tuple[float, ...], _Phase]]:
        """Each loop that lowers the peak, with the width that it needs, and a score to minimize."""
        wiring, seen = Wiring(phase.instructions, self._mesh), []
        anchors = [local for local in alive if local in wiring.origin and local not in phase.lasting]
        for anchor in sorted(anchors, key=lambda local: -alive[local])[:ANCHORS]:
            for size, members in loops_around(wiring, anchor, self._mesh):
                if len(members) < 2 or (size, members) in seen:
                    continue
                seen.append((size, members))
                looped, at, loop = self._enclosed(phase, wiring, size, members)
                base, loops = self._levels(looped)[2][at] - self._inside(loop, looped.whole), _widths(loop)
                levels = [base + self._inside(candidate, looped.whole) for candidate in loops]
                enough = max(target, levels[-1] + 0.01 * (peak - levels[-1]))  # finer chunks would gain next to nothing
                if levels[-1] < peak - 0.1 * alive[anchor]:
                    level, loop = next(pair for pair in zip(levels, loops, strict=True) if pair[0] <= enough)
                    if (highest := self._levels(shrunk := looped.with_loop(at, loop))[0]) <= peak:
                        seconds = loop_overhead(loop, looped.whole, self._problem.costs)
                        yield (max(target, highest), max(target, level), seconds), shrunk

    def _levels(self, phase: _Phase) -> tuple[float, dict[Local, int], list[float]]:
        """Bytes above the phase's start: the peak, what is alive there, and the level at each instruction."""
        whole = phase.whole
        real = phase.lasting.union(
            *(instruction.inputs for instruction in phase.instructions if isinstance(instruction, Loop))
        )
        reads, unwritten = self._reads(phase.instructions, real)
        left = Counter(local for each in reads for local in each)
        live: dict[Local, int] = {}
        level, peak, at_peak, levels = 0, 0.0, {}, []
        for instruction, inputs in zip(phase.instructions, reads, strict=True):
            is_loop = isinstance(instruction, Loop)
            for local in () if is_source(instruction) else instruction.outputs:
                if local in whole or not is_loop:
                    live[local] = 0 if local in unwritten else self._bytes(local)
                    level += live[local]
            levels.append(level + (self._inside(instruction, whole) if isinstance(instruction, Loop) else 0))
            if levels[-1] > peak:
                peak, at_peak = levels[-1], {} if is_loop else dict(live)
            left.subtract(inputs)
            for local in dict.fromkeys((*inputs, *instruction.outputs)):
                if left[local] <= 0 and local not in phase.lasting and (local in live or local in inputs):
                    level -= live.pop(local, self._bytes(local))
        return peak, at_peak, levels

    def _inside(self, loop: Loop, whole: frozenset[Local]) -> float:
        """The peak of one turn."""
        reads, unwritten = self._reads(loop.body, whole)
        last = {
            local: index
            for index, instruction in enumerate(loop.body)
            for local in (*instruction.outputs, *reads[index])
        }
        changes = [0.0] * (len(loop.body) + 1)
        for index, instruction in enumerate(loop.body):
            for local in instruction.outputs:
                share = loop.width / loop.size if isinstance(loop.placements[local], Shard) else 1
                size = 0 if local in unwritten else self._bytes(local) * share
                changes[index] += size
                changes[-1 if local in whole else last[local] + 1] -= size
        return max(accumulate(changes))

    def _reads(
        self, instructions: Looped, written: frozenset[Local]
    ) -> tuple[list[list[Local]], dict[Local, list[Local]]]:
        """What each instruction reads, and the fused values. Those take no memory; their readers read their sources."""
        reads: list[list[Local]] = []
        sources: dict[Local, list[Local]] = {}
        for instruction in instructions:
            reads.append(
                list(dict.fromkeys(x for local in instruction.inputs for x in (local, *sources.get(local, ()))))
            )
            if isinstance(instruction, Run):
                sources |= {x: reads[-1] for x in instruction.outputs if x.value in self._fused and x not in written}
        return reads, sources

    def _bytes(self, local: Local) -> int:
        return local_bytes(local.value.type, local.layout, self._mesh)


def _phases(instructions: Order, wanted: Sequence[int]) -> Iterator[tuple[int, _Phase]]:
    last = {
        local: index
        for index, phase in enumerate(instructions)
        for instruction in phase
        for local in instruction.inputs
    }
    last |= {
        x: len(instructions) for phase in instructions for s in phase if is_source(s) or is_sink(s) for x in s.outputs
    }
    for index in wanted:
        touched = (
            local for instruction in instructions[index] for local in (*instruction.inputs, *instruction.outputs)
        )
        yield (
            index,
            _Phase(instructions[index], frozenset(local for local in touched if last.get(local, index) > index)),
        )


def _widths(loop: Loop) -> list[Loop]:
    return [replace(loop, width=width) for width in dict.fromkeys(-(-loop.size // count) for count in COUNTS)]


def _splits(strategies: Mapping[Node, Strategy]) -> dict[Node, Split]:
    return {node: split for node, strategy in strategies.items() if (split := strategy.splits[-1])}


def _is_loss(node: Node) -> bool:
    return node.call is not None and node.call.op is ops.logits_gradient
