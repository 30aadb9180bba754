"""Choosing chunk loops: find a phase's peak, loop over what is alive there, and take the largest chunks that fit."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate, chain, product
from typing import NamedTuple

from autopar import ops
from autopar.analysis.cost import Costs, local_bytes
from autopar.ir.decisions import Chunking, Decisions, Offload, Split, Strategy
from autopar.ir.graph import Node
from autopar.ir.layout import Shard
from autopar.planner.chunk_growth import Members, loops_around
from autopar.schedule.abridge import abridge
from autopar.schedule.instructions import Instruction, Local, Loop, Order, Run, is_sink, is_source, structure
from autopar.schedule.loops import Looped, Wiring
from autopar.schedule.order import order
from autopar.schedule.overheads import loop_overhead
from autopar.solver.problem import Problem
from autopar.solver.rounds import Shrinkable

COUNTS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)
"""How many chunks a loop may have."""
MAX_LOOPS = 4
"""In one phase."""
ANCHORS = 3
"""How many of the largest values at a peak are tried."""
LOSS_OVERHEAD = 0.04
"""Whatever the cap, a fused loss runs in as many chunks as this share of its time pays for."""


class Chunker:
    """Chooses the loops of one graph on one mesh and hardware. It works out each distinct phase only once."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self._graph = problem, problem.graph
        self._phases: dict[Hashable, _Phase] = {}
        self._losses = {i for i, region in enumerate(self._graph.regions) if any(map(_is_loss, region.forward))}

    def with_loops(self, decisions: Decisions, excess: Sequence[float]) -> Decisions:
        """The decisions with loops that take `excess` bytes off each phase's peak, and one around a fused loss."""
        wanted = self._losses.union(index for index in range(len(self._graph.phases)) if excess[index] > 0)
        chunkings = []
        # Equal phases that need a loop get the same one, so that it is compiled once.
        for phase, copies in self._distinct(decisions, wanted).items():
            looped = phase.shrunk(phase.peak - max(excess[index] for index in copies))
            if not self._losses.isdisjoint(copies):
                looped = looped.over_logits
            for loop in looped.loops:
                splits = _splits(loop.strategies)
                for index, twin in copies.items():
                    chunkings.append(Chunking(index, loop.size, loop.width, {twin(x): s for x, s in splits.items()}))
        return replace(decisions, chunkings=tuple(sorted(chunkings, key=lambda chunking: chunking.phase)))

    def savings(self, decisions: Decisions, wanted: Collection[int]) -> dict[int, float]:
        """The most bytes that loops can take off each of the `wanted` phases."""
        phases = self._distinct(decisions, set(wanted)).items()
        return {index: phase.peak - phase.shrunk(-math.inf).peak for phase, copies in phases for index in copies}

    def shrinkable(self, decisions: Decisions) -> Shrinkable:
        """What loops can do for the integer program, if it recomputes what it need not keep."""
        graph, found = self._graph, Shrinkable()
        recomputing = Decisions(decisions.mesh, decisions.strategies, frozenset(x for x in graph.nodes if x.call))
        leaders = {index for leader in self._problem.blocks.groups for index in (leader, graph.mirror(leader))}
        for phase, copies in self._distinct(recomputing, leaders).items():
            looped = phase.shrunk(-math.inf)
            whole = {local.value for local in looped.whole}
            for loop, (index, twin) in product(looped.loops, copies.items()):
                for node, strategy in loop.strategies.items():
                    for own, value, layout in zip(node.results, twin(node).results, strategy.results, strict=True):
                        if isinstance(layout[-1], Shard) and own not in whole:
                            found[value, index >= len(graph.regions)] = loop.size
        return found

    def _distinct(self, decisions: Decisions, wanted: Set[int]) -> dict["_Phase", dict[int, Callable[[Node], Node]]]:
        """The distinct ones of the `wanted` phases. With each, the phases that equal it, and its nodes' twins there."""
        unscheduled = replace(decisions, chunkings=(), overlap=False, replays=(), pipeline=None, offload=Offload())
        short = abridge(self._graph, unscheduled)
        ordered = order(short.graph, short.decisions)
        found: dict[_Phase, dict[int, Callable[[Node], Node]]] = defaultdict(dict)
        for at, (instructions, lasting) in enumerate(zip(ordered, _lasting(ordered), strict=True)):
            if indices := [index for index in short.stands_for[at] if index in wanted]:
                phase = self._known(instructions, lasting)
                position = {node: i for i, node in enumerate(short.graph.regions[short.graph.region_at(at)].nodes)}
                pairs = zip(phase.instructions, instructions, strict=True)
                positions = {a.node: position[b.node] for a, b in pairs if isinstance(a, Run) and isinstance(b, Run)}
                for index in indices:
                    nodes = self._graph.regions[self._graph.region_at(index)].nodes
                    found[phase][index] = partial(_twin, positions, nodes)
        return found

    def _known(self, instructions: Sequence[Instruction], lasting: frozenset[Local]) -> "_Phase":
        """The first phase that was seen with such instructions."""
        costs = self._problem.costs
        tensors = (local for instruction in instructions for local in (*instruction.inputs, *instruction.outputs))
        key = structure(instructions), *((x in lasting, x.value in costs.fused, x.when) for x in tensors)
        return self._phases.setdefault(key, _Phase(instructions, lasting, costs))


