"""Remembering what Python containers held, to tell quickly whether they changed, and to undo or repeat a change."""

import contextlib
import operator
from collections import OrderedDict, deque
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, compress, dropwhile, repeat, starmap
from typing import Any

import torch

from autopar.errors import UsageError
from autopar.frontend.origin import is_scripts_class

MISSING: Any = type("Missing", (), {})
"""In place of an entry that is not there."""
APPENDED: Any = type("Appended", (), {})
CONTENTS: Any = type("Contents", (), {})
"""These two are the keys of a change to a list, set or deque: more items at its end, or other items altogether."""
_EMPTY = (LookupError, AttributeError, ValueError)


@dataclass(frozen=True)
class Slot:
    """A place for one value that is not a dict's entry: a closure's cell, a slot or a context variable."""

    read: Callable[[], Any]
    write: Callable[[Any], object] | None = None
    is_opaque: bool = False
    """Whether the value is the bytes of an object's inner state. A change to that can be undone, but not repeated."""
    key: Hashable = None
    """Equal for two that stand for one place, if a call may write to that."""
    may_be_empty: bool = False
    """Whether `read` raises when the place holds nothing."""

    def get(self) -> Any:
        """What it holds, or `MISSING`."""
        try:
            return self.read()
        except _EMPTY:
            if self.may_be_empty:
                return MISSING
            raise


@dataclass(frozen=True)
class Change:
    path: str
    """Of the container."""
    container: Any
    key: Any
    old: Any
    new: Any
    order: Sequence[Any] = field(default=(), compare=False)
    """If an entry was deleted, all the keys that its dict had."""

    @property
    def name(self) -> str:
        return join(self.path, self.key) if isinstance(self.container, Mapping | type) else self.path

    @property
    def can_be_undone(self) -> bool:
        return not isinstance(self.container, Slot) or self.container.write is not None

    def undo(self) -> None:
        assign(self.container, CONTENTS if self.key is APPENDED else self.key, self.old)
        if self.order:  # a cache that evicts its oldest entry depends on it
            move_to_end(self.container, list(dropwhile(lambda key: key is not self.key, self.order)))


def move_to_end(table: dict[Any, Any], keys: Iterable[Any]) -> None:
    """Those of the keys that it has, in this order."""
    for key in keys:
        if dict.__contains__(table, key):
            assign(table, key, holder_of(table).pop(table, key))


def assign(container: Any, key: Any, item: Any) -> None:
    if isinstance(container, Slot):
        assert container.write is not None
        container.write(item)
    elif isinstance(container, type):
        if item is MISSING:
            delattr(container, key)
        else:
            setattr(container, key, item)
    elif key is APPENDED or key is CONTENTS:
        kind = holder_of(container)
        if key is CONTENTS:
            kind.clear(container)
        (kind.update if isinstance(container, set) else kind.extend)(container, item)
    elif item is MISSING:
        holder_of(container).pop(container, key, None)
    else:
        holder_of(container).__setitem__(container, key, item)


def holder_of(container: Any) -> Any:
    """Its class, less the script's own subclasses. Their methods have run already, in the trace."""
    if (kind := type(container)) in (dict, list, OrderedDict):
        return kind
    bases = (base for base in kind.__mro__ if issubclass(base, dict | list | set | deque))
    return next((base for base in bases if not is_scripts_class(base)), kind)


