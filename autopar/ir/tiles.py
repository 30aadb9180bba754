"""How tensors in a file make up one of the model's."""

from dataclasses import dataclass

from autopar.ir.layout import Shape


@dataclass(frozen=True)
class Tile:
    """A stored tensor, as a part of one of the model's."""

    key: str
    start: Shape
    dims: tuple[int | None, ...]
    """For each dim of the model's tensor, which of its own that is. None for one along which tiles are stacked."""
