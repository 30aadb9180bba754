"""Matrix products inside a kernel, in the precision that torch's own would have."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def dot(a, b, total, PRECISION: tl.constexpr):
    """`total + a @ b`, with `a` rounded to the dtype of `b`."""
    if PRECISION == "widened":
        return tl.dot(a.to(tl.float32), b.to(tl.float32), total)
    else:  # noqa: RET505 (Triton would compile both)
        return tl.dot(a.to(b.dtype), b, total, input_precision=PRECISION)


def precision_for(x: Tensor, exact: str = "ieee") -> str:
    """`exact` serves float32, unless the script allows TF32."""
    if triton.knobs.runtime.interpret:  # the interpreter cannot multiply bfloat16
        return "widened"
    return exact if x.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32" else "tf32"
