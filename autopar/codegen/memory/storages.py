"""The memory of one piece of emitted code, by following its storages."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from torch import fx

from autopar import _torch
from autopar.analysis.rules import operator_of
from autopar.codegen.chunks import LoopCode, accumulator_dtype
from autopar.codegen.peephole.fusion import hidden_bytes
from autopar.codegen.peephole.nodes import last_reads, storages
from autopar.codegen.tracing import Code
from autopar.codegen.transfers import TransferCode
from autopar_kernels import ALIGNMENT


@dataclass(frozen=True)
class Profile:
    """What a piece of code does to the memory while it runs."""

    levels: tuple[tuple[int, tuple[int, ...]], ...]
    """The most bytes that the code has allocated at a time, up to each point at which these inputs are last read."""
    outputs: tuple[int, ...]
    """The bytes that each output holds on to."""
    passed: tuple[tuple[int, int], ...] = ()
    """Each output that lies in an input's memory, with that input."""


def profile(code: Code | LoopCode | TransferCode, device: str) -> Profile:
    if isinstance(code, TransferCode):
        return _profile_transfer(code)
    if isinstance(code, LoopCode):
        return _profile_loop(code, device)
    graph = code.module.graph
    nodes, last = list(graph.nodes), last_reads(graph)
    inputs = {key: i for i, node in enumerate(graph.find_nodes(op="placeholder")) for key in storages(node)}
    live: dict[Hashable, int] = {}
    freed: dict[int, list[int]] = defaultdict(list)
    for key, index in inputs.items():
        freed[last[key]].append(index)
    levels, highest = [], 0
    for position, node in enumerate(nodes[:-1]):
        live.update((key, size) for key, size in storages(node).items() if key not in inputs)
        highest = max(highest, sum(live.values()) + _scratch(node, device))
        if position in freed or position == len(nodes) - 2:
            levels.append((highest, tuple(freed[position])))
            highest = 0
        live = {key: size for key, size in live.items() if last[key] > position}
    outputs = {key: i for i, node in enumerate(nodes[-1].args[0]) for key in storages(node)}
    sizes = [
        sum(live.get(key, 0) for key in storages(node) if outputs[key] == i) for i, node in enumerate(nodes[-1].args[0])
    ]
    return Profile(tuple(levels), tuple(sizes), tuple((i, inputs[key]) for key, i in outputs.items() if key in inputs))


def _scratch(node: fx.Node, device: str) -> int:
    if node.op == "call_module":
        return hidden_bytes(node.graph.owning_module.get_submodule(node.target).graph, device)  # type: ignore[union-attr, arg-type]
    if not isinstance(node.target, _torch.OpOverload) or (formula := operator_of(node.target).scratch) is None:
        return 0
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda other: other.meta.get("val"))
    return formula(device, node.meta.get("val"), **_torch.named_arguments(node.target, args, kwargs))


def _profile_transfer(code: TransferCode) -> Profile:
    """A tensor has its memory from the start of its fetch, and to the end of its stash."""
    nothing, fetches = (0,) * len(code.sizes), code.transfer.fetches
    if fetches and code.transfer.is_start:
        return Profile(((sum(code.sizes), ()),), tuple(code.sizes))
    return Profile((), nothing, tuple((i, i) for i in range(len(nothing))) if fetches or code.transfer.is_start else ())


def _profile_loop(code: LoopCode, device: str) -> Profile:
    outputs = [math.prod(shape) * dtype.itemsize for _, shape, dtype in code.joins]
    wide = [math.prod(shape) * accumulator_dtype(placement, dtype).itemsize for placement, shape, dtype in code.joins]
    # A shorter last chunk needs no more than a whole one, unless it is less aligned and so gets other code.
    whole, *short = code.widths
    widths = [whole, *(width for width in short if math.gcd(width, ALIGNMENT) < math.gcd(whole, ALIGNMENT))]
    count = code.turns or -(-code.size // code.width)
    turn = max(_turns_peak([profile(part, device) for part in code.body(width)], count) for width in widths)
    narrowing = max((size for size, held in zip(outputs, wide, strict=True) if size != held), default=0)
    every_input = tuple({index for index, _ in code.cuts})
    return Profile(((sum(wide) + turn, every_input), (sum(wide) + narrowing, ())), tuple(outputs))


def _turns_peak(parts: Sequence[Profile], count: int) -> int:
    """The most bytes that so many turns hold together. While one runs a part, each other waits before or after it."""
    peak, taken = 0, dict[int, int]()
    for part in parts:
        given = dict(enumerate(part.outputs)) | {output: taken.get(index, 0) for output, index in part.passed}
        level = sum(taken.values()) + (count - 1) * max(sum(taken.values()), sum(given.values()))
        for allocated, freed in part.levels:
            peak = max(peak, level + allocated)
            level -= sum(taken.get(index, 0) for index in freed)
        taken = given
    return peak
