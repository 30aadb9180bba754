"""How attention makes scores of queries and keys, and weights of scores."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

Marks = tuple[Tensor, Tensor]

ABSORBING = -1e30
"""A fill of at most this outweighs any score."""
UNDERFLOW = 128
"""A score this far below another adds nothing to their sum, even in float64."""


class Scoring(NamedTuple):
    """The arguments of `general_attention` after q, k and v. The defaults are those of `scaled_dot_product_attention`.

    A score is `cap * tanh(scale * q·k / cap) + bias`. If the query does not see the key, `fill` is added to it, or
    replaces a part of it. A finite fill matters to a query that sees no key at all, as left padding does.
    """

    bias: Tensor | None = None
    """Four dims that broadcast to the scores. Unlike a mask, it may get a gradient."""
    draws: Tensor | None = None
    """For dropout: a uniform sample for each query."""
    dropout: float = 0.0
    cap: float = 0.0
    """0 if there is none."""
    fill: float = -math.inf
    replaces: str = "all"
    """What the fill stands in for: "all" of the score, its "product" but not its bias, or "nothing"."""
    safe: bool = True
    """Whether a query whose scores are all -inf gives zeros. A plain softmax gives NaN."""
    query_marks: Tensor | None = None
    key_marks: Tensor | None = None
    mask: Tensor | None = None
    causal: bool = False
    scale: float = 1.0

    @property
    def marks(self) -> Marks | None:
        return None if self.query_marks is None or self.key_marks is None else (self.query_marks, self.key_marks)

    @property
    def has_fill(self) -> bool:
        """Whether keys that a query does not see can still affect it."""
        return not self.safe or self.fill > -math.inf

    def with_one_bias(self) -> "Scoring":
        """The same scores, with a mask that is boolean or None."""
        if self.mask is None or self.mask.dtype == torch.bool:
            return self
        return self._replace(mask=None, bias=self.mask if self.bias is None else self.bias + self.mask)

    def floor(self, q: Tensor, k: Tensor) -> Tensor:
        """A number such that a query whose top score lies above it gives no weight to the keys that it does not see."""
        wide = torch.promote_types(q.dtype, torch.float32)
        if self.fill <= ABSORBING:
            return q.new_full((), ABSORBING / 2, dtype=wide)
        longest_query, longest_key = (torch.linalg.vector_norm(x, dim=-1, dtype=wide).amax() for x in (q, k))
        highest = abs(self.scale) * longest_query * longest_key  # which a cap only lowers
        if self.bias is not None:
            highest = highest + self.bias.amax().clamp(min=0)
        return highest + (self.fill + UNDERFLOW)  # type: ignore[no-any-return]


def seeing(*visibility: Tensor | float | None) -> Scoring:
    """The scoring of `attention`, given its arguments after q, k and v."""
    return Scoring(*Scoring()[:-5], *visibility)  # type: ignore[arg-type]


def with_mark(marks: Marks | None, query: Tensor, key: Tensor) -> Marks:
    """The marks with one more condition, `query >= key`. Those two are (batch or 1, tokens)."""
    if marks is None:
        return query[..., None], key[..., None]
    old_queries, old_keys = (old.unbind(-1) for old in marks)
    return _stacked(*old_queries, query), _stacked(*old_keys, key)


def _stacked(*marks: Tensor) -> Tensor:
    return torch.stack(torch.broadcast_tensors(*marks), -1)
