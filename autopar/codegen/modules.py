"""The forward and backward GraphModules, which call the stages.

Every call is *boxed*: it passes a list that the callee empties, so that each tensor is freed at its last use.
"""

import operator
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.multiprocessing.reductions import StorageWeakRef

from autopar import _torch
from autopar.analysis.schedule import Local
from autopar.codegen.chunks import ChunkLoop, LoopCode
from autopar.codegen.stages import Segment
from autopar.codegen.tracing import Code
from autopar.ir.graph import TensorType


class Compiled(nn.Module):
    """A group of operators that Inductor compiles on first use, for the strides that its inputs turn out to have."""

    def __init__(self, module: fx.GraphModule, types: list[TensorType]) -> None:
        super().__init__()
        self.module, self._types = module, types
        self._compiled: dict[Any, tuple[Callable[[list[Tensor]], Sequence[Tensor]], set[int]]] = {}

    def forward(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        key = tuple(map(Tensor.stride, inputs))
        if key in self._compiled:
            compiled, aliases = self._compiled[key]
            outputs = compiled(inputs)
        else:
            compiled, storages = _torch.compile_boxed(self.module, inputs), set(map(_weak_storage, inputs))
            outputs = compiled(inputs)
            assert [TensorType.of(output) for output in outputs] == self._types, "Inductor changed a result's type"
            aliases = set(_aliases(outputs, storages))
            self._compiled[key] = compiled, aliases
        return [x.clone() if index in aliases else x for index, x in enumerate(outputs)] if aliases else outputs


def _weak_storage(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def _aliases(outputs: Sequence[Tensor], taken: set[StorageWeakRef]) -> Iterator[int]:
    """Inductor drops copies, and may then return one buffer twice. Clipping would scale such a gradient twice."""
    for index, storage in enumerate(map(_weak_storage, outputs)):
        if storage in taken:
            yield index
        taken.add(storage)


class Linker:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._modules: dict[Code | LoopCode, nn.Module] = {}
        self._groups: dict[Hashable, Compiled] = {}
        self.graphs: list[fx.GraphModule] = []
        """Each distinct piece of straight-line code, and each distinct fused group."""

    def link(
        self, name: str, segments: Sequence[Segment], inputs: Sequence[Local], outputs: Sequence[Local]
    ) -> fx.GraphModule:
        root, graph = nn.Module(), fx.Graph()
        names: dict[Code | LoopCode, str] = {}
        found = dict(zip(inputs, _unbox(graph, [local.value.name for local in inputs]), strict=True))
        for segment in segments:
            if segment.code not in names:
                stem = _identifier(segment.code.name)
                names[segment.code] = f"{stem}_{len(names)}" if stem in names.values() else stem
                root.add_module(names[segment.code], self._module(segment.code))
            box = _box(graph, map(found.__getitem__, segment.inputs))
            results = graph.call_module(names[segment.code], (box,))
            for index, local in enumerate(segment.outputs):
                found[local] = _item(graph, results, index, local.value.name)
        graph.output([found[local] for local in outputs])
        return fx.GraphModule(root, graph, name)

    def _module(self, code: Code | LoopCode) -> nn.Module:
        if code in self._modules:
            return self._modules[code]
        if isinstance(code, LoopCode):
            bodies = {width: self._module(body) for width, body in code.bodies.items()}
            return self._modules.setdefault(code, ChunkLoop(code, bodies, self._device))
        prefix = code.name.rpartition(" ")[0]
        graph = _boxed(code.module.graph, prefix)
        self.graphs.append(
            module := fx.GraphModule(code.module, _for_device(graph, self._device), _identifier(code.name))
        )
        for name, group in code.module.named_children():
            module.add_module(name, self._group(group))
        return self._modules.setdefault(code, module)

    def _group(self, group: Any) -> Compiled:
        inputs = [TensorType.of(node.meta["val"]) for node in group.graph.find_nodes(op="placeholder")]
        if (key := (group.code, *inputs)) not in self._groups:
            graph = fx.Graph()
            graph.output(graph.graph_copy(group.graph, {}))
            self.graphs.append(module := fx.GraphModule({}, _for_device(graph, self._device), "Fused"))
            types = [TensorType.of(node.meta["val"]) for node in graph.output_node().args[0]]  # type: ignore[union-attr]
            self._groups[key] = Compiled(module, types)
        return self._groups[key]


def _for_device(graph: fx.Graph, device: torch.device) -> fx.Graph:
    for node in graph.nodes:
        if node.kwargs.get("device") is not None:
            node.update_kwarg("device", device)
    return graph


def _boxed(traced: fx.Graph, prefix: str) -> fx.Graph:
    """A copy that takes one list, with names that a person can follow."""
    graph = fx.Graph()
    names = {node: node.meta.get("label", node.name).removeprefix(prefix) for node in traced.nodes}
    inputs = traced.find_nodes(op="placeholder")
    found = dict(zip(inputs, _unbox(graph, [names[node] for node in inputs]), strict=True))
    for node in traced.nodes:
        if node in found or (node.target is operator.getitem and not node.users):
            continue
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), found.__getitem__)
        args = (_box(graph, args[0]),) if node.op == "call_module" else args
        found[node] = graph.create_node(node.op, node.target, args, kwargs, _identifier(names[node]))
    return graph


def _box(graph: fx.Graph, items: Iterable[fx.Node]) -> fx.Node:
    return graph.create_node("call_function", list, (tuple(items),), name="box")


def _unbox(graph: fx.Graph, names: Sequence[str]) -> list[fx.Node]:
    box = graph.placeholder("inputs")
    items = [_item(graph, box, index, name) for index, name in enumerate(names)]
    graph.call_method("clear", (box,))
    return items


def _item(graph: fx.Graph, box: fx.Node, index: int, name: str) -> fx.Node:
    return graph.create_node("call_function", operator.getitem, (box, index), name=_identifier(name))


def _identifier(name: str) -> str:
    name = re.sub(r"[^0-9A-Za-z]+", "_", name).strip("_")
    return name if name[:1].isalpha() else f"t{name}"
