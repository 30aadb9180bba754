"""Which shapes to try for a number of devices. A quick estimate ranks them, and only the best few are solved."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from itertools import product

from autopar.analysis.cost import flops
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
    allowed = list(filter(is_allowed, shapes(devices)))
    usual = [shape for shape in (by_node(devices, hardware), (devices,)) if shape in allowed]
    estimates: dict[Mesh, float] = {}
    for shape in dict.fromkeys([*usual, *allowed]):
        charge = FURTHER_AXIS ** len(shape)
        limit = math.inf if shape in usual else min(estimates.values(), default=math.inf) / charge
        estimates[shape] = matmul_seconds(matmuls, shape, hardware, limit) * charge
    best = sorted(allowed, key=estimates.__getitem__)[:1]
    return list(dict.fromkeys([*best, *(x for x in usual if estimates[x] <= HOPELESS * estimates[best[0]])]))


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


def matmul_seconds(matmuls: Matmuls, mesh: Mesh, hardware: Hardware, limit: float = math.inf) -> float:
    """The matmuls' time if each takes its own best strategy, and pays for sending what an axis does not shard.

    It is infinite as soon as it is sure to pass `limit`.
    """
    ideal = {key: _alone(key[0], hardware) / math.prod(mesh) for key in matmuls}
    total = sum(count * ideal[key] for key, count in matmuls.items())
    for key in sorted(matmuls, key=lambda key: -matmuls[key] * ideal[key]):
        total += matmuls[key] * (_least_seconds(*key, mesh, hardware) - ideal[key])
        if total > limit * (1 + 1e-9):
            return math.inf
    return total


def _alone(call: Call, hardware: Hardware) -> float:
    return flops(call) / hardware.matmul_rate(call.operands[0].dtype)


def _least_seconds(call: Call, are_weights: tuple[bool, ...], mesh: Mesh, hardware: Hardware) -> float:
    """Over all ways to give each axis a factor, or none. The cheap tests come first."""
    least, alone = math.inf, _alone(call, hardware)
    factors = [x for x in rule_of(call).factors if not x.communicates]  # a ring sends what gathering the keys does
    for splits in product(*([*(x for x in factors if x.size and x.size % size == 0), None] for size in mesh)):
        if alone / math.prod(size for size, factor in zip(mesh, splits, strict=True) if factor) < least:
            seconds = _seconds(call, are_weights, splits, mesh, hardware)
            if seconds < least and _divides(call, splits, mesh):
                least = seconds
    return least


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
    compute = _alone(call, hardware) / math.prod(mesh[axis] for axis, _ in active)
    sends = operator_of(call.op).traffic
    names = [factor.name if factor else None for factor in splits]
    traffic = sends(call, names, mesh, hardware, hardware.device == "cuda") if sends else ()
    exposed, hideable = sum(seconds for *_, seconds in traffic), 0.0
    for position, type in enumerate((*call.operands, *call.results)):
        whole = [axis for axis, f in active if not isinstance((*f.operands, *f.results)[position], Shard)]
        size = type.nbytes / math.prod(mesh[axis] for axis, _ in active if axis not in whole)
        for axis in reversed(whole):
            bandwidth, latency = hardware.link(mesh, axis)
            seconds, size = (mesh[axis] - 1) * (size / mesh[axis] / bandwidth + latency), size / mesh[axis]
            hideable += seconds * are_weights[position] * hardware.overlap
            exposed += seconds * (1 - are_weights[position] * hardware.overlap)
    return max(compute, hideable) + exposed
