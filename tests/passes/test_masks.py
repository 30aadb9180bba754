"""Masks that compare positions and per-token inputs are never built, and all masks give plain PyTorch's numbers."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from autopar.ops import query_blocks
from tests.models import VOCAB, Lambda, text
from tests.parity import assert_same_step, pair

S = 14


def rows():
    return torch.arange(S)[:, None]


def columns():
    return torch.arange(S)


def times(ids):
    return ids.masked_fill(ids == 0, torch.iinfo(torch.int64).max)


MASKS = {
    "causal": (lambda ids: rows() >= columns(), True),
    "strictly causal": (lambda ids: columns() < rows(), True),
    "a band": (lambda ids: torch.ones(S, S, dtype=torch.bool).tril(1).triu(-3), True),
    "a window": (lambda ids: (rows() >= columns()) & (columns() > rows() - 4), True),
    "a distance": (lambda ids: (rows() - columns() < 3) & (columns() - rows() <= 1), True),
    "padding": (lambda ids: (ids > 0)[:, None, None].expand(-1, 1, S, -1), True),
    "causal, padded on the left": (lambda ids: (ids > 0)[:, None, None] & (rows() >= columns()), True),
    "padded queries": (lambda ids: (ids > 0)[:, None, :, None] * (ids > 0)[:, None, None], True),
    "documents": (lambda ids: (ids[:, :, None] == ids[:, None])[:, None] & (columns() <= rows()), True),
    "transposed": (lambda ids: (ids[:, :, None] > ids[:, None]).mT[:, None], True),
    "earlier times, with a sentinel": (lambda ids: times(ids)[:, None, :, None] > times(ids)[:, None, None], True),
    "a prefix or causal": (lambda ids: (rows() >= columns()) | (ids == 0)[:, None, None], False),
    "a stride": (lambda ids: (rows() - columns()) % 3 == 0, False),
    "for each head": (lambda ids: rows() + torch.arange(2)[:, None, None] >= columns(), False),
    "additive": (lambda ids: torch.where(rows() >= columns(), 0, -5.0).double(), False),
    "additive, with -inf": (lambda ids: torch.full((S, S), -torch.inf, dtype=torch.float64).triu(1), True),
    "negated": (lambda ids: ~((rows() < columns()) | (ids == 0)[:, None, None]), True),
    "a triangle of floats": (lambda ids: torch.ones(S, S).tril() != 0, True),
    "near on both sides": (lambda ids: (rows() - columns()).abs() <= 3, True),
    "not both": (lambda ids: ~((rows() < columns()) & (ids == 0)[:, None, None]), False),
}


def square_tensors(compiled):
    results = (result for region in compiled.plan.regions for node in region.nodes for result in node.results)
    return [result for result in results if f"{S}, {S}" in result]


@pytest.mark.parametrize("name", MASKS)
def test_masks(name):
    mask, is_read = MASKS[name]

    def forward(m, x, ids):
        return F.scaled_dot_product_attention(*m.qkv(x).chunk(3, -1), mask(ids))

    compiled, plain = pair(Lambda(forward, qkv=nn.Linear(4, 12)).double())
    ids = torch.tensor([[0] * 5 + [1] * 6 + [2] * 3, [1] * 2 + [3] * 12])
    with mock.patch.object(query_blocks, "BLOCK", 4):
        assert_same_step(compiled, plain, torch.randn(2, 2, S, 4, dtype=torch.float64), ids)
    assert bool(square_tensors(compiled)) != is_read


def mistral(inputs, **options):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.MistralConfig(vocab_size=VOCAB, num_hidden_layers=1, sliding_window=5, **sizes)
    compiled, plain = pair(transformers.MistralForCausalLM(config), **options)
    assert_same_step(compiled, plain, **inputs, use_cache=False)
    assert not square_tensors(compiled)
    (backward,) = (node for r in compiled.plan.regions for node in r.nodes if "attention_backward" in node.name)
    assert [result.split(", ")[1] for result in backward.results] == ["4", "2", "2"]  # the heads are not repeated


def test_a_stock_model_with_a_window_and_padding(two):
    two.run(mistral, text(2, S))


def test_a_stock_model_with_packed_documents():
    ids, positions = torch.randint(VOCAB, (1, S)), torch.cat([torch.arange(6), torch.arange(S - 6)])[None]
    mistral({"input_ids": ids, "labels": ids, "position_ids": positions})
