"""Between the script and a program: its inputs are laid out, and its outputs become the call's result."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from autopar import _torch
from autopar.codegen.program import Program
from autopar.distributed.world import World
from autopar.errors import Uncompilable
from autopar.frontend.python_state.identities import Held, resolved
from autopar.frontend.python_state.state import State
from autopar.frontend.results import repeat_edits
from autopar.frontend.structure import Arguments
from autopar.ir.layout import by_rows
from autopar.ir.options import Options
from autopar.ops.prepared import Prepared
from autopar.runtime import boundary
from autopar.runtime.copies import Copies
from autopar.runtime.debugging.finite import Inspector
from autopar.runtime.debugging.mode import Debugging, debugging
from autopar.runtime.execution import Execution
from autopar.runtime.host import Host
from autopar.runtime.intermediates import Probe, linked
from autopar.runtime.jit.variants import Variant
from autopar.runtime.local_batch import LocalBatch
from autopar.runtime.lookahead import Foresight
from autopar.runtime.monitor.recorder import Recorder
from autopar.runtime.outputs.tensors import SplitTensor, split_output
from autopar.runtime.parameters.accumulation import Accumulation
from autopar.runtime.parameters.tensors import Spread
from autopar.runtime.sharing.exchange import Exchange
from autopar.runtime.tenancy.tenant import Tenant
from autopar.runtime.unseen_writes import UnseenWrites, Verdicts
from autopar.runtime.views import alias, guard_alias


class Owner(Protocol):
    """The runner whose programs are fed."""

    exchange: Exchange | None
    tenant: Tenant | None
    recorder: Recorder

    @property
    def world(self) -> World: ...

    @property
    def options(self) -> Options: ...

    @property
    def state(self) -> State: ...

    def obstacle(self) -> str | None: ...


class Feeder:
    """Runs one model's programs on the script's tensors."""

    def __init__(self, owner: Owner) -> None:
        self._owner, self._gathers_outputs = owner, False
        self.accumulation = Accumulation(owner.options.accumulate)
        self.copies, self._verdicts = Copies(), Verdicts()

    @property
    def _world(self) -> World:
        return self._owner.world

    def run(
        self, variant: Variant, arguments: Arguments, seen: Foresight, local: LocalBatch | None, seed: int, host: Host
    ) -> Sequence[Tensor]:
        """The program's outputs, as the caller gets them. What the model changes in place is written back."""
        traced, program, world = variant.traced, variant.program, self._world
        batch, given = _rows(variant, local), seen.given
        for index in traced.capture.unfrozen:
            arguments.tensors[index].requires_grad_()
        tensors = [*self._owner.state.tensors, *arguments.tensors]
        for x in (tensors[place] for place in traced.capture.rebound if not isinstance(tensors[place], Spread)):
            x.data = x.data.clone()  # the script may hold the old memory
        has_rows = enumerate(local.has_rows if local else (), len(self._owner.state.tensors))
        with_rows = {i for i, has in has_rows if has} if local else set(traced.used)
        inputs = list(given)
        for port, layout in program.input_layouts.items():
            give = batch.give if batch and traced.used[port] in with_rows else boundary.give
            inputs[port] = give(self.on_device(given[port]), layout, world)
        wholes = (part if isinstance(x, DTensor | Spread) else x for x, part in zip(given, inputs, strict=True))
        if shared := _find_shared(program.updates, wholes):  # parts may overlap on one rank alone
            first, second = (dict(enumerate(traced.capture.names)).get(traced.used[p], "a constant") for p in shared)
            raise Uncompilable(f"{first} and {second} share memory, and it changes one of them. Clone one")

        is_ragged = bool(local and local.is_ragged)
        seeds, has_own_sizes = self._seeds(seed, program, is_ragged), is_ragged or len(set(variant.counts)) > 1
        probe = self._probe(variant, arguments, host, () if has_own_sizes or program.plan.pipeline else seeds)
        exit_for, layouts = batch.exit_for if batch else boundary.exit_for, list(enumerate(program.output_layouts))
        exit_for_stored = local.exit_for_stored if local else boundary.exit_for
        exits = [(exit_for if i < traced.returned else exit_for_stored)(at, world) for i, at in layouts]
        staying, orders = self._staying_split(variant), traced.capture.orders
        exits = [way.in_order(orders[i]) if i in orders else way for i, way in enumerate(exits)]
        for port, dims in traced.capture.expanded.items():
            exits[port] = exits[port].expanded(dims)
        exits = [boundary.AS_IT_IS if i in staying else way for i, way in enumerate(exits)]
        number = world.control_group.count if world.control_group else 0
        lengths = [host.lengths] if variant.planned and host.lengths else []
        how = (world, self.accumulation, number, host, lengths, variant.replay, traced.copied, self._owner.exchange)
        prepared = Prepared(not seen.is_blind, program.schedule.graph.symbols is None, foreseen=seen.mirrors)
        writes = UnseenWrites(self._verdicts) if any(traced.reach) else None
        watchers = (self._owner.recorder, None, prepared, writes)
        execution = Execution(program, traced.reach, inputs, exits, seeds, *how, *watchers, traced.read_late)
        if debugging() is Debugging.NAN:
            inspector = Inspector(program.schedule.graph, world)
            execution = replace(execution, program=program.watched(), replay=None, inspector=inspector)
        outputs = execution.run()
        if self._owner.tenant:
            self._owner.tenant.end_call(outputs, traced.has_its_loss)
        for port in (port for port in program.updates if inputs[port] is not given[port]):
            back = batch.own if batch and traced.used[port] in with_rows else boundary.from_layout
            given[port].detach().copy_(back(inputs[port], program.input_layouts[port], world))
        if writes:
            writes.watch(traced, program, given, inputs, outputs)
        split = {i: split_output(outputs[i], orders.get(i), world, self._gather_outputs) for i in sorted(staying)}
        outputs = [split.get(i, x) for i, x in enumerate(outputs)]
        outputs = [x.cpu() if port in traced.capture.fetched else x for port, x in enumerate(outputs)]
        views, own_ports = [], {port for port in range(traced.returned if local else 0) if outputs[port].ndim}
        for port, view in traced.capture.views.items():
            base = (tensors if view.is_of_input else outputs)[view.base]
            is_parameter = view.is_of_input and view.base < self._owner.state.parameters
            is_own = port in own_ports
            is_base_own = bool(local) and (view.base in with_rows if view.is_of_input else view.base in own_ports)
            is_alike = is_own == is_base_own and (view.keeps_rows or not is_own)
            if is_alike and (is_parameter or self._is_in_place(base)):
                views.append((port, view, is_own))
                if view.is_alias:
                    outputs[port] = alias(outputs[port], view.of(base.detach(), host.lengths, is_own))
        outputs = linked(outputs, probe) if probe else outputs
        for port, view, is_own in views:
            base = (tensors if view.is_of_input else outputs)[view.base]
            if view.is_alias:
                guard_alias(outputs[port], base)
            else:
                outputs[port] = view.of(base, host.lengths, is_own)
        if local:
            self.copies.watch(outputs, traced.capture.views, own_ports, {i: tensors[i] for i in with_rows})
        return outputs

    def _probe(self, variant: Variant, arguments: Arguments, host: Host, seeds: Sequence[Tensor]) -> Probe | None:
        """If there are intermediates among the outputs."""
        found, world = variant.traced.capture.intermediates, self._world
        if not found.sources:
            return None
        tensors = [*self._owner.state.tensors, *arguments.tensors]
        changing = {variant.traced.used[port] for port in variant.program.updates}
        inputs = {i: tensors[i].detach().clone() if i in changing else tensors[i] for i in found.places}
        obstacle = self._owner.obstacle()
        return Probe(found, inputs, host, world.device, obstacle, variant.traced.graph, seeds)

    def _staying_split(self, variant: Variant) -> set[int]:
        """The outputs that the script may get without a gather, if they are large."""
        if self._gathers_outputs or self._world.size == 1 or len(set(variant.counts)) > 1:
            return set()
        rows, layouts = by_rows(self._world.mesh), enumerate(variant.program.output_layouts)
        staying = {
            i for i, layout in layouts if layout == rows and variant.traced.is_for_a_loss(i, self._owner.options)
        }
        for port, view in variant.traced.capture.views.items():
            if view.is_alias:
                staying -= {port} if view.is_of_input else {port, view.base}
        return staying

    def _gather_outputs(self) -> None:
        """The script has needed one whole, and is likely to again."""
        self._gathers_outputs = True

    def finish(
        self,
        variant: Variant,
        outputs: Sequence[Tensor],
        host: Host,
        given: Sequence[Any],
        arguments: Arguments,
        local: LocalBatch | None,
    ) -> Any:
        """Repeat the call's effects on Python state and on the `given` arguments, and return its result."""
        capture = variant.traced.capture
        count = len(outputs) - capture.stored
        stored = iter(outputs[count:])
        # The script's own containers would not do if they have other rows, or lie on another device.
        shared = capture.shared_result
        is_in_place = bool(shared or capture.effects) and all(map(self._is_in_place, arguments.tensors))
        for effect in capture.effects:
            tensors = list(islice(stored, effect.tensors))
            is_shared = not tensors or (is_in_place and local is None)
            effect.apply(host.now, self._owner.state.tensors, tensors, given if is_shared else ())
        held = [item for item in shared.references if isinstance(item, Held)] if shared else []
        has_other_rows = local is not None and any(item.has_tensors for item in held)
        if shared and is_in_place and not has_other_rows:
            _, result = resolved(shared, host.now, given).fill(outputs[:count])
        else:
            result = resolved(capture.result, host.now, given).fill(outputs[:count])
        if capture.updates_arguments:
            result, (edits, rewritten) = result
            repeat_edits(edits, given)
            for place, x in rewritten.items():
                arguments.tensors[place].copy_(x.plain() if isinstance(x, SplitTensor) else x)
        host.end_forward(arguments.copied)
        return result

    def _is_in_place(self, tensor: Tensor) -> bool:
        return tensor.device == self._world.device and not isinstance(tensor, DTensor | Spread)

    def on_device(self, tensor: Tensor) -> Tensor:
        tensor = tensor.full_tensor() if isinstance(tensor, DTensor | Spread) else tensor
        return (
            tensor if tensor.device == self._world.device else tensor.to(self._world.device, non_blocking=tensor.is_cpu)
        )

    def _seeds(self, seed: int, program: Program, is_ragged: bool) -> Sequence[Tensor]:
        """Ranks that run at lengths of their own may take their elements to have the same positions."""
        if not (count := program.seed_count):
            return ()
        # The CPU generator keeps 32 bits of its seed, so the whole seed is mixed in again.
        seeds = torch.randint(2**62, (count, 2), generator=torch.Generator().manual_seed(seed), device="cpu") ^ seed
        if is_ragged:
            seeds[program.sharded_seeds] += self._world.rank
        return seeds.to(self._world.device, non_blocking=True)[:, 0].unbind()  # 16 bytes apart, as kernels expect


def _rows(variant: Variant, local: LocalBatch | None) -> LocalBatch | boundary.Rows | None:
    """What passes tensors with rows in and out, unless each is simply cut into equal parts."""
    if local:
        return replace(local, stays=bool(variant.counts))
    return boundary.Rows(variant.counts) if variant.counts else None


def _find_shared(updates: Sequence[int], inputs: Iterable[Tensor]) -> tuple[int, int] | None:
    """The graph takes its inputs to be separate, so a change to one would not show in another that overlaps it."""
    spans = [_span(tensor) for tensor in inputs] if updates else []
    furthest, changed = (0, -1), set(updates)
    for start, end, port in sorted((start, end, port) for port, (start, end) in enumerate(spans) if start < end):
        if start < furthest[0] and not changed.isdisjoint((port, furthest[1])):
            return furthest[1], port
        furthest = max(furthest, (end, port))
    return None


def _span(tensor: Tensor) -> tuple[int, int]:
    if isinstance(tensor, Spread) and tensor.share.is_offloaded:
        return 0, 0
    tensor = _torch.local_of(tensor)
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    size = (last + 1) * tensor.element_size() if tensor.numel() else 0
    return tensor.data_ptr(), tensor.data_ptr() + size
