"""What a forward pass does to Python state, such as caching a mask or collecting activations in a list.

The tracer undoes it, and the runtime repeats it after each call, with that call's tensors.
"""

import contextlib
import copy
import enum
import weakref
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, is_dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn

from autopar import _torch
from autopar.errors import CaptureError
from autopar.frontend.hints import Escape
from autopar.frontend.origin import is_scripts_class
from autopar.frontend.python_state.identities import Held, Passed, resolved
from autopar.frontend.python_state.namespaces import ATOMS, LIBRARY, NUMBERS
from autopar.frontend.structure import Template, split
from autopar.frontend.watch import APPENDED, MISSING, Change, Slot, assign
from autopar.ir.sizes import is_symbolic

MAX_COMPARED_DEPTH = 6
_ORDINARY = type("Ordinary", (), {})


@dataclass(frozen=True)
class Effect:
    change: Change
    template: Template | None = None
    """Of the new item, if that holds tensors or symbols of the graph."""
    tensors: int = 0
    aliases: tuple[int | None, ...] = ()
    """For each of those that is one of the state's own, its place there. It is stored itself, and not a copy."""
    is_number: bool = False
    """Whether the new item is a symbol."""
    is_message: bool = False
    """Whether it prints and logs, in place of storing."""
    fresh: frozenset[int] = frozenset()
    """The ids of the containers in a constant that the trace has made. Each call stores its own copies."""
    shared: Template | None = None
    """If the new item has the caller's containers in it: a template of its tensors and itself, with references."""

    def apply(
        self,
        now: Callable[[Any], Any] = lambda item: item,
        own: Sequence[Tensor] = (),
        tensors: Sequence[Tensor] = (),
        given: Sequence[Any] = (),
    ) -> None:
        """`now` gives this call's counterpart of a traced object or symbol. `own` are the state's tensors.

        Without the arguments that the call was `given`, it stores copies of their containers.
        """
        if self.template:
            tensors = [x if place is None else own[place] for x, place in zip(tensors, self.aliases, strict=True)]
            if self.shared and given:
                _, new = resolved(self.shared, now, given).fill(tensors)
            else:
                new = resolved(self.template, now, given).fill(tensors)
        else:
            new = _copied(self.change.new, self.fresh, now)
        assign(now(self.change.container), now(self.change.key), new)


def effect_of(
    change: Change, places: Mapping[int, int], old: Mapping[int, Held], passed: Mapping[int, Passed]
) -> tuple[Effect, list[Tensor]]:
    """The effect that repeats a change, and the tensors that the graph must return for it.

    `places` has the state's fakes by id. `old` has the objects that were there before the call, or that an earlier
    effect has stored. Those are not copied, nor are the containers that the model was `passed`.
    """
    if not change.can_be_undone:
        raise CaptureError(f"the forward pass changes {change.name}, which a graph cannot repeat. Do that outside.")
    if isinstance(change.container, Slot) and change.container.is_opaque:
        raise Escape(f"it changes {change.name} from inside, as a draw does to a random generator")
    with contextlib.suppress(CaptureError):  # what cannot be copied, such as a hook's handle, is stored as it is
        template, tensors = split(change.new, known=old)
        shared = split((tensors, change.new), known={**passed, **old})[0] if passed else template
        has_passed = any(isinstance(item, Passed) for item in shared.references)
        if (
            has_passed
            or any(isinstance(x, _torch.FakeTensor) for x in tensors)
            or any(map(_varies, template.references))
        ):
            aliases = tuple(places.get(id(x)) for x in tensors)
            bare = replace(change, old=None, new=None)
            effect = Effect(bare, template, len(tensors), aliases, is_symbolic(change.new))
            return replace(effect, shared=shared if has_passed else None), tensors
    is_librarys = change.path.startswith(LIBRARY)
    return Effect(change, fresh=frozenset(() if is_librarys else _fresh(change.new, old, set()))), []


def _varies(reference: Any) -> bool:
    return is_symbolic(reference) or (isinstance(reference, Held) and bool(reference.keys))


