"""Tokens that cannot reach the loss are left out of matmuls, but only where nothing changes by that."""

import contextlib
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from autopar.codegen.backend import live
from autopar.ops import mirrors, tiles
from autopar.passes.dead_tokens import matmuls
from tests.cards import as_on_a_gpu, winning
from tests.models import Lambda, llama
from tests.parity import assert_same_state, assert_same_step, loss_of, pair


class Multiplications(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
        if op.overloadpacket.__name__ in ("mm", "addmm", "addmm_"):
            a, b = args[:2] if op.overloadpacket.__name__ == "mm" else args[1:3]
            self.count += a.numel() * b.size(1)
        return op(*args, **kwargs or {})


def padded(length=24, left=False):
    ids, mask = torch.randint(3, 50, (4, length)), torch.arange(length) < torch.tensor([[length], [6], [13], [3]])
    mask = mask.flip(1) if left else mask
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask | (ids < 12), -100)}


def skipping(model, *batches, **options):
    """How many matmuls are of each kind, after steps that are compared with the plain model's."""
    with mock.patch.object(matmuls, "MIN_WEIGHT", 1), mock.patch.object(live, "CALL", 2):
        compiled, plain = pair(model, **options)
        for batch in batches:
            assert_same_step(compiled, plain, **batch)
        with Multiplications() as ours:
            loss_of(compiled(**batch)).backward()
    with Multiplications() as theirs:
        loss_of(plain(**batch)).backward()
    calls = (node.call for node in compiled._autopar_runner.program.schedule.graph.nodes if node.call)
    return Counter(call.name for call in calls if "mm" in call.name or "outer" in call.name), ours, theirs


def gemma():
    """It has a sliding window, soft-capped logits, and norms of its own."""
    sizes = {"vocab_size": 53, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "head_dim": 8}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "sliding_window": 4}
    return hf.Gemma3ForCausalLM(hf.Gemma3TextConfig(**sizes, final_logit_softcapping=3.0, sliding_window_pattern=2))


