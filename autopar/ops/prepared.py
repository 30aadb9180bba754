"""What is worked out from marks and flags, shared by all layers of one step, forward and backward."""

import contextlib
import contextvars
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import Tensor

T = TypeVar("T")

MAX_KEPT = 32


@dataclass(frozen=True)
class Prepared:
    """The cache of one step. It is in force inside `shared()`."""

    may_wait: bool = True
    """Whether the host may wait for the GPU, to read marks and flags."""
    has_fixed_sizes: bool = False
    """Whether the program serves one shape alone, so that each call's sizes come again."""
    found: dict[Hashable, tuple[Any, ...]] = field(default_factory=dict)
    by_value: dict[Hashable, Any] = field(default_factory=dict)
    foreseen: Mapping[int, Tensor] = field(default_factory=dict)
    """By slot. This and the next two are for ops/mirrors.py."""
    mirrors: dict[Hashable, Tensor] = field(default_factory=dict)
    """By the storage that they mirror."""
    unfetched: dict[Hashable, Tensor] = field(default_factory=dict)

    @contextlib.contextmanager
    def shared(self) -> Iterator[None]:
        token = _CURRENT.set(self)
        try:
            yield
        finally:
            _CURRENT.reset(token)


_CURRENT: contextvars.ContextVar[Prepared | None] = contextvars.ContextVar("prepared", default=None)


def current() -> Prepared | None:
    return _CURRENT.get()


def by_value(prepare: Callable[..., T], *args: Hashable) -> T:
    """`prepare` of these arguments, once in a step."""
    if (prepared := _CURRENT.get()) is None:
        return prepare(*args)
    if (key := (prepare, *args)) not in prepared.by_value:
        prepared.by_value[key] = prepare(*args)
    return prepared.by_value[key]  # type: ignore[no-any-return]


def may_wait() -> bool:
    return (prepared := _CURRENT.get()) is None or prepared.may_wait


def has_fixed_sizes() -> bool:
    return (prepared := _CURRENT.get()) is not None and prepared.has_fixed_sizes


def once(prepare: Callable[..., T], *args: Hashable) -> T:
    """`prepare` of these arguments. Tensors are told apart by address, so they are kept alive along with the result."""
    if (prepared := _CURRENT.get()) is None:
        return prepare(*args)
    key = (prepare, *[(x.data_ptr(), x.shape, x.stride()) if isinstance(x, Tensor) else x for x in args])
    if key not in prepared.found:
        if len(prepared.found) >= MAX_KEPT:
            del prepared.found[next(iter(prepared.found))]
        prepared.found[key] = prepare(*args), args
    return prepared.found[key][0]  # type: ignore[no-any-return]
