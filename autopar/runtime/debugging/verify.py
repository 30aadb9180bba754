"""`verify=True`: comparing a program with plain PyTorch, and finding the module that is to blame.

Both run the real batch once more, forward and backward, and what they change is undone. If they differ, the graph runs
whole, node by node, and each operator is also run as its rule would split it.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from autopar.codegen.checking import interpret, pieces_of
from autopar.distributed.world import World
from autopar.errors import VerificationError
from autopar.frontend.python_state.state import State
from autopar.frontend.structure import Arguments, scalars_only, split
from autopar.ir.graph import Call, Graph, Node, Role
from autopar.ir.layout import Partial
from autopar.ops import host
from autopar.runtime.debugging.plain import whole_inputs
from autopar.runtime.jit.variants import Variant
from autopar.runtime.local_batch import LocalBatch
from autopar.runtime.parameters.quantized import Quantized
from autopar.runtime.rehearsal import copied, gradients, undone, whole

log = logging.getLogger("autopar")

TOLERANCES = {1: 0.3, 2: 0.1, 4: 0.01}
"""Of a tensor's norm, by the bytes of the graph's narrowest floats. Rounding may flip a ReLU or an expert's choice."""
FLOOR = 1e-3
"""Of the largest gradient's norm. One that is smaller may be zero but for rounding."""


@dataclass(frozen=True)
class Trial:
    """Two ways to make one call, on all ranks together."""

    model: nn.Module
    state: State
    world: World
    arguments: Arguments
    batch: LocalBatch | None
    compiled: Callable[[Arguments], tuple[Variant | None, Any]]
    """Gives the variant that has run, and the result."""
    plain: Callable[[Arguments], Any]

    def verify(self, first: Variant) -> None:
        """The `first` would serve the call now. Raises VerificationError, on all ranks, if the two ways differ."""
        with self._undone(first):
            variant, result = self.compiled(copied(self.arguments))
            if variant is None or variant.program.seed_count:
                log.warning("autopar: this call is not verified, as it draws random numbers in eval mode too")
                return
            has_gradients = not variant.program.plan.options.compress
            ours = self._tensors(result, has_gradients)
        with self._undone(first):
            result = self.plain(copied(self.arguments))
            theirs = self._tensors(scalars_only(result)[0] if variant.traced.capture.blanked else result, has_gradients)
        options, graph = variant.program.plan.options, variant.traced.graph
        widths = [x.dtype.itemsize for x in graph.types if x.dtype.is_floating_point]
        tolerance = TOLERANCES[1 if options.precision == "fp8" else min([4, *widths])]
        if difference := next(filter(None, self.world.gather(_difference(ours, theirs, tolerance))), None):
            culprit = self._culprit(variant, tolerance)
            raise VerificationError(f"{difference}.{culprit}")
        log.info("the program matches plain PyTorch in %d tensors", len(ours))

    @contextlib.contextmanager
    def _undone(self, first: Variant) -> Iterator[None]:
        """Around one of the two ways. Their draws would differ, so a model that draws runs in eval mode."""
        modes = {module: module.training for module in self.model.modules()}
        with undone(self.model, self.state, first, self.world):
            try:
                for module in modes if first.program.seed_count else ():
                    module.training = False
                yield
            finally:
                for module, was_training in modes.items():
                    module.training = was_training

    def _tensors(self, result: Any, has_gradients: bool) -> dict[str, Tensor | None]:
        """By description: the outputs, then the gradients from the last parameter to the first."""
        outputs = list(map(whole, split(result)[1]))
        found: dict[str, Tensor | None] = {f"output {index}": x.detach() for index, x in enumerate(outputs)}
        leaves = {name: x for name, x in reversed(list(self.model.named_parameters())) if x.requires_grad}
        roots = [x for x in outputs if x.requires_grad]
        if has_gradients and roots and leaves:
            tangents = [torch.linspace(1, 2, x.numel()).to(x).view(x.shape) for x in roots]
            for name, gradient in zip(leaves, gradients(roots, list(leaves.values()), tangents), strict=True):
                found[f"the gradient of {name}"] = None if gradient is None else whole(gradient).cpu()
        return found

    def _culprit(self, variant: Variant, tolerance: float) -> str:
        """A sentence on the first operator whose rule is wrong. Empty if there is none, or the graph needs Python."""
        traced, state = variant.traced, self.state.tensors
        has_python = any(node.call and node.call.op in host.DIRECT for node in traced.graph.nodes)
        if has_python or variant.counts or any(isinstance(x, Quantized) for x in state):
            return ""
        inputs = whole_inputs(self.arguments, self.batch, self.world) if self.batch else self.arguments.tensors
        ports = traced.ports([whole(x).detach().cpu() for x in (*state, *inputs)])
        sizes = sorted({2, *variant.program.plan.stage_mesh} - {1})
        graph = traced.at(variant.lengths).graph
        return self.world.from_first(lambda: _first_wrong_rule(graph, ports, sizes, tolerance))


def _first_wrong_rule(graph: Graph, ports: Sequence[Tensor], sizes: Sequence[int], tolerance: float) -> str:
    def source(node: Node) -> Tensor:
        if node.role in (Role.PARAMETER, Role.INPUT):
            return ports[node.port]
        return torch.ones(node.type.shape, dtype=node.type.dtype)

    checked = set[Call]()
    for node, call, operands, results in interpret(graph, source):
        if call is None or call in checked:
            continue
        checked.add(call)
        for size in sizes:
            for strategy, got, wanted in pieces_of(call, operands, results, (size,)):
                has_made_up_terms = any(isinstance(x, Partial) for layout in strategy.operands for x in layout)
                if not has_made_up_terms and not _error(got, wanted, 0.0) <= tolerance:
                    return f" The first to differ is {node.place}: the rule of {call.op} is wrong for {strategy}."
    return ""


def _difference(ours: dict[str, Tensor | None], theirs: dict[str, Tensor | None], tolerance: float) -> str:
    norms = [float(_flat(x).norm()) for name, x in theirs.items() if x is not None and "gradient" in name]
    floor = FLOOR * max(norms, default=0.0)
    for name in ours | theirs:
        got, wanted = ours.get(name), theirs.get(name)
        if got is None and wanted is None:
            continue
        if got is None or wanted is None or got.shape != wanted.shape:
            return f"{name} is missing, or has another shape, in the program or in plain PyTorch"
        if not (error := _error(got, wanted, floor if "gradient" in name else 0.0)) <= tolerance:
            return f"{name} differs from plain PyTorch's by {error:.2g} of its norm"
    return ""


def _error(got: Tensor, wanted: Tensor, floor: float) -> float:
    """Elements that are not finite must be so alike."""
    got, wanted = _flat(got), _flat(wanted)
    are_equal = (got == wanted) | (got.isnan() & wanted.isnan())
    scale = max(float(wanted.nan_to_num(0, 0, 0).norm()), floor, 1e-30)
    return float(torch.where(are_equal, 0, got - wanted).norm()) / scale


def _flat(x: Tensor) -> Tensor:
    x = x.to_dense().cpu()
    return (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x).double().flatten()
