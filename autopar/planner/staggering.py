"""Choosing staggered loops, which hide the collectives of activations behind the matmuls on either side of them."""

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations, groupby
from typing import NamedTuple

from autopar.analysis.cost import Costs, is_heavy
from autopar.analysis.weights import exchanged
from autopar.ir.decisions import Chunking, Decisions
from autopar.ir.graph import Graph
from autopar.ir.layout import Partial
from autopar.planner.chunk_growth import Members, loops_beside
from autopar.planner.evaluator import Evaluation
from autopar.schedule.abridge import abridge
from autopar.schedule.instructions import Convert, Local, Loop, Run, flattened, structure
from autopar.schedule.loops import Looped, Wiring, with_loops
from autopar.schedule.order import order
from autopar.schedule.overheads import is_worth_halving, loop_overhead, waiting

COUNTS = (2, 4, 8)
"""How many chunks a loop may have."""
LEAST_GAIN = 0.01
"""The loops must save this share of the step, and each one this share of its phase."""
MORE_CHUNKS = 1.1
"""Twice the chunks must gain so many times as much, since small matmuls run below the rate that they are priced at."""
REACH = 3
"""Short of the longest, a loop goes from one matmul or collective to at most the third after it."""


def least_seconds(evaluation: Evaluation) -> float:
    """What staggered loops could at best bring a step down to. A named `recompute` rules them out, as it does all."""
    kinds, problem = evaluation.timing.kinds, evaluation.evaluator.problem
    hideable = problem.hardware.overlap * kinds["communication"] if problem.options.recompute == "auto" else 0
    return evaluation.seconds * (1 - hideable / (evaluation.seconds - kinds.get("bubbles", 0)) if hideable else 1)


def with_staggered_loops(evaluation: Evaluation) -> Evaluation:
    """A plan that fits, with the staggered loops that pay in those phases that have room for them."""
    problem, decisions = evaluation.evaluator.problem, evaluation.decisions
    to_beat = (1 - LEAST_GAIN) * evaluation.seconds
    loops = list(_loops(problem.graph, decisions, problem.costs)) if least_seconds(evaluation) < to_beat else []
    while loops:
        found = evaluation.but(replace(decisions, chunkings=(*decisions.chunkings, *loops)))
        if found.seconds >= to_beat:
            break
        if found.fits:
            return found
        roomy = [loop for loop in loops if found.footprint.phases[loop.phase] <= evaluation.evaluator.constraints.cap]
        loops = roomy if len(roomy) < len(loops) else []
    return evaluation


def _loops(graph: Graph, decisions: Decisions, costs: Costs) -> Iterator[Chunking]:
    """Each phase's best loops. Equal phases are worked out once, and get the same, so that they are compiled once."""
    short = abridge(graph, decisions)
    phases = with_loops(order(short.graph, short.decisions), short.decisions)
    readers = Counter(local for phase in phases for each in flattened(phase) for local in each.inputs)
    known: dict[Hashable, list[_Option]] = {}
    for at, instructions in enumerate(phases):
        flat = list(flattened(instructions))
        looped = ((i, x.size, x.width, len(x.body)) for i, x in enumerate(instructions) if isinstance(x, Loop))
        key = structure(flat), *looped, *((readers[x], x.when) for each in flat for x in each.outputs)
        if key not in known:
            known[key] = _Phase(instructions, readers, short.graph, costs, decisions.overlap).best()
        position = {node: i for i, node in enumerate(short.graph.regions[short.graph.region_at(at)].nodes)}
        runs = {i: position[each.node] for i, each in enumerate(instructions) if isinstance(each, Run)}
        for phase in short.stands_for[at]:
            nodes = graph.regions[graph.region_at(phase)].nodes
            for option in known[key]:
                splits = {nodes[runs[i]]: split for i, own in option.members.items() if (split := own.splits[-1])}
                yield Chunking(phase, option.size, option.width, splits, staggered=True)


class _Option(NamedTuple):
    """A loop that a phase could have."""

    gain: float
    """In seconds, if it is the only one."""
    span: range
    """Of the phase's instructions, from its first to its last."""
    size: int
    width: int
    members: Members


