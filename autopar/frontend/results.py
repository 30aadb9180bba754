"""What leaves a traced call: its result, and its changes to its arguments."""

from collections import UserDict
from collections.abc import Container, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
from torch import Tensor

from autopar import _torch
from autopar.frontend import surface
from autopar.frontend.captured import Capture, Mode
from autopar.frontend.hints import Escape
from autopar.frontend.omitted import scalars_only
from autopar.frontend.origin import is_scripts_class
from autopar.frontend.python_state.effects import has_only_attributes, has_slots
from autopar.frontend.python_state.identities import Held, Passed, passed_in
from autopar.frontend.raw_copies import raw_class, raw_entries
from autopar.frontend.structure import Arguments, Identity, lost_in_copies, split
from autopar.frontend.watch import MISSING, Change


class Edit(NamedTuple):
    """What a forward pass has done to one mapping in its arguments, or to one object's attributes."""

    place: Passed
    deleted: list[Any]
    assigned: dict[Any, Any]


class Updates(NamedTuple):
    """What a forward pass has done to its arguments, other than to their tensors' values."""

    edits: list[Edit]
    tensors: dict[int, Tensor]
    """Those that it has given a history, as by `x += self.bias`, by their places among the arguments' tensors."""


def repeat_edits(edits: Sequence[Edit], given: Sequence[Any]) -> None:
    """On a call's own arguments. An edit may remove the way to another's table, so all are looked up first."""
    for table, edit in [(edit.place.within(given), edit) for edit in edits]:
        kind = raw_class(table) if is_scripts_class(type(table)) else type(table)
        for key in edit.deleted:
            kind.__delitem__(table, key)
        for key, item in edit.assigned.items():
            kind.__setitem__(table, key, item)


def _is_librarys_mapping(item: Any) -> bool:
    """That is edited through its own methods. The script's may convert or count, so it is taken for what it holds."""
    return isinstance(item, MutableMapping) and not is_scripts_class(type(item))


def _is_steady(mapping: Mapping[Any, Any]) -> bool:
    """One that makes its values as they are read would seem to have been assigned to."""
    return type(mapping) is dict or all(item is mapping[key] for key, item in dict(mapping).items())


def _entries(table: Any) -> dict[Any, Any]:
    return dict(table) if _is_librarys_mapping(table) else raw_entries(table)


class _Table(NamedTuple):
    place: Passed
    table: MutableMapping[Any, Any]
    old: dict[Any, Any]

    def attributes(self) -> dict[str, Any]:
        """A library's mapping's own public ones, which neither hold its entries nor mirror them."""
        if not _is_librarys_mapping(self.table):
            return {}
        if isinstance(self.table, UserDict):  # that keeps its entries in one known place
            return {name: x for name, x in vars(self.table).items() if name != "data"}
        own, keys = getattr(self.table, "__dict__", {}), set(self.table.keys())
        return {k: x for k, x in own.items() if not (k in keys or str(k)[:1] == "_" or isinstance(x, Mapping | None))}


