"""A cache splits by batch, by head and by a head's features. It is written where it is stored."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from autopar.analysis.rules.rule import Rule
from autopar.analysis.rules.signature import signature
from autopar.analysis.rules.table import register_rule
from autopar.ir.graph import Call, Graph, Value, once_per_graph
from autopar.ops.decoding import appended


@once_per_graph
def caches(graph: Graph) -> frozenset[Value]:
    return frozenset(node.uses[0].value for node in graph.nodes if node.call and node.call.op is appended)


def _effort(call: Call) -> tuple[float, int]:
    return 2 * call.operands[1].nbytes / max(1, sum(type.nbytes for type in (*call.operands, *call.results))), 1


@register_rule(appended, effort=_effort, recomputable=False)
def append(call: Call, *_: Any) -> Rule:
    def local(_: Any, cache: Tensor, new: Tensor, slots: Tensor, returns_cache: bool) -> Tensor:
        cache.index_copy_(2, slots, new.narrow(2, new.size(2) - slots.size(0), slots.size(0)).to(cache.dtype))
        return cache if returns_cache else new

    rule = signature(call, "batch head _ d, batch head _ d, _ -> batch head _ d", local=local)
    return replace(rule, factors=tuple(replace(factor, loops=False) for factor in rule.factors))
