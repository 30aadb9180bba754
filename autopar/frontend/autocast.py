"""CUDA autocast's policy, applied by hand, since the trace runs on CPU fakes whatever the target.

The lists follow the "CUDA op-specific behavior" section of torch.amp's documentation.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autopar.ir.graph import map_leaves

_NARROW = frozenset(
    """__matmul__ __rmatmul__ addbmm addmm addmv addr baddbmm bmm chain_matmul conv1d conv2d conv3d conv_tbc
    conv_transpose1d conv_transpose2d conv_transpose3d convolution einsum gru_cell linalg_multi_dot linalg_vecdot
    linalg_matmul linear lstm_cell matmul mm mv prelu rnn_relu_cell rnn_tanh_cell
    scaled_dot_product_attention""".split()
)
_FLOAT32 = frozenset(
    """__pow__ __rdiv__ __rpow__ __rtruediv__ acos asin binary_cross_entropy_with_logits cdist cosh
    cosine_embedding_loss cosine_similarity cross_entropy cumprod cumsum dist erfinv exp expm1 group_norm
    hinge_embedding_loss huber_loss interpolate kl_div l1_loss layer_norm log log10 log1p log2 log_softmax logsumexp
    margin_ranking_loss mse_loss multi_margin_loss multilabel_margin_loss nll_loss norm normalize pdist
    poisson_nll_loss pow prod reciprocal renorm rsqrt sinh smooth_l1_loss soft_margin_loss softmax softmin softplus
    sum tan triplet_margin_loss""".split()
)
_WIDEST = frozenset("addcdiv addcmul atan2 bilinear cross dot grid_sample index_put scatter_add tensordot vdot".split())


@dataclass(frozen=True)
class Autocast:
    dtype: torch.dtype | None = None
    """What matmuls compute in when the call begins; None if autocast is off."""
    cuda_policy: bool = False
    """If False, torch's own CPU autocast does the work."""

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Set both devices' flags, as a model may switch either one off: its tensors', or "cuda" by name."""
        before = [(device, torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)) for device in _DEVICES]
        for device in _DEVICES:
            torch.set_autocast_enabled(device, self.dtype is not None and (self.cuda_policy or device == "cpu"))
            torch.set_autocast_dtype(device, self.dtype or torch.get_autocast_dtype(device))
        try:
            yield
        finally:
            torch.clear_autocast_cache()
            for device, enabled, dtype in before:
                torch.set_autocast_enabled(device, enabled)
                torch.set_autocast_dtype(device, dtype)

    def current(self) -> torch.dtype | None:
        enabled = [d for d in (_DEVICES if self.cuda_policy else ("cpu",)) if torch.is_autocast_enabled(d)]
        switched_off = self.cuda_policy and self.dtype is not None and len(enabled) < len(_DEVICES)
        return torch.get_autocast_dtype(enabled[0]) if enabled and not switched_off else None


_DEVICES = ("cpu", "cuda")


def cast_arguments(function: Callable[..., Any], args: Any, kwargs: Any, narrow: torch.dtype) -> tuple[Any, Any]:
    name = getattr(function, "__name__", "")
    if name in _NARROW:
        dtype = narrow
    elif name in _FLOAT32:
        dtype = torch.float32
    elif name in _WIDEST:
        dtypes: list[torch.dtype] = []
        map_leaves((args, kwargs), lambda x: _is_eligible(x) and dtypes.append(x.dtype))  # type: ignore[func-returns-value]
        dtype = functools.reduce(torch.promote_types, dtypes, narrow)
    else:
        return args, kwargs
    return map_tensors((args, kwargs), lambda x: x.to(dtype) if _is_eligible(x) else x)  # type: ignore[no-any-return]


def map_tensors(tree: Any, function: Callable[[Tensor], Tensor]) -> Any:
    """Unlike `map_leaves`, keeps tuples and sizes as they are, which indexing tells apart from lists."""
    if isinstance(tree, Tensor):
        return function(tree)
    if type(tree) in (list, tuple):
        return type(tree)(map_tensors(item, function) for item in tree)
    if type(tree) is dict:
        return {key: map_tensors(item, function) for key, item in tree.items()}
    return tree


def _is_eligible(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point() and x.dtype != torch.float64
