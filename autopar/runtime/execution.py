"""Running a program under autograd."""

import contextlib
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from autopar import _torch
from autopar._torch.autograd import edges_with_hooks, spare_hooks_none, spare_storing_hooks_none, will_store
from autopar.codegen.program import Program
from autopar.distributed.world import World
from autopar.errors import UsageError
from autopar.ir.graph import Role
from autopar.ir.layout import replicated
from autopar.ir.sizes import Lengths
from autopar.ops.finite import noting
from autopar.ops.host import hosted_by
from autopar.ops.prepared import Prepared
from autopar.runtime.boundary import AS_IT_IS, Exit
from autopar.runtime.debugging.finite import Inspector
from autopar.runtime.host import Host
from autopar.runtime.monitor.recorder import Recorder
from autopar.runtime.parameters.accumulation import Accumulation
from autopar.runtime.parameters.ledger import Ledger
from autopar.runtime.parameters.quantized import Quantized
from autopar.runtime.parameters.shards import Form, Share
from autopar.runtime.parameters.tensors import Sharded, Spread
from autopar.runtime.replay import Lease, Replay
from autopar.runtime.sharing.exchange import Exchange
from autopar.runtime.unseen_writes import UnseenWrites


@dataclass(frozen=True)
class Execution:
    """One call of a program."""

    program: Program
    reach: Sequence[frozenset[int]]
    """For each output, the inputs that get a gradient through it."""
    inputs: Sequence[Tensor]
    """By port."""
    exits: Sequence[Exit]
    """For each output."""
    seeds: Sequence[Tensor]
    world: World
    accumulation: Accumulation
    number: int
    """Counts the calls, alike on all ranks."""
    host: Host
    lengths: Sequence[Lengths] = ()
    """One, for a symbolic program."""
    replay: Replay | None = None
    copied: Container[int] = ()
    """The ports that the script may change before backward."""
    exchange: Exchange | None = None
    """If set, it has the parameters, and takes their gradients."""
    recorder: Recorder | None = None
    inspector: Inspector | None = None
    """If the program is a watched one."""
    prepared: Prepared = field(default_factory=Prepared)
    unseen_writes: UnseenWrites | None = None
    read_late: Container[int] = ()
    """The ports that backward reads as they are then."""

    @property
    def is_split(self) -> list[bool]:
        """For each output, whether the script gets only this rank's part of it."""
        layouts, whole = self.program.output_layouts, replicated(self.world.mesh)
        return [way is AS_IT_IS and layout != whole for way, layout in zip(self.exits, layouts, strict=True)]

    def run(self) -> Sequence[Tensor]:
        if not any(self.reach):
            return self.forward()[0]
        return CompiledModel.apply(self, *(self.inputs[port] for port in self.program.gradients))  # type: ignore[no-any-return]

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        with self.prepared.shared(), hosted_by(self.host), contextlib.ExitStack() as stack:
            if self.recorder:
                stack.enter_context(self.recorder.running(self.program.plan))
            if self.inspector:
                stack.enter_context(noting(self.inspector.notes))
            yield

    def keeps_copy(self, port: int) -> bool:
        """Whether backward reads a copy of this input."""
        return port in self.program.updates or (port in self.copied and not isinstance(self.inputs[port], Spread))

    def forward(self) -> tuple[list[Tensor], list[Tensor], Lease | None]:
        """The outputs, what backward needs, and the lease on that if it lies in a CUDA graph's memory."""
        program = self.program
        inputs: list[Any] = [
            x.share.held if isinstance(x, Sharded | Quantized) else _torch.local_of(x) for x in self.inputs
        ]
        for port in program.fetched if self.exchange else ():
            inputs[port] = x.share if isinstance(x := self.inputs[port], Spread) else x
        with torch.no_grad(), _torch.without_autocast(), self.entered(), self.world.guarding():
            box: list[Any] = [_dense(inputs[port]) for port in program.reads]
            box += [*(self.seeds[i] for i in program.seeds), *self.lengths]
            results, lease = self.replay.forward(box) if self.replay else (program.forward(box), None)
            saved = [inputs[port].clone() if self.keeps_copy(port) else inputs[port] for port in program.rereads]
            count, ends = len(program.outputs), len(program.outputs) + len(program.updates)
            for port, new in zip(program.updates, results[count:ends], strict=True):
                inputs[port].copy_(new)
            outputs = [way.output(x).detach() for way, x in zip(self.exits, results, strict=False)]
        if self.inspector:
            self.inspector.check(Role.OUTPUT)
        saved = list(map(_dense, saved))  # as they were traced
        saved += [*(self.seeds[i] for i in program.reseeds), *results[ends:]]
        return outputs, saved, lease


def _dense(x: Any) -> Any:
    return x.contiguous() if isinstance(x, Tensor) else x


