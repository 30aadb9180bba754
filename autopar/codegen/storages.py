"""The memory of one piece of emitted code, by following its storages."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx

from autopar import _torch
from autopar.codegen.chunks import LoopCode, accumulator_dtype
from autopar.codegen.scratch import scratch
from autopar.codegen.tracing import Code


@dataclass(frozen=True)
class Profile:
    levels: tuple[tuple[int, tuple[int, ...]], ...]
    """At each operator: the bytes that the code has allocated and not freed, and the inputs last read there."""
    outputs: tuple[int, ...]
    """The bytes that each output holds on to."""


def profile(code: Code | LoopCode, device: str) -> Profile:
    if isinstance(code, LoopCode):
        return _profile_loop(code, device)
    nodes = list(code.module.graph.nodes)
    storages = {node: _storages(node) for node in nodes}
    inputs = {key: i for i, node in enumerate(code.module.graph.find_nodes(op="placeholder")) for key in storages[node]}
    last: dict[Hashable, int] = dict.fromkeys(inputs, 0)
    for position, node in enumerate(nodes):
        last.update((key, position) for other in (*node.all_input_nodes, node) for key in storages[other])
    live: dict[Hashable, int] = {}
    levels = []
    for position, node in enumerate(nodes[:-1]):
        live.update((key, size) for key, size in storages[node].items() if key not in inputs)
        freed = tuple(index for key, index in inputs.items() if last[key] == position)
        levels.append((sum(live.values()) + scratch(node, device), freed))
        live = {key: size for key, size in live.items() if last[key] > position}
    return Profile(tuple(levels), tuple(sum(storages[node].values()) for node in nodes[-1].args[0]))


def _profile_loop(code: LoopCode, device: str) -> Profile:
    outputs = [math.prod(shape) * dtype.itemsize for _, shape, dtype in code.joins]
    wide = [math.prod(shape) * accumulator_dtype(placement, dtype).itemsize for placement, shape, dtype in code.joins]
    turn = max(level for body in code.bodies.values() for level, _ in profile(body, device).levels)
    narrowing = max((size for size, held in zip(outputs, wide, strict=True) if size != held), default=0)
    every_input = tuple({index for index, _ in code.cuts})
    return Profile(((sum(wide) + turn, every_input), (sum(wide) + narrowing, ())), tuple(outputs))


def _tensors(item: Any) -> list[Tensor]:
    value = item.meta.get("val") if isinstance(item, fx.Node) else None
    return [leaf for leaf in (value if isinstance(value, list | tuple) else [value]) if isinstance(leaf, Tensor)]


def _storages(node: fx.Node) -> dict[Hashable, int]:
    if node.target is _torch.collectives.wait_tensor.default:
        return _storages(node.all_input_nodes[0])
    return {_torch.storage_id(tensor): tensor.untyped_storage().nbytes() for tensor in _tensors(node)}
