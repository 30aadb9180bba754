"""What happens when a compiled model is called."""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain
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
from autopar.planning.plan import Plan
from autopar.runtime import boundary
from autopar.runtime.agreement import Agreement
from autopar.runtime.execution import Execution
from autopar.runtime.jit.driver import Driver
from autopar.runtime.jit.planner import Planner
from autopar.runtime.jit.request import Request
from autopar.runtime.jit.variants import Variant, Variants
from autopar.runtime.local_batch import LocalBatch, local_batch
from autopar.runtime.parameters.accumulation import Accumulation
from autopar.runtime.parameters.gathering import run_gathered
from autopar.runtime.parameters.store import ParameterStore
from autopar.runtime.settings import Settings
from autopar.runtime.world import World, join


class Runner:
    """For each call: agree with the other ranks, find or compile the program, lay the parameters out, and run it."""

    def __init__(self, model: nn.Module, world: World, settings: Settings, planner: Planner | None = None) -> None:
        self.model, self.settings, self.options = model, settings, settings.options
        self._forward, self._names = model.forward, positional_names(model.forward)
        self._accumulation = Accumulation(self.options.accumulate)
        self.store = ParameterStore(world)
        self._start(planner or Planner(world, settings))
        self.store.adopt(State(model), buffers=True)

    def _start(self, planner: Planner) -> None:
        """On the planner's device, with nothing compiled."""
        self.planner = planner
        self.program: Program | None = None
        """The one that ran last."""
        self._agreement = Agreement(planner.world)
        self._variants = Variants(self.model.to(planner.world.device), Driver(planner), self._agreement)
        self._adopted: State | None = None

    @property
    def world(self) -> World:
        return self.planner.world

    @property
    def _state(self) -> State:
        return self._variants.state

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments, request = self._request(args, kwargs, torch.is_grad_enabled())
        variant, seed = self._prepare(arguments, request)
        outputs = self._run(variant, arguments, request.batch, seed)

        capture, layouts, world = variant.traced.capture, variant.program.output_layouts, self.world
        count, take = len(outputs) - len(capture.stores), request.batch.take if request.batch else boundary.take
        for (path, key), output, layout in zip(capture.stores, outputs[count:], layouts[count:], strict=True):
            self._state.dicts[path][key] = boundary.take(output, layout, world)
        return capture.result.fill([take(*pair, world) for pair in zip(outputs[:count], layouts, strict=False)])

    def compile_ahead(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        with torch.random.fork_rng(devices=[]):
            self._prepare(*self._request(args, kwargs, grad=True))

    def gathered(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call a method that cannot be a graph, such as `generate`, in plain PyTorch and without gradients."""
        self._follow_parameters()
        args, kwargs = map_tensors((args, kwargs), self._on_device)
        if self.world.control is None:
            return method(*args, **kwargs)
        seen: list[Tensor] = []
        leaves = map_leaves((args, dict(sorted(kwargs.items()))), lambda x: _summary(x, seen))
        self._agreement.check_same(seen, repr(leaves))
        return run_gathered(lambda: method(*args, **kwargs), self.world)

    def resume(self, plan: Plan | None) -> None:
        """Before a checkpoint is loaded, so that the optimizer's state need not be whole until the first call."""
        self._follow_parameters()
        if self.program is None:
            self.planner.preferred = plan
            self.store.adopt(State(self.model))
            self.store.spread()

    def _request(self, args: Sequence[Any], kwargs: Mapping[str, Any], grad: bool) -> tuple[Arguments, Request]:
        self._follow_parameters()
        with self._agreement.or_fail():
            arguments = Arguments.of(self._names, args, kwargs)
        mode = current_mode(self.options, self.world.device.type, grad, self.settings.features(self.world.place.device))
        if self.options.batch == "global" or self.world.control is None:
            return arguments, Request(self.model, self._forward, arguments, mode)
        batch = local_batch(arguments, self.options, self.world, self._agreement)
        return arguments, Request(self.model, self._forward, batch.example(arguments), mode, batch)

    def _prepare(self, arguments: Arguments, request: Request) -> tuple[Variant, int]:
        """The variant for a call, with the parameters laid out for it, and the seed of its random numbers."""
        with self._agreement.or_fail():
            variant = self._variants.find(request)
        are_own = request.batch.has_rows if request.batch else [False] * len(arguments.tensors)
        shared = [x for x, own in zip(arguments.tensors, are_own, strict=True) if not (own or isinstance(x, DTensor))]
        drawn = _draw_seed(variant)
        agreed, seed = self._agreement.have_same_program(
            variant.serial if variant else 0, request.checksum, shared, drawn
        )
        if not (variant and agreed):
            variant = self._variants.add(request)
            seed = self.world.gather(drawn or _draw_seed(variant))[0]

        if self._adopted is not self._state:
            if self.store.adopt(self._state):
                self._variants.state = State(self.model)
            self._adopted, self.program = self._state, None
        if self.program is not variant.program:
            self.store.lay_out(variant.program.layouts, self.world)
        self.program = variant.program
        return variant, seed

    def _run(self, variant: Variant, arguments: Arguments, batch: LocalBatch | None, seed: int) -> Sequence[Tensor]:
        """The program's outputs, in its own layouts. What the model changes in place is written back."""
        traced, program, world = variant.traced, variant.program, self.world
        given = traced.ports([*self._state.tensors, *arguments.tensors])
        with_rows = {i for i, has in enumerate(batch.has_rows if batch else (), len(self._state.tensors)) if has}
        inputs = list(given)
        for port, layout in program.input_layouts.items():
            give = batch.give if batch and traced.used[port] in with_rows else boundary.give
            inputs[port] = give(self._on_device(given[port]), layout, world)
        if shared := _find_shared(program.updates, inputs):
            first, second = (dict(enumerate(traced.capture.names)).get(traced.used[p], "a constant") for p in shared)
            raise UsageError(f"{first} and {second} share memory, and the model changes one of them. Clone one.")

        seeds = self._seeds(seed, program.seed_count)
        outputs = Execution(
            program, traced.reach, inputs, seeds, world, self._accumulation, variant.lengths, variant.replay
        ).run()
        for port in (port for port in program.updates if inputs[port] is not given[port]):
            back = batch.own if batch and traced.used[port] in with_rows else boundary.from_layout
            given[port].detach().copy_(back(inputs[port], program.input_layouts[port], world))
        return outputs

    def _follow_parameters(self) -> None:
        """If the script has moved the model, as `.cuda()` does, start again on that kind of device."""
        first = next(chain(self.model.parameters(), self.model.buffers()), None)
        if first is not None and first.device != self.world.device:
            world = join(self.world.mesh, first.device.type)
            preferred, planner = self.planner.preferred, Planner(world, self.settings)
            planner.preferred = preferred
            self._start(planner)
            self.store.adopt(self._state)
            self.store.change_device(world)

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


def device_of(model: nn.Module) -> torch.device:
    devices = (tensor.device for tensor in chain(model.parameters(), model.buffers()))
    return next((device for device in devices if device.type not in ("cpu", "meta")), torch.device("cpu"))


def _draw_seed(variant: Variant | None) -> int:
    """Torch's generator is left alone unless the program draws random numbers."""
    if variant is None or not variant.program.seed_count:
        return 0
    with _torch.without_dispatch_modes():
        return int(torch.randint(2**62, (), device="cpu"))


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
