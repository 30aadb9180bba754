"""The mode of autopar's fake tensors, which remembers what each operator returns.

Torch's own cache is off. It covers only aten, a hit there takes a third of a millisecond, and with symbols it costs
more than it saves. The planner has tens of thousands of operators recorded, nearly all of them seen before.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._mode_utils import no_dispatch

from autopar._torch.fakes import FakeMaker, without_function_modes

_CPU, _META = torch.device("cpu"), torch.device("meta")
PLAIN = {int, float, bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format}
_REAL = (Tensor, torch.nn.Parameter)
_VIEWS = (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)
_MOST_ENTRIES = 2**16


class Result(NamedTuple):
    """A tensor that an operator returns."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    storage: int
    """Its number among the storages of the operands, and then of the results."""
    nbytes: int
    operand: int | None
    """The operand that it is, as the result of an operator that works in place is."""


class _Uncachable(Exception):
    pass


_RESULTS: dict[Hashable, Any] = {}
"""By operator and arguments: the result, with a `Result` in place of each tensor."""
_USED = contextvars.ContextVar[dict[Hashable, Any] | None]("used", default=None)


@contextlib.contextmanager
def remembering(known: Mapping[Hashable, Any]) -> Iterator[Mapping[Hashable, Any]]:
    """Add to the results that are remembered. Gives a table of the same kind, of those that are needed meanwhile."""
    _RESULTS.update(known)
    used: dict[Hashable, Any] = {}
    token = _USED.set(used)
    try:
        yield used
    finally:
        _USED.reset(token)


class Fakes(FakeTensorMode):
    """An operator's result is remembered if all its tensors are plain fakes of fixed sizes."""

    def __init__(self, shapes: ShapeEnv | None) -> None:
        super().__init__(allow_non_fake_inputs=True, shape_env=shapes, static_shapes=True)
        self.cache_enabled = False

    @functools.cached_property
    def avoid_device_init(self) -> bool:  # type: ignore[override]
        """Torch asks at each operator. Once Lightning or Accelerate is imported, each answer loads NVML."""
        return super().avoid_device_init

    def dispatch(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if args and type(args[0]) in _REAL and isinstance(op, OpOverload) and op._schema.is_mutable:
            args = (self.from_tensor(args[0]), *args[1:])  # torch would run `count.add_(1)` on the real tensor
        compute = functools.partial(super().dispatch, op, types, args, kwargs := kwargs or {})
        if self.shape_env:
            return compute()
        with without_function_modes():
            return _remembered(op, args, kwargs, compute, self)


def call_on_fakes(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """`op(*args, **kwargs)`, under a fake mode. A result that is remembered is spared the way through torch."""
    return _remembered(op, args, kwargs, lambda: op(*args, **kwargs))


def _remembered(
    op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], compute: Callable[[], Any], mode: Fakes | None = None
) -> Any:
    """`compute()` gives the call's result. It is a fake of the operands' mode, or if there are none, of `mode`."""
    operands: list[Any] = []
    if torch.is_inference_mode_enabled() or not _depends_only_on_arguments(op):
        return compute()
    try:
        key = op, _key(args, operands), *kwargs, _key(list(kwargs.values()), operands), torch.get_default_dtype()
    except _Uncachable:
        key = ()
    if not key or (mode := operands[0].fake_mode if operands else mode) is None:
        return compute()
    storages = [x.untyped_storage() for x in operands]
    key += tuple(map(storages.index, storages))
    if (known := _RESULTS.get(key)) is not None:
        _note_use(key, known)
        with no_dispatch():
            return _rebuilt(known, operands, storages, FakeMaker.of(mode))
    result = _view(*args) if op in _VIEWS and min(args[1], default=0) > 1 else compute()
    if len(_RESULTS) >= _MOST_ENTRIES:
        _RESULTS.clear()
    with contextlib.suppress(_Uncachable):
        _RESULTS[key] = known = _described(result, operands, storages)
        _note_use(key, known)
    return result


def _note_use(key: tuple[Any, ...], result: Any) -> None:
    """Not of a convolution, whose strides follow from the library that this process would choose for it."""
    if (used := _USED.get()) is not None and "conv" not in key[0].__name__:
        used[key] = result


@functools.cache
def _depends_only_on_arguments(op: Any) -> bool:
    """A script's own operators may read anything, and some of aten's change their operand's shape."""
    if not isinstance(op, OpOverload) or op.namespace not in ("aten", "autopar", "autopar_kernels", "_c10d_functional"):
        return False
    return torch.Tag.inplace_view not in op.tags and not any(argument.is_out for argument in op._schema.arguments)


def _view(x: Tensor, shape: Sequence[int]) -> Tensor:
    """A fake's `view` is worked out in Python, in milliseconds. Without dims of size 1, C++ gives the same strides."""
    with no_dispatch():
        meta = _meta(x.untyped_storage(), x.storage_offset(), x.shape, x.stride(), x.dtype)
        return _fake(meta.view(shape), like=x)


def _meta(storage: Any, offset: Any, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided((0,), (1,), dtype=dtype, device=_META).set_(storage, offset, shape, strides)


def _fake(meta: Tensor, like: Any) -> Tensor:
    return FakeMaker.of(like.fake_mode).over(meta)


def detached(x: Tensor) -> Tensor:
    """Another fake with the sizes and the storage of a plain one."""
    with no_dispatch():
        return _fake(_meta(x.untyped_storage(), x.storage_offset(), x.shape, x.stride(), x.dtype), like=x)


def is_plain_fake(x: Any) -> bool:
    """Whether its sizes, strides, dtype and storage say all about it."""
    if type(x) is not FakeTensor or x.fake_mode.shape_env is not None or x.constant is not None:
        return False
    return x.fake_device == _CPU and FakeMaker.of(x.fake_mode).could_make(x) and not x.dtype.is_complex


def _key(item: Any, operands: list[Tensor]) -> tuple[Any, ...]:
    """All of an argument that an operator's result can depend on. It adds the tensors to `operands`."""
    if type(item) in PLAIN:
        return type(item), item
    if isinstance(item, list | tuple):
        return tuple([_key(each, operands) for each in item])
    if not is_plain_fake(item):
        raise _Uncachable
    operands.append(item)
    return item.shape, item.stride(), item.storage_offset(), item.dtype


def _described(result: Any, operands: list[Tensor], storages: list[Any]) -> Any:
    """The result without its tensors. It adds their new storages to `storages`."""
    if result is None:
        return None
    if type(result) in (list, tuple):
        return type(result)(_described(each, operands, storages) for each in result)
    if not is_plain_fake(result):
        raise _Uncachable
    if (storage := result.untyped_storage()) not in storages:
        storages.append(storage)
    operand = next((index for index, x in enumerate(operands) if x is result), None)
    layout = tuple(result.shape), result.stride(), result.storage_offset(), result.dtype
    return Result(*layout, storages.index(storage), storage.nbytes(), operand)


def _rebuilt(result: Any, operands: list[Tensor], storages: list[Any], maker: FakeMaker) -> Any:
    """The inverse of `_described`."""
    if not isinstance(result, Result):
        return result and type(result)(_rebuilt(each, operands, storages, maker) for each in result)
    if result.operand is not None:
        return operands[result.operand]
    if result.storage == len(storages):
        storages.append(torch.UntypedStorage(result.nbytes, device=_META))
    return maker.over(_meta(storages[result.storage], result.offset, result.shape, result.strides, result.dtype))