class Watch:
    def __init__(self) -> None:
        self.containers: dict[str, Any] = {}
        """By path."""
        self._tables: list[tuple[str, dict[Any, Any], dict[Any, Any]]] = []
        self._sequences: list[tuple[str, Any, list[Any]]] = []
        self._entries: dict[tuple[int, Any], tuple[str, Any, Any, Any]] = {}
        self._slots: list[tuple[str, Slot, Any]] = []
        self._check: Callable[[], bool] | None = None

    def table(self, path: str, table: dict[Any, Any]) -> None:
        self.containers[path] = table
        self._tables.append((path, table, entries_of(table)))

    def sequence(self, path: str, items: list[Any] | set[Any] | deque[Any]) -> None:
        self.containers[path] = items
        self._sequences.append((path, items, list(items)))

    def entry(self, path: str, container: Any, key: Any) -> bool:
        """One entry of a dict or class, which may be missing. Returns False if it is watched already."""
        if (id(container), key) in self._entries:
            return False
        self.containers[path] = container
        self._entries[id(container), key] = path, container, key, _getter(container)(key, MISSING)
        return True

    def slot(self, path: str, slot: Slot) -> Any:
        """Returns what it holds."""
        self.containers[path] = slot
        self._slots.append((path, slot, item := slot.get()))
        return item

    def anything(self, container: Any, key: Any) -> None:
        """What `assign` would change."""
        if isinstance(container, Slot):
            self.slot("", container)
        elif key is APPENDED or key is CONTENTS:
            self.sequence("", container)
        else:
            self.entry("", container, key)

    def narrowed(self, names: Container[str]) -> "Watch":
        """A new watch, from now on, of what goes by one of these names."""
        watch = Watch()
        entries = [(path, table, key) for path, table, old in self._tables for key in old]
        for path, container, key in entries + [entry[:3] for entry in self._entries.values()]:
            if isinstance(key, str) and key in names:
                watch.entry(path, container, key)
        for path, items, _ in self._sequences:
            if name_in(path) in names:
                watch.sequence(path, items)
        for path, slot, _ in self._slots:
            if name_in(path) in names:
                watch.slot(path, slot)
        return watch

    def is_unchanged(self) -> bool:
        """This runs at every call, so the loops are left to C."""
        self._check = self._check or self._quick_check()
        return self._check()

    def _quick_check(self) -> Callable[[], bool]:
        """Its time goes on fetching objects from memory, so it touches few. Most tables are modules' empty hooks."""
        empty = [table for _, table, copy in self._tables if not copy]
        tables = [(table, copy) for _, table, copy in self._tables if copy]
        views = [_listing(t).keys(t) for t, _ in tables] + [_listing(t).values(t) for t, _ in tables]
        views += [items for _, items, _ in self._sequences]
        copies = [*(c for _, c in tables), *(c.values() for _, c in tables), *(c for *_, c in self._sequences)]
        entries = list(self._entries.values())
        getter_of = {id(container): _getter(container) for _, container, _, _ in entries}
        getters, keys = [getter_of[id(entry[1])] for entry in entries], [entry[2] for entry in entries]
        lengths, wanted = list(map(len, copies)), [*chain(*copies), *(entry[3] for entry in entries)]
        reads = [slot.get if old is MISSING else slot.read for _, slot, old in self._slots]
        held = [old for *_, old in self._slots]

        def check() -> bool:
            found = chain(chain.from_iterable(views), map(operator.call, getters, keys, repeat(MISSING)))
            if any(map(dict.__len__, empty)) or list(map(len, views)) != lengths:
                return False
            try:
                return all(map(operator.is_, found, wanted)) and _are_same(list(map(operator.call, reads)), held)
            except _EMPTY:
                return False

        return check

    @contextlib.contextmanager
    def rewound(self) -> Iterator[None]:
        """Meanwhile, all is as it was when it was first watched."""
        with contextlib.ExitStack() as stack:
            for change in [] if self.is_unchanged() else reversed(self.changes()):
                if not change.can_be_undone:
                    raise UsageError(f"{change.name} has changed between the model's forward and backward pass")
                change.undo()
                stack.callback(assign, change.container, change.key, change.new)
            yield

    def reordered(self) -> Iterator[tuple[str, dict[Any, Any], list[Any]]]:
        """The dicts whose remaining keys have changed places, each with its path and its old keys."""
        for path, table, old in self._tables:
            if len(old) > 1 and not _are_identical(now := entries_of(table), old):
                places = {key: place for place, key in enumerate(old)}
                if (order := [places.get(key, len(old)) for key in now]) != sorted(order):
                    yield path, table, list(old)

    def changes(self) -> list[Change]:
        found: dict[tuple[int, Any], Change] = {}
        for change in self._changes():
            found.setdefault((id(change.container), change.key), change)
        return list(found.values())

    def _changes(self) -> Iterator[Change]:
        for path, table, copy in self._tables:
            if (copy or dict.__len__(table)) and not _are_identical(now := entries_of(table), copy):
                order = tuple(copy)
                for key in copy | now:
                    if not _is_same(new := dict.get(table, key, MISSING), old := copy.get(key, MISSING)):
                        yield Change(path, table, key, old, new, order if new is MISSING else ())
        for path, container, key, old in self._entries.values():
            if not _is_same(new := _getter(container)(key, MISSING), old):
                yield Change(path, container, key, old, new)
        for path, items, old in self._sequences:
            new = list(items)
            if len(new) < len(old) or not all(map(_is_same, new, old)):
                yield Change(path, items, CONTENTS, old, new)
            elif len(new) > len(old):
                yield Change(path, items, APPENDED, old, new[len(old) :])
        for path, slot, old in self._slots:
            if not _is_same(new := slot.get(), old):
                yield Change(path, slot, None, old, new)


def join(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)


def name_in(path: str) -> str:
    """The last attribute or key."""
    parts = (part.removesuffix("()") for part in reversed(path.split(".")))
    return next(filter(str.isidentifier, parts), "")


def entries_of(table: dict[Any, Any]) -> dict[Any, Any]:
    """What it holds now. A subclass's own `items` may list others, or load them, as transformers' registries do."""
    return dict(_listing(table).items(table)) if dict.__len__(table) else {}


def _are_identical(new: dict[Any, Any], old: dict[Any, Any]) -> bool:
    return len(new) == len(old) and all(map(operator.is_, chain(new, new.values()), chain(old, old.values())))


def _listing(table: dict[Any, Any]) -> Any:
    return OrderedDict if holder_of(table) is OrderedDict else dict


def _getter(container: Any) -> Callable[[Any, Any], Any]:
    """A subclass of dict may have another idea of `get`."""
    return vars(container).get if isinstance(container, type) else dict.get.__get__(container)  # type: ignore[no-any-return]


def _are_same(new: list[Any], old: list[Any]) -> bool:
    others = compress(zip(new, old, strict=True), map(operator.is_not, new, old))
    return all(starmap(_is_same, others))


def _is_same(new: Any, old: Any) -> bool:
    if new is old or type(new) is not type(old):
        return new is old
    if isinstance(new, str | bytes):
        return bool(new == old)
    return isinstance(new, int | float | torch.Size) and repr(new) == repr(old)
