"""Computing only the token that the model picks, as a classifier does its first, wherever tokens do not mix.

before:  y = mm(x, w)[:, 0]        dw = mm(pad(dy).T, x)
after:   y = mm(x[:, 0], w)        dw = mm(dy.T, x[:, 0])

In backward the pad of zeros sinks towards its readers, and then in both passes the slices rise towards their makers.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from autopar import ops
from autopar.analysis.cost import flops
from autopar.analysis.rules import Factor, rule_of
from autopar.frontend.origin import Origin
from autopar.ir.graph import Call, Node, Slot, TensorType, Use, Value
from autopar.ir.layout import P, R, Shard
from autopar.ir.sizes import divides, is_same, settled, surely
from autopar.passes.fused_loss import is_linear
from autopar.passes.views import narrow, permute, reshape

aten = torch.ops.aten

Origins = Mapping[Node, Origin]
WORTHWHILE = 0.005
"""Of the step's FLOPs. The last block then differs from the others, and takes a solve and code of its own."""
_LINEAR_IN_FIRST = frozenset(
    """gelu_backward silu_backward tanh_backward sigmoid_backward threshold_backward native_layer_norm_backward
    rms_norm_backward gated_backward""".split()
)


@dataclass(frozen=True, eq=False)
class _Pick:
    """One of every `count` indices along `dim`."""

    dim: int
    count: int
    index: int

    def is_like(self, other: "_Pick") -> bool:
        return is_same((self.dim, self.count, self.index), (other.dim, other.count, other.index))

    def shrunk(self, type: TensorType) -> TensorType:
        return self._with(type, settled(type.shape[self.dim] // self.count))

    def of(self, x: Use) -> Use:
        small = self.shrunk(x.type)
        if is_same([x.type.shape[self.dim]], [self.count]):
            return narrow(x, self.dim, self.index, 1)
        apart = reshape(x, self._with(x.type, small.shape[self.dim], self.count).shape)
        return reshape(narrow(apart, self.dim + 1, self.index, 1), small.shape)

    def apart(self, small: TensorType, size: int) -> TensorType:
        return self._with(small, small.shape[self.dim], size)

    def _with(self, type: TensorType, *sizes: int) -> TensorType:
        return TensorType((*type.shape[: self.dim], *sizes, *type.shape[self.dim + 1 :]), type.dtype)


def compute_picked_token(origins: Origins) -> Origins:
    found = _raise_slices(_sink_pads(origins))
    before, after = (sum(flops(node.call) for node in nodes if node.call) for nodes in (origins, found))
    return found if before - after > WORTHWHILE * before else origins


def _sink_pads(origins: Origins) -> Origins:
    producer = {value: node for node in origins for value in node.results}
    sparse: dict[Value, tuple[Use, _Pick]] = {}
    """The values that are zero but for a pick, with what they hold there."""
    padded: dict[Value, Use] = {}
    found: dict[Node, Origin] = {}

    def whole(use: Use, origin: Origin) -> Use:
        if use.value in sparse and use.value not in padded:
            found[pad := _pad(use.value, *sparse[use.value], producer[use.value])] = origin
            padded[use.value] = reshape(Use(pad.results[0]), use.value.type.shape)
        return Use(padded[use.value].value, padded[use.value].views + use.views) if use.value in sparse else use

    for node, origin in origins.items():
        if origin.backward and (pick := _pad_pick(node)):
            sparse[node.results[0]] = whole(node.uses[0], origin), pick
            continue
        given = {
            i: x
            for i, use in enumerate(node.uses)
            if use.value in sparse and (x := _viewed(*sparse[use.value], use.views))
        }
        picks = next((_picks(node, i, pick) for i, (_, pick) in given.items()), None)
        small = {i: x for i, (x, pick) in given.items() if picks and (own := picks[i]) and own.is_like(pick)}
        if not (picks and _keeps_zeros(node, set(small), producer)):
            is_dense = sparse.keys().isdisjoint(use.value for use in node.uses)
            found[node if is_dense else replace(node, uses=tuple(whole(use, origin) for use in node.uses))] = origin
            continue
        uses = [small.get(i) or _taken(whole(use, origin), picks[i]) for i, use in enumerate(node.uses)]
        found[new := _on_picks(node, uses, picks[len(uses) :])] = origin
        pairs = zip(node.results, new.results, picks[len(uses) :], strict=True)
        sparse.update((old, (Use(value), pick)) for old, value, pick in pairs if pick)
    return found


def _raise_slices(origins: Origins) -> Origins:
    nodes = list(origins)
    readers: dict[Value, list[tuple[int, int]]] = defaultdict(list)
    for at, node in reversed(list(enumerate(nodes))):
        reads = [(result, *reader) for result, value in enumerate(node.results) for reader in readers[value]]
        sliced = [_slice_pick(nodes[reader].uses[position]) for _, reader, position in reads]
        picks = _picks(node, len(node.uses) + reads[0][0], sliced[0]) if reads and sliced[0] else None
        made = picks[len(node.uses) :] if picks else []
        pairs = zip(reads, sliced, strict=True)
        if picks and all(made) and all(pick and (own := made[i]) and pick.is_like(own) for (i, *_), pick in pairs):
            nodes[at] = node = _on_picks(node, list(map(_taken, node.uses, picks)), made)
            for result, reader, position in reads:
                uses, pick = list(nodes[reader].uses), made[result]
                assert pick is not None
                uses[position] = _past_slice(Use(node.results[result]), pick, uses[position].views)
                nodes[reader] = replace(nodes[reader], uses=tuple(uses))
        for position, use in enumerate(node.uses):
            readers[use.value].append((at, position))
    return dict(zip(nodes, origins.values(), strict=True))


def _picks(node: Node, position: int, pick: _Pick) -> list[_Pick | None] | None:
    """For each operand and result, what goes with a pick of one of them. None for one that lacks that loop."""
    call = node.call
    if call is None or not (call.op.namespace == "aten" or call.op in ops.DEFINITIONS):
        return None
    rule, types = rule_of(call), (*call.operands, *call.results)

    def fits(factor: Factor) -> bool:
        placements = (*factor.operands, *factor.results)
        sizes = [type.shape[p.dim] for p, type in zip(placements, types, strict=True) if isinstance(p, Shard)]
        is_plain = all(
            isinstance(p, Shard) or p == (R if i < len(call.operands) else P) for i, p in enumerate(placements)
        )
        return (
            getattr(placements[position], "dim", None) == pick.dim
            and is_plain
            and is_same(sizes, [factor.size] * len(sizes))
        )

    factor = next(filter(fits, rule.factors), None)
    if factor is None or (rule.local and call.name not in _LINEAR_IN_FIRST):  # it has sizes among its arguments
        return None
    return [replace(pick, dim=p.dim) if isinstance(p, Shard) else None for p in (*factor.operands, *factor.results)]


def _on_picks(node: Node, uses: Sequence[Use], picks: Sequence[_Pick | None]) -> Node:
    assert node.call is not None
    pairs = zip(node.results, picks, strict=True)
    results = tuple(Value(value.name, pick.shrunk(value.type)) if pick else value for value, pick in pairs)
    call = replace(node.call, operands=tuple(x.type for x in uses), results=tuple(x.type for x in results))
    return replace(node, uses=tuple(uses), results=results, call=call)


def _taken(use: Use, pick: _Pick | None) -> Use:
    return pick.of(use) if pick else use


def _keeps_zeros(node: Node, zeros: set[int], producer: Mapping[Value, Node]) -> bool:
    assert node.call is not None
    if node.call.name in _LINEAR_IN_FIRST:
        return 0 in zeros
    if node.call.op in (aten.add.Tensor, aten.sub.Tensor):
        return zeros == {0, 1}
    return node.call.op is not aten.where.self and any(is_linear(node, {i}, producer) for i in zeros)


def _pad_pick(node: Node) -> _Pick | None:
    """If the node puts zeros around a single index."""
    if node.call is None or node.call.op is not aten.constant_pad_nd.default or node.call.args[2]:
        return None
    shape, widths = node.uses[0].type.shape, node.call.args[1]
    dim = len(shape) - len(widths) // 2
    is_single = is_same([*widths[:-2], *shape[dim : dim + 1]], [0] * (len(widths) - 2) + [1])
    return (
        _Pick(dim, node.results[0].type.shape[dim], widths[-2])
        if is_single and all(surely(x >= 0) for x in widths)
        else None
    )


def _pad(value: Value, small: Use, pick: _Pick, maker: Node) -> Node:
    operand, result = reshape(small, pick.apart(small.type, 1).shape), pick.apart(small.type, pick.count)
    widths = [0, 0] * (small.type.ndim - pick.dim - 1) + [pick.index, settled(pick.count - pick.index - 1)]
    call = Call(aten.constant_pad_nd.default, [Slot(0), widths, 0], {}, (operand.type,), (result,), (0,))
    name = f"{value.name}.padded"
    return replace(maker, name=name, uses=(operand,), results=(Value(name, result),), call=call)


def _across(pick: _Pick, view: Call, backwards: bool = False) -> _Pick | None:
    """A pick on one side of a reshape or a permutation, as it is on the other."""
    if view.op is aten.permute.default:
        return replace(pick, dim=view.args[1][pick.dim] if backwards else view.args[1].index(pick.dim))
    here, there = (type.shape for type in (*view.operands, *view.results)[:: -1 if backwards else 1])
    for dim in range(len(there)) if view.op is aten.reshape.default else ():
        if is_same([math.prod(there[dim + 1 :])], [math.prod(here[pick.dim + 1 :])]) and divides(
            pick.count, there[dim]
        ):
            return replace(pick, dim=dim)
    return None


def _viewed(small: Use, pick: _Pick, views: Sequence[Call]) -> tuple[Use, _Pick] | None:
    """The picked part of a value, after views that were meant for the whole."""
    for view in views:
        if (moved := _across(pick, view)) is None:
            return None
        pick, is_permuted = moved, view.op is aten.permute.default
        small = permute(small, view.args[1]) if is_permuted else reshape(small, pick.shrunk(view.results[0]).shape)
    return small, pick


def _first_slice(views: Sequence[Call]) -> int | None:
    return next((at for at, view in enumerate(views) if view.op is aten.slice.Tensor), None)


def _slice_pick(use: Use) -> _Pick | None:
    """If all that is read of the value is a pick."""
    if (at := _first_slice(use.views)) is None:
        return None
    (_, dim, index, *_), (before,), (after,) = use.views[at].args, use.views[at].operands, use.views[at].results
    pick = _Pick(dim, before.shape[dim], index) if is_same([after.shape[dim]], [1]) else None
    for view in reversed(use.views[:at]):
        pick = pick and _across(pick, view, backwards=True)
    return pick


def _past_slice(small: Use, pick: _Pick, views: Sequence[Call]) -> Use:
    at = _first_slice(views)
    found = _viewed(small, pick, views[:at])
    assert at is not None and found is not None
    return Use(small.value, (*found[0].views, *views[at + 1 :]))
