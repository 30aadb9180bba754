"""Making one call of the casts and the waits that surround a bucket's collective. Memory does not change."""

import operator
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, fx

from autopar import _torch, stopwatch
from autopar.codegen.peephole.nodes import is_wait
from autopar.ops import buckets


def cast_all(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Cast the tensors in one kernel."""
    results = [torch.empty_like(x, dtype=dtype) for x in tensors]
    _torch.copy_each(results, tensors)
    return results


@stopwatch.waits
def wait_all(tensors: Sequence[Tensor]) -> None:
    for x in tensors:
        _torch.collectives.wait_tensor.default(x)


def batch_calls(graph: fx.Graph) -> None:
    for kind, run in [(kind, list(run)) for kind, run in groupby(list(graph.nodes), _kind)]:
        if kind is None or len(run) == 1:
            continue
        operands = [node.all_input_nodes[0] for node in run]
        with graph.inserting_before(run[0]):
            if kind == "wait":
                graph.call_function(wait_all, (operands,))
                results = operands
            else:
                casts = graph.call_function(cast_all, (operands, kind))
                results = [graph.call_function(operator.getitem, (casts, index)) for index in range(len(run))]
        for node, result in zip(run, results, strict=True):
            node.replace_all_uses_with(result)
            graph.erase_node(node)


def _kind(node: fx.Node) -> Any:
    """Equal for nodes that can share a call: "wait", or the dtype that a shard is cast to for an all-gather."""
    is_cast = node.target is torch.ops.aten._to_copy.default and any(u.target is buckets.all_gather for u in node.users)
    return "wait" if is_wait(node) else node.kwargs.get("dtype") if is_cast else None
