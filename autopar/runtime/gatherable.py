"""The base of the tensors that the ranks hold in parts, and that a script may treat as whole."""

from typing import Any

import torch
from torch import Tensor


class Gatherable(Tensor):
    """A tensor without memory of its own, which is gathered for whatever cannot run on each rank's part.

    A subclass handles operators in `__torch_dispatch__`. The methods here are those that would read a plain tensor's
    memory without one.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __init__(self, *_: Any) -> None:
        """It is complete after `__new__`."""

    def plain(self) -> Tensor:
        """The whole of it as an ordinary tensor, which reads and prints as this one should."""
        raise NotImplementedError

    def numpy(self, *, force: bool = False) -> Any:
        return self.plain().numpy(force=force)

    def tolist(self) -> Any:
        return self.plain().tolist()

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return repr(self.plain())

    def __format__(self, spec: str) -> str:
        return format(self.plain(), spec)

    def apply_(self, function: Any) -> Tensor:
        return self.copy_(self.plain().clone().apply_(function))

    def set_(self, *args: Any, **kwargs: Any) -> Any:
        """Setting it to itself changes nothing. A parametrization does that, as LoRA on experts does in each call."""
        return self if len(args) == 1 and args[0] is self and not kwargs else super().set_(*args, **kwargs)
