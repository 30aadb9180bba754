"""What happens when a compiled model is called."""

import functools
import logging
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from autopar import _torch
from autopar.codegen.program import Program
from autopar.errors import AutoparError, CaptureError, UsageError
from autopar.frontend.autocast import map_tensors
from autopar.frontend.capture import Mode, current_mode
from autopar.frontend.state import State
from autopar.frontend.structure import Arguments, positional_names
from autopar.ir.graph import Role, map_leaves
from autopar.ir.options import Options
from autopar.ir.plan import Plan
from autopar.ir.sizes import Lengths
from autopar.planning import Traced, trace
from autopar.runtime import parameters
from autopar.runtime.accumulation import Accumulation
from autopar.runtime.agreement import Agreement
from autopar.runtime.gathering import run_gathered
from autopar.runtime.lengths import Family, History, Shapes, shapes_of
from autopar.runtime.planner import Planner
from autopar.runtime.programs import Programs, attempted, remember
from autopar.runtime.rows import Ragged, Rows, join_rows
from autopar.runtime.step import Step
from autopar.runtime.world import World

log = logging.getLogger("autopar")


@dataclass(frozen=True)
class Variant:
    traced: Traced
    draws: bool
    program: Program | None = None
    """Only a symbolic one, which comes with its `lengths`. The others go by the graph's fingerprint."""
    lengths: Sequence[Lengths] = ()


class _Call:
    def __init__(self, arguments: Arguments, mode: Mode, ragged: Ragged | None) -> None:
        self.mode, self.ragged = mode, ragged
        self.example = ragged.largest(arguments) if ragged else arguments
        """What is traced, which has the same shapes on all ranks."""
        self.shapes: tuple[Shapes, ...] = ragged.calls if ragged else (shapes_of(arguments),)
        types = tuple((t.shape[:1], t.ndim, t.dtype, t.requires_grad) for t in self.example.tensors)
        self.kind = (arguments.parts, types, mode, torch.get_default_dtype(), ragged is None)
        """All that a trace depends on, but for the lengths and the model's state."""
        are_own = ragged.batched if ragged else [False] * len(arguments.tensors)
        pairs = zip(arguments.tensors, are_own, strict=True)
        self.compared = [x for x, is_own in pairs if not is_own and not isinstance(x, DTensor)]
        """The tensors that all ranks must agree on."""


