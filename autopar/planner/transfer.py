"""Carrying decisions over to another graph of the same model.

That graph may be for a new shape, another side of a branch, a pipeline's last microbatch, or the call that a stored
plan was made for. Nodes are matched by name, and each strategy is derived anew from its operator's rule, so the result
is valid whatever the graphs are. Whether it is still good is for planner/reuse.py to judge.
"""

import contextlib
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace

from autopar.analysis.offloading import feasible
from autopar.analysis.rules import has_plain_functions
from autopar.analysis.strategies import boundary, split_call, store, with_ties
from autopar.errors import PlanError
from autopar.ir.decisions import Chunking, Copy, Decisions, Passes, Split, Splits, Strategy
from autopar.ir.graph import Call, Graph, Node, Role
from autopar.ir.layout import Layout, Shard, is_even, stored_dims
from autopar.ir.mesh import Mesh
from autopar.schedule.instructions import Schedule
from autopar.schedule.loops import Looped, Wiring
from autopar.schedule.lower import lower
from autopar.schedule.order import order

Scale = Callable[[int], int]
"""Gives a number that may have a changed size among its factors, such as `Split.outer`, for the new sizes."""


def transfer(decisions: Decisions, graph: Graph, resized: Collection[tuple[int, int]] = ()) -> Decisions:
    """The decisions for `graph` that come closest to `decisions`. `resized` has each changed size, before and after.

    A node keeps as many of its splits as its shapes allow, and a new node is replicated. Stages, nesting and offloaded
    activations go by the regions' numbers, so the regions must be the same. Raises PlanError if those cannot hold.
    """
    _check_regions(decisions, graph)
    scale, mesh = _scale_for(resized), decisions.mesh
    earlier = {node.name: (node, strategy) for node, strategy in decisions.strategies.items()}
    nodes = {node.name: node for node in graph.nodes if node.call}

    def strategy(node: Node) -> Strategy:
        old, own = earlier.get(graph.leader_of(node).name, (None, None))
        if node.call is None:
            layout = (own.results or own.operands)[0] if own else None
            return boundary(node, mesh, layout if layout and _can_lie_as(graph.leader_of(node), layout, mesh) else None)
        if old and own and old.call == node.call:
            return own
        return _closest(node.call, own.splits if own and len(own.splits) == len(mesh) else (), scale, mesh)

    moved = replace(
        decisions,
        strategies=with_ties(graph, {node: strategy(node) for node in graph.nodes}, mesh),
        recompute=frozenset(nodes[node.name] for node in decisions.recompute if node.name in nodes),
        held=frozenset(_held(decisions.held, graph, scale)),
        chunkings=tuple(_renamed(loop, nodes) for loop in decisions.chunkings),
        offload=feasible(decisions.offload, graph, decisions.pipeline),
    )
    return _with_resized_loops(moved, graph, scale) if resized and moved.chunkings else moved


def last_microbatch(schedule: Schedule, graph: Graph) -> Schedule:
    """The schedule of `graph`, which is for the last microbatches where the rows do not divide. It follows the rest."""
    assert schedule.graph.microbatches and graph.microbatches
    rows = schedule.graph.microbatches.width, graph.microbatches.width
    return lower(graph, transfer(schedule.decisions, graph, [rows]))


def can_run_early(graph: Graph) -> bool:
    """Whether a graph with microbatches has one scalar to differentiate, and its backward needs no total."""
    losses = sum(node.role is Role.TANGENT and not node.type.ndim for node in graph.nodes)
    return graph.microbatches is not None and graph.microbatches.is_one_pass and losses == 1


def _check_regions(decisions: Decisions, graph: Graph) -> None:
    if decisions.replays and has_plain_functions(graph):
        raise PlanError("the plan is damaged: it replays regions, and a plain function may run only once")
    if (pipeline := decisions.pipeline) is None:
        return
    if len(pipeline.virtual_stages) != len(graph.regions) or (
        pipeline.passes is Passes.EARLY and not can_run_early(graph)
    ):
        raise PlanError("the plan is damaged: its pipeline does not fit the model")


def _scale_for(resized: Collection[tuple[int, int]]) -> Scale:
    """If 4 rows become 6, a split of each row's tokens, whose `outer` was 4, gets an `outer` of 6."""
    ratios = sorted({(old // math.gcd(old, new), new // math.gcd(old, new)) for old, new in resized})

    def scale(number: int) -> int:
        for old, new in ratios:
            if number > 1 and number % old == 0:
                number = number // old * new
        return number

    return scale


def _scaled(split: Split, scale: Scale) -> Split:
    return Split(split.factor, scale(split.outer))


def _closest(call: Call, splits: Splits, scale: Scale, mesh: Mesh) -> Strategy:
    """The strategy with the most of these splits. The outer axes give theirs up first, as they are those of rows."""
    tries: list[Splits] = []
    for count in range(len(splits)):
        kept = (None,) * count + splits[count:]
        tries += [tuple(split and _scaled(split, scale) for split in kept), kept]
    return next(filter(None, (split_call(call, each, mesh) for each in (*tries, (None,) * len(mesh)))))


def _can_lie_as(node: Node, layout: Layout, mesh: Mesh) -> bool:
    """Whether a source or sink can have this layout. Only a parameter may be split unevenly, or by an inner digit."""
    shape, dims = node.type.shape, stored_dims(layout)
    if layout != store(shape, dims, mesh):
        return False
    return node.role is Role.PARAMETER or (is_even(layout, shape, mesh) and not any(isinstance(x, Shard) for x in dims))


def _held(copies: Collection[Copy], graph: Graph, scale: Scale) -> Iterator[Copy]:
    """Each copy in its old layout and in the scaled one. A copy that no node reads is never made."""
    values = {value.name: value for value in graph.producer} if copies else {}
    for copy in copies:
        if (value := values.get(copy.value.name)) is None:
            continue
        readers = {graph.region_of(reader) for reader in graph.consumers[value]}
        scaled = tuple(Shard(p.dim, scale(p.outer)) if isinstance(p, Shard) else p for p in copy.layout)
        for region in {copy.region} if copy.region in readers else readers:
            yield from (Copy(region, value, copy.layout), Copy(region, value, scaled))


def _renamed(loop: Chunking, nodes: Mapping[str, Node]) -> Chunking:
    return replace(loop, splits={nodes[node.name]: split for node, split in loop.splits.items() if node.name in nodes})


def _with_resized_loops(decisions: Decisions, graph: Graph, scale: Scale) -> Decisions:
    """A changed size may be a loop's own, lie outside the digit that it splits, or play no part. Else the loop goes."""
    phases: list[Looped] = list(order(graph, decisions))
    found = []
    for loop in decisions.chunkings:
        wiring = Wiring(phases[loop.phase], decisions.mesh)
        size, inner = scale(loop.size), {node: _scaled(split, scale) for node, split in loop.splits.items()}
        for tried in (replace(loop, size=size, width=min(size, loop.width)), replace(loop, splits=inner), loop):
            with contextlib.suppress(PlanError):
                phases[loop.phase] = wiring.enclose(tried)
                found.append(tried)
                break
    return replace(decisions, chunkings=tuple(found))
