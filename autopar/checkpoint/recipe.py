"""What a checkpoint records so that it can be exported without the model's code."""

import copy
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

FILE = "export.json"


def describe(model: nn.Module, weights: str | None = None) -> str:
    """JSON: the `stem` of the weights' file, the exported name of each tensor in `keys`, other `files` by name,
    and the `sources` that may have a tokenizer: the folders or hub names that the model came from."""
    state = {name: x for name, x in model.state_dict(keep_vars=True).items() if isinstance(x, Tensor)}
    first = {id(tensor): name for name, tensor in reversed(state.items())}  # of tensors that are tied
    stem, keys, files = "model", {name: name for name, tensor in state.items() if first[id(tensor)] == name}, {}
    anything: Any = model
    if hasattr(model, "active_peft_config"):
        from peft import get_peft_model_state_dict

        stem, settings = "adapter_model", anything.active_peft_config.to_dict() | {"inference_mode": True}
        # PEFT picks and renames. It gets each tensor's number, as it would gather the tensor, and one rank runs this.
        names, numbers = list(state), {name: torch.tensor([[number]]) for number, name in enumerate(state)}
        picked = get_peft_model_state_dict(model, numbers, anything.active_adapter, save_embedding_layers=False)
        keys = {names[int(number)]: name for name, number in picked.items()}
        files["adapter_config.json"] = json.dumps(settings, indent=2, default=sorted)
    elif hasattr(getattr(model, "config", None), "to_json_string"):
        config = copy.deepcopy(anything.config)
        config.architectures, config.dtype = [type(model).__name__], getattr(model, "dtype", None)
        files["config.json"] = config.to_json_string()
        if getattr(model, "generation_config", None):
            files["generation_config.json"] = anything.generation_config.to_json_string()
    named = filter(None, (weights, getattr(getattr(model, "config", None), "name_or_path", None)))
    sources = [str(Path(name).absolute()) if Path(name).exists() else name for name in named]
    is_default = getattr(getattr(model, "generation_config", None), "_from_model_config", False)
    yields = ["generation_config.json"] if is_default and weights else []  # the model never read the source's own
    return json.dumps({"stem": stem, "keys": keys, "files": files, "sources": sources, "yields": yields}, indent=1)
