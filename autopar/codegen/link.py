"""From traced code to modules that run on a device: one for each routine, and a forward and a backward to call them.

Every call is *boxed*: it passes a list that the callee empties, so that each tensor is freed at its last use.
Where sizes are symbolic, the list ends with their values.
"""

import functools
import operator
import re
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import fx, nn

from autopar import _torch, stopwatch
from autopar.codegen.backend import live
from autopar.codegen.backend.compiled import Compiled
from autopar.codegen.backend.cpu import matmuls
from autopar.codegen.backend.cpu.immediate import use_immediate
from autopar.codegen.backend.cuda import kernels, tuning
from autopar.codegen.backend.cuda.batches import batch_calls
from autopar.codegen.backend.flexible import Library
from autopar.codegen.chunks import ChunkLoop, LoopCode
from autopar.codegen.emit import Routine
from autopar.codegen.fakes import for_device
from autopar.codegen.peephole.fusion import hidden_bytes
from autopar.codegen.peephole.nodes import is_wait, storages, tensors
from autopar.codegen.tracing import Code
from autopar.codegen.transfers import Copying, Tier, TransferCode
from autopar.codegen.unhooked import UnhookedGraph
from autopar.ir.graph import TensorType
from autopar.ir.sizes import is_symbolic, settled
from autopar.ops import host
from autopar.schedule.instructions import Local

_METHODS = {torch.ops.aten.reshape.default: "reshape", torch.ops.aten.permute.default: "permute"}
"""Most of a step's calls are these views, and a tensor's method takes the host about half as long as the operator."""


class Linker:
    """Makes modules of emitted code, with the device's own rewrites. Equal code and equal groups share a module."""

    def __init__(
        self,
        device: torch.device,
        spare: int,
        library: Library | None,
        backend: str,
        is_symbolic: bool,
        tier: Tier | None,
        shares_memory: bool,
        regions: Sequence[str],
        has_mirrors: bool,
    ) -> None:
        """`spare` is the bytes between the simulated peak and the cap. Without a `library`, sizes are compiled in.

        The `regions`' names are for the profiler.
        """
        self._regions, self._has_mirrors = regions, has_mirrors
        self.device, self._spare, self._library = device, spare, library
        self._is_symbolic, self._tier, self._shares_memory = is_symbolic, tier, shares_memory
        self._uses_onednn = backend == "inductor" and device.type == "cpu" and matmuls.prefers_onednn()
        self._modules: dict[Code | LoopCode | TransferCode, nn.Module] = {}
        self._groups: dict[Hashable, nn.Module] = {}
        self._accepted: Container[str] | None = None
        self.graphs: list[fx.GraphModule] = []
        """Each distinct piece of straight-line code, and each distinct fused group."""

    def link(
        self, name: str, routines: Sequence[Routine], inputs: Sequence[Local], outputs: Sequence[Local]
    ) -> fx.GraphModule:
        root, graph = nn.Module(), fx.Graph()
        names: dict[Code | LoopCode | TransferCode, str] = {}
        given, lengths = _unbox(graph, [local.value.name for local in inputs], self._is_symbolic)
        found, entered = dict(zip(inputs, given, strict=True)), None
        for routine in routines:
            if (mark := self._mark(routine)) != entered:
                graph.call_function(stopwatch.enter, entered := mark)
            if routine.code not in names:
                stem = _identifier(routine.code.name)
                names[routine.code] = f"{stem}_{len(names)}" if stem in names.values() else stem
                root.add_module(names[routine.code], self._module(routine.code))
            box = _box(graph, [*map(found.__getitem__, routine.inputs), *lengths])
            results = graph.call_module(names[routine.code], (box,))
            for index, local in enumerate(routine.outputs):
                found[local] = _item(graph, results, index, local.value.name)
        graph.output([found[local] for local in outputs])
        return UnhookedGraph(root, graph, name)

    def _mark(self, routine: Routine) -> tuple[int, str]:
        """The index of its region, and what the profiler calls it."""
        region = min(routine.phase, 2 * len(self._regions) - 1 - routine.phase)
        name = f"{self._regions[region]} {'forward' if region == routine.phase else 'backward'}"
        return region, f"{name}: {routine.purpose}" if routine.purpose else name

    def kernel_calls(self) -> dict[str, fx.Node]:
        """One call of each kind that the code makes of a Triton kernel, by its description."""
        codes = (code for code in self._modules if isinstance(code, Code))
        return {tuning.describe(call): call for code in codes for call in kernels.calls(code.module.graph)}

    @property
    def kernels_used(self) -> set[Any]:
        return {call.target for module in self.graphs for call in kernels.calls(module.graph)}

    def keep_kernels(self, accepted: Container[str]) -> None:
        """Keep the `accepted` calls of Triton kernels. From now on, Inductor's code stands in for every other."""
        self._accepted = accepted
        for code, module in self._modules.items():
            if isinstance(code, Code):
                self._replace_kernels(code, module)

    def _replace_kernels(self, code: Code, module: Any) -> None:
        graph = module.graph
        lengths = [node for node in graph.nodes if node.meta.get("is_lengths")]
        for traced, call in zip(kernels.calls(code.module.graph), kernels.calls(graph), strict=True):
            if (key := tuning.describe(traced)) in (self._accepted or ()):
                continue
            if key not in self._groups:
                types = list(map(TensorType.of, tensors(traced)))
                reference = tuning.reference(traced, self.device)
                self._groups[key] = self._compiled(reference, types, functools.partial(_padding, traced))
            module.add_module(name := f"inductor_{call.name}", self._groups[key])
            with graph.inserting_before(call):
                results = graph.call_module(name, (_box(graph, [*call.all_input_nodes, *lengths]),))
                is_single = isinstance(traced.meta["val"], torch.Tensor)
                call.replace_all_uses_with(_item(graph, results, 0, call.name) if is_single else results)
            graph.erase_node(call)
        module.recompile()

    def _module(self, code: Code | LoopCode | TransferCode) -> nn.Module:
        if code in self._modules:
            return self._modules[code]
        if isinstance(code, TransferCode):
            assert self._tier is not None
            return self._modules.setdefault(code, Copying(code, self._tier))
        if isinstance(code, LoopCode):
            bodies = {width: list(map(self._module, parts)) for width, parts in code.bodies.items()}
            return self._modules.setdefault(code, ChunkLoop(code, bodies, self.device))
        prefix = code.name.rpartition(" ")[0]
        graph = _boxed(code.module.graph, prefix, self._is_symbolic)
        if self._uses_onednn:
            matmuls.use_onednn(graph, self._spare)
        live.skip_dead_tokens(graph, self.device.type, self._spare, self._uses_onednn)
        if self._has_mirrors:
            live.keep_mirrors(graph)
        if self._shares_memory:
            use_immediate(graph)
        if self.device.type == "cuda":
            batch_calls(graph)
        for node in filter(is_wait, graph.nodes):
            node.target = wait_tensor
        for node in (node for node in graph.nodes if node.target in _METHODS):
            node.op, node.target = "call_method", _METHODS[node.target]
        self.graphs.append(module := UnhookedGraph(code.module, for_device(graph, self.device), _identifier(code.name)))
        for name, group in code.module.named_children():
            module.add_module(name, self._group(group))
        if self._accepted is not None:
            self._replace_kernels(code, module)
        return self._modules.setdefault(code, module)

    def _group(self, group: Any) -> nn.Module:
        inputs = [TensorType.of(node.meta["val"]) for node in group.graph.find_nodes(op="placeholder")]
        if (key := (group.code, group.meta["is_exact"], *inputs)) not in self._groups:
            graph = fx.Graph()
            graph.output(graph.graph_copy(group.graph, {}))
            self.graphs.append(module := UnhookedGraph({}, for_device(graph, self.device), "Fused"))
            module.meta.update(group.meta)
            types = [TensorType.of(node.meta["val"]) for node in graph.output_node().args[0]]  # type: ignore[union-attr]
            self._groups[key] = self._compiled(module, types, lambda: hidden_bytes(group.graph, self.device.type))
        return self._groups[key]

    def _compiled(self, group: fx.GraphModule, types: list[TensorType], hidden: Callable[[], int]) -> nn.Module:
        if self._library:
            return self._library.module(group, self._is_symbolic)
        return Compiled(group, types, sum(type.nbytes for type in types) + hidden() + self._spare)


