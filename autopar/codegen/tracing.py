"""Turning a function of local tensors into a GraphModule."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor, fx

from autopar import _torch, ops
from autopar.codegen.backend.cpu.convolutions import CONVOLUTIONS, SAFE_CONVOLUTIONS
from autopar.codegen.backend.cpu.vectors import FEW_ROWS
from autopar.codegen.backend.cuda.kernels import SUBSTITUTES, absorb_neighbours
from autopar.codegen.backend.cuda.linears import merge_linears
from autopar.codegen.backend.cuda.matmuls import ODD_SIZES, fold_into_matmuls
from autopar.codegen.fakes import Spec, fakes
from autopar.codegen.peephole.biases import drop_partial_biases
from autopar.codegen.peephole.copies import share_copies
from autopar.codegen.peephole.experts import allow_kernels, fold_recomputation
from autopar.codegen.peephole.float8 import share_casts
from autopar.codegen.peephole.formats import CHANNELS_LAST
from autopar.codegen.peephole.fusion import fuse
from autopar.codegen.peephole.inplace import accumulate_matmuls, drop_copies
from autopar.codegen.peephole.reshapes import has_known_strides, merge_reshapes, merge_transposes
from autopar.codegen.peephole.waits import fill_waits
from autopar.ir.sizes import Symbols, fake_mode
from autopar.ops import float8, packing
from autopar.schedule.instructions import Local


@dataclass(frozen=True, eq=False)
class Code:
    """Straight-line code, traced on fake CPU tensors."""

    name: str
    module: fx.GraphModule

    @property
    def trusted(self) -> list[bool]:
        """For each output, whether it is sure to have the strides of its fake."""
        return list(map(has_known_strides, self.module.graph.output_node().args[0]))  # type: ignore[arg-type]

    @property
    def outputs(self) -> list[Tensor]:
        return [node.meta["val"] for node in self.module.graph.output_node().args[0]]  # type: ignore[union-attr]


@dataclass(frozen=True)
class Tracer:
    """Traces functions of local tensors, and runs the peephole passes on the result."""

    device: str
    fuses: bool
    """Whether operators are grouped for Inductor."""
    symbols: Symbols | None
    is_watched: bool = False
    """Whether the code notes the values that are not finite."""

    @property
    def is_tuned(self) -> bool:
        """Whether the code gets the GPU's kernels and the rewrites that save it calls."""
        return self.fuses and self.device == "cuda"

    @cached_property
    def _mode(self) -> _torch.FakeTensorMode:
        return fake_mode(self.symbols)

    def _definitions(self) -> dict[Any, Callable[..., Any]]:
        """What stands in for some operators."""
        narrow: dict[Any, Any] = float8.DEFINITIONS | (packing.FUSED if self.fuses else {})
        if self.is_tuned:
            return {**ops.DEFINITIONS, **SUBSTITUTES, **ODD_SIZES, **CHANNELS_LAST, **narrow}
        of_a_cpu = CONVOLUTIONS | FEW_ROWS if self.fuses else SAFE_CONVOLUTIONS
        return {**ops.DEFINITIONS, **narrow, **(of_a_cpu if self.device == "cpu" else {})}

    def fakes(self, specs: Sequence[Spec]) -> list[Tensor]:
        return fakes(specs, self._mode)

    def trace(
        self,
        name: str,
        function: Callable[..., dict[Local, Tensor]],
        inputs: Sequence[Tensor],
        outputs: Sequence[Local],
        donated: Sequence[int] = (),
        fills: bool = False,
        trusted: Sequence[int] = (),
    ) -> Code:
        """Record `function` on the fake `inputs` as code that returns the `outputs`.

        `function` returns every value that it knows, so that the nodes can be named after them.

        The code may write over the inputs at the `donated` positions. With `fills`, it computes weights' gradients
        while it waits for collectives, which takes more memory. The inputs at the `trusted` positions are sure to have
        the strides of their fakes.
        """
        recording = _torch.Recording(self._definitions())

        def run(*tensors: Tensor) -> list[Tensor]:
            found = function(*tensors)
            for local, tensor in found.items():
                recording.node_of(tensor).meta["label"] = local.value.name
            return [found[local] for local in outputs]

        with _torch.clean_slate():
            module = recording.run(run, inputs, self._mode)
        merge_reshapes(module.graph)
        share_casts(module.graph)
        if self.fuses:
            share_copies(module.graph)
        drop_partial_biases(module.graph)
        absorb_neighbours(module.graph)
        fold_recomputation(module.graph)
        if fills:
            fill_waits(module.graph)
        placeholders = module.graph.find_nodes(op="placeholder")
        drop_copies(module.graph, [placeholders[index] for index in donated])
        accumulate_matmuls(module.graph)
        if self.is_tuned:
            merge_linears(module.graph)
            fold_into_matmuls(module.graph)
            allow_kernels(module.graph)
        if self.fuses:
            module = fuse(module, self.device)
        if self.is_tuned:
            for index, node in enumerate(module.graph.find_nodes(op="placeholder")):
                node.meta["has_known_strides"] = index in trusted
            merge_transposes(module.graph)
            module.recompile()
        return Code(name, module)
