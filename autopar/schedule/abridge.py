"""Shortening a graph for timing and simulation, so that their cost follows the number of distinct blocks.

    whole:     start a a a a a a a a b b b b b b end     (a and b: one block, under two sets of decisions)
    abridged:  start a a a'      a a b b b'  b b end     (a' stands for four regions, and b' for two)

What a phase adds to the step's time and to the device's memory depends only on the regions near it: they make what it
reads, and their gathers, reductions and transfers run beside it. So of the regions that have equal neighbourhoods, one
can stand for all. The abridged graph is lowered like any other, and the timer and the simulator repeat its phases.
"""

import bisect
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from autopar.analysis.regions import repeats
from autopar.ir.decisions import Copy, Decisions, Offload
from autopar.ir.graph import Graph, Node, Region, Role, Use, Value, once_per_graph

NEAR = 2
"""A region that makes a value for one further away than this, as a table of positions is, stands only for itself."""


@dataclass(frozen=True)
class Abridged:
    """A graph with fewer regions, and the decisions for it. It shares its values with the whole graph."""

    graph: Graph
    decisions: Decisions
    stands_for: tuple[tuple[int, ...], ...]
    """For each of its phases, phases of the whole graph. Each of those is listed once, and some lists may be empty."""


def abridge(graph: Graph, decisions: Decisions) -> Abridged:
    """Leave out the regions that other regions can stand for. If nothing repeats, the graph stays as it is."""
    labels, radius = _labels(graph, decisions), _radius(decisions)
    padded = [-1] * radius + labels + [-1] * radius
    neighbourhoods = [tuple(padded[index : index + 2 * radius + 1]) for index in range(len(labels))]
    kept = _shortest_walk(neighbourhoods)
    if len(kept) == len(labels):
        return Abridged(graph, decisions, tuple((phase,) for phase in range(len(graph.phases))))

    stand_in = {neighbourhoods[index]: position for position, index in reversed(list(enumerate(kept)))}
    forward: list[list[int]] = [[] for _ in kept]
    for index, neighbourhood in enumerate(neighbourhoods):
        forward[stand_in[neighbourhood]].append(index)
    backward = [[graph.mirror(index) for index in reversed(indices)] for indices in reversed(forward)]
    return Abridged(*_only(graph, decisions, kept), tuple(map(tuple, (*forward, *backward))))


def _radius(decisions: Decisions) -> int:
    """How many regions away a region can still affect another: by an exchange's rounds, a transfer, and its strides."""
    rounds = sum(size > 1 for size in decisions.mesh) * (2 if decisions.compression else 1)
    return max(NEAR, (rounds if decisions.overlap else 0) + (1 if decisions.offload else 0) + 1)


def _shortest_walk(neighbourhoods: Sequence[Hashable]) -> list[int]:
    """The regions to keep. It jumps between equal neighbourhoods, over those that it has already seen."""
    kept: list[int] = []
    seen: set[Hashable] = set()
    index = 0
    while index < len(neighbourhoods):
        seen.add(neighbourhoods[index])
        ahead = index
        while ahead < len(neighbourhoods) and neighbourhoods[ahead] in seen:
            if neighbourhoods[ahead] == neighbourhoods[index]:
                index = ahead
            ahead += 1
        kept.append(index)
        index += 1
    return kept


@dataclass(frozen=True)
class _Outline:
    """What the graph alone says of a region."""

    kind: int
    """Equal for regions that do the same work, on values from the same neighbours or the same distant regions."""
    values: tuple[Value, ...]
    """Those that it makes."""
    near: dict[Value, tuple[int, int]]
    """For each value that it reads of a neighbour: how far on that is, and the position among its values."""
    numbers: dict[Value, int]
    """Of the values that it reads or makes. Regions of one kind number theirs alike."""
    parameters: tuple[str, ...]


@once_per_graph
def _outlines(graph: Graph) -> list[_Outline]:
    return list(_outline(graph))


def _outline(graph: Graph) -> Iterator[_Outline]:
    values = [tuple(value for node in region.nodes for value in node.results) for region in graph.regions]
    origin = {value: (index, position) for index, own in enumerate(values) for position, value in enumerate(own)}
    far = {x for i, region in enumerate(graph.regions) for x in region.inputs if abs(origin[x][0] - i) > NEAR}
    unique = {origin[value][0] for value in far}
    for node in graph.nodes:
        if node.call is None and len(pair := {graph.region_of(node), graph.region_of(graph.leader_of(node))}) > 1:
            unique |= pair
    work = {index: group[0] for group in repeats(graph) for index in group}
    kinds: dict[Hashable, int] = {}
    for index, region in enumerate(graph.regions):
        near = {x: (origin[x][0] - index, origin[x][1]) for x in region.inputs if x not in far}
        key = index if index in unique else (work[index], *(near.get(x, x) for x in region.inputs))
        numbers = {value: number for number, value in enumerate((*region.inputs, *values[index]))}
        parameters = tuple(node.name for node in region.forward if node.role is Role.PARAMETER)
        yield _Outline(kinds.setdefault(key, index), values[index], near, numbers, parameters)


