"""A variant: one of a compiled model's programs, with the conditions under which it serves a call."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import takewhile

from autopar.codegen.program import Program
from autopar.frontend.data_dependent.guards import Guard
from autopar.frontend.hints import Answer, Key
from autopar.ir.sizes import Lengths
from autopar.passes.traced import Traced
from autopar.runtime.replay import Replay


@dataclass(frozen=True)
class Variant:
    """A program, with the trace that says how to feed it for one kind of call."""

    traced: Traced
    program: Program
    serial: int
    """Equal on all ranks for programs that they compiled together."""
    lengths: Lengths | None = None
    """Those that the inputs' shapes give, if the trace has symbols."""
    planned: Lengths | None = None
    """Those that the plan was made for, if the program has symbols too."""
    counts: tuple[int, ...] = ()
    """How many rows each rank has, if it runs on its own."""
    replay: Replay | None = None

    def start(self) -> Lengths | None:
        """The lengths for one run, to which the guards add."""
        return self.lengths.given({}) if self.lengths and self.traced.capture.guards else self.lengths

    def passes(self, guard: Guard, answer: Answer, lengths: Lengths | None) -> bool:
        """Whether the trace and the plan hold for this answer, and for those that `lengths` has learnt before."""
        if not guard.takes(answer, lengths):
            return False
        is_last = guard is self.traced.capture.last_guard
        if lengths is None or not (is_last or guard.has_symbols):
            return True
        is_admitted = lengths.symbols.admits(lengths, is_last)
        return is_admitted and (self.planned is None or fits(self.program, self.planned, lengths))

    def accepts(self, answers: Mapping[Key, Answer]) -> bool:
        """Whether it would get as far as a program that stopped after these."""
        lengths, guards = self.start(), self.traced.capture.guards if answers else ()
        return all(
            self.passes(g, answers[g.key], lengths)
            for g in takewhile(lambda g: g.key in answers, (g for g in guards if not g.is_loop))
        )


def initial_lengths(traced: Traced) -> Lengths | None:
    """For inputs of fixed shapes: the lengths before any guard has read one, if some depend on values."""
    return Lengths(traced.capture.symbols, {}) if traced.capture.symbols else None


def fits(program: Program, planned: Lengths, lengths: Lengths) -> bool:
    """Whether a program that was `planned` for some lengths keeps to its cap at others.

    Beyond the plan's lengths, all but the state is taken to grow as the fastest-growing tensor does.
    """
    if all(value <= planned.unknowns.get(symbol, value) for symbol, value in lengths.unknowns.items()):
        return True
    complete, predicted = planned.given(lengths.unknowns), program.plan.predicted
    growth = max(type.at(complete).nbytes / max(1, type.at(planned).nbytes) for type in program.schedule.graph.types)
    state = predicted.memory.get("parameters", 0) + predicted.memory.get("optimizer", 0)
    return state + (predicted.peak_memory - state) * growth <= predicted.memory_cap
