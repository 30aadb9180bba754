"""The frozen models that TRL's trainers keep beside the one that they train: references, teachers and reward models."""

from typing import Any

from torch import nn

from autopar.ddp import refused_in
from autopar.integrations.frameworks import compiled_for_framework, ddp_of
from autopar.runtime.module import runner_of
from autopar.runtime.runner import Runner

_ATTRIBUTES = ("ref_model", "teacher_model")
_INHERITED = ("memory", "strategy", "precision", "backend", "timeout", "unbatched", "offload_to")


def compile_references(trainer: Any, trained: Runner) -> None:
    """Compile them for the trained model's devices, so that they share its cap and are the first to give way."""
    options = {name: getattr(trained.options, name) for name in _INHERITED}
    options |= {"mesh": trained.settings.mesh, "hardware": trained.settings.hardware, "inference": True}
    done: dict[int, Any] = {}

    def compiled(given: Any, options: dict[str, Any]) -> Any:
        if not isinstance(given, nn.Module) or runner_of(given) or given is trained.model:
            return given
        if id(given) not in done:
            model = trainer.accelerator.unwrap_model(given, keep_fp32_wrapper=False)  # autocast goes around the program
            model = compiled_for_framework(model, options)
            done[id(given)] = trainer.accelerator.prepare_model(model, evaluation_mode=True)
        return done[id(given)]

    joined = {} if ddp_of(trainer.model) else {"batch": "local"}
    for name in (name for name in _ATTRIBUTES if getattr(trainer, name, None) is not None):
        setattr(trainer, name, compiled(getattr(trainer, name), options | joined))
    if isinstance(rewards := getattr(trainer, "reward_funcs", None), list):
        # Each rank scores texts of its own lengths, so the rows are never joined.
        own_calls = {"mesh": None, **({"strategy": "auto"} if refused_in(options) else {})}
        trainer.reward_funcs = [compiled(x, options | own_calls) if _is_scorer(x, trained) else x for x in rewards]


def _is_scorer(reward: Any, trained: Runner) -> bool:
    """Whether it is a model whose weights are its own."""
    own = set(map(id, reward.parameters())) if isinstance(reward, nn.Module) else set()
    return bool(own) and own.isdisjoint(map(id, trained.model.parameters()))
