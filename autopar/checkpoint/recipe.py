"""What a checkpoint records so that it can be exported without the model's code."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn.parallel.distributed import DistributedDataParallel

from autopar.integrations.peft import adapter_files
from autopar.integrations.transformers.files import config_files, default_files, source_of
from autopar.integrations.transformers.ties import tied_on_loading

FILE = "export.json"


def describe(model: nn.Module, weights: str | None = None) -> dict[str, bytes]:
    """The checkpoint's files for that, by name.

    `FILE` has the `stem` of the weights' file, the exported name of each tensor in `keys`, other `files` by name, those
    three for any `folders` inside, and the `sources` that may have a tokenizer: where the model came from. If the
    exported tensors are not the model's own, `tensors` names another file, which has them.
    """
    prefix, files = "", dict[str, bytes]()
    if isinstance(model, DistributedDataParallel) and hasattr(model.module, "save_pretrained"):
        model, prefix = model.module, "module."
    state = {name: x for name, x in model.state_dict(keep_vars=True).items() if isinstance(x, Tensor)}
    first = {id(tensor): name for name, tensor in reversed(state.items())}  # of tensors that are tied
    if (ties := tied_on_loading(model)) is None:
        ties = {name: first[id(x)] for name, x in state.items() if first[id(x)] != name}
    untied = {name: name for name, x in state.items() if state.get(ties.get(name, "")) is not x}
    adapters = adapter_files(model, state, source := source_of(model))
    contents: dict[str, Any] = adapters or {"stem": "model", "keys": untied, "files": config_files(model)}
    named = filter(None, (weights, source))
    sources = [str(Path(name).absolute()) if Path(name).exists() else name for name in named]
    yields = default_files(model) if weights else []
    for number, part in enumerate((contents, *contents.get("folders", {}).values())):
        part["keys"] = {prefix + old: new for old, new in part["keys"].items()}
        if tensors := part.get("tensors"):
            part["tensors"] = name = f"export-{number}.safetensors"
            copies = {key: x.detach().clone(memory_format=torch.contiguous_format) for key, x in tensors.items()}
            files[name] = safetensors.torch.save(copies, {"format": "pt"})
    return files | {FILE: json.dumps(contents | {"sources": sources, "yields": yields}, indent=1).encode()}
