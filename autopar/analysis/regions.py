"""Cutting a graph into regions, and finding those that repeat."""

import bisect
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

from autopar.analysis.cost import is_heavy
from autopar.errors import CaptureError
from autopar.frontend.origin import ModuleCall, Origin
from autopar.ir.graph import Graph, Node, Region, Role, Value
from autopar.ir.sizes import Symbols, hint

MAX_HEAVY_NODES = 6
"""A stretch outside any block is cut until no part has more matmuls, convolutions and attentions than this."""


@dataclass
class _ModuleRange:
    """The forward nodes of one module call, as a range of indices."""

    path: str
    kind: type
    start: int
    end: int = 0
    heavy: int = 0
    """How many matmuls, convolutions and attentions it has."""
    children: dict[ModuleCall, "_ModuleRange"] = field(default_factory=dict)

    @property
    def is_numbered(self) -> bool:
        return self.path.rpartition(".")[2].isdigit()


def cut(origins: Mapping[Node, Origin], symbols: Symbols | None = None) -> Graph:
    """The graph of these nodes. Its regions are the model's blocks, and what lies before, between and after them."""
    computed = [node for node in origins if node.role is Role.COMPUTE]
    forward = [node for node in computed if not origins[node].backward]
    blocks = {module.start: module for module in _blocks(_call_tree(forward, origins))}
    edges = sorted({0, len(forward), *blocks, *(module.end for module in blocks.values())})
    starts = [s for a, b in pairwise(edges) for s in ([a] if a in blocks else _narrow_cuts(forward, a, b))] or [0]
    modules = [blocks.get(start) for start in starts]
    # Inputs and outputs get regions of their own, so that the first and the last block are like the others.
    if modules[0]:
        starts, modules = [0, *starts], [None, *modules]
    if modules[-1]:
        starts, modules = [*starts, len(forward)], [*modules, None]

    phases: list[list[Node]] = [[] for _ in range(2 * len(starts))]
    for index, node in enumerate(forward):
        phases[bisect.bisect(starts, index) - 1].append(node)
    positions, region = [origins[node].position for node in forward], len(starts) - 1
    for node in computed:
        if (origin := origins[node]).backward:
            # A forward node that lifting folded away, such as a view, goes with the next one of its module.
            index = bisect.bisect_left(positions, origin.position)
            after, before = (bisect.bisect(starts, max(i, 0)) - 1 for i in (index, index - 1))
            fits_after = modules[after] is None or _is_within(origin, modules[after])
            region = min(region, after if fits_after and not _is_within(origin, modules[before]) else before)
            phases[-1 - region].append(node)

    phases = _place_sinks(_place_sources(phases, origins), origins)
    regions = []
    for index, module in enumerate(modules):
        name = module.path if module else _describe(phases[index], index, len(modules))
        regions.append(Region(name, tuple(phases[index]), tuple(phases[-1 - index]), module is not None))
    return Graph(tuple(regions), symbols)


def _is_within(origin: Origin, module: _ModuleRange | None) -> bool:
    return module is not None and any(call.path == module.path for call in origin.calls)


def repeats(graph: Graph, extra: Mapping[Node, Hashable] | None = None) -> list[list[int]]:
    """The indices of the regions, grouped so that each group does the same work, and agrees in `extra`."""
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for index, (region, kind) in enumerate(zip(graph.regions, graph.region_kinds, strict=True)):
        groups[kind, tuple(map(extra.get, region.nodes)) if extra else ()].append(index)
    return list(groups.values())


def _call_tree(forward: Sequence[Node], origins: Mapping[Node, Origin]) -> _ModuleRange:
    root = _ModuleRange("", object, 0)
    for index, node in enumerate(forward):
        module = root
        for call in origins[node].calls:
            module = module.children.setdefault(call, _ModuleRange(call.path, call.kind, index))
            module.end, module.heavy = index + 1, module.heavy + is_heavy(node)
    return root


