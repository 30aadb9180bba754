"""`Traced`: what the tracer and the passes hand to the planner and the runtime."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from autopar.errors import CannotSplit, PlanError
from autopar.frontend.captured import Capture
from autopar.ir.graph import Graph, Node, Role
from autopar.ir.options import Options
from autopar.ir.plan import ModelEntry, PlanData, TensorEntry
from autopar.ir.sizes import Lengths, hint
from autopar.passes.compact_tokens.moves import Compaction
from autopar.passes.own_rows import OwnRows
from autopar.passes.specialize import specialize
from autopar.passes.splitting import Splitter

LARGE_OUTPUT = 4 * 2**20
"""In bytes. A smaller one takes less time to gather than the ranks would spend agreeing not to."""


@dataclass(frozen=True)
class Traced:
    """The graph of one way of calling a model, with what it takes to feed that graph and to rebuild the result."""

    capture: Capture
    graph: Graph
    constants: list[Tensor]
    used: list[int]
    """For each of the graph's input ports, its place among the capture's inputs and the constants."""
    reach: list[frozenset[int]]
    """For each output, the ports that get a gradient through it."""
    model: ModelEntry
    inputs: dict[str, TensorEntry]
    decomposed: dict[str, int]
    compact_graph: Callable[[Compaction], Graph]
    """Runs the passes again, for a graph on the live tokens alone. Raises Unproved."""
    compaction: Compaction | None = None
    """If the graph is one of those."""
    own_rows: OwnRows | None = None
    """If each rank runs the graph at sizes of its own."""
    unpacked: Mapping[str, int] = field(default_factory=dict)
    """By name, the elements of each quantized weight. The graph has only its bytes."""

    def ports(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The graph's inputs, given the state's tensors and then the arguments'."""
        everything = [*tensors, *self.constants]
        return [everything[index] for index in self.used]

    def at(self, lengths: Lengths | None) -> "Traced":
        """A symbolic trace as if it had been made at these lengths. With None, the trace itself."""
        if lengths is None or self.graph.symbols is None:
            return self
        graph = specialize(self.graph, lengths)
        inputs = {name: replace(x, shape=tuple(map(lengths, x.shape))) for name, x in self.inputs.items()}
        return replace(self, graph=graph, inputs=inputs, model=replace(self.model, fingerprint=graph.fingerprint))

    def compacted(self, compaction: Compaction) -> "Traced":
        """With the graph for batches that have much padding. It has the same ports. Raises Unproved."""
        graph = self.compact_graph(compaction)
        model = replace(self.model, fingerprint=graph.fingerprint)
        return replace(self, graph=graph, model=model, compaction=compaction)

    @functools.cached_property
    def reserved(self) -> Lengths | None:
        """For inputs of fixed shapes: the sizes to plan for, if some depend on values."""
        symbols = self.graph.symbols
        return symbols.reserving(Lengths(symbols, {})) if symbols else None

    @functools.cached_property
    def planned(self) -> "Traced":
        return self.at(self.reserved)

    @functools.cached_property
    def enables_grad(self) -> bool:
        """Whether an output records gradients although the call does not."""
        return not self.model.grad and any(self.reach)

    @functools.cached_property
    def copied(self) -> frozenset[int]:
        """The ports of the inputs that may change before backward."""
        return frozenset(port for port, index in enumerate(self.used) if index in self.capture.copied)

    @functools.cached_property
    def read_late(self) -> frozenset[int]:
        """The ports of the inputs that only the model's own backward code reads."""
        return frozenset(port for port, index in enumerate(self.used) if index in self.capture.read_late)

    @functools.cached_property
    def splitter(self) -> Splitter:
        arguments = range(len(self.capture.names) - len(self.inputs), len(self.capture.names))
        ports = [port for port, index in enumerate(self.used) if index in arguments]
        return Splitter(self.graph, ports, self.compaction.groups if self.compaction else None)

    @functools.cached_property
    def has_its_loss(self) -> bool:
        """Whether one scalar has a gradient, and reaches all that the other outputs do. An auxiliary loss does not."""
        scalars = [node.port for node in self.graph.nodes if node.role is Role.TANGENT and not node.type.ndim]
        return len(scalars) == 1 and all(ports <= self.reach[scalars[0]] for ports in self.reach)

    def graph_for(self, plan: PlanData, is_last: bool = False) -> Graph:
        """The graph that a plan's decisions are about. With microbatches, that of the first, or of the last."""
        if (entry := plan.pipeline) is None:
            return self.graph
        if sum(entry.rows) != self.splitter.rows:
            raise PlanError(f"the plan is for a batch of {sum(entry.rows)} rows, not {self.splitter.rows}")
        try:
            rows = entry.rows[-1] if is_last else entry.rows[0]
            return self.splitter.graph(entry.rows, rows, entry.least_regions, entry.holds_weights)
        except CannotSplit as error:
            raise PlanError(f"the plan has microbatches or stages, but {error}") from None

    def batched(self, options: Options) -> frozenset[Node]:
        """The inputs and outputs of which each rank holds only its own rows."""
        if self.own_rows:
            return frozenset(node for node in self.graph.nodes if node.name in self.own_rows.ends)
        arguments = enumerate(self.inputs.items(), len(self.capture.names) - len(self.inputs))
        rows = {index: x.shape[:1] for index, (name, x) in arguments if options.has_own_rows(name, len(x.shape))}

        def has_rows(node: Node) -> bool:
            if node.role is Role.INPUT:
                return self.used[node.port] in rows
            if node.role is not Role.OUTPUT or node.port >= self.returned or not node.type.ndim:
                return False
            is_large = self.is_for_a_loss(node.port, options) and hint(node.type.nbytes) >= LARGE_OUTPUT
            return is_large or node.type.shape[:1] in rows.values()

        return frozenset(filter(has_rows, self.graph.nodes))

    @property
    def returned(self) -> int:
        """How many of the outputs, from the first, the caller gets. The model stores the others."""
        return len(self.reach) - self.capture.stored

    def is_for_a_loss(self, output: int, options: Options) -> bool:
        """Whether an output has a gradient, and need not be whole until the script reads it so."""
        is_free = options.batch == "global" and options.outputs == "auto" and output < self.returned
        return is_free and bool(self.reach[output])
