"""Attention that is written out becomes the operator, and gives plain PyTorch's numbers whether or not it does."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import autopar
from autopar.frontend.lowerings import attention
from autopar.ops import query_blocks, sdpa
from tests.cards import as_on_a_gpu
from tests.models import VOCAB, Lambda, text
from tests.parity import assert_same_state, assert_same_step, pair

S, HEADS, D = 34, 4, 3
LEAST = torch.finfo(torch.float64).min


@pytest.fixture(autouse=True)
def small_blocks():
    with mock.patch.object(query_blocks, "BLOCK", 16), mock.patch.object(attention, "LONG_ON_A_CPU", 0):
        yield


def causal():
    return torch.ones(S, S, dtype=torch.bool).tril()


def seen(real):
    return causal() & real[:, None, None]


def added(mask, fill=LEAST):
    return torch.zeros(mask.shape, dtype=torch.float64).masked_fill(~mask, fill)


def in_place(m, q, k, v, real):
    scores = q @ k.mT
    scores /= 2
    scores += added(causal(), -math.inf)
    out = scores.softmax(-1) @ v
    out += 1
    return out


def with_sinks(m, q, k, v, real):
    scores = torch.cat([q @ k.mT + added(seen(real)), m.heads.expand(2, -1, S, -1)], -1)
    return (scores - scores.max(-1, keepdim=True).values).softmax(-1)[..., :-1] @ v


def grouped(m, q, k, v, real):
    scores = torch.einsum("bgrqd,bgkd->bgrqk", q.unflatten(1, (2, 2)), k[:, :2])
    return torch.einsum("bgrqk,bgkd->bqgrd", torch.where(causal(), scores, LEAST).softmax(-1), v[:, :2])


def by_hand(m, q, k, v, real):
    scores = (q @ k.mT).masked_fill(~seen(real), -1e9)
    exponentials = (scores - scores.amax(-1, keepdim=True).detach()).exp()
    return exponentials / exponentials.sum(-1, keepdim=True) @ v


def alibi(m, q, k, v, real):
    slopes = (torch.arange(2 * HEADS)[:, None, None] / 9 * torch.arange(S)).double()
    scores = torch.baddbmm(slopes, q.flatten(0, 1), k.flatten(0, 1).mT, beta=0.5, alpha=0.3)
    weights = (scores.view(2, HEADS, S, S) + added(seen(real))).softmax(-1)
    return torch.bmm(weights.view(-1, S, S), v.flatten(0, 1))


def changed_through_a_view(m, q, k, v, real):
    scores = q @ k.mT
    scores[..., 0] = 0
    return scores.softmax(-1) @ v


def key_changed_later(m, q, k, v, real):
    scores = q.detach() @ (k := k.detach().clone()).mT
    k.zero_()
    return scores.softmax(-1) @ v


def detached_later(m, q, k, v, real):
    scores = (q := q * 2) @ k.mT
    q.detach_()
    return scores.softmax(-1) @ v


def with_factors(alpha, term):
    def attend(m, q, k, v, real):
        scores = torch.baddbmm(term(m), q[:, 0], k[:, 0].mT, beta=0, alpha=alpha)
        return scores.masked_fill(~causal(), -math.inf).softmax(-1) @ v[:, 0]

    return attend


def narrow_terms(m, q, k, v, real):
    places = torch.arange(S)
    return ((q @ k.mT + (places / 7).bfloat16() - places % 5) * 0.3 + (places / 3).half()).softmax(-1) @ v


def partly_without_gradients(m, q, k, v, real):
    scores = q @ k.mT
    with torch.no_grad():
        scores = scores * 2
    return (scores + m.table).softmax(-1) @ v


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x)
    backward = staticmethod(lambda _, grad: -grad)


def weights_used_twice(m, q, k, v, real):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v, weights.square().sum(-1)


USUAL, GENERAL, UNFUSED = "attention", "general_attention", None
SPELLINGS = {
    "bare": (lambda m, q, k, v, real: (q * 0.5 @ k.mT).softmax(-1) @ v, USUAL),
    "one head": (lambda m, q, k, v, real: torch.bmm((q[:, 0] @ k[:, 0].mT / 2).softmax(2), v[:, 0, :, :2]), USUAL),
    "in place": (in_place, USUAL),
    "grouped by einsum": (grouped, USUAL),
    "repeated heads": (
        lambda m, q, k, v, real: (q @ k[:, :2].repeat_interleave(2, 1).mT).softmax(-1) @ v[:, :1],
        USUAL,
    ),
    "keys first": (lambda m, q, k, v, real: v.mT @ (k @ q.mT).masked_fill(~causal().T, -math.inf).softmax(-2), USUAL),
    "heads last": (
        lambda m, q, k, v, real: torch.einsum(
            "bijh,bhjd->bihd", torch.einsum("bhid,bhjd->bijh", q, k).softmax(2), torch.cat([v, k], -1)
        ),
        USUAL,
    ),
    "learned scales": (lambda m, q, k, v, real: ((q @ k.mT / m.heads.exp()).softmax(-1) * m.heads) @ v, USUAL),
    "a negative scale": (with_factors(-0.5, lambda m: m.table.detach()), USUAL),
    "a scale of zero": (with_factors(0, lambda m: m.table.detach()), USUAL),
    "not written out, with a negative scale": (
        lambda m, q, k, v, real: F.scaled_dot_product_attention(q, k, v, causal(), scale=-0.5),
        USUAL,
    ),
    "terms of narrower dtypes": (narrow_terms, GENERAL),
    "padding, added": (lambda m, q, k, v, real: (q @ k.mT + added(seen(real))).softmax(-1) @ v, GENERAL),
    "padding, filled": (lambda m, q, k, v, real: (q @ k.mT).where(seen(real), LEAST).div(2).softmax(-1) @ v, GENERAL),
    "a mild fill": (lambda m, q, k, v, real: (q @ k.mT - 3 * (1 - causal().double())).softmax(-1) @ v, GENERAL),
    "two masks": (
        lambda m, q, k, v, real: (
            ((q @ k.mT).masked_fill(~causal(), LEAST) + added(real)[:, None, None]).softmax(-1) @ v
        ),
        GENERAL,
    ),
    "zeros and a mask": (
        lambda m, q, k, v, real: (q @ k.mT + q.new_zeros(HEADS, S, S) + added(seen(real))).softmax(-1) @ v,
        GENERAL,
    ),
    "a softmax by hand": (by_hand, GENERAL),
    "sinks": (with_sinks, GENERAL),
    "a cap": (lambda m, q, k, v, real: ((q @ k.mT / 3).tanh() * 2 + added(causal())).softmax(-1) @ v, GENERAL),
    "alibi": (alibi, GENERAL),
    "a learned bias": (
        lambda m, q, k, v, real: ((q @ k.mT + m.table) / 2 + added(seen(real))).softmax(-1) @ v,
        GENERAL,
    ),
    "changed through a view": (changed_through_a_view, UNFUSED),
    "a key that is changed later": (key_changed_later, UNFUSED),
    "a query that is detached later": (detached_later, UNFUSED),
    "a learned term that is ignored": (with_factors(1, lambda m: m.table), UNFUSED),
    "partly without gradients": (partly_without_gradients, UNFUSED),
    "a custom backward": (lambda m, q, k, v, real: Reversed.apply(q @ k.mT).softmax(-1) @ v, UNFUSED),
    "along the queries": (lambda m, q, k, v, real: (q @ k.mT).softmax(-2) @ v, UNFUSED),
    "a scale for each key": (lambda m, q, k, v, real: (q @ k.mT * m.table).softmax(-1) @ v, UNFUSED),
    "a narrower softmax": (lambda m, q, k, v, real: (q @ k.mT).detach().float().softmax(-1).double() @ v, UNFUSED),
    "weights that are used twice": (weights_used_twice, UNFUSED),
}


def layer(attend):
    def forward(m, x, real):
        return attend(m, *m.qkv(x).unflatten(-1, (3, HEADS, D)).permute(2, 0, 3, 1, 4), real)

    learned = {"heads": nn.Parameter(torch.randn(HEADS, 1, 1)), "table": nn.Parameter(torch.randn(S))}
    return Lambda(forward, qkv=nn.Linear(5, 3 * HEADS * D), **learned).double()


def inputs():
    """The second row is padded on the left, so that under a causal mask its first queries see no key."""
    return torch.randn(2, S, 5, dtype=torch.float64), torch.arange(S) >= torch.tensor([[0], [5]])


def nodes_of(plan):
    return [node for region in plan.regions for node in region.nodes]


def operators(plan):
    names = (node.name.rpartition(":")[2].partition(".")[0] for node in nodes_of(plan))
    return {name for name in names if name.endswith("attention")}


def has_scores(plan, tokens=S):
    return any(f"{tokens}, {tokens}" in result for node in nodes_of(plan) for result in node.results)


def is_right(name):
    attend, operator = SPELLINGS[name]
    compiled, plain = pair(layer(attend))
    assert_same_step(compiled, plain, *inputs())
    assert operators(compiled.plan) == {operator} - {UNFUSED}
    assert has_scores(compiled.plan) == (operator is UNFUSED)


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name):
    is_right(name)


def test_sinks_are_split_over_ranks(two):
    two.run(is_right, "sinks")


def test_a_query_that_sees_no_key_under_minus_infinity_gives_nan():
    compiled, plain = pair(layer(lambda m, q, k, v, real: (q @ k.mT + added(seen(real), -math.inf)).softmax(-1) @ v))
    with torch.no_grad():
        found, wanted = (model(*given) for given in [inputs()] for model in (compiled, plain))
    torch.testing.assert_close(found, wanted, equal_nan=True)
    assert wanted.isnan().any() and operators(compiled.plan) == {GENERAL}


@pytest.mark.parametrize("returns_weights", [False, True])
def test_dropout_drops_the_same_weights_everywhere(returns_weights):
    def forward(m, q, k):
        weights = F.dropout((q @ k.mT).softmax(-1), 0.25)
        return weights @ m.values, weights if returns_weights else None

    q, k = torch.randn(2, 2, S, S, dtype=torch.float64)
    model = Lambda(forward, values=nn.Parameter(torch.eye(S, dtype=torch.float64).repeat(2, 1, 1)))
    out, weights = (compiled := autopar.compile(model, backend="eager"))(q, k)
    out.backward(grad := torch.randn_like(out))
    torch.testing.assert_close(out, (q @ k.mT).softmax(-1) * (out > 0) / 0.75)
    torch.testing.assert_close(model.values.grad, out.mT @ grad)
    assert 0.2 < (out == 0).double().mean() < 0.3
    assert torch.equal(out, weights) if returns_weights else operators(compiled.plan) == {GENERAL}


def test_a_second_derivative():
    def penalized(m, q, k, v, real):
        (slope,) = torch.autograd.grad(((q @ k.mT).softmax(-1) @ v).square().sum(), q, create_graph=True)
        return slope

    assert_same_step(*pair(layer(penalized)), *inputs())


def test_one_program_serves_many_lengths():
    def forward(m, x):
        q, k, v = m.qkv(x).unflatten(-1, (3, 2, D)).permute(2, 0, 3, 1, 4)
        distance = torch.arange(x.size(1))[:, None] - torch.arange(x.size(1))
        return (q @ k.mT + added((distance >= 0) & (distance < 9))).softmax(-1) @ v

    compiled, plain = pair(Lambda(forward, qkv=nn.Linear(5, 6 * D)).double())
    plans = []
    for length in (35, 41, 50):
        assert_same_step(compiled, plain, torch.randn(2, length, 5, dtype=torch.float64))
        plans.append(compiled.graphs)
    assert plans[1] == plans[2] and operators(compiled.plan) == {USUAL}


def stock(kind, layers=2):
    sizes = {"hidden_size": 16, "num_attention_heads": 4, "num_hidden_layers": layers, "vocab_size": VOCAB}
    shapes = {"num_key_value_heads": 2, "head_dim": 4, "intermediate_size": 8, "sliding_window": 6}
    own = {"gpt_oss": shapes | {"num_local_experts": 4, "num_experts_per_tok": 2}, "gemma2": shapes}
    config = transformers.AutoConfig.for_model(kind, **sizes, **own.get(kind, {}), use_cache=False)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")


def left_padded():
    return {name: x.flip(1) for name, x in text(2, S).items()}


@pytest.mark.parametrize("kind", ["gpt_oss", "gemma2", "bloom"])
def test_stock_models_with_padding(kind):
    compiled, plain = pair(stock(kind, 2 if kind == "gpt_oss" else 1))
    assert_same_step(compiled, plain, **left_padded())
    assert not has_scores(compiled.plan)


def on_a_card():
    with as_on_a_gpu():
        compiled, plain = pair(stock("gemma2", 1))
        assert_same_step(compiled, plain, **left_padded())
    assert operators(compiled.plan) == {GENERAL}


def test_the_triton_kernel_serves_a_stock_model(interpreter):
    interpreter(on_a_card)


def test_a_window_is_priced_by_the_tiles_that_it_meets():
    ids = torch.zeros(1, 4096, dtype=torch.long)
    plan = autopar.plan(stock("gpt_oss"), 1, example_kwargs={"input_ids": ids, "labels": ids}, hardware="h100")
    sliding, full = (node.flops for node in nodes_of(plan) if node.name.endswith(":attention"))
    assert sliding / full == pytest.approx((6 + 128) / 2048) and not has_scores(plan, 4096)


class Block(nn.Module):
    """As tutorials write it, with a buffer for a mask."""

    def __init__(self):
        super().__init__()
        self.qkv, self.other = nn.Linear(8, 24), nn.MultiheadAttention(8, 2, batch_first=True)
        self.register_buffer("allowed", torch.ones(1, 1, 40, 40).tril())

    def forward(self, x):
        q, k, v = (part.view(2, S, 2, 4).transpose(1, 2) for part in self.qkv(x).split(8, 2))
        scores = (q.float() @ k.float().transpose(-2, -1)) * (1.0 / math.sqrt(k.size(-1)))
        weights = F.softmax(scores.masked_fill(self.allowed[:, :, :S, :S] == 0, float("-inf")), dim=-1)
        x = x + (weights.to(v.dtype) @ v).transpose(1, 2).contiguous().view(2, S, 8)
        return x + self.other(x, x, x)[0]


@pytest.mark.parametrize("autocast", [False, True])
def test_repeated_blocks_and_torchs_own_layer(autocast):
    compiled, plain = pair(nn.Sequential(*(Block() for _ in range(1 if autocast else 4))))
    x = torch.randn(2, S, 8)
    for model in (compiled, plain):
        with torch.autocast("cpu", enabled=autocast):
            model(x).square().mean().backward()
    assert_same_state(compiled, plain, 3e-2 if autocast else None)
    assert operators(compiled.plan) == {USUAL, GENERAL}
    assert not any("softmax" in node.name for node in nodes_of(compiled.plan))


def test_a_token_with_sinks_reads_only_the_slots_in_use():
    compiled, plain = pair(stock("gpt_oss").eval())
    settings = {"max_new_tokens": 3, "use_cache": True, "return_dict_in_generate": True, "output_logits": True}
    prompts = {name: x for name, x in left_padded().items() if name != "labels"} | {"eos_token_id": None}
    with mock.patch.object(sdpa, "forward", side_effect=sdpa.forward) as kernel:
        found, wanted = (model.generate(**prompts, **settings).logits for model in (compiled, plain))
    torch.testing.assert_close(found, wanted)
    assert [call.args[1].size(2) for call in kernel.call_args_list[-2:]] == [S + 1, S + 2]
