"""What a checkpoint records so that it can be exported without the model's code."""

import copy
import json
from typing import Any

from torch import Tensor, nn

FILE = "export.json"


def describe(model: nn.Module) -> str:
    """JSON: the `stem` of the weights' file, the exported name of each tensor in `keys`, and other `files` by name."""
    tensors = {name: x for name, x in model.state_dict(keep_vars=True).items() if isinstance(x, Tensor)}
    first = {id(tensor): name for name, tensor in reversed(tensors.items())}  # of tensors that are tied
    stem, exported, files = "model", {name: tensors[name] for name in tensors if first[id(tensors[name])] == name}, {}
    anything: Any = model
    if hasattr(model, "active_peft_config"):
        from peft import get_peft_model_state_dict

        stem, settings = "adapter_model", anything.active_peft_config.to_dict() | {"inference_mode": True}
        exported = get_peft_model_state_dict(model, tensors, anything.active_adapter, save_embedding_layers=False)
        files["adapter_config.json"] = json.dumps(settings, indent=2, default=sorted)
    elif hasattr(getattr(model, "config", None), "to_json_string"):
        config = copy.deepcopy(anything.config)
        config.architectures, config.dtype = [type(model).__name__], getattr(model, "dtype", None)
        files["config.json"] = config.to_json_string()
        if getattr(model, "generation_config", None):
            files["generation_config.json"] = anything.generation_config.to_json_string()
    keys = {first[id(tensor)]: name for name, tensor in exported.items() if id(tensor) in first}
    return json.dumps({"stem": stem, "keys": keys, "files": files}, indent=1)
