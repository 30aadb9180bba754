"""Working out on the host, before a program runs, which tokens are live.

That serves three ends. The rows of a batch that all ranks hold whole are dealt out so that each rank gets about as many
live tokens. A GPU need not be waited for to learn of them (ops/mirrors.py). And a batch with much padding gets a
program that runs on them alone (jit/compact.py).
"""

import functools
import heapq
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from autopar import ops
from autopar.analysis.cost import flops
from autopar.analysis.rules.microbatches import is_marker
from autopar.codegen.collectives import converted
from autopar.codegen.program import Program
from autopar.codegen.transport import Place
from autopar.distributed.world import World
from autopar.ir.graph import Node, Use, Value, When
from autopar.ir.layout import Layout, R, Shard, by_rows, replicated
from autopar.ir.sizes import Lengths, hint
from autopar.ops import mirrors
from autopar.passes.row_order import ignores_row_order
from autopar.passes.separation import batch_of
from autopar.passes.specialize import specialize
from autopar.passes.traced import Traced
from autopar.runtime.host_code import HostCode, Size, read

LEAST_GAIN = 0.02
"""Rows stay where they are unless the busiest rank loses this share of its live tokens."""
DENSE, STREAK, EVERY = 0.98, 4, 16
"""After a streak of batches with so large a share of live tokens, a GPU's host looks at only one in so many.

To look, it must wait for the GPU, which then idles until the host is ahead again.
"""


@dataclass(frozen=True)
class Foresight:
    """What the host knows of one call."""

    given: Sequence[Tensor]
    """The program's inputs, by port, and perhaps with their rows in another order."""
    mirrors: Mapping[int, Tensor] = field(default_factory=dict)
    """By slot."""
    on_host: Mapping[int, Tensor] = field(default_factory=dict)
    """Those of `given` that decide which tokens are live."""
    live: float = 1.0
    """The share of its tokens that the first matmul needs."""
    repeated: frozenset[int] = frozenset()
    """The ports at which `on_host` has this rank's rows in the place of every rank's."""
    is_blind: bool = False
    """Whether the batch is taken to be dense, so that the program need not look either."""


