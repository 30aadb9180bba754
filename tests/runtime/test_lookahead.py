"""Rows are dealt out by their live tokens, but only where no result depends on their order."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from autopar.codegen.backend import live
from autopar.passes import dead_tokens
from autopar.runtime import lookahead
from tests.models import Lambda, llama
from tests.parity import assert_same_step, pair
from tests.passes.test_live_tokens import Multiplications


def lopsided(length=24):
    ids, mask = (
        torch.randint(3, 20, (4, length)),
        torch.arange(length) < torch.tensor([[length], [length - 2], [3], [5]]),
    )
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def work_of_a_step(model, *batches, **options):
    """This rank's multiplications, after steps that are compared with the plain model's."""
    with mock.patch.object(dead_tokens, "MIN_WEIGHT", 1), mock.patch.object(live, "CALL", 2):
        compiled, plain = pair(model, strategy="ddp", recompute="none", **options)
        for batch in batches:
            given = {name: x.clone() for name, x in batch.items()}
            assert_same_step(compiled, plain, **given)
            torch.testing.assert_close(given, batch)
        with Multiplications() as work:
            compiled(**batch)["loss"].backward()
    return work.count


def language_model(lengths):
    return work_of_a_step(llama(num_hidden_layers=1), *map(lopsided, lengths))


def test_the_ranks_get_as_many_live_tokens_at_any_length(two):
    first, second = two.run(language_model, (24, 17))
    assert 0.9 < first / second < 1.1


BETWEEN = {
    "nothing": lambda m, h: h,
    "a centred batch": lambda m, h: h - h.mean(0),
    "ones for each row": lambda m, h: h * (torch.ones(4, 1, 1) + m.by_row[:1].expand(4, 1, 1)),
    "the row's index": lambda m, h: h * torch.arange(4.0)[:, None, None],
    "a weight for each row": lambda m, h: h * m.by_row,
    "the next row": lambda m, h: h + h.roll(1, 0),
    "the first row": lambda m, h: h + h[:1],
    "rows as columns": lambda m, h: h.transpose(0, 1).reshape(h.shape),
}


def classifier(between):
    def forward(m, input_ids, attention_mask, labels):
        logits = m.head(BETWEEN[between](m, m.embed(input_ids)))
        return {"loss": F.cross_entropy(logits.flatten(0, 1), labels.flatten())}

    parts = {"embed": nn.Embedding(20, 8), "head": nn.Linear(8, 20), "by_row": nn.Parameter(torch.randn(4, 1, 1))}
    with mock.patch.object(lookahead.Lookahead, "_share", return_value=2):  # whichever dim the plan splits
        return work_of_a_step(Lambda(forward, **parts).double(), lopsided())


@pytest.mark.parametrize("between", BETWEEN)
def test_rows_keep_their_order_where_it_matters(two, between):
    first, second = two.run(classifier, between)  # which compares the gradients
    if between in ("nothing", "a centred batch", "ones for each row"):
        assert 0.8 < first / second < 1.25


def with_and_without_dealing(returns_rows):
    def forward(m, input_ids, attention_mask, labels):
        h = m.embed(input_ids)
        logits = m.head(h if returns_rows else F.dropout(h))
        loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten())
        return {"loss": loss, "rows": h.detach() if returns_rows else None}

    with mock.patch.object(dead_tokens, "MIN_WEIGHT", 1):
        model = Lambda(forward, embed=nn.Embedding(20, 8), head=nn.Linear(8, 20))
        compiled, batch, results = pair(model, strategy="ddp")[0], lopsided(), []
        for dealt in (lookahead.dealt, lambda *_: None):
            torch.manual_seed(1)
            with mock.patch.object(lookahead, "dealt", wraps=dealt) as dealing:
                results.append(compiled(**batch))
            assert dealing.called
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("returns_rows", [False, True])
def test_random_masks_and_returned_rows_keep_their_order(two, returns_rows):
    two.run(with_and_without_dealing, returns_rows)


def test_each_hand_gets_as_many_rows_and_about_as_much_work():
    loads = [90, 80, 70, 60, 9, 8, 7, 6, 5]
    order = lookahead.dealt(loads, 3)
    assert sorted(order) == list(range(9))
    assert max(sum(loads[row] for row in order[start : start + 3]) for start in (0, 3, 6)) == 135
    assert lookahead.dealt([5, 1, 4, 2], 2) is None
