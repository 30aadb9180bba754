"""Computing only the token that the model picks, as a classifier does its first, wherever tokens do not mix.

before:  y = mm(x, w)[:, 0]        dw = mm(pad(dy).T, x)
after:   y = mm(x[:, 0], w)        dw = mm(dy.T, x[:, 0])

In backward the pad of zeros sinks towards its readers, and then in both passes the slices rise towards their makers.
"""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from autopar import ops
from autopar.analysis.cost import flops
from autopar.analysis.linearity import keeps_zeros
from autopar.analysis.propagation import after_views, before_views, strategies_keeping
from autopar.analysis.rules import rule_of
from autopar.analysis.rules.microbatches import is_marker
from autopar.frontend.origin import Origin
from autopar.ir.graph import Call, Node, Slot, TensorType, Use, Value
from autopar.ir.layout import P, Placement, R, Shard
from autopar.ir.sizes import is_same, settled, surely
from autopar.passes.views import narrow, permute, reshape

aten = torch.ops.aten

Origins = Mapping[Node, Origin]
WORTHWHILE = 0.005
"""Of the step's FLOPs. The last block then differs from the others, and takes a solve and code of its own."""


@dataclass(frozen=True, eq=False)
class _Pick:
    """One of every `count` indices along `dim`. It is one device's share, if `count` devices split the last digit."""

    dim: int
    count: int
    index: int

    def is_like(self, other: "_Pick") -> bool:
        return is_same((self.dim, self.count, self.index), (other.dim, other.count, other.index))

    def shard(self, type: TensorType) -> Shard:
        return Shard(self.dim, type.shape[self.dim] // self.count)

    def at(self, placement: Placement | None, type: TensorType) -> "_Pick | None":
        """The pick in a tensor that its shard has been propagated to. None unless it is the last digit there too."""
        if isinstance(placement, Shard) and is_same([placement.outer * self.count], [type.shape[placement.dim]]):
            return replace(self, dim=placement.dim)
        return None

    def shrunk(self, type: TensorType) -> TensorType:
        return self._with(type, settled(type.shape[self.dim] // self.count))

    def of(self, x: Use) -> Use:
        """The picked part of `x`, as a view."""
        small = self.shrunk(x.type)
        if is_same([x.type.shape[self.dim]], [self.count]):
            return narrow(x, self.dim, self.index, 1)
        apart = reshape(x, self._with(x.type, small.shape[self.dim], self.count).shape)
        return reshape(narrow(apart, self.dim + 1, self.index, 1), small.shape)

    def apart(self, small: TensorType, size: int) -> TensorType:
        """The type of a picked part, with a new dim of this size where the picked digit was."""
        return self._with(small, small.shape[self.dim], size)

    def _with(self, type: TensorType, *sizes: int) -> TensorType:
        return TensorType((*type.shape[: self.dim], *sizes, *type.shape[self.dim + 1 :]), type.dtype)


def compute_picked_token(origins: Origins) -> Origins:
    """The nodes, with only the picked token's work wherever no other is read, if that saves enough."""
    found = _raise_slices(_sink_pads(origins))
    before, after = (sum(flops(node.call) for node in nodes if node.call) for nodes in (origins, found))
    return found if before - after > WORTHWHILE * before else origins


def _sink_pads(origins: Origins) -> Origins:
    """`f(pad(x))` becomes `pad(f(x))`, and the pad is made only for a reader that needs all of it."""
    producer = {value: node for node in origins for value in node.results}
    sparse: dict[Value, tuple[Use, _Pick]] = {}
    """The values that are zero but for a pick, with what they hold there."""
    padded: dict[Value, Use] = {}
    found: dict[Node, Origin] = {}

    def whole(use: Use, origin: Origin) -> Use:
        if use.value in sparse and use.value not in padded:
            pad = _pad(use.value, *sparse[use.value], maker := producer[use.value])
            found[pad] = origin if origin.backward else origins[maker]  # a gradient's sink may follow a buffer's update
            padded[use.value] = reshape(Use(pad.results[0]), use.value.type.shape)
        return Use(padded[use.value].value, padded[use.value].views + use.views) if use.value in sparse else use

    for node, origin in origins.items():
        if origin.backward and (pick := _pad_pick(node)):
            sparse[node.results[0]] = whole(node.uses[0], origin), pick
            continue
        if not any(use.value in sparse for use in node.uses):
            found[node] = origin
            continue
        given = {
            i: x
            for i, use in enumerate(node.uses)
            if use.value in sparse and (x := _viewed(*sparse[use.value], use.views))
        }
        picks = next((_picks(node, i, pick) for i, (_, pick) in given.items()), None)
        small = {i: x for i, (x, pick) in given.items() if picks and (own := picks[i]) and own.is_like(pick)}
        if not (picks and _sinks_past(node, set(small), producer)):
            found[replace(node, uses=tuple(whole(use, origin) for use in node.uses))] = origin
            continue
        uses = [small.get(i) or _taken(whole(use, origin), picks[i]) for i, use in enumerate(node.uses)]
        found[new := _on_picks(node, uses, picks[len(uses) :])] = origin
        pairs = zip(node.results, new.results, picks[len(uses) :], strict=True)
        sparse.update((old, (Use(value), pick)) for old, value, pick in pairs if pick)
    return found


def _raise_slices(origins: Origins) -> Origins:
    """`f(x)[pick]` becomes `f(x[pick])`, if all readers of the results take that pick."""
    nodes = list(origins)
    readers: dict[Value, list[tuple[int, int]]] = defaultdict(list)
    slice_pick = functools.cache(_slice_pick)
    for at, node in reversed(list(enumerate(nodes))):
        reads = [(result, *reader) for result, value in enumerate(node.results) for reader in readers[value]]
        sliced = [slice_pick(nodes[reader].uses[position].views) for _, reader, position in reads]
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
    if rule.local and call.op is not aten.native_layer_norm_backward.default:  # it has sizes among its arguments
        return None
    for strategy in strategies_keeping(call, position, pick.shard(types[position]), pick.count):
        placements = [at for (at,) in (*strategy.operands, *strategy.results)]
        picks = list(map(pick.at, placements, types))
        unpicked = [R] * len(call.operands) + [P] * len(call.results)
        if all(own or at == other for own, at, other in zip(picks, placements, unpicked, strict=True)):
            return picks
    return None


def _on_picks(node: Node, uses: Sequence[Use], picks: Sequence[_Pick | None]) -> Node:
    """The node on these smaller operands, making only the `picks` of its results."""
    assert node.call is not None
    pairs = zip(node.results, picks, strict=True)
    results = tuple(Value(value.name, pick.shrunk(value.type)) if pick else value for value, pick in pairs)
    call = replace(node.call, operands=tuple(x.type for x in uses), results=tuple(x.type for x in results))
    return replace(node, uses=tuple(uses), results=results, call=call)


def _taken(use: Use, pick: _Pick | None) -> Use:
    return pick.of(use) if pick else use


def _sinks_past(node: Node, zeros: set[int], producer: Mapping[Value, Node]) -> bool:
    """Whether a pad of these operands may become a pad of the results. It stops where tensors are joined."""
    return not is_marker(node, aten.cat.default, aten.where.self) and keeps_zeros(node, zeros, producer)


def _pad_pick(node: Node) -> _Pick | None:
    """The pick that a node puts zeros around, if it is such a pad."""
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
    if view.op not in (aten.reshape.default, aten.permute.default):
        return None
    (before,), (after,) = view.operands, view.results
    if backwards:
        return pick.at(before_views((view,), pick.shard(after), pick.count), before)
    return pick.at(after_views((view,), pick.shard(before), pick.count), after)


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


def _slice_pick(views: Sequence[Call]) -> _Pick | None:
    """The pick that is all that these views read of a value, if there is one."""
    if (at := _first_slice(views)) is None:
        return None
    (_, dim, index, *_), (before,), (after,) = views[at].args, views[at].operands, views[at].results
    pick = _Pick(dim, before.shape[dim], index) if is_same([after.shape[dim]], [1]) else None
    for view in reversed(views[:at]):
        pick = pick and _across(pick, view, backwards=True)
    return pick


def _past_slice(small: Use, pick: _Pick, views: Sequence[Call]) -> Use:
    """A use whose views took `pick`, now that the value is `small` and holds nothing else."""
    at = _first_slice(views)
    found = _viewed(small, pick, views[:at])
    assert at is not None and found is not None
    return Use(small.value, (*found[0].views, *views[at + 1 :]))
