"""What attention does to a proof. It alone may mix wrong tokens with others."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from autopar import ops
from autopar.analysis.rules.microbatches import is_marker
from autopar.ir.graph import Node, Role, Use
from autopar.ir.sizes import is_same
from autopar.ops.scoring import ABSORBING, Scoring
from autopar.passes.dead_tokens.proof import Dead, Proof, Sight, Tokens, Unproved
from autopar.passes.dead_tokens.step import Step
from autopar.passes.editing import arguments_of

aten = torch.ops.aten

ATTENTIONS = (ops.attention, ops.general_attention)
BACKWARDS = (ops.attention_backward, ops.general_attention_backward)


def see_attention(proof: Proof, node: Node, wrong: Dead) -> None:
    """A live query gives a dead key no weight, so a dead key gets gradients only from dead queries."""
    assert node.call is not None
    named = arguments_of(node)
    known = {name: x for name, use in named.items() if isinstance(use, Use) and (x := proof.read(use))}
    is_own, has_keys = (is_same(named[name].type.shape[:3:2], proof.grid) for name in "qk")
    if not (is_own or has_keys):
        if wrong:
            raise Unproved
        return
    tokens = Tokens(proof.along(0, 2), proof.whole)
    allowed = ("grad", "q", "out", "lse", "top", "log_total") * is_own + ("k", "v") * has_keys
    if any(x.wrong and not (name in allowed and x.is_at(tokens)) for name, x in known.items()):
        raise Unproved
    if of_keys := max((known[name].wrong for name in "kv" if name in known), default=Dead.NONE):
        if of_keys > Dead.UNSEEN:
            raise Unproved
        proof.sights[_sight(proof.step, named, is_own)] = None
    zero = known["grad"].zero if is_own and "grad" in known and known["grad"].is_at(tokens) else Dead.NONE
    if "grad" not in named:
        results = [replace(tokens, wrong=wrong) if is_own and wrong else None] * 3
    elif is_own and zero < wrong:
        raise Unproved
    else:
        of_key = replace(tokens, zero=Dead.UNSEEN) if of_keys else None
        results = [replace(tokens, zero=zero) if zero else None, of_key, of_key, None]
    proof.known.update(
        (value, x) for value, i in zip(node.results, node.call.returned, strict=True) if (x := results[i])
    )
    if is_own and wrong and not _scoring(named).has_fill:
        proof.idle.add(node)


def _sight(step: Step, named: Mapping[str, Any], is_own: bool) -> Sight:
    """Under a fill, the marks must suffice to tell that a query sees a key which outweighs the hidden ones."""
    scoring, marks = _scoring(named), (named["query_marks"], named["key_marks"])
    if scoring.has_fill and (scoring.fill > ABSORBING or named["mask"] or not _is_moderate(step, named["bias"])):
        raise Unproved
    is_causal = scoring.causal and is_own
    if not (is_causal or marks[1]) or not all(x.value in step.cheap for x in marks if x):
        raise Unproved
    if scoring.has_fill and scoring.causal and not is_own:
        raise Unproved
    return Sight(*marks, is_causal, scoring.has_fill and marks[1] is not None, is_own)


def _is_moderate(step: Step, bias: Use | None) -> bool:
    """Whether it is none, or a look-up in a learned table. Any other may hold a mask's fill."""
    if bias is None or (node := step.producer[bias.value]).role is Role.PARAMETER:
        return True
    return is_marker(node, aten.embedding.default, aten._to_copy.default) and _is_moderate(step, node.uses[0])


def _scoring(named: Mapping[str, Any]) -> Scoring:
    return Scoring(**{name: named[name] for name in Scoring._fields if name in named})
