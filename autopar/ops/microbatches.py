"""Operators that stand where a tensor passes between the whole batch and one microbatch. None has a kernel.

In a dim of the whole batch, the rows are the middle digit of (`outer`, rows, the rest).
"""

from typing import Any

import torch

_library = torch.library.Library("autopar", "FRAGMENT")


def _marker(schema: str) -> Any:
    return getattr(torch.ops.autopar, _library.define(schema)).default


# A microbatch's rows of a whole tensor.
window = _marker("window(Tensor x, int dim, SymInt outer) -> Tensor")
# The inverse. With a dim of -1, all microbatches give the same tensor.
joined = _marker("joined(Tensor x, int dim, SymInt outer) -> Tensor")
# The sum, max or min over the microbatches, in at least 32 bits.
total = _marker("total(Tensor x, str op) -> Tensor")
# A weight in the layout that it keeps for all microbatches.
lasting = _marker("lasting(Tensor x) -> Tensor")
# A microbatch's rows, from the `first` on, of what `uniform` draws for a `whole` batch of so many `rows`.
uniform_rows = _marker(
    "uniform_rows(Tensor seed, Tensor first, SymInt[] whole, int dim, SymInt outer, int rows, int width) -> Tensor"
)
