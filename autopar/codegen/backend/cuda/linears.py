"""On a GPU, making one call of the matmuls that read the same few rows, and of their weights' casts.

before:  q = mm(x, permute(_to_copy(wq)));  k = mm(x, permute(_to_copy(wk)))
after:   q, k = linears(x, [permute(wq), permute(wk)], [])
"""

import operator
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from autopar import _torch
from autopar.codegen.peephole.nodes import base, drop_dead_code, is_mutation, readers, storages
from autopar.ops.linears import MOST_ROWS, linears

aten = torch.ops.aten

LEAST = 2**16
"""Elements of a weight."""
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class _Linear(NamedTuple):
    """A matmul, with its weight and its bias as they are before any cast."""

    node: fx.Node
    rows: fx.Node
    weight: fx.Node
    is_transposed: bool
    bias: fx.Node | None


def merge_linears(graph: fx.Graph) -> None:
    written = {key for node in graph.nodes if is_mutation(node) for key in storages(node)}
    groups: dict[Hashable, list[_Linear]] = defaultdict(list)
    for x in filter(None, map(_as_linear, graph.nodes)):
        given = [x.weight, x.bias] if x.bias else [x.weight]
        is_free = all(each.op == "placeholder" and written.isdisjoint(storages(each)) for each in given)
        can_move = is_free and not any(map(is_mutation, readers(base(x.rows))))
        groups[(x.rows, x.bias is None) if can_move else x.node].append(x)
    for first, *others in groups.values():
        if others or first.weight.meta["val"].dtype != first.rows.meta["val"].dtype:
            _merge([first, *others])
    drop_dead_code(graph)


def _as_linear(node: fx.Node) -> _Linear | None:
    if node.target not in (aten.mm.default, aten.addmm.default) or set(node.kwargs.values()) - {1}:
        return None
    operands: Sequence[Any] = node.args
    *biases, rows, matrix = operands
    sizes = (*rows.meta["val"].shape, matrix.meta["val"].size(1))
    if not all(type(size) is int for size in sizes) or rows.meta["val"].dtype not in _DTYPES:
        return None
    count, depth, width = sizes
    if not 0 < count <= MOST_ROWS or depth * width < LEAST or any(x.meta["val"].shape != (width,) for x in biases):
        return None
    is_transposed = matrix.target is aten.permute.default and list(matrix.args[1]) == [1, 0]
    weight = _before_cast(matrix.args[0] if is_transposed else matrix)
    return _Linear(node, rows, weight, is_transposed, next(map(_before_cast, biases), None))


def _before_cast(node: fx.Node) -> fx.Node:
    """What a node casts, if it is a cast that nothing else reads."""
    if node.target is not aten._to_copy.default or node.kwargs.keys() != {"dtype"} or len(readers(node)) > 1:
        return node
    (source,) = node.all_input_nodes
    is_stable = not any(map(is_mutation, readers(base(source))))
    return source if is_stable and source.meta["val"].dtype in _DTYPES else node


def _merge(group: Sequence[_Linear]) -> None:
    graph = group[0].node.graph

    def matrix(x: _Linear) -> fx.Node:
        if not x.is_transposed:
            return x.weight
        transposed = graph.call_function(aten.permute.default, (x.weight, [1, 0]))
        with _torch.clean_slate():
            transposed.meta["val"] = x.weight.meta["val"].permute(1, 0)
        return transposed

    with graph.inserting_before(group[0].node):
        call = graph.call_function(
            linears, (group[0].rows, list(map(matrix, group)), [x.bias for x in group if x.bias])
        )
        call.meta["val"] = [x.node.meta["val"] for x in group]
        results = [graph.call_function(operator.getitem, (call, index)) for index in range(len(group))]
    for x, result in zip(group, results, strict=True):
        x.node.replace_all_uses_with(result, propagate_meta=True)
        graph.erase_node(x.node)
