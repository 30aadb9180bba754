"""What happens when a compiled model is called."""

import logging
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from autopar import _torch
from autopar.codegen.flexible import Library
from autopar.codegen.program import Program
from autopar.errors import UsageError
from autopar.frontend.autocast import map_tensors
from autopar.frontend.capture import Mode, current_mode
from autopar.frontend.state import State
from autopar.frontend.structure import Arguments, positional_names
from autopar.ir.graph import Role, map_leaves
from autopar.ir.options import Options
from autopar.ir.plan import Plan
from autopar.planning import Traced, trace
from autopar.runtime import parameters
from autopar.runtime.accumulation import Accumulation
from autopar.runtime.agreement import Agreement
from autopar.runtime.gathering import run_gathered
from autopar.runtime.kernels import choose_kernels
from autopar.runtime.planner import Planner
from autopar.runtime.rows import Rows, join_rows
from autopar.runtime.step import Step
from autopar.runtime.world import World, join

log = logging.getLogger("autopar")

T = TypeVar("T")

MAX_VARIANTS = 64
"""Beyond this many, the variant that has gone unused the longest is dropped."""


@dataclass(frozen=True)
class Variant:
    traced: Traced
    draws: bool


class Runner:
    def __init__(self, model: nn.Module, world: World, options: Options, planner: Planner) -> None:
        self.model, self.world, self.options, self.planner = model, world, options, planner
        self.program: Program | None = None
        """The one that ran last."""
        self._earlier = world
        """The world that the parameters were in until the first plan gave the mesh its shape."""
        self._forward: Callable[..., Any] = model.forward
        self._names = positional_names(model.forward)
        self._agreement = Agreement(world)
        self._accumulation = Accumulation(options.accumulate)
        self._variants: dict[Hashable, Variant] = {}
        self._programs: dict[str, Program] = {}
        self._library = Library()
        self._reported: set[str] = set()
        self._laid_out: tuple[State, Program] | None = None
        parameters.distribute(State(model), world, buffers=True)
        self._state = State(model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments, rows = self.arguments(args, kwargs)
        traced, program, seed = self.prepare(arguments, torch.is_grad_enabled())
        given, count = traced.ports([*self._state.tensors, *arguments.tensors]), self._state.parameters
        inputs = given[:count] + [self._on_device(tensor) for tensor in given[count:]]
        if shared := _find_shared(program.updates, inputs):
            first, second = (dict(enumerate(traced.capture.names)).get(traced.used[p], "a constant") for p in shared)
            raise UsageError(f"{first} and {second} share memory, and the model changes one of them. Clone one.")
        seeds = self._seeds(seed, program.seed_count)
        outputs = Step(program, traced.reach, inputs, seeds, self.world, self._accumulation).run()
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

    def prepare(self, arguments: Arguments, grad: bool) -> tuple[Traced, Program, int]:
        """Find or build the program for a call, and lay the parameters out for it."""
        mode = current_mode(self.options, self.world.device.type, grad)
        with self._agreement.or_fail():
            variant = self._variant(arguments, mode)
        traced = variant.traced
        seed = self._agreement.reach(
            traced, [t for t in arguments.tensors if not isinstance(t, DTensor)], variant.draws
        )
        if (self._laid_out or [None])[0] is not self._state and parameters.distribute(
            self._state, self.world, buffers=False
        ):
            self._state = State(self.model)

        program = self._programs.pop(traced.model.fingerprint, None)
        if program is None:
            program = self._build(
                traced, lambda: trace(self.model, self._forward, arguments, replace(mode, grad=True))[0]
            )
        self.program = _remember(self._programs, traced.model.fingerprint, program)
        if self._laid_out != (self._state, program):
            parameters.lay_out(
                self._state.tensors[: self._state.parameters], program.layouts, self.world, self._earlier
            )
            self._laid_out = self._state, program
        return traced, program, seed

    def _build(self, traced: Traced, for_training: Callable[[], Traced]) -> Program:
        plan = self.planner.plan(traced, self._state, for_training)
        if plan.mesh.shape != self.world.mesh:
            self._earlier, self.world = self.world, join(plan.mesh.shape, self.world.device.type)
        world, backend = self.world, self.options.backend
        alike = (each for each in self._programs.values() if each.plan.is_in_mode_of(traced.model))
        library = self._library if (earlier := next(alike, None)) else None
        program = world.together(lambda: Program(traced.graph, plan, world.place, world.device, backend, library))
        choose_kernels(program, world, earlier)
        return program

    def _variant(self, arguments: Arguments, mode: Mode) -> Variant:
        if not self._state.is_current():
            self._state = State(self.model)
        types = tuple((t.shape, t.dtype, t.requires_grad) for t in arguments.tensors)
        call = (arguments.parts, types, mode, torch.get_default_dtype())
        variant = self._variants.pop((self._state.key, call), None)
        if variant is None:
            traced, self._state = trace(self.model, self._forward, arguments, mode)
            variant = Variant(traced, any(node.role is Role.SEED for node in traced.graph.nodes))
            if (blanked := set(traced.capture.blanked) - self._reported) and self.world.is_first:
                self._reported |= blanked
                log.warning(
                    "autopar: while training, %s will be None. Pass outputs='all' to get them.",
                    ", ".join(sorted(blanked)),
                )
        return _remember(self._variants, (self._state.key, call), variant)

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


def _remember(cache: dict[Any, T], key: Hashable, item: T) -> T:
    cache[key] = item
    if len(cache) > MAX_VARIANTS:
        del cache[next(iter(cache))]
    return item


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
