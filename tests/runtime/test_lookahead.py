"""Rows are dealt out by their live tokens, but only where no result depends on their order."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from autopar.codegen.backend import live
from autopar.passes.dead_tokens import matmuls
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
    with mock.patch.object(matmuls, "MIN_WEIGHT", 1), mock.patch.object(live, "CALL", 2):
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


def is_dealt(between, returned):
    """The results must be those of the rows in the given order, or else in the new one."""

    def forward(m, input_ids, attention_mask, labels):
        h = m.embed(input_ids)
        loss = F.cross_entropy(m.head(RANDOM[between](h)).flatten(0, 1), labels.flatten())
        return {"loss": loss, "more": RETURNED[returned](h, loss)}

    with (
        mock.patch.object(matmuls, "MIN_WEIGHT", 1),
        mock.patch.object(lookahead.Lookahead, "_share", return_value=2),
    ):
        model = Lambda(forward, embed=nn.Embedding(20, 8), head=nn.Linear(8, 20))
        compiled, batch, results = pair(model, strategy="ddp", outputs="all")[0], lopsided(), []
        order = lookahead.dealt((batch["labels"] >= 0).sum(1).tolist(), 2)
        for dealt, rows in ((lookahead.dealt, range(4)), (lambda *_: None, range(4)), (lambda *_: None, order)):
            torch.manual_seed(1)
            with mock.patch.object(lookahead, "dealt", dealt):
                results.append(compiled(**{name: x[list(rows)] for name, x in batch.items()}))
    is_moved = not torch.equal(results[0]["loss"], results[1]["loss"])
    torch.testing.assert_close(results[0], results[2 if is_moved else 1], rtol=0, atol=0)
    return is_moved


RANDOM = {"dropout": F.dropout, "the first row's noise": lambda h: h * (noise := torch.rand_like(h)) + noise[:1]}
RETURNED = {"nothing": lambda h, loss: None, "rows": lambda h, loss: h.detach(), "a term": lambda h, loss: 2 * loss}


@pytest.mark.parametrize(
    ("between", "returned", "wanted"),
    [
        ("dropout", "nothing", True),
        ("dropout", "rows", False),
        ("dropout", "a term", False),
        ("the first row's noise", "nothing", False),
    ],
)
def test_random_numbers_stay_while_rows_move_if_that_cannot_be_told(two, between, returned, wanted):
    assert two.run(is_dealt, between, returned) == [wanted] * 2


def test_each_hand_gets_as_many_rows_and_about_as_much_work():
    loads = [90, 80, 70, 60, 9, 8, 7, 6, 5]
    order = lookahead.dealt(loads, 3)
    assert sorted(order) == list(range(9))
    assert max(sum(loads[row] for row in order[start : start + 3]) for start in (0, 3, 6)) == 135
    assert lookahead.dealt([5, 1, 4, 2], 2) is None
