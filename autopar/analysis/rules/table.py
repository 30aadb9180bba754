"""Which rule belongs to which operator."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from autopar import _torch
from autopar.analysis.rules.rule import Rule
from autopar.analysis.rules.signature import signature
from autopar.errors import UsageError
from autopar.ir.graph import Call

Maker = Callable[..., Rule | str | None]
F = TypeVar("F", bound=Maker)

MAKERS: dict[Any, Maker] = {}
"""By operator, or by the tag of a family of operators."""
REPLICATED = Rule()


def register_rule(*operators: Any) -> Callable[[F], F]:
    """Decorate `maker(call, *args, **kwargs)`, which gets the operator's arguments with types in place of tensors.

    It returns a `Rule`, the text of a signature, or None if it has no rule for these arguments.
    """
    keys = []
    for operator in map(_torch.overload_of, operators):
        if isinstance(operator, _torch.OpOverloadPacket):
            keys += [getattr(operator, name) for name in operator.overloads()]
        elif isinstance(operator, _torch.OpOverload | torch.Tag):
            keys.append(operator)
        else:
            raise UsageError(f"{operator!r} is not an operator. Define it with torch.library.custom_op first.")

    def register(maker: F) -> F:
        MAKERS.update(dict.fromkeys(keys, maker))
        find_rule.cache_clear()
        return maker

    return register


@functools.lru_cache(maxsize=2**14)
def find_rule(call: Call) -> Rule | None:
    maker = next((MAKERS[key] for key in (call.op, *call.op.tags) if key in MAKERS), None)
    if maker is None:
        return None
    args, kwargs = call.bind(call.operands)
    rule = maker(call, *args, **kwargs)
    return signature(call, rule) if isinstance(rule, str) else rule


def rule_of(call: Call) -> Rule:
    return find_rule(call) or REPLICATED
