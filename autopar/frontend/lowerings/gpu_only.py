"""Calls that only a GPU has kernels for, in operators that CPU fakes take and that rules can split.

Each returns NotImplemented for arguments it leaves to PyTorch.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _histc(input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Of integers, as transformers counts the tokens of each expert."""
    if input.is_floating_point() or "out" in kwargs:
        return NotImplemented
    return torch.histc(input.double(), *args, **kwargs).to(input.dtype)


def _product(multiply: Callable[[Tensor, Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
    """With an `out_dtype`, which may be wider than the operands'."""
    if len(args) + len(kwargs) != 3 or kwargs.keys() - {"out_dtype"}:
        return NotImplemented
    left, right, dtype = *args, *kwargs.values()
    return multiply(left.to(dtype), right.to(dtype))


REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    torch.histc: _histc,
    Tensor.histc: _histc,
    torch.mm: functools.partial(_product, torch.mm),
    torch.bmm: functools.partial(_product, torch.bmm),
}
