"""A checkpoint that `weights=` names, and which of its tensors are a model's."""

import json
import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from autopar.errors import UsageError
from autopar.files import read_text
from autopar.integrations.peft import base_of, name_in_base
from autopar.integrations.transformers.files import converted_tensors, is_in_head
from autopar.runtime.parameters.readers import Reader
from autopar.runtime.parameters.scaled_files import expanded
from autopar.runtime.parameters.unread import Unread, reader_of
from autopar.runtime.parameters.weight_files import tensors_in

log = logging.getLogger("autopar")

_SCALE = re.compile("scale|scb|absmax|quant", re.IGNORECASE)
_IN_A_FOLDER = (
    *("model.safetensors", "*.safetensors.index.json", "*.safetensors"),
    *("pytorch_model.bin", "*.bin.index.json", "*pytorch_model*.bin"),
)
_ON_THE_HUB = (["model*.safetensors", "model.safetensors.index.json"], ["pytorch_model*.bin", "pytorch_model*.json"])


class Weights:
    def __init__(self, source: str | os.PathLike[str], files: Iterable[str] = ()) -> None:
        """A file, an index, a folder that has either, or the name of a model on the Hugging Face hub.

        The caller may have found its `files` already.
        """
        self.source = os.fspath(source)
        try:
            paths = [*map(Path, files)] or _files(self.source)
            self.stored = {key: reader for path in paths for key, reader in tensors_in(path).items()}
        except UsageError:
            raise
        except Exception as error:  # safetensors, torch and the hub have errors of their own
            raise UsageError(f"cannot read the weights {self.source}: {str(error).partition(chr(10))[0]}") from error

    def readers_for(self, model: nn.Module, is_quiet: bool = False) -> dict[Tensor, Reader]:
        """For each of the model's tensors that is stored, its values in the model's dtype.

        Of those on the meta device, only PEFT's adapters and a new head may be missing.
        """
        names, base = _names(model), base_of(model)
        in_base = {x: [found for name in names[x] if (found := name_in_base(model, name))] for x in names}
        stored = expanded(self.stored)
        tensors: dict[str, Tensor] = {key: Unread.of(reader) for key, reader in stored.items()}
        tensors |= converted_tensors(base, tensors, {name: x for x in names for name in in_base[x]})
        prefix, is_scaled = getattr(base, "base_model_prefix", ""), any(map(_SCALE.search, self.stored))
        readers, faults, new = {}, [], []
        for x in names:
            own = [*names[x], *in_base[x]]
            others = (other for name in own for other in (name.removeprefix(f"{prefix}."), f"{prefix}.{name}"))
            key = next((key for key in (*own, *others) if key in tensors), None)
            if key is None:
                if x.is_meta and in_base[x] and all(is_in_head(base, name, stored) for name in in_base[x]):
                    new.append(in_base[x][0])
                elif x.is_meta and in_base[x]:
                    faults.append(f"{in_base[x][0]} is missing")
            elif are_codes(dtype := tensors[key].dtype, x.dtype, is_scaled):
                faults.append(f"{key} is quantized there, as {dtype}, in a format that autopar does not know")
            elif tensors[key].shape != x.shape:
                faults.append(f"{key} is {list(tensors[key].shape)} there, and {list(x.shape)} in the model")
            else:
                readers[x] = reader_of(tensors[key]).cast(x.dtype)
        if faults:
            raise UsageError(f"the weights {self.source} do not fit the model: {some(faults)}")
        if new and not is_quiet:
            log.warning("autopar: the head is new, as the weights %s lack %s", self.source, some([*dict.fromkeys(new)]))
        return readers


def are_codes(stored: torch.dtype, wanted: torch.dtype, is_scaled: bool) -> bool:
    """Whether a cast of the stored numbers would give garbage. A checkpoint that `is_scaled` has scales somewhere."""
    is_plain = stored == torch.bool or (stored.is_floating_point and stored.itemsize > 1)
    if is_plain or not wanted.is_floating_point or wanted.itemsize == 1:
        return False
    return stored in (torch.int8, torch.uint8) or (is_scaled and stored != torch.int64)


def some(items: Sequence[str]) -> str:
    return "; ".join(items if len(items) <= 8 else [*items[:8], f"and {len(items) - 8} more"])


def _names(model: nn.Module) -> dict[Tensor, list[str]]:
    found = defaultdict(list)
    for name, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor):
            found[tensor].append(name)
    return dict(found)


def _files(source: str) -> list[Path]:
    path = Path(source)
    if not path.exists():
        if path.is_absolute() or source.startswith(".") or source.endswith((".safetensors", ".json", ".bin", ".pt")):
            raise UsageError(f"there is no file or folder {source}")
        path = _downloaded(source)
    if path.is_dir():
        found = next(filter(None, ([*path.glob(pattern)] for pattern in _IN_A_FOLDER)), [])
        if len(found) != 1:
            raise UsageError(f"{source} has {'several' if found else 'no'} files of weights or indexes; name one")
        (path,) = found
    if path.suffix != ".json":
        return [path]
    return [path.parent / name for name in sorted(set(json.loads(read_text(path))["weight_map"].values()))]


def _downloaded(name: str) -> Path:
    """A hub model's folder, with its safetensors, or else with its files in torch's format."""
    from huggingface_hub import snapshot_download

    for patterns in _ON_THE_HUB:
        folder = Path(snapshot_download(name, allow_patterns=patterns))
        if any(folder.glob(patterns[0])):
            break
    return folder
