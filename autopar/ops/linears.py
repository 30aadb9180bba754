"""On a GPU, the linear layers that read the same few rows, as a token's query, key and value projections do."""

from collections.abc import Sequence
from itertools import zip_longest

import torch
from torch import Tensor

from autopar.ops import autotune
from autopar.ops.defining import define

MOST_ROWS = 64


def _one_by_one(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor]) -> list[Tensor]:
    return [
        torch.mm(x, weight.to(x.dtype)) if bias is None else torch.addmm(bias.to(x.dtype), x, weight.to(x.dtype))
        for weight, bias in zip_longest(weights, biases)
    ]


def _in_one_kernel(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor]) -> list[Tensor]:
    from autopar_kernels.linears import times_each

    return times_each(x, weights, biases)


def _linears(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor]) -> list[Tensor]:
    """The two ways race on the call's own weights, so the trial takes no memory for others."""
    ways: autotune.Kernels = {"a matmul for each": _one_by_one, "one kernel for all": _in_one_kernel}
    key = ("linears", len(biases), *((each.shape, each.stride(), each.dtype) for each in (x, *weights)))
    way = autotune.fastest(key, ways, lambda: (x, weights, biases)) if autotune.on_gpu(x) else _one_by_one
    return way(x, weights, biases)


# `x @ weight + bias` for each weight, with both cast to the dtype of `x`. There is a bias for each, or none.
linears = define(
    "linears(Tensor x, Tensor[] weights, Tensor[] biases) -> Tensor[]",
    _linears,
    lambda x, weights, _: [x.new_empty(len(x), weight.size(1)) for weight in weights],
)
