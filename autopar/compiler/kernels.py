"""A program's kernels: which rank compiles each, and which of Triton's are right, and faster than Inductor's."""

from collections.abc import Container
from typing import Any

from autopar._torch.kernels import share_triton_cache
from autopar.codegen.backend.compiled import Compiled
from autopar.codegen.backend.cuda.tuning import is_better
from autopar.codegen.program import Program
from autopar.distributed.world import World
from autopar.ir.node import local_rank, local_ranks


def compile_share(program: Program) -> None:
    """Compile this rank's share of the groups now. The machine's other ranks leave the rest in the caches on disk."""
    modules = (child for module in program.linker.graphs for child in module.children())
    groups = list(dict.fromkeys(module for module in modules if isinstance(module, Compiled)))
    if local_ranks() > 1 and groups:
        share_triton_cache()
        for group in groups[local_rank() :: local_ranks()]:
            group.compile_ahead(program.linker.device)


def choose_kernels(program: Program, world: World, earlier: Container[Any] | None = None) -> None:
    """Time a program's Triton kernels and keep the winners, or keep those of an `earlier` shape of the same call."""
    if world.place.device != "cuda":
        return
    calls = program.linker.kernel_calls()
    if earlier is not None or program.schedule.graph.symbols:  # symbolic sizes cannot be timed
        accepted = {description for description, call in calls.items() if call.target in (earlier or ())}
    else:
        judges = world.rank % (world.size // program.plan.stages) == 0
        own = world.together(lambda: {key for key, call in calls.items() if judges and is_better(call, world.device)})
        accepted = set[str]().union(*world.gather(own))
    world.together(lambda: program.linker.keep_kernels(accepted))
