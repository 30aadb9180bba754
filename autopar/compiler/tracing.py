"""The front half of the compiler: from one call of a model to the graph of its forward and backward pass."""

import functools
import logging
from collections.abc import Callable
from typing import Any

from torch import nn

from autopar.compiler.dump import PassLog
from autopar.compiler.layer_drop import settle_skips
from autopar.compiler.passes import PassContext, compact_graph, run_passes
from autopar.compiler.stored.fakes import stored_fakes
from autopar.compiler.stored.graphs import graph_entry
from autopar.errors import AutoparError
from autopar.frontend.capture import capture
from autopar.frontend.captured import Capture, Mode
from autopar.frontend.hints import CallHints, TraceHints
from autopar.frontend.python_state.state import State
from autopar.frontend.quantization import codecs_of
from autopar.frontend.structure import Arguments
from autopar.frontend.tracer import symbols_in
from autopar.garbage import collecting_seldom, with_room_for_frames
from autopar.ir.graph import Graph, TensorType
from autopar.ir.plan import ModelEntry
from autopar.passes.lift import lift
from autopar.passes.specialize import has_symbols
from autopar.passes.traced import Traced
from autopar.planner.describe import tensor_entry

log = logging.getLogger("autopar")


@with_room_for_frames
@collecting_seldom()
def trace(
    model: nn.Module, forward: Callable[..., Any], arguments: Arguments, mode: Mode, call_hints: CallHints | None = None
) -> tuple[Traced, State]:
    """Capture `forward`, the model's own, and run the passes. Also returns the state that the graph holds for."""
    log.info("tracing %s", type(model).__name__)
    known, pass_log = call_hints or CallHints(), PassLog(type(model).__name__)
    has_dynamic_inputs = symbols_in(arguments.tensors) is not None

    def attempt(hints: TraceHints) -> Capture:
        return capture(model, forward, arguments, mode, CallHints(hints, {}, known.arguments))[0]

    shapes = [str(x.shape) for x in (*model.parameters(), *arguments.tensors)]
    with stored_fakes((type(model).__name__, mode, shapes)):
        captured, state = capture(model, forward, arguments, mode, known)
    while not has_dynamic_inputs and settle_skips(captured, state, known.learned, attempt):
        captured, state = capture(model, forward, arguments, mode, known)
    pass_log.finished("capture", captured.module)

    codecs = codecs_of(model, mode.quantize)
    stored = None if pass_log.is_dumping else graph_entry(captured, (mode, codecs))
    lifted, graph = (stored and stored.load()) or (None, None)
    try:
        lifted = lifted or lift(captured, mode.shares_marks)
    except AutoparError as error:
        if has_dynamic_inputs or not (captured.symbols and captured.symbols.late):
            raise
        log.info("sizes that depend on values stay numbers: %s", error)
        known.learned.bans_symbols = True
        return trace(model, forward, arguments, mode, known)
    del captured.module  # its fake tensors are many, and nothing needs them any more
    pass_log.finished("lift", lifted.nodes)

    is_symbolic = captured.symbols and (has_dynamic_inputs or any(map(has_symbols, lifted.nodes)))
    context = PassContext(mode, captured.symbols if is_symbolic else None, codecs)
    if graph is None:
        graph = run_passes(lifted.nodes, context, pass_log)
        if stored:
            stored.save((lifted, graph))

    entry = _model_entry(model, mode, graph)
    inputs = {n: tensor_entry(TensorType.of(t)) for n, t in zip(arguments.names, arguments.tensors, strict=True)}
    reach = [frozenset(port for port, i in enumerate(lifted.used) if i in ends) for ends in captured.reach]
    unpacked = {name: x.numel() for name, x in model.named_parameters() if name in context.codecs}
    decomposed = dict(+lifted.decomposed)
    compact = functools.partial(compact_graph, lifted.nodes, context, type(model).__name__)
    return Traced(
        captured, graph, lifted.constants, lifted.used, reach, entry, inputs, decomposed, compact, unpacked=unpacked
    ), state


def _model_entry(model: nn.Module, mode: Mode, graph: Graph) -> ModelEntry:
    autocast = str(mode.autocast.dtype).removeprefix("torch.") if mode.autocast.dtype else None
    return ModelEntry(type(model).__name__, graph.fingerprint, model.training, mode.grad, autocast, mode.device)
