"""A batch with much padding runs on its live tokens alone, with the plain model's results."""

import contextlib
import copy
import math
from collections import Counter
from unittest import mock

import pytest
import torch
import transformers as hf

import autopar
from autopar.ops import mirrors
from autopar.runtime.feeding import Feeder
from autopar.runtime.jit import compact
from tests.models import Lambda, llama
from tests.parity import SLOW_CHIPS, assert_same_state, assert_same_step, pair
from tests.passes.test_dead_tokens import SOME_TOKENS, at_any_size, encoded, written
from tests.passes.test_live_tokens import Multiplications, bert, on_cards, padded


@contextlib.contextmanager
def compacting():
    """Gives a list of the programs that run: each compact one, and None for any other."""
    ran, run = [], Feeder.run

    def noting(feeder, variant, *args):
        ran.append(variant.program if operators(variant.program)["live_first"] else None)
        return run(feeder, variant, *args)

    at_any_cost = mock.patch.multiple(compact, STEP=1, MIN_STEPS=1, MAX_LOSS=math.inf)
    with at_any_size(), at_any_cost, mock.patch.object(Feeder, "run", noting):
        yield ran


def operators(program):
    return Counter(node.call.name for node in program.schedule.graph.nodes if node.call)


def with_mask(mask):
    ids = torch.randint(3, 50, mask.shape)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask | (ids < 12), -100)}


def of_lengths(*lengths):
    return with_mask(torch.arange(max(lengths)) < torch.tensor(lengths)[:, None])


def lopsided():
    """Padded on either side; with holes and an empty row; a little padded; and not at all."""
    holes = (torch.rand(4, 24) < 0.5) & torch.tensor([[True], [False], [True], [True]])
    holes[:, 0] = holes.any(1)
    return [padded(), padded(left=True), with_mask(holes), of_lengths(24, 20, 12, 18), of_lengths(24, 24, 24, 24)]


def steps(model, batches, **options):
    with compacting() as ran:
        compiled, plain = pair(model, **options)
        for batch in batches:
            assert_same_step(compiled, plain, **batch)
    return ran


