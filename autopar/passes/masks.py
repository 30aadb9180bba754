"""Reading an attention mask as comparisons between a vector for the queries and a vector for the keys.

    mask = (arange(n)[:, None] >= arange(n)) & padding[:, None, None, :]
    attention(q, k, v, mask)    ->    attention(q, k, v, query_marks=~0, key_marks=~padding + 1, causal=True)

Attention can then take the vectors as *marks* (see ops/attention.py), and the mask itself is never built. Every step
here is an identity on the graph, so a mask is either read exactly or left alone.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from autopar import _torch
from autopar.ir.graph import Call, Node, Use, Value
from autopar.ir.sizes import Lengths, Symbols
from autopar.passes.views import permute, reshape

aten = torch.ops.aten

BATCH, HEAD, QUERY, KEY = range(4)
MAX_CONSTANT_BYTES = 2**28

_CONJUNCTIONS = (aten.bitwise_and.Tensor, aten.logical_and.default, aten.mul.Tensor)
# For `a op b`, each (sign, gap) says: sign * a >= sign * b + gap.
_COMPARISONS = {
    aten.ge: [(1, 0)],
    aten.gt: [(1, 1)],
    aten.le: [(-1, 0)],
    aten.lt: [(-1, 1)],
    aten.eq: [(1, 0), (-1, 0)],
}

Dims = tuple[int | None, ...]
"""For each dim of a tensor, the dim of the mask that it runs along; None if its size is 1."""


@dataclass(frozen=True)
class Bound:
    """sign * query >= sign * key + gap. A side is (batch or 1, tokens), or None for zero."""

    query: Use | None
    key: Use | None
    sign: int = 1
    gap: int = 0


class _Opaque(Exception):
    """The mask is not made of such comparisons."""


class MaskReader:
    """Reads the masks of one graph, going back from each through the nodes that made it."""

    def __init__(self, producer: Mapping[Value, Node], symbols: Symbols | None) -> None:
        self._producer, self._symbols = producer, symbols
        self._kind = functools.cache(self._find_kind)

    def read(self, mask: Use, queries: int, keys: int) -> tuple[list[Bound], bool] | None:
        """The bounds that make up the mask, and whether it is causal besides."""
        if mask.type.dtype != torch.bool or 1 in (queries, keys):
            return None
        try:
            bounds = self._bounds(mask, tuple(d if size > 1 else None for d, size in enumerate(mask.type.shape)))
        except _Opaque:
            return None
        kinds = [self._kind(bound, queries, keys) for bound in bounds]
        return [bound for bound, kind in zip(bounds, kinds, strict=True) if not kind], "causal" in kinds

    def _bounds(self, use: Use, dims: Dims) -> list[Bound]:
        if HEAD not in dims and (QUERY not in dims or KEY not in dims):
            vector = _vector(use, dims)
            return [Bound(None, vector, -1, 1) if KEY in dims else Bound(vector, None, 1, 1)]  # it is above zero
        if use.views:
            return self._bounds(*_before_view(use, dims))
        node = self._producer[use.value]
        if node.call is None:
            raise _Opaque
        op, operands = node.call.op, [(x, _broadcast(x, dims)) for x in node.uses]
        if op is aten.full.default and node.call.args[1]:
            return []
        if op in _CONJUNCTIONS and len(operands) == 2 and all(x.type.dtype == torch.bool for x in node.uses):
            return [bound for operand in operands for bound in self._bounds(*operand)]
        if op.overloadpacket not in _COMPARISONS or not all(map(_is_index, node.uses)):
            raise _Opaque
        offset = 0 if len(operands) == 2 else node.call.args[1]
        sides = [_without_expansion(*x) for x in (operands if len(operands) == 2 else self._difference(*operands[0]))]
        if type(offset) is not int:
            raise _Opaque
        for flip in (1, -1):
            (query, along_queries), (key, along_keys) = sides[::flip]
            if {HEAD, KEY}.isdisjoint(along_queries) and {HEAD, QUERY}.isdisjoint(along_keys):
                vectors = _vector(query, along_queries), _vector(key, along_keys)
                return [
                    Bound(*vectors, sign * flip, gap + sign * offset) for sign, gap in _COMPARISONS[op.overloadpacket]
                ]
        raise _Opaque

    def _difference(self, use: Use, dims: Dims) -> list[tuple[Use, Dims]]:
        """`a - b < n` compares a with b + n."""
        use, dims = _without_expansion(use, dims)
        node = self._producer[use.value]
        is_difference = node.call and node.call.op is aten.sub.Tensor and node.call.kwargs.get("alpha", 1) == 1
        if use.views or not is_difference or len(node.uses) != 2 or use.type.dtype != torch.int64:
            raise _Opaque
        return [(x, _broadcast(x, dims)) for x in node.uses]

    def _find_kind(self, bound: Bound, queries: int, keys: int) -> str | None:
        """Whether a bound always holds, or is causal. Under symbolic lengths, that becomes a guard."""

        def kind_at(lengths: Lengths | None) -> str | None:
            return _Constants(self._producer, lengths).kind(bound, queries, keys)

        symbols = self._symbols
        if (kind := kind_at(symbols.hints if symbols else None)) and symbols:
            symbols.require(lambda lengths: kind_at(lengths) == kind)
        return kind


class _Constants:
    """Computes the values that depend on no input, at given lengths."""

    def __init__(self, producer: Mapping[Value, Node], lengths: Lengths | None) -> None:
        self._producer, self._lengths = producer, lengths
        self._values: dict[Value, Tensor | None] = {}

    def kind(self, bound: Bound, queries: int, keys: int) -> str | None:
        """Whether, for every input, the bound holds "always" or is "causal"."""
        queries, keys = (queries, keys) if self._lengths is None else map(self._lengths, (queries, keys))
        with _torch.clean_slate():
            sides = [self.value(side) if side else None for side in (bound.query, bound.key)]
            if any(
                known is None and side is not None for known, side in zip(sides, (bound.query, bound.key), strict=True)
            ):
                return None
            query, key = _marks(bound, sides, queries, keys)
            if (query.amin(1) >= key.amax(1)).all():
                return "always"
            shifts = query - torch.arange(queries, device="cpu"), key - torch.arange(keys, device="cpu")
            return "causal" if all((shift == shifts[0][:, :1]).all() for shift in shifts) else None

    def value(self, use: Use, depth: int = 0) -> Tensor | None:
        """An operand's value. None if it depends on an input."""
        if use.value not in self._values:
            node, results = self._producer[use.value], None
            call = node.call and self._concrete(node.call)
            if call and depth < 100 and all(type.nbytes <= MAX_CONSTANT_BYTES for type in call.results):
                operands = [self.value(operand, depth + 1) for operand in node.uses]
                if call.op.namespace == "aten" and all(operand is not None for operand in operands):
                    args, kwargs = call.bind(operands)
                    with torch.device("cpu"):
                        found = call.op(*args, **kwargs)
                    results = [(found if isinstance(found, list | tuple) else [found])[i] for i in call.returned]
            for index, value in enumerate(node.results):
                self._values[value] = results[index].to(value.type.dtype) if results else None
        x, views = self._values[use.value], map(self._concrete, use.views)
        return x if x is None else functools.reduce(lambda x, view: view.op(*view.bind([x])[0]), views, x)

    def _concrete(self, call: Call) -> Call:
        return call if self._lengths is None else call.at(self._lengths)


