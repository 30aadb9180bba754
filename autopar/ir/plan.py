"""A plan: all that passes from the solver to codegen, by name. docs/plan-format.md describes each field."""

import math
from dataclasses import dataclass, field, replace
from itertools import chain

from autopar.ir.decisions import Passes
from autopar.ir.hardware import Hardware
from autopar.ir.layout import parse_layout
from autopar.ir.mesh import of_a_stage, parse_mesh, show_mesh
from autopar.ir.options import CHOICES, MAX_MICROBATCHES, Options

MAX_CHUNKS = 2**16
TRACER_VERSION = 6
"""Raise it with any change that gives a model another graph. Stored plans are then transferred, and not refused."""


@dataclass(frozen=True)
class MeshEntry:
    shape: tuple[int, ...]


@dataclass(frozen=True)
class ModelEntry:
    name: str
    fingerprint: str
    training: bool
    grad: bool
    autocast: str | None
    device: str = "cpu"
    """The kind of device that the graph was traced for."""
    tracer: int = field(default=TRACER_VERSION, compare=False)

    def __post_init__(self) -> None:
        if self.device not in ("cpu", "cuda"):
            raise ValueError(f"model.device cannot be {self.device!r}")


@dataclass(frozen=True)
class TensorEntry:
    shape: tuple[int, ...]
    dtype: str

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


@dataclass(frozen=True)
class ParameterEntry(TensorEntry):
    layout: str
    unpacked: int | None = None
    """If the entry is that of a quantized weight's bytes: the elements that they stand for."""

    @property
    def elements(self) -> int:
        return self.unpacked or math.prod(self.shape)


@dataclass(frozen=True)
class AlternativeEntry:
    strategy: str
    seconds: float
    """Of the node and the conversions around it, if all other nodes stay as they are."""


@dataclass(frozen=True)
class NodeEntry:
    name: str
    splits: tuple[str | None, ...]
    strategy: str
    results: tuple[str, ...]
    flops: int
    bytes: int
    line: str
    seconds: float = 0.0
    alternatives: tuple[AlternativeEntry, ...] = ()
    """The chosen strategy first. Of regions that are alike, only the first lists them."""


@dataclass(frozen=True)
class HeldEntry:
    value: str
    layout: str