@dataclass(frozen=True, eq=False)
class _Phase:
    """A phase's instructions, with a rough count of their memory, and the loops that could be added to them."""

    instructions: Looped
    lasting: frozenset[Local]
    """What is still alive afterwards."""
    costs: Costs

    @property
    def loops(self) -> list[Loop]:
        return [instruction for instruction in self.instructions if isinstance(instruction, Loop)]

    @cached_property
    def whole(self) -> frozenset[Local]:
        """What is read outside the loop that makes it."""
        return self.lasting.union(*(instruction.inputs for instruction in self.instructions))

    @property
    def peak(self) -> float:
        """In bytes above the phase's start."""
        return max([0.0, *self._memory.levels])

    def shrunk(self, target: float) -> "_Phase":
        """The phase with the cheapest loops that bring its peak down to `target`, or as near to it as can be."""
        phase = self
        for _ in range(MAX_LOOPS):
            options = list(phase._options(target)) if phase.peak > target else []
            if not options:
                break
            phase = min(options, key=lambda option: option[0])[1]
        return phase

    @cached_property
    def over_logits(self) -> "_Phase":
        """The phase with its fused loss in a loop, of as many chunks as `LOSS_OVERHEAD` pays for."""
        phase = self
        for loss in (each for each in self.instructions if isinstance(each, Run) and _is_loss(each.node)):
            found = (self._enclosed(*loop) for loop in loops_around(self._wiring, loss.outputs[0], self.costs.mesh))
            if hiding := [pair for pair in found if pair[0].whole.isdisjoint((loss.inputs[0], *loss.outputs))]:
                phase = max(hiding, key=lambda pair: pair[1].size)[0]
                break
        for loop in phase.loops:
            if any(map(_is_loss, loop.strategies)):
                runs = (each for each in loop.body if isinstance(each, Run))
                budget = LOSS_OVERHEAD * sum(self.costs.compute(run.node, run.strategy) for run in runs)
                cheap = [each for each in _widths(loop) if loop_overhead(each, phase.whole, self.costs) <= budget]
                phase = phase._replacing(loop, min(loop, *cheap[-1:], _widths(loop)[0], key=lambda each: each.width))
        return phase

    def _options(self, target: float) -> Iterator[tuple[tuple[float, ...], "_Phase"]]:
        """The phase with each loop that lowers its peak, at the width that `target` needs, and a score to minimize."""
        peak = self.peak
        for widths in self._candidates:
            least = widths[-1].level
            enough = max(target, least + 0.01 * (peak - least))  # finer chunks would gain next to nothing
            level, loop, phase = next(width for width in widths if width.level <= enough)
            if phase.peak <= peak:
                yield (max(target, phase.peak), max(target, level), loop_overhead(loop, phase.whole, self.costs)), phase

    @cached_property
    def _candidates(self) -> list[list["_Width"]]:
        """The loops around the largest values at the peak that can lower it, each from its widest chunks down."""
        alive, seen, found = self._memory.at_peak, [], []
        anchors = [local for local in alive if local in self._wiring.origin and local not in self.lasting]
        for anchor in sorted(anchors, key=lambda local: -alive[local])[:ANCHORS]:
            for size, members in loops_around(self._wiring, anchor, self.costs.mesh):
                if len(members) < 2 or (size, members) in seen:
                    continue
                seen.append((size, members))
                looped, loop = self._enclosed(size, members)
                turn = looped._turn(loop)
                base = looped._memory.levels[looped.instructions.index(loop)] - turn(loop.width)
                widths = [_Width(base + turn(x.width), x, looped._replacing(loop, x)) for x in _widths(loop)]
                if widths[-1].level < self.peak - 0.1 * alive[anchor]:
                    found.append(widths)
        return found

    @cached_property
    def _wiring(self) -> Wiring:
        return Wiring(self.instructions, self.costs.mesh)

    def _enclosed(self, size: int, members: Members) -> tuple["_Phase", Loop]:
        """The phase with a new loop of one turn, and that loop."""
        nodes = {x.node: members[i] for i, x in enumerate(self.instructions) if i in members and isinstance(x, Run)}
        looped = replace(self, instructions=self._wiring.enclose(Chunking(0, size, size, _splits(nodes))))
        return looped, next(loop for loop in looped.loops if loop not in self.loops)

    def _replacing(self, old: Loop, new: Loop) -> "_Phase":
        return replace(self, instructions=[new if each is old else each for each in self.instructions])

    @cached_property
    def _memory(self) -> "_Memory":
        reads, unwritten = self._reads(self.instructions, self.lasting.union(*(loop.inputs for loop in self.loops)))
        left = Counter(local for each in reads for local in each)
        live: dict[Local, int] = {}
        level, peak, at_peak, levels = 0, 0.0, {}, []
        for instruction, inputs in zip(self.instructions, reads, strict=True):
            is_loop = isinstance(instruction, Loop)
            for local in () if is_source(instruction) else instruction.outputs:
                if local in self.whole or not is_loop:
                    live[local] = 0 if local in unwritten else self._bytes(local)
                    level += live[local]
            levels.append(level + (self._turn(instruction)(instruction.width) if isinstance(instruction, Loop) else 0))
            if levels[-1] > peak:
                peak, at_peak = levels[-1], {} if is_loop else dict(live)
            left.subtract(inputs)
            for local in dict.fromkeys((*inputs, *instruction.outputs)):
                if left[local] <= 0 and local not in self.lasting and (local in live or local in inputs):
                    level -= live.pop(local) if local in live else self._bytes(local)
        return _Memory(levels, at_peak)

    def _turn(self, loop: Loop) -> Callable[[int], float]:
        """The peak of one turn of a loop, as a function of its width."""
        reads, unwritten = self._reads(loop.body, self.whole)
        last = {local: index for index, each in enumerate(loop.body) for local in (*each.outputs, *reads[index])}
        lifetimes = [
            (index, -1 if x in self.whole else last[x] + 1, self._bytes(x), isinstance(loop.placements[x], Shard))
            for index, instruction in enumerate(loop.body)
            for x in instruction.outputs
            if x not in unwritten
        ]

        def peak(width: int) -> float:
            changes = [0.0] * (len(loop.body) + 1)
            for start, end, whole, is_chunked in lifetimes:
                size = whole * (width / loop.size) if is_chunked else whole
                changes[start] += size
                changes[end] -= size
            return max(accumulate(changes))

        return peak

    def _reads(self, instructions: Looped, written: Set[Local]) -> tuple[list[list[Local]], dict[Local, list[Local]]]:
        """What each instruction reads, and the fused values. Those take no memory; their readers read their sources."""
        reads: list[list[Local]] = []
        sources: dict[Local, list[Local]] = {}
        for each in instructions:
            reads.append(list(dict.fromkeys(x for local in each.inputs for x in (local, *sources.get(local, ())))))
            if isinstance(each, Run):
                sources |= {x: reads[-1] for x in each.outputs if x.value in self.costs.fused and x not in written}
        return reads, sources

    def _bytes(self, local: Local) -> int:
        return local_bytes(local.value.type, local.layout, self.costs.mesh)


