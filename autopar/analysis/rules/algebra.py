"""Which operators are linear, and in what, and which cannot make a finite number infinite or NaN."""

from collections.abc import Set

import torch

from autopar.analysis.rules import pointwise  # noqa: F401  (a record starts as a copy of its family's)
from autopar.analysis.rules.table import describe
from autopar.ir.graph import Call
from autopar.ops import float8, packing  # noqa: F401  (they define operators that are named here)

_LINEAR = {
    "self": """neg sum mean cumsum flip roll repeat clone _to_copy expand gather index index_select tril triu div
        view_as_real view_as_complex _conj conj_physical _fft_r2c _fft_c2r _fft_c2c im2col col2im pixel_shuffle
        pixel_unshuffle unfold_copy diag_embed diagonal_copy take trace avg_pool2d avg_pool3d max_unpool2d""",
    "tensors": "cat stack",
    "self + other": "add sub rsub",
    "condition * self + other": "where",
    "self + value": "masked_fill constant_pad_nd",
    "self + values": "index_put _unsafe_index_put",
    "self + src": "scatter scatter_add slice_scatter select_scatter diagonal_scatter as_strided_scatter",
    "self + source": "index_add index_copy masked_scatter put",
    "real + imag": "complex",
    "self * other": "mul linalg_cross",
    "self * mat2": "mm bmm",
    "self * vec": "mv",
    "self * tensor": "dot",
    "self + mat1 * mat2": "addmm",
    "self + batch1 * batch2": "baddbmm",
    "bias + input * weight": "convolution",
    "weight": "embedding",
    "B": "linalg_solve_triangular linalg_lu_solve",
    "bias + a * b": "live_mm",
    "a * b": "live_outer float8_outer",
    "bias + a * weight": "packed_mm float8_linear",
    "x * weights": "grouped_mm",
    "x * y": "grouped_outer",
    "scale + label": "logits_gradient",
}
_FINITE = """_to_copy add sub rsub mul neg sum where cat constant_pad_nd gather mm addmm bmm tanh sigmoid relu gelu silu
    tanh_backward sigmoid_backward threshold_backward gelu_backward silu_backward native_layer_norm
    native_layer_norm_backward rms_norm rms_norm_backward rotary rotary_backward gated gated_backward top_logit sum_exp
    logits_gradient masked_fill scatter scatter_add _softmax _softmax_backward_data _log_softmax
    _log_softmax_backward_data topk routed_experts routed_experts_backward"""


def _operators(names: str) -> list[object]:
    return [getattr(torch.ops.autopar, name, None) or getattr(torch.ops.aten, name) for name in names.split()]


def _is_finite(call: Call, _positions: Set[int]) -> bool:
    """A norm is so only by its `eps`."""
    return bool(call.named.get("eps", 1) > 0)


for _form, _names in _LINEAR.items():
    describe(*_operators(_names), linear=_form)
describe(*_operators(_FINITE), finite=_is_finite)
describe(torch.ops.aten.div, finite=lambda _, positions: 1 not in positions)
describe(torch.ops.aten.pow.Tensor_Scalar, finite=lambda call, _: call.named["exponent"] in (0, 1, 2, 3))
