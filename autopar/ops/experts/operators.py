"""`routed_experts` and `routed_experts_backward`.

`up` is (experts, hidden, features) and `down` (experts, features, inner), or if `transposed` the other way round. A
choice that names no expert adds nothing. The second result, `kept`, has a meaning only for a backward that is split as
its forward was. With `float8`, the tokens' matmuls are scaled float8 ones. The last five arguments are codegen's:

    sparse        the device holds only some of the experts, and the other choices are out of range
    group, ranks  the experts are divided among these ranks, which exchange their tokens
    tuned         it is on a GPU: it may use the kernels, and overlap its rounds
    together      so many of the ranks share a node, and tokens are relayed if that is more than one
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autopar.ops import autotune
from autopar.ops.defining import define
from autopar.ops.experts import few
from autopar.ops.experts.dispatch import Dispatch, Round
from autopar.ops.experts.layer import Layer
from autopar.ops.experts.pairs import new_total

_LAYER = """Tensor x, Tensor choices, Tensor gates, Tensor up, Tensor? up_bias, Tensor down, Tensor? down_bias,
    str activation, bool transposed"""
_SETTINGS = 'bool float8=False, bool sparse=False, str group="", int ranks=1, bool tuned=False, int together=1'


def kept_shape(tokens: int, choices: int, experts: int, hidden: int, inner: int) -> list[int]:
    """Room for every pair's hidden values, in a shape that divides as the tokens, the experts and the inner dim do."""
    step = math.gcd(inner, 8)
    return [tokens, experts, math.ceil(choices * hidden / (experts * step)) * step]


def _forward(x: Tensor, choices: Tensor, gates: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    (*weights, activation, transposed, shape), settings = rest[:7], _Settings(*rest[7:])
    if settings.has_few(x, choices, weights[0]):
        return _of_few(x, choices, gates, weights, activation, transposed, settings), x.new_empty(shape)
    layer = Layer(weights, activation, transposed, kept := x.new_empty(shape), settings.tuned, settings.float8)
    choices = settings.in_range(choices, layer)
    if settings.ranks == 1:
        return layer.forward(x, choices, gates, settings.pair_count(choices)), kept
    dispatch, total = settings.dispatch(x, choices, layer), new_total(x)
    rounds = dispatch.agree()
    dispatch.run(rounds, [x], gates, lambda rows, *rest: [layer.forward(*rows, *rest)], layer.finish, [total])
    kept.untyped_storage().rounds = rounds  # type: ignore[attr-defined]  # so that backward need not wait for them
    return total.to(x.dtype), kept


def _of_few(
    x: Tensor,
    choices: Tensor,
    gates: Tensor,
    weights: Sequence[Any],
    activation: str,
    transposed: bool,
    settings: "_Settings",
) -> Any:
    """The faster of two ways, neither of which keeps anything for backward."""

    def by_expert(x: Tensor, choices: Tensor, gates: Tensor) -> Tensor:
        layer = Layer(weights, activation, transposed, None, True, False)
        return layer.forward(x, settings.in_range(choices, layer), gates, settings.pair_count(choices))

    ways: autotune.Kernels = {
        "sorted experts": by_expert,
        "chosen experts": lambda x, choices, gates: few.forward(x, choices, gates, weights, activation, transposed),
    }
    key = ("few experts", choices.shape, *(y is not None and y.shape for y in weights), x.dtype, transposed)
    return autotune.fastest(key, ways, lambda: (x, choices, gates))(x, choices, gates)


def _backward(grad: Tensor, kept: Tensor | None, x: Tensor, choices: Tensor, gates: Tensor, *rest: Any) -> Any:
    (*weights, activation, transposed, wanted, dtype), settings = rest[:8], _Settings(*rest[8:])
    kept = None if settings.has_few(x, choices, weights[0]) else kept
    layer = Layer(weights, activation, transposed, kept, settings.tuned, settings.float8)
    choices, sums = settings.in_range(choices, layer), layer.sums(wanted, dtype)
    if settings.ranks == 1:
        dx, dgates = layer.backward(grad, x, choices, gates, settings.pair_count(choices), sums)
        layer.finish()
    else:
        dispatch, dx, dgates = settings.dispatch(x, choices, layer), new_total(x), new_total(gates)
        rounds: Sequence[Round] | None = None if kept is None else getattr(kept.untyped_storage(), "rounds", None)

        def work(rows: Sequence[Tensor], choices: Tensor, gates: Tensor, count: int) -> Sequence[Tensor]:
            return layer.backward(rows[0], rows[1], choices, gates, count, sums)

        dispatch.run(dispatch.agree() if rounds is None else rounds, [grad, x], gates, work, layer.finish, [dx, dgates])
    return dx.to(x.dtype), dgates.to(gates.dtype), *(total and total.finished() for total in sums)


class _Settings(NamedTuple):
    """The operators' last arguments."""

    float8: bool = False
    sparse: bool = False
    group: str = ""
    ranks: int = 1
    tuned: bool = False
    together: int = 1

    def has_few(self, x: Tensor, choices: Tensor, up: Tensor) -> bool:
        is_alone = self.tuned and self.ranks == 1 and autotune.on_gpu(x)
        return is_alone and few.are_few(choices.numel(), len(up), x.dtype, self.float8)

    def in_range(self, choices: Tensor, layer: Layer) -> Tensor:
        """The choices, with the number of experts in place of each that names none."""
        count = layer.experts * self.ranks
        return torch.where(choices >= 0, choices.long(), count).clamp(max=count)

    def pair_count(self, choices: Tensor) -> int | None:
        return None if self.sparse else choices.numel()

    def dispatch(self, x: Tensor, choices: Tensor, layer: Layer) -> Dispatch:
        peers = (self.group, self.ranks, self.together)
        return Dispatch(choices, x.size(1), layer.experts, *peers, self.tuned, layer.is_tuned)


def _forward_fake(x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(rest[8])


def _backward_fake(_grad: Tensor, _kept: Tensor | None, x: Tensor, _choices: Tensor, gates: Tensor, *rest: Any) -> Any:
    weights, (wanted, dtype) = rest[:4], rest[6:8]
    gradients = (y.new_empty(y.shape, dtype=dtype) if want else None for y, want in zip(weights, wanted, strict=True))
    return x.new_empty(x.shape), gates.new_empty(gates.shape), *gradients


routed_experts = define(
    f"routed_experts({_LAYER}, SymInt[] shape, {_SETTINGS}) -> (Tensor, Tensor)", _forward, _forward_fake
)
routed_experts_backward = define(
    f"routed_experts_backward(Tensor grad, Tensor? kept, {_LAYER}, bool[] wanted, ScalarType dtype, {_SETTINGS})"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _backward,
    _backward_fake,
)
