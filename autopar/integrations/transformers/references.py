"""The frozen models that TRL's trainers keep beside the one that they train."""

from typing import Any

from torch import nn

from autopar.integrations.frameworks import compiled_for_framework, ddp_of
from autopar.ir.hardware import this_machine
from autopar.runtime.module import runner_of
from autopar.runtime.runner import Runner

_ATTRIBUTES = ("ref_model", "teacher_model")
_INHERITED = ("memory", "strategy", "precision", "backend", "timeout", "unbatched", "offload_to")
SHARE = 1 / 8
"""Of the cap: the most that a reference's weights take under DDP's meaning, where they cannot give way later."""


def compile_references(trainer: Any, trained: Runner) -> None:
    """Compile them for the trained model's devices, so that they share its cap and are the first to give way."""
    options = {name: getattr(trained.options, name) for name in _INHERITED}
    options |= {"mesh": trained.settings.mesh, "hardware": trained.settings.hardware, "inference": True}
    if ddp_of(trainer.model) is None:
        options["batch"] = "local"
    for name in _ATTRIBUTES:
        model = getattr(trainer, name, None)
        if not isinstance(model, nn.Module) or runner_of(model) or model is trained.model:
            continue
        model = trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)  # autocast goes around the program
        own = _giving_way(model, trained) if ddp_of(trainer.model) else {}
        model = compiled_for_framework(model, options | own)
        setattr(trainer, name, trainer.accelerator.prepare_model(model, evaluation_mode=True))


def _giving_way(model: nn.Module, trained: Runner) -> dict[str, str]:
    """The options that shard a large reference, and offload it if that is not enough."""
    options, world = trained.options, trained.world
    room = SHARE * options.cap(trained.settings.hardware or this_machine(world.device))
    size = sum(x.nbytes for x in model.parameters())
    found = {"strategy": "fsdp"} if options.strategy == "auto" and size > room else {}
    if size / world.size > room and options.may_offload(world.device.type):
        found["offload"] = "parameters"
    return found
