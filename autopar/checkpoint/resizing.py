"""Buffers whose shape a module takes from the checkpoint, as quantization's observers do."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from autopar._torch.saving import loads_in_its_own_way
from autopar.errors import UsageError


def resizable(model: nn.Module) -> set[str]:
    """The names of the buffers that may have another shape in a checkpoint."""
    return {name for _, names in _owners(model) for name in names.values()}


def offer_new_shapes(model: nn.Module, state: Mapping[str, Any], undoing: contextlib.ExitStack, path: object) -> None:
    """Let each module load its buffers ahead of the model, if one has another shape. Only it knows whether it can."""
    for module, names in _owners(model):
        saved = {own: state[name] for own, name in names.items() if isinstance(state.get(name), Tensor)}
        if all(x.shape == module.get_buffer(own).shape for own, x in saved.items()):
            continue
        for own, x in module.named_buffers(recurse=False):
            undoing.callback(_restore, module, own, x, x.clone())
        try:
            module.load_state_dict(saved, strict=False)
        except RuntimeError as error:
            raise UsageError(f"the checkpoint {path} is for another model: {error}") from error


def _owners(model: nn.Module) -> Iterator[tuple[nn.Module, dict[str, str]]]:
    """The modules that load in their own way, each with its buffers' names in it and in the model."""
    for prefix, module in model.named_modules(remove_duplicate=False):
        if loads_in_its_own_way(module):
            names = (name for name, _ in module.named_buffers(recurse=False))
            yield module, {name: f"{prefix}.{name}" if prefix else name for name in names}


def _restore(module: nn.Module, name: str, buffer: Tensor, values: Tensor) -> None:
    buffer.data = values
    setattr(module, name, buffer)
