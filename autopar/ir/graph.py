"""The training step as the planner sees it: immutable nodes, grouped into regions.

Views are not nodes. They are folded into the edges (`Use`) and replayed wherever a value is read, so only
tensors that own memory are ever converted, kept or recomputed.
"""

import hashlib
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum, StrEnum
from functools import cache, cached_property, wraps
from typing import Any, TypeVar

import torch

from autopar import _torch
from autopar.ir.layout import Shape
from autopar.ir.sizes import Symbols, settled

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class TensorType:
    shape: Shape
    dtype: torch.dtype

    @staticmethod
    def of(tensor: torch.Tensor) -> "TensorType":
        return TensorType(tuple(map(settled, tensor.shape)), tensor.dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def on_meta(self) -> torch.Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")

    def at(self, lengths: Callable[[Any], Any]) -> "TensorType":
        return TensorType(tuple(map(lengths, self.shape)), self.dtype)

    def __repr__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}"


@dataclass(frozen=True, slots=True, repr=False)
class Slot:
    """Stands for a tensor among a call's arguments."""

    index: int

    def __repr__(self) -> str:
        return f"%{self.index}"


def map_leaves(tree: Any, function: Callable[[Any], Any]) -> Any:
    """Apply `function` to everything inside an operator's nested arguments."""
    if isinstance(tree, list | tuple):
        return [map_leaves(item, function) for item in tree]
    if isinstance(tree, dict):
        return {key: map_leaves(item, function) for key, item in tree.items()}
    return function(tree)


def leaves(tree: Any) -> list[Any]:
    """Everything inside an operator's nested arguments."""
    found: list[Any] = []
    map_leaves(tree, found.append)
    return found


