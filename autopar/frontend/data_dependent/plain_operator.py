"""The two operators that stand for a function in plain PyTorch in a graph, with their costs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from autopar import _torch
from autopar.frontend.data_dependent import loops
from autopar.frontend.data_dependent.invocation import Form
from autopar.frontend.data_dependent.meter import Cost
from autopar.ir.sizes import hint
from autopar.ops import host
from autopar.ops.host import Outline


@dataclass(frozen=True)
class PlainOperator:
    """What the graph knows of one call of the function."""

    handle: Tensor
    sizes: list[int]
    form: Form
    forward: Outline
    backward: Outline
    is_loop: bool
    is_entangled: bool
    """Whether one of its results is computed from another."""

    def __call__(self, *operands: Tensor) -> Any:
        """Its results. Under `no_grad` too they may have a gradient, if the function enables that."""
        with torch.set_grad_enabled(torch.is_grad_enabled() or bool(self.form.differentiable)):
            return _PlainCall.apply(self, *operands)


class _PlainCall(torch.autograd.Function):
    """Puts the operator in the trace, and its backward when that is traced."""

    @staticmethod
    def forward(ctx: Any, operator: PlainOperator, *operands: Tensor) -> Any:
        op = host.loop if operator.is_loop else host.plain
        results = op(operator.handle, [x.detach() for x in operands], operator.sizes, str(operator.forward))
        ctx.operator, ctx.types = operator, [(x.shape, x.dtype) for x in operands]
        ctx.is_entangled = operator.is_entangled
        with _torch.outside_trace():
            ctx.plain_handle = int(operator.handle)
        ctx.save_for_backward(*(operands if operator.is_loop else [results.pop()]))
        ctx.mark_non_differentiable(*(x for i, x in enumerate(results) if i not in operator.form.differentiable))
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *tangents: Tensor | None) -> Any:
        operator, count = ctx.operator, len(ctx.types)
        given = [i for i, x in enumerate(tangents) if x is not None and i in operator.form.differentiable]
        wanted = [i for i in range(count) if ctx.needs_input_grad[1 + i]]
        if not given:
            return (None,) * (1 + count)
        order = [*range(count), *(count + i for i in given), *wanted]
        outline = replace(
            operator.backward,
            results=[(_name(ctx.types[i][1]), len(ctx.types[i][0])) for i in wanted],
            splits=[[dims[i] for i in order] for dims in operator.backward.splits],
            given=given,
        )
        if operator.is_loop and given[0]:  # its amounts are for each element of the first result
            first: Any = tangents[given[0]]
            share = hint(math.prod(operator.forward.shapes(operator.sizes)[0])) / max(1, hint(first.numel()))
            amounts = {name: coarse(getattr(outline, name) * share, 16) for name in ("flops", "traffic", "scratch")}
            outline = replace(outline, **amounts)
        op = host.loop_backward if operator.is_loop else host.plain_backward
        sizes = [size for i in wanted for size in ctx.types[i][0]]
        found = op(operator.handle, [*ctx.saved_tensors, *(tangents[i] for i in given)], sizes, str(outline))
        return None, *map(dict(zip(wanted, found, strict=True)).get, range(count))


def outline_of(
    name: str, types: Sequence[Any], lead: int | None, cost: Cost, elements: int, splits: Sequence[loops.Dims] = ()
) -> Outline:
    """What was measured on values is rounded coarsely, so that other values give the same graph."""
    steps = 16 if splits else 1
    flops, traffic, scratch = (coarse(x / elements, steps) for x in (cost.flops, cost.traffic, cost.peak))
    results = [(_name(dtype), ndim) for dtype, ndim in types]
    return Outline(name, results, lead, flops, traffic, scratch, int(coarse(cost.kernels, steps)), splits)


def coarse(amount: float, steps: int = 1) -> float:
    """Rounded up, in this many steps from one power of two to the next."""
    return float(f"{2 ** (math.ceil(math.log2(amount) * steps) / steps):.4g}") if amount else 0.0


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
