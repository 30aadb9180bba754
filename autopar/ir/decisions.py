"""What the solver decides, bound to a graph's nodes. A Plan holds the same by name."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import StrEnum

from autopar.ir.graph import Node, Value
from autopar.ir.layout import Layout, show_layout
from autopar.ir.mesh import Mesh


@dataclass(frozen=True, slots=True)
class Split:
    """The factor of an operator that one mesh axis divides. `outer` means what it does in `Shard`."""

    factor: str
    outer: int = 1

    def __str__(self) -> str:
        return self.factor if self.outer == 1 else f"{self.factor}/{self.outer}"

    @staticmethod
    def parse(text: str) -> "Split":
        match = re.fullmatch(r"(.*)/([1-9][0-9]{0,17})", text)
        return Split(match[1], int(match[2])) if match else Split(text)


Splits = tuple[Split | None, ...]


@dataclass(frozen=True, slots=True)
class Strategy:
    """How one node runs: a split or none for each mesh axis, and the layouts that follow from them."""

    splits: Splits
    operands: tuple[Layout, ...]
    results: tuple[Layout, ...]

    @property
    def factors(self) -> tuple[str | None, ...]:
        return tuple(split.factor if split else None for split in self.splits)

    def __str__(self) -> str:
        results = " & ".join(map(show_layout, self.results))
        return " = ".join(filter(None, (results, " x ".join(map(show_layout, self.operands)))))


@dataclass(frozen=True, slots=True)
class Copy:
    """A value, converted to `layout` by the forward pass of the region with this index."""

    region: int
    value: Value
    layout: Layout


@dataclass(frozen=True)
class Chunking:
    """A loop over `size` indices, `width` at a time, in which each of these nodes of a phase splits a factor."""

    phase: int
    size: int
    width: int
    splits: Mapping[Node, Split]
    turns: int = 0
    """If the size is symbolic, the chunks grow with it once there are this many."""
    staggered: bool = False
    """Whether a turn gives way to the next where it would wait for a collective. That saves time, and not memory."""


class Passes(StrEnum):
    """How the microbatches' forward and backward passes fall into the call and the script's `backward()`."""

    EARLY = "early"  # both run in the call, and `backward()` scales the gradients
    KEPT = "kept"  # the call keeps the activations of all microbatches
    AGAIN = "again"  # the call keeps none, and `backward()` runs both


@dataclass(frozen=True)
class Pipeline:
    """For a graph that is split into microbatches. With one stage, they just take turns."""

    stages: int
    virtual_stages: tuple[int, ...]
    """For each region, the number of the run of regions that it is in. These runs go round the stages."""
    owners: Mapping[str, int]
    """The stage that holds each parameter."""
    schedule: str
    passes: Passes

    def stage_of(self, region: int) -> int:
        return self.virtual_stages[region] % self.stages

    def virtual_stages_of(self, stage: int) -> range:
        return range(stage, self.depth * self.stages, self.stages)

    @property
    def depth(self) -> int:
        """How many virtual stages a stage has."""
        return self.virtual_stages[-1] // self.stages + 1


@dataclass(frozen=True)
class Offload:
    """What waits off the device between its uses."""

    optimizer: frozenset[str] = frozenset()
    """The parameters whose optimizer state does."""
    parameters: frozenset[str] = frozenset()
    """Those of them that do too, with their gradients."""
    activations: frozenset[int] = frozenset()
    """The regions whose kept activations do."""
    quiet: frozenset[int] = frozenset()
    """The phases that have no room for other phases' tensors to travel meanwhile."""

    def __bool__(self) -> bool:
        return bool(self.optimizer or self.activations)

    def __or__(self, other: "Offload") -> "Offload":
        return Offload(
            self.optimizer | other.optimizer, self.parameters | other.parameters, self.activations | other.activations
        )


@dataclass(frozen=True)
class Compression:
    kind: str
    """As the `compress` option. What PowerSGD cannot take travels in bf16."""
    axes: frozenset[int]

    def narrows(self, axis: int, move: str) -> bool:
        return axis in self.axes and move in ("all-reduce", "reduce-scatter")


@dataclass(frozen=True)
class Decisions:
    """Whatever backward needs from forward is kept as it was produced, except as `recompute` and `held` say."""

    mesh: Mesh
    strategies: Mapping[Node, Strategy]
    recompute: frozenset[Node] = frozenset()
    held: frozenset[Copy] = frozenset()
    """Converted copies that are kept for backward, such as gathered weights."""
    chunkings: tuple[Chunking, ...] = ()
    overlap: bool = False
    """Whether parameters are gathered a phase early, and gradients reduced during the next one."""
    replays: tuple[range, ...] = ()
    """Runs of regions that keep nothing at first. Their forward runs again before the next region's backward."""
    accumulates: bool = False
    """Whether gradients that need only an all-reduce are returned as partial sums, and reduced after a few passes."""
    pipeline: Pipeline | None = None
    """With several stages, `mesh` is that of one of them."""
    offload: Offload = Offload()
    compression: Compression | None = None

    def deferring(self, accumulate: int) -> "Decisions":
        """With `accumulates` set if that has a use: for several backward passes to a step, or for PowerSGD."""
        is_low_rank = self.compression is not None and self.compression.kind == "powersgd"
        return replace(self, accumulates=(accumulate > 1 or is_low_rank) and not (self.pipeline or self.offload))
