"""What is known of one call of `generate`, whose loop runs in transformers."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import EosTokenCriteria


class GenerateCall:
    """The state of one call of `generate`."""

    def __init__(self, new_tokens: int | None = None, length: int | None = None, is_alone: bool = False) -> None:
        self.is_alone = is_alone
        """Whether nothing but transformers' own loop runs between two tokens."""
        self.tokens = 0
        """How many it has generated since the cache was allocated."""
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
