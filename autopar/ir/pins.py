"""The `pin` option: layouts that a plan must give to the parameters whose names match."""

import fnmatch
import re
from collections.abc import Mapping, Sequence
from typing import Any

from torch.distributed import tensor as dtensor

from autopar.errors import UsageError
from autopar.ir.layout import Cut, Shape, Shard

Storage = dict[str, tuple[Cut, ...]]
"""Parameters whose layout is given: for each axis, what it shards."""


def matches(name: str, pattern: str) -> bool:
    """A shell-style pattern for the name, or for the path of a module that it lies in."""
    return any(fnmatch.fnmatchcase(name, pattern + rest) for rest in ("", ".*", ":*"))


def resolve(pin: Any, parameters: Mapping[str, Shape], aliases: Mapping[str, str]) -> Storage:
    """`aliases` has every name that a parameter goes by, with its first."""
    if not isinstance(pin, Mapping):
        raise UsageError(f"pin must be a dict from name patterns to placements, not a {type(pin).__name__}")
    storage: Storage = {}
    for pattern, placements in pin.items():
        names = [first for name, first in aliases.items() if isinstance(pattern, str) and matches(name, pattern)]
        if not names:
            raise UsageError(f"the pin {pattern!r} matches no parameter")
        for name in names:
            dims = tuple(_dim(placement, name, len(parameters[name])) for placement in _listed(placements))
            if storage.setdefault(name, dims) != dims:
                raise UsageError(f"{name} is pinned to two different layouts, one of them by {pattern!r}")
    if len(set(map(len, storage.values()))) > 1:
        raise UsageError("each pin needs one placement for each axis of the mesh, but their numbers differ")
    return storage


def _listed(placements: Any) -> Sequence[Any]:
    if isinstance(placements, str):
        return placements.split(",")
    return placements if isinstance(placements, Sequence) else [placements]


def _dim(placement: Any, name: str, ndim: int) -> Cut:
    text = placement.strip().upper() if isinstance(placement, str) else ""
    if text == "R" or type(placement) is dtensor.Replicate:
        return None
    match = re.fullmatch(r"S([0-9]+)(?:/([1-9][0-9]*))?", text)
    if type(placement) is not dtensor.Shard and not match:
        raise UsageError(f"{placement!r} cannot place a parameter: give Replicate(), Shard(dim), 'R' or 'S<dim>'")
    dim, runs = (int(match[1]), int(match[2] or 1)) if match else (placement.dim, 1)
    if not -ndim <= dim < ndim:
        raise UsageError(f"{name} is pinned to be sharded on dim {dim}, but has {ndim} dims")
    return Shard(dim, runs) if runs > 1 else dim % ndim
