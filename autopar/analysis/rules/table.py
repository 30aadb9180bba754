"""The record of each operator, and the rule of each call."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

import torch

from autopar import _torch
from autopar.analysis.rules.rule import Fusion, Operator, Rule
from autopar.analysis.rules.signature import signature
from autopar.errors import UsageError
from autopar.ir.graph import Call, Graph, Node, When
from autopar.ops.host import BARRIERS, plain
from autopar.ops.pure import pure_form

F = TypeVar("F", bound=Callable[..., Rule | str | None])

OPERATORS: dict[Any, Operator] = {}
"""By operator, or by the tag of a family of operators."""
REPLICATED = Rule()
PURE_NAMESPACES = ("aten", "autopar")
"""Another library's operator may draw random numbers, or have effects, without saying so."""
_UNKNOWN = Operator()


def register_rule(*operators: Any, **facts: Any) -> Callable[[F], F]:
    """Decorate `maker(call, *args, **kwargs)`, which gets the operator's arguments with types in place of tensors.

    It returns a `Rule`, the text of a signature, or None if it has no rule for these arguments. `facts` are further
    fields of `Operator`, such as `recomputable=False`.
    """
    keys = list(_overloads(operators))

    def register(maker: F) -> F:
        describe(*keys, rule=maker, **facts)
        return maker

    return register


def describe(*operators: Any, **facts: Any) -> None:
    """Set some fields of these operators' records. The others stay, or come from the operator's family."""
    for key in _overloads(operators):
        known = OPERATORS.get(key) or (_UNKNOWN if isinstance(key, torch.Tag) else operator_of(key))
        OPERATORS[key] = replace(known, **facts)
    find_rule.cache_clear()


def operator_of(op: Any) -> Operator:
    """An operator's record: its own, or else its family's."""
    return OPERATORS.get(op) or next((OPERATORS[tag] for tag in op.tags if tag in OPERATORS), _UNKNOWN)


@functools.lru_cache(maxsize=2**14)
def find_rule(call: Call) -> Rule | None:
    """A call's rule. None if its operator has none for these arguments."""
    if (maker := operator_of(call.op).rule) is None:
        return None
    args, kwargs = call.bind(call.operands)
    rule = maker(call, *args, **kwargs)
    return signature(call, rule) if isinstance(rule, str) else rule


def rule_of(call: Call) -> Rule:
    """A call's rule, or else one without factors: the call then runs whole on every device."""
    return find_rule(call) or REPLICATED


def fusion_of(call: Call) -> Fusion:
    """How a call takes part in a fused group. Inductor generates no code for complex numbers."""
    if any(type.dtype.is_complex for type in (*call.operands, *call.results)):
        return Fusion.NONE
    claimed = rule_of(call).fusion
    return operator_of(call.op).fusion if claimed is Fusion.NONE else claimed


def is_recomputable(node: Node) -> bool:
    """Another library's operator is not, unless it has a record. It may draw random numbers, or count its calls."""
    if node.call is None or node.when is not When.EACH:
        return False
    record = operator_of(node.call.op)
    return record.recomputable and (record is not _UNKNOWN or node.call.op.namespace in PURE_NAMESPACES)


def is_barrier(node: Node) -> bool:
    """Whether it is a guard or a plain function, which nothing may move past."""
    return node.call is not None and node.call.op in BARRIERS


def has_plain_functions(graph: Graph) -> bool:
    return any(node.call and node.call.op is plain for node in graph.nodes)


def _overloads(operators: Any) -> Iterator[Any]:
    for operator in map(_torch.overload_of, operators):
        if isinstance(operator, _torch.OpOverloadPacket):
            yield from (pure_form(getattr(operator, name)) for name in operator.overloads())
        elif isinstance(operator, _torch.OpOverload | torch.Tag):
            yield pure_form(operator)
        else:
            raise UsageError(f"{operator!r} is not an operator. Define it with torch.library.custom_op first.")
