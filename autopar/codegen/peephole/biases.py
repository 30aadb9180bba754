"""A matmul whose result is a partial sum adds its bias on one device. No device needs a new tensor for that.

before:  addmm(clone(bias), x, w)  on the first device,  addmm(zeros_like(bias), x, w)  on the others
after:   addmm(bias, x, w)                               mm(x, w)
"""

from typing import Any

import torch
from torch import fx

from autopar.codegen.peephole.nodes import base, drop_dead_code, is_mutation, readers

aten = torch.ops.aten


def drop_partial_biases(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.addmm.default):
        bias: Any = node.args[0]
        if len(bias.users) > 1 or set(node.kwargs.values()) - {1}:
            continue
        if bias.target is aten.zeros_like.default:
            node.target, node.args, node.kwargs = aten.mm.default, node.args[1:], {}
        elif bias.target is aten.clone.default and not any(map(is_mutation, readers(base(bias.args[0])))):
            node.update_arg(0, bias.args[0])
    drop_dead_code(graph)
