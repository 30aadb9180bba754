"""Making one copy of a tensor that several readers each want in the same other layout.

before:  a = clone(permute(x));  mm(a, w);  b = clone(permute(x));  mm(y, b)
after:   a = clone(permute(x));  mm(a, w);  mm(y, a)
"""

from collections import defaultdict

import torch
from torch import fx

from autopar.codegen.peephole.nodes import base, drop_dead_code, is_mutation, readers, storages

aten = torch.ops.aten

_COPIES = (aten.clone.default, aten.constant_pad_nd.default)


def share_copies(graph: fx.Graph) -> None:
    """Only where nothing else reads the tensor, so that the copy takes its place in memory."""
    changed = {key for node in graph.nodes if is_mutation(node) for key in storages(node)}
    by_source = defaultdict(list)
    for node in graph.nodes:
        if node.target in _COPIES and changed.isdisjoint(storages(node)):
            by_source[base(node.all_input_nodes[0])].append(node)
    for source, (first, *others) in by_source.items():
        is_free = source.op != "placeholder" and changed.isdisjoint(storages(source))
        if is_free and set(readers(source)) == {first, *others} and all(_are_equal(first, x) for x in others):
            for other in others:
                other.replace_all_uses_with(first)
    drop_dead_code(graph)


def _are_equal(first: fx.Node, second: fx.Node) -> bool:
    """Results that are returned stay apart, as the caller may write to one."""

    def spelled(node: fx.Node) -> str:
        x = node.all_input_nodes[0].meta["val"]
        return repr((node.target, x.dtype, x.shape, x.stride(), x.storage_offset(), node.args[1:], node.kwargs))

    is_returned = any(reader.op == "output" for node in (first, second) for reader in readers(node))
    return not is_returned and spelled(first) == spelled(second)