class Given:
    """The model's arguments, as they were before it ran."""

    def __init__(self, arguments: Arguments, args: list[Any], kwargs: dict[str, Any]) -> None:
        positional = iter(args)
        items = [kwargs[part.name] if part.keyword else next(positional) for part in arguments.parts]
        self._items, self._names = items, [part.name for part in arguments.parts]
        self.references = passed_in(items)
        self._apart: dict[int, Any] = {id(x.item): x for x in arguments.references if isinstance(x, Identity)}
        """Changes to these are effects or edits."""
        found = {place: place.within(items) for place in self.references.values()}
        self._found = list(found.values())
        closed = [place.keys for place, x in found.items() if id(x) in self._apart]
        closed += [(*place.keys, vars) for place, x in found.items() if _is_librarys_mapping(x)]
        self._tables: list[_Table] = []
        for place, item in found.items():
            if any(place.keys[: len(keys)] == keys for keys in closed):
                continue
            is_open = id(getattr(item, "__dict__", None)) in self.references and not has_slots(type(item))
            is_table = _is_steady(item) if _is_librarys_mapping(item) else is_open and isinstance(item, dict)
            if is_table:
                self._tables.append(_Table(place, item, _entries(item)))
            if is_table or (is_open and has_only_attributes(type(item))):
                self._apart[id(item)] = Identity(item)
        self._objects = [(place, x) for place, x in found.items() if id(x) in self._apart]
        self._contents = self._read()

    def changes(self) -> list[Change]:
        """The entries and attributes that the model has set so far."""
        return [
            Change(self._names[place.keys[0]], table, key, old.get(key, MISSING), item)
            for place, table, old in self._tables
            for key, item in _entries(table).items()
            if item is not old.get(key, MISSING)
        ]

    def edits(self) -> list[Edit]:
        """The entries and attributes that the model has set or deleted. Any other change is refused."""
        for (index, old), (_, new) in zip(self._contents, self._read(), strict=True):
            if old != new:
                self._refuse(index)
        found = []
        for place, table, old in self._tables:
            new = _entries(table)
            if list(new) != [*(key for key in old if key in new), *(key for key in new if key not in old)]:
                self._refuse(place.keys[0])
            assigned = {key: x for key, x in new.items() if x is not old.get(key, self)}
            found.append(Edit(place, [key for key in old if key not in new], assigned))
        return [edit for edit in found if edit.deleted or edit.assigned]

    def _refuse(self, index: int) -> NoReturn:
        raise Escape(f"it changes its argument {self._names[index]!r}. Return the new value instead, or work on a copy")

    def _read(self) -> list[tuple[int, object]]:
        """All but the tables' own entries, in parts, each with the index of its argument."""
        items = [*enumerate(self._items), *((x.place.keys[0], (x.old, x.attributes())) for x in self._tables)]
        parts = ((index, split(item, known=self._apart)) for index, item in items)
        shells = [(place.keys[0], (type(x), id(getattr(x, "__dict__", None)))) for place, x in self._objects]
        return [*((index, (template, list(map(id, tensors)))) for index, (template, tensors) in parts), *shells]

    @property
    def arrays(self) -> list[np.ndarray]:
        """The copies of NumPy's that the model has been given."""
        return [x for x in self._found if isinstance(x, np.ndarray)]


def keep_result(
    captured: Capture, result: Any, updates: Updates, known: Mapping[int, Held | Passed], mode: Mode
) -> list[Tensor]:
    """Returns the tensors in it. `known` has references to the objects that others hold too, by id."""
    if not (mode.all_outputs or id(result) in known):  # one that others hold gets all its tensors anyway
        result, captured.blanked = scalars_only(result)
    captured.updates_arguments = any(updates)
    result = (result, tuple(updates)) if captured.updates_arguments else result
    captured.result, outputs = split(result)
    check_copies(result, known)
    shared = split((outputs, result), known=known)[0]
    if any(isinstance(item, Held | Passed) for item in shared.references):
        captured.shared_result = shared.mapped(lambda item: item.inspected() if isinstance(item, Held) else item)
    return outputs


def check_copies(item: Any, known: Mapping[int, Any]) -> None:
    for lost in sorted(lost_in_copies(item, known)):
        raise Escape(f"it returns or stores {lost}, which that does not pickle")


def check_outputs(outputs: Sequence[Tensor], exempt: Container[int]) -> None:
    """A program's results are new tensors, with values only."""
    for x in (x for x in outputs if id(x) not in exempt and isinstance(x, _torch.FakeTensor)):
        if x.is_leaf and x.requires_grad:
            raise Escape("it returns or stores a new tensor that collects a gradient")
        for name in surface.attributes(x):
            raise Escape(f"it sets the attribute `{name}` on a tensor that it returns or stores")
