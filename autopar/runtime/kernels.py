"""Which Triton kernels a program uses: those that the first rank finds right, and faster than Inductor."""

import importlib.metadata
import json

import torch
from torch import fx

from autopar.codegen.program import Program
from autopar.codegen.tuning import is_better
from autopar.ir.cache import cached
from autopar.runtime.world import World


def choose_kernels(program: Program, world: World) -> None:
    device = world.device
    if world.place.device != "cuda":
        return

    def verdict(description: str, call: fx.Node) -> bool:
        card = torch.cuda.get_device_name(device) if device.type == "cuda" else "no card"
        triton = [package.version for package in importlib.metadata.distributions(name="triton")]
        return (
            cached("kernels", (description, card, triton), lambda: json.dumps(is_better(call, device)), json.loads)
            is True
        )

    calls = program.linker.kernel_calls()
    accepted = world.from_first(
        lambda: {description for description, call in calls.items() if verdict(description, call)}
    )
    world.together(lambda: program.linker.keep_kernels(accepted))
