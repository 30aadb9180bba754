"""Leaves Python state as a trace found it."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from autopar.frontend.hints import Escape
from autopar.frontend.python_state.namespaces import LIBRARY
from autopar.frontend.python_state.state import State
from autopar.frontend.watch import Change, name_in


def reordered(state: State) -> Iterator[tuple[str, dict[Any, Any], list[Any]]]:
    """Of the dicts that are neither tables of attributes nor a library's caches."""
    for path, table, keys in state.watch.reordered():
        is_apart = path.startswith(LIBRARY) or name_in(path) in ("_parameters", "_buffers")
        if state.objects.get(path) is table and not is_apart:
            yield path, table, keys


@contextlib.contextmanager
def undoing(state: State) -> Iterator[None]:
    try:
        yield
    finally:
        for change in state.watch.changes():
            with contextlib.suppress(AssertionError):  # one that cannot be undone has been refused
                change.undo()
        for _, table, keys in list(reordered(state)):
            for key in keys:
                table[key] = table.pop(key)


def refuse_later_changes(forward: Sequence[Change], both: Sequence[Change]) -> None:
    def marks(changes: Sequence[Change]) -> dict[str, object]:
        return {c.name: list(map(id, c.new)) if isinstance(c.new, list) else id(c.new) for c in changes}

    if names := [name for name, mark in marks(both).items() if marks(forward).get(name) != mark]:
        raise Escape(
            f"its backward pass changes Python state ({', '.join(names[:3])}), as a hook that collects gradients does."
            " Hook the parameters or the model's outputs instead"
        )
