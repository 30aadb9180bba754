"""Tensors that are spread over the ranks, and yet give what a plain tensor gives, whatever is done to them.

Elementwise operators on like layouts run on each rank's part. Reductions of all elements exchange one number. A view
remembers how it was taken. Everything else gathers its operands, runs whole, and gives a plain tensor; what it writes
to is cut up again, and each element gets its value from the first rank that writes it. A rank may do any of this by
itself, as ledger.py describes. Under `DistributedDataParallel`, ranks that write different values each do so alone.
"""

from autopar.runtime.parameters.tensors.classes import (
    Distributed,
    Missing,
    OnMesh,
    Sharded,
    Spread,
    View,
    disguising,
    gathered,
    introduce,
    keep_class,
    shard,
    shard_gradient,
    viewed,
)
from autopar.runtime.parameters.tensors.dispatch import run_operator

__all__ = [
    "Distributed",
    "Missing",
    "OnMesh",
    "Sharded",
    "Spread",
    "View",
    "disguising",
    "gathered",
    "introduce",
    "keep_class",
    "shard",
    "shard_gradient",
    "viewed",
]

Spread.__torch_dispatch__ = classmethod(run_operator)  # type: ignore[assignment]
