"""What autograd does not record under `checkpoint(..., use_reentrant=True)`.

Torch runs the function without gradients, and gives a history only to its results, and only if an argument has one. The
trace records all of it, as that is what backward runs again. So what leaves by a side path, such as a stored auxiliary
loss, must be detached.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autopar import _torch


class Reentrant:
    """The reentrant checkpoints of one trace."""

    def __init__(self) -> None:
        self._ended: list[range] = []
        """The numbers of each one's autograd nodes."""
        self._results: dict[int, tuple[Tensor, int]] = {}
        """By id, with the number of the first autograd node after the last checkpoint that has returned each."""

    @property
    def has_run(self) -> bool:
        return bool(self._ended)

    def call(self, function: Callable[..., Any], args: Sequence[Any]) -> Any:
        if not any(isinstance(x, Tensor) and x.requires_grad for x in args):
            with torch.no_grad():
                return function(*args)
        start = _torch.next_autograd_number()
        result = function(*args)
        self._ended.append(range(start, end := _torch.next_autograd_number()))
        for x in result if isinstance(result, tuple) else (result,):
            if isinstance(x, Tensor):
                self._results[id(x)] = x, end
        return result

    def recorded(self, x: Tensor) -> Tensor:
        """The tensor as the model has it by now."""
        if not self._ended:
            return x
        with _torch.without_function_modes():
            if x.grad_fn is None:
                return x
            number, (_, end) = _torch.autograd_number(x.grad_fn), self._results.get(id(x), (x, 0))
            return x.detach() if any(number in each and each.stop > end for each in self._ended) else x
