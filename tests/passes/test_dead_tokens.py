"""Which ways to read tokens, and to attend to them, let padding be left out. All must give the plain results."""

import contextlib
import copy
import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

from autopar.codegen.backend import live
from autopar.frontend.lowerings import written_attention
from autopar.ops import query_blocks
from autopar.passes.dead_tokens import matmuls
from tests.models import Lambda
from tests.parity import assert_same_state, assert_same_step, loss_of, pair
from tests.passes.test_live_tokens import Multiplications, padded

ROWS, LENGTH = 4, 24


@contextlib.contextmanager
def at_any_size():
    with (
        mock.patch.object(matmuls, "MIN_WEIGHT", 1),
        mock.patch.object(live, "CALL", 2),
        mock.patch.object(query_blocks, "FEW_SCORES", 1),
        mock.patch.object(written_attention, "MIN_KEYS", 1),
    ):
        yield


def share_of_work(model, batches):
    """For the last batch, against the plain model's. The steps are compared first."""
    with at_any_size():
        compiled, plain = pair(model)
        for batch in batches:
            assert_same_step(compiled, plain, **batch)
        counts = []
        for each in (compiled, plain):
            with Multiplications() as work:
                loss_of(each(**batch)).backward()
            counts.append(work.count)
    return counts[0] / counts[1]


def masks():
    """With holes and an empty row, on the left, and on the right."""
    right = padded()["attention_mask"]
    return [right * (torch.rand(right.shape) < 0.7) * torch.tensor([[1], [0], [1], [1]]), right.flip(1), right]


def fused(q, k, v, keys):
    return F.scaled_dot_product_attention(q, k, v, keys)


def encoded(read, attend=fused):
    def forward(m, x, mask):
        q, k, v = m.qkv(x).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        h = x + m.out(attend(q, k, v, mask[:, None, None].bool()).transpose(1, 2).flatten(2))
        return read(m.last(h.tanh()), mask[..., None])

    model = Lambda(forward, qkv=nn.Linear(8, 24), out=nn.Linear(8, 8), last=nn.Linear(8, 8)).double()
    return share_of_work(model, [{"x": torch.randn(ROWS, LENGTH, 8).double(), "mask": mask} for mask in masks()])


def masked_loss(h, mask):
    targets = torch.ones(ROWS * LENGTH, dtype=torch.int64)
    return (F.cross_entropy(h.flatten(0, 1), targets, reduction="none") * mask.flatten()).sum()


SOME_TOKENS = {
    "the first": lambda h, mask: h[:, 0],
    "the last, which is padding": lambda h, mask: h[:, -1],
    "each row's own last": lambda h, mask: h[torch.arange(ROWS), mask.sum((1, 2)) - 1],
    "a mean": lambda h, mask: (h * mask.expand(h.shape).double()).sum(1) / mask.sum(1).clamp(min=1),
    "a sum after a fill": lambda h, mask: h.masked_fill(mask == 0, 0).sum(1),
    "shifted": lambda h, mask: (h[:, :-1].log_softmax(-1) * mask[:, 1:]).sum(1),
    "shifted back": lambda h, mask: (h[:, 3:] * mask[:, :-3]).sum(1),
    "the first and a sum": lambda h, mask: h[:, 7] + (h * mask).sum(1),
    "a mask after the loss": masked_loss,
}
ANY_TOKEN = {
    "the padding": lambda h, mask: (h * (1 - mask)).sum(1),
    "a span": lambda h, mask: h[:, 9:15].sum(1),
    "every other": lambda h, mask: (h[:, ::2] * mask[:, :12]).sum(1),
    "another row's mask": lambda h, mask: (h * mask.flip(0)).sum(1),
    "another row's token": lambda h, mask: h[torch.arange(ROWS).flip(0), mask.sum((1, 2)) - 1],
    "moved by a pad": lambda h, mask: (F.pad(h[:, 2:], (0, 0, 0, 2)) * mask).sum(1),
    "with and without the mask": lambda h, mask: (h * mask + h).sum(1),
    "what a mask does not choose": lambda h, mask: torch.where(mask > 0, 0, h).sum(1),
    "a mask that lies otherwise": lambda h, mask: (h.transpose(0, 1) * mask.view(LENGTH, ROWS, 1)).sum(0),
}


