"""Finding the loops that a value could be made in."""

import math
from collections import deque
from collections.abc import Iterator

from autopar.analysis.strategies import read_through, splits_giving, through
from autopar.ir.decisions import Split, Strategy
from autopar.ir.layout import Shard, digits
from autopar.ir.mesh import Mesh
from autopar.schedule.instructions import Local, Run
from autopar.schedule.loops import Wiring

Members = dict[int, Strategy]
"""By position in the phase."""


def loops_around(wiring: Wiring, local: Local, mesh: Mesh) -> Iterator[tuple[int, Members]]:
    """For each run of digits that the mesh leaves free in `local`: its size, and the largest loop over it."""
    index, made = wiring.origin[local]
    instruction = wiring.instructions[index]
    if not isinstance(instruction, Run) or instruction.node.call is None:
        return
    position = len(instruction.inputs) + instruction.outputs.index(made)
    for shard, size in _runs(wiring, index, made, mesh):
        for split in splits_giving(instruction.node.call, position, shard, size):
            if strategy := wiring.extended(index, split, size):
                yield size, _grow(wiring, {index: strategy}, size)


def _runs(wiring: Wiring, index: int, local: Local, mesh: Mesh) -> Iterator[tuple[Shard, int]]:
    """A dim may be several runs, such as (batch seq), as the views next to it show."""
    instruction = wiring.instructions[index]
    assert isinstance(instruction, Run) and instruction.node.call is not None
    neighbours = [instruction, *(wiring.instructions[reader] for reader, _ in wiring.readers[index])]
    views = [view for other in neighbours if isinstance(other, Run) for use in other.node.uses for view in use.views]
    shapes = {type.shape for view in views for type in (*view.operands, *view.results)}
    shape = local.value.type.shape
    for dim, length in enumerate(shape):
        taken = digits(local.layout, mesh, dim)
        edges = {math.prod(other[:end]) / math.prod(shape[:dim]) for other in shapes for end in range(len(other))}
        for start, end in zip([1, *(o * n for o, n, _ in taken)], [*(o for o, _, _ in taken), length], strict=True):
            inner = sorted(int(edge) for edge in edges if start < edge < end and edge % start == end % edge == 0)
            for first, last in [(start, end), *(run for edge in inner for run in ((start, edge), (edge, end)))]:
                if last > first:
                    yield Shard(dim, first), last // first


def _grow(wiring: Wiring, members: Members, size: int) -> Members:
    """A node that would close a path around the loop waits, as the rest of that path may yet join."""
    queue = deque(neighbour for index in members for neighbour in _neighbours(wiring, index, members[index], size))
    waiting: dict[tuple[int, Split], None] = {}
    while queue:
        index, split = queue.popleft()
        if index in members or not (strategy := wiring.extended(index, split, size)):
            continue
        grown = members | {index: strategy}
        if not wiring.fits(index, grown, size):
            continue
        if not wiring.is_convex(grown):
            waiting[index, split] = None
            continue
        members = grown
        queue.extend([*_neighbours(wiring, index, strategy, size), *waiting])
        waiting = {}
    return members


def _neighbours(wiring: Wiring, index: int, strategy: Strategy, size: int) -> Iterator[tuple[int, Split]]:
    """The splits that would let the nodes next to a member share its chunks."""
    instruction = wiring.instructions[index]
    assert isinstance(instruction, Run)
    ends = []
    for local, use, layout in zip(instruction.inputs, instruction.node.uses, strategy.operands, strict=True):
        if local in wiring.origin:
            maker, made = wiring.origin[local]
            position = len(wiring.instructions[maker].inputs) + wiring.instructions[maker].outputs.index(made)
            ends.append((maker, position, read_through(use.views, layout[-1:], (size,)).root[0]))
    for reader, position in wiring.readers[index]:
        if isinstance(other := wiring.instructions[reader], Run):
            given = strategy.results[instruction.outputs.index(wiring.origin[other.inputs[position]][1])][-1]
            ends.append((reader, position, through(other.node.uses[position].views, given, size) or given))
    for neighbour, position, shard in ends:
        other = wiring.instructions[neighbour]
        if isinstance(other, Run) and other.node.call and isinstance(shard, Shard):
            yield from ((neighbour, split) for split in splits_giving(other.node.call, position, shard, size))
