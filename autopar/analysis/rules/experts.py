"""Routed experts. A mesh axis can split them in four ways:

token     each device runs all experts on its own tokens, so sharded weights are gathered, as in FSDP
exchange  each has its own tokens and its own experts, and tokens travel in all-to-alls
expert    each has all tokens and its own experts, and the results are partial sums
inner     each has all tokens and a part of every expert's inner dim, and the results are partial sums
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from autopar import ops
from autopar.analysis.rules.exchange import Exchange, price_of_a_copy, relayed_among
from autopar.analysis.rules.piece import Part, Piece
from autopar.analysis.rules.rule import Factor, Rule, Traffic
from autopar.analysis.rules.table import register_rule
from autopar.ir.graph import Call, Node, Slot
from autopar.ir.hardware import Hardware
from autopar.ir.layout import P, Placement, R, Shard, with_placement
from autopar.ir.mesh import Mesh
from autopar.ir.sizes import hint
from autopar.ops.experts import blocks, few, guests
from autopar.ops.experts.activation import Pairing, activation_of
from autopar.ops.experts.local import may_host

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


def _float8_share(call: Call) -> float:
    """The share of a call's FLOPs that are in float8. The weights' gradients are not."""
    pairs, features, hidden, inner = _sizes(call)
    return 2 * pairs * features * (hidden + inner) / max(1, _flops(call)) if call.named["float8"] else 0


def _shuffled(call: Call) -> int:
    """The bytes of the pairs' rows, each of which is written once and read once, and of the casts to float8."""
    pairs, features, hidden, inner = _sizes(call)
    is_forward = call.op is ops.routed_experts
    rows = 2 * features + hidden + inner if is_forward else 3 * features + hidden + 2 * inner
    cast = pairs * (features + (inner if is_forward else hidden))
    cast += call.named["up"].shape[0] * features * (hidden + inner)
    return 2 * pairs * rows * int(call.named["x"].dtype.itemsize) + (3 * cast if call.named["float8"] else 0)


def _devices(factors: Sequence[str | None], mesh: Mesh, *names: str) -> int:
    """How many share out the work by these factors."""
    return math.prod(size for size, name in zip(mesh, factors, strict=True) if name in names)


def _pairs(call: Call, factors: Sequence[str | None], mesh: Mesh) -> int:
    """The pairs that are shared out among one set of all experts."""
    return math.ceil(_sizes(call.at(hint))[0] / _devices(factors, mesh, "token"))


def _busiest(pairs: int, devices: int) -> float:
    """About how many pairs the busiest of these devices gets, on average, if choices are independent and even."""
    chances = (math.comb(pairs, k) * (devices - 1) ** (pairs - k) / devices**pairs for k in range(pairs))
    return max(1, sum(1 - at_most**devices for at_most in accumulate(chances)))


def shares_moved(call: Call, factors: Sequence[str | None], mesh: Mesh) -> list[float]:
    """For each operand and result, the share of a device's part that it touches. Only chosen experts are read."""
    pairs, experts = _pairs(call, factors, mesh), call.named["up"].shape[0]
    devices = _devices(factors, mesh, *BY_EXPERT)
    share = min(1, _busiest(pairs, devices) * devices / experts) if pairs < experts else 1
    return [share if name in WEIGHTS else 1 for name in tensor_names(call)]


def has_few_pairs(call: Call, factors: Sequence[str | None] = (), mesh: Mesh = ()) -> bool:
    """Whether a GPU runs the call as ops/experts/few.py does."""
    experts, dtype = call.named["up"].shape[0] // _devices(factors, mesh, "expert"), call.named["x"].dtype
    pairs, ranks = _pairs(call, factors, mesh), _devices(factors, mesh, "exchange")
    return call.op is ops.routed_experts and few.are_few(pairs, experts, dtype, call.named["float8"], ranks)


def _exchange(call: Call, factors: Sequence[str | None], mesh: Mesh, hardware: Hardware, is_tuned: bool) -> Exchange:
    axis, x, (tokens, choices) = factors.index("exchange"), call.named["x"], call.named["choices"].shape
    together = relayed_among(mesh, axis, hardware.devices_per_node, choices)
    sizes = (math.ceil(tokens / _devices(factors, mesh, "token", "exchange")), x.shape[1], choices, x.dtype.itemsize)
    return Exchange(*sizes, mesh[axis], together, is_tuned, call.op is ops.routed_experts_backward)