class _Memory(NamedTuple):
    levels: list[float]
    """At each instruction, in bytes above the phase's start."""
    at_peak: dict[Local, int]
    """The tensors that are alive at the highest level, unless that is inside a loop."""


class _Width(NamedTuple):
    """A loop at one of its widths."""

    level: float
    """The most bytes above the phase's start while it runs."""
    loop: Loop
    phase: _Phase


def _lasting(ordered: Order) -> list[frozenset[Local]]:
    """For each phase, those of the tensors that it reads or makes that are alive after it."""
    later = {x for phase in ordered for each in phase if is_source(each) or is_sink(each) for x in each.outputs}
    found = []
    for phase in reversed(ordered):
        inputs = [local for instruction in phase for local in instruction.inputs]
        found.append(frozenset(later.intersection(chain(inputs, *(instruction.outputs for instruction in phase)))))
        later.update(inputs)
    return found[::-1]


def _twin(positions: Mapping[Node, int], nodes: Sequence[Node], node: Node) -> Node:
    return nodes[positions[node]]


def _widths(loop: Loop) -> list[Loop]:
    return [replace(loop, width=width) for width in dict.fromkeys(-(-loop.size // count) for count in COUNTS)]


def _splits(strategies: Mapping[Node, Strategy]) -> dict[Node, Split]:
    return {node: split for node, strategy in strategies.items() if (split := strategy.splits[-1])}


def _is_loss(node: Node) -> bool:
    return node.call is not None and node.call.op is ops.logits_gradient
