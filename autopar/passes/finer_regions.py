"""Cutting regions in two, for a model that has fewer blocks than its pipeline has spans."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from autopar.analysis.cost import flops, is_heavy
from autopar.errors import CannotSplit
from autopar.ir.graph import Graph, Node, Region, Role, Value
from autopar.ir.sizes import hint


def with_regions(graph: Graph, count: int) -> Graph:
    """The graph, with at least `count` regions that have a matmul, convolution or attention."""
    regions = list(graph.regions)
    while (found := sum(bool(_heavy(region)) for region in regions)) < count:
        candidates = [region for region in regions if len(_heavy(region)) > 1]
        if not candidates:
            raise CannotSplit(f"the model has {found} layers with matmuls or convolutions, too few for {count} parts")
        largest = max(candidates, key=lambda region: _flops(region.forward))
        regions[(at := regions.index(largest)) : at + 1] = _halves(largest)
    return graph if len(regions) == len(graph.regions) else replace(graph, regions=tuple(regions))


def _halves(region: Region) -> tuple[Region, Region]:
    """A region, cut between the two heavy nodes that part the FLOPs most evenly, where the fewest bytes cross."""
    forward, backward, heavy = region.forward, region.backward, _heavy(region)
    pairs = zip(heavy, heavy[1:], strict=False)
    start, end = min(pairs, key=lambda pair: abs(_flops(forward[: pair[1]]) - _flops(forward[pair[1] :])))
    at = min(_starts(forward, start + 1, end + 1), key=lambda i: _crossing(_computed(forward[:i]), forward[i:]))
    first, second = forward[:at], forward[at:]
    read_first = {use.value for node in first for use in node.uses}
    read_second = {use.value for node in second for use in node.uses} - read_first
    moved = tuple(node for node in first if node.role is Role.PARAMETER and node.results[0] in read_second)
    first, second = tuple(node for node in first if node not in moved), moved + second

    def cost(i: int) -> int:
        return _crossing(first, backward[:i]) + _crossing((*second, *_computed(backward[:i])), backward[i:])

    tangents = sum(node.role is Role.TANGENT for node in backward)
    turn = min((*_starts(backward, tangents, len(backward)), len(backward)), key=cost)
    return (
        replace(region, forward=first, backward=backward[turn:]),
        replace(region, name=f"{region.name} (from {forward[at].name})", forward=second, backward=backward[:turn]),
    )


def _heavy(region: Region) -> list[int]:
    return [index for index, node in enumerate(region.forward) if is_heavy(node) and ":grad." not in node.name]


def _starts(nodes: Sequence[Node], start: int, end: int) -> list[int]:
    """The indices at which a region may start. A sink stays behind the node that it follows."""
    return [index for index in range(start, end) if nodes[index].call]


def _computed(nodes: Iterable[Node]) -> list[Node]:
    return [node for node in nodes if node.call]


def _flops(nodes: Iterable[Node]) -> int:
    return sum(flops(node.call) for node in nodes if node.call)


def _crossing(makers: Iterable[Node], readers: Iterable[Node]) -> int:
    """The bytes that go from some nodes to others."""
    made: set[Value] = {value for node in makers if node.role is not Role.INPUT for value in node.results}
    return sum(hint(value.type.nbytes) for value in made.intersection(x.value for node in readers for x in node.uses))
