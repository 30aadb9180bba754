"""Sharded plans over NCCL, in a process group that the script has made with `device_id`."""

import dataclasses
import gc
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import autopar
from tests.cards import winning
from tests.gpu.twins import padded, pair, trains
from tests.huggingface.test_experts import mixtral, qwen
from tests.huggingface.test_generate_on_cards import SLOW_MEMORY
from tests.models import VOCAB, gpt2, llama
from tests.parity import SLOW_CHIPS, assert_same_state, whole

SLOW_GPUS = dataclasses.replace(SLOW_CHIPS, device="cuda")
EAGER = {"backend": "eager", "hardware": SLOW_GPUS}
STAGES = EAGER | {"stages": 2, "microbatches": 4}


def deep():
    return llama(num_hidden_layers=4)


def long_gpt2():
    return gpt2(n_positions=48)


def alike(build, options, mesh=None):
    trains(build, mesh=mesh, **options)


PLANS = {
    "measured": (llama, {"backend": "eager"}),
    "ddp": (llama, EAGER | {"strategy": "ddp"}),
    "fsdp": (llama, {"hardware": SLOW_GPUS, "strategy": "fsdp", "precision": "bf16", "tolerance": 0.05}),
    "tp": (long_gpt2, EAGER | {"strategy": "tp", "recompute": "full"}),
    "split": (llama, EAGER),
    "experts": (qwen, EAGER | {"strategy": "ep"}),
    "offload": (llama, EAGER | {"strategy": "fsdp", "offload": "all"}),
    "1f1b": (deep, STAGES | {"schedule": "1f1b"}),
    "zero-bubble": (deep, STAGES | {"schedule": "zero-bubble"}),
    "interleaved": (deep, STAGES | {"schedule": "interleaved"}),
    "one microbatch": (llama, {"hardware": SLOW_GPUS, "stages": 2, "microbatches": 1}),
}


@pytest.mark.parametrize("name", PLANS)
def test_on_two_ranks(two_gpus, name):
    two_gpus.run(alike, *PLANS[name])


def test_on_two_axes(four_gpus):
    for options in ({"strategy": "tp"}, {"stages": 2, "microbatches": 2, "strategy": "fsdp"}):
        four_gpus.run(alike, llama, EAGER | options, (2, 2))


def replaying(build):
    compiled, plain = pair(build(eos_token_id=None).eval(), strategy="tp", inference=True, hardware=SLOW_MEMORY)
    ids, settings = torch.randint(3, VOCAB, (1, 9)).cuda(), {"return_dict_in_generate": True, "output_scores": True}
    with winning("chosen experts"), mock.patch.object(torch.cuda.CUDAGraph, "replay", autospec=True) as replayed:
        replayed.side_effect = torch._C._CUDAGraph.replay
        for _ in range(3):
            replayed.reset_mock()
            scores = [model.generate(ids, max_new_tokens=9, **settings).scores for model in (compiled, plain)]
            torch.testing.assert_close(*scores, atol=1e-3, rtol=1e-3)
        assert replayed.call_count == 8
        graph = weakref.ref(replayed.call_args.args[0])
        replayed.reset_mock()
    gc.collect()
    assert graph() is None, "destroy_process_group would wait for it"


@pytest.mark.parametrize("build", [llama, mixtral])
def test_a_token_is_one_graph_with_its_collectives(two_gpus, build):
    two_gpus.run(replaying, build)


def scripted(folder):
    compiled, plain = pair(llama(eos_token_id=None), strategy="fsdp", batch="local", **EAGER)
    runs, batch = [(model, torch.optim.AdamW(model.parameters(), eps=1e-4)) for model in (compiled, plain)], padded()
    compiled(**{name: x.chunk(2)[dist.get_rank()] for name, x in batch.items()}).loss.backward()
    plain(**batch).loss.backward()
    torch.testing.assert_close(*(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1) for model, _ in runs))
    assert_same_state(compiled, plain)
    for _, optimizer in runs:
        optimizer.step()
    autopar.save_in_background(folder, *runs[0]).result()
    other = autopar.compile(llama(eos_token_id=None).cuda(), strategy="tp", **EAGER)
    autopar.load(folder, other, torch.optim.AdamW(other.parameters()))
    torch.testing.assert_close({name: whole(x) for name, x in other.state_dict().items()}, plain.state_dict())
    ids = torch.randint(3, VOCAB, (2, 9)).cuda()
    assert torch.equal(*(model.eval().generate(ids, max_new_tokens=6) for model in (other, plain)))


def test_own_rows_clipping_saving_loading_and_generating(two_gpus, tmp_path):
    two_gpus.run(scripted, tmp_path)