def _fresh(item: Any, old: Container[int], found: set[int]) -> set[int]:
    if id(item) not in old and id(item) not in found and (children := _children(item)) is not None:
        found.add(id(item))
        for child in children:
            _fresh(child, old, found)
    return found


def _children(item: Any) -> Iterable[Any] | None:
    """What a container, an array or a record holds. None for any other object."""
    if isinstance(item, dict):
        return dict.values(item)
    if isinstance(item, list | tuple | set | deque):
        return item
    if isinstance(item, np.ndarray):
        return ()
    is_record = isinstance(item, SimpleNamespace) or is_dataclass(item) or is_scripts_class(type(item))
    is_shared = isinstance(item, type | enum.Enum | nn.Module | Tensor)
    return vars(item).values() if is_record and not is_shared and hasattr(item, "__dict__") else None


def _copied(item: Any, fresh: Container[int], now: Callable[[Any], Any]) -> Any:
    """A copy of the `fresh` containers in it, with the counterparts of all else."""
    if id(item) not in fresh:
        return now(item)
    shared: dict[int, Any] = {}
    stack, seen = [item], set()
    while stack:
        if id(each := stack.pop()) not in fresh:
            shared[id(each)] = now(each)
        elif id(each) not in seen:
            seen.add(id(each))
            stack += [*(_children(each) or ()), *(dict.keys(each) if isinstance(each, dict) else ())]
    return copy.deepcopy(item, shared)


@contextlib.contextmanager
def assignments_seen(see: Callable[[nn.Module, str], None]) -> Iterator[None]:
    """Meanwhile `see` hears of each assignment to a module. One of the value that is there changes nothing to watch."""
    original = nn.Module.__setattr__

    def spy(module: nn.Module, name: str, value: Any) -> None:
        see(module, name)
        original(module, name, value)

    nn.Module.__setattr__ = spy  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        nn.Module.__setattr__ = original  # type: ignore[method-assign]


def fills_a_cache(change: Change) -> bool:
    """Libraries add to their registries and caches on first use. That is not worth a second trace."""
    return change.path.startswith(LIBRARY) and (isinstance(change.container, set) or change.old is MISSING)


def renews(change: Change) -> bool:
    """Whether it only replaces a container or an object by an equal one."""

    def is_equal(new: Any, old: Any, depth: int) -> bool:
        if new is old or type(new) is not type(old) or not depth:
            return new is old
        if isinstance(new, (*ATOMS, *NUMBERS)):
            return repr(new) == repr(old)
        if type(new) is weakref.ref:
            return new() is old()
        if type(new) in (set, frozenset):
            return set(map(id, new)) == set(map(id, old))
        if type(new) in (list, tuple):
            return len(new) == len(old) and all(is_equal(a, b, depth - 1) for a, b in zip(new, old, strict=True))
        if type(new) is dict:
            return is_equal([*new, *new.values()], [*old, *old.values()], depth)
        return has_only_attributes(type(new)) and is_equal(vars(new), vars(old), depth - 1)

    return change.key is not APPENDED and is_equal(change.new, change.old, MAX_COMPARED_DEPTH)


def has_only_attributes(kind: type) -> bool:
    """Whether its instances have all their state in `__dict__`, and none in slots or in C."""
    return kind.__basicsize__ == _ORDINARY.__basicsize__ and bool(kind.__dictoffset__) and not has_slots(kind)


def has_slots(kind: type) -> bool:
    return any(vars(base).get("__slots__") for base in kind.__mro__)


def matters(change: Change) -> bool:
    """Not if a library only renews an object of its own, as einx does its registry.

    Nor if a list of the model's tensors, or of weak references, is only made anew, as `nn.RNN` does.
    """
    if change.path.startswith(LIBRARY) and renews(change):
        return False

    def is_alike(new: Any, old: Any) -> bool:
        if type(new) is type(old) is list and len(new) == len(old) > 0:
            return all(map(is_alike, new, old))
        return new is old or type(new) is type(old) is weakref.ref

    return change.key is APPENDED or isinstance(change.new, weakref.ref) or not is_alike(change.new, change.old)
