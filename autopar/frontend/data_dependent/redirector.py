"""The torch function mode under which a plain function runs."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from autopar import _torch
from autopar.errors import CaptureError
from autopar.frontend import surface
from autopar.frontend.callers import MODEL, Function
from autopar.frontend.devices import Devices, Showing
from autopar.frontend.hints import Escape
from autopar.frontend.lowerings.autocast import Autocast, map_tensors
from autopar.frontend.mixing import call_mixed
from autopar.frontend.patched import past_patches
from autopar.frontend.successors import latest
from autopar.ir.graph import leaves

_NORMS = {
    **dict.fromkeys((F.batch_norm, F.instance_norm, torch.batch_norm_update_stats), 1),
    **dict.fromkeys((torch.batch_norm, torch.instance_norm, torch.native_batch_norm, torch.cudnn_batch_norm), 3),
    **dict.fromkeys((torch.batch_norm_gather_stats, torch.batch_norm_gather_stats_with_counts), 3),
}
"""These write to their running statistics, which start at this position, without saying so."""
_WRITES = re.compile(r"(?!requires_grad_|detach_).*[^_]_|__setitem__|__i(?!n[td]|ter|nv)\w+__")


class Missing(BaseException):
    """The function has read one of the model's tensors that it was not given."""

    def __init__(self, place: int) -> None:
        self.place = place


class _SideDoors:
    """Aliases of the operands through which a write does not count in their versions: `.data`, and NumPy arrays."""

    def __init__(self, storages: set[int]) -> None:
        self._storages = storages
        self._tensors: list[tuple[Tensor, int]] = []
        self._arrays: list[tuple[int, np.ndarray, bytes]] = []

    def see(self, name: str, x: Tensor, result: Any) -> None:
        """After a torch function whose first argument was `x`."""
        if name == "data" and isinstance(result, Tensor) and result.layout == torch.strided:
            if _torch.storage_id(result) in self._storages:
                self._tensors.append((result, _torch.version(result)))
        elif isinstance(result, np.ndarray) and (storage := _torch.storage_id(x)) in self._storages:
            self._arrays.append((storage, result, result.tobytes()))

    def written(self) -> set[int]:
        """The storages that have been written to through them."""
        found = {_torch.storage_id(x) for x, version in self._tensors if _torch.version(x) != version}
        return found | {storage for storage, array, before in self._arrays if array.tobytes() != before}

    def undo(self, storages: set[int]) -> None:
        """What the arrays have done to these."""
        for storage, array, before in reversed(self._arrays):
            if storage in storages:
                array[...] = np.frombuffer(before, array.dtype).reshape(array.shape)


class Redirector(Showing):
    """Gives the function its operands for the model's tensors, also where it reaches them by a side path."""

    def __init__(
        self,
        function: Function,
        devices: Devices,
        autocast: Autocast,
        places: Mapping[int, int],
        given: Sequence[Tensor],
        own: Mapping[int, Tensor],
        read_only: Sequence[bool],
        see: Callable[[torch.Generator], None],
    ) -> None:
        """`places` are those of the state's tensors, by id. Of the `given` operands, the `own` stand for those."""
        super().__init__(devices, autocast)
        self._function, self._places, self._own, self._see = function, places, own, see
        self._given = set(map(id, given))
        self.storages = list(map(_torch.storage_id, given))
        self._read_only = {_torch.storage_id(x) for x in compress(given, read_only) if x.numel()}
        self.has_hooks, self._side_doors = False, _SideDoors(set(self.storages))
        self.hooks: list[Any] = []

    def unseen_writes(self) -> set[int]:
        """Afterwards: the storages that it has written to, though their versions do not say so."""
        if not self._read_only.isdisjoint(written := self._side_doors.written()):
            self._side_doors.undo(self._read_only)
            raise CaptureError(f"{self._function.name} changes a parameter through NumPy")
        return written

    @past_patches
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__:
            with self:
                return surface.deep_copy(*args)
        surface.check_call(func, args, self._is_given)
        self._check_autograd(func, args, kwargs or {})
        self.has_hooks |= func is Tensor.register_hook or surface.name_of(func) == "grad_fn"
        if func is Tensor.register_hook:
            self.hooks.append(args[1])
        result = self._call(func, args, kwargs or {})
        surface.check_result(func, args, result)
        return result

    def _is_given(self, x: Tensor) -> bool:
        return id(x) in self._given or id(latest(x)) in self._places

    def _check_autograd(self, func: Any, args: Any, kwargs: Any) -> None:
        """The operands are copies, with no history."""
        if func is torch.autograd.grad and self._function is not MODEL and any(map(self._is_given, args[1])):
            raise Escape("it differentiates inside a function that cannot be traced")
        if (kwargs.get("sparse") or kwargs.get("sparse_grad")) and torch.is_grad_enabled():
            raise Escape("it has a sparse gradient inside a function that cannot be traced")
        is_flag = func is Tensor.requires_grad_ or surface.is_assignment(func)
        if not (is_flag and self._is_given(args[0])):
            return
        if surface.name_of(func) == "data":
            raise Escape("it assigns to `.data` inside a function that cannot be traced")
        is_state = id(latest(args[0])) in self._places or any(args[0] is x for x in self._own.values())
        if is_state and args[0].requires_grad != (*args[1:], *kwargs.values(), True)[0]:
            raise Escape("it freezes or unfreezes a parameter inside a function that cannot be traced")

    def _call(self, func: Any, args: Any, kwargs: Any) -> Any:
        name = getattr(func, "__name__", "")

        def operand(x: Tensor) -> Tensor:
            if (place := self._places.get(id(latest(x)))) is None or place in self._own:
                return x if place is None else self._own[place]
            is_fact = name in ("__get__", "device.default") or surface.reads_no_values(name)
            if is_fact and not isinstance(func(*args, **kwargs), Tensor):
                return x  # autograd asks for some from C++, where an exception would abort the process
            raise Missing(place)

        args, kwargs = map_tensors((args, kwargs), operand)
        for x in _targets(name, args, kwargs):  # the call will start again, and must not do it twice
            if isinstance(x, Tensor) and x.layout == torch.strided and _torch.storage_id(x) in self._read_only:
                raise CaptureError(f"{self._function.name} changes a parameter in place")
        if func in _NORMS:
            found = [*args[_NORMS[func] : _NORMS[func] + 2], kwargs.get("running_mean"), kwargs.get("running_var")]
            torch.autograd.graph.increment_version([x for x in found if x is not None])
        if (generator := kwargs.get("generator")) is not None:
            self._see(generator)
        result = self.devices.call(self._computed, func, args, kwargs)
        if args and isinstance(args[0], Tensor):
            self._side_doors.see(surface.name_of(func), args[0], result)
        return result

    def _computed(self, func: Any, args: Any, kwargs: Any) -> Any:
        return self.autocast.call(func, args, kwargs, call_mixed)


def _targets(name: str, args: Any, kwargs: dict[str, Any]) -> Sequence[Any]:
    """What a torch function is about to write to."""
    if _is_in_place(name) or kwargs.get("inplace"):
        return leaves(args[:1] or tuple(kwargs.values())[:1])
    if kwargs.get("max_norm") is not None:
        return tuple(args)
    return leaves(kwargs["out"]) if "out" in kwargs else ()


@functools.cache
def _is_in_place(name: str) -> bool:
    return _WRITES.fullmatch(name.partition(".")[0]) is not None
