"""Copies between a GPU and the host, which a trace on CPU fakes would take to do nothing.

self.log.append(hidden.detach().cpu())        x = x.to(self.device)
hidden.relu_()                                x /= 255
"""

from typing import Any

import torch
from torch import Tensor

from autopar import _torch
from autopar.frontend import surface
from autopar.frontend.callers import running
from autopar.ir.graph import leaves

_INDEXING = frozenset(("__getitem__", "__setitem__", "copy_", "to", "type_as", "view_as", "reshape_as", "expand_as"))
"""Their other operands may lie on another device than the first."""


class Transfers:
    """Those of one trace for a GPU. The program computes all on the GPU, and its results go where they would be."""

    def __init__(self) -> None:
        self.fetched: set[int] = set()
        """The storages that would lie on the host, as they come from `.cpu()`."""
        self.sent: set[int] = set()
        """Of the others, those that the model has asked to be on the GPU. The trace takes them to be there already."""

    def see(self, func: Any, args: Any, kwargs: Any, result: Any) -> Any:
        """Returns a torch function's `result`, or a copy where it would be one."""
        name = surface.name_of(func)
        if name in ("cpu", "cuda", "to", "type_as") and _has_storage(result):
            given = [*args[1:], *kwargs.values()]
            if name == "cpu" or any(map(_is_literally_cpu, given)):
                result = result.clone() if result is args[0] and not self.is_fetched(result) else result
                self.fetched.add(_torch.storage_id(result))
                return result
            if name == "cuda" or any(map(self._may_mean_gpu, given)):
                if result is args[0] and self.is_fetched(result):
                    return result.clone()
                self.sent.add(_torch.storage_id(result))
                return result
        if self.fetched and kwargs.get("device") is None:
            operands = [x for x in leaves(args[:1] if name in _INDEXING else (args, kwargs)) if isinstance(x, Tensor)]
            deciding = [x for x in operands if x.ndim]  # a scalar on the host mixes with anything
            if any(map(self.is_fetched, deciding)) or (operands and all(map(self.is_fetched, operands))):
                self.fetched.update(_torch.storage_id(x) for x in leaves(result) if _has_storage(x))
        return result

    def is_fetched(self, x: Tensor) -> bool:
        return _has_storage(x) and _torch.storage_id(x) in self.fetched

    def _may_mean_gpu(self, item: Any) -> bool:
        return not self.is_fetched(item) if isinstance(item, Tensor) else isinstance(item, str | torch.device)


def _has_storage(item: Any) -> bool:
    return isinstance(item, _torch.FakeTensor) and item.layout == torch.strided


def _is_literally_cpu(item: Any) -> bool:
    """A fake's `device.type` is "cpu" too, and means the GPU."""
    is_cpu = isinstance(item, str) and item == "cpu"
    return is_cpu and any(item is constant for frame in running()[:1] for constant in frame.f_code.co_consts)
