"""Chunk loops as code. The body is traced once, and once more for a last short chunk, however many turns there are."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from autopar import _torch
from autopar.analysis.loops import Loop
from autopar.analysis.schedule import Convert, Local
from autopar.analysis.strategies import read_through
from autopar.codegen.collectives import Place, converted
from autopar.codegen.local import read, run
from autopar.codegen.tracing import Code, Spec, fakes, trace
from autopar.ir.layout import Partial, Placement, Shape, Shard, Window, local_outer, local_shape

_COMBINE: dict[str, Callable[..., Tensor]] = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}


@dataclass(frozen=True, eq=False)
class LoopCode:
    """Shards are as counted on one device."""

    name: str
    size: int
    width: int
    bodies: Mapping[int, Code]
    """By width. Each takes the window's start, then the chunks."""
    cuts: tuple[tuple[int, Placement], ...]
    """For each chunk that a body takes, the input that it is cut from."""
    joins: tuple[tuple[Placement, Shape, torch.dtype], ...]

    @property
    def outputs(self) -> list[Tensor]:
        return fakes([(shape, None, dtype) for _, shape, dtype in self.joins])


def accumulator_dtype(placement: Placement, dtype: torch.dtype) -> torch.dtype:
    is_sum = placement == Partial("sum") and dtype.is_floating_point
    return torch.promote_types(dtype, torch.float32) if is_sum else dtype


def trace_loop(name: str, loop: Loop, inputs: Mapping[Local, Spec], outputs: Sequence[Local], place: Place) -> LoopCode:
    def on_device(local: Local, placement: Placement) -> Placement:
        if not isinstance(placement, Shard):
            return placement
        return Shard(placement.dim, local_outer(placement, local.layout, place.mesh))

    def body(width: int) -> Code:
        def turn(start: Tensor, *chunks: Tensor) -> dict[Local, Tensor]:
            within = Place((*place.mesh, loop.size), (*place.coordinate, 0), place.groups, Window(start, width))
            given = {key: _flat(chunk, key[1]) for key, chunk in zip(loop.cuts, chunks, strict=True)}
            return {local: chunk for (local, _), chunk in zip(loop.cuts, chunks, strict=True)} | _turn(
                loop, given, within
            )

        start, *whole = fakes([((), None, torch.int64), *(inputs[local] for local, _ in loop.cuts)])
        with _torch.clean_slate():
            chunks = [_window(x, cut, loop.size, 0, width) for x, (_, cut) in zip(whole, cuts, strict=True)]
        return trace(name, turn, [start, *chunks], outputs)

    cuts = tuple((list(inputs).index(local), on_device(local, placement)) for local, placement in loop.cuts)
    shapes = [local_shape(local.value.type.shape, local.layout, place.mesh, place.coordinate) for local in outputs]
    joins = tuple(
        (on_device(local, loop.placements[local]), shape, local.value.type.dtype)
        for local, shape in zip(outputs, shapes, strict=True)
    )
    bodies = {width: body(width) for width in (loop.width, loop.size % loop.width) if width}
    return LoopCode(name, loop.size, loop.width, bodies, cuts, joins)


def _turn(loop: Loop, given: Mapping[tuple[Local, Placement], Tensor], place: Place) -> dict[Local, Tensor]:
    made: dict[Local, Tensor] = {}
    for step in loop.body:
        if isinstance(step, Convert):
            (source,), (target,), shard = step.inputs, step.outputs, loop.placements[step.inputs[0]]
            shape = source.value.type.shape
            made[target] = converted(made[source], shape, (*source.layout, shard), (*target.layout, shard), place)
            continue
        assert step.node.call is not None
        strategy, operands = loop.strategies[step.node], []
        for local, use, layout in zip(step.inputs, step.node.uses, strategy.operands, strict=True):
            x = made[local] if local in made else given[local, read_through(use.views, layout, place.mesh).root[-1]]
            operands.append(read(x, use, layout, place))
        results = run(step.node.call, operands, strategy.operands, strategy.results, place)
        made.update(zip(step.outputs, results, strict=True))
    return made


class ChunkLoop(nn.Module):
    """Boxed, as its bodies are."""

    def __init__(self, code: LoopCode, bodies: Mapping[int, nn.Module], device: torch.device) -> None:
        super().__init__()
        self.size, self.width, self.cuts, self.joins = code.size, code.width, code.cuts, code.joins
        self.bodies = nn.ModuleDict({str(width): body for width, body in bodies.items()})
        self._starts = {start: torch.tensor(start, device=device) for start in range(0, code.size, code.width)}

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        results: dict[int, Tensor] = {}
        for start, position in self._starts.items():
            width = min(self.width, self.size - start)
            chunks = [position, *(_window(inputs[index], cut, self.size, start, width) for index, cut in self.cuts)]
            self._collect(results, self.bodies[str(width)](chunks), start, width)
        inputs.clear()
        return [results.pop(index).to(dtype) for index, (_, _, dtype) in enumerate(self.joins)]

    def _collect(self, results: dict[int, Tensor], pieces: Sequence[Tensor], start: int, width: int) -> None:
        for index, (piece, (placement, shape, dtype)) in enumerate(zip(pieces, self.joins, strict=True)):
            if not start:
                results[index] = piece.new_empty(shape, dtype=accumulator_dtype(placement, dtype))
            if start and isinstance(placement, Partial):
                _COMBINE[placement.op](results[index], piece, out=results[index])
            else:
                target = _window(results[index], placement, self.size, start, width)
                target.copy_(piece.reshape(target.shape))

    def extra_repr(self) -> str:
        return f"{self.size} in chunks of {self.width}"


def _window(x: Tensor, placement: Placement, size: int, start: int, width: int) -> Tensor:
    """A view of one chunk, in which the cut dim is three: before the looped digit, the window, and after it."""
    if not isinstance(placement, Shard):
        return x
    dim, outer = placement.dim, placement.outer
    return torch.unflatten(x, dim, (outer, size, x.size(dim) // (outer * size))).narrow(dim + 1, start, width)


def _flat(chunk: Tensor, placement: Placement) -> Tensor:
    return chunk.flatten(placement.dim, placement.dim + 2) if isinstance(placement, Shard) else chunk
