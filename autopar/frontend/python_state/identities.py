"""Objects that a model returns or stores, and that the caller or the model holds too, such as the batch's dict.

Their template would give copies. A second template has a reference in place of each, which a call resolves.
"""

import enum
import gc
import itertools
import weakref
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, MutableMapping, Sequence
from dataclasses import dataclass, field, is_dataclass, replace
from types import FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from autopar import _torch
from autopar.errors import CaptureError, Uncompilable
from autopar.frontend.hints import Escape
from autopar.frontend.origin import is_scripts_object
from autopar.frontend.python_state.state import State
from autopar.frontend.structure import Template, split
from autopar.frontend.surface import is_ours
from autopar.frontend.watch import Change, name_in
from autopar.ir.sizes import is_symbolic

MAX_DEPTH, MAX_KEYS = 10, 6
_BY_REFERENCE = (type, enum.Enum, Tensor, nn.Module)


@dataclass(frozen=True)
class Passed:
    """One of the call's arguments, or a container inside one."""

    keys: tuple[Any, ...]
    """The argument's position, then the keys and indices that lead on. `vars` leads to an object's attributes."""

    def within(self, given: Sequence[Any]) -> Any:
        """What it is among these arguments."""
        return _at(given, self.keys)


@dataclass(frozen=True)
class Held:
    """An object that was there before the call. With `keys`, one inside it that the call has stored."""

    item: Any = field(compare=False)
    keys: tuple[Any, ...] = ()
    has_tensors: bool = False
    """In a result: whether it holds some. They are whole, where the caller may be due only its own rows."""

    def inspected(self) -> "Held":
        """With `has_tensors` set, at the end of the traced call."""
        return replace(self, has_tensors=bool(split(_at(self.item, self.keys))[1]))


def resolved(template: Template, now: Callable[[Any], Any], given: Sequence[Any]) -> Template:
    """With this call's objects for its references. `now` gives an object's counterpart, and a symbol's value."""

    def resolve(item: Any) -> Any:
        if isinstance(item, Passed):
            return item.within(given)
        return _at(now(item.item), map(now, item.keys)) if isinstance(item, Held) else now(item)

    return template.mapped(resolve)


def _at(item: Any, keys: Iterable[Any]) -> Any:
    for key in keys:
        item = vars(item) if key is vars else dict.__getitem__(item, key) if isinstance(item, dict) else item[key]
    return item


def _inside(item: Any, keys: tuple[Any, ...]) -> Iterator[tuple[int, tuple[Any, ...]]]:
    """The ids of the mutable objects at and below these keys, each with its own keys."""
    if _is_mutable(item):
        yield id(item), keys
    if len(keys) >= MAX_KEYS:
        return
    if isinstance(item, dict | list | tuple):
        for key, child in dict.items(item) if isinstance(item, dict) else enumerate(item):
            if type(key).__hash__ not in (object.__hash__, Tensor.__hash__):  # a copy of such a key finds nothing
                yield from _inside(child, (*keys, key))
        has_attributes = isinstance(item, dict) and is_scripts_object(item)
    else:
        has_attributes = _is_mutable(item)
    if has_attributes and getattr(item, "__dict__", item) is not item:
        yield from _inside(vars(item), (*keys, vars))


def passed_in(arguments: Sequence[Any]) -> dict[int, Passed]:
    """By id, references to the mutable objects in the arguments."""
    return {key: Passed(keys) for index, item in enumerate(arguments) for key, keys in _inside(item, (index,))}


def held_by(before: State, changes: Sequence[Change]) -> dict[int, Held]:
    """The same for the objects that the model held before a call, and for those that the call has stored."""
    return stored_by(changes) | {id(item): Held(item) for item in before.objects.values()}


def stored_by(changes: Sequence[Change]) -> dict[int, Held]:
    """Of those, only the ones that the call has stored."""
    found: dict[int, Held] = {}
    for change in changes:
        if isinstance(change.container, list | deque):
            entries: Iterable[tuple[Any, Any]] = enumerate(change.new, -len(change.new))
        else:
            entries = [(change.key, change.new)] if isinstance(change.container, dict) else []
        for key, item in entries:
            found |= {inner: Held(change.container, keys) for inner, keys in _inside(item, (key,))}
    return found


