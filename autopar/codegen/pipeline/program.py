"""The program of a step with microbatches. To the script it is still one forward call, and one backward."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from autopar import _torch
from autopar.codegen.emit import Emitter
from autopar.codegen.link import Linker
from autopar.codegen.pipeline.stage import Channels, Progress, Stage
from autopar.codegen.program import Boxed, Program
from autopar.ir.decisions import Passes
from autopar.ir.graph import Node, Role, TensorType
from autopar.ir.layout import OnStage, replicated
from autopar.ir.plan import PlanData
from autopar.schedule.instructions import Computation, Schedule
from autopar.schedule.lower import without_tangents
from autopar.schedule.pipeline.schedule import schedule_pipeline, verify_pipeline


@dataclass(frozen=True)
class _Kept:
    """What a call leaves for its backward pass."""

    unused: frozenset[int]
    """The outputs that were expected to get no gradient."""
    scale: Sequence[Tensor]
    """The loss's expected tangent."""
    progress: Progress


class PipelinedProgram(Program):
    """A program that runs its stage's actions, and keeps their progress from the call to the backward pass.

    Under `Passes.EARLY`, the call takes the one scalar output to be the loss, and keeps its gradients.

    If the script then differentiates other outputs too, `backward` runs the step again with their tangents. So it does
    in float16 if the loss's scale has changed, as gradients underflow or overflow according to that scale.
    Float8 rounds by it, so there the first step learns it.

    Otherwise, a call expects gradients for the outputs that got them last time.
    """

    def __init__(
        self,
        schedules: Sequence[Schedule],
        plan: PlanData,
        emitter: Emitter,
        linker: Linker,
        stage: int,
        channels: Channels | None,
    ) -> None:
        """`schedules` has one for each width of microbatch."""
        super().__init__(first := schedules[0], plan, linker)
        pipeline = first.decisions.pipeline
        assert pipeline is not None
        self._schedules, self._is_early = schedules, pipeline.passes is Passes.EARLY
        self._link = functools.partial(Stage, stage=stage, emitter=emitter, linker=linker, channels=channels)
        self._stages: dict[frozenset[int], Stage] = {}
        if pipeline.stages > 1:
            whole, owners = replicated(plan.mesh.shape), (pipeline.owners[x.name] for x in self._parameters())
            self.layouts = [(OnStage(at), *x)[: len(whole)] for at, x in zip(owners, self.layouts, strict=True)]
            self.input_layouts = dict.fromkeys(self.input_layouts, whole)
            self.output_layouts = [whole] * len(self.outputs)
        self.reads = self.rereads = list(self._inputs)
        self.seeds = self.reseeds = list(self._seeds)
        tangents = first.ports(Role.TANGENT)
        self._unused = frozenset(port for port, x in tangents.items() if x.value.type.ndim and self._is_early)
        types = (value.type.dtype for value in first.graph.producer)
        self._is_half = self._is_early and torch.float16 in types
        self._learns_scale = plan.options.precision == "fp8"
        self._scale = [
            torch.ones((), dtype=tangents[x].value.type.dtype, device=linker.device) for x in self._guessed()
        ]
        self._stage(self._unused)

    def forward(self, box: list[Any]) -> list[Any]:  # type: ignore[override]
        progress, unused = self._started(box), self._unused
        box.clear()
        self._give(progress, self._guessed(), self._scale)
        self._stages[unused].run(progress, Computation.FINISH if self._is_early else Computation.RETURN)
        results, progress.given = self._results(progress, Role.OUTPUT, Role.UPDATE), {}
        return [*results, _Kept(unused, self._scale, progress)]

    def backward(self, absent: frozenset[int]) -> Boxed:
        return functools.partial(self._backward, absent)

    @property
    def graphs(self) -> list[fx.GraphModule]:
        return [*(module for stage in self._stages.values() for module in stage.modules.values()), *self.linker.graphs]

    def _backward(self, absent: frozenset[int], box: list[Any]) -> list[Tensor]:
        fresh, ports = self._started(box), [port for port in self.tangents if port not in absent]
        kept, *tangents = box[len(fresh.given) :][: 1 + len(ports)]
        retains = _torch.backward_retains_graph()
        box.clear()
        progress, holds = kept.progress, absent == kept.unused
        minds_scale, self._learns_scale = self._is_half or self._learns_scale, False
        if holds and self._is_early and not (minds_scale and not torch.equal(kept.scale[0], tangents[0])):
            gradients = self._results(
                replace(progress, returned=progress.returned.copy()) if retains else progress, Role.GRADIENT
            )
            return _scaled(gradients, tangents[0] / kept.scale[0], in_place=not retains)
        if not self._is_early:
            self._unused = absent
            fresh.position, fresh.store = (progress.position, progress.store.copy()) if holds else (0, {})
        elif holds and 0 < abs(float(tangents[0])) < torch.inf:
            self._scale = [tangents[0].clone()]
        elif holds:  # no later gradients could be scaled from such a guess
            self._learns_scale = True
        if not retains:
            progress.store, progress.returned = {}, {}
        self._give(fresh, ports, tangents)
        self._stage(absent).run(fresh, Computation.FINISH)
        return self._results(fresh, Role.GRADIENT)

    def _stage(self, absent: frozenset[int]) -> Stage:
        if absent not in self._stages:
            pruned = [without_tangents(schedule, absent) for schedule in self._schedules]
            self._stages[absent] = self._link(verify_pipeline(schedule_pipeline(pruned)))
        return self._stages[absent]

    def _parameters(self) -> list[Node]:
        return [node for _, node in sorted(self.schedule.graph.parameters.items())]

    def _guessed(self) -> list[int]:
        return [port for port in self.tangents if port not in self._unused and self._is_early]

    def _started(self, box: Sequence[Any]) -> Progress:
        given = dict(zip((*self._inputs.values(), *self._seeds.values()), box, strict=False))
        return Progress(given, box[-1:] if self.schedule.graph.symbols else ())

    def _give(self, progress: Progress, ports: Sequence[int], tangents: Sequence[Tensor]) -> None:
        progress.given.update(zip(map(self.schedule.ports(Role.TANGENT).__getitem__, ports), tangents, strict=True))

    def _results(self, progress: Progress, *roles: Role) -> list[Tensor]:
        """The tensors that the step returns in these roles. The gradients of other stages' parameters are empty."""
        wanted = [local for role in roles for local in self.schedule.ports(role).values()]
        return [progress.returned.pop(x) if x in progress.returned else self._nothing(x.value.type) for x in wanted]

    def _nothing(self, type: TensorType) -> Tensor:
        return torch.empty((0, *type.shape[1:]), dtype=type.dtype, device=self.linker.device)


def _scaled(gradients: list[Tensor], factor: Tensor, in_place: bool) -> list[Tensor]:
    if not in_place:
        return [gradient * factor for gradient in gradients]
    return [gradient.mul_(factor) for gradient in gradients] if factor.is_cuda or factor != 1 else gradients
