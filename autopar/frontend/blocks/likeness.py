"""Guessing which of a model's modules will do the same work. A wrong guess only costs time."""

from collections import Counter
from collections.abc import Container, Hashable

from torch import Tensor, nn

from autopar import _torch

LEAST_ALIKE = 4
"""The first block, a template and the last are traced anyway."""


def likely_repeats(model: nn.Module, distinct: Container[type]) -> dict[nn.Module, int]:
    """The numbered children of lists that have several alike, each with a number that those alike share.

    It is 0 for a list's last, whose gradient comes from elsewhere, and for those of the `distinct` classes.
    """
    found: dict[nn.Module, int] = {}
    numbers: dict[Hashable, int] = {}
    for parent in model.modules():
        children = [child for name, child in parent.named_children() if name.isdigit()]
        if len(children) < LEAST_ALIKE:
            continue
        looks = {x: numbers.setdefault(_looks(x), len(numbers) + 1) for x in children if _is_block(x, distinct)}
        if max(Counter(looks.values()).values(), default=0) >= LEAST_ALIKE:
            found |= dict.fromkeys(children, 0) | looks | {children[-1]: 0}
    return found


def _is_block(module: nn.Module, distinct: Container[type]) -> bool:
    is_one_layer = type(module).__module__.startswith("torch.") and next(module.children(), None) is None
    return not is_one_layer and type(module) not in distinct


def _looks(module: nn.Module) -> Hashable:
    """Whole numbers and texts are left out: those that differ are mostly indices and names."""
    tensors = (x for table in _torch.module_tables(module) for x in table.values())
    return (
        type(module),
        _torch.has_hooks(module),
        tuple(x if type(x) in (bool, float) else type(x) for x in vars(module).values()),
        tuple(isinstance(x, Tensor) and (x.shape, x.dtype, x.requires_grad) for x in tensors),
        tuple(map(_looks, module.children())),
    )
