"""Branches on the values of a model's inputs, buffers and constants, such as `if positions.max() > limit`.

The tracer computes the value from the real tensors, takes that side, and leaves a guard. Before each call the guards
are computed again, on the CPU, and another answer selects another trace.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from autopar import _torch
from autopar.frontend.functionalize import is_mutation

READERS = (
    *(Tensor.__bool__, Tensor.item, Tensor.__int__, Tensor.__index__, Tensor.__float__, Tensor.tolist),
    *(torch.equal, Tensor.equal, torch.allclose, Tensor.allclose, torch.is_nonzero, Tensor.is_nonzero),
)


@dataclass(frozen=True)
class Guard:
    places: tuple[int, ...]
    """Of the tensors that it reads, among the state's and then the arguments'."""
    compute: Callable[..., Any]
    answer: Any

    def holds(self, tensors: Sequence[Tensor]) -> bool:
        return bool(_answer(self.compute, [tensors[place] for place in self.places]) == self.answer)


def guard_for(reader: Any, args: Any, kwargs: Any, real: Sequence[Tensor], parameters: int) -> Guard | None:
    """From inside a trace of `real`'s fakes. None if the value comes from weights, chance, or tensors without values.

    A number, unlike a truth value, may come from constants alone, or each batch could need a trace of its own.
    """
    graph, root = _torch.traced_graph()
    operands = [_torch.node_of(x) if isinstance(x, _torch.FakeTensor) else x for x in args]
    needed = _ancestors([x for x in operands if isinstance(x, fx.Node)])
    inputs = {node: place for place, node in enumerate(graph.find_nodes(op="placeholder")) if node in needed}
    if any(place < parameters or real[place].is_meta for place in inputs.values()) or not _is_closed(graph, needed):
        return None
    part, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in (node for node in graph.nodes if node in needed):
        copies[node] = part.node_copy(node, copies.__getitem__)
    part.output(fx.node.map_arg(operands, copies.__getitem__))
    with _torch.clean_slate():
        module = fx.GraphModule(root, part)

    def compute(*tensors: Tensor) -> Any:
        return reader(*module.forward(*tensors), **kwargs)

    answer = _answer(compute, [real[place] for place in inputs.values()])
    return Guard(tuple(inputs.values()), compute, answer) if isinstance(answer, bool) or not inputs else None


def _answer(compute: Callable[..., Any], tensors: Sequence[Tensor]) -> Any:
    with _torch.clean_slate():
        return compute(*(x.detach().to("cpu", copy=True, memory_format=torch.contiguous_format) for x in tensors))


def _ancestors(nodes: list[fx.Node]) -> set[fx.Node]:
    found = set(nodes)
    while nodes:
        fresh = set(nodes.pop().all_input_nodes) - found
        found |= fresh
        nodes += fresh
    return found


def _is_closed(graph: fx.Graph, needed: set[fx.Node]) -> bool:
    """Whether these nodes compute the same alone: none is random, and no other node writes to their memory."""

    def storages(node: fx.Node) -> set[int]:
        return {_torch.storage_id(x)} if isinstance(x := node.meta.get("val"), Tensor) else set()

    operators = [node.target for node in needed if isinstance(node.target, _torch.OpOverload)]
    if any(op.namespace == "autopar" or torch.Tag.nondeterministic_seeded in op.tags for op in operators):
        return False
    writes = (node for node in graph.nodes if is_mutation(node) and node not in needed)
    written = set[int]().union(*(storages(other) for node in writes for other in node.all_input_nodes[:1]))
    return not any(storages(node) & written for node in needed)
