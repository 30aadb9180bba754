"""Putting Triton kernels in place of the operators that they compute, with the casts and residual adds next to them."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx

import autopar_kernels as kernels
from autopar import _torch, ops
from autopar.codegen.peephole.nodes import base, drop_dead_code, is_mutation, is_view, tensors
from autopar.codegen.peephole.reshapes import is_rows, merge_reshapes
from autopar.frontend.lowerings.autocast import map_tensors
from autopar.ir.sizes import is_same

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
        result = _by_rows(substitute)(x, *args) if is_narrow and x.numel() and x.size(-1) <= longest else NotImplemented
        return ops.DEFINITIONS[op](x, *args) if result is NotImplemented and op in ops.DEFINITIONS else result

    return decomposition


def _by_rows(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function of (batch, tokens, features) as one of matrices, which the matmuls around it need no view to read."""

    def flattened(*args: Any, **kwargs: Any) -> Any:
        wide = [x for x in args if isinstance(x, Tensor) and x.ndim > 1]
        if not wide or not all(is_rows(x) and is_same(x.shape[:2], wide[0].shape[:2]) for x in wide):
            return function(*args, **kwargs)
        results = function(*(x.flatten(0, 1) if getattr(x, "ndim", 0) > 1 else x for x in args), **kwargs)
        return map_tensors(results, lambda x: torch.unflatten(x, 0, wide[0].shape[:2]) if x.ndim == 2 else x)

    return flattened


def _pointwise(op: Any) -> Callable[..., Any]:
    def decomposition(*args: Any, **kwargs: Any) -> Any:
        are_rows = all(is_rows(x) and is_same(x.shape, args[0].shape) for x in args if isinstance(x, Tensor))
        return _by_rows(op)(*args, **kwargs) if are_rows else NotImplemented

    return decomposition


SUBSTITUTES = {op: _pointwise(op) for op in (aten.add.Tensor, aten._to_copy.default)} | {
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
    mode = tensors(found[0])[0].fake_mode  # type: ignore[attr-defined]
    for node in found:
        if node.target is kernels.rotary:
            node.args = (node.args[0], *map(_before_broadcast, node.args[1:3]), *node.args[3:])  # type: ignore[arg-type]
        if node.target is kernels.norm:
            _absorb_add_before(node)
        if node.target is kernels.norm_backward:
            _absorb_add_after(node)
        if node.target in (*_TYPED, kernels.softmax_statistics):
            node.update_arg(0, _before_widening(node.args[0], node))  # type: ignore[arg-type]
        if node.target in _TYPED:
            _absorb_cast_after(node)
    drop_dead_code(graph)
    _propagate(graph, mode)
    if _drop_padding(graph):
        _propagate(graph, mode)
    merge_reshapes(graph)
    _share_statistics(graph)


def _drop_padding(graph: fx.Graph) -> bool:
    """A kernel that has taken in a cast to 16 bits aligns its rows itself. Returns whether that has saved a copy."""
    count = len(graph.nodes)
    for cut in graph.find_nodes(op="call_function", target=aten.slice.Tensor):
        if (padded := cut.all_input_nodes[0]).target is aten.constant_pad_nd.default:
            source = padded.all_input_nodes[0]
            x, y = source.meta["val"], cut.meta["val"]
            is_same_view = is_same((*x.shape, *x.stride(), 0), (*y.shape, *y.stride(), y.storage_offset()))
            if base(source).target is kernels.logits_gradient and padded.args[1][0] == 0 and is_same_view:  # type: ignore[index]
                cut.replace_all_uses_with(source)
    drop_dead_code(graph)
    return len(graph.nodes) < count


def _share_statistics(graph: fx.Graph) -> None:
    """The top logit and the sum of exponentials are two nodes, and one kernel gives both."""
    first: dict[fx.Node, fx.Node] = {}
    for node in graph.find_nodes(op="call_function", target=kernels.softmax_statistics):
        if (earlier := first.setdefault(node.all_input_nodes[0], node)) is not node:
            node.replace_all_uses_with(earlier)
            graph.erase_node(node)


def _before_broadcast(table: fx.Node) -> fx.Node:
    """The kernel broadcasts its tables itself, so leading dims of 1 need no view."""
    if table.target is not aten.reshape.default:
        return table
    (source,), shape = table.all_input_nodes, table.meta["val"].shape
    return source if is_same((1, 1, 1, 1, *source.meta["val"].shape)[-len(shape) :], shape) else table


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
    is_padded = before.ndim > 1 and kernels.is_odd(before.size(-1)) and before.stride(-1) == after.stride(-1) == 1
    return (is_padded or before.stride() == after.stride()) and before.dtype in narrow and after.dtype in narrow


def _replayed(view: fx.Node, source: fx.Node, reader: fx.Node) -> fx.Node:
    """The same chain of views, on `source` and just before `reader`."""
    if not is_view(view):
        return source
    before = _replayed(view.all_input_nodes[0], source, reader)
    with reader.graph.inserting_before(reader):
        return reader.graph.node_copy(view, lambda _: before)


def _propagate(graph: fx.Graph, mode: _torch.FakeTensorMode) -> None:
    """Work out each node's fake result anew."""
    with _torch.clean_slate(), _torch.on_fakes(mode):
        for node in graph.nodes:
            if node.op == "call_function" and any(map(tensors, node.all_input_nodes)):
                args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda other: other.meta["val"])
                node.meta["val"] = args[0] if is_mutation(node) else _torch.call_on_fakes(node.target, args, kwargs)
