"""Operators that mean something to the planner, and are replaced before a graph runs."""

import torch
from torch import Tensor

_library = torch.library.Library("autopar", "FRAGMENT")

# The gradient of the model's output number `port`. It becomes an input of the backward pass.
_library.define("tangent(int port, SymInt[] size, ScalarType dtype) -> Tensor")
# Independent float32 samples from [0, 1). Each such node is given a seed of its own, which changes every step.
_library.define("uniform(Tensor? seed, SymInt[] size) -> Tensor")

tangent = torch.ops.autopar.tangent.default
uniform = torch.ops.autopar.uniform.default


@torch.library.register_fake(tangent, lib=_library)
def _(port: int, size: list[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(size, dtype=dtype, device="cpu")


@torch.library.register_fake(uniform, lib=_library)
def _(seed: Tensor | None, size: list[int]) -> Tensor:
    return torch.empty(size, dtype=torch.float32, device="cpu")
