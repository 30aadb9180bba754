"""Choosing chunk loops: find a stage's peak, loop over what is alive there, and take the largest chunks that fit."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

from autopar import ops
from autopar.analysis.cost import local_bytes
from autopar.analysis.loops import Loop, Looped, Wiring
from autopar.analysis.schedule import Local, Run, Schedule, is_sink, is_source, schedule, structure
from autopar.analysis.timing import loop_overhead
from autopar.ir.decisions import Chunking, Decisions, Split, Strategy
from autopar.ir.graph import Node, Value
from autopar.ir.layout import Shard
from autopar.solver.growth import Members, loops_around
from autopar.solver.problem import Problem

COUNTS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)
"""How many chunks a loop may have."""
MAX_LOOPS = 4
"""In one stage."""
ANCHORS = 3
"""How many of the largest values at a peak are tried."""
LOSS_OVERHEAD = 0.04
"""Whatever the cap, a fused loss runs in as many chunks as this share of its time pays for."""

Shrinkable = dict[tuple[Value, bool], int]
"""For a value in forward (False) or backward (True): the most chunks that it can be made in."""


@dataclass(frozen=True)
class _Stage:
    steps: Looped
    lasting: frozenset[Local]
    """What is still alive afterwards."""

    @cached_property
    def whole(self) -> frozenset[Local]:
        """What is read outside the loop that makes it."""
        return self.lasting.union(*(step.inputs for step in self.steps))

    def with_step(self, index: int, loop: Loop) -> "_Stage":
        return _Stage([*self.steps[:index], loop, *self.steps[index + 1 :]], self.lasting)


class Chunker:
    def __init__(self, problem: Problem) -> None:
        self._problem, self._mesh, self._fused = problem, problem.mesh, problem.costs.fused

    def lower(self, decisions: Decisions, excess: Sequence[float]) -> Decisions:
        """With loops that take `excess` bytes off each stage's peak, if they can, and one around a fused loss."""
        graph, chunkings = self._problem.graph, []
        steps = schedule(graph, decisions)
        losses = {index for index, region in enumerate(graph.regions) if any(map(_is_loss, region.forward))}
        # Equal stages that need a loop get the same one, so that it is compiled once.
        for stage, indices in self._distinct(steps, [i for i in range(len(steps)) if excess[i] > 0 or i in losses]):
            looped = self._lowered(stage, self._levels(stage)[0] - max(excess[index] for index in indices))
            looped = self._over_logits(looped) if indices[0] in losses else looped
            for loop, index in ((loop, index) for loop in looped.steps if isinstance(loop, Loop) for index in indices):
                pairs = zip(steps[indices[0]], steps[index], strict=True)
                twin = {a.node: b.node for a, b in pairs if isinstance(a, Run) and isinstance(b, Run)}
                splits = {twin[node]: split for node, split in _splits(loop.strategies).items()}
                chunkings.append(Chunking(index, loop.size, loop.width, splits))
        return replace(decisions, chunkings=tuple(sorted(chunkings, key=lambda chunking: chunking.stage)))

    def savings(self, decisions: Decisions, wanted: Sequence[int]) -> dict[int, float]:
        """The most bytes that loops can take off each of the `wanted` stages."""
        found = {}
        for stage, indices in self._distinct(schedule(self._problem.graph, decisions), wanted):
            saved = self._levels(stage)[0] - self._levels(self._lowered(stage, -math.inf))[0]
            found.update(dict.fromkeys(indices, saved))
        return found

    def shrinkable(self, decisions: Decisions) -> Shrinkable:
        """What loops can do for the integer program, if it recomputes what it need not keep."""
        graph, twins = self._problem.graph, self._problem.blocks
        steps = schedule(
            graph, Decisions(self._mesh, decisions.strategies, frozenset(n for n in graph.nodes if n.call))
        )
        found: Shrinkable = {}
        for index, stage in _stages(steps, [i for leader in twins.groups for i in (leader, graph.mirror(leader))]):
            looped = self._lowered(stage, -math.inf)
            whole = {local.value for local in looped.whole}
            for loop in (step for step in looped.steps if isinstance(step, Loop)):
                inner = (x.value for x, at in loop.placements.items() if isinstance(at, Shard) and x.value not in whole)
                found.update(((value, index >= len(graph.regions)), loop.size) for value in inner)
        return found

    def _distinct(self, steps: Schedule, wanted: Sequence[int]) -> Iterator[tuple[_Stage, list[int]]]:
        groups: dict[Hashable, tuple[_Stage, list[int]]] = {}
        for index, stage in _stages(steps, wanted):
            lasting = (local in stage.lasting for step in stage.steps for local in (*step.inputs, *step.outputs))
            groups.setdefault((structure(steps[index]), *lasting), (stage, []))[1].append(index)
        return iter(groups.values())

    def _over_logits(self, stage: _Stage) -> _Stage:
        for step in (step for step in stage.steps if isinstance(step, Run) and _is_loss(step.node)):
            wiring = Wiring(stage.steps, self._mesh)
            found = (self._enclosed(stage, wiring, *loop) for loop in loops_around(wiring, step.outputs[0], self._mesh))
            if loops := [each for each in found if each[0].whole.isdisjoint((step.inputs[0], *step.outputs))]:
                stage = max(loops, key=lambda each: each[2].size)[0]
                break
        for at, loop in enumerate(stage.steps):
            if isinstance(loop, Loop) and any(map(_is_loss, loop.strategies)):
                costs, runs = self._problem.costs, (step for step in loop.body if isinstance(step, Run))
                budget = LOSS_OVERHEAD * sum(costs.compute(step.node, step.strategy) for step in runs)
                cheap = [each for each in _widths(loop) if loop_overhead(each, stage.whole, costs) <= budget]
                stage = stage.with_step(at, min(loop, *cheap[-1:], _widths(loop)[0], key=lambda each: each.width))
        return stage

    def _enclosed(self, stage: _Stage, wiring: Wiring, size: int, members: Members) -> tuple[_Stage, int, Loop]:
        """The stage with a new loop of one turn, and where that is."""
        nodes = {s.node: members[i] for i, s in enumerate(stage.steps) if i in members and isinstance(s, Run)}
        steps = wiring.enclose(Chunking(0, size, size, _splits(nodes)))
        at, loop = next((i, s) for i, s in enumerate(steps) if isinstance(s, Loop) and s not in stage.steps)
        return _Stage(steps, stage.lasting), at, loop

    def _lowered(self, stage: _Stage, target: float) -> _Stage:
        for _ in range(MAX_LOOPS):
            peak, alive, _ = self._levels(stage)
            options = list(self._options(stage, alive, peak, target)) if peak > target else []
            if not options:
                break
            stage = min(options, key=lambda option: option[0])[1]
        return stage

    def _options(
        self, stage: _Stage, alive: dict[Local, int], peak: float, target: float
    ) -> Iterator[tuple[tuple[float, ...], _Stage]]:
        """Each loop that lowers the peak, with the width that it needs, and a score to minimize."""
        wiring, seen = Wiring(stage.steps, self._mesh), []
        anchors = [local for local in alive if local in wiring.origin and local not in stage.lasting]
        for anchor in sorted(anchors, key=lambda local: -alive[local])[:ANCHORS]:
            for size, members in loops_around(wiring, anchor, self._mesh):
                if len(members) < 2 or (size, members) in seen:
                    continue
                seen.append((size, members))
                looped, at, loop = self._enclosed(stage, wiring, size, members)
                base, loops = self._levels(looped)[2][at] - self._inside(loop, looped.whole), _widths(loop)
                levels = [base + self._inside(candidate, looped.whole) for candidate in loops]
                enough = max(target, levels[-1] + 0.01 * (peak - levels[-1]))  # finer chunks would gain next to nothing
                if levels[-1] < peak - 0.1 * alive[anchor]:
                    level, loop = next(pair for pair in zip(levels, loops, strict=True) if pair[0] <= enough)
                    if (highest := self._levels(lowered := looped.with_step(at, loop))[0]) <= peak:
                        seconds = loop_overhead(loop, looped.whole, self._problem.costs)
                        yield (max(target, highest), max(target, level), seconds), lowered

    def _levels(self, stage: _Stage) -> tuple[float, dict[Local, int], list[float]]:
        """Bytes above the stage's start: the peak, what is alive there, and the level at each instruction."""
        whole = stage.whole
        real = stage.lasting.union(*(step.inputs for step in stage.steps if isinstance(step, Loop)))
        reads, unwritten = self._reads(stage.steps, real)
        left = Counter(local for each in reads for local in each)
        live: dict[Local, int] = {}
        level, peak, at_peak, levels = 0, 0.0, {}, []
        for step, inputs in zip(stage.steps, reads, strict=True):
            is_loop = isinstance(step, Loop)
            for local in () if is_source(step) else step.outputs:
                if local in whole or not is_loop:
                    live[local] = 0 if local in unwritten else self._bytes(local)
                    level += live[local]
            levels.append(level + (self._inside(step, whole) if isinstance(step, Loop) else 0))
            if levels[-1] > peak:
                peak, at_peak = levels[-1], {} if is_loop else dict(live)
            left.subtract(inputs)
            for local in dict.fromkeys((*inputs, *step.outputs)):
                if left[local] <= 0 and local not in stage.lasting and (local in live or local in inputs):
                    level -= live.pop(local, self._bytes(local))
        return peak, at_peak, levels

    def _inside(self, loop: Loop, whole: frozenset[Local]) -> float:
        """The peak of one turn."""
        reads, unwritten = self._reads(loop.body, whole)
        last = {local: index for index, step in enumerate(loop.body) for local in (*step.outputs, *reads[index])}
        changes = [0.0] * (len(loop.body) + 1)
        for index, step in enumerate(loop.body):
            for local in step.outputs:
                share = loop.width / loop.size if isinstance(loop.placements[local], Shard) else 1
                size = 0 if local in unwritten else self._bytes(local) * share
                changes[index] += size
                changes[-1 if local in whole else last[local] + 1] -= size
        return max(accumulate(changes))

    def _reads(self, steps: Looped, written: frozenset[Local]) -> tuple[list[list[Local]], dict[Local, list[Local]]]:
        """What each step reads, and the fused values. Those take no memory, but their readers read their sources."""
        reads: list[list[Local]] = []
        sources: dict[Local, list[Local]] = {}
        for step in steps:
            reads.append(list(dict.fromkeys(x for local in step.inputs for x in (local, *sources.get(local, ())))))
            if isinstance(step, Run):
                sources |= {x: reads[-1] for x in step.outputs if x.value in self._fused and x not in written}
        return reads, sources

    def _bytes(self, local: Local) -> int:
        return local_bytes(local.value.type, local.layout, self._mesh)


def _stages(steps: Schedule, wanted: Sequence[int]) -> Iterator[tuple[int, _Stage]]:
    last = {local: index for index, stage in enumerate(steps) for step in stage for local in step.inputs}
    last |= {x: len(steps) for stage in steps for s in stage if is_source(s) or is_sink(s) for x in s.outputs}
    for index in wanted:
        touched = (local for step in steps[index] for local in (*step.inputs, *step.outputs))
        yield index, _Stage(steps[index], frozenset(local for local in touched if last.get(local, index) > index))


def _widths(loop: Loop) -> list[Loop]:
    return [replace(loop, width=width) for width in dict.fromkeys(-(-loop.size // count) for count in COUNTS)]


def _splits(strategies: Mapping[Node, Strategy]) -> dict[Node, Split]:
    return {node: split for node, strategy in strategies.items() if (split := strategy.splits[-1])}


def _is_loss(node: Node) -> bool:
    return node.call is not None and node.call.op is ops.logits_gradient
