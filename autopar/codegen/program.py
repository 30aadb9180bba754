"""One device's program for a graph and a plan."""

import contextlib

import torch
from torch import fx

from autopar.analysis.entries import bind
from autopar.analysis.overlap import without_all_reduces
from autopar.analysis.schedule import Local, Run, schedule, without_tangents
from autopar.codegen.flexible import Library
from autopar.codegen.modules import Linker
from autopar.codegen.stages import Emitter, Segment, needed_before
from autopar.codegen.transport import Place
from autopar.ir.decisions import Decisions
from autopar.ir.graph import Graph, Role
from autopar.ir.layout import P
from autopar.ir.plan import Plan
from autopar.ir.sizes import active


class Program:
    """Its two modules are boxed, and take and return tensors in the order of these lists of ports:

    forward:  `reads`, then `seeds`  ->  `outputs`, `updates`, then what it keeps
    backward: `rereads`, `reseeds`, what forward kept, then `tangents`  ->  `gradients`

    If it is made while symbols are active, both take the `Lengths` last.
    """

    def __init__(
        self,
        graph: Graph,
        plan: Plan,
        place: Place,
        device: torch.device,
        backend: str,
        library: Library | None = None,
        decisions: Decisions | None = None,
    ) -> None:
        """A symbolic graph needs its `decisions`, as a plan is for one length."""
        self.plan, self._symbols = plan, active()
        decisions = decisions or bind(plan, graph)
        self._decisions = decisions = (
            without_all_reduces(graph, decisions) if plan.options.accumulate > 1 else decisions
        )
        self.layouts = [decisions.strategies[graph.parameters[port]].results[0] for port in sorted(graph.parameters)]
        self._schedule = schedule(graph, decisions)
        spare = plan.predicted.memory_cap - plan.peak_memory + plan.predicted.memory.get("slack", 0)
        self._emitter, self.linker = Emitter(graph, place, backend), Linker(device, max(0, spare), library, backend)
        self._ends: dict[Role, dict[int, Local]] = {role: {} for role in Role}
        for step in (
            step for steps in self._schedule for step in steps if isinstance(step, Run) and not step.node.call
        ):
            self._ends[Role.INPUT if step.node.role is Role.PARAMETER else step.node.role][step.node.port] = (
                step.outputs[0]
            )

        early, late = self._emitter.emit(self._schedule, decisions)
        self.reads, self.seeds = self._ports(Role.INPUT, early), self._ports(Role.SEED, early)
        self.rereads, self.reseeds = self._ports(Role.INPUT, late), self._ports(Role.SEED, late)
        self.seed_count = max(self._ends[Role.SEED], default=-1) + 1
        self.outputs, self.updates = sorted(self._ends[Role.OUTPUT]), sorted(self._ends[Role.UPDATE])
        self.tangents, self.gradients = sorted(self._ends[Role.TANGENT]), sorted(self._ends[Role.GRADIENT])
        self.deferred = {port: x.layout for port, x in self._ends[Role.GRADIENT].items() if P in x.layout}
        """The gradients that are returned as partial sums, with their layouts."""
        needed = needed_before(late)
        self._kept = [local for segment in early for local in segment.outputs if local in needed]
        self.forward = self.linker.link(
            "Forward",
            early,
            self._locals(Role.INPUT, self.reads) + self._locals(Role.SEED, self.seeds),
            self._locals(Role.OUTPUT, self.outputs) + self._locals(Role.UPDATE, self.updates) + self._kept,
        )
        self._backwards = {frozenset[int](): self._link_backward(late, frozenset())}

    def backward(self, absent: frozenset[int]) -> fx.GraphModule:
        """The backward pass when the outputs at these ports get no gradient. It does not take their tangents."""
        if absent not in self._backwards:
            steps = without_tangents(self._schedule, absent)
            with self._symbols.active() if self._symbols else contextlib.nullcontext():
                self._backwards[absent] = self._link_backward(self._emitter.emit(steps, self._decisions)[1], absent)
        return self._backwards[absent]

    @property
    def graphs(self) -> list[fx.GraphModule]:
        return [self.forward, *(self._backwards.values() if self.gradients else ()), *self.linker.graphs]

    def _link_backward(self, segments: list[Segment], absent: frozenset[int]) -> fx.GraphModule:
        inputs = self._locals(Role.INPUT, self.rereads) + self._locals(Role.SEED, self.reseeds) + self._kept
        inputs += self._locals(Role.TANGENT, [port for port in self.tangents if port not in absent])
        return self.linker.link("Backward", segments, inputs, self._locals(Role.GRADIENT, self.gradients))

    def _ports(self, role: Role, segments: list[Segment]) -> list[int]:
        read = {local for segment in segments for local in segment.inputs}
        return sorted(port for port, local in self._ends[role].items() if local in read)

    def _locals(self, role: Role, ports: list[int]) -> list[Local]:
        return [self._ends[role][port] for port in ports]
