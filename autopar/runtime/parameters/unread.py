"""A weight that is still in its file. To a script it is the plain tensor, and `compile` reads only a rank's shard.

| What is done to it | Result |
|---|---|
| A view, a copy, a cast, a move to a device, `cat` or `stack` | Another `Unread`. |
| Any other operator that reads it | It is read whole, for that operator alone. |
| A write, or a request for its memory | It is read whole, and stays in memory. |
"""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from autopar import _torch
from autopar.errors import UsageError
from autopar.frontend.lowerings.autocast import map_tensors
from autopar.frontend.quantization import Codec
from autopar.ir.graph import leaves
from autopar.runtime.parameters.readers import InMemory, Joined, Reader, all_of
from autopar.runtime.parameters.tensors import introduce

aten = torch.ops.aten


@dataclass(eq=False)
class _Memory:
    """What the views of one `Unread` share."""

    held: Reader | Tensor


class Unread(Tensor):
    unread_memory: _Memory

    def __new__(cls, memory: _Memory, like: Tensor, device: torch.device) -> Self:
        introduce(cls)  # type: ignore[arg-type]
        tensor: Self = _torch.wrapper(cls, like, device)
        tensor.unread_memory = memory
        return tensor

    @classmethod
    def of(cls, reader: Reader, device: torch.device | str = "cpu") -> Self:
        like = torch.empty(reader.shape, dtype=reader.dtype, device="meta")
        return cls(_Memory(reader), like, torch.empty(0, device=device).device)

    @property
    def reader(self) -> Reader | None:
        """None once it is in memory."""
        return held.view(_on_meta(self)) if isinstance(held := self.unread_memory.held, Reader) else None

    @property
    def codec(self) -> Codec | None:
        return reader.codec if (reader := self.reader) else None

    def read(self, keeps: bool = False) -> Tensor:
        """The plain tensor. If it `keeps` it, that is its memory from now on."""
        with _torch.clean_slate():
            if not keeps and (reader := self.reader):
                return reader.new(all_of(self.shape), self.device)
            if isinstance(held := self.unread_memory.held, Reader):
                self.unread_memory.held = held = held.new(all_of(held.shape), self.device)
            return held.as_strided(self.shape, self.stride(), self.storage_offset())

    @classmethod
    def __torch_dispatch__(cls, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if torch.is_inference_mode_enabled() and (found := op.decompose(*args, **kwargs)) is not NotImplemented:
            return found  # such as `to`, which autograd would have taken apart
        if op is aten.set_.source_Tensor and args[0] is args[1]:  # as a parametrization does when it is registered
            return args[0]
        if (op.is_view and op not in _REINTERPRETING) or op is aten._unsafe_view.default:
            return _viewed(op, args, kwargs)
        if op in _COPIES and (copied := _copied(op, args, kwargs)) is not None:
            return copied
        return _on_values(op, args, kwargs)

    @property
    def data(self) -> Tensor:
        return _torch.data_of(self)

    @data.setter
    def data(self, new: Tensor) -> None:
        self.unread_memory = new.unread_memory if isinstance(new, Unread) else _Memory(new.detach())
        _torch.set_data(self, Unread(self.unread_memory, new, new.device))

    def before_assignment(self, target: Tensor) -> None:
        """For `target.data = self`, which takes the memory that torch sees."""
        if not isinstance(target, Unread):
            _torch.set_data(self, self.read(keeps=True))

    def data_ptr(self) -> int:
        return self.read(keeps=True).data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.read(keeps=True).untyped_storage()

    def numpy(self, *, force: bool = False) -> Any:
        return self.read(keeps=True).numpy(force=force)

    def tolist(self) -> Any:
        return self.read().tolist()

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return repr(self.plain())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin = self.detach().clone().requires_grad_(self.requires_grad)
        vars(twin).update(copy.deepcopy({name: x for name, x in vars(self).items() if name != "unread_memory"}, memo))
        return twin

    def plain(self, keeps: bool = False) -> Tensor:
        """As `read`, and a parameter if this is one."""
        values = self.read(keeps)
        return nn.Parameter(values, self.requires_grad) if isinstance(self, nn.Parameter) else values


def reader_of(x: Tensor) -> Reader:
    """The reader of a tensor's present values."""
    return (x.reader or InMemory(x.read())) if isinstance(x, Unread) else InMemory(x)


_COPIES = (aten.clone.default, aten._to_copy.default, aten.cat.default, aten.stack.default)
_REINTERPRETING = (aten.view.dtype, aten.view_as_real.default, aten.view_as_complex.default, aten._conj.default)


def _on_meta(x: Tensor) -> Tensor:
    size = x.storage_offset() + sum((n - 1) * stride for n, stride in zip(x.shape, x.stride(), strict=True)) + 1
    with _torch.clean_slate():
        return torch.empty(max(size, 0), dtype=x.dtype, device="meta").as_strided(
            x.shape, x.stride(), x.storage_offset()
        )


def _viewed(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    base = args[0]
    with torch.inference_mode(base.is_inference()):
        return map_tensors(
            op(_on_meta(base), *args[1:], **kwargs), lambda like: Unread(base.unread_memory, like, base.device)
        )


def _copied(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor | None:
    """The result of one of the `_COPIES`. None if it needs values."""
    operands = leaves(args[0])
    readers = [reader for x in operands if isinstance(x, Unread) and (reader := x.reader)]
    device = kwargs.get("device") or operands[0].device
    is_contiguous = kwargs.get("memory_format") in (None, torch.preserve_format, torch.contiguous_format)
    if len(readers) < len(operands) or not is_contiguous or kwargs.get("pin_memory"):
        return None
    if op not in (aten.cat.default, aten.stack.default):
        (reader,), dtype = readers, kwargs.get("dtype") or operands[0].dtype
        if device.type == "meta":
            return torch.empty(reader.shape, dtype=dtype, device=device)
        return Unread.of(reader.cast(dtype), device)
    like = op([_on_meta(x) for x in operands], *args[1:], **kwargs)
    dim = (args[1] if len(args) > 1 else kwargs.get("dim", 0)) % like.ndim
    if op is aten.stack.default:
        readers = [x.view(torch.empty(x.shape, device="meta").unsqueeze(dim)) for x in readers]
    pieces = [reader.cast(like.dtype) for reader in readers if len(reader.shape) == like.ndim]
    return Unread.of(Joined(pieces, dim, like), device)


def _on_values(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    named = _torch.named_arguments(op, args, kwargs)
    kept = [x for each in _torch.schema(op).arguments if each.alias_info for x in leaves(named[each.name])]
    if torch.Tag.inplace_view in op.tags and isinstance(args[0], Unread):
        raise UsageError(f"{op} cannot change a weight that has not been read yet. Assign to its `.data`.")
    values = {id(x): x.read(keeps=True) for x in kept if isinstance(x, Unread)}
    originals = {id(values[id(x)]): x for x in kept if id(x) in values}

    def read(x: Tensor) -> Tensor:
        return values[id(x)] if id(x) in values else x.read() if isinstance(x, Unread) else x

    args, kwargs = map_tensors((args, dict(kwargs)), read)
    return map_tensors(op(*args, **kwargs), lambda x: originals.get(id(x), x))
