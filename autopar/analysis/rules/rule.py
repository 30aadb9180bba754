"""What autopar knows about an operator: how its work divides, what it costs, and how it may be run."""

from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Any

from autopar.ir.graph import Call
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
    anchored: frozenset[int] = frozenset()
    """The tensors, counting operands and then results, whose leading digit is split whichever the loop's is."""
    variant_of: str = ""
    """The factor whose loop this one shares out in another way. Two axes may take a digit of it each."""
    communicates: bool = False
    """Whether the devices send each other their parts meanwhile. A dim then does not pass through it."""
    excludes: frozenset[str] = frozenset()
    """The factors that no other axis, and no chunk loop, may split beside it."""


class Fusion(Enum):
    """How an operator takes part in a fused group, which Inductor compiles."""

    NONE = auto()  # it is a call of its own
    POINTWISE = auto()  # computed inside its readers
    REDUCTION = auto()  # computes its operands inside itself, and writes its result
    BY_ROW = auto()  # a reduction that also writes a few statistics for each row, as softmax and norms do


class Bottleneck(Enum):
    """Which of the hardware's rates prices an operator."""

    MEMORY = auto()  # and the matmul rate, if it has FLOPs
    LOOKUP = auto()  # memory, but of its first operand it reads only what it picks
    MATMUL = auto()  # a plain matmul, for which a back end may have a better library
    ATTENTION = auto()
    FLOAT8 = auto()


@dataclass(frozen=True, eq=False)
class Rule:
    """The ways in which one call of an operator can be split."""

    factors: tuple[Factor, ...] = ()
    local: Callable[..., Any] | None = field(default=None, repr=False)
    """`local(piece, *args, **kwargs)` computes one device's piece, if calling the operator on it would not."""
    fusion: Fusion = Fusion.NONE
    """If set, the cost model takes it in place of the operator's."""
    tied: int | None = None
    """The operand that only its maker can lay out. The call must then be split by the same factors as that maker."""

    @cached_property
    def by_name(self) -> dict[str, Factor]:
        return {factor.name: factor for factor in self.factors}


@dataclass(frozen=True)
class Traffic:
    """All-to-alls that an operator makes itself."""

    axis: int
    bytes: float
    calls: int
    kind: str = "all-to-all"
    """What reports call them."""


@dataclass(frozen=True)
class Operator:
    """All the facts about one operator. The solver, the cost model, the simulator and the emitter read this record."""

    rule: Callable[..., Rule | str | None] | None = None
    """Gives the `Rule` of a call, as `register_rule` describes."""
    flops: Callable[[Call], int] | None = None
    """By default, what `torch.utils.flop_counter` says."""
    effort: Callable[[Call], tuple[float, int]] | None = None
    """For one that is many kernels: how many times its own bytes a call moves, and in how many kernels."""
    shuffled: Callable[[Call], int] | None = None
    """The bytes that a call moves through buffers of its own. They divide among the devices as its FLOPs do."""
    float8_share: Callable[[Call], float] | None = None
    """The share of a call's FLOPs that are in float8, if that varies."""
    traffic: Callable[..., Iterable[tuple[Traffic, float, float]]] | None = None
    """`traffic(call, factors, mesh, hardware, is_tuned)`, given the factor that each axis splits and whether the code
    is tuned for a GPU: what a device sends, the seconds that takes, and those that it adds to the call's work."""
    bottleneck: Bottleneck = Bottleneck.MEMORY
    scratch: Callable[..., int] | None = None
    """`scratch(device, result, **arguments)`, given fake tensors: the bytes that a call allocates and frees inside."""
    fusion: Fusion = Fusion.NONE
    recomputable: bool = True
    """False if a second run could give a different choice, as top-k does when its input rounds another way."""
    linear: str | None = None
    """A sum of products of its arguments' names, such as "bias + a * b", if it is linear in them as that formula is."""
    finite: Callable[[Call, Set[int]], bool] | None = None
    """`finite(call, positions)`: whether finite results stay so, whatever finite values those operands get."""