def _work(call: Call, factors: Sequence[str | None], mesh: Mesh, hardware: Hardware) -> tuple[float, float]:
    """The seconds of a device's matmuls and shuffles, and those of them that the weights' gradients take."""
    (pairs, features, hidden, inner), dtype = _sizes(call), call.named["x"].dtype
    sharing = _devices(factors, mesh, "token", "inner", *BY_EXPERT)
    matmuls = _flops(call) * hardware.seconds_per_flop(dtype, _float8_share(call))
    gradients = (_flops(call) - 2 * pairs * features * (hidden + inner)) / hardware.matmul_rate(dtype)
    return (matmuls + _shuffled(call) / hardware.memory_bandwidth) / sharing, gradients / sharing


def _traffic(
    call: Call, factors: Sequence[str | None], mesh: Mesh, hardware: Hardware, is_tuned: bool
) -> Iterator[tuple[Traffic, float, float]]:
    """The all-to-alls under an even load. Each further round also adds to the weights' gradients once more."""
    if "exchange" not in factors:
        return
    call, axis = call.at(hint), factors.index("exchange")
    exchange, named = _exchange(call, factors, mesh, hardware, is_tuned), call.named
    (work, put_off), adding = _work(call, factors, mesh, hardware), 0.0
    if exchange.is_backward and is_tuned:  # a grouped matmul writes a whole gradient, which is then read and added
        elements = sum(math.prod(named[x].shape) for x in ("up", "down") if named["wanted"][WEIGHTS.index(x)])
        moved = 2 * (named["x"].dtype.itemsize + named["dtype"].itemsize) * elements
        moved /= _devices(factors, mesh, "inner", *BY_EXPERT)
        adding = (len(exchange.rounds) - 1) * moved / hardware.memory_bandwidth
    whole, exposed = exchange.seconds(hardware, mesh, axis, work + adding, put_off + adding)
    yield Traffic(axis, sum(exchange.hops) * sum(exchange.row_bytes), exchange.calls), whole, exposed + adding


def hidden_in_backward(
    call: Call, factors: Sequence[str | None], mesh: Mesh, hardware: Hardware, is_tuned: bool, seconds: float
) -> float:
    """How many of the seconds of further work in a layer's backward pass while its tokens travel. `call` is forward."""
    if "exchange" not in factors:
        return 0.0
    call, place = call.at(hint), (hardware, mesh, factors.index("exchange"))
    exchange = replace(_exchange(call, factors, mesh, hardware, is_tuned), is_backward=True)
    forward, _ = _work(call, factors, mesh, hardware)
    return (
        exchange.seconds(*place, 2 * forward, forward)[1] - exchange.seconds(*place, 2 * forward + seconds, forward)[1]
    )


def _for_guests(up: Tensor, down: Tensor, ranks: int, rest: dict[str, Any]) -> int:
    """The bytes of the copies of experts that a device may send or receive, and of the tables of all experts."""
    weights = (up, down, rest["up_bias"], rest["down_bias"])
    elements = guests.most_copies(len(up)) * sum(x[0].numel() for x in weights if x is not None)
    gradient = rest["dtype"].itemsize if any(rest.get("wanted", ())) else 0
    tables = 8 * (len(up) * ranks * rest["sharing"] + 1) * (guests.SHARES + 8 * ranks)
    return int(elements * (up.element_size() + gradient + 2 * rest["float8"]) + tables)


