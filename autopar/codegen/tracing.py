"""Turning a function of local tensors into a GraphModule."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, fx

from autopar import _torch, ops
from autopar.codegen.peephole.fusion import fuse
from autopar.codegen.peephole.inplace import accumulate_matmuls, drop_copies
from autopar.codegen.peephole.kernels import SUBSTITUTES, absorb_neighbours
from autopar.codegen.peephole.reshapes import merge_reshapes
from autopar.codegen.peephole.waits import fill_waits
from autopar.ir.layout import Shape
from autopar.ir.sizes import Symbols, fake_mode
from autopar.schedule.instructions import Local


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


def for_device(graph: fx.Graph, device: torch.device) -> fx.Graph:
    """Make code that was traced on the CPU create its tensors on `device`. It changes the graph in place."""
    for node in graph.nodes:
        if node.kwargs.get("device") is not None:
            node.update_kwarg("device", device)
    return graph


@dataclass(frozen=True)
class Tracer:
    """Traces functions of local tensors, and runs the peephole passes on the result."""

    device: str
    fuses: bool
    """Whether operators are grouped for Inductor."""
    symbols: Symbols | None

    def fakes(self, specs: Sequence[Spec]) -> list[Tensor]:
        return fakes(specs, fake_mode(self.symbols))

    def trace(
        self,
        name: str,
        function: Callable[..., dict[Local, Tensor]],
        inputs: Sequence[Tensor],
        outputs: Sequence[Local],
        donated: Sequence[int] = (),
        fills: bool = False,
    ) -> Code:
        """`function` returns every value that it knows, so that the nodes can be named after them.

        The code may write over the inputs at the `donated` positions. With `fills`, it computes weights' gradients
        while it waits for collectives, which takes more memory.
        """
        labels: dict[fx.Node, str] = {}

        def run(*tensors: Tensor) -> list[Tensor]:
            found = function(*tensors)
            labels.update((_torch.node_of(tensor), local.value.name) for local, tensor in found.items())
            return [found[local] for local in outputs]

        definitions = SUBSTITUTES if self.fuses and self.device == "cuda" else ops.DEFINITIONS
        with _torch.clean_slate():
            module = _torch.trace(run, inputs, definitions, fake_mode(self.symbols))
        for node, label in labels.items():
            node.meta["label"] = label
        merge_reshapes(module.graph)
        absorb_neighbours(module.graph)
        if fills:
            fill_waits(module.graph)
        placeholders = module.graph.find_nodes(op="placeholder")
        drop_copies(module.graph, [placeholders[index] for index in donated])
        accumulate_matmuls(module.graph)
        return Code(name, fuse(module) if self.fuses else module)


def fakes(specs: Sequence[Spec], mode: _torch.FakeTensorMode) -> list[Tensor]:
    with _torch.clean_slate(), mode:
        return [
            torch.empty_strided(shape, strides or torch.empty(shape).stride(), dtype=dtype, device="cpu")
            for shape, strides, dtype in specs
        ]
