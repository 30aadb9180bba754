"""Checkpoints whose tensors transformers renames or joins as it loads them, such as one for each expert."""

import re
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from autopar.ir.layout import Shape
from autopar.runtime.parameters.weights import Tile, Weights


def add_converted(weights: Weights, model: nn.Module) -> None:
    """By transformers' own table. What needs another conversion than stacking, joining or transposing stays missing."""
    library = sys.modules.get("transformers")
    if library is None or not isinstance(model, library.PreTrainedModel):
        return
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    table, stored, wanted = get_model_conversion_mapping(model), weights.stored(), model.state_dict()  # type: ignore[arg-type]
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
                weights.assemble(name, shape, tiles)


def _naturally(key: str) -> list[str]:
    return [part.zfill(9) if part.isdigit() else part for part in re.split(r"(\d+)", key)]


def _tiles(
    groups: Sequence[Sequence[str]], operations: Sequence[Any], stored: Mapping[str, Shape], shape: Shape
) -> list[Tile]:
    """No tiles unless they make up just this shape."""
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
    return [
        Tile(
            key,
            tuple(row * (own is None) + part * sizes[dim] * (dim == joined) for dim, own in enumerate(dims)),
            tuple(dims),
        )
        for part, keys in enumerate(groups)
        for row, key in enumerate(keys)
    ]