@stopwatch.waits
def wait_tensor(x: torch.Tensor) -> torch.Tensor:
    """Torch's operator, on the stopwatch."""
    return _torch.arrived(x)


def _padding(node: fx.Node) -> int:
    """The bytes between the rows of its results."""
    return sum(storages(node).values()) - sum(x.nbytes for x in tensors(node))


def _boxed(traced: fx.Graph, prefix: str, has_lengths: bool) -> fx.Graph:
    """A copy that takes one list, with names that a person can follow."""
    graph = fx.Graph()
    names = {node: node.meta.get("label", node.name).removeprefix(prefix) for node in traced.nodes}
    inputs = traced.find_nodes(op="placeholder")
    given, lengths = _unbox(graph, [names[node] for node in inputs], has_lengths)
    found = dict(zip(inputs, given, strict=True))
    size = functools.cache(
        lambda text: graph.create_node("call_function", operator.getitem, (*lengths, text), {}, "size")
    )

    def argument(item: Any) -> Any:
        if isinstance(item, fx.Node):
            return found[item]
        return size(repr(item)) if is_symbolic(item := settled(item)) else item

    for node in traced.nodes:
        if node in found or (node.target is operator.getitem and not node.users):
            continue
        given_args = node.args[:2] if node.target is host.plain else node.args  # its sizes are known only afterwards
        args, kwargs = fx.node.map_aggregate((given_args, node.kwargs), argument)  # type: ignore[misc]
        args = (_box(graph, [*args[0], *lengths]),) if node.op == "call_module" else args
        found[node] = graph.create_node(
            node.op, host.DIRECT.get(node.target, node.target), args, kwargs, _identifier(names[node])
        )
    return graph


def _box(graph: fx.Graph, items: Iterable[fx.Node]) -> fx.Node:
    return graph.create_node("call_function", list, (tuple(items),), name="box")


def _unbox(graph: fx.Graph, names: Sequence[str], has_lengths: bool) -> tuple[list[fx.Node], list[fx.Node]]:
    """The tensors, and the lengths if there are any."""
    box = graph.placeholder("inputs")
    items = [_item(graph, box, index, name) for index, name in enumerate(names)]
    lengths = [_item(graph, box, -1, "lengths")] if has_lengths else []
    for node in lengths:
        node.meta["is_lengths"] = True
    graph.call_method("clear", (box,))
    return items, lengths


def _item(graph: fx.Graph, box: fx.Node, index: int, name: str) -> fx.Node:
    return graph.create_node("call_function", operator.getitem, (box, index), name=_identifier(name))


def _identifier(name: str) -> str:
    name = re.sub(r"[^0-9A-Za-z]+", "_", name).strip("_")
    return name if name[:1].isalpha() else f"t{name}"
