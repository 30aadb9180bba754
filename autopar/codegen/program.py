"""One device's program: the forward and backward modules of a step, and the tensors that they take."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from autopar import ops
from autopar.codegen.emit import Emitter, Routine
from autopar.codegen.link import Linker
from autopar.ir.graph import Role
from autopar.ir.layout import P, R
from autopar.ir.plan import PlanData
from autopar.schedule.instructions import BACKWARD, FORWARD, Local, Schedule
from autopar.schedule.lower import without_tangents

Boxed = Callable[[list[Any]], Sequence[Any]]


class Program(ABC):
    """The forward and the backward pass of a step on one device.

    Each takes a list and empties it. The tensors come in the order of these lists of ports:

    forward:  `reads`, then `seeds`  ->  `outputs`, `updates`, then what it keeps
    backward: `rereads`, `reseeds`, what forward kept, then `tangents`  ->  `gradients`

    If the graph is symbolic, both take the `Lengths` last.
    """

    forward: Boxed
    reads: list[int]
    seeds: list[int]
    rereads: list[int]
    reseeds: list[int]
    watched: Callable[[], "Program"]
    """Gives its twin for debugging, which notes the values that are not finite. The compiler sets it."""

    def __init__(self, schedule: Schedule, plan: PlanData, linker: Linker) -> None:
        self.plan, self.schedule, self.linker, ports = plan, schedule, linker, schedule.ports
        self._inputs, self._seeds = ports(Role.PARAMETER, Role.INPUT), ports(Role.SEED)
        outputs, gradients = ports(Role.OUTPUT), ports(Role.GRADIENT)

        self.layouts = [local.layout for local in ports(Role.PARAMETER).values()]
        """Of the parameters, which have the first ports."""
        names, offload = {x.port: x.name for x in schedule.graph.parameters.values()}, schedule.decisions.offload
        self.fetched = frozenset(port for port, name in names.items() if name in offload.parameters)
        """The parameters that it takes as handles, and whose gradients it returns so."""
        self.offloaded_state = frozenset(port for port, name in names.items() if name in offload.optimizer)
        """The parameters whose optimizer state is offloaded."""
        self.input_layouts = {port: local.layout for port, local in ports(Role.INPUT).items()}
        self.output_layouts = [local.layout for local in outputs.values()]
        self.deferred = {port: local.layout for port, local in gradients.items() if P in local.layout}
        """The gradients that are returned as partial sums, with their layouts."""

        self.seed_count = max(self._seeds, default=-1) + 1
        draws = (node for node in schedule.graph.nodes if node.call and node.call.op in ops.DRAWS)
        sharded = (node for node in draws if set(schedule.decisions.strategies[node].results[0]) != {R})
        self.sharded_seeds = [schedule.graph.producer[node.uses[0].value].port for node in sharded]
        in_backward = (node for region in schedule.graph.regions for node in region.backward)
        self.backward_seeds = {
            schedule.graph.producer[node.uses[0].value].port
            for node in in_backward
            if node.call and node.call.op in ops.DRAWS
        }
        """Of the numbers that the model's own backward code draws."""
        self.outputs, self.updates = list(outputs), list(ports(Role.UPDATE))
        self.tangents, self.gradients = list(ports(Role.TANGENT)), list(gradients)

    @abstractmethod
    def backward(self, absent: frozenset[int]) -> Boxed:
        """The backward pass when the outputs at these ports get no gradient. It does not take their tangents."""

    @property
    @abstractmethod
    def graphs(self) -> list[fx.GraphModule]:
        """The modules that the passes call, and then each distinct piece of code."""


class WholeBatchProgram(Program):
    """The program of one stage with one microbatch, whose forward task and backward task are its two passes.

    With nothing to do between tasks it needs no `Stage`. So what forward keeps is plain tensors, which a CUDA graph
    can hold on to, and backward takes only the inputs that it reads.
    """

    forward: fx.GraphModule

    def __init__(self, schedule: Schedule, plan: PlanData, emitter: Emitter, linker: Linker) -> None:
        super().__init__(schedule, plan, linker)
        self._emitter, inputs, seeds, ports = emitter, self._inputs, self._seeds, schedule.ports
        code = emitter.emit(schedule)
        forward, backward = code.get(FORWARD, ()), code.get(BACKWARD, ())
        self.reads, self.seeds = _read_by(forward, inputs), _read_by(forward, seeds)
        self.rereads, self.reseeds = _read_by(backward, inputs), _read_by(backward, seeds)
        given = [*(inputs[port] for port in self.reads), *(seeds[port] for port in self.seeds)]
        returned = [*ports(Role.OUTPUT).values(), *ports(Role.UPDATE).values(), *schedule.kept]
        self.forward = linker.link("Forward", forward, given, returned)
        self._backwards = {frozenset[int](): self._link_backward(backward, frozenset())}

    def backward(self, absent: frozenset[int]) -> fx.GraphModule:
        if absent not in self._backwards:
            code = self._emitter.emit(without_tangents(self.schedule, absent))
            self._backwards[absent] = self._link_backward(code.get(BACKWARD, ()), absent)
        return self._backwards[absent]

    @property
    def graphs(self) -> list[fx.GraphModule]:
        return [self.forward, *(self._backwards.values() if self.gradients else ()), *self.linker.graphs]

    def _link_backward(self, routines: Sequence[Routine], absent: frozenset[int]) -> fx.GraphModule:
        given = [*(self._inputs[port] for port in self.rereads), *(self._seeds[port] for port in self.reseeds)]
        tangents = [local for port, local in self.schedule.ports(Role.TANGENT).items() if port not in absent]
        gradients = list(self.schedule.ports(Role.GRADIENT).values())
        return self.linker.link("Backward", routines, [*given, *self.schedule.kept, *tangents], gradients)


def _read_by(routines: Sequence[Routine], ports: dict[int, Local]) -> list[int]:
    read = {local for routine in routines for local in routine.inputs}
    return [port for port, local in ports.items() if local in read]
