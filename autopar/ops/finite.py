"""An operator by which a program that is being debugged notes which of its tensors are not finite."""

import contextlib
import contextvars
from collections.abc import Iterator
from enum import IntEnum

import torch
from torch import Tensor

from autopar.ops.defining import define


class Worst(IntEnum):
    """The worst element of a tensor."""

    FINITE = 0
    INFINITE = 1
    NAN = 2


Notes = dict[tuple[str, bool], Worst]
"""By a value's name, and whether it was seen where it is made or where it is read. Microbatches share one."""

_NOTES: contextvars.ContextVar[Notes] = contextvars.ContextVar("notes")


@contextlib.contextmanager
def noting(notes: Notes) -> Iterator[None]:
    token = _NOTES.set(notes)
    try:
        yield
    finally:
        _NOTES.reset(token)


def _note(x: Tensor, name: str, is_made: bool) -> None:
    x, notes = x.float() if x.itemsize == 1 else x, _NOTES.get()
    worst = Worst.NAN if x.isnan().any() else Worst.INFINITE if x.isinf().any() else Worst.FINITE
    notes[name, is_made] = max(worst, notes.get((name, is_made), Worst.FINITE))


note = define("note(Tensor x, str name, bool is_made) -> ()", _note, lambda *_: None)
torch.fx.node.has_side_effect(note)
