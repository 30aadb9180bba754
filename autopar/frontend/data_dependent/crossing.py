"""The objects that go to a plain function and come back. It runs long after the trace has made its arguments.

What the model held before the call is passed itself. What the forward pass has made is copied as it is at that point,
with its tensors as operands. That includes closures, bound methods and modules: in `solve(lambda z: layer(z) + u)`,
`layer` moves on with its loop, and `u` is an activation.
"""

import contextlib
import gc
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, NoneType
from typing import Any, NoReturn

from torch import Tensor, nn

from autopar.errors import CaptureError
from autopar.frontend.callers import Replacement
from autopar.frontend.origin import is_users
from autopar.frontend.python_state.reads import Reader
from autopar.frontend.python_state.state import State
from autopar.frontend.structure import Identity, Parts, Splitter, lost_in_a_copy


class Copier(Splitter):
    """It copies functions and modules too, and nothing that `is_old`."""

    def __init__(self, is_old: Callable[[Any], bool]) -> None:
        super().__init__()
        self._is_old = is_old

    def persistent_id(self, item: Any) -> int | None:
        if type(item) is Withheld:
            return self.refer((Identity(item), item.uses))
        if isinstance(item, Identity | CodeType):
            return self.refer(item)
        if isinstance(item, Replacement):
            return self.refer(item.__wrapped__)
        if isinstance(item, nn.Module | FunctionType):
            return self.refer(item) if self._is_old(item) else None
        if isinstance(item, MethodType):
            return None
        is_old = not isinstance(item, Tensor) and self._is_old(item)
        return self.refer(Identity(item)) if is_old else super().persistent_id(item)

    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, MethodType):
            return MethodType, (item.__func__, item.__self__)
        if isinstance(item, FunctionType):
            parts = item.__code__, Identity(item.__globals__), item.__name__, item.__defaults__, item.__closure__
            return FunctionType, parts, (vars(item), {"__kwdefaults__": item.__kwdefaults__})
        if isinstance(item, CellType):
            try:
                return CellType, (), (None, {"cell_contents": item.cell_contents})
            except ValueError:  # its variable has no value yet
                return CellType, ()
        return super().reducer_override(item)


class Ages:
    """Tells what one trace has made from what the model held `before` it."""

    def __init__(self, before: State, reader: Reader) -> None:
        self._before, self._reader = before, reader
        self._modules: dict[int, nn.Module] = {}

    @contextlib.contextmanager
    def seeing_modules(self) -> Iterator[None]:
        """Around the forward pass."""

        def spy(original: Callable[..., None]) -> Callable[..., None]:
            return lambda module, /, *args, **kwargs: original(
                self._modules.setdefault(id(module), module), *args, **kwargs
            )

        with contextlib.ExitStack() as stack:
            for name in ("__init__", "__setstate__"):
                stack.callback(setattr, nn.Module, name, original := vars(nn.Module)[name])
                setattr(nn.Module, name, spy(original))
            yield

    def taken_apart(self, item: Any) -> Parts:
        return Copier(self._is_old).parts_of(item)

    def _is_old(self, item: Any) -> bool:
        if isinstance(item, nn.Module):
            return id(item) not in self._modules
        if isinstance(item, type) and self._has_defined(item.__qualname__):  # its methods may use local variables
            raise CaptureError(f"the forward pass defines the class {item.__name__}, which cannot be copied")
        if not isinstance(item, FunctionType) or self._before.holds(item):
            return self._before.holds(item)
        if is_users(item.__code__.co_filename):
            return not self._has_defined(item.__code__.co_qualname)
        if not (item.__closure__ or item.__defaults__ or item.__kwdefaults__):
            return True
        if "<locals>" in item.__qualname__:  # torch's wrappers take the name of what they wrap
            return False
        wrapped = vars(item).get("__wrapped__")
        owner = wrapped.__self__ if isinstance(wrapped, MethodType) else wrapped
        return isinstance(owner, NoneType | BuiltinFunctionType | type) or self._is_old(owner)

    def _has_defined(self, name: str) -> bool:
        """Whether the function around the definition of this name has run."""
        around, is_local, _ = name.rpartition(".<locals>.")
        return bool(is_local) and any(code.co_qualname == around for code in self._reader.reads(()).codes)


class Withheld:
    """Stands where the forward pass has stored something that a plain function is not given. Any use raises.

    The function may catch that, or only ask for the class. So a use also counts as a change to its arguments.
    """

    def __init__(self, name: str) -> None:
        self._name, self.uses = name, 0

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        self.uses += 1
        return Withheld

    def _refuse(self, *_: Any) -> NoReturn:
        self.uses += 1
        raise CaptureError(f"a function that cannot be traced uses {self._name}, which the forward pass has set")

    __getattr__ = __bool__ = __call__ = __getitem__ = __eq__ = _refuse
    __hash__ = object.__hash__


def are_alike(old: Parts, new: Parts) -> bool:
    return old.template == new.template and list(map(id, old.tensors)) == list(map(id, new.tensors))


def containers_of(functions: Iterable[Any]) -> set[int]:
    """The ids of the dicts, lists and sets that these close over, or are bound to."""
    stack, seen = list(functions), {}
    while stack:
        if id(item := stack.pop()) not in seen:
            seen[id(item)] = item
            if type(item) in (FunctionType, MethodType, BuiltinFunctionType, CellType, partial, tuple):
                stack += gc.get_referents(item)
    return {key for key, item in seen.items() if isinstance(item, dict | list | set)}


def check_copies(copied: Iterable[Any]) -> None:
    for item in copied:
        for name in sorted(lost_in_a_copy(item)):
            raise CaptureError(f"a copy of a {type(item).__name__} would lack `{name}`")
