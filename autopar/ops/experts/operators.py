"""`routed_experts` and `routed_experts_backward`.

`up` is (experts, hidden, features) and `down` (experts, features, inner), or if `transposed` the other way round. A
choice that names no expert adds nothing. The second result, `kept`, has a meaning only for a backward that is split as
its forward was. With `float8`, the tokens' matmuls are scaled float8 ones. The last seven arguments are codegen's:

    sparse        the device holds only some of the experts, and the other choices are out of range
    group, ranks  the experts are divided among these ranks, which exchange their tokens
    tuned         it is on a GPU: it may use the kernels, and overlap its rounds
    together      so many of the ranks share a node, and tokens are relayed if that is more than one
    price         a copy of an expert on another rank costs as much time as so many pairs. With 0, none is made
    sharing       without an exchange: the group has so many ranks, with the same tokens and a run of experts each
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from autopar.ops import autotune
from autopar.ops.defining import define
from autopar.ops.experts import few
from autopar.ops.experts.exchange import Exchange
from autopar.ops.experts.layer import Layer
from autopar.ops.experts.local import Local

_LAYER = """Tensor x, Tensor choices, Tensor gates, Tensor up, Tensor? up_bias, Tensor down, Tensor? down_bias,
    str activation, bool transposed"""
_SETTINGS = """bool float8=False, bool sparse=False, str group="", int ranks=1, bool tuned=False, int together=1,
    int price=0, int sharing=1"""


def kept_shape(tokens: int, choices: int, experts: int, hidden: int, inner: int) -> list[int]:
    """Room for every pair's hidden values, in a shape that divides as the tokens, the experts and the inner dim do."""
    step = math.gcd(inner, 8)
    return [tokens, experts, math.ceil(choices * hidden / (experts * step)) * step]


def _forward(x: Tensor, choices: Tensor, gates: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    (*weights, activation, transposed, shape), settings = rest[:7], _Settings(*rest[7:])
    if settings.has_few(x, choices, weights[0]):
        return _of_few(x, choices, gates, weights, activation, transposed, settings), x.new_empty(shape)
    layer = Layer(weights, activation, transposed, kept := x.new_empty(shape), settings.tuned, settings.float8)
    work = settings.start(layer, choices)
    kept.untyped_storage().agreed = work.agreed  # type: ignore[attr-defined]  # so that backward need not wait for it
    return work.forward(x, gates), kept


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
        return Local(layer, choices, settings.sparse).forward(x, gates)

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
    agreed = None if kept is None else getattr(kept.untyped_storage(), "agreed", None)
    dx, dgates, sums = settings.start(layer, choices, agreed).backward(grad, x, gates, wanted, dtype)
    return dx, dgates, *(total and total.finished() for total in sums)


class _Settings(NamedTuple):
    """The operators' last arguments."""

    float8: bool = False
    sparse: bool = False
    group: str = ""
    ranks: int = 1
    tuned: bool = False
    together: int = 1
    price: int = 0
    sharing: int = 1

    def has_few(self, x: Tensor, choices: Tensor, up: Tensor) -> bool:
        is_on_gpu = self.tuned and autotune.on_gpu(x)
        return is_on_gpu and few.are_few(choices.numel(), len(up), x.dtype, self.float8, self.ranks)

    def start(self, layer: Layer, choices: Tensor, agreed: Any = None) -> Local | Exchange:
        """Begin a pass. Backward may be given what forward has `agreed` with the other ranks."""
        if self.ranks == 1:
            return Local(layer, choices, self.sparse, self.group, self.sharing, self.price, agreed)
        return Exchange(layer, choices, self.group, self.ranks, self.together, self.tuned, self.price, agreed)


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
