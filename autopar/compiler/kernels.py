"""Which Triton kernels a program uses: those that each stage's first rank finds right, and faster than Inductor."""

from collections.abc import Container
from typing import Any

from autopar.codegen.backend.cuda.tuning import is_better
from autopar.codegen.program import Program
from autopar.distributed.world import World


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
