"""Does this installation work, and does it give one model's numbers?"""

import copy
import importlib.metadata
import platform
import socket
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

import autopar
from autopar.analysis.conversions import Move
from autopar.cli.models import Example
from autopar.codegen.transport import Collective, Place, communicate
from autopar.distributed.world import World
from autopar.errors import AutoparError, UsageError
from autopar.frontend.lowerings.autocast import map_tensors
from autopar.frontend.structure import split
from autopar.ir.hardware import this_machine
from autopar.ir.units import show_bytes
from autopar.planner.plan import Plan
from autopar.runtime.module import runner_of
from autopar.runtime.parameters.loading import materialize

TOLERANCE = 1e-3
BUFFER_FLOOR = 1e-3
"""A buffer may be zero but for rounding, as the running mean of what an earlier norm has centred is."""
_PACKAGES = ("torch", "triton", "highspy", "safetensors", "transformers")


def installation(world: World) -> Iterator[str]:
    """Lines on the versions, the ranks and their collectives. Raises if one of those gives a wrong result."""
    found = {
        name: next((d.version for d in importlib.metadata.distributions(name=name)), "missing") for name in _PACKAGES
    }
    found = {"autopar": autopar.__version__, "Python": platform.python_version()} | found
    yield from dict.fromkeys(world.gather(", ".join(f"{name} {version}" for name, version in found.items())))
    is_gpu = world.device.type == "cuda"
    device = torch.cuda.get_device_name(world.device) if is_gpu else f"{torch.get_num_threads()} threads"
    for rank, place in enumerate(world.gather(f"{socket.gethostname()}, {world.device} ({device})")):
        yield f"rank {rank}: {place}"
    if world.process_group is None:
        yield "collectives: none, in one process"
        return
    size, own = world.size, world.rank
    sent = torch.arange(size * size, dtype=torch.float32, device=world.device).view(size, size)  # a row for each rank
    wanted = {
        Move.ALL_GATHER: sent,
        Move.ALL_REDUCE: sent.sum(0),
        Move.REDUCE_SCATTER: sent.sum(0)[own],
        Move.ALL_TO_ALL: sent[:, own],
    }
    for move, result in wanted.items():
        (got,) = communicate([Collective(move, 0, sent[own], "sum")], world.place)
        if not all(world.gather(torch.equal(got, result))):
            raise AutoparError(f"{move} gives wrong results")
    yield f"collectives: {', '.join(wanted)} work"


def compare(example: Example, world: World, mesh: Any, options: dict[str, Any]) -> tuple[str, Plan | None]:
    """Compare one step with plain PyTorch's, and return the verdict and the plan. Raises at the first difference."""
    torch.manual_seed(0)
    plain = example.model
    size = sum(x.nbytes for x in (*plain.parameters(), *split((example.args, example.kwargs))[1]))
    if size > (memory := this_machine(world.device).memory):
        raise UsageError(
            f"`check` runs the model whole, but its weights and inputs take {show_bytes(size)}, and this device has"
            f" {show_bytes(memory)}"
        )
    if any(tensor.is_meta for tensor in plain.parameters()):
        materialize(plain, World(world.device, Place.first((1,), world.device.type)), None, None, {})
    plain.to(world.device)
    args, kwargs = map_tensors((list(example.args), dict(example.kwargs)), lambda x: _made_up(x, world.device))
    compiled = autopar.compile(copy.deepcopy(plain), mesh, example_args=args, example_kwargs=kwargs, **options)
    runner = runner_of(compiled)
    draws = runner and runner.program and runner.program.seed_count
    ours, theirs = (_step(model.eval() if draws else model, args, kwargs) for model in (compiled, plain))
    floor = 1e-3 * max((x.norm() for name, x in theirs.items() if name.startswith("the gradient")), default=0.0)

    def judge() -> float:
        errors = [0.0]
        for name in ours | {name: None for name in theirs if name.startswith("the gradient")}:
            if name not in ours or name not in theirs:
                raise AutoparError(f"{name} is missing in {'plain PyTorch' if name in ours else 'the compiled model'}")
            least = BUFFER_FLOOR if name.startswith("the buffer") else 0.0
            scale = max(theirs[name].norm(), floor if name.startswith("the gradient") else least, 1e-30)
            errors.append(float((ours[name] - theirs[name]).norm() / scale))
            if not errors[-1] <= TOLERANCE:
                raise AutoparError(f"{name} differs from plain PyTorch's by {errors[-1]:.1e} of its norm")
        return max(errors)

    mode = ", in eval mode as the model draws random numbers" if draws else ""
    verdict = f"one step matches plain PyTorch{mode}: {len(ours)} tensors, the worst off by {world.together(judge):.1e}"
    return verdict, cast(Plan | None, compiled.plan)


def _made_up(like: Tensor, device: torch.device) -> Tensor:
    if not like.is_meta:
        return like.to(device)
    return (torch.randn(like.shape) if like.is_floating_point() else torch.randint(2, like.shape)).to(
        device, like.dtype
    )


def _step(model: nn.Module, args: Any, kwargs: Any) -> dict[str, Tensor]:
    result = model(*args, **kwargs)
    loss = result.get("loss") if isinstance(result, dict) else getattr(result, "loss", None)
    found = {"the loss": loss} if loss is not None else {f"output {i}": x for i, x in enumerate(split(result)[1])}
    roots = [x for x in found.values() if x.requires_grad]
    if roots:
        torch.autograd.backward(roots, [torch.linspace(1, 2, x.numel()).to(x).view(x.shape) for x in roots])
    found |= {f"the buffer {name}": buffer for name, buffer in model.named_buffers()}
    found |= {
        f"the gradient of {name}": p.grad for name, p in reversed([*model.named_parameters()]) if p.grad is not None
    }
    return {name: (x.full_tensor() if isinstance(x, DTensor) else x).detach().double() for name, x in found.items()}
