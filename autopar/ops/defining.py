"""Defining an operator in `torch.ops.autopar`."""

from collections.abc import Callable
from typing import Any

import torch

_library = torch.library.Library("autopar", "FRAGMENT")


def define(schema: str, run: Callable[..., Any], fake: Callable[..., Any] | None = None) -> Any:
    """Without a `fake`, `run` must work on fake tensors too."""
    op = getattr(torch.ops.autopar, _library.define(schema)).default
    _library.impl(op, run, "CompositeExplicitAutograd")
    torch.library.register_fake(op, fake or run, lib=_library)
    return op
