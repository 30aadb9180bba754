"""What happens when a compiled model is called."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from autopar import _torch
from autopar.codegen.program import Program
from autopar.errors import UsageError
from autopar.frontend.autocast import map_tensors
from autopar.frontend.capture import current_mode
from autopar.frontend.state import State
from autopar.frontend.structure import Arguments, positional_names
from autopar.ir.graph import map_leaves
from autopar.ir.options import Options
from autopar.ir.plan import Plan
from autopar.planning import Traced
from autopar.runtime import parameters
from autopar.runtime.accumulation import Accumulation
from autopar.runtime.agreement import Agreement
from autopar.runtime.gathering import run_gathered
from autopar.runtime.planner import Planner
from autopar.runtime.programs import Programs
from autopar.runtime.rows import Ragged, Rows, join_rows
from autopar.runtime.step import Step
from autopar.runtime.variants import Request, Variant, Variants
from autopar.runtime.world import World


class Runner:
    def __init__(self, model: nn.Module, world: World, options: Options, planner: Planner) -> None:
        self.model, self.options, self.planner = model, options, planner
        self.program: Program | None = None
        """The one that ran last."""
        self._names = positional_names(model.forward)
        self._agreement = Agreement(world)
        self._accumulation = Accumulation(options.accumulate)
        self._laid_out: tuple[State, Program] | None = None
        parameters.distribute(State(model), world, buffers=True)
        self._programs = Programs(world, options, planner)
        self._variants = Variants(model, self._programs)

    @property
    def _state(self) -> State:
        return self._variants.state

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
        mode, variants = current_mode(self.options, self.world.device.type, grad), self._variants
        request = Request(arguments, mode, rows if isinstance(rows, Ragged) else None)
        with self._agreement.or_fail():
            variant = variants.find(request)

        def afresh() -> Traced:
            nonlocal variant
            variants.forget(request)
            return (variant := variants.find(request)).traced

        ticket = variants.ticket(request, variant)
        seed = self._agreement.reach(variant.traced, request.compared, variant.draws, ticket, afresh)
        is_new = self._laid_out is None or self._laid_out[0] is not self._state
        if is_new and parameters.distribute(self._state, self.world, buffers=False):
            variants.state = State(self.model)

        variant, program = variants.complete(request, variant)
        if self._laid_out != (self._state, program):
            own = self._state.tensors[: self._state.parameters]
            parameters.lay_out(own, program.layouts, self.world, self._programs.earlier)
        self.program, self._laid_out = program, (self._state, program)
        return variant, program, seed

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
