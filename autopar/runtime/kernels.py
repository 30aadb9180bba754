"""Which Triton kernels a program uses: those that the first rank finds right, and faster than Inductor."""

import importlib.metadata
import json

import torch
from torch import fx

from autopar.codegen.program import Program
from autopar.codegen.tuning import is_better
from autopar.ir.cache import cached
from autopar.ir.sizes import active
from autopar.runtime.world import World


def choose_kernels(program: Program, world: World, earlier: Program | None = None) -> None:
    """A program for another shape of the same call uses the kernels that the `earlier` one does."""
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
    if earlier or active():  # symbolic sizes cannot be timed
        used = earlier.linker.kernels_used if earlier else ()
        accepted = {description for description, call in calls.items() if call.target in used}
    else:
        accepted = world.from_first(lambda: {key for key, call in calls.items() if verdict(key, call)})
    world.together(lambda: program.linker.keep_kernels(accepted))
