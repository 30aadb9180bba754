"""What recomputation can save on one device, and at what cost. The search's estimates are built on it.

The integer program is solved with a price on each byte that is kept for backward. Each price gives one corner of the
curve of seconds over bytes, and the slope between two corners is the price that finds a third between them.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from autopar.analysis.weights import exchanged
from autopar.ir.decisions import Strategy
from autopar.ir.layout import R
from autopar.solver.ilp import IntegerProgram
from autopar.solver.linear import total
from autopar.solver.problem import Problem
from autopar.solver.restrictions import Restrictions

HALVINGS = 3
"""How often the stretches between corners are cut in two."""
STEEPEST = 1e3
"""The price at which the least is kept: all the bytes are worth this many times the step."""


class Corner(NamedTuple):
    """The activations that are kept, in bytes, and the least time of a step that keeps no more."""

    kept: float
    seconds: float


class Tradeoff:
    """The curve of a problem for one device, whatever its options say of recomputation."""

    def __init__(self, problem: Problem) -> None:
        problem = problem.with_options(replace(problem.options, recompute="auto", strategy="auto"))
        graph, blocks = problem.graph, problem.blocks
        whole = {x: [Strategy((None,), ((R,),) * len(x.uses), ((R,),) * len(x.results))] for x in blocks.count}
        choices = {node: whole[twin] for node, twin in blocks.node.items()}
        program = IntegerProgram(problem, Restrictions(problem), blocks, choices, True, exact=False, overlap=False)
        activations = (value for value in program.kept if value not in exchanged(graph))
        self._program = program
        self._kept = total(program.kept[value][0] * blocks.count[graph.producer[value]] for value in activations)
        self.fastest = self._at(0)

    def corners(self) -> list[Corner]:
        """From the fastest to the one that keeps the least."""
        if not self.fastest.kept:
            return [self.fastest]
        least = self._at(STEEPEST * self._program.least_time / self.fastest.kept)
        return [self.fastest, *self._between(self.fastest, least, HALVINGS), least]

    def _between(self, more: Corner, less: Corner, halvings: int) -> Iterator[Corner]:
        margin = 0.01 * self.fastest.kept
        if not halvings or more.kept - less.kept < 2 * margin:
            return
        middle = self._at((less.seconds - more.seconds) / (more.kept - less.kept))
        if less.kept < middle.kept < more.kept:
            yield from self._between(more, middle, halvings - 1)
            yield middle
            yield from self._between(middle, less, halvings - 1)

    def _at(self, price: float) -> Corner:
        """`price` is in seconds for each byte."""
        program = self._program
        objective = (program.time + program.preference + self._kept * price) * (100 / program.least_time)
        values, _ = program.model.minimize(objective, gap=0)
        return Corner(self._kept.at(values), program.time.at(values))
