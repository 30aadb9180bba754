"""Routed experts. A mesh axis can split them in four ways:

token     each device runs all experts on its own tokens, so sharded weights are gathered, as in FSDP
exchange  each has its own tokens and its own experts, and tokens travel in all-to-alls
expert    each has all tokens and its own experts, and the results are partial sums
inner     each has all tokens and a part of every expert's inner dim, and the results are partial sums
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from autopar import ops
from autopar.analysis.rules.piece import Part, Piece
from autopar.analysis.rules.rule import Factor, Rule, Traffic
from autopar.analysis.rules.table import register_rule
from autopar.ir.graph import Call, Node, Slot
from autopar.ir.layout import P, Placement, R, Shard, with_placement
from autopar.ir.mesh import Mesh
from autopar.ops.experts import blocks, dispatch
from autopar.ops.experts.activation import Pairing, activation_of

WEIGHTS = ("up", "up_bias", "down", "down_bias")
BY_EXPERT = ("exchange", "expert")

_RESULTS = {
    ops.routed_experts: ("y", "kept"),
    ops.routed_experts_backward: ("dx", "dgates", *(f"d{x}" for x in WEIGHTS)),
}


def is_experts(node: Node) -> bool:
    return node.call is not None and node.call.op in _RESULTS


def tensor_names(call: Call) -> list[str]:
    """The names of a call's operands, and then of its results."""
    operands = (name for name, item in zip(call.named, call.args, strict=False) if isinstance(item, Slot))
    return [*operands, *(_RESULTS[call.op][index] for index in call.returned)]


def _sizes(call: Call) -> tuple[int, int, int, int]:
    """The numbers of pairs, of features, of the first matmul's columns and of the second's rows."""
    (_, *up), down, features = call.named["up"].shape, call.named["down"].shape, call.named["x"].shape[1]
    return math.prod(call.named["choices"].shape), features, math.prod(up) // features, math.prod(down[1:]) // features


def _flops(call: Call) -> int:
    pairs, features, hidden, inner = _sizes(call)
    wanted = call.named.get("wanted", [False] * 4)
    return int(2 * pairs * features * (hidden * (2 if wanted[0] else 1) + inner * (2 if wanted[2] else 1)))


def share_for_backward(node: Node) -> float:
    """The share of a layer's work that recomputes what its backward keeps: the first matmul, with no traffic."""
    if node.call is None or node.call.op is not ops.routed_experts:
        return 0
    _, _, hidden, inner = _sizes(node.call)
    return hidden / (hidden + inner)


def _shuffled(call: Call) -> int:
    """The bytes of the pairs' rows, each of which is written once and read once."""
    pairs, features, hidden, inner = _sizes(call)
    rows = 2 * features + hidden + inner if call.op is ops.routed_experts else 3 * features + hidden + 2 * inner
    return 2 * pairs * rows * int(call.named["x"].dtype.itemsize)


def _traffic(call: Call, factors: Sequence[str | None], mesh: Mesh) -> Iterator[Traffic]:
    """The all-to-alls under an even load. Forward sends a token and its result; backward it and two gradients."""
    if "exchange" in factors:
        axis, x, (tokens, choices) = factors.index("exchange"), call.named["x"], call.named["choices"].shape
        own = tokens / math.prod(
            size for size, name in zip(mesh, factors, strict=True) if name in ("token", "exchange")
        )
        rows, routes = (2, 2) if call.op is ops.routed_experts else (3, 3)
        each = rows * x.shape[1] * x.dtype.itemsize + routes * choices * 4
        yield Traffic(axis, own * dispatch.reach(choices, mesh[axis]) * (mesh[axis] - 1) * each, rows + 2)


def _scratch(
    _device: str, _result: Any, /, x: Tensor, choices: Tensor, up: Tensor, down: Tensor, ranks: int, **rest: Any
) -> int:
    """The most bytes that a call allocates inside, under any routing."""
    (tokens, features), width, size, is_backward = x.shape, choices.size(1), x.element_size(), "grad" in rest
    hidden, inner, wide = up[0].numel() // features, down[0].numel() // features, max(4, size)
    total, rows = tokens * features * wide if wide > size else 0, tokens
    if ranks > 1:
        limit = dispatch.quota(tokens, features, width, ranks, rest["tuned"])
        rows, in_flight = ranks * limit, 2 if rest["tuned"] else 1
        travelling = (rows + min(rows, tokens * width)) * in_flight * (3 if is_backward else 2)
        total += travelling * (features * size + 16 * width) + rows * features * wide
        total += tokens * width * (2 * width + 96) + 128 * dispatch.MAX_ROUNDS * ranks
    is_grouped = rest["tuned"] and size == 2 and not rest["float8"]
    pairs = min(rows * width, blocks.grouped_pairs(features, hidden) if is_grouped else blocks.ONE_EXPERTS_PAIRS)
    each = (4 * features + 3 * hidden + 2 * inner if is_backward else 3 * features + hidden + 2 * inner) * size
    if not is_grouped:  # the activation is not fused, and each block's result is widened
        each += (inner * min(8, activation_of(rest["activation"]).steps) + features) * wide
    if is_backward and size < wide:  # a weight's gradient, before it is widened
        total += (up if is_grouped else up[0]).numel() * size
    if rest["float8"]:
        total += 14 * (up[0].numel() + pairs * (features + hidden))
    return int(total + rows * width * 64 + pairs * each)


