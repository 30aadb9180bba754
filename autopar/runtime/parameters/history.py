"""Telling whether the ranks have done the same to a sharded tensor, though elementwise work needs no sync.

Each share has a checksum of the operators, numbers and tensors that led to it. The ranks compare those when they gather
the tensor, and the parameters' when they call the model. It is a hash of numbers, which is the same in every process.
"""

import zlib
from collections.abc import Iterable, Sequence
from typing import Any

from autopar.distributed.world import World
from autopar.errors import UsageError
from autopar.runtime.parameters.shards import Share

ADVICE = (
    "Each rank holds a part of it, so all must make the same changes. An optimizer that shares the parameters out"
    " among the ranks is not needed, as they are sharded already."
)


def history_after(tag: int, arguments: Iterable[Any], read: Iterable[Share]) -> int:
    """Of the results of the operator with this `tag`. A NaN is left out, as its hash is its address."""
    numbers = [x for x in arguments if type(x) in (int, float) and x == x]
    return hash((tag, *numbers, *[share.history for share in read]))


def sync_over(world: World, doing: str, shares: Sequence[Share], read: Iterable[Share], *numbers: int) -> list[Any]:
    """Sync before a collective on `shares`, and raise if the ranks differ in which those are, or in what is `read`.

    Returns what every rank has for each of the `numbers`.
    """
    what = shares[0].form.describe()
    if len(shares) > 1:
        what += f" and {len(shares) - 1} more"
    names = zlib.crc32(" ".join(share.form.name for share in shares).encode())
    checksums, *others = world.sync(f"{doing} {what}", history_after(names, (), read), *numbers)
    if checksums.differs:
        raise UsageError(f"the ranks have not done the same to {what}, and are now {doing} it. {ADVICE}")
    return others
