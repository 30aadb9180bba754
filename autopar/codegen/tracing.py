"""Turning a function of local tensors into a GraphModule."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, fx

from autopar import _torch, ops
from autopar.analysis.schedule import Local
from autopar.codegen.fusion import fuse
from autopar.codegen.inplace import accumulate_matmuls, drop_copies
from autopar.codegen.kernels import SUBSTITUTES, absorb_neighbours
from autopar.codegen.phases import fill_waits
from autopar.codegen.reshapes import merge_reshapes
from autopar.ir.layout import Shape


@dataclass(frozen=True, eq=False)
class Code:
    """Straight-line code, traced on fake CPU tensors."""

    name: str
    module: fx.GraphModule

    @property
    def outputs(self) -> list[Tensor]:
        return [node.meta["val"] for node in self.module.graph.output_node().args[0]]  # type: ignore[union-attr]


Spec = tuple[Shape, tuple[int, ...] | None, torch.dtype]
"""A shape, strides unless it is contiguous, and a dtype."""


def fakes(specs: Sequence[Spec]) -> list[Tensor]:
    with _torch.clean_slate(), _torch.fake_mode():
        return [
            torch.empty_strided(shape, strides or torch.empty(shape).stride(), dtype=dtype, device="cpu")
            for shape, strides, dtype in specs
        ]


def for_device(graph: fx.Graph, device: torch.device) -> fx.Graph:
    """In place."""
    for node in graph.nodes:
        if node.kwargs.get("device") is not None:
            node.update_kwarg("device", device)
    return graph


def trace(
    name: str,
    function: Callable[..., dict[Local, Tensor]],
    inputs: Sequence[Tensor],
    outputs: Sequence[Local],
    device: str,
    fuses: bool,
    donated: Sequence[int] = (),
    fills: bool = False,
) -> Code:
    """`function` returns every value that it knows, so that the nodes can be named after them.

    The code may write over the inputs at the `donated` positions. If it `fills` waits with work, it needs more memory.
    """
    labels: dict[fx.Node, str] = {}

    def run(*tensors: Tensor) -> list[Tensor]:
        found = function(*tensors)
        labels.update((_torch.node_of(tensor), local.value.name) for local, tensor in found.items())
        return [found[local] for local in outputs]

    with _torch.clean_slate():
        module = _torch.trace(run, inputs, SUBSTITUTES if fuses and device == "cuda" else ops.DEFINITIONS)
    for node, label in labels.items():
        node.meta["label"] = label
    merge_reshapes(module.graph)
    absorb_neighbours(module.graph)
    if fills:
        fill_waits(module.graph)
    placeholders = module.graph.find_nodes(op="placeholder")
    drop_copies(module.graph, [placeholders[index] for index in donated])
    accumulate_matmuls(module.graph)
    return Code(name, fuse(module) if fuses else module)