def _scratch(
    _device: str, _result: Any, /, x: Tensor, choices: Tensor, up: Tensor, down: Tensor, ranks: int, **rest: Any
) -> int:
    """The most bytes that a call allocates inside, under any routing."""
    (tokens, features), width, size, is_backward = x.shape, choices.size(1), x.element_size(), "grad" in rest
    hidden, inner, wide = up[0].numel() // features, down[0].numel() // features, max(4, size)
    total, rows = tokens * features * wide if wide > size else 0, tokens
    if ranks > 1:
        exchange = Exchange(tokens, features, width, size, ranks, rest["together"], rest["tuned"], is_backward)
        total, rows = total + exchange.buffers(), ranks * exchange.quota
    if ranks > 1 or may_host(tokens * width, len(up), rest["sharing"]):
        total += _for_guests(up, down, ranks, rest)
    is_large = rest["tuned"] and size == 2
    pairs = min(rows * width, blocks.block_size(features, hidden, up.numel() + down.numel(), is_large))
    each = (4 * features + 3 * hidden + 2 * inner if is_backward else 3 * features + hidden + 2 * inner) * size
    if not is_large:  # the activation is not fused, and each block's result is widened
        each += (inner * min(8, activation_of(rest["activation"]).steps) + features) * wide
    if is_backward and size < wide:  # a weight's gradient, before it is widened
        total += (up if is_large else up[0]).numel() * size
    if rest["float8"]:  # backward may need the first weight both ways, and a cast that is not fused has temporaries
        total += (2 if is_backward else 1) * up.numel() + down.numel() + pairs * max(features, hidden)
        total += 0 if is_large else 9 * max(up.numel(), pairs * (features + hidden))
    return int(total + rows * width * 64 + pairs * each)


@register_rule(
    *_RESULTS,
    flops=_flops,
    float8_share=_float8_share,
    effort=lambda _: (1, 30),
    shuffled=_shuffled,
    traffic=_traffic,
    scratch=_scratch,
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
        given = dict(zip(named, args, strict=False)) | _settings(call, parts, piece)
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


def _sharing_axis(x: Part, up: Part, groups: Sequence[str]) -> int | None:
    """Without an exchange, the last axis along which devices have the same tokens and equal runs of the experts."""
    axes = [axis for axis, placement in enumerate(up.layout) if isinstance(placement, Shard) and placement.dim == 0]
    is_plain = all(up.layout[axis] == Shard(0) and axis < len(groups) for axis in axes)
    if not is_plain or _exchange_axis(x, up) is not None or up.whole[0] % math.prod(up.mesh[axis] for axis in axes):
        return None
    return max((axis for axis in axes if up.mesh[axis] > 1), default=None)


def _settings(call: Call, parts: dict[str, Part], piece: Piece) -> dict[str, Any]:
    x, up, hardware = parts["x"], parts["up"], piece.hardware
    settings: dict[str, Any] = {"sparse": _within_reach(x, up).is_split(0)}
    if (axis := _sharing_axis(x, up, piece.groups)) is not None:
        settings["sharing"] = x.mesh[axis]
    elif (axis := _exchange_axis(x, up)) is not None and piece.groups:
        per_node = hardware.devices_per_node if hardware else None
        together = relayed_among(x.mesh, axis, per_node, hint(parts["choices"].whole[1]))
        settings |= {"ranks": x.mesh[axis], "together": together}
    else:
        return settings
    if hardware:
        elements = hint(math.prod(up.shape[1:]) + math.prod(parts["down"].shape[1:]))
        settings["price"] = price_of_a_copy(
            elements, call.named["x"].dtype, call.named["float8"], hardware, x.mesh, axis
        )
    return settings | {"group": piece.groups[axis]}


def _own_choices(choices: Tensor, x: Part, up: Part, groups: Sequence[str]) -> Tensor:
    """The choices, as indices of the experts within reach. A device that runs alone takes its own for all.

    Along a sharing axis the count runs on to both sides, as the other devices' experts may come as guests.
    """
    axis = _sharing_axis(x, up, groups)
    reachable = _within_reach(x, up) if axis is None else replace(up, layout=with_placement(up.layout, axis, R))
    if reachable.is_split(0):
        index, is_own = reachable.locate(0, choices)
        choices = torch.where(is_own, index, -1)
    if axis is not None:
        return torch.where(choices < 0, up.whole[0], choices.long() - up.coordinate[axis] * up.shape[0])
    if groups or _exchange_axis(x, up) is None:
        return choices
    return torch.where(choices < 0, -1, choices % choices.new_full((), up.shape[0]))