@dataclass(frozen=True, eq=False)
class _Phase:
    """A phase's instructions, with the loops that it needs to fit."""

    instructions: Looped
    readers: Counter[Local]
    """How often the whole step reads each tensor."""
    graph: Graph
    costs: Costs
    overlap: bool

    def best(self) -> list[_Option]:
        """The loops that gain the most together, of those that lie apart."""
        runs = (each for each in flattened(self.instructions) if isinstance(each, Run))
        least = LEAST_GAIN * (self._waited + sum(self.costs.compute(run.node, run.strategy) for run in runs))
        if self._waited * self.costs.hardware.overlap <= least:
            return []
        options = [option for loop in self._candidates() if (option := self._priced(*loop)).gain > least]
        before: list[list[_Option]] = [[]]
        """For each instruction, the best of the loops that end before it."""
        for stop in range(1, len(self.instructions) + 1):
            ending = ([*before[x.span.start], x] for x in options if x.span.stop == stop)
            before.append(max([before[-1], *ending], key=lambda loops: sum(x.gain for x in loops)))
        return before[-1]

    @cached_property
    def _wiring(self) -> Wiring:
        return Wiring(self.instructions, self.costs.mesh)

    @cached_property
    def _collectives(self) -> dict[int, Convert]:
        """Those of activations and their gradients that are worth cutting, by their index."""
        conversions = ((i, x) for i, x in enumerate(self.instructions) if isinstance(x, Convert))
        return {i: x for i, x in conversions if not self._is_exchanged(x) and is_worth_halving(x, self.costs)}

    @cached_property
    def _waited(self) -> float:
        return self._waiting(self.instructions)

    def _candidates(self) -> Iterator[tuple[int, Members]]:
        """Stretches of the largest loops, with a matmul and a collective each. Sums over chunks may stay outside."""
        seen = set()
        for size, largest in loops_beside(self._wiring, list(self._collectives.values()), self.costs.mesh):
            chunked = {i: x for i, x in largest.items() if not all(isinstance(y[-1], Partial) for y in x.results)}
            for members, reach in ((chunked, REACH), (largest, 0)):
                runs = {i: x for i, x in enumerate(self.instructions) if i in members and isinstance(x, Run)}
                touched = {local for run in runs.values() for local in (*run.inputs, *run.outputs)}
                heavy = {i for i, run in runs.items() if is_heavy(run.node)}
                sent = {i for i, x in self._collectives.items() if not touched.isdisjoint((*x.inputs, *x.outputs))}
                marks = sorted(heavy | sent)
                for a, b in combinations(range(len(marks)), 2):
                    if b - a > reach and b - a < len(marks) - 1:
                        continue
                    own = {i: x for i, x in members.items() if marks[a] <= i <= marks[b]}
                    key, stretch = (size, *sorted(own.items())), marks[a : b + 1]
                    if heavy.intersection(stretch) and sent.intersection(stretch) and key not in seen:
                        seen.add(key)
                        yield size, own

    def _priced(self, size: int, members: Members) -> _Option:
        """The loop at its best width."""
        runs = ((x.node, members[i]) for i, x in enumerate(self.instructions) if i in members and isinstance(x, Run))
        splits = {node: split for node, strategy in runs if (split := strategy.splits[-1])}
        looped = self._wiring.enclose(Chunking(0, size, size, splits, staggered=True))
        loop = next(each for each in looped if isinstance(each, Loop) and each.staggered)
        read = Counter(local for each in loop.body for local in each.inputs)
        whole = {local for local in loop.outputs if self.readers[local] > read[local]}
        saved = self._waited - self._waiting(looped)
        best, gain = size, 0.0
        for width in dict.fromkeys(-(-size // count) for count in COUNTS):
            cut = replace(loop, width=width)
            gained = saved - waiting(cut, self.graph, self.costs, False) - loop_overhead(cut, whole, self.costs)
            if gained > MORE_CHUNKS * gain:
                best, gain = width, gained
        inside = set(map(id, loop.body))
        indices = [i for i, each in enumerate(self.instructions) if id(each) in inside]
        return _Option(gain, range(indices[0], indices[-1] + 1), size, best, members)

    def _waiting(self, instructions: Looped) -> float:
        """The seconds that the phase waits outside its loops."""
        own = (each for each in instructions if not (isinstance(each, Convert) and self._is_exchanged(each)))
        runs = ([x for x in run if not isinstance(x, Loop)] for _, run in groupby(own, lambda x: isinstance(x, Loop)))
        return sum(waiting(run, self.graph, self.costs, self.overlap) for run in runs)

    def _is_exchanged(self, conversion: Convert) -> bool:
        return conversion.inputs[0].value in exchanged(self.graph)
