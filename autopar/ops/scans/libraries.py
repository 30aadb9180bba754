"""The public functions of mamba-ssm and flash-linear-attention, as ways to run a segment."""

import functools
import importlib
import logging
import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from autopar.ops.scans.segments import Way

log = logging.getLogger("autopar")


@functools.cache
def _function(path: str) -> Any:
    """A library's function, or None if it cannot be imported."""
    module, _, name = path.rpartition(".")
    try:
        return getattr(importlib.import_module(module), name)
    except Exception as error:  # a build for another torch or CUDA fails in many ways
        log.debug("%s is not available: %s", path, error)
        return None


def _installed(paths: dict[str, Callable[..., Any]]) -> dict[str, Way]:
    found = {path: function for path in paths if (function := _function(path))}
    return {path: Way(functools.partial(paths[path], function)) for path, function in found.items()}


def for_ssd() -> dict[str, Way]:
    return _installed(
        {
            "mamba_ssm.ops.triton.ssd_combined.mamba_chunk_scan_combined": _mamba,
            "fla.ops.simple_gla.chunk_simple_gla": _gated_linear_attention,
        }
    )


def for_delta_rule(decay_width: int) -> dict[str, Way]:
    path = "fla.ops.gated_delta_rule.chunk_gated_delta_rule" if decay_width == 1 else "fla.ops.kda.chunk_kda"
    return _installed({path: _delta_rule})


def _mamba(scan: Any, *tensors: Tensor) -> Any:
    *operands, state = tensors
    return scan(*operands, 128, initial_states=state, dt_limit=(-math.inf, math.inf), return_final_states=True)


def _gated_linear_attention(attend: Any, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, state: Tensor) -> Any:
    q, k, v = _for_each_head(C, x), _for_each_head(B, x), (x * dt[..., None]).to(x.dtype)
    y, last = attend(q, k, v, g=dt * A, scale=1.0, initial_state=state.mT.contiguous(), output_final_state=True)
    return y, last.mT


def _delta_rule(rule: Any, v: Tensor, q: Tensor, k: Tensor, decay: Tensor, beta: Tensor, state: Tensor) -> Any:
    q, k, decay = _for_each_head(q, v), _for_each_head(k, v), decay.squeeze(3)
    return rule(q, k, v, g=decay, beta=beta.to(v.dtype), scale=1.0, initial_state=state, output_final_state=True)


def _for_each_head(x: Tensor, like: Tensor) -> Tensor:
    return x if x.size(2) == like.size(2) else x.repeat_interleave(like.size(2) // x.size(2), 2)
