"""`precision="fp8"`: the three matmuls of each large linear layer become scaled float8 ones.

    y = mm(x, cast(w).T)     ->    y = float8_linear(x, pack(w))
    dx = mm(dy, cast(w))           dx = float8_linear(dy, pack(w))
    dw = mm(dy.T, x)               dw = float8_outer(dy.T, x)

`pack` stands where the cast did, so a sharded weight is gathered in float8. Which layers are large depends on the whole
sizes alone, and so not on the plan.
"""

from collections.abc import Iterator

import torch

from autopar import ops
from autopar.analysis.cost import is_heavy
from autopar.analysis.rules.experts import is_experts
from autopar.analysis.rules.microbatches import is_marker
from autopar.analysis.weights import as_linear, is_cast
from autopar.ir.graph import Graph, Node, Role, TensorType, Use, Value
from autopar.ir.sizes import is_symbolic
from autopar.ops.float8 import float8_linear, float8_outer
from autopar.ops.packing import FORMATS, pack
from autopar.passes.editing import arguments_of, calling, edited, new_node

aten = torch.ops.aten

_MX = FORMATS["mxfp8"]


def in_float8(graph: Graph, least: int) -> Graph:
    """The graph with float8 matmuls for the weights of at least `least` rows and columns."""
    layers = {node: weight for node in graph.nodes if (weight := _weight(graph, node, least))}
    sensitive = {layers[node] for node in _sensitive(graph) if node in layers}
    layers = {node: weight for node, weight in layers.items() if weight not in sensitive}
    inputs = {(x.module, x.uses[-2].value) for x in layers if graph.is_forward(x)}
    packs: dict[tuple[int, Value], Node] = {}

    def edit(node: Node) -> Iterator[Node]:
        if (weight := layers.get(node)) and (linear := as_linear(node)):
            if (key := (graph.region_of(node), weight)) not in packs:
                type = TensorType(_MX.packed_shape(weight.type.shape, _MX.block), torch.uint8)
                packs[key] = new_node(f"{node.name}.weight", pack, [Use(weight), "mxfp8", _MX.block], type, node)
                yield packs[key]
            bias, a, b = linear
            yield calling(
                node, float8_linear, [bias, a, Use(packs[key].results[0]), bool(b.views), not graph.is_forward(node)]
            )
        elif is_marker(node, aten.mm.default) and not graph.is_forward(node):
            are_inputs = [(node.module, use.value) in inputs for use in node.uses]
            yield calling(node, float8_outer, [*node.uses, are_inputs[1]]) if sum(are_inputs) == 1 else node
        elif is_experts(node) and node.call and _is_large(node.call.named["up"], node.call.named["x"], least):
            yield calling(node, node.call.op, list((arguments_of(node) | {"float8": True}).values()))
        else:
            yield node

    return edited(graph, edit)


def _weight(graph: Graph, node: Node, least: int) -> Value | None:
    """The parameter that a matmul multiplies by, as it is or transposed, if that is large."""
    if not (linear := as_linear(node)):
        return None
    maker = graph.producer[(use := linear[2]).value]
    if is_cast(maker) and not maker.uses[0].views:
        maker = graph.producer[maker.uses[0].value]
    return maker.results[0] if maker.role is Role.PARAMETER and _is_large(maker.type, use.type, least) else None


def _is_large(weight: TensorType, operand: TensorType, least: int) -> bool:
    sizes = weight.shape[-2:]
    return operand.dtype == torch.bfloat16 and all(
        not is_symbolic(n) and n >= least and n % _MX.block == 0 for n in sizes
    )


def _sensitive(graph: Graph) -> Iterator[Node]:
    """The head and the routers: the last matmuls before a loss or a choice, and the model's last outside any block."""
    choices = (ops.top_logit, aten.topk.default, aten.sort.default, aten.sort.stable, aten.argmax.default)
    stack, seen = [node for node in graph.nodes if is_marker(node, *choices)], set[Node]()
    while stack:
        if (node := stack.pop()) not in seen:
            seen.add(node)
            stack += () if is_heavy(node) else (graph.producer[use.value] for use in node.uses)
    yield from filter(is_heavy, seen)
    heavy = [x for x in graph.nodes if is_heavy(x) and graph.is_forward(x) and ":grad." not in x.name]
    yield from (x for x in heavy[-1:] if len(heavy) > 1 and not graph.regions[graph.region_of(x)].is_block)
