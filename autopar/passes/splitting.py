"""A step's graphs for different numbers of microbatches."""

import functools
import math
from collections.abc import Collection

from autopar.errors import CannotSplit
from autopar.ir.graph import Graph
from autopar.ir.sizes import hint, is_symbolic
from autopar.passes.finer_regions import with_regions
from autopar.passes.microbatches import split_rows
from autopar.passes.separation import Separation, batch_of, separate


class Splitter:
    """Splits one graph into microbatches, and remembers the results. The rows are followed once for all counts."""

    def __init__(self, graph: Graph, arguments: Collection[int], groups: int | None = None) -> None:
        """`arguments` has the ports of the call's own tensors. Given `groups` of rows, each counts as one row."""
        self._graph, (self._batched, rows) = graph, batch_of(graph, arguments)
        self.rows: int = groups or hint(rows)
        self.is_fixed = not is_symbolic(rows)
        self._finer = functools.cache(functools.partial(with_regions, graph))
        self._separations: dict[tuple[Graph, int], Separation | str] = {}
        """Or else why there is none."""
        self.graph = functools.cache(self._split)

    def check(self, count: int) -> None:
        """Raise CannotSplit, unless the step can run as `count` microbatches."""
        if count > 1 and not self.is_fixed:
            raise CannotSplit("the number of rows varies")
        if count > self.rows:
            raise CannotSplit(f"the batch has only {self.rows} {'row' if self.rows == 1 else 'rows'}")
        self._separation(self._graph, count)

    def sizes(self, count: int, devices: int) -> tuple[int, ...]:
        """The rows of each microbatch. If they must differ, they are multiples of a stage's `devices`, or of some."""
        common = math.gcd(self.rows, devices) if self.rows % count else 1
        unit = max(unit for unit in range(1, common + 1) if common % unit == 0 and self.rows // unit >= count)
        return tuple(unit * ((self.rows // unit + count - 1 - number) // count) for number in range(count))

    def _separation(self, graph: Graph, count: int) -> Separation:
        rows = self.rows if count > 1 else 1
        if (graph, rows) not in self._separations:
            try:
                self._separations[graph, rows] = separate(graph, self._batched, rows)
            except CannotSplit as error:
                self._separations[graph, rows] = str(error)
        if isinstance(found := self._separations[graph, rows], str):
            raise CannotSplit(found)
        return found

    def _split(self, sizes: tuple[int, ...], width: int, regions: int, holds_weights: bool) -> Graph:
        """The graph for a microbatch of `width` rows, with at least so many regions that have matmuls."""
        self.check(len(sizes))
        finer = self._finer(regions)
        separation = self._separation(finer, len(sizes))
        return split_rows(finer, separation, sizes, width, holds_weights, self._graph.fingerprint)
