"""Only the token that a model picks goes through the layers after the last that mixes tokens."""

import pytest
import torch
import transformers as hf
from torch import nn

from tests.models import Lambda, Stack, text
from tests.parity import assert_same_step, pair


def rows_of_matmuls(compiled):
    nodes = (node for region in compiled.plan.regions for node in region.nodes)
    return [node.results[0] for node in nodes if ":addmm" in node.name]


def classifies():
    sizes = {"vocab_size": 53, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
    config = hf.BertConfig(**sizes, num_attention_heads=2, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    compiled, plain = pair(hf.BertForSequenceClassification(config))
    programs = set()
    for length in (12, 9, 14, 4):
        assert_same_step(compiled, plain, **text(4, length) | {"labels": torch.tensor([0, 1, 1, 0])})
        programs.add(compiled.graphs[0])
    assert len(programs) == 2
    return rows_of_matmuls(compiled)


def test_a_classifier_leaves_the_other_tokens_out_after_attention_at_any_length(two):
    results = two.run(classifies)[0]
    assert results[3:] == ["float32[4, 16]", "float32[4, 24]", "float32[4, 16]", "float32[4, 16]", "float32[4, 2]"]


@pytest.mark.parametrize(
    ("pick", "rows"),
    [
        (lambda y: y[:, -1], 6),
        (lambda y: y.transpose(0, 1)[2].tanh(), 6),
        (lambda y: y[:, 0] + y[:, 1], 36),
        (lambda y: y[:, 0] * y.mean(1), 36),
        (lambda y: y.cumsum(1)[:, 3], 36),
        (lambda y: (y[:, 0], y), 36),
    ],
)
def test_it_is_done_only_if_nothing_else_is_read(pick, rows):
    model = Lambda(lambda m, x: pick(m.norm(m.stack(x))), stack=Stack(), norm=nn.RMSNorm(8, 1e-6)).double()
    compiled, plain = pair(model)
    inputs = [torch.randn(6, 6, 8).double().requires_grad_()]
    assert_same_step(compiled, plain, *inputs)
    assert rows_of_matmuls(compiled)[0] == f"float64[{rows}, 16]"