@dataclass(frozen=True)
class ChunkEntry:
    backward: bool
    size: int
    width: int
    splits: dict[str, str]
    staggered: bool = False

    def __post_init__(self) -> None:
        if not 0 < self.width <= self.size or self.count > MAX_CHUNKS:
            raise ValueError(f"a loop cannot take {self.size} in chunks of {self.width}")

    @property
    def count(self) -> int:
        return -(-self.size // self.width)


@dataclass(frozen=True)
class RegionEntry:
    name: str
    like: int
    """The index of the first region that does the same work with the same strategies."""
    parameters: tuple[str, ...]
    nodes: tuple[NodeEntry, ...]
    recompute: tuple[str, ...]
    held: tuple[HeldEntry, ...]
    chunks: tuple[ChunkEntry, ...]
    replay: int = 0
    """How many regions, from this one on, keep nothing at first and run their forward again."""


@dataclass(frozen=True)
class CollectiveEntry:
    kind: str
    axis: int
    count: int
    bytes: int
    seconds: float


@dataclass(frozen=True)
class Prediction:
    step_time: float
    peak_memory: int
    memory_cap: int
    time: dict[str, float]
    memory: dict[str, int]
    collectives: tuple[CollectiveEntry, ...]
    solver_gap: float
    stage_peaks: tuple[int, ...] = ()
    """Of each region's forward, each one's backward in reverse, and the optimizer's step."""


@dataclass(frozen=True)
class PlainEntry:
    """A function that runs in plain PyTorch."""

    name: str
    reason: str
    calls: int
    seconds: float
    """Forward and backward, on one device."""
    is_split: bool


@dataclass(frozen=True)
class ExpertsEntry:
    """A layer of routed experts."""

    name: str
    experts: int
    splits: tuple[str | None, ...]
    """The factor that each axis splits."""
    bytes: int
    """That a device sends in the layer's all-to-alls in a step, if the load is even."""


@dataclass(frozen=True)
class StageEntry:
    peak_memory: int
    work: str
    """A letter for each turn: F a forward pass, B a backward one, W the weights' gradients, O what runs once."""
    starts: tuple[float, ...]
    ends: tuple[float, ...]
    """Predicted seconds, for each letter."""


@dataclass(frozen=True)
class PipelineEntry:
    """The fields of `Pipeline` and `Microbatches`, and the prediction for each stage."""

    schedule: str
    passes: str
    rows: tuple[int, ...]
    spans: tuple[int, ...]
    """Each region's virtual stage."""
    homes: dict[str, int]
    """The stage that owns each parameter."""
    holds_weights: bool
    least_regions: int
    """Regions are cut in two until this many have matmuls."""
    predicted: tuple[StageEntry, ...]


@dataclass(frozen=True)
class OffloadEntry:
    """The fields of `Offload`, and the most bytes that one device keeps off itself."""

    optimizer: tuple[str, ...]
    parameters: tuple[str, ...]
    activations: tuple[int, ...]
    quiet: tuple[int, ...]
    host_memory: int


@dataclass(frozen=True)
class DecodeEntry:
    """For a plan of generation, whose step is one token for the batch, at the cache's mean length."""

    prompt_time: float
    cache_bytes: int
    """On one device, at its longest."""


@dataclass(frozen=True)
class BaselineEntry:
    name: str
    mesh: tuple[int, ...]
    recompute: str
    step_time: float | None
    """None if it does not fit."""
    peak_memory: int


@dataclass(frozen=True)
class CandidateEntry:
    """One of the search's candidates, and what became of it."""

    mesh: tuple[int, ...]
    stages: int
    microbatches: int
    schedule: str
    keeps_activations: bool
    strategy: str
    offloads: bool
    is_smallest: bool
    estimate: float
    """The hopeful step time by which the search last ranked it."""
    step_time: float | None
    peak_memory: int | None
    """These two if it gave a plan, which may have passed the cap."""
    outcome: str

    def __str__(self) -> str:
        parts = [f"mesh {show_mesh(self.mesh)}"]
        if self.strategy != "auto":
            parts.append(self.strategy)
        if self.stages > 1:
            parts.append(f"{self.stages} stages, {self.schedule}")
        if self.microbatches > 1:
            parts.append(f"{self.microbatches} microbatches{' kept' if self.keeps_activations else ''}")
        if self.offloads:
            parts.append("offload")
        if self.is_smallest:
            parts.append("smallest")
        return ", ".join(parts)


@dataclass(frozen=True, repr=False)
class PlanData:
    """The fields of `autopar.Plan`, which adds reading, writing and printing."""

    mesh: MeshEntry
    model: ModelEntry
    inputs: dict[str, TensorEntry]
    options: Options
    hardware: Hardware
    predicted: Prediction
    decomposed: dict[str, int]
    replicated: dict[str, int]
    parameters: dict[str, ParameterEntry]
    regions: tuple[RegionEntry, ...]
    overlap: bool = False
    baselines: tuple[BaselineEntry, ...] = field(default=(), compare=False)
    boundary: dict[str, str] = field(default_factory=dict)
    """The layouts of the inputs and outputs that are not replicated."""
    plain: tuple[PlainEntry, ...] = ()
    experts: tuple[ExpertsEntry, ...] = ()
    stages: int = 1
    microbatches: int = 1
    pipeline: PipelineEntry | None = None
    """If there are several of either."""
    offload: OffloadEntry | None = None
    compressed: tuple[int, ...] = ()
    """The axes of a stage along which gradients are compressed."""
    decode: DecodeEntry | None = None
    unsplit: str = field(default="", compare=False)
    """Why there are no microbatches, if the planner would have tried them."""
    candidates: tuple[CandidateEntry, ...] = field(default=(), compare=False)
    """What the search considered, the chosen one first. Empty if the plan was derived from an earlier one."""

    def __post_init__(self) -> None:
        parse_mesh(self.mesh.shape)
        self._check_pipeline()
        if self.offload and not {*self.offload.parameters} <= {*self.offload.optimizer} <= self.parameters.keys():
            raise ValueError("offload names a parameter that is not in the plan, or not its optimizer state")
        axes = len(self.stage_mesh)
        layouts = [*(entry.layout for entry in self.parameters.values()), *self.boundary.values()]
        for index, region in enumerate(self.regions):
            layouts += [held.layout for held in region.held]
            known = {node.name for node in region.nodes}
            if (
                region.like > index
                or not known.issuperset(chain(region.recompute, *(chunk.splits for chunk in region.chunks)))
                or set(region.parameters) - self.parameters.keys()
            ):
                raise ValueError(f"regions[{index}] names something that is not in the plan")
            if region.replay and (self.overlap or index + region.replay >= len(self.regions)):
                raise ValueError(f"regions[{index}] cannot replay {region.replay} regions")
        for layout in set(layouts):
            if len(parse_layout(layout)) != axes:
                raise ValueError(f"the layout {layout!r} is not for a mesh of {axes} axes")

    def _check_pipeline(self) -> None:
        if (entry := self.pipeline) is None:
            if (self.stages, self.microbatches) != (1, 1):
                raise ValueError("it has stages or microbatches, and no pipeline")
            return
        Passes(entry.passes)
        if self.stages not in (1, self.mesh.shape[0]) or entry.schedule not in CHOICES["schedule"][1:]:
            raise ValueError("its stages do not fit its mesh or schedule")
        if not 0 < len(entry.rows) == self.microbatches <= MAX_MICROBATCHES or not _are_even(entry.rows):
            raise ValueError("pipeline.rows does not fit its microbatches")
        is_ordered = list(entry.spans) == sorted(entry.spans) and max(entry.spans, default=0) < MAX_MICROBATCHES
        if not is_ordered or not 0 < len(entry.spans) == len(self.regions):
            raise ValueError("pipeline.spans does not fit its regions")
        if entry.homes.keys() != self.parameters.keys() or max(entry.homes.values(), default=0) >= self.stages:
            raise ValueError("pipeline.homes does not give each parameter a stage")
        if self.boundary or any(region.replay for region in self.regions):
            raise ValueError("with microbatches, inputs and outputs are whole, and regions do not nest")

    @property
    def stage_mesh(self) -> tuple[int, ...]:
        """The axes that layouts and splits speak of."""
        return of_a_stage(self.mesh.shape, self.stages)

    @property
    def step_time(self) -> float:
        """Predicted seconds."""
        return self.predicted.step_time

    @property
    def peak_memory(self) -> int:
        """Predicted bytes on one device."""
        return self.predicted.peak_memory

    def is_in_mode_of(self, model: ModelEntry) -> bool:
        return replace(self.model, fingerprint=model.fingerprint) == model


def _are_even(rows: tuple[int, ...]) -> bool:
    return len(set(rows)) <= 2 and min(rows) > 0 and list(rows) == sorted(rows, reverse=True)
