"""Rules written as einsum is: `signature(call, "m k, k n -> m n")`.

Each tensor argument and each return value has a term, which names its dims from the first:

    m        a factor. A result that lacks it is reduced over it, and so comes out partial
    _        a dim that cannot be split. So are the dims that a term leaves out at its end
    ...      any number of dims, which broadcast against the other terms' from the right
    (g _)    a dim that holds several factors, the outermost first
    +term    an operand that is added to the result once, such as a bias
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from autopar import _torch
from autopar.analysis.rules.rule import Factor, Fusion, Rule
from autopar.errors import UsageError
from autopar.ir.graph import Call, Slot, TensorType
from autopar.ir.layout import P, Partial, Placement, R, Shard

Dims = dict[str, tuple[Shard, int]]
"""Where each factor is in one tensor, and its size there."""


def signature(
    call: Call,
    text: str,
    *,
    sizes: Mapping[str, int] | None = None,
    reduce: str | Partial = "sum",
    linear: Sequence[Sequence[int]] = (),
    local: Callable[..., Any] | None = None,
    fusion: Fusion = Fusion.NONE,
) -> Rule:
    """The rule that a text describes.

    `sizes` gives the factors inside parentheses. Partial sums may pass through each set of operands in `linear`.
    """
    left, arrow, right = text.partition("->")
    arguments, returns = [term.strip() for term in left.split(",")], [term.strip() for term in right.split(",")]
    slots = list(_tensor_arguments(call))
    if not arrow or (slots and len(arguments) != len(slots)) or len(returns) <= max(call.returned, default=-1):
        raise UsageError(f"the rule {text!r} needs one term for each tensor that {call.op} takes and returns")
    terms = {slot.index: term for term, group in zip(arguments, slots, strict=False) for slot in group}
    operands = [_read(terms[i].lstrip("+"), type, sizes or {}) for i, type in enumerate(call.operands)]
    results = [_read(returns[i], type, sizes or {}) for i, type in zip(call.returned, call.results, strict=True)]

    factors, partial = [], Partial(reduce) if isinstance(reduce, str) else reduce
    for name in dict.fromkeys(name for dims in (*results, *operands) for name in dims):
        found = {dims[name][1] for dims in (*operands, *results) if name in dims}
        if len(found) > 1:
            raise UsageError(f"in the rule {text!r} for {call.op}, {name!r} has several sizes: {sorted(found)}")
        reduced = [type for type, dims in zip(call.results, results, strict=True) if name not in dims]
        if any(type.dtype == torch.bool for type in reduced):
            continue
        absent: list[Placement] = [P if reduced and terms[i].startswith("+") else R for i in range(len(operands))]
        factors.append(
            Factor(
                name,
                found.pop(),
                tuple(dims[name][0] if name in dims else other for dims, other in zip(operands, absent, strict=True)),
                tuple(dims[name][0] if name in dims else partial for dims in results),
            )
        )
    return Rule((*factors, *linear_factors(call, linear)), local, fusion)


def linear_factors(call: Call, linear: Sequence[Sequence[int]]) -> Iterator[Factor]:
    for group in linear:
        if all(type.dtype.is_floating_point for type in (*call.results, *(call.operands[i] for i in group))):
            operands = tuple(P if i in group else R for i in range(len(call.operands)))
            yield Factor("partial" + "".join(map(str, group)), 0, operands, (P,) * len(call.results))


def dims_except(ndim: int, *excluded: int, fill: str = "_") -> str:
    """A term that names every dim but `excluded`, which get `fill`."""
    skipped = {dim % max(ndim, 1) for dim in excluded}
    return " ".join(fill if dim in skipped else f"d{dim}" for dim in range(ndim))


def _tensor_arguments(call: Call) -> Iterator[list[Slot]]:
    for position, parameter in enumerate(_torch.schema(call.op).arguments):
        if "Tensor" in str(parameter.type):
            given = call.args[position] if position < len(call.args) else call.kwargs.get(parameter.name)
            yield [item for item in (given if isinstance(given, list) else [given]) if isinstance(item, Slot)]


def _read(term: str, type: TensorType, sizes: Mapping[str, int]) -> Dims:
    """The factors that a term names in a tensor. Dims of size 1 are left out: they broadcast."""
    tokens = re.findall(r"\([^)]*\)|[^\s()]+", term)
    if "..." in tokens:
        at, count = tokens.index("..."), max(0, type.ndim - len(tokens) + 1)
        tokens[at : at + 1] = [f"d{i - count}" for i in range(count)]
    dims: Dims = {}
    for dim, (token, size) in enumerate(zip(tokens, type.shape, strict=False)):
        names, outer = token.strip("()").split(), 1
        rest = size // math.prod(sizes.get(name, 1) for name in names)
        for name in names if size > 1 else ():
            length = size if len(names) == 1 else sizes.get(name, rest)
            if name != "_" and length > 1:
                dims[name] = Shard(dim, outer), length
            outer *= length
    return dims
