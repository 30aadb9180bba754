"""TRL's fused head, traced as the formula that it computes.

Its own code loops over chunks of tokens, so a trace of that holds for one length only. The planner chunks the formula.
"""

import contextlib
import functools
import inspect
import sys
from collections.abc import Mapping, Sequence
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from autopar import _torch

_USER, _NAME = "trl.trainer.utils", "_ChunkedLogProbFunction"
_PARAMETERS = """ctx hidden weight bias targets temperature chunk_size final_logit_softcapping logit_scale outputs
    support_ids score_ids vocab_size""".split()
"""Of the function that is known. Any other is traced as it is."""


def with_plain_head(kwargs: Mapping[str, Any]) -> contextlib.AbstractContextManager[Any]:
    """Around a compiled call with these arguments."""
    original = getattr(sys.modules.get(_USER), _NAME, None) if kwargs.get("fused_lm_head") is True else None
    if original is None or (stand_in := _stand_in_for(original)) is None:
        return contextlib.nullcontext()
    return mock.patch.object(sys.modules[_USER], _NAME, stand_in)


@functools.cache
def _stand_in_for(original: Any) -> type | None:
    if not hasattr(original, "forward") or list(inspect.signature(original.forward).parameters) != _PARAMETERS:
        return None

    class Head:
        @staticmethod
        def apply(*args: Any) -> Any:
            is_usual = len(args) == len(_PARAMETERS) - 1 and args[-3] is args[-2] is None
            return _scores(*args) if is_usual and isinstance(args[0], _torch.FakeTensor) else original.apply(*args)

    return Head


def _scores(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    _chunk_size: int,
    softcap: float | None,
    scale: float,
    outputs: Sequence[str],
    _support_ids: None,
    _score_ids: None,
    vocabulary: int | None,
) -> tuple[Tensor | None, ...]:
    """For each token: its target's log-probability, and those of TRL's statistics that `outputs` names."""
    if vocabulary is not None:
        weight, bias = weight[:vocabulary], None if bias is None else bias[:vocabulary]
    logits = F.linear(hidden, weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype)).float()
    if softcap is not None:
        logits = torch.tanh(logits * (scale / softcap)) * (softcap / temperature)
    elif scale != temperature:
        logits = logits * (scale / temperature)
    total, fixed = logits.logsumexp(-1), logits.detach()
    return (
        -F.cross_entropy(logits, targets, reduction="none"),
        total - ((logits - total[:, None]).exp() * logits).sum(-1) if "entropy" in outputs else None,
        (2 * fixed).logsumexp(-1) - 2 * total.detach() if "log_sum_sq_probs" in outputs else None,
        fixed.mean(-1) if "mean_logits" in outputs else None,
        fixed.argmax(-1) == targets if "is_top1" in outputs else None,
        None,
    )
