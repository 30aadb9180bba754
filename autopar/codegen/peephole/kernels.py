"""Putting Triton kernels in place of the operators that they compute, with the casts and residual adds next to them."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx

import autopar_kernels as kernels
from autopar import _torch, ops
from autopar.codegen.peephole.nodes import base, is_mutation, is_view, tensors

aten = torch.ops.aten

_NORMS = (kernels.norm, kernels.norm_backward)
_TYPED = (*_NORMS, kernels.rotary, kernels.logits_gradient)
"""These take the dtype of their first result last."""


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Any:
    result, _, _, scale = kernels.norm(x, None, weight, None, eps, False, torch.promote_types(x.dtype, weight.dtype))
    return result, scale


def _rms_norm_backward(grad: Tensor, x: Tensor, weight: Tensor, scale: Tensor) -> Any:
    dx, dweight, _ = kernels.norm_backward(grad, x, None, weight, None, scale, x.dtype)
    return dx, dweight.to(weight.dtype)


def _layer_norm(x: Tensor, shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float) -> Any:
    if len(shape) > 1 or weight is None:
        return NotImplemented
    result, _, mean, scale = kernels.norm(x, None, weight, bias, eps, True, x.dtype)
    return result, mean, scale


def _layer_norm_backward(grad: Tensor, x: Tensor, shape: list[int], mean: Tensor, scale: Tensor, *rest: Any) -> Any:
    weight, _, wanted = rest
    if len(shape) > 1 or weight is None:
        return NotImplemented
    dx, *others = kernels.norm_backward(grad, x, None, weight, mean, scale, x.dtype)
    return tuple(
        x if want else None for x, want in zip((dx, *(x.to(weight.dtype) for x in others)), wanted, strict=True)
    )


def _rotary(transposed: bool) -> Callable[..., Any]:
    def substitute(x: Tensor, cos: Tensor, sin: Tensor) -> Any:
        dtype = torch.promote_types(x.dtype, torch.promote_types(cos.dtype, sin.dtype))
        return kernels.rotary(x, cos, sin, transposed, dtype)

    return substitute


def _sum_exp(logits: Tensor, top: Tensor) -> Any:
    own_top, total = kernels.softmax_statistics(logits)
    return total * (own_top - top).exp()


def _guarded(op: Any, substitute: Callable[..., Any], longest: float = float("inf")) -> Callable[..., Any]:
    def decomposition(x: Tensor, *args: Any) -> Any:
        is_narrow = all(t.dtype != torch.float64 for t in (x, *args) if isinstance(t, Tensor))
        result = substitute(x, *args) if is_narrow and x.numel() and x.size(-1) <= longest else NotImplemented
        return ops.DEFINITIONS[op](x, *args) if result is NotImplemented and op in ops.DEFINITIONS else result

    return decomposition


SUBSTITUTES = {
    op: _guarded(op, *rest)
    for op, *rest in (
        (ops.rms_norm, _rms_norm, kernels.MAX_ROW),
        (ops.rms_norm_backward, _rms_norm_backward, kernels.MAX_ROW),
        (aten.native_layer_norm.default, _layer_norm, kernels.MAX_ROW),
        (aten.native_layer_norm_backward.default, _layer_norm_backward, kernels.MAX_ROW),
        (ops.rotary, _rotary(False)),
        (ops.rotary_backward, _rotary(True)),
        (ops.gated, kernels.gated),
        (ops.gated_backward, kernels.gated_backward),
        (ops.top_logit, lambda logits: kernels.softmax_statistics(logits)[0]),
        (ops.sum_exp, _sum_exp),
        (ops.logits_gradient, lambda logits, *args: kernels.logits_gradient(logits, *args, logits.dtype)),
    )
}


def calls(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if node.target in kernels.REFERENCES]


def absorb_neighbours(graph: fx.Graph) -> None:
    if not (found := calls(graph)):
        return
    statistics: dict[fx.Node, fx.Node] = {}
    for node in found:
        if node.target is kernels.softmax_statistics and statistics.setdefault(node.args[0], node) is not node:  # type: ignore[arg-type]
            node.replace_all_uses_with(statistics[node.args[0]])  # type: ignore[index]
            continue
        if node.target is kernels.norm:
            _absorb_add_before(node)
        if node.target is kernels.norm_backward:
            _absorb_add_after(node)
        if node.target in (*_TYPED, kernels.softmax_statistics):
            node.update_arg(0, _before_widening(node.args[0], node))  # type: ignore[arg-type]
        if node.target in _TYPED:
            _absorb_cast_after(node)
    graph.eliminate_dead_code()
    _propagate(graph)


def _first_result(node: fx.Node) -> Iterator[fx.Node]:
    return (user for user in node.users if user.args[1] == 0) if node.target in _NORMS else iter([node])


def _is_plain_sum(node: fx.Node) -> bool:
    if node.target is not aten.add.Tensor or node.kwargs.get("alpha", 1) != 1 or len(node.all_input_nodes) != 2:
        return False
    result, *operands = (tensors(other)[0] for other in (node, *node.all_input_nodes))
    return result.is_contiguous() and all(x.shape == result.shape and x.is_floating_point() for x in operands)


def _absorb_add_before(node: fx.Node) -> None:
    total: Any = node.args[0]
    if _is_plain_sum(total) and all(user >= node for user in total.users):
        node.args = (*total.args, *node.args[2:])
        with node.graph.inserting_after(node):
            total.replace_all_uses_with(node.graph.call_function(operator.getitem, (node, 1)), propagate_meta=True)


def _absorb_add_after(node: fx.Node) -> None:
    for dx in _first_result(node):
        if len(dx.users) == 1 and _is_plain_sum(total := next(iter(dx.users))):
            (other,) = (operand for operand in total.all_input_nodes if operand is not dx)
            if base(other) < node:
                node.args = (
                    *node.args[:2],
                    _replayed(other, base(other), node),
                    *node.args[3:-1],
                    total.meta["val"].dtype,
                )
                total.replace_all_uses_with(dx)


def _before_widening(x: fx.Node, reader: fx.Node) -> fx.Node:
    if (cast := base(x)).target is aten._to_copy.default and _is_cast_alone(cast):
        source, result = cast.all_input_nodes[0], cast.meta["val"]
        if source.meta["val"].dtype.itemsize < result.dtype.itemsize:
            return _replayed(x, source, reader)
    return x


def _absorb_cast_after(node: fx.Node) -> None:
    for last in list(_first_result(node)):
        while len(last.users) == 1 and is_view(user := next(iter(last.users))):
            last = user
        if (
            len(last.users) == 1
            and (cast := next(iter(last.users))).target is aten._to_copy.default
            and _is_cast_alone(cast)
        ):
            node.update_arg(len(node.args) - 1, cast.meta["val"].dtype)
            cast.replace_all_uses_with(last)


def _is_cast_alone(cast: fx.Node) -> bool:
    """Whether it changes only the precision, and not the layout as well."""
    before, after = cast.all_input_nodes[0].meta["val"], cast.meta["val"]
    narrow = (torch.float32, torch.bfloat16, torch.float16)
    return before.stride() == after.stride() and before.dtype in narrow and after.dtype in narrow


def _replayed(view: fx.Node, source: fx.Node, reader: fx.Node) -> fx.Node:
    """The same chain of views, on `source` and just before `reader`."""
    if not is_view(view):
        return source
    before = _replayed(view.all_input_nodes[0], source, reader)
    with reader.graph.inserting_before(reader):
        return reader.graph.node_copy(view, lambda _: before)


def _propagate(graph: fx.Graph) -> None:
    for node in graph.nodes:
        if node.op == "call_function" and (given := [t for other in node.all_input_nodes for t in tensors(other)]):
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda other: other.meta["val"])
            with _torch.clean_slate(), given[0].fake_mode:  # type: ignore[attr-defined]
                node.meta["val"] = args[0] if is_mutation(node) else node.target(*args, **kwargs)
