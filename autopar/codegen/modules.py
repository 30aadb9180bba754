"""The forward and backward GraphModules, which call the stages.

Every call is *boxed*: it passes a list that the callee empties, so that each tensor is freed at its last use.
"""

import operator
import re
from collections.abc import Callable, Iterator, Sequence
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
    """A stage that Inductor compiles on first use, for the strides that its inputs turn out to have."""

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
    def __init__(self, device: torch.device, backend: str) -> None:
        self._device = device
        self._backend = backend
        self._modules: dict[Code | LoopCode, nn.Module] = {}
        self.graphs: list[fx.GraphModule] = []
        """Each distinct piece of straight-line code."""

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
            box = graph.create_node("call_function", list, (tuple(map(found.__getitem__, segment.inputs)),), name="box")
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
        boxed = self._backend == "eager"
        self.graphs.append(module := _for_device(code, self._device, boxed))
        types = [TensorType.of(output) for output in code.outputs]
        return self._modules.setdefault(code, module if boxed else Compiled(module, types))


def _for_device(code: Code, device: torch.device, boxed: bool) -> fx.GraphModule:
    """A copy that runs on `device`, with names that a person can follow."""
    graph = fx.Graph()
    labels = [node.meta.get("label", node.name) for node in code.module.graph.nodes]
    prefix = code.name.rpartition(" ")[0]
    names = dict(zip(code.module.graph.nodes, (label.removeprefix(prefix) for label in labels), strict=True))
    inputs = code.module.graph.find_nodes(op="placeholder")
    wanted = [names[node] for node in inputs]
    made = (
        _unbox(graph, wanted) if boxed else [graph.placeholder(f"{_identifier(n)}_{i}") for i, n in enumerate(wanted)]
    )
    found = dict(zip(inputs, made, strict=True))
    for node in code.module.graph.nodes:
        if node in found or (node.target is operator.getitem and not node.users):
            continue
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), found.__getitem__)
        if kwargs.get("device") is not None:
            kwargs = {**kwargs, "device": device}
        found[node] = graph.create_node(node.op, node.target, args, kwargs, _identifier(names[node]))
    return fx.GraphModule(code.module, graph, _identifier(code.name))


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
