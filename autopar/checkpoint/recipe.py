"""What a checkpoint records so that it can be exported without the model's code."""

import json
from pathlib import Path

from torch import Tensor, nn

from autopar.integrations.peft import adapter_files
from autopar.integrations.transformers.files import config_files, default_files, source_of
from autopar.integrations.transformers.ties import tied_on_loading

FILE = "export.json"


def describe(model: nn.Module, weights: str | None = None) -> str:
    """JSON: the `stem` of the weights' file, the exported name of each tensor in `keys`, other `files` by name,
    those three for any `folders` inside, and the `sources` that may have a tokenizer: where the model came from."""
    state = {name: x for name, x in model.state_dict(keep_vars=True).items() if isinstance(x, Tensor)}
    first = {id(tensor): name for name, tensor in reversed(state.items())}  # of tensors that are tied
    if (ties := tied_on_loading(model)) is None:
        ties = {name: first[id(x)] for name, x in state.items() if first[id(x)] != name}
    untied = {name: name for name, x in state.items() if state.get(ties.get(name, "")) is not x}
    adapters = adapter_files(model, list(state), source := source_of(model))
    contents = adapters or {"stem": "model", "keys": untied, "files": config_files(model)}
    named = filter(None, (weights, source))
    sources = [str(Path(name).absolute()) if Path(name).exists() else name for name in named]
    yields = default_files(model) if weights else []
    return json.dumps(contents | {"sources": sources, "yields": yields}, indent=1)
