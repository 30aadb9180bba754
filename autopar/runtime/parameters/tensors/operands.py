"""Finding the tensors and shares among an operator's arguments."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from autopar import _torch
from autopar.distributed.deputy import Errand
from autopar.distributed.world import World
from autopar.runtime.parameters.ledger import key_for, meet
from autopar.runtime.parameters.operators import Facts
from autopar.runtime.parameters.shards import Share
from autopar.runtime.parameters.tensors.classes import Spread


def written_by(op: Any, facts: Facts, args: Any, kwargs: Any) -> list[Tensor]:
    """The tensors that the operator writes to."""
    if facts.written in ((), ("self",)):
        return operands(args[: len(facts.written)], {})
    by_name = _torch.named_arguments(op, args, kwargs)
    return operands([by_name[name] for name in facts.written], {})


def shares_of(tensors: Sequence[Tensor]) -> list[Share]:
    return list(dict.fromkeys(x.share for x in tensors if isinstance(x, Spread)))


def operands(args: Any, kwargs: Any) -> list[Tensor]:
    flat = (x for item in (*args, *kwargs.values()) for x in (item if isinstance(item, list | tuple) else (item,)))
    return [x for item in flat for x in (item if isinstance(item, list) else (item,)) if isinstance(x, Tensor)]


def meet_for(world: World, doing: str, errand: Errand, tensors: Sequence[Tensor]) -> bool:
    """Whether all ranks have come to do this to the same tensors."""
    shares = shares_of(tensors)
    return meet(world, f"{doing} {shares[0].form.describe()}", errand, key_for(shares, shares)) is not None
