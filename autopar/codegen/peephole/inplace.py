"""Writing over tensors that nothing reads any more."""

from collections.abc import Collection

import torch
from torch import fx

from autopar import ops
from autopar.codegen.peephole.nodes import base, elements, is_mutation, is_wait, last_reads, storages

aten = torch.ops.aten

_ADDING = {aten.mm.default: aten.addmm_.default, ops.live_outer: ops.live_outer_}


def drop_copies(graph: fx.Graph, donated: Collection[fx.Node]) -> None:
    """A copy that is made only to be changed is not needed if its source dies there. Of inputs, only `donated` do."""
    last = last_reads(graph)
    for position, node in list(enumerate(graph.nodes)):
        if node.target is not aten.clone.default or not all(is_mutation(user) or is_wait(user) for user in node.users):
            continue
        (source,) = node.all_input_nodes
        ((key, size),) = storages(source).items()
        is_ours = base(source).op != "placeholder" or base(source) in donated
        if (
            is_ours
            and last[key] == position
            and source.meta["val"].is_contiguous()
            and size == elements(source.meta["val"]) * source.meta["val"].itemsize
        ):
            node.replace_all_uses_with(source)
            graph.erase_node(node)
            last[key] = len(graph.nodes)


def accumulate_matmuls(graph: fx.Graph) -> None:
    """`total += a @ b` as one call, so that the product never exists."""
    for node in graph.find_nodes(op="call_function", target=aten.add_.Tensor):
        total, product = node.args
        is_alone = product.target in _ADDING and len(product.users) == 1 and total.op == "placeholder"
        if is_alone and total.meta["val"].dtype == product.meta["val"].dtype:
            product.target, product.args = _ADDING[product.target], (total, *product.args)
            product.meta["val"] = node.meta["val"]
            graph.erase_node(node)
