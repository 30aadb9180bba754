"""The data of a schedule: instructions on one device's tensors, and the segments that they are grouped into."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple, Protocol

import torch

from autopar.ir.decisions import Compression, Decisions, Strategy
from autopar.ir.graph import Graph, Node, Role, Value, When
from autopar.ir.layout import Layout, Placement


@dataclass(frozen=True, eq=False, slots=True, weakref_slot=True)
class Local:
    """One device's part of a value, in one layout. A converted or recomputed copy is another `Local`."""

    value: Value
    layout: Layout
    when: When = When.EACH
    """When it is complete. Each microbatch has its own of those that are made for `EACH`."""


@dataclass(frozen=True, slots=True)
class Run:
    """Run a node. A source only names an input of the step, and a sink's result is an output of the step."""

    node: Node
    strategy: Strategy
    inputs: tuple[Local, ...]
    outputs: tuple[Local, ...]


@dataclass(frozen=True, slots=True)
class Convert:
    """Change a value's layout, by slicing or by collectives."""

    inputs: tuple[Local]
    outputs: tuple[Local]
    compression: Compression | None = None


@dataclass(frozen=True, slots=True)
class Zeros:
    """Make zeros, in place of a backward instruction that depends only on outputs which got no gradient."""

    inputs: tuple[()]
    outputs: tuple[Local, ...]
    sink: Node | None
    """If it stands for one."""


@dataclass(frozen=True, slots=True)
class Accumulate:
    """Add a microbatch's part to a total, in place. It stands for the `Run` of a `total` node."""

    run: Run

    @property
    def inputs(self) -> tuple[Local, ...]:
        return (*self.run.outputs, *self.run.inputs)

    @property
    def outputs(self) -> tuple[Local, ...]:
        return ()

    @property
    def op(self) -> str:
        assert self.run.node.call is not None
        return str(self.run.node.call.args[1])


Instruction = Run | Convert | Zeros | Accumulate
Order = Sequence[Sequence[Instruction]]
"""The instructions of each of the graph's phases, before there are loops or overlap."""


