"""What earlier traces and runs of a model have shown, which decides how its next trace treats values.

A number that Python takes from a tensor starts as a constant, becomes a symbol once it has changed, and if traces still
do not last, its function leaves the graph and runs in plain PyTorch.
"""

import copy
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from enum import StrEnum
from types import CodeType
from typing import Any

from torch import Tensor

from autopar.errors import NotAGraph, Uncompilable
from autopar.frontend.callers import MODEL, Function

MAX_ANSWERS = 6
"""A line of the model may cost this many traces."""

Site = tuple[CodeType | str, int]
"""A function, and an instruction in it."""
Key = tuple[Site, int, tuple[Site, ...]]
"""A site, how often the trace has come to it before by the same calls, and those calls.

So a key still means the same moment when another caller has left the graph.
"""


class Retrace(BaseException):
    """The hints have changed, so the trace starts again. The model's own `except` must not catch this."""


class Importing(BaseException):
    """The forward pass is the first to import a module, which must not keep a trace's fakes and patches."""

    def __init__(self, name: str) -> None:
        self.name = name


class Escape(BaseException):
    """The model does something that neither a graph nor a plain function can, so the whole call runs uncompiled."""

    error: type[Uncompilable] = Uncompilable
    """What it becomes outside the trace."""


class GiveUp(Escape):
    """The model could be traced, but that is not worth it."""

    error = NotAGraph


class Reason(StrEnum):
    """Why a function runs in plain PyTorch."""

    BOOKKEEPING = "it only works out positions or sizes from the inputs"
    LOOP = "it loops over positions"
    VALUES = "it depends on values in a way that no graph can"
    CHANCE = "it draws random numbers on the host"
    COUNTER = "it changes at every call"
    OPAQUE = "it cannot be traced"

    @property
    def is_optional(self) -> bool:
        return self in (Reason.BOOKKEEPING, Reason.LOOP)


@dataclass(frozen=True)
class Answer:
    """What a guard finds."""

    numbers: tuple[Any, ...]
    form: Any = None
    """Of a plain function's results: all about them but their numbers and sizes."""


@dataclass(frozen=True)
class Skip:
    """A branch that only decides whether the next layer runs."""

    runs: bool
    """The side on which it does."""
    idle: frozenset[str] = frozenset()
    """The parameters that get no gradient if their layer is skipped."""
    parity: int | None = None
    """In a trial: whether the even or the odd layers are skipped."""
    pretends: bool = False
    """In a trial: whether they run all the same, and their results are dropped."""
    checked: Hashable = None
    """The state and work for which it has passed the trials. None until the trace that follows the first of them."""


@dataclass
class TraceHints:
    """What failed traces and failed guards have shown of one model."""

    plain: dict[Function, Reason] = field(default_factory=dict)
    declined: set[tuple[Function, Reason]] = field(default_factory=set)
    """Functions that could not run plain for that reason."""
    varying: set[Hashable] = field(default_factory=set)
    """Sites whose numbers are symbols. For a plain function, with the number's position."""
    latest: dict[Key, Answer] = field(default_factory=dict)
    needs: dict[Function, frozenset[str]] = field(default_factory=dict)
    """The model's tensors that a plain function has been seen to read."""
    counters: dict[tuple[int, str], dict[str, Any]] = field(default_factory=dict)
    """Numbers that the forward pass changes at every call: by the id of a dict and their key, that dict."""
    draws: set[Site] = field(default_factory=set)
    """Random scalars that decide a branch."""
    skips: dict[Site, Skip | None] = field(default_factory=dict)
    """None for a branch on such a scalar that does more."""
    splits: dict[Hashable, Any] = field(default_factory=dict)
    """How loops have proved to split. It lasts for the attempts at one trace, as the model may change afterwards."""
    surprises: dict[Site, frozenset[str]] = field(default_factory=dict)
    reversed: set[Key] = field(default_factory=set)
    """Branches whose first guess made the trace fail."""
    distinct_blocks: dict[type, str] = field(default_factory=dict)
    """Classes of blocks whose calls could not be proved to repeat each other, so each is traced; and why not."""
    unfused: set[Site] = field(default_factory=set)
    """Attentions that are written out, and whose scores or weights are also read elsewhere."""
    unread: set[str] = field(default_factory=set)
    """The script's lines with a lookup that nothing reads. No program runs that, so its indices are checked."""
    unselectable: set[CodeType] = field(default_factory=set)
    """Functions whose loops do more with the rows that a mask selects than operators that split can."""
    imported: set[str] = field(default_factory=set)
    """Modules that were imported between two attempts. One that has failed is left to fail in the trace."""
    bans_patterns: bool = False
    """The model looks at gradients inside its forward pass, so none of its tensors may be bypassed."""
    is_differentiated_twice: bool = False
    """It differentiates a gradient, which the backward of autopar's own operators does not allow."""
    tells_repeats: bool = False
    """It does other work if one tensor is passed twice than if two are."""
    has_symbols: bool = False
    bans_symbols: bool = False
    bans_pieces: bool = False
    bans_chunks: bool = False
    uses_host_chance: bool = False

    def copy(self) -> "TraceHints":
        return TraceHints(*(copy.copy(getattr(self, each.name)) for each in fields(self)))

    def run_plain(self, callers: Iterable[Function], reason: Reason) -> bool:
        """Have the innermost of these run plain that does not yet. Returns False if there is none."""
        for function in callers:
            is_settled = function in self.plain and (reason.is_optional or not self.plain[function].is_optional)
            if not is_settled and (function, reason) not in self.declined:
                self.plain[function] = reason
                return True
        return False

    def decline(self, function: Function) -> None:
        self.declined.add((function, self.plain.pop(function)))

    def note_surprise(self, site: Site, answers: Mapping[Key, Answer], callers: Sequence[Function]) -> None:
        """A call has come to answers that no trace holds for, the last of them at this site."""
        self.surprises[site] = self.surprises.get(site, frozenset()) | {repr([x.numbers for x in answers.values()])}
        if len(self.surprises[site]) >= MAX_ANSWERS and MODEL not in self.plain:
            self.run_plain(callers, Reason.VALUES)
            del self.surprises[site]


@dataclass(frozen=True)
class CallHints:
    """What a trace may know of values."""

    learned: TraceHints = field(default_factory=TraceHints)
    answers: Mapping[Key, Answer] = field(default_factory=dict)
    """Those that this very call has given already, to a program that then stopped."""
    arguments: Sequence[Tensor] | None = None
    """The call's tensors, if those that are traced only stand in for them."""
    may_give_up: bool = False
    """Whether the call could just as well run uncompiled."""
    may_set_up: bool = False
    """Whether the call is about to be made, so that the trace may leave the model's lazy set-up done."""
