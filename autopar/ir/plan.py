"""A plan: all that passes from the solver to codegen, by name. docs/plan-format.md describes each field."""

import hashlib
import json
import os
from dataclasses import dataclass, field, replace
from itertools import chain

from autopar.errors import PlanError
from autopar.ir import records
from autopar.ir.files import read_text, write_atomically
from autopar.ir.hardware import Hardware
from autopar.ir.layout import parse_layout
from autopar.ir.mesh import parse_mesh
from autopar.ir.options import Options

FORMAT_VERSION = 1
MAX_CHUNKS = 2**16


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


@dataclass(frozen=True)
class TensorEntry:
    shape: tuple[int, ...]
    dtype: str

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


@dataclass(frozen=True)
class ParameterEntry(TensorEntry):
    layout: str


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
class BaselineEntry:
    name: str
    mesh: tuple[int, ...]
    recompute: str
    step_time: float | None
    """None if it does not fit."""
    peak_memory: int


@dataclass(frozen=True, repr=False)
class Plan:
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

    def __post_init__(self) -> None:
        axes = len(parse_mesh(self.mesh.shape))
        layouts = [entry.layout for entry in self.parameters.values()]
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

    @property
    def step_time(self) -> float:
        """Predicted seconds."""
        return self.predicted.step_time

    @property
    def peak_memory(self) -> int:
        """Predicted bytes on one device."""
        return self.predicted.peak_memory

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.to_json().encode()).hexdigest()[:16]

    def is_in_mode_of(self, model: ModelEntry) -> bool:
        return replace(self.model, fingerprint=model.fingerprint) == model

    def to_json(self) -> str:
        return _dump({"format_version": FORMAT_VERSION, **records.encode(self)}) + "\n"

    @staticmethod
    def from_json(text: str, source: str = "the plan") -> "Plan":
        try:
            data = json.loads(text)
            version = data.get("format_version") if isinstance(data, dict) else None
            if type(version) is not int or version < 1:
                raise ValueError("it has no format_version")
            if version > FORMAT_VERSION:
                raise PlanError(
                    f"{source} has format {version}, and this autopar reads up to {FORMAT_VERSION}. Upgrade it."
                )
            return records.decode(Plan, data)  # type: ignore[no-any-return]
        except (ValueError, RecursionError) as error:
            raise PlanError(f"{source} is damaged or is not a plan: {error}") from None

    def save(self, path: str | os.PathLike[str]) -> None:
        write_atomically(path, self.to_json())

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Plan":
        try:
            text = read_text(path)
        except (OSError, ValueError) as error:
            raise PlanError(f"cannot read the plan {path}: {getattr(error, 'strerror', None) or error}") from None
        return Plan.from_json(text, str(path))

    def __str__(self) -> str:
        from autopar.ir.report import report

        return report(self)

    def __repr__(self) -> str:
        return f"<Plan for {self.model.name} on {self.mesh.shape}: {self.step_time:.3g} s, {self.peak_memory} bytes>"


def _dump(item: object, indent: str = "") -> str:
    """JSON with one line for each node or parameter, so that plans diff well."""
    children = item.values() if isinstance(item, dict) else item if isinstance(item, list) else ()
    is_node = isinstance(item, dict) and "alternatives" in item
    if is_node or not any(
        isinstance(c, dict) or (isinstance(c, list) and any(isinstance(x, dict) for x in c)) for c in children
    ):
        return json.dumps(item)
    inner = indent + " "
    if isinstance(item, dict):
        lines, ends = [f"{json.dumps(key)}: {_dump(child, inner)}" for key, child in item.items()], "{}"
    else:
        lines, ends = [_dump(child, inner) for child in children], "[]"
    return f"{ends[0]}\n{inner}" + f",\n{inner}".join(lines) + f"\n{indent}{ends[1]}"
