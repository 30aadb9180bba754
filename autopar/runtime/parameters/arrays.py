"""What `numpy()` gives for a sharded tensor, which has no memory to share with an array."""

import functools
import weakref
import zlib
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from autopar import _torch
from autopar.errors import UsageError

_WRITING = (np.copyto, np.put, np.put_along_axis, np.putmask, np.place, np.fill_diagonal)
"""The functions that write to their first argument."""


def _writing(method: Callable[..., Any]) -> Any:
    return lambda self, *args, **kwargs: self._write(lambda own: method(own, *args, **kwargs))


class Mirror:
    """The memory of all the arrays of one sharded tensor, or of one view of it.

    While the script holds any, it gets the tensor's values after each optimizer's step, and at the next call after any
    other change. Torch can write to it past NumPy, through `from_numpy`. That is found afterwards, and raises.
    """

    def __init__(self, view: Callable[[Any], Tensor]) -> None:
        """`view` makes the tensor from its share, which holds this."""
        self.view = view
        self.history = 0
        """The share's, when it last gave its values."""
        self._memory: Tensor | None = None
        self._array: Callable[[], np.ndarray[Any, Any] | None] = lambda: None
        self._checksum, self._is_overwritten = 0, False

    @property
    def is_held(self) -> bool:
        return self._memory is not None

    def refreshed(self, values: Tensor, history: int) -> np.ndarray[Any, Any]:
        """The array of which all others are views, with these values."""
        self.check()
        if (array := self._array()) is None:
            self._memory = torch.empty(values.shape, dtype=values.dtype, device="cpu")
            self._array = weakref.ref(array := self._memory.numpy(), self._release)
        torch.from_numpy(array).copy_(values)
        self.history, self._checksum = history, zlib.crc32(array.data)
        return array

    def check(self) -> None:
        """Raise, once, if something has written to it and not to the tensor."""
        self._compare()
        if self._is_overwritten:
            self._is_overwritten = False
            raise UsageError(
                "the script has written to the NumPy array of a sharded tensor through `torch.from_numpy` or the like,"
                " which does not reach the shards. Write to the tensor's `.data`, or to a copy of the array."
            )

    def write(self, tensor: Any, write: Callable[[], Any]) -> Any:
        """Have `write` change the tensor's present values here, and pass that on."""
        array = self.refreshed(tensor, tensor.share.identity.history)
        result = write()
        self._checksum = zlib.crc32(array.data)
        tensor.copy_(torch.from_numpy(array))
        return result

    def _compare(self) -> None:
        if self._memory is not None:
            with _torch.without_dispatch_modes(), _torch.without_function_modes():
                old, self._checksum = self._checksum, zlib.crc32(self._memory.numpy().data)
            self._is_overwritten |= self._checksum != old

    def _release(self, _array: object) -> None:
        self._compare()
        self._memory = None


class Array(np.ndarray[Any, Any]):
    """A tensor's `Mirror`, or a view of that. A write to it is made to the tensor's present values, and goes back.

    To NumPy it is read-only, so that a write by any other way raises.
    """

    _origin: tuple[Tensor, Mirror, np.ndarray[Any, Any]] | None = None
    """The tensor, its mirror, and all of that."""

    @classmethod
    def of(cls, tensor: Any, mirror: Mirror, values: Tensor) -> Self:
        array = (whole := mirror.refreshed(values, tensor.share.identity.history)).view(cls)
        array._origin, array.flags.writeable = (tensor, mirror, whole), False
        return array

    def __array_finalize__(self, other: Any) -> None:
        if (origin := getattr(other, "_origin", None)) and np.may_share_memory(np.asarray(self), origin[2]):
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
        own.flags.writeable = True
        return self._origin[1].write(self._origin[0], lambda: write(own))


def _plain(x: Any) -> Any:
    return np.asarray(x) if isinstance(x, Array) else x
