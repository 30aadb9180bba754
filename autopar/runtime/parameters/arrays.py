"""What `numpy()` gives for a sharded tensor, which has no memory to share with an array."""

import functools
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

_WRITING = (np.copyto, np.put, np.put_along_axis, np.putmask, np.place, np.fill_diagonal)
"""The functions that write to their first argument."""


def _writing(method: Callable[..., Any]) -> Any:
    return lambda self, *args, **kwargs: self._write(lambda own: method(own, *args, **kwargs))


class Array(np.ndarray[Any, Any]):
    """A copy of a tensor, or a view of that. A write to it is made to the tensor's present values, and goes back.

    To NumPy it is read-only, so that a write by any other way raises.
    """

    _origin: tuple[Tensor, np.ndarray[Any, Any]] | None = None
    """The tensor, and all of the copy."""

    @classmethod
    def of(cls, values: np.ndarray[Any, Any], tensor: Tensor) -> Self:
        array = values.view(cls)
        array._origin, array.flags.writeable = (tensor, values), False
        return array

    def __array_finalize__(self, other: Any) -> None:
        if (origin := getattr(other, "_origin", None)) and np.may_share_memory(np.asarray(self), origin[1]):
            self._origin = origin

    __setitem__ = _writing(np.ndarray.__setitem__)
    fill, sort = _writing(np.ndarray.fill), _writing(np.ndarray.sort)

    def __array_ufunc__(self, ufunc: Any, method: Any, *inputs: Any, out: Any = (), **kwargs: Any) -> Any:
        call = functools.partial(getattr(ufunc, method), **kwargs)
        if len(out) == 1 and isinstance(out[0], Array):
            out[0]._write(lambda own: call(*map(_plain, inputs), out=own))
            return out[0]
        return call(*map(_plain, inputs), **{"out": tuple(map(_plain, out))} if out else {})

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function in _WRITING and args and args[0] is self:
            return self._write(lambda own: function(own, *map(_plain, args[1:]), **kwargs))
        return super().__array_function__(function, types, args, kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.array(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def _write(self, write: Callable[[Any], Any]) -> Any:
        own = np.asarray(self)
        if self._origin is None:
            return write(own)
        tensor, values = self._origin[0], torch.from_numpy(self._origin[1])
        values.copy_(tensor)
        own.flags.writeable = True
        result = write(own)
        tensor.copy_(values)
        return result


def _plain(x: Any) -> Any:
    return np.asarray(x) if isinstance(x, Array) else x
