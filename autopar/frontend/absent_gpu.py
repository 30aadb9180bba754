"""What `torch.cuda` tells a model that is planned for a GPU on a machine without one."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from autopar.frontend.callers import Function, replaced
from autopar.frontend.origin import is_script

_ANSWERS = {
    "is_bf16_supported": True,
    "get_device_capability": (9, 0),
    "current_device": 0,
    "synchronize": None,
}


@contextlib.contextmanager
def as_if_present() -> Iterator[None]:
    functions = [Function(name, None, ((vars(torch.cuda), name),)) for name in _ANSWERS]
    available = Function("is_available", None, ((vars(torch.cuda), "is_available"),))
    packed = Function("PackedSequence", None, ((PackedSequence, "__new__"),))
    with replaced(functions, _answer), replaced([available], _is_available), replaced([packed], _packed):
        yield


def _answer(function: Function, _original: Any, _args: Any, _kwargs: Any) -> Any:
    return _ANSWERS[function.name]


def _is_available(_function: Function, original: Any, _args: Any, _kwargs: Any) -> bool:
    """For the script and for autocast. A library may keep the answer, and torch would go on to use the GPU."""
    caller = sys._getframe(2)
    return is_script(caller.f_code.co_filename) or caller.f_globals is vars(torch.cuda.amp.common) or original()


def _packed(_function: Function, original: Any, args: Any, kwargs: Any) -> PackedSequence:
    """The examples do not say which of them would lie on the host, as the sizes of a packed batch must."""
    if len(args) > 2 and isinstance(args[2], torch.Tensor):
        args = (*args[:2], args[2].cpu(), *args[3:])
    return original(*args, **kwargs)  # type: ignore[no-any-return]
