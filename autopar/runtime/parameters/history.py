"""Naming what a sharded tensor holds, so that ranks can tell whether they mean the same without comparing values.

Elementwise work needs no sync, so one rank may do some that the others do not. Each result therefore gets an
`Identity`, made of hashes of numbers, which are the same in every process, and a recipe, from which that rank can work
out the others' parts.
"""

import functools
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autopar import _torch
from autopar.errors import UsageError
from autopar.frontend.lowerings.autocast import map_tensors
from autopar.runtime.parameters.operators import Facts, column_of
from autopar.runtime.parameters.shards import Identity, Part, Share

aten = torch.ops.aten

_COPIES = (aten.clone.default, aten._to_copy.default, aten.copy_.default, aten._foreach_copy_.default)

ShareOf = Callable[[Tensor], Share | None]


class History:
    """Gives identities to one rank's shares."""

    def __init__(self) -> None:
        self.journal = 0
        """A checksum of all that has been done since `restart`, or 0 if that is nothing."""
        self._start = 0
        self._occurrences: Counter[int] = Counter()

    def restart(self, number: int) -> None:
        """Begin anew, with a `number` that is the same on all ranks, once they have the same tensors."""
        self.journal, self._start = 0, number
        self._occurrences.clear()

    def stamp(self, *numbers: int) -> int:
        """A new number, which another rank gets when it passes these `numbers` for the same time."""
        self._occurrences[key := hash(numbers)] += 1
        self.journal = hash((self.journal, stamp := hash((self._start, key, self._occurrences[key])))) or 1
        return stamp

    def checksum(self, facts: Facts, args: Any, kwargs: Any, read: Sequence[Share]) -> int:
        """Of an operator, its numbers and the shares that it reads."""
        flat = (x for item in (*args, *kwargs.values()) for x in (item if isinstance(item, list) else (item,)))
        numbers = repr([x for x in flat if not isinstance(x, Tensor | torch.device)])
        return hash((facts.tag, zlib.crc32(numbers.encode()), *[share.identity.history for share in read]))

    def of_elementwise(
        self, call: "Call", tensors: Sequence[Tensor], targets: Sequence[Tensor], line: int | None
    ) -> list[Identity]:
        """The identities of what an operator has just written or made. Without a `line`, they get no recipes."""
        facts, shares = call.facts, list(map(call.share_of, tensors))
        operands = shares[len(targets) :] if facts.overwrites else shares
        read = [share for share in operands if share]
        history = self.checksum(facts, (*call.args, *call.scalars), call.kwargs, read)
        stamp = self.stamp(line or 0, history, *[share.identity.birth for share in shares if share])
        if len(read) < len(operands) or facts.is_factory:  # a plain number may not have been read
            history = stamp
        recipe = None if line is None else _Recipe.of(call)
        are_copies = call.op in _COPIES and len(read) == len(targets)
        identities = []
        for index, x in enumerate(targets):
            is_copy = are_copies and read[index].held.dtype == x.dtype
            own = call.share_of(x) if facts.written else None
            derived = functools.partial(recipe.run, index) if recipe else None
            identities.append(
                Identity(
                    (own and own.identity.birth) or hash((stamp, index)),
                    read[index].identity.history if is_copy else hash((history, index)),
                    read[index].identity.same if is_copy else derived,
                )
            )
        return identities


@dataclass(frozen=True)
class Call:
    """An elementwise operator on sharded tensors of one form, and plain numbers."""

    op: Any
    facts: Facts
    args: Any
    kwargs: Any
    share_of: ShareOf
    scalars: Sequence[Any] = ()
    """The values of its plain tensors, if they may differ between the ranks, and so have been read."""


@dataclass(frozen=True)
class _Plain:
    tensor: Tensor
    version: int


@dataclass(frozen=True)
class _Recipe:
    """A call, with identities in place of its sharded tensors. It keeps none of their memory."""

    op: Any
    facts: Facts
    args: Any
    kwargs: Any

    @staticmethod
    def of(call: Call) -> "_Recipe | None":
        def stand_in(x: Tensor) -> Any:
            return share.identity if (share := call.share_of(x)) else _Plain(x.detach(), _torch.version(x))

        if len(call.facts.written) > 1:
            return None
        return _Recipe(call.op, call.facts, *map_tensors((call.args, call.kwargs), stand_in))

    def run(self, index: int, part: Part) -> Tensor:
        """Another rank's part of the result at this index. It is worked out on the CPU."""

        def operand(item: Any) -> Any:
            if isinstance(item, list):
                return list(map(operand, item))
            if isinstance(item, _Plain):
                if _torch.version(item.tensor) != item.version:
                    raise UsageError("a number that this rank alone has applied to a sharded tensor has changed since")
                return item.tensor.cpu()
            return part(item) if isinstance(item, Identity) else item

        args = [operand(column_of(x, index) if self.facts.is_foreach else x) for x in self.args]
        kwargs = {name: operand(x) for name, x in self.kwargs.items() if name not in ("device", "non_blocking")}
        results = self.op(*args, **kwargs)
        results = kwargs.get("out", args[0]) if self.facts.written else results
        if isinstance(results, Tensor):
            return results
        return results[0 if self.facts.is_foreach else index]  # type: ignore[no-any-return]
