"""Chunk loops as code. The body is traced once, and once more for a last short chunk, however many turns there are."""

import functools
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from autopar import _torch
from autopar.analysis.strategies import read_through
from autopar.codegen.collectives import converted
from autopar.codegen.fakes import Spec
from autopar.codegen.local import read, run
from autopar.codegen.notes import note_node
from autopar.codegen.peephole.waits import cut_in_order
from autopar.codegen.tracing import Code, Tracer
from autopar.codegen.transport import Place, combine_into
from autopar.codegen.unhooked import Unhooked
from autopar.ir.layout import Partial, Placement, Shape, Shard, Window, local_outer, local_shape
from autopar.ir.sizes import Lengths, is_symbolic
from autopar.schedule.instructions import Convert, Local, Loop, Run


@dataclass(frozen=True, eq=False)
class LoopCode:
    """A loop's traced bodies, and how its inputs are cut and its results joined, in one device's shapes."""

    name: str
    size: int
    width: int
    widths: tuple[int, ...]
    """That of a whole chunk, and then that of a shorter last one. If the size is symbolic, 0 stands for all widths."""
    body: Callable[[int], Sequence[Code]]
    """For a width. It takes the window's start, the chunks that it reads, and the chunks of the results to fill.

    A staggered loop's is in several parts. Each takes what the one before it gave, and runs for all turns in a row.
    """
    cuts: tuple[tuple[int, Placement], ...]
    """For each chunk that a body takes, the input that it is cut from."""
    joins: tuple[tuple[Placement, Shape, torch.dtype], ...]
    turns: int
    outputs: Sequence[Tensor]
    """Fakes of the joined results."""
    shapes: Sequence[Shape]
    """Of the inputs, some of which may arrive as matrices."""

    @property
    def bodies(self) -> dict[int, Sequence[Code]]:
        """The bodies by width. Each is traced when it is first needed."""
        return {width: self.body(width) for width in self.widths}


def accumulator_dtype(placement: Placement, dtype: torch.dtype) -> torch.dtype:
    is_sum = placement == Partial("sum") and dtype.is_floating_point
    return torch.promote_types(dtype, torch.float32) if is_sum else dtype


def trace_loop(
    name: str, loop: Loop, inputs: Mapping[Local, Spec], outputs: Sequence[Local], place: Place, tracer: Tracer
) -> LoopCode:
    def on_device(local: Local, placement: Placement) -> Placement:
        if not isinstance(placement, Shard):
            return placement
        return Shard(placement.dim, local_outer(placement, local.layout, place.mesh))

    @functools.cache
    def body(width: int) -> Sequence[Code]:
        if tracer.symbols and not width:
            width = tracer.symbols.width

        def turn(start: Tensor, *tensors: Tensor) -> dict[Local, Tensor]:
            mesh, coordinate = (*place.mesh, loop.size), (*place.coordinate, 0)
            within = replace(place, mesh=mesh, coordinate=coordinate, window=Window(start, width))
            chunks, targets = tensors[: len(cuts)], tensors[len(cuts) :]
            given = {key: _flat(chunk, key[1]) for key, chunk in zip(loop.cuts, chunks, strict=True)}
            made, unfilled = dict[Local, Tensor](), dict(zip(outputs, targets, strict=True))
            # A result that is stored before the next collective need not be kept while the other turns run.
            for _, stretch in groupby(loop.body, lambda each: loop.staggered and isinstance(each, Convert)):
                for instruction in stretch:
                    results = _results(loop, instruction, given, made, within, tracer.is_watched)
                    made.update(zip(instruction.outputs, results, strict=True))
                for local in [local for local in unfilled if local in made]:
                    _store(unfilled.pop(local), made[local], loop.placements[local])
            return {local: chunk for (local, _), chunk in zip(loop.cuts, chunks, strict=True)} | made

        results = [(shape, None, accumulator_dtype(placement, dtype)) for placement, shape, dtype in joins]
        start, *whole = tracer.fakes([((), None, torch.int64), *(inputs[local] for local, _ in loop.cuts), *results])
        placements = [*(cut for _, cut in cuts), *(placement for placement, _, _ in joins)]
        with _torch.clean_slate():
            chunks = [_like_window(x, cut, loop.size, width) for x, cut in zip(whole, placements, strict=True)]
        code = tracer.trace(name, turn, [start, *chunks], ())
        return [Code(f"{name}-{i}", x) for i, x in enumerate(cut_in_order(code.module))] if loop.staggered else [code]

    cuts = tuple((list(inputs).index(local), on_device(local, placement)) for local, placement in loop.cuts)
    shapes = [local_shape(local.value.type.shape, local.layout, place.mesh, place.coordinate) for local in outputs]
    joins = tuple(
        (on_device(local, loop.placements[local]), shape, local.value.type.dtype)
        for local, shape in zip(outputs, shapes, strict=True)
    )
    widths = (0,) if is_symbolic(loop.size) else tuple(filter(None, (loop.width, loop.size % loop.width)))
    joined = tracer.fakes([(shape, None, dtype) for _, shape, dtype in joins])
    return LoopCode(
        name, loop.size, loop.width, widths, body, cuts, joins, loop.turns, joined, [x[0] for x in inputs.values()]
    )


