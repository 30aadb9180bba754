"""Operators that stand where a tensor passes between the whole batch and one microbatch. None has a kernel.

In a dim of the whole batch, the rows are the middle digit of (`outer`, rows, the rest).
"""

from autopar.ops.defining import define

# A microbatch's rows of a whole tensor.
window = define("window(Tensor x, int dim, SymInt outer) -> Tensor")
# The inverse. With a dim of -1, all microbatches give the same tensor.
joined = define("joined(Tensor x, int dim, SymInt outer) -> Tensor")
# The sum, max or min over the microbatches, in at least 32 bits.
total = define("total(Tensor x, str op) -> Tensor")
# A weight in the layout that it keeps for all microbatches.
lasting = define("lasting(Tensor x) -> Tensor")
# A microbatch's rows, from the `first` on, of what `uniform` draws for a `whole` batch of so many `rows`.
uniform_rows = define(
    "uniform_rows(Tensor seed, Tensor first, SymInt[] whole, int dim, SymInt outer, int rows, int width) -> Tensor"
)
