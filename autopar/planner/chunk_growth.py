"""Finding the chunk loops that a value could be made in, by propagating one of its dims to the nodes around it."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import product

from autopar.analysis.propagation import splits_following, value_placements
from autopar.ir.decisions import Split, Strategy
from autopar.ir.layout import Shard, digits
from autopar.ir.mesh import Mesh
from autopar.schedule.instructions import Convert, Local, Run
from autopar.schedule.loops import Wiring, converts_in_chunks

Members = dict[int, Strategy]
"""The instructions of a loop, by their index in the phase. Their strategies have the loop as their last axis."""


def loops_around(wiring: Wiring, local: Local, mesh: Mesh) -> Iterator[tuple[int, Members]]:
    """For each run of digits that the mesh leaves free in `local`: its size, and the largest loop over it."""
    index, made = wiring.origin[local]
    _, position = _maker(wiring, local)
    for size, seed in _seeds(wiring, index, position, made, mesh):
        yield size, _grow(wiring, seed, size)


def loops_beside(wiring: Wiring, conversions: Sequence[Convert], mesh: Mesh) -> list[tuple[int, Members]]:
    """The largest loops that can make or read a chunk of one of these conversions in each turn, with their sizes."""
    found: list[tuple[int, Members]] = []
    for conversion in conversions:
        (source,), (target,) = conversion.inputs, conversion.outputs
        ends = [(i, x.inputs.index(target)) for i, x in enumerate(wiring.instructions) if target in x.inputs]
        ends += [_maker(wiring, source)] if source in wiring.origin else []
        for (index, position), local in product(ends, (source, target)):
            for size, seed in _seeds(wiring, index, position, local, mesh):
                cut = value_placements(wiring.instructions[index].node, seed[index], size)[position]  # type: ignore[union-attr]
                is_new = not any(size == other and seed.items() <= members.items() for other, members in found)
                if is_new and converts_in_chunks(conversion, cut, size, mesh):
                    found.append((size, _grow(wiring, seed, size)))
    return found


def _seeds(wiring: Wiring, index: int, position: int, local: Local, mesh: Mesh) -> Iterator[tuple[int, Members]]:
    """The loops of one instruction alone, over each free run of digits of `local`, whose value it has at `position`."""
    instruction = wiring.instructions[index]
    if not isinstance(instruction, Run) or instruction.node.call is None:
        return
    for shard, size in _runs(wiring, index, local, mesh):
        for split in splits_following(instruction.node, position, shard, size):
            if strategy := wiring.extended(index, split, size):
                yield size, {index: strategy}


def _runs(wiring: Wiring, index: int, local: Local, mesh: Mesh) -> Iterator[tuple[Shard, int]]:
    """The runs of a tensor's digits that the mesh does not split, each with its size.

    A dim may be several runs, such as (batch seq), as the views next to it show.
    """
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
    """The loop, with every instruction that its chunks can be passed on to.

    One that would close a path around the loop waits, as the rest of that path may yet join.
    """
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
    placements, ends = value_placements(instruction.node, strategy, size), []
    for local, placement in zip(instruction.inputs, placements, strict=False):
        if local in wiring.origin:
            ends.append((*_maker(wiring, local), placement))
    for reader, position in wiring.readers[index]:
        _, made_at = _maker(wiring, wiring.instructions[reader].inputs[position])
        ends.append((reader, position, placements[made_at]))
    for neighbour, position, placement in ends:
        if isinstance(other := wiring.instructions[neighbour], Run) and other.node.call:
            yield from ((neighbour, split) for split in splits_following(other.node, position, placement, size))


def _maker(wiring: Wiring, local: Local) -> tuple[int, int]:
    """The instruction that computes a tensor, and the tensor's position among that one's operands and results."""
    index, made = wiring.origin[local]
    return index, len(wiring.instructions[index].inputs) + wiring.instructions[index].outputs.index(made)
