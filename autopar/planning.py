"""The compiler's front half: a model's call becomes a graph, and a graph becomes a plan."""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from autopar.analysis import entries
from autopar.analysis.lift import lift
from autopar.analysis.memory import Footprint
from autopar.analysis.regions import cut
from autopar.analysis.rules import find_rule
from autopar.analysis.schedule import schedule
from autopar.codegen.collectives import Place
from autopar.codegen.footprint import simulate
from autopar.codegen.stages import Emitter
from autopar.frontend.capture import Capture, Mode, capture
from autopar.frontend.state import State
from autopar.frontend.structure import Arguments
from autopar.ir.decisions import Decisions
from autopar.ir.graph import Graph, TensorType
from autopar.ir.hardware import Hardware
from autopar.ir.mesh import Mesh
from autopar.ir.options import Options
from autopar.ir.plan import MeshEntry, ModelEntry, Plan, TensorEntry
from autopar.solver.problem import Problem, Storage
from autopar.solver.search import solve

log = logging.getLogger("autopar")


@dataclass(frozen=True)
class Traced:
    """One way of calling a model."""

    capture: Capture
    graph: Graph
    constants: list[Tensor]
    model: ModelEntry
    inputs: dict[str, TensorEntry]
    decomposed: dict[str, int]


def trace(model: nn.Module, forward: Callable[..., Any], arguments: Arguments, mode: Mode) -> tuple[Traced, State]:
    log.info("tracing %s", type(model).__name__)
    captured, state = capture(model, forward, arguments, mode)
    lifted = lift(captured)
    del captured.module  # its fake tensors are many, and nothing needs them any more
    graph = cut(lifted.nodes)
    autocast = mode.autocast.dtype and str(mode.autocast.dtype).removeprefix("torch.")
    entry = ModelEntry(type(model).__name__, graph.fingerprint, model.training, mode.grad, autocast)
    inputs = {n: entries.tensor_entry(TensorType.of(t)) for n, t in zip(arguments.names, arguments.tensors, strict=True)}
    return Traced(captured, graph, lifted.constants, entry, inputs, dict(+lifted.decomposed)), state


def make_plan(
    traced: Traced, mesh: Mesh, hardware: Hardware, options: Options, storage: Storage | None = None, resident: int = 0
) -> Plan:
    """`storage` fixes parameters' layouts. `resident` is optimizer state that is there although this call trains nothing."""
    graph, emitter = traced.graph, Emitter(traced.graph, Place.first(mesh))

    def footprint(decisions: Decisions) -> Footprint:
        steps = schedule(graph, decisions)
        return simulate(graph, steps, emitter.emit(steps), mesh, options, hardware.device, resident)

    cap = options.memory or hardware.memory - hardware.reserve
    problem = Problem(graph, mesh, hardware, options, storage or {})
    solution = solve(problem, cap, footprint)
    decisions = solution.decisions
    steps = schedule(graph, decisions)
    return Plan(
        MeshEntry(mesh),
        traced.model,
        traced.inputs,
        options,
        hardware,
        entries.predict(graph, steps, problem.costs, options, footprint(decisions), cap, solution.gap),
        traced.decomposed,
        dict(Counter(node.call.name for node in graph.nodes if node.call and node.results and not find_rule(node.call))),
        entries.parameter_entries(graph, decisions),
        tuple(entries.region_entries(graph, decisions, steps)),
    )
