"""What transformers does as it loads and saves a model: its renamed keys, its initialization and its configs."""

import copy
import re
import sys
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

from torch import Tensor, nn


def initialized_by_contract(model: nn.Module) -> set[int]:
    """The ids of the tensors inside pretrained models, whose `_init_weights` is all of their initialization."""
    pretrained = (module for module in model.modules() if hasattr(type(module), "base_model_prefix"))
    return {id(x) for module in pretrained for x in chain(module.parameters(), module.buffers())}


def config_files(model: Any) -> dict[str, str]:
    """By name, the text of the files that `save_pretrained` writes beside the weights. There may be none."""
    if not hasattr(getattr(model, "config", None), "to_json_string"):
        return {}
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], getattr(model, "dtype", None)
    files = {"config.json": config.to_json_string()}
    if getattr(model, "generation_config", None):
        files["generation_config.json"] = model.generation_config.to_json_string()
    return files


def default_files(model: nn.Module) -> list[str]:
    """The config files whose contents the model made up, as it never read those that came with its weights."""
    is_default = getattr(getattr(model, "generation_config", None), "_from_model_config", False)
    return ["generation_config.json"] if is_default else []


def source_of(model: nn.Module) -> str | None:
    """The folder or hub name that a model's config came from."""
    return getattr(getattr(model, "config", None), "name_or_path", None)


def is_in_head(model: Any, name: str, stored: Iterable[str]) -> bool:
    """Whether a tensor lies outside a pretrained model's body, in a layer of which nothing is `stored`."""
    if not hasattr(type(model), "base_model_prefix") or model.base_model is model:
        return False
    layer = name.rpartition(".")[0]
    return not name.startswith(f"{model.base_model_prefix}.") and all(key.rpartition(".")[0] != layer for key in stored)


def converted_tensors(
    model: nn.Module, stored: Mapping[str, Tensor], wanted: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """The `wanted` tensors that transformers makes from `stored` ones of other names, such as one for each expert."""
    library = sys.modules.get("transformers")
    if library is None or not isinstance(model, library.PreTrainedModel):
        return {}
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    table = get_model_conversion_mapping(model)  # type: ignore[arg-type]
    renamings, converters = ([x for x in table if isinstance(x, kind)] for kind in (WeightRenaming, WeightConverter))
    found, collecting = dict[str, Tensor](), dict[str, Any]()
    for key in sorted(stored, key=_naturally):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, wanted)  # type: ignore[arg-type]
        if name not in wanted or (name in stored and stored[name].shape == wanted[name].shape):
            continue
        if pattern is None:
            found[name] = stored[key]
            continue
        if name not in collecting:
            collecting[name] = copy.deepcopy(next(x for x in converters if pattern in x.source_patterns))
        collecting[name].add_tensor(name, key, pattern, stored[key])
    for name, converter in collecting.items():
        made = converter.convert(name, model=model, config=model.config)
        found |= {target: x[0] if isinstance(x, list) else x for target, x in made.items()}
    return found


def _naturally(key: str) -> list[str]:
    return [part.zfill(9) if part.isdigit() else part for part in re.split(r"(\d+)", key)]
