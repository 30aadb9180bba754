"""Objects in a model's result that the caller or the model holds too, such as the batch's dict.

The result's template would give copies. A second template has a reference in place of each, which a call resolves.
"""

import gc
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from dataclasses import dataclass, field, is_dataclass, replace
from types import FrameType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from autopar import _torch
from autopar.errors import CaptureError, Uncompilable
from autopar.frontend.hints import Escape
from autopar.frontend.origin import is_script
from autopar.frontend.python_state.reads import mentions
from autopar.frontend.python_state.state import State
from autopar.frontend.structure import Template, split
from autopar.frontend.surface import is_ours
from autopar.frontend.watch import MISSING, Change, name_in
from autopar.ir.sizes import is_symbolic

MAX_DEPTH = 10


@dataclass(frozen=True)
class Passed:
    """One of the call's arguments, or a container inside one."""

    keys: tuple[Any, ...]
    """The argument's position, then the keys and indices that lead on."""

    def resolve(self, arguments: Sequence[Any]) -> Any:
        item: Any = arguments
        for key in self.keys:
            item = item[key]
        return item


@dataclass(frozen=True)
class Held:
    """An object that was there before the call. With a `key`, what the call has stored in that dict."""

    item: Any = field(compare=False)
    key: Any = MISSING
    has_tensors: bool = False
    """In a result: whether it holds some. They are whole, where the caller may be due only its own rows."""

    def inspected(self) -> "Held":
        """With `has_tensors` set, at the end of the traced call."""
        return replace(self, has_tensors=bool(split(self.item if self.key is MISSING else self.item[self.key])[1]))

    def resolve(self, now: Callable[[Any], Any]) -> Any:
        """`now` gives an object's counterpart in this call."""
        return now(self.item) if self.key is MISSING else now(self.item)[now(self.key)]


def passed_in(item: Any, keys: tuple[Any, ...] = ()) -> Iterator[tuple[int, Passed]]:
    """The ids of the mutable containers in the arguments, each with its reference."""
    if keys and _is_mutable(item):
        yield id(item), Passed(keys)
    if isinstance(item, dict | list | tuple) and len(keys) < 4:
        for key, child in dict.items(item) if isinstance(item, dict) else enumerate(item):
            yield from passed_in(child, (*keys, key))


def held_by(before: State, changes: Sequence[Change]) -> dict[int, Held]:
    """The same for the objects that the model held before a call, and for those that the call has stored."""
    return stored_by(changes) | {id(item): Held(item) for item in before.objects.values()}


def stored_by(changes: Sequence[Change]) -> dict[int, Held]:
    """Of those, only the ones that the call has stored."""
    stored = (change for change in changes if isinstance(change.container, dict) and _is_mutable(change.new))
    return {id(change.new): Held(change.container, change.key) for change in stored}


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
    seen = set[int]()
    for _ in range(MAX_DEPTH):
        new = {id(x): x for x in items if id(x) not in seen and not before.holds(x)}
        if any(isinstance(x, _torch.FakeTensor) for x in new.values()):
            raise Escape("it returns or stores a function or an object that holds one of the call's tensors")
        seen.update(new)
        items = [child for item in new.values() for child in _referents(item)]


def check_lookups(state: State) -> None:
    """A fake is not the tensor that it stands for. That shows where the model holds the real one all the same."""
    reads = state.reads
    assert reads is not None
    compares = any(mentions(code).compares_identities for code in reads.codes if is_script(code.co_filename))
    places = state.keyed | (state.fixed if compares else {})
    for path in sorted((path for path in places if name_in(path) in reads.script_names), key=lambda x: not places[x]):
        if places[path]:
            raise CaptureError(
                f"the model may look for a parameter in {path}, and `compile` has replaced that parameter by a sharded"
                " one. Go by its name instead."
            )
        raise Uncompilable(f"it may look for a parameter or a buffer in {path}")


def _referents(item: Any) -> Sequence[Any]:
    if isinstance(item, FunctionType):
        return item.__closure__, item.__defaults__, item.__kwdefaults__
    is_apart = isinstance(item, type | ModuleType | FrameType | Tensor) or is_symbolic(item) or is_ours(type(item))
    return () if is_apart else gc.get_referents(item)


def _is_mutable(item: Any) -> bool:
    return isinstance(item, MutableMapping | list | set) or is_dataclass(item)
