"""What transformers does as it loads and saves a model: its renamed keys, its initialization and its configs."""

import copy
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from torch import nn

from autopar.ir.layout import Shape
from autopar.ir.tiles import Tile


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


def converted_tensors(model: nn.Module, stored: Mapping[str, Shape]) -> Iterator[tuple[str, Shape, list[Tile]]]:
    """The model's tensors that transformers makes from `stored` ones of other names, such as one for each expert.

    What needs another conversion than stacking, joining or transposing is left out.
    """
    library = sys.modules.get("transformers")
    if library is None or not isinstance(model, library.PreTrainedModel):
        return
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    table, wanted = get_model_conversion_mapping(model), model.state_dict()  # type: ignore[arg-type]
    renamings, converters = ([x for x in table if isinstance(x, kind)] for kind in (WeightRenaming, WeightConverter))
    sources: dict[str, dict[str | None, list[str]]] = defaultdict(lambda: defaultdict(list))
    for key in sorted(stored, key=_naturally):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, wanted)  # type: ignore[arg-type]
        sources[name][pattern].append(key)
    for name in wanted.keys() & sources.keys():
        if stored.get(name) != (shape := tuple(wanted[name].shape)):
            converter = next((x for x in converters if sources[name].keys() == set(x.source_patterns)), None)
            groups = [sources[name][pattern] for pattern in (converter.source_patterns if converter else [None])]
            if tiles := _tiles(groups, converter.operations if converter else [], stored, shape):  # type: ignore[union-attr]
                yield name, shape, tiles


def _naturally(key: str) -> list[str]:
    return [part.zfill(9) if part.isdigit() else part for part in re.split(r"(\d+)", key)]


def _tiles(
    groups: Sequence[Sequence[str]], operations: Sequence[Any], stored: Mapping[str, Shape], shape: Shape
) -> list[Tile]:
    """The stored tensors as parts of one of this shape. There are none unless they make up just that."""
    kinds, first = [type(each).__name__ for each in operations], next((key for keys in groups for key in keys), None)
    if first is None or any(stored[key] != stored[first] for keys in groups for key in keys):
        return []
    dims: list[int | None] = list(range(len(stored[first])))
    if kinds == ["Transpose"] and len(groups[0]) == 1:
        a, b = operations[0].dim0, operations[0].dim1
        dims[a], dims[b] = dims[b], dims[a]
    elif kinds in (["MergeModulelist"], ["MergeModulelist", "Concatenate"]) and operations[0].dim == 0:
        dims.insert(0, None)
    elif kinds or len(groups[0]) > 1:
        return []
    sizes = [len(groups[0]) if dim is None else stored[first][dim] for dim in dims]
    joined = operations[1].dim % len(dims) if len(kinds) == 2 else None
    whole = tuple(size * len(groups) if dim == joined else size for dim, size in enumerate(sizes))
    if whole != shape or len(set(map(len, groups))) > 1 or (joined is None and len(groups) > 1):
        return []

    def start(dim: int, row: int, part: int) -> int:
        return (row if dims[dim] is None else 0) + (part * sizes[dim] if dim == joined else 0)

    return [
        Tile(
            key,
            tuple(start(dim, row, part) for dim in range(len(dims))),
            tuple(dims),
        )
        for part, keys in enumerate(groups)
        for row, key in enumerate(keys)
    ]
