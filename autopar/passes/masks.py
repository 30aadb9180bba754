"""Reading an attention mask as comparisons between a vector for the queries and a vector for the keys.

    mask = (arange(n)[:, None] >= arange(n)) & padding[:, None, None, :]
    attention(q, k, v, mask)    ->    attention(q, k, v, query_marks=~0, key_marks=~padding + 1, causal=True)

So is a mask that is added to the scores, if it is 0 where such comparisons hold and one number elsewhere: its *fill*.
Attention can then take the vectors as *marks* (see ops/attention.py), and the mask itself is never built. Every step
here is an identity on the graph, so a mask is either read exactly or left alone.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autopar import _torch
from autopar.ir.graph import Call, Node, Use, Value, leaves
from autopar.ir.sizes import Lengths, Symbols, is_same, is_symbolic
from autopar.passes.views import permute, reshape

aten = torch.ops.aten

BATCH, HEAD, QUERY, KEY = range(4)
MAX_CONSTANT_BYTES = 2**28

_CONJUNCTIONS = (aten.bitwise_and.Tensor, aten.logical_and.default, aten.mul.Tensor)
_ELEMENTWISE = ("_to_copy", "masked_fill", "rsub", "full")
_DISJUNCTIONS = (aten.bitwise_or.Tensor, aten.logical_or.default)
# For `a op b`, each (sign, gap) says: sign * a >= sign * b + gap.
_COMPARISONS = {
    aten.ge: [(1, 0)],
    aten.gt: [(1, 1)],
    aten.le: [(-1, 0)],
    aten.lt: [(-1, 1)],
    aten.eq: [(1, 0), (-1, 0)],
}
_NEGATIONS = {aten.ge: aten.lt, aten.gt: aten.le, aten.le: aten.gt, aten.lt: aten.ge, aten.ne: aten.eq}

Dims = tuple[int | None, ...]
"""For each dim of a tensor, the dim of the mask that it runs along; None if its size is 1."""


@dataclass(frozen=True)
class Bound:
    """sign * query >= sign * key + gap. A side is (batch or 1, tokens), or None for zero."""

    query: Use | None
    key: Use | None
    sign: int = 1
    gap: int = 0
    is_wide: bool = False
    """Whether a key may hold the largest or smallest int64, as a sentinel, so that adding the gap would overflow."""


@dataclass(frozen=True)
class Reading:
    """A mask as the bounds under which a query sees a key."""

    source: Use
    """The mask, or the term of it that was read."""
    bounds: tuple[Bound, ...]
    causal: bool
    """Whether the key's index must be at most the query's besides."""
    window: int
    """The most keys that a query sees; 0 if the constant bounds do not limit them."""
    fill: float | None
    """What the mask adds where the bounds do not hold. None if it is boolean."""
    rest: tuple[Use, ...]
    """The other terms of a mask that is a sum."""


class _Condition(NamedTuple):
    """That a boolean tensor has a certain value."""

    use: Use
    dims: Dims
    value: bool


class _Levels(NamedTuple):
    """A tensor that holds one number where all the conditions are met, and another elsewhere."""

    conditions: tuple[_Condition, ...]
    inside: Any
    outside: Any

    def conditions_for(self, number: Any) -> tuple[_Condition, ...]:
        """Those under which it holds this number."""
        if self.inside == number:
            return self.conditions if self.outside != number else ()
        if self.outside != number or len(self.conditions) != 1:
            raise _Opaque
        return (self.conditions[0]._replace(value=not self.conditions[0].value),)


class _Opaque(Exception):
    """The mask is not made of such comparisons."""


class MaskReader:
    """Reads the masks of one graph, going back from each through the nodes that made it."""

    def __init__(self, producer: Mapping[Value, Node], literals: Mapping[Value, Any], symbols: Symbols | None) -> None:
        """`literals` has the numbers that the model made tensors of."""
        self._producer, self._literals, self._symbols = producer, literals, symbols
        self._kind, self.read = functools.cache(self._find_kind), functools.cache(self._read)
        self.sees_itself = functools.cache(self._sees_itself)

    def _read(self, mask: Use, queries: int, keys: int) -> Reading | None:
        """Of a sum, it reads the largest term that it can, and leaves out those that are zero."""
        terms = sorted(self._terms(mask), key=lambda term: -sum(size > 1 for size in term.type.shape[2:]))
        readable = {}
        for index, term in enumerate(terms) if keys > 1 else ():
            with contextlib.suppress(_Opaque):
                readable[index] = self._bounds_and_fill(term)
        if not readable:
            return None
        zeros = [index for index, (bounds, _) in readable.items() if not bounds]
        chosen = min(readable, key=zeros.__contains__)
        bounds, fill = readable[chosen]
        kinds = [self._kind(bound, queries, keys) for bound in bounds]
        bounds, is_causal = [x for x, kind in zip(bounds, kinds, strict=True) if not kind], "causal" in kinds
        rest = tuple(term for index, term in enumerate(terms) if index not in (chosen, *zeros))
        window = self._at_hints().window(bounds, is_causal, queries, keys)
        return Reading(terms[chosen], tuple(bounds), is_causal, window, fill, rest)

    def _sees_itself(self, reading: Reading, queries: int, keys: int) -> bool:
        """Whether each query is sure to see a key: the first, or its own. Under symbolic lengths, that is a guard."""
        if reading.bounds and not is_same([queries], [keys]):
            return False
        bounds = [bound for bound in reading.bounds if bound.query != bound.key or bound.gap > 0]

        def holds(constants: _Constants) -> bool:
            return all(constants.holds_on_diagonal(bound, keys) for bound in bounds)

        if (found := holds(self._at_hints())) and bounds and self._symbols:
            self._symbols.require(lambda lengths: holds(_Constants(self._producer, lengths)))
        return found

    def _at_hints(self) -> "_Constants":
        return _Constants(self._producer, self._symbols.hints if self._symbols else None)

    def _terms(self, mask: Use) -> Iterator[Use]:
        """Each with four dims."""
        node, shape = self._producer[mask.value], mask.value.type.shape
        is_sum = node.call and node.call.op is aten.add.Tensor and node.call.kwargs.get("alpha", 1) == 1
        is_of_floats = len(node.uses) == 2 and all(x.type.dtype.is_floating_point for x in node.uses)
        if is_sum and is_of_floats and len(shape) <= 4 and mask == _with_four_dims(Use(mask.value)):
            for operand in node.uses:
                yield from self._terms(_with_four_dims(operand))
        else:
            yield mask

    def _bounds_and_fill(self, mask: Use) -> tuple[list[Bound], float | None]:
        dims = tuple(d if size > 1 else None for d, size in enumerate(mask.type.shape))
        if mask.type.dtype == torch.bool:
            return self._bounds(_Condition(mask, dims, True)), None
        levels = self._levels(mask, dims)
        conditions, fill = levels.conditions_for(0), levels.inside or levels.outside or -math.inf
        if not fill < 0:
            raise _Opaque
        return [bound for condition in conditions for bound in self._bounds(condition)], fill

    def _bounds(self, condition: _Condition) -> list[Bound]:
        use, dims, value = condition
        if HEAD not in dims and (QUERY not in dims or KEY not in dims):
            vector, sign = _vector(use, dims), 1 if value else -1  # it is above zero, or at most zero
            return [Bound(None, vector, -sign, int(value)) if KEY in dims else Bound(vector, None, sign, int(value))]
        if use.views:
            return self._bounds(_Condition(*_before_view(use, dims), value))
        node = self._producer[use.value]
        if node.call is None:
            raise _Opaque
        op, operands = node.call.op, [(x, _broadcast(x, dims)) for x in node.uses]
        is_of_flags = len(operands) == 2 and all(x.type.dtype == torch.bool for x in node.uses)
        if is_of_flags and op in (_CONJUNCTIONS if value else _DISJUNCTIONS):
            return [bound for operand in operands for bound in self._bounds(_Condition(*operand, value))]
        relation = op.overloadpacket if value else _NEGATIONS.get(op.overloadpacket)
        if relation in _COMPARISONS and all(map(_is_index, node.uses)):
            with contextlib.suppress(_Opaque):
                return self._compared(relation, operands, 0 if len(operands) == 2 else node.call.args[1])
        return [bound for each in self._derived(node, dims).conditions_for(value) for bound in self._bounds(each)]

    def _compared(self, relation: Any, operands: list[tuple[Use, Dims]], offset: Any) -> list[Bound]:
        """Of two tensors, or of one with the number `offset`."""
        if type(offset) is not int:
            raise _Opaque
        if len(operands) == 1 and relation in (aten.le, aten.lt):
            use, dims = _without_expansion(*operands[0])
            node = self._producer[use.value]
            if not use.views and node.call and node.call.op is aten.abs.default:
                inner, mirrored = [(node.uses[0], dims)], aten.ge if relation is aten.le else aten.gt
                return [*self._compared(relation, inner, offset), *self._compared(mirrored, inner, -offset)]
        sides = [_without_expansion(*x) for x in (operands if len(operands) == 2 else self._difference(*operands[0]))]
        for flip in (1, -1):
            (query, along_queries), (key, along_keys) = sides[::flip]
            if {HEAD, KEY}.isdisjoint(along_queries) and {HEAD, QUERY}.isdisjoint(along_keys):
                vectors = _vector(query, along_queries), _vector(key, along_keys)
                bounds = (Bound(*vectors, sign * flip, gap + sign * offset) for sign, gap in _COMPARISONS[relation])
                return [replace(x, is_wide=x.gap != 0 and self._is_wide(vectors[1])) for x in bounds]
        raise _Opaque

    def _is_wide(self, vector: Use) -> bool:
        with _torch.clean_slate():
            return vector.type.dtype == torch.int64 and self._at_hints().value(vector) is None

    def _levels(self, use: Use, dims: Dims) -> _Levels:
        if use.type.dtype == torch.bool:
            return _Levels((_Condition(use, dims, True),), True, False)
        if use.value in self._literals:
            return _Levels((), self._literals[use.value], self._literals[use.value])
        if use.views:
            return self._levels(*_before_view(use, dims))
        return self._derived(self._producer[use.value], dims)

    def _derived(self, node: Node, dims: Dims) -> _Levels:
        """The levels of a node's result, from those of its operands."""
        call = node.call
        if call is None or len(call.results) != 1 or any(map(is_symbolic, leaves(call.args[1:]))):
            raise _Opaque
        if call.op.namespace != "aten" or not (torch.Tag.pointwise in call.op.tags or call.name in _ELEMENTWISE):
            raise _Opaque
        operands = [self._levels(x, _broadcast(x, dims)) for x in node.uses]
        varying = [x for x in operands if x.inside != x.outside]

        def value(*inside: bool) -> Any:
            sides = dict(zip(map(id, varying), inside, strict=True))
            return _evaluated(call, [x.inside if sides.get(id(x)) else x.outside for x in operands])

        table = {inside: value(*inside) for inside in itertools.product((True, False), repeat=len(varying))}
        for inside, number in table.items():  # a number that only one case gives, where all others give a second
            others = {other for case, other in table.items() if case != inside}
            if len(others) <= 1:
                pairs = zip(varying, inside, strict=True)
                parts = (x.conditions_for(x.inside if is_in else x.outside) for x, is_in in pairs)
                return _Levels(tuple(itertools.chain(*parts)), number, others.pop() if others else number)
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
        with _torch.clean_slate():
            if (marks := self._marks(bound, queries, keys)) is None:
                return None
            if (marks[0].amin(1) >= marks[1].amax(1)).all():
                return "always"
            return "causal" if _reach(*marks, 1) == 0 else None

    def window(self, bounds: Sequence[Bound], is_causal: bool, queries: int, keys: int) -> int:
        """The most keys that a query sees, if the bounds limit them on both sides. Otherwise 0."""
        with _torch.clean_slate():
            known = [marks for bound in bounds if (marks := self._marks(bound, queries, keys))]
            ahead, behind = ([n for x in known if (n := _reach(*x, way)) is not None] for way in (1, -1))
        ahead += [0] if is_causal else []
        return max(1, min(ahead) + min(behind) + 1) if ahead and behind else 0

    def holds_on_diagonal(self, bound: Bound, tokens: int) -> bool:
        with _torch.clean_slate():
            return (marks := self._marks(bound, tokens, tokens)) is not None and bool((marks[0] >= marks[1]).all())

    def _marks(self, bound: Bound, queries: int, keys: int) -> tuple[Tensor, Tensor] | None:
        """None if they depend on an input."""
        queries, keys = (queries, keys) if self._lengths is None else map(self._lengths, (queries, keys))
        sides = [self.value(side) if side else None for side in (bound.query, bound.key)]
        if any(known is None and side for known, side in zip(sides, (bound.query, bound.key), strict=True)):
            return None
        return _marks(bound, sides, queries, keys)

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
    if bound.is_wide:
        limit = torch.iinfo(torch.int64).max - abs(bound.gap) - 1
        first, second = first.clamp(-limit, limit), second.clamp(-limit, limit)
    if bound.sign > 0:
        return first, second + bound.gap if bound.gap else second
    return ~first, ~second + bound.gap if bound.gap else ~second  # ~x is -x - 1, and cannot overflow


def _reach(query: Tensor, key: Tensor, way: int) -> int | None:
    """If these marks say that `way * (key's index - query's index)` is at most a number, that."""
    query, key = (x - way * torch.arange(x.size(1), device="cpu") for x in (query, key))
    gaps = query[:, :1] - key[:, :1]
    is_even = (query == query[:, :1]).all() and (key == key[:, :1]).all() and (gaps == gaps[0]).all()
    return int(gaps[0]) if is_even else None


def _evaluated(call: Call, numbers: Sequence[Any]) -> Any:
    """The result of an elementwise call, where its operands hold these numbers."""
    with _torch.clean_slate(), torch.device("cpu"):
        if call.op is aten.full.default:
            found = torch.full((), call.args[1], dtype=call.results[0].dtype)
        else:
            pairs = zip(numbers, call.operands, strict=True)
            args, kwargs = call.bind([torch.full([1] * type.ndim, x, dtype=type.dtype) for x, type in pairs])
            found = call.op(*args, **kwargs).to(call.results[0].dtype)
        if found.is_complex() or found.isnan():
            raise _Opaque
        return found.item()


def _with_four_dims(use: Use) -> Use:
    return reshape(use, (*[1] * (4 - use.type.ndim), *use.type.shape))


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
