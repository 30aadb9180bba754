"""Tracing transformers' chunked recurrences as the operators of ops/scans/.

A function is replaced if transformers offers it for a kernel whose meaning is known here, and it is as it was released.
In case a later release means something else by it, it must also agree with its replacement on a small sample.
"""

import dis
import functools
import inspect
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function

from autopar import _torch
from autopar.integrations.transformers.offered import Offer, namespaces, offer_of, released_parts
from autopar.ops.scans import operators

log = logging.getLogger("autopar")

_KERNELS_ONLY = ("seq_idx", "cu_seqlens", "z")
"""Arguments that the libraries' kernels follow, and the references do not."""
_UNFUSED = ("causal_conv1d_fn", "mamba_split_conv1d_scan_combined")
"""The references of these are traced, also where the libraries are installed."""


@dataclass(frozen=True)
class Scans:
    """Stands in for those functions while a model is traced. Its fields are the tracer's."""

    autocast_dtype: Callable[[], torch.dtype | None]
    count_as_run: Callable[[FunctionType], None]
    """So that a later patch of a reference's helpers is noticed."""

    @staticmethod
    def bindings(model: nn.Module) -> tuple[tuple[Any, str], ...]:
        """The globals that `call` replaces, each with its name. Global hooks would see a module that holds one."""
        if any(_torch.global_hooks().values()):
            return ()
        offers = ((table, name, offer_of(item)) for table in namespaces(model) for name, item in list(table.items()))
        return tuple((table, name) for table, name, offer in offers if offer and _is_replaceable(offer))

    def call(self, _function: object, original: Any, args: Any, kwargs: Any) -> Any:
        offer, tensors = offer_of(original), [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        is_traced = any(isinstance(x, _torch.FakeTensor) for x in tensors)
        if not (offer and is_traced) or any(kwargs.get(name) is not None for name in _KERNELS_ONLY):
            return original(*args, **kwargs)
        if offer.kernel in _UNFUSED:
            return offer.reference(*args, **kwargs)
        # The references round float64 to float32 at other places than the operators would.
        is_usual = args and args[0].numel() and all(x.dtype != torch.float64 for x in tensors)
        if not (is_usual and (parts := released_parts(offer.reference))) or _torch.has_saved_tensors_hooks():
            return offer.reference(*args, **kwargs)
        for part in parts:
            self.count_as_run(part)
        dtype = self.autocast_dtype() or (torch.bfloat16 if args[0].dtype == torch.bfloat16 else torch.float32)
        return _FORMS[offer.kernel](dtype, **_named(offer.reference, args, kwargs))


def _named(reference: FunctionType, args: Any, kwargs: Any) -> dict[str, Any]:
    """A call's arguments, less those that the reference ignores."""
    bound = inspect.signature(reference).bind(*args, **kwargs)
    bound.apply_defaults()
    return {name: item for name, item in bound.arguments.items() if name not in ("kwargs", "chunk_size")}


def _scan(recurrence: str, *tensors: Tensor | None) -> Any:
    """Under the tracer it is one torch function, which can be repeated for the next block."""
    if isinstance(tensors[0], _torch.FakeTensor) and has_torch_function(tensors):
        return handle_torch_function(_scan, (), recurrence, *tensors)
    return operators.Scan.apply(getattr(operators, recurrence), *tensors)


def _ssd(
    dtype: torch.dtype,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    dt_bias: Tensor | None,
    initial_states: Tensor | None,
    dt_softplus: bool,
    dt_limit: tuple[float, float],
    return_final_states: bool,
) -> Any:
    steps = dt if dt_bias is None else dt + dt_bias.to(dt.dtype)
    steps = (F.softplus(steps) if dt_softplus else steps).clamp(*dt_limit).float()
    x, state = hidden_states, None if initial_states is None else initial_states.float()
    y, last = _scan("ssd_scan", x.to(dtype), steps, A.float(), B.to(dtype), C.to(dtype), state)
    y = y.float() if D is None else y.float() + D[..., None] * x.float()
    return (y, last) if return_final_states else y


def _delta_rule(
    dtype: torch.dtype,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None,
    output_final_state: bool,
    use_qk_l2norm_in_kernel: bool,
) -> Any:
    q, k = query.float(), key.float()
    if use_qk_l2norm_in_kernel:
        q, k = (x * ((x * x).sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    q, decay = q / math.sqrt(q.size(-1)), g.float() if g.ndim == 4 else g.float()[..., None]
    state = None if initial_state is None else initial_state.float()
    y, last = _scan("delta_rule", value.to(dtype), q.to(dtype), k.to(dtype), decay, beta.float(), state)
    return y.to(query.dtype), last if output_final_state else None


_FORMS: dict[str, Callable[..., Any]] = {
    "mamba_chunk_scan_combined": _ssd,
    "chunk_gated_delta_rule": _delta_rule,
    "chunk_kda": _delta_rule,
}


def _is_replaceable(offer: Offer) -> bool:
    if offer.kernel not in _FORMS:
        return offer.kernel in _UNFUSED
    if (parts := released_parts(offer.reference)) and _agrees(offer, parts):
        return True
    log.info("%s is not transformers' %s as autopar knows it, so it is traced as it is", offer.reference, offer.kernel)
    return False


@functools.cache
def _agrees(offer: Offer, _parts: object) -> bool:
    """It is tried once for each set of the reference's parts."""
    if any("kwargs" in str(x.argval) for x in dis.get_instructions(offer.reference) if "LOAD" in x.opname):
        return False
    with _torch.clean_slate(), _torch.without_function_modes():
        args, kwargs = _sample(offer.kernel)
        try:
            theirs = offer.reference(*args, **kwargs)
            ours = _FORMS[offer.kernel](torch.float32, **_named(offer.reference, args, kwargs))
        except (TypeError, RuntimeError):  # it takes other arguments
            return False
        return all(a.shape == b.shape and (a - b).norm() <= 1e-4 * b.norm() for a, b in zip(ours, theirs, strict=True))


def _sample(kernel: str) -> tuple[list[Any], dict[str, Any]]:
    """Arguments that use every option, over three chunks."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    if _FORMS[kernel] is _ssd:
        args = [normal(1, 9, 4, 3), normal(1, 9, 4), -normal(4).exp(), normal(1, 9, 2, 5), normal(1, 9, 2, 5), 4]
        tensors = {"D": normal(4), "dt_bias": normal(4), "initial_states": normal(1, 4, 3, 5)}
        return args, tensors | {"dt_softplus": True, "dt_limit": (0.2, 1.5), "return_final_states": True}
    decay = -normal(1, 9, 2, *([5] if kernel == "chunk_kda" else [])).sigmoid()
    args = [normal(1, 9, 2, 5), normal(1, 9, 2, 5), normal(1, 9, 2, 3), decay, normal(1, 9, 2).sigmoid(), 4]
    return args, {"initial_state": normal(1, 2, 5, 3), "output_final_state": True, "use_qk_l2norm_in_kernel": True}
