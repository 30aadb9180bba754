"""Leaves Python state as a trace found it."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from autopar.errors import CaptureError
from autopar.frontend import surface
from autopar.frontend.hints import Escape
from autopar.frontend.python_state.identities import held_by
from autopar.frontend.python_state.namespaces import LIBRARY
from autopar.frontend.python_state.state import State
from autopar.frontend.structure import split
from autopar.frontend.watch import move_to_end, name_in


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
            move_to_end(table, keys)


@contextlib.contextmanager
def refusing_changes(state: State, made: Mapping[str, Any]) -> Iterator[None]:
    """Around the backward pass, whose changes no effect repeats. `made` has the fakes, the arguments and the result."""
    old = held_by(state, ())

    def contents() -> dict[str, tuple[bytes, list[Any]]]:
        found = {}
        for name, item in {**made, **{change.name: change.new for change in state.watch.changes()}}.items():
            try:
                template, tensors = split(
                    (item, surface.attributes(item) if isinstance(item, Tensor) else None), (), old
                )
                found[name] = template.data, [*template.references, *tensors]
            except CaptureError:
                found[name] = b"", item if isinstance(item, list) else [item]
        return found

    def marks(found: dict[str, tuple[bytes, list[Any]]]) -> set[tuple[Any, ...]]:
        return {(name, data, *map(id, parts)) for name, (data, parts) in found.items()}

    first = contents()
    yield
    if names := sorted({name for name, *_ in marks(first) ^ marks(contents())}):
        raise Escape(
            f"its backward pass changes Python state ({', '.join(names[:3])}), as a hook that collects gradients does."
            " Hook the parameters or the model's outputs instead"
        )