@register_rule(
    *_RESULTS, flops=_flops, effort=lambda _: (1, 30), shuffled=_shuffled, traffic=_traffic, scratch=_scratch
)
def routed_experts(call: Call, *_: Any) -> Rule:
    names, named = tensor_names(call), call.named
    kept = named.get("kept") or call.results[1]
    names = [name if name != "kept" or kept.ndim == 3 else "nothing" for name in names]

    def factor(name: str, size: int, groups: dict[str, Placement], **more: Any) -> Factor:
        placed = {tensor: placement for tensors, placement in groups.items() for tensor in tensors.split()}
        placements = tuple(placed.get(tensor, R) for tensor in names)
        return Factor(name, size, placements[: len(call.operands)], placements[len(call.operands) :], False, **more)

    by_token, summed = "x choices gates grad y kept dx dgates", "y dx dgates"
    weights, gradients = " ".join(WEIGHTS), " ".join(f"d{name}" for name in WEIGHTS)
    anchored = frozenset(index for index, name in enumerate(names) if name in f"{weights} {gradients}".split())
    halves = 2 if activation_of(named["activation"]).pairing is Pairing.HALVES else 1
    hidden_dim, inner_dim = (2, 1) if named["transposed"] else (1, 2)
    by_inner: dict[str, Placement] = {
        "up dup": Shard(hidden_dim, halves),
        "up_bias dup_bias": Shard(1, halves),
        "down ddown": Shard(inner_dim),
        "kept": Shard(2),
        f"down_bias {summed}": P,
    }
    tokens, by_expert = named["x"].shape[0], {f"{weights} {gradients}": Shard(0)}
    factors = (
        factor("token", tokens, {by_token: Shard(0), gradients: P}),
        factor("exchange", tokens, {by_token: Shard(0), **by_expert}, anchored=anchored, variant_of="token"),
        factor("expert", named["up"].shape[0], {"kept": Shard(1), summed: P, **by_expert}),
        factor("inner", math.gcd(_sizes(call)[3], kept.shape[-1]), by_inner),
    )

    def local(piece: Piece, *args: Any) -> Any:
        parts = dict(zip(names, (*piece.operands, *piece.results), strict=True))
        given = dict(zip(named, args, strict=False)) | _settings(parts["x"], parts["up"], piece.groups)
        given["choices"] = _own_choices(given["choices"], parts["x"], parts["up"], piece.groups)
        return call.op(*(given | ({"shape": piece.results[1].shape} if "shape" in given else {})).values())

    return Rule(factors, local, tied=names.index("kept") if "kept" in named else None)


def _exchange_axis(x: Part, up: Part) -> int | None:
    pairs = enumerate(zip(x.layout, up.layout, strict=True))
    return next((axis for axis, (a, b) in pairs if isinstance(a, Shard) and isinstance(b, Shard)), None)


def _within_reach(x: Part, up: Part) -> Part:
    """The experts that this device's tokens can get to."""
    axis = _exchange_axis(x, up)
    return up if axis is None else replace(up, layout=with_placement(up.layout, axis, R))


def _settings(x: Part, up: Part, groups: Sequence[str]) -> dict[str, Any]:
    axis = _exchange_axis(x, up)
    group, ranks = (groups[axis], x.mesh[axis]) if axis is not None and groups else ("", 1)
    return {"sparse": _within_reach(x, up).is_split(0), "group": group, "ranks": ranks}


def _own_choices(choices: Tensor, x: Part, up: Part, groups: Sequence[str]) -> Tensor:
    """The choices, as indices of the experts within reach. A device that runs alone takes its own for all."""
    if (reachable := _within_reach(x, up)).is_split(0):
        index, is_own = reachable.locate(0, choices)
        choices = torch.where(is_own, index, -1)
    if groups or _exchange_axis(x, up) is None:
        return choices
    return torch.where(choices < 0, -1, choices % choices.new_full((), up.shape[0]))
