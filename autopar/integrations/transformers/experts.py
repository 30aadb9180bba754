"""Tracing transformers' layers of experts as one operator. They all get their forward from one table of functions."""

import contextlib
import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function

from autopar import _torch, ops
from autopar.ops.experts.activation import describe
from autopar.ops.experts.operators import kept_shape

_LIBRARY = "transformers.integrations.moe"
_ARGUMENTS = ("hidden_states", "top_k_index", "top_k_weights")


@dataclass(frozen=True)
class Router:
    """Stands in for the look-up in that table while a model is traced. Its fields are the tracer's."""

    autocast_dtype: Callable[[], torch.dtype | None]
    own: Callable[[Tensor], Tensor]
    """Gives the trace's tensor for one that the model holds."""
    outside_trace: Callable[[], contextlib.AbstractContextManager[None]]

    @property
    def bindings(self) -> tuple[tuple[Any, str], ...]:
        """The class and the name of the method that `look_up` replaces, if transformers has been imported."""
        library = sys.modules.get(_LIBRARY)
        return ((library.ExpertsInterface, "get_interface"),) if library else ()

    def look_up(self, _function: object, original: Any, args: Any, kwargs: Any) -> Any:
        """The forward for a layer of experts. A function of the user's in the table stays."""
        found = original(*args, **kwargs)
        is_stock = getattr(found, "__globals__", {}).get("__name__", "").startswith("transformers.")
        if is_stock and args[0] is (library := sys.modules[_LIBRARY]).ALL_EXPERTS_FUNCTIONS:
            if found is getattr(library, "auto_experts_forward", None):  # it would choose by the GPU's clock rate
                found = library.grouped_mm_experts_forward
            return functools.partial(self._forward, found)
        return found

    def _forward(self, stock: Callable[..., Tensor], module: Any, *args: Any, **kwargs: Any) -> Tensor:
        given = (*args, *(kwargs[name] for name in _ARGUMENTS[len(args) :] if name in kwargs))
        is_usual = len(given) == len(args) + len(kwargs) == 3 and all(isinstance(x, _torch.FakeTensor) for x in given)
        result = _routed(self, module, *map(self.own, given)) if is_usual else None
        return stock(module, *args, **kwargs) if result is None else result


def _routed(router: Router, module: Any, x: Tensor, choices: Tensor, gates: Tensor) -> Tensor | None:
    """The layer's result, from the operator. None if it does more than that can, or the script watches its inside."""
    first, narrow = "gate_up_proj" if module.has_gate else "up_proj", router.autocast_dtype()
    names = (first, f"{first}_bias", "down_proj", "down_proj_bias")
    weights = [router.own(getattr(module, name)) if module.has_bias or "bias" not in name else None for name in names]
    up, down = weights[0], weights[2]
    assert up is not None and down is not None
    is_regular = x.ndim == choices.ndim == 2 and choices.shape == gates.shape and x.size(0) == choices.size(0)
    if getattr(module, "has_post_expert_norm", False) or not is_regular or not x.numel() or _is_watched(module):
        return None
    if len({y.dtype for y in weights if y is not None}) > 1 or up.dtype.itemsize < 2:
        return None
    dtype = narrow if narrow and up.dtype != torch.float64 else up.dtype
    hidden, inner = (up.size(2), down.size(1)) if module.is_transposed else (up.size(1), down.size(2))
    with router.outside_trace(), _torch.clean_slate():
        activation = describe(module._apply_gate if module.has_gate else module.act_fn, hidden, dtype)
    if activation is None:
        return None
    shape = kept_shape(x.size(0), choices.size(1), up.size(0), hidden, inner)
    keeps = torch.is_grad_enabled() and any(y is not None and y.requires_grad for y in (x, gates, *weights))
    constants = (activation, bool(module.is_transposed), shape if keeps else [0])
    # As one torch function, the tracer can repeat it for the next block.
    result: Tensor = handle_torch_function(_experts, (), x.to(dtype), choices, gates, *weights, constants)
    return result.to(x.dtype)


def _experts(*args: Any) -> Any:
    return _Experts.apply(*args)


def _is_watched(module: torch.nn.Module) -> bool:
    """Whether the activation has hooks or weights. The tracer's own global forward hooks do not count."""
    inner = (child for name, child in module.named_modules() if name and not name.startswith("parametrizations"))
    is_hooked = any(len(table) > (1 if "forward" in name else 0) for name, table in _torch.global_hooks().items())
    return is_hooked or any(_torch.has_hooks(child) or any(_torch.module_tables(child)) for child in inner)


class _Experts(torch.autograd.Function):
    """The operator with its backward.

    It casts the weights itself, so that their gradients are summed and returned in the weights' own dtype.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, choices: Tensor, gates: Tensor, *rest: Any) -> Any:
        *weights, (*ctx.constants, shape) = rest
        ctx.dtype, weights = weights[0].dtype, [None if y is None else y.to(x.dtype) for y in weights]
        result, kept = ops.routed_experts(x, choices, gates, *weights, *ctx.constants, shape)
        ctx.save_for_backward(kept, x, choices, gates, *weights)
        return result

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        wanted = list(ctx.needs_input_grad[3:7])
        dx, dgates, *rest = ops.routed_experts_backward(grad, *ctx.saved_tensors, *ctx.constants, wanted, ctx.dtype)
        return dx, None, dgates, *rest, None