@dataclass(frozen=True, eq=False)
class Loop:
    """Run `body` on `size` indices of one factor, `width` of them in each turn."""

    size: int
    width: int
    body: tuple[Run | Convert, ...]
    strategies: Mapping[Node, Strategy]
    """With the loop as their last axis."""
    placements: Mapping[Local, Placement]
    """Along the loop, of each value that the body makes."""
    cuts: tuple[tuple[Local, Placement], ...]
    """What the body reads from outside, and how."""
    turns: int = 0
    staggered: bool = False
    """These two as in `Chunking`."""

    @property
    def count(self) -> int:
        return -(-self.size // self.width)

    @property
    def inputs(self) -> tuple[Local, ...]:
        return tuple(dict.fromkeys(local for local, _ in self.cuts))

    @property
    def outputs(self) -> tuple[Local, ...]:
        """All that the body makes. Only those that something else reads are ever whole."""
        return tuple(self.placements)


@dataclass(frozen=True, eq=False)
class Exchange:
    """The gathers of a phase's weights, or the reductions of its gradients, to run beside other phases' compute."""

    instructions: tuple[Run | Convert, ...]
    """Casts, then conversions, then sinks."""
    rounds: int
    """How many collectives follow one another: one for each mesh axis that a conversion crosses."""


@dataclass(frozen=True)
class ExchangePart:
    """One of the points at which an exchange runs.

    Part 0 starts an exchange's first round. Each later part waits for a round, and starts the next if any.
    """

    exchange: Exchange
    index: int

    @property
    def is_last(self) -> bool:
        return self.index == self.exchange.rounds


@dataclass(frozen=True)
class Transfer:
    """The start of copying tensors to the device or off it, or the wait for that. Each input gives one output."""

    fetches: bool
    is_start: bool
    narrow: tuple[torch.dtype | None, ...] = ()
    """At the start of a fetch: for each tensor, the 16-bit dtype in which it may travel, as it is only cast to that."""


@dataclass(frozen=True, eq=False)
class Segment:
    """What is emitted as one function: straight-line instructions, a loop, a part of an exchange, or a transfer."""

    phase: int
    body: tuple[Instruction, ...] | Loop | ExchangePart | Transfer
    inputs: tuple[Local, ...]
    outputs: tuple[Local, ...]
    """What other segments read, or the step returns. An exchange's first part takes, and its last part gives."""

    @property
    def instructions(self) -> Sequence[Instruction | Loop]:
        """The instructions that it runs. An exchange's count in its first part."""
        if isinstance(self.body, Transfer):
            return ()
        if isinstance(self.body, ExchangePart):
            return () if self.body.index else self.body.exchange.instructions
        return (self.body,) if isinstance(self.body, Loop) else self.body


class Computation(StrEnum):
    """What a task does."""

    FORWARD = "F"
    BACKWARD = "B"
    WEIGHTS = "W"  # the part of a backward pass that no other virtual stage waits for
    RETURN = "R"  # of the outputs and updates
    FINISH = "G"  # the return of the gradients


class TaskId(NamedTuple):
    """The name of a task. One that is `SHARED` runs on every stage."""

    computation: Computation
    when: When
    virtual_stage: int

    @property
    def is_forward(self) -> bool:
        """Whether it belongs to the model's call, and not to the script's `backward()`."""
        return self.computation in (Computation.FORWARD, Computation.RETURN)


FORWARD, BACKWARD = (TaskId(each, When.EACH, 0) for each in (Computation.FORWARD, Computation.BACKWARD))
"""The two tasks that compute in a step without microbatches, which is one stage with one microbatch."""


@dataclass(frozen=True, eq=False)
class Task:
    """What a stage runs at a stretch, such as one virtual stage's forward pass for one microbatch."""

    segments: tuple[Segment, ...]
    windows: tuple[Run, ...] = ()
    """These cut a microbatch's rows out of the batch, before the segments run."""
    joins: tuple[Run, ...] = ()
    """These put its rows into a result for the whole batch, afterwards."""
    returned: tuple[Local, ...] = ()

    @cached_property
    def made(self) -> dict[Local, None]:
        return dict.fromkeys(local for segment in self.segments for local in segment.outputs)

    @cached_property
    def totals(self) -> dict[Local, str]:
        """The tensors that it adds a microbatch's part to, each with the operation that combines the parts."""
        instructions = (each for segment in self.segments for each in segment.instructions)
        return {each.inputs[0]: each.op for each in instructions if isinstance(each, Accumulate)}

    @cached_property
    def inputs(self) -> set[Local]:
        """What it reads of other tasks' results and of the step's inputs."""
        return needed_before((*self.windows, *self.segments, *self.joins), self.returned).difference(self.totals)


@dataclass(frozen=True, eq=False)
class Schedule:
    """All that one device does in a step. Every device has the same schedule, or in a pipeline its stage's tasks."""

    graph: Graph
    decisions: Decisions
    order: Order
    tasks: Mapping[TaskId, Task]
    """With microbatches, schedule/pipeline/ puts them in order. Where regions nest, `BACKWARD` repeats some of
    `FORWARD`'s segments."""
    deferred: tuple[Convert, ...] = ()
    """With gradient accumulation, the all-reduces that wait for the last backward pass."""
    handles: Mapping[Local, Local] = field(default_factory=dict)
    """For each tensor that is offloaded, what stands for it meanwhile."""
    abridged: Sequence[Sequence[int]] = ()
    """If the graph is abridged, the phases of the whole graph that each of its phases stands for."""

    @cached_property
    def stands_for(self) -> Sequence[Sequence[int]]:
        """For each phase, those of the whole step that it stands for: itself, unless the graph is abridged."""
        return self.abridged or [(phase,) for phase in range(len(self.order))]

    @cached_property
    def counts(self) -> dict[Local, int]:
        """How many tensors of the whole step each tensor stands for."""
        phases = zip(self.order, map(len, self.stands_for), strict=True)
        counts = {local: count for instructions, count in phases for each in instructions for local in each.outputs}
        return counts | {handle: counts[local] for local, handle in self.handles.items()}

    @property
    def segments(self) -> tuple[Segment, ...]:
        """All tasks' segments, each once."""
        return tuple(dict.fromkeys(segment for task in self.tasks.values() for segment in task.segments))

    @cached_property
    def readers(self) -> Counter[Local]:
        """How many times each tensor is read."""
        instructions = (each for segment in self.segments for each in segment.instructions)
        crossings = (run for task in self.tasks.values() for run in (*task.windows, *task.joins))
        return Counter(local for each in chain(instructions, crossings) for local in each.inputs)

    @cached_property
    def ends(self) -> dict[Node, Local]:
        """The tensor of each source and sink: what the step takes and what it returns."""
        found = ((_end_of(each), each.outputs) for phase in self.order for each in phase)
        return {node: self.handles.get(outputs[0], outputs[0]) for node, outputs in found if node}

    @cached_property
    def kept(self) -> tuple[Local, ...]:
        """The activations: what the forward pass computes and the backward pass reads."""
        needed = set[Local]().union(*(task.inputs for each, task in self.tasks.items() if not each.is_forward))
        forward = (task for each, task in self.tasks.items() if each.is_forward)
        return tuple(local for task in forward for local in task.made if local in needed)

    def ports(self, *roles: Role) -> dict[int, Local]:
        """The ends with these roles, by port."""
        return dict(sorted((node.port, local) for node, local in self.ends.items() if node.role in roles))


class Wired(Protocol):
    """Anything that reads and makes tensors: an instruction, a segment, or its code."""

    @property
    def inputs(self) -> Sequence[Local]: ...

    @property
    def outputs(self) -> Sequence[Local]: ...


def needed_before(segments: Sequence[Wired], results: Sequence[Local] = ()) -> set[Local]:
    """The tensors that must exist before `segments` run, if `results` must exist afterwards."""
    alive = set(results)
    for segment in reversed(segments):
        alive.difference_update(segment.outputs)
        alive.update(segment.inputs)
    return alive


def flattened(instructions: Sequence[Instruction | Loop]) -> Iterator[Instruction]:
    for instruction in instructions:
        yield from instruction.body if isinstance(instruction, Loop) else (instruction,)


def structure(instructions: Sequence[Instruction]) -> Hashable:
    """A key that is equal for runs of instructions that do the same to tensors of the same types."""
    number: dict[Local, int] = {}
    described: list[Any] = []
    for each in instructions:
        wires = tuple(number.setdefault(local, len(number)) for local in (*each.inputs, *each.outputs))
        views = tuple(use.views for use in each.node.uses) if isinstance(each, Run) else ()
        kind = each.op if isinstance(each, Accumulate) else (type(each), getattr(each, "compression", None))
        described.append((wires, views, (each.node.call, each.strategy) if isinstance(each, Run) else kind))
    return *described, *((local.value.type, local.layout) for local in number)


def is_source(instruction: object) -> bool:
    return isinstance(instruction, Run) and instruction.node.call is None and not instruction.inputs


def _end_of(instruction: object) -> Node | None:
    if isinstance(instruction, Zeros):
        return instruction.sink
    return instruction.node if isinstance(instruction, Run) and instruction.node.call is None else None


def is_sink(instruction: object) -> bool:
    if isinstance(instruction, Zeros):
        return instruction.sink is not None
    return isinstance(instruction, Run) and instruction.node.call is None and bool(instruction.inputs)
