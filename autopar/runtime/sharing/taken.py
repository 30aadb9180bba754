"""What a hook finds in `.grad` while that gradient is being averaged. None would tell it that there is no gradient."""

import functools
from typing import Any, NoReturn

import torch
from torch import Tensor

from autopar import _torch
from autopar.errors import UsageError


class Taken(Tensor):
    """It has no values, and any use of it raises."""

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> NoReturn:
        raise UsageError(
            "the script uses a parameter's `.grad` before its backward pass has ended, but this rank's own gradient has"
            " left to be averaged. It stays if the parameter has a hook from `register_post_accumulate_grad_hook`."
        )


def taken_from(parameter: Tensor) -> Taken:
    return _taken(parameter.shape, parameter.dtype, parameter.device)


@functools.cache
def _taken(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Taken:
    with _torch.clean_slate():
        return _torch.wrapper(Taken, torch.empty(shape, dtype=dtype, device="meta"), device)  # type: ignore[no-any-return]
