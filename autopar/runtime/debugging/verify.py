"""`verify=True`: comparing a program with plain PyTorch, and finding the module that is to blame.

Both run the real batch once more, forward and backward, and what they change is undone. If they differ, the graph runs
whole, node by node, and each operator is also run as its rule would split it.
"""

import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from autopar.codegen.checking import interpret, pieces_of
from autopar.errors import VerificationError
from autopar.frontend.omitted import scalars_only
from autopar.frontend.structure import split
from autopar.ir.graph import Call, Graph, Node, Role
from autopar.ir.layout import Partial
from autopar.ops import host
from autopar.runtime.debugging.plain import whole_inputs
from autopar.runtime.jit.variants import Variant
from autopar.runtime.parameters.quantized import Quantized
from autopar.runtime.rehearsal import Owner, Rehearsal, gradients, whole

log = logging.getLogger("autopar")

TOLERANCES = {1: 0.3, 2: 0.1, 4: 0.01}
"""Of a tensor's norm, by the bytes of the graph's narrowest floats. Rounding may flip a ReLU or an expert's choice."""
FLOOR = 1e-3
"""Of the largest gradient's norm. One that is smaller may be zero but for rounding."""


def verify(runner: Owner, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Check the call that a new program has just served. Raises VerificationError, on all ranks, if it is wrong.

    Returns False if that must wait for a later call: one that is not under `Join`, and has one length on all ranks.
    """
    if runner.world.control_group and runner.world.control_group.mirror:
        return False
    rehearsal = Rehearsal.of(runner, module, args, kwargs)
    if rehearsal and rehearsal.batch and rehearsal.batch.is_ragged:
        return False
    if rehearsal and rehearsal.variant.program.seed_count:  # plain PyTorch would draw other numbers
        with _in_eval_mode(runner.model):
            _compare(Rehearsal.of(runner, module, args, kwargs))
    else:
        _compare(rehearsal)
    return True


@contextlib.contextmanager
def _in_eval_mode(model: nn.Module) -> Iterator[None]:
    """It does not call `train`, which a model may override."""
    modes = {module: module.training for module in model.modules()}
    try:
        for module in modes:
            module.training = False
        yield
    finally:
        for module, was_training in modes.items():
            module.training = was_training


def _compare(rehearsal: Rehearsal | None) -> None:
    if rehearsal is None:
        log.warning("autopar: this call is not verified, as it would run uncompiled the second time")
        return
    model, world = rehearsal.runner.model, rehearsal.runner.world
    with rehearsal.undone():
        variant, result = rehearsal.run_compiled()
        if variant is None or variant.program.seed_count:
            log.warning("autopar: this call is not verified, as it draws random numbers in eval mode too")
            return
        options = variant.program.plan.options
        ours = _tensors(model, result, has_gradients=not options.compress)
    with rehearsal.undone():
        result = rehearsal.run_plainly()
        result = scalars_only(result)[0] if variant.traced.capture.blanked else result
        theirs = _tensors(model, result, has_gradients=not options.compress)
    widths = [x.dtype.itemsize for x in variant.traced.graph.types if x.dtype.is_floating_point]
    tolerance = TOLERANCES[1 if options.precision == "fp8" else min([4, *widths])]
    if difference := next(filter(None, world.gather(_difference(ours, theirs, tolerance))), None):
        raise VerificationError(f"{difference}.{_culprit(rehearsal, variant, tolerance)}")
    log.info("the program matches plain PyTorch in %d tensors", len(ours))


def _tensors(model: nn.Module, result: Any, has_gradients: bool) -> dict[str, Tensor | None]:
    """By description: the outputs, then the gradients from the last parameter to the first."""
    outputs = list(map(whole, split(result)[1]))
    found: dict[str, Tensor | None] = {f"output {index}": x.detach() for index, x in enumerate(outputs)}
    leaves = {name: x for name, x in reversed(list(model.named_parameters())) if x.requires_grad}
    roots = [x for x in outputs if x.requires_grad]
    if has_gradients and roots and leaves:
        tangents = [torch.linspace(1, 2, x.numel()).to(x).view(x.shape) for x in roots]
        for name, gradient in zip(leaves, gradients(roots, list(leaves.values()), tangents), strict=True):
            found[f"the gradient of {name}"] = None if gradient is None else whole(gradient).cpu()
    return found


def _culprit(rehearsal: Rehearsal, variant: Variant, tolerance: float) -> str:
    """A sentence on the first operator whose rule is wrong. Empty if there is none, or the graph needs Python."""
    traced, state, world = variant.traced, rehearsal.state.tensors, rehearsal.runner.world
    has_python = any(node.call and node.call.op in host.DIRECT for node in traced.graph.nodes)
    if has_python or variant.counts or any(isinstance(x, Quantized) for x in state):
        return ""
    arguments, batch = rehearsal.arguments, rehearsal.batch
    inputs = whole_inputs(arguments, batch, world) if batch else arguments.tensors
    ports = traced.ports([whole(x).detach().cpu() for x in (*state, *inputs)])
    sizes = sorted({2, *variant.program.plan.stage_mesh} - {1})
    graph = traced.at(variant.lengths).graph
    return world.from_first(lambda: _first_wrong_rule(graph, ports, sizes, tolerance))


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
