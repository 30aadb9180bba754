"""The stacks of dispatch modes and of torch function modes."""

import types
from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext, _device_constructors
from torch.utils._python_dispatch import _pop_mode_temporarily as without_innermost_mode

__all__ = [
    "default_device",
    "function_modes",
    "is_constructor",
    "is_recording",
    "maker_of",
    "without_innermost_mode",
    "without_overrides",
]


def function_modes() -> list[TorchFunctionMode]:
    """Those that the next torch function would come to, innermost first."""
    count = torch._C._len_torch_function_stack() if torch._C._is_torch_function_mode_enabled() else 0
    return list(map(torch._C._get_function_stack_at, reversed(range(count))))


def default_device() -> torch.device | None:
    """That of `torch.set_default_device`, or of a `with torch.device(...)`."""
    return next((mode.device for mode in function_modes() if isinstance(mode, DeviceContext)), None)


def is_constructor(function: Any) -> bool:
    """Whether it makes a tensor on the default device, as `torch.arange` does."""
    return function in _device_constructors()


def is_recording() -> bool:
    """Whether a trace is running, and is not inside one of its operators."""
    return get_proxy_mode() is not None


def maker_of(x: torch.Tensor) -> Any:
    """The operator that has made a tensor of the running trace. None for any other tensor."""
    slot = get_proxy_slot(x, mode.tracer, None) if (mode := get_proxy_mode()) else None
    return None if slot is None else slot.proxy.node.target


def without_overrides(function: Any) -> Callable[..., Any]:
    """One of torch's Python functions, so that it does not hand itself to the modes, and its own calls do."""
    names = function.__globals__ | {"has_torch_function": lambda _: False}
    return types.FunctionType(function.__code__, names, None, function.__defaults__)
