"""The graph passes, as a list in the order in which they run."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from autopar.analysis.regions import cut
from autopar.compiler.dump import PassLog
from autopar.frontend.captured import Mode
from autopar.frontend.origin import Origin
from autopar.frontend.quantization import Codec
from autopar.ir.graph import Graph, Node
from autopar.ir.sizes import Symbols, symbols_of
from autopar.passes.compact_tokens.moves import Compaction
from autopar.passes.compact_tokens.rewrite import compact_tokens
from autopar.passes.float8 import in_float8
from autopar.passes.fused_loss import fuse_loss
from autopar.passes.live_tokens import skip_dead_tokens
from autopar.passes.picked_token import compute_picked_token
from autopar.passes.quantized import with_packed_weights
from autopar.passes.stable_order import in_stable_order

LEAST_FLOAT8 = {"cpu": 64, "cuda": 1024}
"""The rows and columns of the smallest weight that runs in float8. A CPU only emulates that."""


@dataclass(frozen=True)
class PassContext:
    """What a pass may know beside its graph."""

    mode: Mode
    symbols: Symbols | None
    """None if all sizes are numbers."""
    codecs: Mapping[str, Codec]
    """By name, the weights that have yet to be quantized."""
    compaction: Compaction | None = None
    """If the graph is to run on the live tokens alone."""


@dataclass(frozen=True)
class Pass:
    """A rewrite of the graph. Up to "regions" that is a row of nodes with their origins, and from then on a `Graph`."""

    name: str
    run: Callable[[Any, PassContext], Any]
    applies: Callable[[PassContext], bool] = lambda _: True


def _live_tokens(nodes: Mapping[Node, Origin], context: PassContext) -> Mapping[Node, Origin]:
    if context.compaction:
        return compact_tokens(nodes, context.mode.device, context.compaction)
    return skip_dead_tokens(nodes, context.mode.device)


PASSES = (
    Pass("stable_order", lambda nodes, _: in_stable_order(nodes)),
    Pass("picked_token", lambda nodes, _: compute_picked_token(nodes)),
    Pass("fused_loss", lambda nodes, _: fuse_loss(nodes), lambda c: c.mode.fuses_loss),
    Pass("live_tokens", _live_tokens, lambda c: not c.mode.float8),
    Pass("regions", lambda nodes, c: cut(nodes, c.symbols)),
    Pass("quantized", lambda graph, c: with_packed_weights(graph, c.codecs), lambda c: bool(c.codecs)),
    Pass("float8", lambda graph, c: in_float8(graph, LEAST_FLOAT8[c.mode.device]), lambda c: c.mode.float8),
)


def run_passes(nodes: Mapping[Node, Origin], context: PassContext, pass_log: PassLog) -> Graph:
    """The graph that the planner gets, given the nodes that `lift` made."""
    graph: Any = nodes
    for each in PASSES:
        if each.applies(context):
            graph = each.run(graph, context)
            pass_log.finished(each.name, graph)
    assert isinstance(graph, Graph)
    return graph


def compact_graph(nodes: Mapping[Node, Origin], context: PassContext, name: str, compaction: Compaction) -> Graph:
    """The graph of the same nodes that runs on the live tokens alone. Raises Unproved."""
    context = replace(context, symbols=symbols_of(compaction.width), compaction=compaction)
    return run_passes(nodes, context, PassLog(f"{name}-compact"))
