"""What leaves a traced call: its result, and its changes to its arguments."""

from collections.abc import Container, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from autopar import _torch
from autopar.frontend import surface
from autopar.frontend.captured import Capture, Mode
from autopar.frontend.hints import Escape
from autopar.frontend.omitted import scalars_only
from autopar.frontend.python_state.identities import (
    Held,
    Passed,
    passed_in,
)
from autopar.frontend.structure import Arguments, Identity, Template, lost_in_copies, split


class Updates(NamedTuple):
    """What a forward pass has done to its arguments, other than to their tensors' values."""

    entries: list[dict[Any, Any]]
    """For each argument, those that it has set."""
    tensors: dict[int, Tensor]
    """Those that it has given a history, as by `x += self.bias`, by their places among the arguments' tensors."""


class Given:
    """The model's arguments, as they were before it ran."""

    def __init__(self, arguments: Arguments, args: list[Any], kwargs: dict[str, Any]) -> None:
        positional = iter(args)
        self._items = {part.name: kwargs[part.name] if part.keyword else next(positional) for part in arguments.parts}
        self._held = {id(x.item): x for x in arguments.references if isinstance(x, Identity)}
        """Changes to these are effects."""
        copies = {name: x for name, x in self._items.items() if id(x) not in self._held}
        self._entries = {name: dict(x) for name, x in copies.items() if isinstance(x, MutableMapping)}
        self._contents = self._read()
        self.references = passed_in(list(self._items.values()))

    def updates(self) -> list[dict[Any, Any]]:
        """For each argument, the entries that the model has set in it. Any other change is refused."""
        for name, (old, new) in zip(self._items, zip(self._contents, self._read(), strict=True), strict=True):
            if old != new or (name in self._entries and self._entries[name].keys() - self._items[name].keys()):
                raise Escape(f"it changes its argument {name!r}. Return the new value instead, or work on a copy")
        return [
            {k: x for k, x in item.items() if x is not self._entries[name].get(k, self)}
            if name in self._entries
            else {}
            for name, item in self._items.items()
        ]

    def _read(self) -> list[tuple[Template, list[int]]]:
        parts = (split(self._entries.get(name, item), known=self._held) for name, item in self._items.items())
        return [(template, list(map(id, tensors))) for template, tensors in parts]


def keep_result(
    captured: Capture, result: Any, updates: Updates, known: Mapping[int, Held | Passed], mode: Mode
) -> list[Tensor]:
    """Returns the tensors in it. `known` has references to the objects that others hold too, by id."""
    if not mode.all_outputs:
        result, captured.blanked = scalars_only(result)
    captured.updates_arguments = any(updates.entries) or bool(updates.tensors)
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
