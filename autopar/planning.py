"""The compiler's front half: a model's call becomes a graph, and a graph becomes a plan."""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from autopar.analysis import entries
from autopar.analysis.fused_loss import fuse_loss
from autopar.analysis.lift import lift
from autopar.analysis.regions import cut
from autopar.analysis.rules import find_rule
from autopar.analysis.timing import Timing, time_step
from autopar.codegen.footprint import Simulator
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
    used: list[int]
    """For each of the graph's input ports, its place among the capture's inputs and the constants."""
    reach: list[frozenset[int]]
    """For each output, the ports that get a gradient through it."""
    model: ModelEntry
    inputs: dict[str, TensorEntry]
    decomposed: dict[str, int]


def trace(model: nn.Module, forward: Callable[..., Any], arguments: Arguments, mode: Mode) -> tuple[Traced, State]:
    log.info("tracing %s", type(model).__name__)
    captured, state = capture(model, forward, arguments, mode)
    lifted = lift(captured)
    del captured.module  # its fake tensors are many, and nothing needs them any more
    graph = cut(fuse_loss(lifted.nodes) if mode.fuses_loss else lifted.nodes)
    autocast = str(mode.autocast.dtype).removeprefix("torch.") if mode.autocast.dtype else None
    entry = ModelEntry(type(model).__name__, graph.fingerprint, model.training, mode.grad, autocast)
    inputs = {
        n: entries.tensor_entry(TensorType.of(t)) for n, t in zip(arguments.names, arguments.tensors, strict=True)
    }
    reach = [frozenset(port for port, i in enumerate(lifted.used) if i in ends) for ends in captured.reach]
    return Traced(captured, graph, lifted.constants, lifted.used, reach, entry, inputs, dict(+lifted.decomposed)), state


def make_plan(
    traced: Traced, mesh: Mesh, hardware: Hardware, options: Options, storage: Storage | None = None, resident: int = 0
) -> Plan:
    """`storage` fixes parameters' layouts. `resident` is optimizer state beside a call that trains nothing."""
    predictor = Predictor(traced, mesh, hardware, options, storage, resident)
    solution = solve(predictor.problem, predictor.cap, predictor.footprint)
    return predictor.describe(solution.decisions, solution.gap)


class Predictor:
    """What follows from decisions, whoever made them."""

    def __init__(
        self,
        traced: Traced,
        mesh: Mesh,
        hardware: Hardware,
        options: Options,
        storage: Storage | None = None,
        resident: int = 0,
    ) -> None:
        self._traced, self._mesh, self._hardware, self._options = traced, mesh, hardware, options
        self.problem = Problem(traced.graph, mesh, hardware, options, storage or {})
        self.footprint = Simulator(traced.graph, mesh, options, hardware.device, resident)
        self.cap = options.memory or hardware.memory - hardware.reserve

    def timing(self, decisions: Decisions) -> Timing:
        return time_step(self._traced.graph, decisions, self.problem.costs, self._options)

    def describe(self, decisions: Decisions, gap: float = 0.0) -> Plan:
        traced, graph = self._traced, self._traced.graph
        return Plan(
            MeshEntry(self._mesh),
            traced.model,
            traced.inputs,
            self._options,
            self._hardware,
            entries.predict(self.timing(decisions), self.footprint(decisions), self.cap, gap),
            traced.decomposed,
            dict(Counter(n.call.name for n in graph.nodes if n.call and n.results and not find_rule(n.call))),
            entries.parameter_entries(graph, decisions),
            tuple(entries.region_entries(graph, decisions)),
            decisions.overlap,
        )
