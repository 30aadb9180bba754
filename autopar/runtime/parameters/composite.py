"""Tensor subclasses that are made of other tensors, as quantized optimizer state is of codes and scales."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

_OUTLINE = "autopar.outline"

Outline = tuple[type, Any, list[str], tuple[int, ...], tuple[int, ...]]
"""All of a composite but its tensors: its class, the class's own context, the tensors' names, its shape and strides."""


def is_composite(x: object) -> bool:
    return isinstance(x, Tensor) and not isinstance(x, DTensor) and hasattr(x, "__tensor_flatten__")


def taken_apart(x: Any) -> tuple[Outline, dict[str, Tensor]]:
    names, context = x.__tensor_flatten__()
    return (type(x), context, list(names), tuple(x.shape), x.stride()), {name: getattr(x, name) for name in names}


def put_together(outline: Outline, parts: Mapping[str, Tensor]) -> Tensor:
    kind, context, names, shape, strides = outline
    return kind.__tensor_unflatten__({name: parts[name] for name in names}, context, shape, strides)  # type: ignore[attr-defined, no-any-return]


def leaves_of(x: Tensor) -> list[Tensor]:
    """The tensors that a composite is made of. Any other is its own."""
    return list(taken_apart(x)[1].values()) if is_composite(x) else [x]


def flattened(entry: Mapping[Any, Any]) -> dict[Any, Any]:
    """One parameter's optimizer state, with each composite as its outline, and its tensors under keys of their own."""
    flat = dict(entry)
    for key, x in entry.items():
        if is_composite(x):
            outline, parts = taken_apart(x)
            flat |= {key: {_OUTLINE: outline}} | {f"{key}.{name}": part for name, part in parts.items()}
    return flat


def unflattened(flat: Mapping[Any, Any], each: Callable[[Tensor, Tensor], Tensor] = lambda x, _: x) -> dict[Any, Any]:
    """The inverse of `flattened`. A composite's tensors first go through `each`, together with the first of them."""
    entry = dict(flat)
    for key, x in flat.items():
        if isinstance(x, dict) and _OUTLINE in x:
            parts = {name: entry.pop(f"{key}.{name}") for name in x[_OUTLINE][2]}
            first = next(iter(parts.values()))
            entry[key] = put_together(x[_OUTLINE], {name: each(part, first) for name, part in parts.items()})
    return entry


def tensors_in(tree: Any) -> list[Tensor]:
    """Those in nested dicts, lists and tuples."""
    if isinstance(tree, list | tuple | dict):
        return [x for item in (tree.values() if isinstance(tree, dict) else tree) for x in tensors_in(item)]
    return [tree] if isinstance(tree, Tensor) else []
