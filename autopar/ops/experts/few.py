"""The forward pass of a few tokens on a GPU, as in decoding. Each pair reads its expert's weights by itself.

Nothing is sorted and the host waits for nothing, so a CUDA graph can hold it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from autopar.ops.experts.activation import activation_of

KERNELS = 3


def are_few(pairs: int, experts: int, dtype: torch.dtype, float8: bool, ranks: int = 1) -> bool:
    """Whether a GPU takes this way. The planner's prices, the choice to replay, and the operators all ask here.

    It does if a device's experts get so few pairs that sorting would share little, and no `ranks` exchange them.
    """
    return ranks == 1 and 0 < pairs <= experts and dtype.itemsize <= 4 and not float8


def forward(
    x: Tensor, choices: Tensor, gates: Tensor, weights: Sequence[Tensor | None], activation: str, transposed: bool
) -> Tensor:
    from autopar_kernels.experts import times_chosen

    up, up_bias, down, down_bias = weights
    assert up is not None and down is not None
    hidden = times_chosen(x, up if transposed else up.mT, up_bias, choices)
    active = activation_of(activation, True).forward(hidden)
    return times_chosen(active, down if transposed else down.mT, down_bias, choices, gates)
