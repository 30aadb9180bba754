"""What is known of one call of `generate`, whose loop runs in transformers."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import EosTokenCriteria, MaxTimeCriteria
from transformers.cache_utils import Cache, DynamicLayer

from autopar.distributed.world import World


class GenerateCall:
    """The state of one call of `generate`."""

    def __init__(self, new_tokens: int | None = None, length: int | None = None, is_alone: bool = False) -> None:
        self.is_alone = is_alone
        """Whether nothing but transformers' own loop runs between two tokens."""
        self.tokens = 0
        """How many it has generated since the cache was allocated."""
        self.run: Callable[..., Tensor] | None = None
        """The token's pass, once the model is no longer looked over."""
        self.between = contextlib.ExitStack()
        """Lasts from one forward pass to the next."""
        self._new_tokens, self._length, self._total = new_tokens, length, 0
        self.cache: Any = None
        self.is_held = False
        """Whether the cache's entries are in the decoder's tensors."""
        self.is_uncompiled = False
        self.finished: Tensor | None = None
        """For each row, whether nothing reads its logits any more."""
        self._ends: Tensor | None = None

    def total(self, length: int) -> int:
        """The positions that the cache is expected to need, given how many it has. It may turn out to be more."""
        self._total = self._total or (length + self._new_tokens if self._new_tokens else self._length or 0)
        return self._total if self._total >= length else 2 * length

    def longest(self, prompt: int) -> float:
        """The most positions that a call with such a `prompt` can come to."""
        return max(prompt + self._new_tokens, self._length or 0) if self._new_tokens else self._length or math.inf

    def watch(self, make_criteria: Callable[..., Any], generation_config: Any, *args: Any, **kwargs: Any) -> Any:
        """Learn which tokens end a row. Only here are the settings final, as a model may have changed the script's."""
        criteria = make_criteria(generation_config, *args, **kwargs)
        if self.cache is None and generation_config.num_beams == 1 and not generation_config.return_dict_in_generate:
            self._ends = next((each.eos_token_id for each in criteria if type(each) is EosTokenCriteria), None)
        return criteria

    def ends(self, ids: Tensor) -> Tensor | None:
        """For each row, whether the token that it has just got is its last. None if no row is known to end."""
        return None if self._ends is None else torch.eq(ids[:, -1:], self._ends.to(ids.device).view(1, -1)).any(1)

    def finish(self, rows: Tensor | None) -> None:
        if rows is not None:
            self.finished = rows if self.finished is None else self.finished | rows


def with_one_clock(world: World, make_criteria: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The stopping criteria, in which `max_time` ends the call on all ranks at the same token."""

    def shared(own: MaxTimeCriteria, *args: Any, **kwargs: Any) -> Tensor:
        is_late: Tensor = own(*args, **kwargs)
        return is_late.fill_(*world.largest(bool(is_late.any())))

    criteria = make_criteria(*args, **kwargs)
    criteria[:] = [functools.partial(shared, x) if isinstance(x, MaxTimeCriteria) else x for x in criteria]
    return criteria


def without_idle_steps(model: Any, generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`generate` on a rank that makes passes until all have finished. Those after its own end leave no cache entries.

    A cache that cannot be cropped is emptied, so a call that goes on from it computes the entries again.
    """
    idle = 0

    def goes_on(original: Callable[..., bool], is_finished: Any, *args: Any, **kwargs: Any) -> bool:
        nonlocal idle
        answer = original(is_finished, *args, **kwargs)
        idle += bool(answer and is_finished)
        return answer

    with intercepting(model, "_has_unfinished_sequences", goes_on):
        result = generate(*args, **kwargs)
    found = (*kwargs.values(), *(result.values() if isinstance(result, dict) else ()))
    for cache in {id(x): x for x in found if idle and isinstance(x, Cache)}.values():
        if {type(layer) for layer in getattr(cache, "layers", ())} == {DynamicLayer}:
            cache.crop(-idle)
        else:
            cache.reset()
    return result


@contextlib.contextmanager
def intercepting(model: Any, name: str, instead: Callable[..., Any]) -> Iterator[None]:
    """A call of the model's method goes to `instead`, with the method as its first argument.

    The compiled module shares the model's attribute table, but has a `forward` that goes before it.
    """
    table, original = vars(model), getattr(model, name)
    own = {name: table[name]} if name in table else {}

    def restore() -> None:
        del table[name]
        table.update(own)

    def method(*args: Any, **kwargs: Any) -> Any:
        restore()
        try:
            return instead(original, *args, **kwargs)
        finally:
            table[name] = method

    table[name] = functools.wraps(original)(method)
    try:
        yield
    finally:
        restore()
