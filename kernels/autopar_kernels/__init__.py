"""Triton kernels for the parts of a transformer that memory bandwidth bounds, in `torch.ops.autopar_kernels`.

They compute in float32, address with 64-bit offsets, take any sizes and strides, write only to new tensors, and never
wait for the device. Triton is imported when one first runs, so graphs that call them can be traced without it.
"""

from autopar_kernels.operators import (
    MAX_ROW,
    REFERENCES,
    gated,
    gated_backward,
    logits_gradient,
    norm,
    norm_backward,
    rotary,
    softmax_statistics,
)

__all__ = [
    "MAX_ROW",
    "REFERENCES",
    "gated",
    "gated_backward",
    "logits_gradient",
    "norm",
    "norm_backward",
    "rotary",
    "softmax_statistics",
]