class Runner:
    def __init__(self, model: nn.Module, world: World, options: Options, planner: Planner) -> None:
        self.model, self.options, self.planner = model, options, planner
        self.program: Program | None = None
        """The one that ran last."""
        self._forward: Callable[..., Any] = model.forward
        self._names = positional_names(model.forward)
        self._agreement = Agreement(world)
        self._accumulation = Accumulation(options.accumulate)
        self._variants: dict[Hashable, Variant] = {}
        self._histories: dict[Hashable, History] = {}
        self._programs = Programs(world, options, planner)
        self._reported: set[str] = set()
        self._laid_out: tuple[State, Program] | None = None
        parameters.distribute(State(model), world, buffers=True)
        self._state = State(model)

    @property
    def world(self) -> World:
        return self._programs.world

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments, rows = self.arguments(args, kwargs)
        variant, program, seed = self.prepare(arguments, rows, torch.is_grad_enabled())
        traced = variant.traced
        given, count = traced.ports([*self._state.tensors, *arguments.tensors]), self._state.parameters
        inputs = given[:count] + [self._on_device(tensor) for tensor in given[count:]]
        if shared := _find_shared(program.updates, inputs):
            first, second = (dict(enumerate(traced.capture.names)).get(traced.used[p], "a constant") for p in shared)
            raise UsageError(f"{first} and {second} share memory, and the model changes one of them. Clone one.")
        seeds = self._seeds(seed, program.seed_count)
        outputs = Step(program, traced.reach, inputs, seeds, self.world, self._accumulation, variant.lengths).run()
        for port in program.updates:
            if inputs[port] is not given[port]:
                given[port].detach().copy_(inputs[port])
        stores = traced.capture.stores
        for (path, key), output in zip(stores, outputs[len(outputs) - len(stores) :], strict=True):
            self._state.dicts[path][key] = output
        returned = outputs[: len(outputs) - len(stores)]
        return traced.capture.result.fill(rows.outputs(returned) if rows else returned)

    def gathered(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call a method that cannot be a graph, such as `generate`, in plain PyTorch and without gradients."""
        args, kwargs = map_tensors((args, kwargs), self._on_device)
        if self.world.control is None:
            return method(*args, **kwargs)
        seen: list[Tensor] = []
        leaves = map_leaves((args, dict(sorted(kwargs.items()))), lambda x: _summary(x, seen))
        self._agreement.check_same(seen, repr(leaves))
        return run_gathered(lambda: method(*args, **kwargs), self.world)

    def resume(self, plan: Plan | None) -> None:
        """Before a checkpoint is loaded, so that the optimizer's state need not be whole until the first call."""
        if self.program is None:
            self.planner.prefer(plan)
            own = State(self.model).tensors[: self._state.parameters]
            parameters.lay_out(own, [parameters.spread(p, self.world) for p in own], self.world, self.world)

    def arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Arguments, Rows | None]:
        """Of the whole batch."""
        with self._agreement.or_fail():
            arguments = Arguments.of(self._names, args, kwargs)
        if self.options.batch == "global" or self.world.control is None:
            return arguments, None
        return join_rows(arguments, self.options.unbatched, self.world, self._agreement)

    def prepare(self, arguments: Arguments, rows: Rows | None, grad: bool) -> tuple[Variant, Program, int]:
        """Find or build the program for a call, and lay the parameters out for it."""
        ragged = rows if isinstance(rows, Ragged) else None
        call = _Call(arguments, current_mode(self.options, self.world.device.type, grad), ragged)
        with self._agreement.or_fail():
            variant = self._variant(call)
        seed = self._agreement.reach(variant.traced, call.compared, variant.draws)
        if (self._laid_out or [None])[0] is not self._state and parameters.distribute(
            self._state, self.world, buffers=False
        ):
            self._state = State(self.model)

        key = self._state.key, call.kind
        if not variant.program and (ragged or variant.traced not in self._programs):
            variant = remember(self._variants, (key, call.shapes), self._generalized(call, variant))
        self.program = program = variant.program or self._programs.concrete(
            variant.traced, self._state, lambda: self._trace(call.example, replace(call.mode, grad=True))
        )
        if self._laid_out != (self._state, program):
            own = self._state.tensors[: self._state.parameters]
            parameters.lay_out(own, program.layouts, self.world, self._programs.earlier)
            self._laid_out = self._state, program
        return variant, program, seed

    def _variant(self, call: _Call) -> Variant:
        if not self._state.is_current():
            self._state = State(self.model)
        key = self._state.key, call.kind
        variant = self._variants.pop((key, call.shapes), None)
        if variant is None and key in self._histories and (family := self._histories[key].serving(call.shapes)):
            variant = self._member(family, call)
        if variant is None:
            traced, self._state = trace(self.model, self._forward, call.example, call.mode)
            variant = Variant(traced, _draws(traced))
            if (blanked := set(traced.capture.blanked) - self._reported) and self.world.is_first:
                self._reported |= blanked
                log.warning(
                    "autopar: while training, %s will be None. Pass outputs='all' to get them.",
                    ", ".join(sorted(blanked)),
                )
        return remember(self._variants, ((self._state.key, call.kind), call.shapes), variant)

    def _generalized(self, call: _Call, variant: Variant) -> Variant:
        """The variant with a symbolic program, if the call's lengths have varied and it can have one."""
        key, traced = (self._state.key, call.kind), variant.traced
        history = remember(self._histories, key, self._histories.pop(key, History(self.world.size)))
        history.note(call.shapes)
        batched = call.ragged.ports(traced, len(self._state.tensors), self.options) if call.ragged else None
        if not call.ragged and not history.admitting(call.shapes) and not history.is_worth_a_trace(*call.shapes):
            return variant
        if not self.planner.is_settled:
            self._programs.plan(traced, self._state, lambda: self._trace(call.example, replace(call.mode, grad=True)))
        try:
            if (family := history.admitting(call.shapes)) is None:
                tracer = functools.partial(self._trace, mode=call.mode)
                family = self.world.together(lambda: attempted(lambda: history.traced(call.example, traced, tracer)))
                history.families.append(family)
            if any(family.lengths(shapes) is None for shapes in call.shapes):
                raise CaptureError("the model does other work at some of these lengths")
            self._programs.extend(family, history.seen, call.shapes, self._state, batched)
        except AutoparError as error:
            if call.ragged:
                raise call.ragged.refusal(error) from error
            history.families = [family for family in history.families if family.program]
            log.info("this length gets a program of its own: %s", error)
            return variant
        return self._member(family, call)

    def _member(self, family: Family, call: _Call) -> Variant:
        own = family.lengths(call.shapes[self.world.rank if call.ragged else 0])
        shared = family.lengths(shapes_of(call.example))
        assert own and shared
        traced = replace(family.viewed(own), inputs=family.viewed(shared).inputs)
        return Variant(traced, _draws(traced), family.program, [own])

    def _trace(self, arguments: Arguments, mode: Mode) -> Traced:
        return trace(self.model, self._forward, arguments, mode)[0]

    def _on_device(self, tensor: Tensor) -> Tensor:
        tensor = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        return (
            tensor if tensor.device == self.world.device else tensor.to(self.world.device, non_blocking=tensor.is_cpu)
        )

    def _seeds(self, seed: int, count: int) -> Sequence[Tensor]:
        if not count:
            return ()
        # The CPU generator keeps 32 bits of its seed, so the whole seed is mixed in again.
        seeds = torch.randint(2**62, (count, 2), generator=torch.Generator().manual_seed(seed), device="cpu") ^ seed
        return seeds.to(self.world.device, non_blocking=True)[:, 0].unbind()  # 16 bytes apart, as kernels expect


def _summary(item: Any, tensors: list[Tensor]) -> object:
    """What can be compared between ranks."""
    if isinstance(item, Tensor):
        tensors.append(item)
        return item.shape
    return item if isinstance(item, int | float | str | None) else type(item).__name__


def _draws(traced: Traced) -> bool:
    return any(node.role is Role.SEED for node in traced.graph.nodes)


def _find_shared(updates: Sequence[int], inputs: Sequence[Tensor]) -> tuple[int, int] | None:
    """The graph takes its inputs to be separate, so a change to one would not show in another that overlaps it."""
    spans = [_span(_torch.local_of(tensor)) for tensor in inputs] if updates else []
    furthest, changed = (0, -1), set(updates)
    for start, end, port in sorted((start, end, port) for port, (start, end) in enumerate(spans) if start < end):
        if start < furthest[0] and not changed.isdisjoint((port, furthest[1])):
            return furthest[1], port
        furthest = max(furthest, (end, port))
    return None


def _span(tensor: Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size() * bool(tensor.numel())