def _results(
    loop: Loop,
    instruction: Run | Convert,
    given: Mapping[tuple[Local, Placement], Tensor],
    made: Mapping[Local, Tensor],
    place: Place,
    notes: bool,
) -> list[Tensor]:
    """One turn's results of an instruction, from the chunks that the turn was `given` and those that it has `made`."""
    if isinstance(instruction, Convert):
        (source,), (target,) = instruction.inputs, instruction.outputs
        shape, shard = source.value.type.shape, loop.placements[target]
        x = made[source] if source in made else given[source, shard]
        return [converted(x, shape, (*source.layout, shard), (*target.layout, shard), place)]
    assert instruction.node.call is not None
    strategy, operands = loop.strategies[instruction.node], []
    for local, use, layout in zip(instruction.inputs, instruction.node.uses, strategy.operands, strict=True):
        x = made[local] if local in made else given[local, read_through(use.views, layout, place.mesh).root[-1]]
        operands.append(read(x, use, layout, place))
    results = run(instruction.node.call, operands, strategy.operands, strategy.results, place)
    if notes:
        note_node(instruction.node, operands, results)
    return results


def _store(target: Tensor, chunk: Tensor, placement: Placement) -> None:
    if isinstance(placement, Partial):
        combine_into(target, chunk, placement.op)
    else:
        target.copy_(chunk.reshape(target.shape))


class ChunkLoop(Unhooked):
    """Runs a `LoopCode`. Like its bodies, it takes a list of inputs and empties it."""

    def __init__(self, code: LoopCode, bodies: Mapping[int, Sequence[nn.Module]], device: torch.device) -> None:
        super().__init__()
        self.size, self.width, self.turns = code.size, code.width, code.turns
        self.cuts, self.joins = code.cuts, code.joins
        self.bodies = nn.ModuleDict({str(width): nn.ModuleList(parts) for width, parts in bodies.items()})
        self._device, self._shapes = device, code.shapes

    def forward(self, inputs: list[Any]) -> list[Tensor]:
        lengths = inputs.pop() if inputs and isinstance(inputs[-1], Lengths) else None
        value = lengths or int
        size = value(self.size)
        results = [accumulator(at, tuple(map(value, shape)), dtype, self._device) for at, shape, dtype in self.joins]
        whole = [(_shaped(inputs[index], self._shapes[index]), cut) for index, cut in self.cuts]
        whole += [(result, join[0]) for result, join in zip(results, self.joins, strict=True)]
        whole = [(x, Shard(cut.dim, value(cut.outer)) if isinstance(cut, Shard) else cut) for x, cut in whole]
        turns = deque(
            self._turn(whole, size, start, end - start, lengths) for start, end in pairwise(self._edges(size))
        )
        while turns:
            if next(turn := turns.popleft(), False):
                turns.append(turn)
        inputs.clear()
        whole.clear()
        return [results.pop(0).to(dtype) for _, _, dtype in self.joins]

    def extra_repr(self) -> str:
        return f"{self.size} in chunks of {self.width}"

    def _turn(
        self, whole: Sequence[tuple[Tensor, Placement]], size: int, start: int, width: int, lengths: Lengths | None
    ) -> Iterator[bool]:
        """Run a body on one window, and pause between its parts."""
        is_any_width = "0" in self.bodies
        sizes = [lengths.in_turn(width) if is_any_width else lengths] if lengths else []
        box: list[Any] = [torch.full((), start, device=self._device)]
        box += [_window(x, cut, size, start, width) for x, cut in whole]
        for index, part in enumerate(self.bodies["0" if is_any_width else str(width)].children()):
            if index:
                yield True
            box += sizes
            box = part(box)

    def _edges(self, size: int) -> list[int]:
        if "0" not in self.bodies:
            return [*range(0, size, self.width), size]
        turns = min(self.turns, -(-size // self.width))
        return [size * turn // turns for turn in range(turns + 1)]


def _shaped(x: Tensor, shape: Shape) -> Tensor:
    return x if x.ndim == len(shape) else x.view(shape)


def accumulator(placement: Placement, shape: Shape, dtype: torch.dtype, device: torch.device) -> Tensor:
    result = torch.empty(shape, dtype=accumulator_dtype(placement, dtype), device=device)
    if not isinstance(placement, Partial):
        return result
    if placement.op == "sum":
        return result.zero_()
    low, high = (-math.inf, math.inf) if dtype.is_floating_point else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return result.fill_(low if placement.op == "max" else high)


def _window(x: Tensor, placement: Placement, size: int, start: int, width: int) -> Tensor:
    """A view of one chunk, in which the cut dim is three: before the looped digit, the window, and after it."""
    if not isinstance(placement, Shard):
        return x
    dim, outer = placement.dim, placement.outer
    return torch.unflatten(x, dim, (outer, size, x.size(dim) // (outer * size))).narrow(dim + 1, start, width)


def _like_window(fake: Tensor, placement: Placement, size: int, width: int) -> Tensor:
    """A fake like `_window`'s result. Narrowing would compare a symbolic width with the size."""
    if not isinstance(placement, Shard):
        return fake
    whole, dim = _window(fake, placement, size, 0, size), placement.dim + 1
    return whole.as_strided((*whole.shape[:dim], width, *whole.shape[dim + 1 :]), whole.stride())


def _flat(chunk: Tensor, placement: Placement) -> Tensor:
    return chunk.flatten(placement.dim, placement.dim + 2) if isinstance(placement, Shard) else chunk