def _labels(graph: Graph, decisions: Decisions) -> list[int]:
    """A number for each region, equal for regions of one kind under the same decisions.

    The first and the last of each get numbers of their own, as they may be the last to read a distant value.
    """
    groups: dict[int, list[tuple[Any, list[int]]]] = defaultdict(list)
    for index, (outline, decided) in enumerate(zip(_outlines(graph), _by_region(graph, decisions), strict=True)):
        # Twins' strategies are mostly the same objects, so comparing is much quicker than hashing.
        group = next((indices for other, indices in groups[outline.kind] if other == decided), None)
        if group is None:
            groups[outline.kind].append((decided, group := []))
        group.append(index)
    labels = list(range(len(graph.regions)))
    for _, indices in (group for of_a_kind in groups.values() for group in of_a_kind):
        for index in indices[1:-1]:
            labels[index] = indices[1]
    return labels


def _by_region(graph: Graph, decisions: Decisions) -> Iterator[Any]:
    """Each region's decisions, by position instead of by node."""
    outlines, offload, pipeline = _outlines(graph), decisions.offload, decisions.pipeline
    held: dict[int, set[Hashable]] = defaultdict(set)
    for copy in decisions.held:
        held[copy.region].add((outlines[copy.region].numbers.get(copy.value), copy.layout))
    loops: dict[int, list[Any]] = defaultdict(list)
    for loop in decisions.chunkings:
        nodes = graph.regions[graph.region_at(loop.phase)].nodes
        loops[loop.phase].append((loop.size, loop.width, loop.turns, loop.staggered, list(map(loop.splits.get, nodes))))
    # No region stands for one in another virtual stage, or in another run of nested regions.
    edges = [edge for regions in decisions.replays for edge in (regions.start, regions.stop)]
    edges += [i + 1 for i, (a, b) in enumerate(pairwise(pipeline.virtual_stages if pipeline else ())) if a != b]
    edges.sort()
    owners = pipeline.owners if pipeline else {}
    for index, (region, outline) in enumerate(zip(graph.regions, outlines, strict=True)):
        yield (
            bisect.bisect(edges, index),
            list(map(decisions.recompute.__contains__, region.forward)),
            [(loops[phase], phase in offload.quiet) for phase in (index, graph.mirror(index))],
            held[index],
            index in offload.activations,
            [(x in offload.optimizer, x in offload.parameters, owners.get(x)) for x in outline.parameters],
            list(map(decisions.strategies.__getitem__, region.nodes)),
        )


def _only(graph: Graph, decisions: Decisions, kept: Sequence[int]) -> tuple[Graph, Decisions]:
    """The graph of the `kept` regions, with its decisions. At a gap, a region reads its new neighbour's values."""
    outlines, regions = _outlines(graph), []
    position = {index: position for position, index in enumerate(kept)}
    substitutes: dict[int, dict[Value, Value]] = {}
    nodes: dict[Node, Node] = {}
    for at, index in enumerate(kept):
        region, near = graph.regions[index], outlines[index].near.items()
        substitutes[index] = {value: outlines[kept[at + offset]].values[number] for value, (offset, number) in near}
        is_at_a_gap = any(old is not new for old, new in substitutes[index].items())
        nodes.update((node, _reading(node, substitutes[index]) if is_at_a_gap else node) for node in region.nodes)
        forward, backward = (tuple(map(nodes.__getitem__, side)) for side in (region.forward, region.backward))
        regions.append(Region(region.name, forward, backward, region.is_block))
    short = replace(graph, regions=tuple(regions))

    phases = position | {graph.mirror(index): short.mirror(at) for index, at in position.items()}
    pipeline, offload = decisions.pipeline, decisions.offload
    return short, replace(
        decisions,
        strategies={new: decisions.strategies[old] for old, new in nodes.items()},
        recompute=frozenset(new for old, new in nodes.items() if old in decisions.recompute),
        held=frozenset(
            Copy(position[copy.region], substitutes[copy.region].get(copy.value, copy.value), copy.layout)
            for copy in decisions.held
            if copy.region in position
        ),
        chunkings=tuple(
            replace(loop, phase=phases[loop.phase], splits={nodes[node]: x for node, x in loop.splits.items()})
            for loop in decisions.chunkings
            if loop.phase in phases
        ),
        replays=tuple(
            range(bisect.bisect_left(kept, run.start), bisect.bisect_left(kept, run.stop)) for run in decisions.replays
        ),
        pipeline=pipeline and replace(pipeline, virtual_stages=tuple(pipeline.virtual_stages[index] for index in kept)),
        offload=Offload(
            offload.optimizer,
            offload.parameters,
            frozenset(position[index] for index in offload.activations if index in position),
            frozenset(phases[phase] for phase in offload.quiet if phase in phases),
        ),
    )


def _reading(node: Node, substitutes: dict[Value, Value]) -> Node:
    return replace(node, uses=tuple(Use(substitutes.get(use.value, use.value), use.views) for use in node.uses))
