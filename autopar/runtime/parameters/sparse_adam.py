"""`torch.optim.SparseAdam` on the dense gradients that a compiled model gives its sparse embeddings.

Those are zero exactly in the rows that were not looked up (frontend/lowerings/sparse.py). So the step is elementwise,
and each rank makes it on its own shards.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim import SparseAdam


def step_dense_gradients(optimizer: SparseAdam, hidden: dict[Tensor, Tensor]) -> None:
    """Do their share of a step, and move them to `hidden`, so that torch's own code does not see them."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.grad is not None and not parameter.grad.is_sparse:
                _step(parameter, parameter.grad, optimizer.state[parameter], group)
                hidden[parameter], parameter.grad = parameter.grad, None


@torch.no_grad()
def _step(parameter: Tensor, gradient: Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
    if not state:
        state.update(step=0, exp_avg=torch.zeros_like(parameter), exp_avg_sq=torch.zeros_like(parameter))
    state["step"] += 1
    (beta1, beta2), mean, square = group["betas"], state["exp_avg"], state["exp_avg_sq"]
    is_used, gradient = gradient != 0, -gradient if group["maximize"] else gradient
    mean.add_((gradient - mean).mul_(is_used), alpha=1 - beta1)
    square.add_((gradient * gradient).sub_(square).mul_(is_used), alpha=1 - beta2)
    rate = float(group["lr"]) * math.sqrt(1 - beta2 ** state["step"]) / (1 - beta1 ** state["step"])
    parameter.add_(square.sqrt().add_(group["eps"]).reciprocal_().mul_(mean).mul_(is_used), alpha=-rate)
