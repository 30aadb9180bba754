"""Proving that a function keeps the indices of one dim apart, by following that dim through its operators.

The function runs on the meta device with a large prime as that dim's size, so the dim shows in every tensor that has
it. An operator may pass it on, and must not act along it. One that is not listed here is taken to mix it.

This runs while the model is traced, on operators that may write in place, so it cannot use the graph's rules.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from autopar import _torch
from autopar.ir.graph import leaves

_RESHAPES = frozenset("view _unsafe_view reshape _reshape_alias squeeze unsqueeze squeeze_ unsqueeze_".split())
_FILLS = frozenset(
    """zeros ones full empty empty_strided new_zeros new_ones new_full new_empty new_empty_strided zeros_like ones_like
    full_like empty_like expand""".split()
)
"""The result is the same at each index of a dim that the operand lacks."""
_BY_SHAPE = frozenset(
    """alias detach clone _to_copy copy_ fill_ zero_ masked_fill masked_fill_ where permute transpose t select
    unbind slice split split_with_sizes unsafe_split stack cat sum mean amax amin max min any all argmax
    argmin logsumexp var var_mean linalg_vector_norm mm bmm addmm baddbmm mv diagonal diag_embed softplus
    gelu glu hardtanh leaky_relu elu""".split()
)
"""Had they acted along the dim, its size in the result would differ."""
_ALONG_DIMS = frozenset(
    "cumsum cumprod logcumsumexp _softmax _log_softmax _safe_softmax flip index_select sort topk".split()
)
_ALONG_LAST_TWO = frozenset("tril triu tril_ triu_ linalg_solve_triangular".split())


class Mixes(BaseException):
    """The proof fails. The function's own `except` must not catch this."""


class Steps(_torch.TorchDispatchMode):
    """Notes the function's arithmetic, which differs between sizes if Python computes with one, or branches on it."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[tuple[Any, str]] = []
        self.sizes: set[int] = set()

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        name = op.overloadpacket.__name__
        if torch.Tag.pointwise in op.tags and name != "clone" or name.endswith(("full", "full_like", "fill_", "fill")):
            self.steps.append((op, repr([x for x in (*args, *(kwargs or {}).values()) if _is_number(x)])))
        elif name in ("scalar_tensor", "lift_fresh"):
            self.steps.append((op, repr(args[0].tolist() if _has_values(args[0]) else args[0])))
        elif names := _scalars_of(op):
            named = _torch.named_arguments(op, args, kwargs or {})
            if given := [named[name] for name, default in names.items() if named[name] != default]:
                self.steps.append((op, repr(given)))
        self.sizes.update(size for x in _tensors(result) for size in x.shape)
        return result


class Follower(_torch.TorchDispatchMode):
    """Raises `Mixes` at the first operator that it cannot prove to keep the dim's indices apart."""

    def __init__(self, prime: int) -> None:
        super().__init__()
        self._prime = prime
        self._inner: dict[int, tuple[Tensor, int]] = {}
        """For a tensor in which the dim is merged with others: how many elements each of its indices spans there."""

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        places = [(x, place) for x in _tensors((args, kwargs)) if (place := self.place(x))]
        if places and name not in _RESHAPES | _FILLS and not self._passes_on(op, args, kwargs, places):
            raise Mixes
        flat = [inner * math.prod(x.shape[dim + 1 :]) for x, (dim, _, inner) in places]
        result = op(*args, **kwargs)
        for x in _tensors(result):
            dim = self._dim(x)
            if name in _FILLS and not (name == "expand" and places):
                inner = x.size(dim) // self._prime if dim is not None else 0
            elif not places and dim is None:
                continue
            elif not places or dim is None:
                raise Mixes
            elif name in _RESHAPES:
                inner, rest = divmod(flat[0], math.prod(x.shape[dim + 1 :]))
                if rest or x.size(dim) % (inner * self._prime):
                    raise Mixes
            elif {place[1:] for _, place in places} == {(x.size(dim), places[0][1][2])}:
                inner = places[0][1][2]
            else:
                raise Mixes
            if dim is not None and x.size(dim) > self._prime:
                self._inner[id(x)] = x, inner
        return result

    def place(self, x: Tensor) -> tuple[int, int, int] | None:
        """The dim that holds it, that one's size, and how many elements each of its indices spans there."""
        if (dim := self._dim(x)) is None:
            return None
        if x.size(dim) > self._prime and id(x) not in self._inner:
            raise Mixes
        return dim, x.size(dim), self._inner[id(x)][1] if x.size(dim) > self._prime else 1

    def _dim(self, x: Tensor) -> int | None:
        dims = [dim for dim, size in enumerate(x.shape) if size and size % self._prime == 0]
        if len(dims) > 1 or any(x.size(dim) % self._prime**2 == 0 for dim in dims):
            raise Mixes
        return dims[0] if dims else None

    def _passes_on(self, op: Any, args: Any, kwargs: Any, places: list[tuple[Tensor, tuple[int, int, int]]]) -> bool:
        name, named = op.overloadpacket.__name__, _torch.named_arguments(op, args, kwargs)
        after = min(x.ndim - 1 - place[0] for x, place in places)
        if name in _ALONG_DIMS:
            dims = named["dims"] if name == "flip" else [named["dim"]]
            return all(x is args[0] and place[0] not in [dim % x.ndim for dim in dims] for x, place in places)
        if name in _ALONG_LAST_TWO:
            return after >= 2
        if name == "native_layer_norm":
            return after >= len(named["normalized_shape"])
        if name == "constant_pad_nd":
            return not any(named["pad"][2 * after : 2 * after + 2])
        return op.namespace == "aten" and (name in _BY_SHAPE or torch.Tag.pointwise in op.tags)


@functools.cache
def _scalars_of(op: Any) -> dict[str, Any]:
    """The arguments that an operator computes with, as opposed to sizes and dims, each with its default."""
    kinds = ("number", "float", "Optional[number]", "Optional[float]")
    return {x.name: x.default_value for x in _torch.schema(op).arguments if str(x.type) in kinds}


def _tensors(item: Any) -> list[Tensor]:
    return [x for x in leaves(item) if isinstance(x, Tensor)]


def _is_number(item: Any) -> bool:
    return isinstance(item, int | float | complex | str)


def _has_values(item: Any) -> bool:
    return isinstance(item, Tensor) and not item.is_meta