def mixtral():
    sizes = {"vocab_size": 53, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
    return hf.MixtralForCausalLM(hf.MixtralConfig(**sizes, num_attention_heads=2, num_key_value_heads=1))


@pytest.mark.parametrize("build", [lambda: llama(num_hidden_layers=1), bert, mixtral], ids=["llama", "bert", "mixtral"])
def test_every_layer_runs_on_the_live_tokens(build):
    first, second, third, fuller, dense = steps(build(), lopsided())
    assert first is second is third
    assert None not in (first, fuller)
    assert dense is None
    blocks = (node for node in first.schedule.graph.nodes if node.call and ".layer" in node.module)
    assert not [node.name for node in blocks if node.call.name == "gather" and "restored" not in node.name]
    assert sum("restored" in node.name for node in first.schedule.graph.nodes if node.call) <= 2


@pytest.mark.parametrize("read", ["each row's own last", "a mean", "shifted", "the first and a sum"])
def test_tokens_are_restored_where_the_proof_ends(read):
    with compacting() as ran:
        encoded(SOME_TOKENS[read])
    assert all(ran)


def test_attention_with_a_fill_gets_its_rows_back():
    with compacting() as ran:
        encoded(SOME_TOKENS["the first and a sum"], written(-1e35, is_causal=True))
    assert ran[-1]


def test_dropout_drops_what_it_would_among_all_tokens():
    sizes = {"vocab_size": 53, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    model = hf.BertForSequenceClassification(hf.BertConfig(**sizes, num_attention_heads=2)).double()
    batch, models = padded(left=True) | {"labels": torch.tensor([0, 1, 1, 0])}, []
    with compacting() as ran:
        for least in (1, 2**30):
            with mock.patch.object(compact, "MIN_STEPS", least):
                torch.manual_seed(0)
                models.append(pair(copy.deepcopy(model))[0])
                models[-1](**batch)
                torch.manual_seed(1)
                models[-1](**batch).loss.backward()
    assert_same_state(*models)
    assert operators(ran[1])["uniform_at"]
    assert ran[-1] is None


def test_one_program_serves_all_lengths_and_counts():
    ran = steps(llama(num_hidden_layers=1), [padded(24), padded(37), of_lengths(31, 2, 9, 4), of_lengths(8, 33, 5, 9)])
    assert ran[1] is ran[2] is ran[3] is not None


def test_fewer_tokens_get_a_plan_that_recomputes_less():
    model, batch = llama(num_hidden_layers=2), of_lengths(64, 9, 30, 5)
    cap = int(
        0.8
        * autopar.plan(
            model, 1, example_kwargs=batch, hardware=SLOW_CHIPS, backend="eager", optimizer="sgd"
        ).peak_memory
    )
    with compacting() as ran:
        compiled, plain = pair(model, memory=cap, microbatches=1)
        assert_same_step(compiled, plain, **batch)
    whole, fewer = (sum(len(region.recompute) for region in plan.regions) for plan in (compiled.plan, ran[0].plan))
    assert fewer < whole
    assert ran[0].plan.peak_memory <= cap


def on_ranks(is_on_host=False, **options):
    """For each step whether it is compact; and of the last, the transfers to the host and the share of the work."""
    batches = [of_lengths(24, 24, 24, 24), of_lengths(13, 11, 24, 3), of_lengths(24, 5, 9, 17)]
    with (
        on_cards("runs"),
        compacting() as ran,
        mock.patch("autopar.runtime.lookahead.is_remote", lambda _: not is_on_host),
    ):
        compiled, plain = pair(llama(num_hidden_layers=2), recompute="none", **options)
        for batch in batches:
            batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
            assert_same_step(compiled, plain, **batch)
        with Multiplications() as work, mock.patch.object(mirrors, "fetched", wraps=mirrors.fetched) as transfers:
            compiled(**batch).loss.backward()
    weights = sum(x.weight.numel() for x in plain.modules() if isinstance(x, torch.nn.Linear))
    return list(map(bool, ran[:3])), transfers.call_count, work.count / (3 * weights * 55)


@pytest.mark.parametrize(("is_on_host", "options"), [(False, {"backend": "inductor"}), (True, {"microbatches": 2})])
def test_a_gpu_waits_once_or_not_at_all(is_on_host, options):
    ran, transfers, work = on_ranks(is_on_host, **options)
    assert ran == [False, True, True]
    assert transfers == (0 if is_on_host else 1)
    assert 0.85 < work <= 1.15


@pytest.mark.parametrize("options", [{"strategy": "fsdp"}, {"strategy": "tp"}, {"stages": 2, "microbatches": 2}])
def test_two_gpus_share_the_live_tokens(two, options):
    ran, transfers, work = zip(*two.run(on_ranks, **options), strict=True)
    assert ran == ([False, True, True],) * 2
    assert transfers == (1, 1)
    assert 0.85 < sum(work) <= 1.15


def looks_at_dense_batches():
    """The steps at which the host waits, and those that are compact. From the 15th on, most labels are missing."""
    with on_cards("runs"), compacting() as ran, mock.patch("autopar.runtime.lookahead.is_remote", lambda _: True):
        (compiled, plain), waits = pair(llama(num_hidden_layers=1, max_position_embeddings=64), strategy="ddp"), []
        for step in range(18):
            ids = torch.randint(3, 50, (4, 64))
            labels = (
                ids.masked_fill(torch.arange(64) > torch.tensor([[40], [30], [9], [5]]), -100) if step > 13 else ids
            )
            with mock.patch.object(mirrors, "fetched", wraps=mirrors.fetched) as transfers:
                assert_same_step(compiled, plain, input_ids=ids, labels=labels)
            waits += [step] * transfers.call_count
    return waits, [step for step, program in enumerate(ran) if program]


def test_after_some_dense_batches_a_gpu_is_seldom_waited_for(two):
    assert two.run(looks_at_dense_batches) == [([0, 1, 2, 3, 16, 17], [16, 17])] * 2


def under_ddp():
    """One rank's batch is full, and the other's mostly padding."""
    batch = of_lengths(24, 24, 24, 24) if torch.distributed.get_rank() else of_lengths(24, 5, 9, 3)
    torch.manual_seed(0)
    model = llama(num_hidden_layers=1)
    plain = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(model))
    with compacting() as ran:
        compiled = autopar.DistributedDataParallel(model, backend="eager", strategy="fsdp", outputs="auto")
        assert_same_step(compiled, plain, **batch)
    return bool(ran[0])


def test_under_ddp_each_rank_compacts_by_itself(two):
    assert two.run(under_ddp) == [True, False]


def with_own_rows(mixes):
    """If the model `mixes` the ranks' masks, no rank can count its live tokens alone."""

    def forward(m, input_ids, attention_mask, labels):
        mask = attention_mask.roll(2, 0) if mixes else attention_mask
        return {"loss": m.inner(input_ids, mask, labels=labels.masked_fill(mask == 0, -100)).loss}

    rank = torch.distributed.get_rank()
    with on_cards("runs"), compacting() as ran, mock.patch("autopar.runtime.lookahead.is_remote", lambda _: False):
        model = Lambda(forward, inner=llama(num_hidden_layers=1))
        compiled, plain = pair(model, batch="local", strategy="fsdp", hardware="h100")
        for batch in (of_lengths(24, 3, 11, 15), of_lengths(2, 6, 24, 24)):
            batch["labels"] = batch["input_ids"]
            with mock.patch.object(mirrors, "fetched", wraps=mirrors.fetched) as transfers:
                compiled(**{name: x.chunk(2)[rank] for name, x in batch.items()})["loss"].backward()
            plain(**batch)["loss"].backward()
            assert_same_state(compiled, plain)
    return list(map(bool, ran)), transfers.call_count


@pytest.mark.parametrize(("mixes", "wanted"), [(False, ([True, False], 0)), (True, ([False, False], 1))])
def test_a_rank_with_its_own_rows_counts_them_itself(two, mixes, wanted):
    assert two.run(with_own_rows, mixes) == [wanted] * 2
