"""Running a plan on made-up weights and inputs, to set what it takes beside what was predicted."""

import contextlib
import logging
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor

from autopar.cli.measure import peak_bytes
from autopar.codegen.program import Program
from autopar.codegen.transport import Place
from autopar.compiler.driver import Compiler
from autopar.compiler.settings import Settings
from autopar.distributed.world import World
from autopar.errors import UsageError
from autopar.frontend.python_state.state import State
from autopar.ir.layout import R, local_shape
from autopar.ir.units import show_bytes, show_seconds
from autopar.passes.traced import Traced
from autopar.planner.plan import Plan
from autopar.runtime.boundary import AS_IT_IS
from autopar.runtime.execution import Execution
from autopar.runtime.host import Attempts, Host
from autopar.runtime.jit.variants import Variant
from autopar.runtime.offload import tier_for
from autopar.runtime.offload.tier import Tier
from autopar.runtime.parameters.accumulation import Accumulation
from autopar.runtime.parameters.optimizers import speed_up
from autopar.runtime.parameters.shards import Form, Share
from autopar.runtime.parameters.tensors import Sharded

log = logging.getLogger("autopar")


class _Trusting(Host):
    """A host whose guards never fail, as made-up values need not take the side of a branch that was traced."""

    def guard(self, handle: int, x: Tensor) -> None:
        x.tolist()


def bench(traced: Traced, model: State, plan: Plan, given: list[Tensor], world: World, steps: int) -> str:
    """A table of a plan's measured time and memory, beside the predicted.

    `given` has the graph's inputs by port. Those on the meta device, and all parameters, are made up.
    """
    is_alone = not world.place.groups
    if is_alone and plan.stages > 1:
        raise UsageError("--one-rank cannot run a pipeline, whose stages wait for each other")
    compiler = Compiler(Settings(plan.mesh.shape, plan.options, {}, plan.hardware, plan), world, tier_for)
    program = compiler.build(plan, traced)
    tier = compiler.tier if plan.offload else None
    inputs, step = _prepared(traced, model, program, given, world, tier)
    state = [tensor for tensor in inputs if tensor.requires_grad]
    optimizer = (
        (torch.optim.AdamW if plan.options.optimizer_bytes(4) else torch.optim.SGD)(state, lr=0) if state else None
    )

    if optimizer:
        speed_up(optimizer, plan.options.backend == "inductor", lambda: bool(tier))

    def whole_step() -> None:
        step()
        if optimizer:
            optimizer.step()
            optimizer.zero_grad()

    log.info("compiling and running")
    synchronize, times = torch.get_device_module(world.device).synchronize, []
    for _ in range(steps + 2):
        world.gather(None)
        start = time.perf_counter()
        whole_step()
        synchronize()
        times.append(time.perf_counter() - start)
    moments = [x for entry in (optimizer.state.values() if optimizer else ()) for x in entry.values()]
    peak = 0
    with contextlib.suppress(NotImplementedError):
        peak = peak_bytes(whole_step, lambda: [*inputs, *moments], world.device.type)
    seconds, peak = map(max, zip(*world.gather((statistics.median(times[2:]), peak)), strict=True))
    predicted = plan.step_time - plan.predicted.time["communication"] if is_alone else plan.step_time
    rows = [
        ("", "predicted", "measured", "ratio"),
        ("time without collectives" if is_alone else "step time", *_compared(predicted, seconds, show_seconds)),
        ("peak memory", *_compared(plan.peak_memory, peak, show_bytes)),
    ]
    return "\n".join(f"{name:26}{first:>12}{second:>14}{ratio:>8}" for name, first, second, ratio in rows)


def _compared(predicted: float, measured: float, show: Callable[[float], str]) -> tuple[str, str, str]:
    return (show(predicted), show(measured), f"{predicted / measured:.2f}") if measured else (show(predicted), "-", "-")


def _prepared(
    traced: Traced, state: State, program: Program, given: list[Tensor], world: World, tier: Tier | None
) -> tuple[list[Tensor], Callable[[], None]]:
    inputs = []
    for port, like in enumerate(given):
        is_parameter = port < len(program.layouts)
        shape = local_shape(
            tuple(like.shape),
            program.layouts[port] if is_parameter else program.input_layouts[port],
            world.mesh,
            world.place.coordinate,
        )
        if is_parameter or like.is_meta or shape != like.shape:
            tensor = torch.ones(shape, dtype=like.dtype, device=world.device)
            tensor = tensor.uniform_(0, 0.02) if like.is_floating_point() else tensor
        else:
            tensor = like.detach().to(world.device)
        if port in program.offloaded_state:
            alone = World(world.device, Place.first((1,), world.device.type))
            tensor = Sharded(Share(tensor, Form(shape, (R,), alone)))
            tensor.share.put(tier, port in program.fetched)
        inputs.append(tensor.requires_grad_(port in program.gradients and is_parameter))
    seeds = torch.randint(2**62, (program.seed_count, 2), device=world.device)[:, 0].unbind()

    exits = [AS_IT_IS] * len(program.outputs)

    def step() -> None:
        host = _Trusting(Variant(traced, program, 0), state, world, Attempts())
        results = Execution(program, traced.reach, inputs, exits, seeds, world, Accumulation(1), 0, host=host).run()
        outputs = [output for output in results if output.requires_grad]
        if outputs:
            torch.autograd.backward(outputs, list(map(torch.ones_like, outputs)))

    return inputs, step
