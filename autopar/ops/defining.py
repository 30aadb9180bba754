"""Defining an operator in `torch.ops.autopar`."""

from collections.abc import Callable
from typing import Any

import torch

_library = torch.library.Library("autopar", "FRAGMENT")


def define(schema: str, run: Callable[..., Any] | None = None, fake: Callable[..., Any] | None = None) -> Any:
    """A new operator. One without `run` is replaced before a graph runs. Without a `fake`, `run` takes fakes too."""
    op = getattr(torch.ops.autopar, _library.define(schema)).default
    if run:
        _library.impl(op, run, "CompositeExplicitAutograd")
    if fake or run:
        torch.library.register_fake(op, fake or run, lib=_library)
    return op
