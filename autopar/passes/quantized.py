"""Quantized weights: the graph takes them packed, and each phase expands those that it reads.

    y = mm(x, w);  dx = mm(dy, w)    ->    y = mm(x, unpack(w));  dx = mm(dy, unpack(w))

So they are stored, gathered and offloaded in their small form, and no expanded one is ever kept for backward.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from autopar.analysis.weights import as_linear, is_cast
from autopar.errors import UsageError
from autopar.frontend.quantization import Codec
from autopar.ir.graph import Graph, Node, Role, TensorType, Use, Value
from autopar.ir.sizes import is_symbolic
from autopar.ops.packing import packed_mm, unpack
from autopar.passes.editing import calling, edited, new_node

FUSED_ROWS = {"int8": 8, "nf4": 2, "bnb_nf4": 2, "bnb_fp4": 2, "float8": 2}
"""Up to so many, a weight is expanded inside the matmul's own kernel, which does that once for each row."""


def with_packed_weights(graph: Graph, codecs: Mapping[str, Codec]) -> Graph:
    weights = {node.results[0]: node for node in graph.parameters.values() if node.name in codecs}
    for node in (node for node in graph.nodes if graph.parameter_of(node) in weights.values()):
        doing = "trained" if node.role is Role.GRADIENT else "changed by the model"
        raise UsageError(f"{node.name.rpartition('.')[0]} is quantized, so it cannot be {doing}")
    packed = {x: Value(x.name, TensorType(*codecs[x.name].packed(x.type.shape))) for x in weights}
    origins: dict[Value, Value] = {}
    """For the result of one or more casts of a weight, that weight."""
    expanded: dict[tuple[int, Value], Node] = {}

    def origin(value: Value) -> Value:
        return origins.get(value, value)

    for node in graph.nodes:
        if is_cast(node) and origin(node.uses[0].value) in packed and not node.uses[0].views:
            origins[node.results[0]] = origin(node.uses[0].value)

    def edit(node: Node) -> Iterator[Node]:
        if node.results and node.results[0] in packed:
            yield replace(node, results=(packed[node.results[0]],))
            return
        if (linear := as_linear(node)) and (weight := origin(linear[2].value)) in packed:
            (bias, rows, matrix), format = linear, codecs[weight.name].format
            if not is_symbolic(count := rows.type.shape[0]) and count <= FUSED_ROWS[format]:
                yield calling(node, packed_mm, [bias, rows, Use(packed[weight]), bool(matrix.views), format])
                return
        phase, uses = graph.phase[node], list[Use]()
        for use in node.uses:
            weight = origin(use.value)
            if weight in packed and (key := (phase, use.value)) not in expanded:
                args = [Use(packed[weight]), codecs[weight.name].format, use.value.type.dtype]
                expanded[key] = new_node(f"{node.name}.weight{len(uses)}", unpack, args, use.value.type, node)
                yield expanded[key]
            uses.append(Use(expanded[phase, use.value].results[0], use.views) if weight in packed else use)
        yield node if tuple(uses) == node.uses else replace(node, uses=tuple(uses))

    return edited(graph, edit)