@dataclass(frozen=True)
class Call:
    """An operator with its constant arguments and tensor types. Equal calls share rules, costs and code."""

    op: Any = field(compare=False)
    args: Sequence[Any] = field(compare=False)
    kwargs: dict[str, Any] = field(compare=False)
    operands: tuple[TensorType, ...] = field(compare=False)
    results: tuple[TensorType, ...] = field(compare=False)
    returned: tuple[int, ...] = field(compare=False)
    """Where each result is among the operator's return values, some of which may be None."""
    text: str = field(init=False)

    def __post_init__(self) -> None:
        text = f"{self.op}{self.args}{self.kwargs}{self.operands}{self.results}{self.returned}"
        object.__setattr__(self, "text", text)

    def __hash__(self) -> int:
        return hash(self.text)

    @cached_property
    def name(self) -> str:
        return str(self.op.overloadpacket.__name__)

    @cached_property
    def named(self) -> dict[str, Any]:
        """The arguments by their names in the operator's schema, with a `TensorType` in place of each tensor."""
        return _torch.named_arguments(self.op, *self.bind(self.operands))

    def bind(self, operands: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        """The call's arguments, with `operands` where the tensors go."""
        args, kwargs = map_leaves((self.args, self.kwargs), lambda x: operands[x.index] if isinstance(x, Slot) else x)
        return args, kwargs

    def at(self, lengths: Callable[[Any], Any]) -> "Call":
        args, kwargs = map_leaves((self.args, self.kwargs), lengths)
        operands, results = (tuple(type.at(lengths) for type in side) for side in (self.operands, self.results))
        return Call(self.op, args, kwargs, operands, results, self.returned)


@dataclass(frozen=True, eq=False, slots=True)
class Value:
    """A tensor that a node makes, taken as a whole."""

    name: str
    type: TensorType


@dataclass(frozen=True, slots=True)
class Use:
    """A value, read through a chain of views."""

    value: Value
    views: tuple[Call, ...] = ()

    @property
    def type(self) -> TensorType:
        return self.views[-1].results[0] if self.views else self.value.type


class Role(StrEnum):
    COMPUTE = "compute"
    # Sources have one result.
    PARAMETER = "parameter"
    INPUT = "input"  # also buffers and constants
    SEED = "seed"
    TANGENT = "tangent"
    # Sinks have one use.
    OUTPUT = "output"
    UPDATE = "update"  # the new value of a source that the model changes in place
    GRADIENT = "gradient"


class When(IntEnum):
    """When a node runs, in a forward or backward pass that is split into microbatches."""

    SHARED = 0  # once, first, on every stage: light work on the inputs, such as counting the labels
    BEFORE = 1  # once, on the whole batch
    EACH = 2  # for each microbatch; and every node of a graph that is not split
    AFTER = 3  # once, on the microbatches' totals and joined rows


@dataclass(frozen=True)
class Microbatches:
    """How a graph was split by rows. Its nodes are for one microbatch of `width` rows."""

    sizes: tuple[int, ...]
    """Each microbatch's rows, the largest first. There are at most two different numbers."""
    width: int
    fingerprint: str
    """Of the graph that it was made from."""
    is_one_pass: bool
    """Whether a microbatch's backward can run before the others' forward, on a guess of the loss's gradient."""
    holds_weights: bool
    """Whether weights are cast once, and may stay gathered for all microbatches."""


@dataclass(frozen=True, eq=False, slots=True)
class Node:
    """An operator call, a *source* that stands for an input of the step, or a *sink* that returns a result."""

    name: str
    role: Role
    uses: tuple[Use, ...] = ()
    results: tuple[Value, ...] = ()
    call: Call | None = None
    port: int = -1
    """For a source or sink, which of the capture's inputs, outputs or seeds it stands for."""
    module: str = ""
    line: str = ""
    when: When = When.EACH

    @property
    def type(self) -> TensorType:
        """Of a source's or a sink's one tensor."""
        return (self.results or self.uses)[0].type

    @property
    def place(self) -> str:
        """Where in the model it is, for a message."""
        return (self.module or "the model's own code") + (f", at {self.line}" if self.line else "")

    @property
    def constants(self) -> list[Any]:
        """The arguments of its call and of its views, flat."""
        calls = [call for call in (self.call, *(view for use in self.uses for view in use.views)) if call]
        return leaves([(call.args, call.kwargs) for call in calls])


@dataclass(frozen=True, eq=False)
class Region:
    """A run of the forward pass, with its backward. What a region reads from others is never recomputed in it."""

    name: str
    forward: tuple[Node, ...]
    backward: tuple[Node, ...]
    is_block: bool = False

    @property
    def nodes(self) -> tuple[Node, ...]:
        return self.forward + self.backward

    @cached_property
    def inputs(self) -> tuple[Value, ...]:
        """The values of other regions that this one reads, in order of first use."""
        own = {value for node in self.nodes for value in node.results}
        return tuple(dict.fromkeys(use.value for node in self.nodes for use in node.uses if use.value not in own))


@dataclass(frozen=True, eq=False)
class Graph:
    """A step runs in *phases*: each region's forward in order, then each region's backward in reverse."""

    regions: tuple[Region, ...]
    symbols: Symbols | None = None
    """The unknowns in the graph's sizes, with the guards on them. None if all sizes are numbers."""
    microbatches: Microbatches | None = None
    facts: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)
    """The results of the functions under `once_per_graph`."""

    @cached_property
    def phases(self) -> tuple[tuple[Node, ...], ...]:
        return (*(r.forward for r in self.regions), *(r.backward for r in reversed(self.regions)))

    def mirror(self, phase: int) -> int:
        """The backward phase of a forward one, and the reverse."""
        return len(self.phases) - 1 - phase

    @cached_property
    def phase(self) -> dict[Node, int]:
        return {node: index for index, nodes in enumerate(self.phases) for node in nodes}

    @property
    def nodes(self) -> Iterator[Node]:
        return iter(self.phase)

    def region_at(self, phase: int) -> int:
        return min(phase, self.mirror(phase))

    def region_of(self, node: Node) -> int:
        return self.region_at(self.phase[node])

    def is_forward(self, node: Node) -> bool:
        return self.phase[node] < len(self.regions)

    @cached_property
    def producer(self) -> dict[Value, Node]:
        return {value: node for node in self.nodes for value in node.results}

    @cached_property
    def consumers(self) -> dict[Value, list[Node]]:
        found: dict[Value, list[Node]] = {value: [] for value in self.producer}
        for node in self.nodes:
            for use in node.uses:
                found[use.value].append(node)
        return found

    @cached_property
    def types(self) -> frozenset[TensorType]:
        """Of all values, and of all views of them."""
        return frozenset({use.type for node in self.nodes for use in node.uses} | {x.type for x in self.producer})

    @cached_property
    def parameters(self) -> dict[int, Node]:
        """The parameter nodes, by port."""
        return {node.port: node for node in self.nodes if node.role is Role.PARAMETER}

    def parameter_of(self, node: Node) -> Node | None:
        """The parameter whose gradient or new value `node` is. The two are stored in one layout."""
        return self.parameters.get(node.port) if node.role in (Role.GRADIENT, Role.UPDATE) else None

    def leader_of(self, node: Node) -> Node:
        """The source or sink whose layout `node` shares: a gradient's or update's source, a tangent's output."""
        return self._leaders.get(node, node)

    @cached_property
    def _leaders(self) -> dict[Node, Node]:
        sources = {node.port: node for node in self.nodes if node.role in (Role.PARAMETER, Role.INPUT)}
        outputs = {node.port: node for node in self.nodes if node.role is Role.OUTPUT}
        among = {Role.GRADIENT: sources, Role.UPDATE: sources, Role.TANGENT: outputs}
        return {node: among[node.role][node.port] for node in self.nodes if node.port in among.get(node.role, ())}

    @cached_property
    def region_kinds(self) -> tuple[int, ...]:
        """For each region, a number that it shares with those that do the same work."""
        kinds: dict[Hashable, int] = {}
        return tuple(kinds.setdefault(self._work_of(region), len(kinds)) for region in self.regions)

    def _work_of(self, region: Region) -> Hashable:
        values = [*region.inputs, *(value for node in region.nodes for value in node.results)]
        number = {value: i for i, value in enumerate(values)}
        own = set(region.nodes)
        key: list[Hashable] = [len(region.forward), *(value.type for value in region.inputs)]
        for node in region.nodes:
            uses = tuple((number[use.value], use.views) for use in node.uses)
            results = tuple((value.type, own.issuperset(self.consumers[value])) for value in node.results)
            parameter = self.parameter_of(node)
            tied = parameter and (number[parameter.results[0]] if parameter in own else parameter)
            key.append((node.role, node.when, node.call, uses, results, tied))
        return tuple(key)

    def share_of(self, node: Node) -> float:
        """How many times a node runs for each microbatch."""
        return 1 / len(self.microbatches.sizes) if self.microbatches and node.when is not When.EACH else 1

    @cached_property
    def fingerprint(self) -> str:
        if self.microbatches:
            return self.microbatches.fingerprint
        digest = hashlib.sha256()
        shown = cache(lambda types: repr(list(types)))
        for node in self.nodes:
            uses = [(use.value.name, [view.text for view in use.views]) for use in node.uses]
            types = shown(tuple(value.type for value in node.results))
            digest.update(f"{node.name}{node.role}{node.port}{node.call and node.call.text}{uses}{types}".encode())
        return digest.hexdigest()[:32]


def once_per_graph(function: Callable[[Graph], T]) -> Callable[[Graph], T]:
    """Keep a function's result with its graph, which never changes. Callers must not change the result either."""

    @wraps(function)
    def cached(graph: Graph) -> T:
        if function not in graph.facts:
            graph.facts[function] = function(graph)
        return graph.facts[function]  # type: ignore[no-any-return]

    return cached
