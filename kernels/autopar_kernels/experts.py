"""A few rows, each times the weight of an expert that the GPU has chosen. No other expert's weight is read."""

import torch
import triton
import triton.language as tl
from torch import Tensor

ALONG_DEPTH, ALONG_COLUMNS = (512, 8), (128, 32)
"""A tile's depth and columns, by the dim in which the weights are dense."""


@triton.jit
def chosen_kernel(
    x, weights, weights_expert, weights_depth, weights_column, biases, choices, gates, out, experts, depth, width,
    CHOICES: tl.constexpr, SUMS: tl.constexpr, BIASED: tl.constexpr, DEPTH: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Some columns of one pair's product or, if it `SUMS`, of the gated sum of a token's."""
    row = tl.program_id(1).to(tl.int64)
    columns = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    inside, result = columns < width, tl.zeros([COLUMNS], tl.float32)
    for choice in range(CHOICES if SUMS else 1):
        pair = row * CHOICES + choice if SUMS else row
        source = pair if SUMS else pair // CHOICES
        expert = tl.load(choices + pair).to(tl.int64)
        if (expert >= 0) & (expert < experts):
            products = tl.zeros([DEPTH, COLUMNS], tl.float32)
            for start in range(0, depth, DEPTH):
                steps = start + tl.arange(0, DEPTH).to(tl.int64)
                at = expert * weights_expert + steps[:, None] * weights_depth + columns[None, :] * weights_column
                tile = tl.load(weights + at, mask=(steps[:, None] < depth) & inside[None, :], other=0.0)
                factors = tl.load(x + source * depth + steps, mask=steps < depth, other=0.0)
                products += tile.to(tl.float32) * factors.to(tl.float32)[:, None]
            product = tl.sum(products, 0)
            if BIASED:
                product += tl.load(biases + expert * width + columns, mask=inside, other=0.0).to(tl.float32)
            if SUMS:
                product *= tl.load(gates + pair).to(tl.float32)
            result += product
    tl.store(out + row * width + columns, result, mask=inside)


def times_chosen(
    x: Tensor, weights: Tensor, biases: Tensor | None, choices: Tensor, gates: Tensor | None = None
) -> Tensor:
    """`weights` is (experts, depth, width), and `choices` (tokens, choices). A choice that names no expert gives zeros.

    Without `gates`, `x` has a row for each token and the result one for each choice. With them it is the other way
    round, and a token's row is the gated sum of its choices'.
    """
    out = x.new_empty(choices.numel() if gates is None else len(choices), weights.size(2))
    depth, columns = ALONG_DEPTH if weights.stride(1) == 1 else ALONG_COLUMNS
    dense = [(choices if y is None else y).contiguous() for y in (biases, choices, gates)]
    with torch.cuda.device_of(x):
        chosen_kernel[triton.cdiv(out.size(1), columns), len(out)](
            x.contiguous(), weights, *weights.stride(), *dense, out, *weights.shape,
            choices.size(1), gates is not None, biases is not None, depth, columns,
        )  # fmt: skip
    return out
