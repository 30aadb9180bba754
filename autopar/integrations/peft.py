"""PEFT's adapters: their initialization, which runs in their layers' `__init__`, and their files."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn


def with_lora(model: Any, rank: int) -> Any:
    """The model with adapters of this rank on all its linear layers."""
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(r=rank, target_modules="all-linear"))


def configs_of(module: nn.Module) -> Mapping[str, Any] | None:
    """The adapters' configs by name, if the module is a PEFT model."""
    return vars(module).get("peft_config")


def adapters_in(layer: nn.Module) -> list[nn.Module]:
    """The children that hold adapters' weights. The base model's initialization is not for them."""
    return [child for name, child in layer.named_children() if name in getattr(type(layer), "adapter_layer_names", ())]


def adapter_initializers(layer: Any, configs: Mapping[str, Any]) -> Iterator[tuple[nn.Module, Callable[[], None]]]:
    """The calls that initialize a layer's adapters, each with the module whose weights it fills.

    There are none for adapters that start from the base's weights.
    """
    if not hasattr(type(layer), "reset_lora_parameters"):
        return
    for name, config in configs.items():
        how = getattr(config, "init_lora_weights", None)
        if how not in (True, False, "gaussian") or name in getattr(layer, "lora_variant", ()):
            continue
        if name in layer.lora_A:
            yield from ((linear, linear.reset_parameters) for linear in (layer.lora_A[name], layer.lora_B[name]))
            yield layer.lora_B[name], partial(layer.reset_lora_parameters, name, how)
        elif name in layer.lora_embedding_A:
            yield layer.lora_embedding_A, partial(layer.reset_lora_parameters, name, how)


def adapter_files(model: Any, names: Sequence[str]) -> tuple[str, dict[str, str], dict[str, str]] | None:
    """What a PEFT model saves, given the `names` in its state dict. None for another model.

    That is the stem of its weights' file, the name in there of each tensor that is saved, and its other files' text.
    """
    if not hasattr(model, "active_peft_config"):
        return None
    from peft import get_peft_model_state_dict

    # PEFT picks and renames. It gets each tensor's number, as it would gather the tensor, and one rank runs this.
    numbers = {name: torch.tensor([[number]]) for number, name in enumerate(names)}
    picked = get_peft_model_state_dict(model, numbers, model.active_adapter, save_embedding_layers=False)
    keys = {names[int(number)]: name for name, number in picked.items()}
    settings = model.active_peft_config.to_dict() | {"inference_mode": True}
    return "adapter_model", keys, {"adapter_config.json": json.dumps(settings, indent=2, default=sorted)}