def _blocks(parent: _ModuleRange) -> list[_ModuleRange]:
    """The blocks: calls that have a sibling of their class and more than one layer. A stack of blocks is none."""
    layered = [module for module in parent.children.values() if (module.children and module.heavy) or module.heavy > 1]
    kinds = Counter(module.kind for module in layered)
    found = []
    for module in layered:
        inner = _blocks(module)
        is_stack = max(Counter(block.kind for block in inner if block.is_numbered).values(), default=0) > 1
        is_block = kinds[module.kind] > 1 or module.is_numbered
        is_wrapper = len(inner) == 1 and inner[0].is_numbered
        found += [module] if is_block and not (is_stack or is_wrapper) else inner
    return found


def _narrow_cuts(forward: Sequence[Node], start: int, end: int) -> Iterator[int]:
    """Where the parts of forward[start:end] begin: at the places that the fewest bytes cross."""
    made = {value: i for i in range(start, end) for value in forward[i].results}
    last = {use.value: i for i in range(start, end) for use in forward[i].uses if use.value in made}
    change = [0] * (end - start + 1)
    for value, index in last.items():
        change[made[value] + 1 - start] += hint(value.type.nbytes)
        change[index + 1 - start] -= hint(value.type.nbytes)
    crossing = list(accumulate(change))
    heavy = [i for i in range(start, end) if is_heavy(forward[i])]
    yield start
    while len(heavy) > MAX_HEAVY_NODES:
        choices = range(heavy[MAX_HEAVY_NODES // 2 - 1] + 1, heavy[MAX_HEAVY_NODES] + 1)
        yield (best := min(reversed(choices), key=lambda i: crossing[i - start]))
        heavy = [i for i in heavy if i >= best]


def _place_sources(phases: list[list[Node]], origins: Mapping[Node, Origin]) -> list[list[Node]]:
    """A source that one region reads opens that region's forward; the others open the first."""
    readers: dict[Value, set[int]] = defaultdict(set)
    for phase, nodes in enumerate(phases):
        for use in (use for node in nodes for use in node.uses):
            readers[use.value].add(min(phase, len(phases) - 1 - phase))
    sources: list[list[Node]] = [[] for _ in phases]
    for node in origins:
        if node.role is Role.TANGENT:
            sources[len(phases) // 2].append(node)
        elif node.role is not Role.COMPUTE and node.results:
            regions = readers[node.results[0]]
            sources[min(regions) if len(regions) == 1 else 0].append(node)
    return [first + rest for first, rest in zip(sources, phases, strict=True)]


def _place_sinks(phases: list[list[Node]], origins: Mapping[Node, Origin]) -> list[list[Node]]:
    """Outputs close the forward pass. Gradients and updates follow the node that makes them."""
    middle = len(phases) // 2
    made = {value: (phase, node) for phase, nodes in enumerate(phases) for node in nodes for value in node.results}
    following: dict[Node, list[Node]] = defaultdict(list)
    closing: list[list[Node]] = [[] for _ in phases]
    for node in origins:
        if node.role is Role.COMPUTE or node.results:
            continue
        phase, producer = made[node.uses[0].value]
        if node.role is not Role.GRADIENT and phase >= middle:
            raise CaptureError(f"the backward pass changes {node.name.removesuffix('.update')} in place")
        if node.role is Role.OUTPUT:
            closing[middle - 1].append(node)
        elif node.role is Role.GRADIENT and phase < middle:
            closing[-1].append(node)
        else:
            following[producer].append(node)
    return [
        [n for node in nodes for n in (node, *following[node])] + last
        for nodes, last in zip(phases, closing, strict=True)
    ]


def _describe(nodes: Sequence[Node], index: int, count: int) -> str:
    """The name of a region that is no block."""
    if count == 1:
        return "(model)"
    if index in (0, count - 1):
        return "(end)" if index else "(start)"
    return next((f"(from {node.module})" for node in nodes if node.call and node.module), f"(region {index})")