class Lookahead:
    """For one program, which takes its inputs whole or cuts them into equal parts."""

    def __init__(self, traced: Traced, program: Program) -> None:
        self._graph = graph = traced.graph
        planned, strategies = program.schedule.graph, program.schedule.decisions.strategies
        self._mesh = program.schedule.decisions.mesh
        """That of one stage."""
        self._spare = program.plan.predicted.memory_cap - program.plan.peak_memory
        self._microbatches = planned.microbatches
        self._draws_again = bool(traced.capture.intermediates.sources and program.seed_count)
        """Whether the intermediates' gradients may need the call's random numbers, for the rows in the given order."""
        first = len(traced.capture.names) - len(traced.inputs)
        arguments = [port for port, index in enumerate(traced.used) if first <= index < len(traced.capture.names)]
        self._batched, self._rows = batch_of(graph, arguments)

        self._work = Counter[Use]()
        """For each set of flags, the FLOPs of the matmuls that read it."""
        for node in filter(_skips, graph.nodes):
            self._work[node.uses[-1]] += hint(flops(node.call))  # type: ignore[arg-type]
        layouts = Counter(strategies[node].operands[-1] for node in filter(_skips, planned.nodes))
        self._layout: Layout = max(layouts, key=layouts.__getitem__, default=replicated(self._mesh))
        """In which most matmuls read their flags."""

        once = (node for node in planned.nodes if not (planned.microbatches and node.when is When.EACH))
        self._layouts = {_slot(x): strategies[x].results[0] for x in once if is_marker(x, ops.mirrored)}
        self._mirrored = {_slot(x): x.results[0] for x in graph.nodes if is_marker(x, ops.mirrored)}
        self._code = HostCode(graph, [*(use.value for use in self._work), *self._mirrored.values()])
        self._has_marks = any(value.type.dtype != torch.bool for value in self._mirrored.values())
        """Whether attention reads them on the host anyway."""
        self._dense = 0
        """The calls since the last batch that was seen to have dead tokens."""

    @property
    def tokens(self) -> int:
        """How many the first matmul that skips goes over. 0 if the host cannot tell which of them are live."""
        return next(iter(self._work)).type.shape[0] if self._work and self._code.ports else 0

    def see(self, given: Sequence[Tensor], lengths: Lengths | None, world: World, counts: bool) -> Foresight:
        """Unless it `counts` the live tokens or deals rows, it leaves any wait for the GPU to the program."""
        ports = self._code.ports
        if not ports or any(type(given[port]) is not Tensor for port in (*ports, *self._batched)):
            return Foresight(given)
        size: Size = lengths or (lambda item: item)
        if self._looks_away(world):
            return Foresight(given, is_blind=True)
        share = self._share(given, size, counts)
        if not (share or counts) and (not self._layouts or any(is_remote(given[port]) for port in ports)):
            return Foresight(given)
        if (values := self._code.run(inputs := _on_host(given, ports), size)) is None:
            return Foresight(given)
        self._note(values, size)
        seen = Foresight(given, {}, inputs, self._live(values, size) if counts else 1.0)
        if share and (order := dealt(self._loads(values, size), share)) and self._may_permute:
            index = torch.tensor(order, device="cpu")

            def permuted(port: int, x: Tensor) -> Tensor:
                return x.index_select(0, mirrors.uploaded(index, x.device)) if port in self._batched else x

            inputs = {port: permuted(port, x) for port, x in inputs.items()}
            seen = replace(seen, given=[permuted(port, x) for port, x in enumerate(given)], on_host=inputs)
            return self.with_mirrors(seen, size, world)
        return replace(seen, mirrors=self._parts(values, seen, size, world))

    def see_own(self, given: Sequence[Tensor], own: frozenset[int], lengths: Lengths | None, world: World) -> Foresight:
        """Count the live tokens of a rank that has only its `own` rows at some ports, as if all ranks had those."""
        ports, size = self._code.ports, lengths or (lambda item: item)
        is_apart = self._code.rows_in(next(iter(self._work)).value, own, world.size) is not None
        if not is_apart or any(type(given[port]) is not Tensor for port in ports):
            return Foresight(given)
        if self._looks_away(world):
            return Foresight(given, is_blind=True)
        inputs = {port: torch.cat([x] * world.size) if port in own else x for port, x in _on_host(given, ports).items()}
        if (values := self._code.run(inputs, size)) is None:
            return Foresight(given)
        self._note(values, size)
        seen = Foresight(given, {}, inputs, self._live(values, size), own)
        return replace(seen, mirrors=self._parts(values, seen, size, world))

    def with_mirrors(self, seen: Foresight, size: Size, world: World) -> Foresight:
        """With this program's mirrors in the place of any others."""
        values = self._code.run(seen.on_host, size) if self._layouts else None
        return replace(seen, mirrors=self._parts(values, seen, size, world) if values else {})

    def splits(self, size: Size) -> int:
        """Into how many runs of rows the ranks split each microbatch's matmuls."""
        width = self._microbatches.width if self._microbatches else size(self._rows)
        counts = (size(at.outer) * n for at, n in zip(self._layout, self._mesh, strict=True) if isinstance(at, Shard))
        return max((count for count in counts if width % count == 0), default=1)

    def _looks_away(self, world: World) -> bool:
        """It goes by the batches' values alone, so ranks that share those decide alike."""
        is_due = self._dense < STREAK or self._dense % EVERY == 0
        if is_due or self._has_marks or world.place.device != "cuda":
            return False
        self._dense += 1
        return True

    def _note(self, values: Mapping[Value, Tensor], size: Size) -> None:
        is_dense = all(read(values, use, size).float().mean() >= DENSE for use in self._work)
        self._dense = self._dense + 1 if is_dense else 0

    def _live(self, values: Mapping[Value, Tensor], size: Size) -> float:
        return float(read(values, next(iter(self._work)), size).float().mean())

    def _parts(self, values: Mapping[Value, Tensor], seen: Foresight, size: Size, world: World) -> dict[int, Tensor]:
        """By slot, this rank's part of each value that the program mirrors, unless that has other ranks' rows."""
        coordinate = world.place.coordinate if world.mesh == self._mesh else world.place.coordinate[1:] or (0,)
        place, found = Place(self._mesh, coordinate, world.place.groups, "cpu"), {}
        for slot, layout in self._layouts.items():
            whole = values[value := self._mirrored[slot]]
            rows = self._code.rows_in(value, seen.repeated, world.size) if seen.repeated else R
            if rows != R and (rows, layout) != (Shard(0), by_rows(self._mesh)):
                continue
            wanted = tuple(Shard(at.dim, size(at.outer)) if isinstance(at, Shard) else at for at in layout)
            found[slot] = converted(whole, tuple(whole.shape), replicated(self._mesh), wanted, place)
        return found

    def _share(self, given: Sequence[Tensor], size: Size, counts: bool) -> int:
        """How many consecutive rows one rank multiplies at a time. 0 if nothing can be gained by their order.

        Compact microbatches all have one width, so they gain on one rank too.
        """
        rows, parts = size(self._rows), self.splits(size)
        width = self._microbatches.width if self._microbatches else rows
        has_room = sum(given[port].nbytes for port in self._batched) <= self._spare // 4
        gains = parts < width and (parts > 1 or (counts and width < rows))
        return width // parts if gains and rows % (width // parts) == 0 and has_room else 0

    def _loads(self, values: Mapping[Value, Tensor], size: Size) -> list[int]:
        """For each row, a number in proportion to its matmuls' work."""
        loads = [0] * (rows := size(self._rows))
        for use, work in self._work.items():
            if len(flags := read(values, use, size)) % rows == 0:
                counts = flags.reshape(rows, -1).sum(1).tolist()
                loads = [load + work * count for load, count in zip(loads, counts, strict=True)]
        return loads

    @functools.cached_property
    def _may_permute(self) -> bool:
        graph = specialize(self._graph, hint) if self._graph.symbols else self._graph
        return not self._draws_again and ignores_row_order(graph, self._batched, hint(self._rows))


