"""A step's graphs for different numbers of microbatches."""

import functools
import math
from collections.abc import Collection
from dataclasses import replace

from autopar.errors import CannotSplit
from autopar.ir.graph import Graph
from autopar.ir.sizes import hint, is_symbolic
from autopar.passes.finer_regions import with_regions
from autopar.passes.microbatches import split_rows
from autopar.passes.separation import Separation, batch_of, separate


class Splitter:
    def __init__(self, graph: Graph, arguments: Collection[int]) -> None:
        """`arguments` has the ports of the call's own tensors."""
        self._graph, (self._batched, self._rows) = graph, batch_of(graph, arguments)
        self.rows: int = hint(self._rows)
        self.is_fixed = not is_symbolic(self._rows)
        self._finer = functools.cache(functools.partial(with_regions, graph))
        self._separation, self.graph = functools.cache(self._separate), functools.cache(self._split)

    def check(self, count: int) -> None:
        """Raises CannotSplit, unless the step can run as `count` microbatches."""
        if count > 1 and not self.is_fixed:
            raise CannotSplit("the number of rows varies")
        if count > self.rows:
            raise CannotSplit(f"the batch has only {self.rows} row{'s' * (self.rows != 1)}")
        self._separation(self._graph, count > 1)

    def sizes(self, count: int, devices: int) -> tuple[int, ...]:
        """The rows of each microbatch. If they must differ, they are multiples of a stage's `devices`, or of some."""
        common = math.gcd(self.rows, devices) if self.rows % count else 1
        unit = max(unit for unit in range(1, common + 1) if common % unit == 0 and self.rows // unit >= count)
        return tuple(unit * ((self.rows // unit + count - 1 - number) // count) for number in range(count))

    def _separate(self, graph: Graph, by_rows: bool) -> Separation:
        return separate(graph, self._batched, self.rows if by_rows else 1)

    def _split(self, sizes: tuple[int, ...], width: int, regions: int, holds_weights: bool) -> Graph:
        """For a microbatch of `width` rows, with at least so many regions that have matmuls."""
        self.check(len(sizes))
        finer = self._finer(regions)
        found = split_rows(finer, self._separation(finer, len(sizes) > 1), sizes, width, holds_weights)
        assert found.microbatches is not None
        return replace(found, microbatches=replace(found.microbatches, fingerprint=self._graph.fingerprint))
