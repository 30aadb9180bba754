"""Running a program under autograd."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from autopar import _torch
from autopar.codegen.program import Program
from autopar.errors import UsageError
from autopar.ir.sizes import Lengths
from autopar.ops.prepared import Prepared
from autopar.runtime.parameters.accumulation import Accumulation
from autopar.runtime.parameters.shards import spec
from autopar.runtime.replay import Lease, Replay
from autopar.runtime.world import World


@dataclass(frozen=True)
class Execution:
    """One call of a program."""

    program: Program
    reach: Sequence[frozenset[int]]
    """For each output, the inputs that get a gradient through it."""
    inputs: Sequence[Tensor]
    """By port."""
    seeds: Sequence[Tensor]
    world: World
    accumulation: Accumulation
    lengths: Sequence[Lengths] = ()
    """One, for a symbolic program."""
    replay: Replay | None = None
    prepared: Prepared = field(default_factory=Prepared)

    def run(self) -> Sequence[Tensor]:
        if not any(self.reach):
            return self.forward()[0]
        return _Function.apply(self, *(self.inputs[port] for port in self.program.gradients))  # type: ignore[no-any-return]

    def forward(self) -> tuple[list[Tensor], list[Tensor], Lease | None]:
        """The outputs, what backward needs, and the lease on that if it lies in a CUDA graph's memory."""
        program, inputs = self.program, [_torch.local_of(tensor) for tensor in self.inputs]
        with torch.no_grad(), _torch.without_autocast(), self.prepared.shared():
            box: list[Any] = [
                *(inputs[port].contiguous() for port in program.reads),
                *(self.seeds[i] for i in program.seeds),
            ]
            box += self.lengths
            results, lease = self.replay.forward(box) if self.replay else (program.forward(box), None)
            saved = [inputs[port].clone() if port in program.updates else inputs[port] for port in program.rereads]
            outputs, ends = len(program.outputs), len(program.outputs) + len(program.updates)
            for port, new in zip(program.updates, results[outputs:ends], strict=True):
                inputs[port].copy_(new)
        saved = [tensor.contiguous() for tensor in saved]  # as they were traced
        saved += [*(self.seeds[i] for i in program.reseeds), *results[ends:]]
        return [output.detach() for output in results[:outputs]], saved, lease


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, execution: Execution, *differentiated: Tensor) -> tuple[Tensor, ...]:
        outputs, ctx.kept, ctx.lease = execution.forward()
        ctx.program, ctx.reach = program, reach = execution.program, execution.reach
        ctx.deferred = {execution.inputs[port]: layout for port, layout in program.deferred.items()}
        ctx.world, ctx.accumulation, ctx.lengths = execution.world, execution.accumulation, execution.lengths
        ctx.prepared, ctx.replay = execution.prepared, execution.replay
        ctx.specs = [
            None
            if not isinstance(x, DTensor)
            else spec(x, ctx.deferred[x], execution.world)
            if x in ctx.deferred
            else _torch.spec_of(x)
            for x in differentiated
        ]
        # Autograd checks that nobody changes these. The rest is in a list that backward can empty as it goes.
        ctx.save_for_backward(*(execution.inputs[port] for port in program.rereads if port not in program.updates))
        ctx.mark_non_differentiable(*(output for output, inputs in zip(outputs, reach, strict=True) if not inputs))
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *tangents: Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise UsageError("a compiled model cannot be differentiated twice (create_graph=True)")
        _ = ctx.saved_tensors
        if ctx.kept is None:
            raise UsageError("backward ran twice through one call. Pass retain_graph=True the first time.")
        program: Program = ctx.program
        box = [
            *ctx.kept,
            *(tangent.contiguous() for port in program.tangents if (tangent := tangents[port]) is not None),
            *ctx.lengths,
        ]
        absent = frozenset(port for port in program.tangents if tangents[port] is None)
        backward = ctx.replay.backward if ctx.lease and not absent else program.backward(absent)
        if not _torch.backward_retains_graph():
            ctx.kept = ctx.lease = None
        if ctx.deferred:
            ctx.accumulation.begin(ctx.deferred, ctx.world)
        with _torch.without_autocast(), ctx.prepared.shared():
            gradients = backward(box)
        reached = frozenset().union(
            *(ports for ports, given in zip(ctx.reach, tangents, strict=True) if given is not None)
        )
        return None, *(
            None if port not in reached else gradient if like is None else _torch.as_dtensor(gradient, like)
            for port, gradient, like in zip(program.gradients, gradients, ctx.specs, strict=True)
        )