@pytest.mark.parametrize("read", SOME_TOKENS)
def test_padding_is_left_out_if_only_some_tokens_are_read(read):
    assert encoded(SOME_TOKENS[read]) < 0.7


@pytest.mark.parametrize("read", ANY_TOKEN)
def test_padding_that_is_read_is_right(read):
    assert encoded(ANY_TOKEN[read]) > 0.7


@pytest.mark.parametrize(("eps", "alpha", "saves"), [(1e-6, 1, True), (1e-6, 0, False), (1e-250, 1, False)])
def test_a_written_norm_must_stay_finite_for_a_token_of_zeros(eps, alpha, saves):
    def read(h, mask):
        return (h.tanh() * h.pow(2).sum(-1, keepdim=True).add(eps, alpha=alpha).rsqrt() * mask).sum(1)

    assert (encoded(read) < 0.7) == saves


def written(fill, is_causal=False):
    def attend(q, k, v, keys):
        seen = keys & (torch.arange(LENGTH)[:, None] >= torch.arange(LENGTH)) if is_causal else keys
        return (q @ k.mT + torch.where(seen, 0, fill).double()).softmax(-1) @ v

    return attend


@pytest.mark.parametrize(
    ("attend", "saves"),
    [
        (written(-1e35), True),
        (written(-1e35, is_causal=True), True),
        (written(-3.0), False),
        (lambda q, k, v, keys: fused(q, k.roll(1, 2), v, keys), False),
        (lambda q, k, v, keys: fused(q, k, v, keys) + fused(q, k, v, None), False),
        (lambda q, k, v, keys: fused(q, k, v, keys) + fused(q, k, v, keys.flip(0)), None),
        (lambda q, k, v, keys: fused(q, k, v, keys) + fused(q[:, :, :5], k, v, keys)[:, :, :1], None),
    ],
)
def test_a_key_is_dead_only_if_no_live_query_gives_it_weight(attend, saves):
    """Under a finite fill, the first token of a row that is padded on the left attends to all."""
    share = encoded(SOME_TOKENS["the first and a sum"], attend)
    assert saves is None or (share < 0.7) == saves


def test_an_encoder_and_a_decoder_have_tokens_of_their_own():
    def forward(m, source, mask, target, labels):
        def heads(x):
            return x.unflatten(2, (2, -1)).transpose(1, 2)

        keys, x, y = mask[:, None, None].bool(), heads(m.first(source)), heads(m.second(target))
        x = heads(m.third(fused(x, x, x, keys).transpose(1, 2).flatten(2)))
        y = fused(F.scaled_dot_product_attention(y, y, y, is_causal=True), x, x, keys)
        return F.cross_entropy(m.head(y.transpose(1, 2).flatten(2)).flatten(0, 1), labels.flatten())

    model = Lambda(forward, **{name: nn.Linear(8, 8) for name in ("first", "second", "third", "head")}).double()
    tensors = {"source": torch.randn(ROWS, LENGTH, 8).double(), "target": torch.randn(ROWS, 18, 8).double()}
    labels = padded(18)["labels"].clamp(max=7).flip(0)
    assert share_of_work(model, [{**tensors, "mask": mask, "labels": labels} for mask in masks()]) < 0.6


def test_padding_chooses_no_expert():
    sizes = {"vocab_size": 53, "hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 1}
    config = hf.MixtralConfig(**sizes, num_attention_heads=2, num_key_value_heads=1, num_local_experts=4)
    assert share_of_work(hf.MixtralForCausalLM(config), [padded(left=True), padded()]) < 0.55


def test_dropout_drops_the_same_with_and_without_padding():
    sizes = {"vocab_size": 53, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    model = hf.BertForSequenceClassification(hf.BertConfig(**sizes, num_attention_heads=2)).double()
    batch, models, works = padded() | {"labels": torch.tensor([0, 1, 1, 0])}, [], []
    for least in (1, math.inf):
        with at_any_size(), mock.patch.object(matmuls, "MIN_WEIGHT", least):
            torch.manual_seed(0)
            models.append(pair(copy.deepcopy(model))[0])
            models[-1](**batch)
            torch.manual_seed(1)
            with Multiplications() as work:
                models[-1](**batch).loss.backward()
            works.append(work.count)
    assert_same_state(*models)
    assert works[0] < 0.6 * works[1]
