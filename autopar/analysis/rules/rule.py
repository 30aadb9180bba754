"""What autopar knows about an operator: the ways in which its work divides."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Any

from autopar.ir.layout import Placement


@dataclass(frozen=True)
class Factor:
    """One loop of an operator, and how its tensors lie when devices share that loop out."""

    name: str
    size: int
    """0 if there is no loop: the operator is linear, and partial sums pass through it."""
    operands: tuple[Placement, ...]
    results: tuple[Placement, ...]
    loops: bool = True
    """False if its pieces are not all computed by the same code, so that a chunk loop cannot take it."""


class Fusion(Enum):
    """How a fusing compiler treats an operator."""

    NONE = auto()
    POINTWISE = auto()  # computed inside its readers
    REDUCTION = auto()  # computes its operands inside itself, and writes its result


@dataclass(frozen=True, eq=False)
class Rule:
    factors: tuple[Factor, ...] = ()
    local: Callable[..., Any] | None = field(default=None, repr=False)
    """`local(piece, *args, **kwargs)` computes one device's piece, if calling the operator on it would not."""
    fusion: Fusion = Fusion.NONE

    @cached_property
    def by_name(self) -> dict[str, Factor]:
        return {factor.name: factor for factor in self.factors}
