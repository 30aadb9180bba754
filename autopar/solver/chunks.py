"""Choosing chunk loops: find a stage's peak, loop over what is alive there, and take the largest chunks that fit."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from autopar.analysis.cost import local_bytes
from autopar.analysis.loops import Loop, Looped, Wiring
from autopar.analysis.schedule import Local, Run, Schedule, is_sink, is_source, schedule, structure
from autopar.analysis.timing import loop_overhead
from autopar.ir.decisions import Chunking, Decisions, Strategy
from autopar.ir.graph import Node, Value
from autopar.ir.layout import Shard
from autopar.solver.growth import loops_around
from autopar.solver.problem import Problem

COUNTS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)
"""How many chunks a loop may have."""
MAX_LOOPS = 4
"""In one stage."""
ANCHORS = 3
"""How many of the largest values at a peak are tried."""

Shrinkable = dict[tuple[Value, bool], int]
"""For a value in forward (False) or backward (True): the most chunks that it can be made in."""


@dataclass(frozen=True)
class _Stage:
    steps: Looped
    lasting: frozenset[Local]
    """What is still alive afterwards."""


class Chunker:
    def __init__(self, problem: Problem) -> None:
        self._problem, self._mesh, self._fused = problem, problem.mesh, problem.costs.fused

    def lower(self, decisions: Decisions, excess: Sequence[float]) -> tuple[Decisions, float]:
        """Loops that take `excess` bytes off each stage's peak, as far as they can, and the seconds that they cost."""
        steps, chunkings, seconds = schedule(self._problem.graph, decisions), [], 0.0
        # Equal stages that need a loop get the same one, so that it is compiled once.
        for stage, indices in self._distinct(steps, [index for index in range(len(steps)) if excess[index] > 0]):
            looped = self._lowered(stage, self._levels(stage)[0] - max(excess[index] for index in indices))
            for loop, index in ((loop, index) for loop in looped.steps if isinstance(loop, Loop) for index in indices):
                pairs = zip(steps[indices[0]], steps[index], strict=True)
                twin = {a.node: b.node for a, b in pairs if isinstance(a, Run) and isinstance(b, Run)}
                splits = {twin[node]: split for node, split in _chunking(loop.size, loop.strategies).splits.items()}
                chunkings.append(Chunking(index, loop.size, loop.width, splits))
                seconds += loop_overhead(
                    loop, looped.lasting.union(*(s.inputs for s in looped.steps)), self._problem.costs
                )
        return replace(decisions, chunkings=tuple(sorted(chunkings, key=lambda chunking: chunking.stage))), seconds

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
        for index in (stage for leader in twins.groups for stage in (leader, graph.mirror(leader))):
            ((stage, _),) = self._distinct(steps, [index])
            looped = self._lowered(stage, -math.inf).steps
            whole = {local.value for local in stage.lasting.union(*(step.inputs for step in looped))}
            for loop in (step for step in looped if isinstance(step, Loop)):
                inner = (x.value for x, at in loop.placements.items() if isinstance(at, Shard) and x.value not in whole)
                found.update(((value, index >= len(graph.regions)), loop.size) for value in inner)
        return found

    def _distinct(self, steps: Schedule, wanted: Sequence[int]) -> Iterator[tuple[_Stage, list[int]]]:
        last = {local: index for index, stage in enumerate(steps) for step in stage for local in step.inputs}
        last |= {x: len(steps) for stage in steps for s in stage if is_source(s) or is_sink(s) for x in s.outputs}
        groups: dict[Hashable, tuple[_Stage, list[int]]] = {}
        for index in wanted:
            touched = dict.fromkeys(local for step in steps[index] for local in (*step.inputs, *step.outputs))
            lasting = [last.get(local, index) > index for local in touched]
            stage = _Stage(steps[index], frozenset(x for x, lasts in zip(touched, lasting, strict=True) if lasts))
            groups.setdefault((structure(steps[index]), *lasting), (stage, []))[1].append(index)
        return iter(groups.values())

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
                if len(members) < 2 or members in seen:
                    continue
                seen.append(members)
                nodes = {s.node: members[i] for i, s in enumerate(stage.steps) if i in members and isinstance(s, Run)}
                steps = list(wiring.enclose(_chunking(size, nodes)))
                at, loop = next((i, s) for i, s in enumerate(steps) if isinstance(s, Loop) and s not in stage.steps)
                whole = stage.lasting.union(*(step.inputs for step in steps))
                base = self._levels(_Stage(steps, stage.lasting))[2][at] - self._inside(loop, whole)
                loops = [replace(loop, width=width) for width in dict.fromkeys(-(-size // count) for count in COUNTS)]
                levels = [base + self._inside(candidate, whole) for candidate in loops]
                enough = max(target, levels[-1] + 0.01 * (peak - levels[-1]))  # finer chunks would gain next to nothing
                if levels[-1] < peak - 0.1 * alive[anchor]:
                    level, steps[at] = next(pair for pair in zip(levels, loops, strict=True) if pair[0] <= enough)
                    lowered = _Stage(steps, stage.lasting)
                    if (highest := self._levels(lowered)[0]) <= peak:
                        seconds = loop_overhead(steps[at], whole, self._problem.costs)  # type: ignore[arg-type]
                        yield (max(target, highest), max(target, level), seconds), lowered

    def _levels(self, stage: _Stage) -> tuple[float, dict[Local, int], list[float]]:
        """Bytes above the stage's start: the peak, what is alive there, and the level at each instruction."""
        left = Counter(local for step in stage.steps for local in step.inputs)
        whole = stage.lasting.union(left)
        real = stage.lasting.union(*(step.inputs for step in stage.steps if isinstance(step, Loop)))
        live: dict[Local, int] = {}
        level, peak, at_peak, levels = 0, 0.0, {}, []
        for step in stage.steps:
            is_loop = isinstance(step, Loop)
            for local in () if is_source(step) else step.outputs:  # type: ignore[arg-type]
                if local in whole or not is_loop:
                    live[local] = (
                        0 if local.value in self._fused and local not in real and not is_loop else self._bytes(local)
                    )
                    level += live[local]
            levels.append(level + (self._inside(step, whole) if isinstance(step, Loop) else 0))
            if levels[-1] > peak:
                peak, at_peak = levels[-1], {} if is_loop else dict(live)
            left.subtract(step.inputs)
            for local in dict.fromkeys((*step.inputs, *step.outputs)):
                if left[local] <= 0 and local not in stage.lasting and (local in live or local in step.inputs):
                    level -= live.pop(local, self._bytes(local))
        return peak, at_peak, levels

    def _inside(self, loop: Loop, whole: frozenset[Local]) -> float:
        """The peak of one turn."""
        last = {local: index for index, step in enumerate(loop.body) for local in (*step.outputs, *step.inputs)}
        changes = [0.0] * (len(loop.body) + 1)
        for index, step in enumerate(loop.body):
            for local in step.outputs:
                share = loop.width / loop.size if isinstance(loop.placements[local], Shard) else 1
                size = 0 if local.value in self._fused and local not in whole else self._bytes(local) * share
                changes[index] += size
                changes[-1 if local in whole else last[local] + 1] -= size
        return max(accumulate(changes))

    def _bytes(self, local: Local) -> int:
        return local_bytes(local.value.type, local.layout, self._mesh)


def _chunking(size: int, strategies: Mapping[Node, Strategy]) -> Chunking:
    return Chunking(
        0, size, 1, {node: split for node, strategy in strategies.items() if (split := strategy.splits[-1])}
    )