def is_remote(x: Tensor) -> bool:
    """Whether the host must wait to read it."""
    return not x.is_cpu


def _on_host(given: Sequence[Tensor], ports: Sequence[int]) -> dict[int, Tensor]:
    """By one transfer at most."""
    remote = [port for port in ports if is_remote(given[port])]
    fetched = mirrors.fetched([given[port] for port in remote]) if remote else []
    return {port: given[port] for port in ports} | dict(zip(remote, fetched, strict=True))


def dealt(loads: Sequence[int], share: int) -> list[int] | None:
    """An order of the rows in which each `share` of them has about the same load; None if the given one will do.

    The heaviest row goes first, to the lightest hand that has room.
    """
    hands: list[list[int]] = [[] for _ in range(len(loads) // share)]
    waiting = [(0, number) for number in range(len(hands))]
    for row in sorted(range(len(loads)), key=lambda row: -loads[row]):
        load, number = heapq.heappop(waiting)
        hands[number].append(row)
        if len(hands[number]) < share:
            heapq.heappush(waiting, (load + loads[row], number))
    before = max(sum(loads[start : start + share]) for start in range(0, len(loads), share))
    after = max(sum(loads[row] for row in hand) for hand in hands)
    return [row for hand in hands for row in hand] if after < (1 - LEAST_GAIN) * before else None


def _skips(node: Node) -> bool:
    return is_marker(node, ops.live_mm, ops.live_outer)


def _slot(node: Node) -> int:
    assert node.call is not None
    return int(node.call.named["slot"])
