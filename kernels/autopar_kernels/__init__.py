"""Triton kernels for the parts of a transformer that memory bandwidth bounds, in `torch.ops.autopar_kernels`.

They compute in float32, address with 64-bit offsets, take any sizes and strides, write only to new tensors, and never
wait for the device. Modules such as `attention` and `linears` have plain functions, which autopar's operators call.
Triton is imported when one first runs, so graphs that call them can be traced without it.
"""

from autopar_kernels.operators import (
    ALIGNMENT,
    MAX_ROW,
    PROGRAMS,
    REFERENCES,
    aligned,
    empty_aligned,
    gated,
    gated_backward,
    is_odd,
    logits_gradient,
    norm,
    norm_backward,
    rotary,
    softmax_statistics,
)

__all__ = [
    "ALIGNMENT",
    "MAX_ROW",
    "PROGRAMS",
    "REFERENCES",
    "aligned",
    "empty_aligned",
    "gated",
    "gated_backward",
    "is_odd",
    "logits_gradient",
    "norm",
    "norm_backward",
    "rotary",
    "softmax_statistics",
]
