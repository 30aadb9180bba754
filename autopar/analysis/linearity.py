"""Proving that a node, or a whole backward pass, is linear, from the `linear` and `finite` of the operators' records.

A linear backward pass may run on a guess of its tangent, and have its gradients scaled afterwards. Autograd's own
formulas are linear. A script's custom backward or hook need not be: it may clip the gradient, or add one that does not
come from the loss. An operator whose record says nothing is taken to be neither linear nor finite.
"""

import functools
from collections.abc import Iterable, Mapping, Sequence, Set
from enum import IntEnum
from typing import Any

import torch

from autopar import _torch
from autopar.analysis.rules import operator_of
from autopar.ir.graph import Call, Graph, Node, Role, Slot, Value, leaves
from autopar.ir.sizes import surely
from autopar.ops import host


class _Dependence(IntEnum):
    """How a tensor depends on the tensors that are varied."""

    ZERO = 0  # which is both of the next two
    CONSTANT = 1
    LINEAR = 2
    OTHER = 3


ZERO, CONSTANT, LINEAR, OTHER = _Dependence


def is_linear_in_tangents(graph: Graph) -> bool:
    """Whether multiplying all tangents by a number multiplies all gradients by it."""
    found: dict[Value, _Dependence] = {}
    for node in graph.nodes:
        operands = tuple(found[use.value] for use in node.uses)
        if node.role is Role.GRADIENT and operands[0] not in (ZERO, LINEAR):
            return False
        of_source = LINEAR if node.role is Role.TANGENT else CONSTANT
        found.update(dict.fromkeys(node.results, _dependence(node.call, operands) if node.call else of_source))
    return True


def is_linear(node: Node, positions: Set[int], producer: Mapping[Value, Node]) -> bool:
    """Whether multiplying these operands by any number multiplies the results by it, and leaves them finite."""
    return _dependence_on(node, positions, LINEAR, producer) in (ZERO, LINEAR)


def keeps_zeros(node: Node, positions: Set[int], producer: Mapping[Value, Node]) -> bool:
    """Whether the results are zero if these operands are."""
    return _dependence_on(node, positions, ZERO, producer) is ZERO


def stays_finite(call: Call, positions: Set[int]) -> bool:
    """Whether finite results stay so when these operands get any other finite values."""
    finite = operator_of(call.op).finite
    return finite is not None and finite(call, positions)


def is_zeros(node: Node) -> bool:
    return node.call is not None and _fills_with_zeros(node.call)


def _fills_with_zeros(call: Call) -> bool:
    return call.op is torch.ops.aten.full.default and surely(call.args[1] == 0)


def _dependence_on(node: Node, positions: Set[int], varied: _Dependence, producer: Mapping[Value, Node]) -> _Dependence:
    if node.call is None or not stays_finite(node.call, positions):
        return OTHER
    others = (ZERO if is_zeros(producer[use.value]) else CONSTANT for use in node.uses)
    return _dependence(node.call, tuple(varied if i in positions else other for i, other in enumerate(others)))


def _dependence(call: Call, operands: tuple[_Dependence, ...]) -> _Dependence:
    """Of a call's results, given that of each operand."""
    if all(each is CONSTANT for each in operands):
        return ZERO if _fills_with_zeros(call) else CONSTANT
    found = _by_form(call, operator_of(call.op).linear, operands)
    return min(found, CONSTANT) if max(operands) <= CONSTANT else found


@functools.lru_cache(maxsize=2**14)
def _by_form(call: Call, form: str | None, operands: tuple[_Dependence, ...]) -> _Dependence:
    named = _torch.named_arguments(call.op, call.args, call.kwargs)
    if call.op is host.loop_backward:
        return _of_loop(host.Outline.parse(named["outline"]), operands)
    form = form or _derivative_form(call, named)
    if not form or named.get("rounding_mode") or named.get("reduce"):
        return OTHER
    terms = [term.split(" * ") for term in form.split(" + ")]
    in_form = {name for term in terms for name in term}
    arguments = {name: _of_argument(item, operands) for name, item in named.items()}
    if not in_form <= arguments.keys():  # another overload
        return OTHER
    if any(each > CONSTANT for name in arguments.keys() - in_form for each in arguments[name]):
        return OTHER
    found = _sum(_product([_sum(arguments[name]) for name in term]) for term in terms)
    rounds = not all(x.dtype.is_floating_point or x.dtype.is_complex for x in call.results)
    return OTHER if found is LINEAR and rounds else found


def _derivative_form(call: Call, named: Mapping[str, Any]) -> str | None:
    """The backward operators of ATen and autopar are linear in their first argument, the gradient."""
    first = next(iter(named), "")
    is_derivative = call.op.namespace in ("aten", "autopar") and "_backward" in call.name and first.startswith("grad")
    return first if is_derivative else None


def _of_loop(outline: host.Outline, operands: Sequence[_Dependence]) -> _Dependence:
    """Its last operands are gradients. Only a loop whose backward is all autograd's own has splits."""
    saved, gradients = operands[: -len(outline.given)], operands[-len(outline.given) :]
    return _sum(gradients) if outline.splits and set(saved) <= {ZERO, CONSTANT} else OTHER


def _of_argument(argument: Any, operands: Sequence[_Dependence]) -> list[_Dependence]:
    """Of each tensor and number in it."""

    def of_leaf(item: Any) -> _Dependence:
        if isinstance(item, Slot):
            return operands[item.index]
        return ZERO if item is None or (type(item) in (int, float, bool) and item == 0) else CONSTANT

    return list(map(of_leaf, leaves(argument)))


def _sum(terms: Iterable[_Dependence]) -> _Dependence:
    first, *others = set(terms) - {ZERO} or {ZERO}
    return OTHER if others else first


def _product(factors: Sequence[_Dependence]) -> _Dependence:
    if OTHER in factors or factors.count(LINEAR) > 1:
        return OTHER
    return ZERO if ZERO in factors else max(factors)
