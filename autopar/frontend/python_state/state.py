"""Everything outside its arguments that a model's forward pass depends on: tensors, and facts about Python objects.

Before a trace, a `State` covers what lies near the model. Given what the trace then read, it covers just that, however
far away: globals, closures, class attributes, slots, context variables, the environment and the hooks on all modules.
Its `key` says whether a trace still holds.
"""

import contextlib
import dataclasses
import functools
import gc
import operator
from collections.abc import Hashable, Iterator, Mapping, Sequence
from types import CodeType, FunctionType
from typing import Any

from torch import Tensor, nn

from autopar.errors import Uncompilable
from autopar.frontend.origin import is_script
from autopar.frontend.python_state.objects import codec_of
from autopar.frontend.python_state.reads import Reads
from autopar.frontend.python_state.weak import WeakWalk
from autopar.frontend.structure import Identity
from autopar.frontend.watch import Slot, Watch, assign, holder_of

Addresses = Mapping[Hashable, tuple[int, str]]
"""Where each of a state's objects lies."""


class State(WeakWalk):
    """What one walk has found. It can be compared with another, and can put other tensors in the model."""

    def __init__(self, model: nn.Module, reads: Reads | None = None, follows_weakly: bool = True) -> None:
        super().__init__(model, reads, follows_weakly)
        self.every_place = self.places
        """`places`, with those of the tensors that are `substituted`."""
        self._types = self._read_types()

    @functools.cached_property
    def key(self) -> frozenset[tuple[str, object]]:
        """Equal for two states if a trace of one holds for the other."""
        return frozenset(self.facts.items())

    def is_current(self) -> bool:
        """Whether nothing was touched since this was taken. Far cheaper than taking a new one."""
        return self.watch.is_unchanged() and self._read_types() == self._types

    @functools.cached_property
    def named_by_script(self) -> Watch:
        """The part of the watch that the script's own code names. It is far quicker to check than the whole."""
        is_known = self.reads and self.watch.is_unchanged()
        return self.watch.narrowed(self.reads.script_names) if self.reads and is_known else self.watch

    def holds(self, item: Any) -> bool:
        """Whether the model can reach this object."""
        return self.holds_id(id(item))

    def holds_id(self, key: int) -> bool:
        return key in self._paths

    def names_leading_to(self, item: Any) -> list[str]:
        """The attributes and keys on the way to an object that it holds."""
        return self._paths[id(item)].split(".")

    @property
    def doubled(self) -> list[str]:
        """The paths at which a trace finds a real tensor, whose fake it finds elsewhere."""
        return [self._homeless[place] for *_, place in self._homes if place in self._homeless]

    def unreached_code(self) -> list[CodeType]:
        """That of the script's functions which have run, and which neither the walk has found nor the trace made."""
        pairs = zip(self.reads.codes, self.reads.namespaces, strict=True) if self.reads else ()
        codes = [code for code, table in pairs if is_script(code.co_filename) and not _is_generated(code, table)]
        known = self._accounted | {id(inner) for code in codes for inner in code.co_consts}
        return [code for code in codes if id(code) not in known]

    def addresses(self) -> Addresses:
        homes = enumerate((self._reached, self.watch.containers))
        return {_key(item): (home, path) for home, items in homes for path, item in items.items()}

    def counterpart(self, addresses: Addresses, item: Any) -> Any:
        """What stands here in the place that `item` had in an equal state, which gave the `addresses`.

        A trace holds for equal states, and the script may have replaced a module, a function or a dict by its like.
        """
        home, path = addresses.get(_key(item), (0, None))
        return item if path is None else (self._reached, self.watch.containers)[home].get(path, item)

    def differences(self, other: "State") -> list[str]:
        return sorted({path for path, _ in self.key ^ other.key}, key=len)

    def replace(self, tensors: Sequence[Tensor]) -> None:
        """Put `tensors` wherever the model holds its own."""
        for container, key, index in self._homes:
            assign(container, key, tensors[index])

    @contextlib.contextmanager
    def substituted(self, tensors: Sequence[Tensor]) -> Iterator[None]:
        self.replace(tensors)
        self.every_place = self.places | {id(tensor): place for place, tensor in enumerate(tensors)}
        try:
            yield
        finally:
            self.replace(self.tensors)
            self.every_place = self.places

    @contextlib.contextmanager
    def swapped(self, tensors: Mapping[int, Tensor]) -> Iterator[None]:
        """Meanwhile the model holds these at their places, whatever it held before."""
        homes = [(x, key, holder_of(x).__getitem__(x, key), place) for x, key, place in self._homes if place in tensors]
        for container, key, _, place in homes:
            assign(container, key, tensors[place])
        try:
            yield
        finally:
            for container, key, old, _ in homes:
                assign(container, key, old)

    def _read_types(self) -> list[Any]:
        tensors = ((t.shape, t.dtype, t.requires_grad, t.device, codec_of(t)) for t in self.tensors)
        return [*tensors, *self.classes]


def complete_state(model: nn.Module, reads: Reads) -> State:
    """With the functions that only torch leads to, such as an operator's registered backward, and their owners.

    A frame does not tell which function it runs, so the collector is asked.
    """
    state = State(model, reads)
    if not (codes := state.unreached_code()):
        return state
    receivers = [x for code in codes for x in reads.receivers.get(id(code), ())]
    if len(found := _functions_with_data(codes)) > len({x.__code__ for x in found}) or receivers:
        del found
        gc.collect()  # what the trace has made must go, and ranks must not differ in their garbage
        found = _functions_with_data(codes)
    for code in filter(_has_closure, codes) if gc.get_freeze_count() else ():
        if not any(x.__code__ is code for x in found):
            raise Uncompilable(f"`{code.co_qualname}` reads its closure, which cannot be found after `gc.freeze()`")
    more = (*found, *(Identity(x) for x in map(operator.call, receivers) if x is not None and not state.holds(x)))
    return State(model, dataclasses.replace(reads, passed=reads.passed + more)) if more else state


def _functions_with_data(codes: list[CodeType]) -> list[FunctionType]:
    functions = [x for x in gc.get_referrers(*codes) if type(x) is FunctionType and x.__code__ in codes]
    functions.sort(key=lambda x: codes.index(x.__code__))
    return [x for x in functions if x.__defaults__ or x.__kwdefaults__ or _has_closure(x.__code__)]


def _is_generated(code: CodeType, namespace: Mapping[str, Any]) -> bool:
    """By `dataclass` or `namedtuple`."""
    return code.co_qualname.startswith("__create_fn__") or str(namespace.get("__name__")).startswith("namedtuple_")


def _has_closure(code: CodeType) -> bool:
    return any(name != "__class__" for name in code.co_freevars)


def _key(item: Any) -> Hashable:
    return item.key if type(item) is Slot and item.key else id(item)
