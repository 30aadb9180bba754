"""From a plan's schedules to the program of one device."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from autopar import ops
from autopar.analysis.rules.microbatches import is_marker
from autopar.codegen.backend.flexible import Library
from autopar.codegen.emit import Emitter
from autopar.codegen.link import Linker
from autopar.codegen.pipeline.program import PipelinedProgram
from autopar.codegen.pipeline.stage import Channels
from autopar.codegen.program import Program, WholeBatchProgram
from autopar.codegen.transfers import Tier
from autopar.codegen.transport import Place
from autopar.ir.plan import PlanData
from autopar.schedule.instructions import Schedule


def build_program(
    schedules: Sequence[Schedule],
    plan: PlanData,
    place: Place,
    device: torch.device,
    backend: str,
    library: Library | None = None,
    tier: Tier | None = None,
    channels: Channels | None = None,
    is_watched: bool = False,
) -> Program:
    """Emit the code of the device at `place`, and link it on `device`. It does not communicate.

    `schedules` has one for each width of microbatch, the widest first. With a `library`, fused groups take their sizes
    as arguments, and are compiled once for all sizes. Offload needs a `tier`, and several stages need `channels`.
    A program that `is_watched` notes the values that are not finite.
    """
    stage = 0
    if plan.stages > 1:  # the outermost axis is the pipeline's, and a stage's code knows only the others
        stage = place.coordinate[0]
        place = replace(place, mesh=plan.stage_mesh, coordinate=place.coordinate[1:] or (0,), groups=place.groups[1:])
    spare = max(0, plan.predicted.memory_cap - plan.peak_memory + plan.predicted.memory.get("slack", 0))
    is_symbolic = schedules[0].graph.symbols is not None
    emitter = Emitter(replace(place, hardware=plan.hardware), backend, is_watched)
    regions = [region.name for region in schedules[0].graph.regions]
    has_mirrors = any(is_marker(node, ops.mirrored) for node in schedules[0].graph.nodes)
    linker = Linker(device, spare, library, backend, is_symbolic, tier, place.shares_memory, regions, has_mirrors)
    if plan.pipeline is None:
        return WholeBatchProgram(schedules[0], plan, emitter, linker)
    return PipelinedProgram(schedules, plan, emitter, linker, stage, channels)
