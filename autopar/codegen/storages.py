"""The memory of one piece of emitted code, by following its storages."""

import math
from collections.abc import Hashable
from dataclasses import dataclass

from autopar.codegen.chunks import LoopCode, accumulator_dtype
from autopar.codegen.nodes import last_reads, storages
from autopar.codegen.scratch import scratch
from autopar.codegen.tracing import Code


@dataclass(frozen=True)
class Profile:
    levels: tuple[tuple[int, tuple[int, ...]], ...]
    """At each operator: the bytes that the code has allocated and not freed, and the inputs last read there."""
    outputs: tuple[int, ...]
    """The bytes that each output holds on to."""
    passed: tuple[tuple[int, int], ...] = ()
    """Each output that lies in an input's memory, with that input."""


def profile(code: Code | LoopCode, device: str) -> Profile:
    if isinstance(code, LoopCode):
        return _profile_loop(code, device)
    graph = code.module.graph
    nodes, last = list(graph.nodes), last_reads(graph)
    inputs = {key: i for i, node in enumerate(graph.find_nodes(op="placeholder")) for key in storages(node)}
    live: dict[Hashable, int] = {}
    levels = []
    for position, node in enumerate(nodes[:-1]):
        live.update((key, size) for key, size in storages(node).items() if key not in inputs)
        freed = tuple(index for key, index in inputs.items() if last[key] == position)
        levels.append((sum(live.values()) + scratch(node, device), freed))
        live = {key: size for key, size in live.items() if last[key] > position}
    outputs = {key: i for i, node in enumerate(nodes[-1].args[0]) for key in storages(node)}
    sizes = [
        sum(live.get(key, 0) for key in storages(node) if outputs[key] == i) for i, node in enumerate(nodes[-1].args[0])
    ]
    return Profile(tuple(levels), tuple(sizes), tuple((i, inputs[key]) for key, i in outputs.items() if key in inputs))


def _profile_loop(code: LoopCode, device: str) -> Profile:
    outputs = [math.prod(shape) * dtype.itemsize for _, shape, dtype in code.joins]
    wide = [math.prod(shape) * accumulator_dtype(placement, dtype).itemsize for placement, shape, dtype in code.joins]
    turn = max(level for body in code.bodies.values() for level, _ in profile(body, device).levels)
    narrowing = max((size for size, held in zip(outputs, wide, strict=True) if size != held), default=0)
    every_input = tuple({index for index, _ in code.cuts})
    return Profile(((sum(wide) + turn, every_input), (sum(wide) + narrowing, ())), tuple(outputs))
