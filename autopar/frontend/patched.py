"""Functions of torch's that the script has replaced, as in `F.softmax = recording(F.softmax)`.

Torch hands a function to the modes by its name. So when a patch calls the original, a mode gets the patch again.
"""

import functools
import sys
from collections.abc import Callable
from types import FrameType, FunctionType, MethodType
from typing import Any, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import handle_torch_function

from autopar.frontend.origin import is_users

T = TypeVar("T", bound=Callable[..., Any])

_OWNERS = (F, Tensor, torch.functional, nn.init)
_FUNCTIONS = {x.__code__: x for owner in _OWNERS for x in vars(owner).values() if type(x) is FunctionType}
"""A frame does not tell which function it runs. This lacks those that were patched before autopar was imported."""
_UNPATCHED = frozenset(("builtins", "typing", "torch", "autopar"))
"""The packages of the callable objects, other than functions, that torch itself has."""


def calls_a_patch(function: Any) -> bool:
    """Whether it is written in Python and names a patch, as `F.relu` names `torch.relu`."""
    if type(function) is not FunctionType:
        return False
    tables = function.__globals__, vars(torch), vars(Tensor)
    return any(_is_patch(table[name]) for name in function.__code__.co_names for table in tables if name in table)


def past_patches(method: T) -> T:
    """For a `__torch_function__`. It gets the function that was called, which meanwhile has its name back."""

    @functools.wraps(method)
    def handle(mode: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        found = _is_patch(func) and _original(func, sys._getframe(1))
        if not found:
            return method(mode, func, types, args, kwargs)
        owner, name, original = found
        setattr(owner, name, original)
        try:
            return method(mode, original, types, args, kwargs)
        finally:
            setattr(owner, name, func)

    return cast(T, handle)


def _is_patch(item: Any) -> bool:
    if (kind := type(item)) is FunctionType:
        return is_users(item.__code__.co_filename)
    is_foreign = kind is MethodType or str(kind.__module__).partition(".")[0] not in _UNPATCHED
    return is_foreign and callable(item) and not isinstance(item, type)


def _original(patch: Any, caller: FrameType) -> tuple[Any, str, Any] | None:
    """Where a patch lies, and what it has called. None for a function that hands itself to the modes."""
    homes = [(owner, name) for owner in _OWNERS for name, item in vars(owner).items() if item is patch]
    frame = caller.f_back if caller.f_code is handle_torch_function.__code__ else None
    for owner, name in homes:
        if frame and not is_users(frame.f_code.co_filename):
            return owner, name, _FUNCTIONS.get(frame.f_code) or FunctionType(frame.f_code, frame.f_globals)
        if not frame and owner is Tensor and hasattr(Tensor.__base__, name):
            return owner, name, getattr(Tensor.__base__, name)
    return None
