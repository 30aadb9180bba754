"""Guessing which of a model's modules will do the same work. A wrong guess only costs time."""

from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Sequence
from itertools import compress

from torch import Tensor, nn

from autopar import _torch

LEAST_ALIKE = 4
"""The first block, a template and the last are traced anyway."""


def likely_repeats(model: nn.Module, distinct: Container[type]) -> dict[nn.Module, int]:
    """The numbered children of lists that have several alike, each with a number that those alike share.

    It is 0 for a list's first and last, which have other neighbours, and for those of the `distinct` classes.
    """
    found: dict[nn.Module, int] = {}
    numbers: dict[Hashable, int] = {}
    for parent in model.modules():
        children = [child for name, child in parent.named_children() if name.isdigit()]
        if len(children) < LEAST_ALIKE:
            continue
        looks = _looks([child for child in children if _is_block(child, distinct)])
        if max(Counter(looks.values()).values(), default=0) >= LEAST_ALIKE:
            alike = {block: numbers.setdefault(look, len(numbers) + 1) for block, look in looks.items()}
            found |= dict.fromkeys(children, 0) | alike | {children[0]: 0, children[-1]: 0}
    return found


def _is_block(module: nn.Module, distinct: Container[type]) -> bool:
    is_one_layer = type(module).__module__.startswith("torch.") and next(module.children(), None) is None
    return not is_one_layer and type(module) not in distinct


def _looks(blocks: Sequence[nn.Module]) -> dict[nn.Module, Hashable]:
    """Each block's structure and settings. A number or text that no two share is taken for an index or a name."""
    groups: dict[Hashable, dict[nn.Module, list[int | str]]] = defaultdict(dict)
    for block in blocks:
        labels: list[int | str] = []
        groups[_structure(block, labels)][block] = labels
    found: dict[nn.Module, Hashable] = {}
    for structure, group in groups.items():
        are_settings = [len(set(column)) < len(group) for column in zip(*group.values(), strict=True)]
        found.update((block, (structure, *compress(labels, are_settings))) for block, labels in group.items())
    return found


def _structure(module: nn.Module, labels: list[int | str]) -> tuple[object, ...]:
    """All but the whole numbers and texts among its attributes, which go into `labels`."""
    attributes = vars(module).values()
    labels += [x for x in attributes if type(x) in (int, str)]
    tensors = (x for table in _torch.module_tables(module) for x in table.values())
    return (
        type(module),
        _torch.has_hooks(module),
        tuple(repr(x) if type(x) in (bool, float) else type(x) for x in attributes),
        tuple(isinstance(x, Tensor) and (x.shape, x.dtype, x.requires_grad) for x in tensors),
        tuple(_structure(child, labels) for child in module.children()),
    )
