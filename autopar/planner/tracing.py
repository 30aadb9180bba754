"""From one call of a model to the graph of its forward and backward pass."""

import contextlib
import functools
import gc
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from autopar.analysis.regions import cut
from autopar.errors import AutoparError, CannotSplit, PlanError
from autopar.frontend.capture import capture
from autopar.frontend.features import Feature
from autopar.frontend.hints import Knowledge, Lessons
from autopar.frontend.python_state.state import State
from autopar.frontend.quantization import codecs_of
from autopar.frontend.structure import Arguments
from autopar.frontend.tracer import Capture, Mode, symbols_in
from autopar.ir.graph import Graph, Node, Role, TensorType
from autopar.ir.options import Options
from autopar.ir.plan import ModelEntry, PlanData, TensorEntry
from autopar.ir.sizes import Lengths, hint
from autopar.passes.float8 import in_float8
from autopar.passes.fused_loss import fuse_loss
from autopar.passes.lift import lift
from autopar.passes.live_tokens import skip_dead_tokens
from autopar.passes.own_rows import OwnRows
from autopar.passes.picked_token import compute_picked_token
from autopar.passes.quantized import with_packed_weights
from autopar.passes.settled_order import settle_order
from autopar.passes.specialize import has_symbols, specialize
from autopar.passes.splitting import Splitter
from autopar.planner.describe import tensor_entry
from autopar.planner.skips import settle_skips

log = logging.getLogger("autopar")

LARGE_OUTPUT = 4 * 2**20
"""In bytes. A smaller one takes less time to gather than the ranks would spend agreeing not to."""
LEAST_FLOAT8 = (64, 1024)
"""The rows and columns of the smallest weight that runs in float8: where it is emulated, and on a GPU."""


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
    own_rows: OwnRows | None = None
    """If each rank runs the graph at sizes of its own."""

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
    def splitter(self) -> Splitter:
        arguments = range(len(self.capture.names) - len(self.inputs), len(self.capture.names))
        return Splitter(self.graph, [port for port, index in enumerate(self.used) if index in arguments])

    @functools.cached_property
    def has_its_loss(self) -> bool:
        """Whether one scalar has a gradient, and reaches all that the other outputs do. An auxiliary loss does not."""
        scalars = [node.port for node in self.graph.nodes if node.role is Role.TANGENT and not node.type.ndim]
        return len(scalars) == 1 and all(ports <= self.reach[scalars[0]] for ports in self.reach)

    def graph_for(self, plan: PlanData, is_narrow: bool = False) -> Graph:
        """The one that a plan's decisions are about: with microbatches, that of the widest, or of the narrowest."""
        if (entry := plan.pipeline) is None:
            return self.graph
        if sum(entry.rows) != self.splitter.rows:
            raise PlanError(f"the plan is for a batch of {sum(entry.rows)} rows, not {self.splitter.rows}")
        try:
            return self.splitter.graph(entry.rows, entry.rows[-is_narrow], entry.least_regions, entry.holds_weights)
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


@contextlib.contextmanager
def collecting_seldom() -> Iterator[None]:
    """A graph is millions of objects that stay, and Python's collector would go over them again and again."""
    thresholds = gc.get_threshold()
    gc.set_threshold(max(thresholds[0], 200_000) if thresholds[0] else 0, *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@collecting_seldom()
def trace(
    model: nn.Module, forward: Callable[..., Any], arguments: Arguments, mode: Mode, knowledge: Knowledge | None = None
) -> tuple[Traced, State]:
    """Trace `forward`, the model's own, into a graph. Also returns the model's state that the graph holds for."""
    log.info("tracing %s", type(model).__name__)
    known = knowledge or Knowledge()

    def attempt(lessons: Lessons) -> Capture:
        return capture(model, forward, arguments, mode, Knowledge(lessons, {}, known.arguments))[0]

    captured, state = capture(model, forward, arguments, mode, known)
    while not symbols_in(arguments.tensors) and settle_skips(captured, known.lessons, attempt):
        captured, state = capture(model, forward, arguments, mode, known)
    try:
        lifted = lift(captured, Feature.SHARED_MARKS in mode.features)
    except AutoparError as error:
        if not (captured.symbols and captured.symbols.late) or symbols_in(arguments.tensors):
            raise
        log.info("sizes that depend on values stay numbers: %s", error)
        known.lessons.bans_symbols = True
        return trace(model, forward, arguments, mode, known)
    del captured.module  # its fake tensors are many, and nothing needs them any more
    is_symbolic = captured.symbols and (symbols_in(arguments.tensors) or any(map(has_symbols, lifted.nodes)))
    nodes = settle_order(lifted.nodes) if Feature.SETTLED_ORDER in mode.features else lifted.nodes
    nodes = compute_picked_token(nodes) if Feature.PICKED_TOKEN in mode.features else nodes
    nodes = fuse_loss(nodes) if mode.fuses_loss else nodes
    nodes = skip_dead_tokens(nodes) if Feature.LIVE_TOKENS in mode.features and not mode.float8 else nodes
    graph = cut(nodes, captured.symbols if is_symbolic else None)
    if codecs := codecs_of(model, mode.quantize):
        graph = with_packed_weights(graph, codecs)
    if mode.float8:
        graph = in_float8(graph, LEAST_FLOAT8[Feature.REAL_FLOAT8 in mode.features])
    autocast = str(mode.autocast.dtype).removeprefix("torch.") if mode.autocast.dtype else None
    features = tuple(sorted(feature.value for feature in mode.features))
    entry = ModelEntry(type(model).__name__, graph.fingerprint, model.training, mode.grad, autocast, features)
    inputs = {n: tensor_entry(TensorType.of(t)) for n, t in zip(arguments.names, arguments.tensors, strict=True)}
    reach = [frozenset(port for port, i in enumerate(lifted.used) if i in ends) for ends in captured.reach]
    return Traced(captured, graph, lifted.constants, lifted.used, reach, entry, inputs, dict(+lifted.decomposed)), state
