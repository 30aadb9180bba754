"""Which digits of each factor are worth splitting.

The leading digit always is. An inner one is only if some other node's leading digit arrives there through
views: the sequence inside (batch seq), the heads inside (3 heads d). A long sequence may also be split by its last
digit, which deals its tokens out one by one. Every device then has early and late tokens of each document alike.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator

from autopar import ops
from autopar.analysis.cost import is_heavy
from autopar.analysis.propagation import splits_following, value_placements
from autopar.analysis.rules import Factor, rule_of
from autopar.analysis.rules.ring import RING, has_uneven_work
from autopar.analysis.strategies import split_call
from autopar.ir.decisions import Split
from autopar.ir.graph import Call, Node, Value
from autopar.ir.layout import Shard
from autopar.solver.problem import Twins

MAX_DIGITS = 3
"""For each factor."""
LONG = 4
"""A sequence with this many times as many tokens as its queries have features is worth dealing out, and a ring."""


def find_splits(twins: Twins, size: int) -> dict[Node, list[Split]]:
    """For each leading node that computes, the splits to try on a mesh axis of this size."""
    calls = {node: node.call for node in twins.count if node.call}
    ends: dict[Value, dict[tuple[Node, int], None]] = defaultdict(dict)
    values: dict[tuple[Node, int], dict[Value, None]] = defaultdict(dict)
    for node, twin in twins.node.items():
        for position, value in enumerate((*(use.value for use in node.uses), *node.results) if node.call else ()):
            ends[twins.value[value]][twin, position] = values[twin, position][twins.value[value]] = None

    leading = {
        node: [x for x in rule_of(call).factors if size > 1 and x.size % size == 0 and not x.communicates]
        for node, call in calls.items()
    }
    found = {node: dict.fromkeys(Split(factor.name) for factor in factors) for node, factors in leading.items()}
    digits = Counter((node, factor.name) for node, factors in leading.items() for factor in factors)
    seen: set[tuple[Value, Shard]] = set()

    def spread(node: Node, split: Split) -> Iterator[tuple[Node, Split]]:
        """The splits of the neighbours that follow from this one, along the edges that it is new to."""
        strategy = split_call(calls[node], (split,), (size,))
        for position, placement in enumerate(value_placements(node, strategy, size) if strategy else ()):
            for value in values[node, position]:
                if isinstance(placement, Shard) and (value, placement) not in seen:
                    seen.add((value, placement))
                    for other, at in ends[value]:
                        yield from ((other, each) for each in splits_following(other, at, placement, size))

    long = [node for node, call in calls.items() if _is_long(call, size)]
    for heavy in (True, False):  # matmuls and attention choose first
        seeds = [(node, factor) for node in calls if is_heavy(node) == heavy for factor in leading[node]]
        queue = deque((node, Split(f.name)) for node, f in seeds if heavy or _is_outer(calls[node], f))
        for node in filter(lambda node: heavy and has_uneven_work(calls[node]), long):
            dealt = Split("query", calls[node].named["q"].shape[2] // size)
            found[node][dealt] = None
            queue.append((node, dealt))
        while queue:
            for node, split in spread(*queue.popleft()):
                if split not in found[node] and digits[node, split.factor] < MAX_DIGITS:
                    found[node][split] = None
                    digits[node, split.factor] += 1
                if split in found[node]:
                    queue.append((node, split))
    for node in (node for node in long if RING in rule_of(calls[node]).by_name):
        found[node] |= dict.fromkeys([Split(RING, split.outer) for split in found[node] if split.factor == "query"])
    return {node: list(splits) for node, splits in found.items()}


def _is_long(call: Call, size: int) -> bool:
    """Whether it is attention over a long sequence, which an axis of this size divides."""
    if call.op not in (ops.attention, ops.attention_backward) or size == 1:
        return False
    _, heads, queries, width = call.named["q"].shape
    return bool(queries >= LONG * heads * width and queries % size == 0)


def _is_outer(call: Call, factor: Factor) -> bool:
    """The last dim of an elementwise operator, such as one head's features, is not worth following."""
    placement = factor.results[0] if factor.results else None
    return isinstance(placement, Shard) and placement.dim < call.results[0].ndim - 1
