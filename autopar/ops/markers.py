"""Operators that mean something to the planner, and are replaced before a graph runs."""

import torch

from autopar.ops.defining import define

# The gradient of the model's output number `port`. It becomes an input of the backward pass.
tangent = define(
    "tangent(int port, SymInt[] size, ScalarType dtype) -> Tensor",
    fake=lambda port, size, dtype: torch.empty(size, dtype=dtype, device="cpu"),
)
# Independent float32 samples from [0, 1). Each such node is given a seed of its own, which changes every step.
uniform = define(
    "uniform(Tensor? seed, SymInt[] size) -> Tensor",
    fake=lambda seed, size: torch.empty(size, dtype=torch.float32, device="cpu"),
)
# The same for a rank that runs at its `own` number of rows, as if all had so many. It draws what `uniform` would for
# its rows of the whole `batch`, from the `first` on.
own_uniform = define(
    "own_uniform(Tensor seed, SymInt[] size, SymInt own, SymInt first, SymInt batch) -> Tensor",
    fake=lambda seed, size, *_: torch.empty(size, dtype=torch.float32, device="cpu"),
)
DRAWS = (uniform, own_uniform)
