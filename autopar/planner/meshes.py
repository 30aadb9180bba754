"""Which shapes to try for a number of devices. A quick estimate ranks them, and only the best few are solved."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from itertools import product

from autopar.analysis.cost import all_to_all_seconds, flops
from autopar.analysis.rules import Factor, operator_of, rule_of
from autopar.analysis.strategies import split_call
from autopar.analysis.weights import weights as weights_of
from autopar.ir.decisions import Split
from autopar.ir.graph import Call, Graph, Node
from autopar.ir.hardware import Hardware
from autopar.ir.layout import Shard
from autopar.ir.mesh import Mesh

HOPELESS = 1.3
"""A shape whose estimate is this many times the best one is not solved."""
FURTHER_AXIS = 1.03
"""What the estimate charges for each axis, as the solver takes them one at a time and may miss the best plan."""

Matmuls = Counter[tuple[Call, tuple[bool, ...]]]
"""Matmuls, convolutions and attention, with which of their tensors are weights or weights' gradients."""


def shapes(devices: int, axes: int = 3) -> Iterator[Mesh]:
    yield (devices,)
    for inner in range(2, devices // 2 + 1) if axes > 1 else ():
        if devices % inner == 0:
            yield from ((*outer, inner) for outer in shapes(devices // inner, axes - 1))


def by_node(devices: int, hardware: Hardware) -> Mesh:
    """The shape that people choose: nodes, and the devices of one."""
    together = math.gcd(devices, hardware.devices_per_node or devices)
    return (devices // together, together) if 1 < together < devices else (devices,)


def promising(matmuls: Matmuls, devices: int, hardware: Hardware, is_allowed: Callable[[Mesh], bool]) -> list[Mesh]:
    """The best by the estimate, then the two usual shapes unless they are hopeless."""
    candidates = filter(is_allowed, shapes(devices))
    estimates = {shape: matmul_seconds(matmuls, shape, hardware) * FURTHER_AXIS ** len(shape) for shape in candidates}
    best = sorted(estimates, key=estimates.__getitem__)[:1]
    usual = (shape for shape in (by_node(devices, hardware), (devices,)) if shape in estimates)
    return list(dict.fromkeys([*best, *(s for s in usual if estimates[s] <= HOPELESS * estimates[best[0]])]))


def matmuls_of(graph: Graph, counts: Mapping[Node, int]) -> Matmuls:
    """`counts` has one node of each kind, with its number of repeats."""
    weights = weights_of(graph)
    sizes = {tuple(sorted(node.results[0].type.shape)) for node in graph.parameters.values()}
    found: Matmuls = Counter()
    for node, count in counts.items():
        if node.call and flops(node.call):
            gradients = (":grad." in node.name and tuple(sorted(type.shape)) in sizes for type in node.call.results)
            found[node.call, (*(use.value in weights for use in node.uses), *gradients)] += count
    return found


def matmul_seconds(matmuls: Matmuls, mesh: Mesh, hardware: Hardware) -> float:
    """Each node takes its own best strategy, and pays for sending each tensor that an axis does not shard."""
    total = 0.0
    for (call, are_weights), count in matmuls.items():
        factors = [None, *(factor for factor in rule_of(call).factors if factor.size)]
        options = (splits for splits in product(factors, repeat=len(mesh)) if _divides(call, splits, mesh))
        total += count * min(_seconds(call, are_weights, splits, mesh, hardware) for splits in options)
    return total


def _divides(call: Call, splits: tuple[Factor | None, ...], mesh: Mesh) -> bool:
    """Whether the axes can take these factors, the outer ones the leading digits."""
    loops = [factor and (factor.variant_of or factor.name) for factor in splits]
    outers = (
        math.prod(n for other, n in zip(loops[:axis], mesh, strict=False) if other == loop)
        for axis, loop in enumerate(loops)
    )
    nested = (Split(f.name, outer) if f and n > 1 else None for f, outer, n in zip(splits, outers, mesh, strict=True))
    return split_call(call, tuple(nested), mesh) is not None


def _seconds(
    call: Call, are_weights: tuple[bool, ...], splits: tuple[Factor | None, ...], mesh: Mesh, hardware: Hardware
) -> float:
    active = [(axis, factor) for axis, factor in enumerate(splits) if factor]
    compute = flops(call) / hardware.matmul_rate(call.operands[0].dtype) / math.prod(mesh[axis] for axis, _ in active)
    sends = operator_of(call.op).traffic
    traffic = sends(call, [factor.name if factor else None for factor in splits], mesh) if sends else ()
    exposed, hideable = sum(all_to_all_seconds(each, mesh, hardware) for each in traffic), 0.0
    for position, type in enumerate((*call.operands, *call.results)):
        whole = [axis for axis, f in active if not isinstance((*f.operands, *f.results)[position], Shard)]
        size = type.nbytes / math.prod(mesh[axis] for axis, _ in active if axis not in whole)
        for axis in reversed(whole):
            bandwidth, latency = hardware.link(mesh, axis)
            seconds, size = (mesh[axis] - 1) * (size / mesh[axis] / bandwidth + latency), size / mesh[axis]
            hideable += seconds * are_weights[position] * hardware.overlap
            exposed += seconds * (1 - are_weights[position] * hardware.overlap)
    return max(compute, hideable) + exposed
