"""PEFT's adapters: their initialization, which runs in their layers' `__init__`, and their files."""

import json
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

_WRAPPED = ("base_layer", "original_module", "modules_to_save", "token_adapter")
"""The attributes under which PEFT's layers keep the model's own, or copies of those."""


def with_lora(model: Any, rank: int) -> Any:
    """The model with adapters of this rank on all its linear layers."""
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(r=rank, target_modules="all-linear"))


def base_of(model: Any) -> nn.Module:
    """The model that PEFT has wrapped, or else the model itself."""
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model  # type: ignore[no-any-return]


def name_in_base(model: nn.Module, name: str) -> str | None:
    """The name that an entry of the model's `state_dict` had before PEFT changed the model. None for an adapter's."""
    if not any(map(configs_of, (model, *model.children()))):
        return name
    layer: Any = model
    base, kept = base_of(model), []
    is_in_base = layer is base
    parts = iter(name.split("."))
    for part in parts:
        own = (*getattr(type(layer), "adapter_layer_names", ()), *getattr(type(layer), "other_param_names", ()))
        if part in own and part not in _WRAPPED:
            return None
        if part == "modules_to_save":  # it has a copy for each adapter
            layer = getattr(layer, part)[next(parts)]
            continue
        if is_in_base and part not in _WRAPPED:
            kept.append(part)
        layer = getattr(layer, part, None)
        is_in_base |= layer is base
    return ".".join(kept) if is_in_base else None


def forget_bitsandbytes(model: nn.Module) -> None:
    """Give LoRA's layers for 4-bit weights the plain class, which merges into a dense weight."""
    kind = getattr(sys.modules.get("peft.tuners.lora.bnb"), "Linear4bit", None)
    layers: list[Any] = [module for module in model.modules() if type(module) is kind]
    for layer in layers:
        layer.__class__ = sys.modules["peft.tuners.lora"].Linear
        is_transposed = not isinstance(layer.get_base_layer(), nn.Linear)
        vars(layer).update(is_target_conv_1d_layer=is_transposed, fan_in_fan_out=is_transposed)


def configs_of(module: nn.Module) -> Mapping[str, Any] | None:
    """The adapters' configs by name, if the module is a PEFT model."""
    return vars(module).get("peft_config")


def adapters_in(layer: nn.Module) -> list[nn.Module]:
    """The children that hold adapters' weights. The base model's initialization is not for them."""
    names = getattr(type(layer), "adapter_layer_names", ())
    return [child for name, child in layer.named_children() if name in names and name != "modules_to_save"]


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


def adapter_files(model: Any, state: Mapping[str, Tensor], source: str | None) -> dict[str, Any] | None:
    """What a PEFT model saves, given its tensors' `state`, in the terms of a recipe. None for another model.

    The active adapter lies at the top, and each other in a folder of its name. The base model came from the `source`.
    """
    if not hasattr(model, "active_peft_config"):
        return None
    is_resized = bool(source and _is_resized(model, source))
    adapters = {adapter: _files_of(model, adapter, state, source, is_resized) for adapter in model.peft_config}
    return adapters.pop(model.active_adapter) | {"folders": adapters}


def _files_of(
    model: Any, adapter: str, state: Mapping[str, Tensor], source: str | None, with_embeddings: bool
) -> dict[str, Any]:
    from peft import get_peft_model_state_dict

    entries = partial(get_peft_model_state_dict, model, adapter_name=adapter, save_embedding_layers=with_embeddings)
    keys = _renaming(entries, state)
    settings = model.peft_config[adapter].to_dict() | {"inference_mode": True}
    settings["base_model_name_or_path"] = settings["base_model_name_or_path"] or source or None
    files = {"adapter_config.json": json.dumps(settings, indent=2, default=sorted)}
    contents = {"keys": {}, "tensors": entries(model.state_dict())} if keys is None else {"keys": keys}
    return {"stem": "adapter_model", "files": files} | contents


def _renaming(entries: Callable[..., dict[str, Tensor]], state: Mapping[str, Tensor]) -> dict[str, str] | None:
    """The new name of each tensor that PEFT picks. None if it computes any, as it does a prompt's embeddings.

    It gets stand-ins, as it would gather a sharded tensor.
    """
    stand_ins = {name: torch.empty(x.shape, dtype=x.dtype, device="meta") for name, x in state.items()}
    sources = {id(x): name for name, x in stand_ins.items()}
    try:
        picked = entries(dict(stand_ins))
    except (RuntimeError, IndexError, ValueError):
        return None
    keys = {sources[id(x)]: name for name, x in picked.items() if id(x) in sources}
    return keys if len(keys) == len(picked) else None


def _is_resized(model: Any, source: str) -> bool:
    """Whether the vocabulary differs from the base's, which then lacks some embeddings. PEFT would ask the hub."""
    try:
        configs = model.config, type(model.config).from_pretrained(source, local_files_only=True)
    except (OSError, ValueError):
        return True
    return len({getattr(x.get_text_config(), "vocab_size", None) for x in configs}) > 1