def gpt2():
    return hf.GPT2LMHeadModel(
        hf.GPT2Config(vocab_size=53, n_embd=16, n_layer=1, n_head=2, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    )


def bert():
    sizes = {"vocab_size": 53, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return hf.BertForMaskedLM(hf.BertConfig(**sizes, hidden_dropout_prob=0, attention_probs_dropout_prob=0))


MODELS = {"llama": lambda: llama(num_hidden_layers=2), "gemma": gemma, "gpt2": gpt2, "bert": bert}


@pytest.mark.parametrize(
    ("name", "left"), [("llama", False), ("llama", True), ("gemma", False), ("gpt2", False), ("bert", False)]
)
def test_padding_is_left_out_of_every_layer(name, left):
    kinds, ours, theirs = skipping(MODELS[name](), padded(left=left), recompute="none")
    assert kinds.keys() - {"bmm"} == {"live_mm", "live_outer"}
    assert 0 < ours.count < 0.7 * theirs.count


@pytest.mark.parametrize("has_mask", [False, True])
def test_a_masked_language_model_runs_the_end_of_its_last_layer_on_the_labelled_tokens(has_mask):
    batch = padded()
    batch["labels"][:, 1::2] = batch["labels"][:, 2::4] = -100
    if not has_mask:
        del batch["attention_mask"]
    _, ours, theirs = skipping(bert(), batch, recompute="none")
    assert 0 < ours.count < 1.3 * theirs.count * (batch["labels"] != -100).float().mean()


def sharded(strategy, lengths):
    return skipping(llama(num_hidden_layers=1), *map(padded, lengths), strategy=strategy)[0]["live_outer"]


@pytest.mark.parametrize(("strategy", "lengths"), [("fsdp", (24, 17, 30)), ("tp", (24,))])
def test_it_works_sharded_and_at_any_length(two, strategy, lengths):
    assert two.run(sharded, strategy, lengths) == [8, 8]


@contextlib.contextmanager
def on_cards(way, record=None):
    """Without Triton's kernels, which are slow to interpret."""
    with (
        as_on_a_gpu(kernels_win=False, record=record),
        winning(way),
        mock.patch.object(tiles, "takes", return_value=False),
        mock.patch.object(matmuls, "MIN_WEIGHT", 1),
    ):
        yield


def on_a_gpu(way, is_on_host=False, lengths=(24,), sizes=None, **options):
    """The transfers to the host in a step, and its multiplications over those that the live tokens need."""
    with on_cards(way), mock.patch("autopar.runtime.lookahead.is_remote", lambda _: not is_on_host):
        compiled, plain = pair(llama(num_hidden_layers=1, **sizes or {}), **options)
        for batch in map(padded, lengths):
            batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
            for model in (compiled, plain):
                model(**batch).loss.backward()
            assert_same_state(compiled, plain, 0.05 if "precision" in options else None)
        with Multiplications() as ours, mock.patch.object(mirrors, "fetched", wraps=mirrors.fetched) as transfers:
            compiled(**batch).loss.backward()
    weights = sum(x.weight.numel() for x in plain.modules() if isinstance(x, nn.Linear))
    return transfers.call_count, ours.count / (3 * weights * int(batch["attention_mask"].sum()))


@pytest.mark.parametrize(
    ("way", "is_on_host", "options"),
    [
        ("gathered", True, {"lengths": (24, 17)}),
        ("runs", True, {"microbatches": 2}),
        ("gathered", False, {"backend": "inductor", "precision": "bf16", "sizes": {"vocab_size": 1027}}),
    ],
)
def test_a_gpu_leaves_padding_out_for_one_wait_or_none(way, is_on_host, options):
    transfers, work = on_a_gpu(way, is_on_host, recompute="none", **options)
    assert transfers == (0 if is_on_host else 1)
    assert 0.85 < work <= 1.15


@pytest.mark.parametrize(
    ("is_on_host", "options"), [(False, {"strategy": "fsdp"}), (True, {"stages": 2, "microbatches": 2})]
)
def test_two_gpus_leave_padding_out(two, is_on_host, options):
    transfers, work = zip(*two.run(on_a_gpu, "runs", is_on_host, recompute="none", **options), strict=True)
    assert set(transfers) == {0 if is_on_host else 1}
    assert 0.85 < sum(work) <= 1.15


def test_a_cuda_graph_serves_other_padding_than_it_was_recorded_with():
    """The stand-in repeats the run with the same tensors, and fails if that reads the flags."""
    replays = []

    def record(run):
        def replay():
            with mock.patch.object(live, "Tokens", side_effect=AssertionError):
                replays.append([old.copy_(new) for old, new in zip(results, run(), strict=True)])

        return replay, (results := run())

    with on_cards("a CUDA graph", record):
        compiled, plain = pair(llama(num_hidden_layers=1), backend="inductor", hardware="h100")
        for step in range(6):
            assert_same_step(compiled, plain, **padded(left=step % 2))
    assert replays


def classified(between):
    def forward(m, x, labels):
        return F.cross_entropy(m.head(between(m.first(x))).flatten(0, 1), labels.flatten())

    return Lambda(forward, first=nn.Linear(8, 8), head=nn.Linear(8, 20)).double()


@pytest.mark.parametrize("mixed", [lambda h: h + h.mean(1, keepdim=True), lambda h: h.roll(1, 1), lambda h: h])
def test_the_head_skips_unlabelled_tokens_whatever_comes_before(mixed):
    batch = {"x": torch.randn(4, 24, 8).double(), "labels": padded()["labels"].clamp(max=19)}
    kinds = skipping(classified(mixed), batch)[0]
    assert (kinds["live_mm"], kinds["live_outer"]) == (2, 1)


@pytest.mark.parametrize(
    "loss",
    [
        lambda logits, y: F.cross_entropy(logits, y) + logits.logsumexp(-1).square().mean(),
        lambda logits, y: F.cross_entropy(logits / logits.norm(dim=-1, keepdim=True), y),
        lambda logits, y: F.cross_entropy(logits.flip(0), y),
        lambda logits, y: F.cross_entropy(logits.view(4, 24, 20).transpose(0, 1).flatten(0, 1), y),
        lambda logits, y: (F.cross_entropy(logits, y), logits),
    ],
)
def test_nothing_is_left_out_if_it_could_matter(loss):
    model = Lambda(lambda m, x, y: loss(m.head(x), y), head=nn.Linear(8, 20)).double()
    batch = {"x": torch.randn(96, 8).double(), "y": padded()["labels"].clamp(max=19).flatten()}
    assert not skipping(model, batch)[0]["live_mm"]


@pytest.mark.parametrize("pattern", ["none", "all", "runs", "scattered"])
@pytest.mark.parametrize("scratch", [0, 2**12, 2**20])
def test_the_kernels_give_the_live_tokens_results(pattern, scratch):
    index = torch.arange(400)
    flags = {"none": index < 0, "all": index >= 0, "runs": index % 200 > 120, "scattered": index % 7 == 0}[pattern]
    a, b, bias, grad = torch.randn(400, 6), torch.randn(6, 5), torch.randn(5), torch.randn(400, 5) * flags[:, None]
    tokens = live.live_tokens(flags)
    torch.testing.assert_close(live.live_mm(bias, a, b, tokens, scratch, None)[flags], (a @ b + bias)[flags])
    torch.testing.assert_close(live.live_mm(None, grad, b.T, tokens, scratch, None), grad @ b.T)
    torch.testing.assert_close(live.live_outer(a.T, grad, tokens, scratch, None), a.T @ grad)
    torch.testing.assert_close(live.add_live_outer(b.clone(), a.T, grad, tokens, scratch, None), b + a.T @ grad)