class CompiledModel(torch.autograd.Function):
    """One call of a program, under the name that `grad_fn` and the profiler show."""

    @staticmethod
    def forward(ctx: Any, execution: Execution, *differentiated: Tensor) -> tuple[Tensor, ...]:
        outputs, ctx.kept, ctx.lease = execution.forward()
        program, inputs, ctx.number = execution.program, execution.inputs, execution.number
        ctx.execution = replace(execution, inputs=())  # they need not live until backward
        ctx.deferred = {
            inputs[port]: Form(tuple(inputs[port].shape), layout, execution.world)
            for port, layout in program.deferred.items()
        }
        ctx.forms = [ctx.deferred.get(x) or x.share.form if isinstance(x, Sharded) else None for x in differentiated]
        if execution.exchange:
            ctx.forms = [None] * len(differentiated)
            ctx.parameters = {port: inputs[port] for port in program.gradients if port in program.fetched}
            ctx.is_syncing = execution.exchange.averager.is_syncing
        ctx.tiers = [x.share.tier if isinstance(x, Sharded) else None for x in differentiated]
        ctx.types = [(x.shape, x.dtype) for x in outputs]
        # Autograd checks that nobody changes these. The rest is in a list that backward can empty as it goes.
        checked = (port for port in program.rereads if not (execution.keeps_copy(port) or port in execution.read_late))
        ctx.save_for_backward(*(inputs[port] for port in checked))
        ctx.mark_non_differentiable(*(x for x, ports in zip(outputs, execution.reach, strict=True) if not ports))
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *tangents: Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise UsageError("a compiled model cannot be differentiated twice (create_graph=True)")
        try:
            _ = ctx.saved_tensors
        except RuntimeError as error:
            if ctx.kept is not None and ctx.execution.program.schedule.decisions.recompute:
                error.add_note("The plan recomputes activations, so backward reads all that those were computed from.")
            raise
        if ctx.kept is None:
            raise UsageError("backward ran twice through one call. Pass retain_graph=True the first time.")
        world, retains, host = ctx.execution.world, _torch.backward_retains_graph(), ctx.execution.host
        given = [port for port, tangent in enumerate(tangents) if tangent is not None]
        host.begin_backward(is_partial=len(given) < sum(map(bool, ctx.execution.reach)))
        with world.mirrored("running backward", lambda: ("backward", ctx.number, given, retains)):
            given = ctx.execution.accumulation.tangents.agree(tangents, ctx.execution.is_split, ctx.number, world)
            if ledger := Ledger.of(world):
                _torch.after_backward(ledger.parts.pin)
            if exchange := ctx.execution.exchange:
                watched = [ctx.execution.program.gradients[index] for index in edges_with_hooks(ctx)]
                exchange.begin_backward(_stored_by_autograd(ctx), watched, ctx.is_syncing)
            try:
                with _torch.without_autocast(), ctx.execution.entered(), world.guarding():
                    gradients = _backward(ctx, {port: tangents[port] for port in given}, retains)
            except Exception:
                if exchange:
                    exchange.averager.give_back()
                raise
            if inspector := ctx.execution.inspector:
                inspector.check(Role.GRADIENT)
        if recorder := ctx.execution.recorder:
            _torch.after_backward(recorder.see_backward)
        reached = used = host.reached(given)
        if exchange:
            reached = exchange.end_backward(reached)
        results: list[Tensor | None] = [
            None if port not in reached else gradient if form is None else Sharded(Share(gradient, form, tier))
            for port, gradient, form, tier in zip(
                ctx.execution.program.gradients, gradients, ctx.forms, ctx.tiers, strict=True
            )
        ]
        for port, result, (node, _) in zip(ctx.execution.program.gradients, results, ctx.next_functions, strict=True):
            if result is None:
                spare_hooks_none(node)
            if port not in used:  # plain PyTorch would not have come to this leaf
                spare_storing_hooks_none(node)
        if ledger:
            ledger.name([x.share for x in results if isinstance(x, Sharded)])
        return None, *results


def _stored_by_autograd(ctx: Any) -> dict[int, Tensor]:
    """By port, the parameters whose gradients this backward pass is to store."""
    nodes = zip(ctx.execution.program.gradients, ctx.next_functions, strict=True)
    return {port: ctx.parameters[port] for port, (node, _) in nodes if port in ctx.parameters and will_store(node)}


def _backward(ctx: Any, tangents: dict[int, Tensor | None], retains: bool) -> Sequence[Tensor]:
    execution: Execution = ctx.execution
    program, world, box = execution.program, execution.world, [*ctx.kept]
    if execution.unseen_writes:
        execution.unseen_writes.check(is_last=not retains)
    for port in (port for port in program.tangents if port in tangents):
        shape, dtype = ctx.types[port]
        tangent = torch.zeros(shape, dtype=dtype, device=world.device) if (x := tangents[port]) is None else x
        box.append(execution.exits[port].tangent(tangent).contiguous())
    box += execution.lengths
    absent = frozenset(program.tangents).difference(tangents)
    backward = execution.replay.backward if execution.replay and ctx.lease and not absent else program.backward(absent)
    if not retains:
        ctx.kept = ctx.lease = None
    for index, port in enumerate(program.reseeds if retains else (), len(program.rereads)):
        if port in program.backward_seeds:  # the next pass draws anew
            ctx.kept[index] = ctx.kept[index] + 1
    if ctx.deferred:
        execution.accumulation.begin(ctx.deferred, world, program.schedule.decisions.compression)
    return backward(box)