def _marks(bound: Bound, sides: Sequence[Tensor | None], queries: int, keys: int) -> tuple[Tensor, Tensor]:
    """A bound's two marks, each (batch or 1, tokens), given the values of its sides."""

    def side(x: Tensor | None, length: int) -> Tensor:
        if x is None:
            return torch.zeros(1, length, dtype=torch.int64, device="cpu")
        return x.long().expand(-1, length)

    first, second = side(sides[0], queries), side(sides[1], keys)
    if bound.sign > 0:
        return first, second + bound.gap if bound.gap else second
    return ~first, ~second + bound.gap if bound.gap else ~second  # ~x is -x - 1, and cannot overflow


def stack_marks(bounds: Sequence[Bound], queries: int, keys: int, *vectors: Tensor) -> list[Tensor]:
    """The queries' marks and the keys'. `vectors` are the values of the bounds' sides that are not None."""
    rest = iter(vectors)
    pairs = [
        _marks(bound, [next(rest) if x else None for x in (bound.query, bound.key)], queries, keys) for bound in bounds
    ]
    return [torch.stack(torch.broadcast_tensors(*marks), -1) for marks in zip(*pairs, strict=True)]


def _is_index(use: Use) -> bool:
    return not (use.type.dtype.is_floating_point or use.type.dtype.is_complex)


def _broadcast(operand: Use, dims: Dims) -> Dims:
    own = dims[len(dims) - operand.type.ndim :]
    return tuple(dim if size > 1 else None for dim, size in zip(own, operand.type.shape, strict=True))


def _before_view(use: Use, dims: Dims) -> tuple[Use, Dims]:
    view, source = use.views[-1], Use(use.value, use.views[:-1])
    if view.op is aten.expand.default:
        return source, _broadcast(source, dims)
    if view.op is aten.permute.default:
        return source, tuple(dims[view.args[1].index(dim)] for dim in range(len(dims)))
    if view.op is aten.reshape.default and [n for n in source.type.shape if n > 1] == [
        n for n in use.type.shape if n > 1
    ]:
        rest = (dim for dim in dims if dim is not None)
        return source, tuple(next(rest) if size > 1 else None for size in source.type.shape)
    raise _Opaque


def _without_expansion(use: Use, dims: Dims) -> tuple[Use, Dims]:
    while use.views and (HEAD in dims or {QUERY, KEY} <= set(dims)):
        use, dims = _before_view(use, dims)
    return use, dims


def _vector(use: Use, dims: Dims) -> Use:
    """A tensor that varies only by row and token, as (batch or 1, tokens or 1)."""
    sizes = dict(zip(dims, use.type.shape, strict=True))
    order = sorted(range(len(dims)), key=lambda dim: dims[dim] or 0)
    return reshape(permute(use, order), (sizes.get(BATCH, 1), sizes.get(QUERY, 1) * sizes.get(KEY, 1)))