def check_callables(references: Sequence[Any], before: State) -> None:
    """Of those that a call returns. One that it has made would be the same object at each call."""
    for item in references:
        item = item.__self__ if isinstance(item, MethodType) else item
        has_data = isinstance(item, FunctionType) and (item.__closure__ or item.__defaults__)
        if (has_data or isinstance(item, nn.Module)) and not before.holds(item):
            raise Escape(f"it returns a {type(item).__name__} that it has made")


def check_no_fakes(kept: Sequence[Any], before: State) -> None:
    """What outlasts the trace as it is must hold none of its tensors, as a closure or a bound method may."""
    items = [x for item in kept for x in (item.references if isinstance(item, Template) else (item,))]
    if any(isinstance(x, _torch.FakeTensor) for x in _within(items, before)):
        raise Escape("it returns or stores a function or an object that holds one of the call's tensors")


def check_no_ids(kept: Sequence[Any], ids: Container[int], before: State) -> None:
    """Nor may it hold a stand-in's `id` or a weak reference to it, by which the model would know that again."""
    for item in _within(kept, before):
        target = item() if isinstance(item, weakref.ref) else None
        if (type(item) is int and item in ids) or (id(target) in ids and not isinstance(target, nn.Parameter)):
            raise Escape("it keeps the `id` of a tensor or an argument, or a weak reference to it")


def _within(items: Sequence[Any], before: State) -> Iterator[Any]:
    """These objects, and all that they hold. Those that the model had before the call do not count."""
    seen: dict[int, Any] = {}
    for _ in range(MAX_DEPTH):
        new = {id(x): x for x in items if id(x) not in seen and not before.holds(x)}
        yield from new.values()
        seen |= new
        items = [child for item in new.values() for child in _referents(item)]


def check_arrays(reached: Iterable[Any], written: Sequence[Tensor]) -> None:
    """A graph has the values that a NumPy array had before the call, so the call must not write to its memory."""
    arrays = [x for x in reached if isinstance(x, np.ndarray) and x.size]
    storages = [x.untyped_storage() for x in written if arrays and type(x) in (Tensor, nn.Parameter) and x.is_cpu]
    for array, storage in itertools.product(arrays, storages):
        if 0 <= array.ctypes.data - storage.data_ptr() < storage.nbytes():
            raise Uncompilable("it may read a NumPy array that shares memory with a tensor that it writes to")


def check_lookups(state: State) -> None:
    """A fake is not the tensor that it stands for. That shows where the model holds the real one all the same."""
    reads = state.reads
    assert reads is not None
    places = state.keyed | (state.fixed if reads.script_compares_identities else {})
    for path in sorted((path for path in places if name_in(path) in reads.script_names), key=lambda x: not places[x]):
        if places[path]:
            raise CaptureError(
                f"the model may look for a parameter in {path}, and `compile` has replaced that parameter by a sharded"
                " one. Go by its name instead."
            )
        raise Uncompilable(f"it may look for a parameter or a buffer in {path}")
    for path in state.doubled if reads.script_compares_identities else ():
        raise Uncompilable(f"it may look for the tensor {path}, which it can reach in two ways")


def _referents(item: Any) -> Sequence[Any]:
    if isinstance(item, FunctionType):
        return item.__closure__, item.__defaults__, item.__kwdefaults__
    is_apart = isinstance(item, type | ModuleType | FrameType | Tensor) or is_symbolic(item) or is_ours(type(item))
    return () if is_apart else gc.get_referents(item)


def _is_mutable(item: Any) -> bool:
    is_record = (is_dataclass(item) or is_scripts_object(item)) and not isinstance(item, _BY_REFERENCE)
    return isinstance(item, MutableMapping | list | set | deque | np.ndarray) or is_record
