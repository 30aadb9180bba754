import accelerate
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn
from torch.distributed.algorithms import Join

import autopar
from tests.ddp_twins import own_rows
from tests.frameworks import OPTIONS, assert_same_weights, fresh_ranks, weights
from tests.models import VOCAB, one_layer

on_two = pytest.fixture(scope="module")(fresh_ranks)


def run(folder, options, resume=None):
    """Each rank has a length of its own, and reads the logits beside its share of the loss."""
    ours = autopar.huggingface.Accelerator
    accelerator = ours(cpu=True, options=options) if options else accelerate.Accelerator(cpu=True)
    model = one_layer()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)
    model, optimizer = accelerator.prepare(model, optimizer)
    batches = torch.randint(VOCAB, (3, 2, 2, 9))[:, accelerator.process_index, :, : 9 - 2 * accelerator.process_index]
    if resume:
        accelerator.load_state(resume)
    for step, ids in list(enumerate(batches))[2 * bool(resume) :]:
        args, kwargs = ((), {"input_ids": ids, "labels": ids}) if step else ((ids, *[None] * 4, ids), {})
        outputs = model(*args, **kwargs, use_cache=False, num_items_in_batch=torch.tensor(28))
        accelerator.backward(outputs.logits[:, -1].logsumexp(-1).mean() + outputs.loss)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step == 1 and accelerator.is_main_process:
            accelerator.save_state(f"{folder}/state")
    with torch.no_grad():
        logits = accelerator.gather(model.eval()(input_ids=ids, use_cache=False).logits[:, 0].contiguous())
    model = accelerator.unwrap_model(model)
    model.save_pretrained(
        folder, is_main_process=accelerator.is_main_process, state_dict=accelerator.get_state_dict(model)
    )
    accelerator.wait_for_everyone()
    return weights(model) | {"logits": logits.tolist()}


@pytest.mark.parametrize("options", [OPTIONS, OPTIONS | {"batch": "local"}], ids=["own calls", "joined rows"])
def test_it_trains_as_under_ddp_saves_on_one_rank_and_resumes(on_two, options, tmp_path):
    wanted = on_two(run, tmp_path / "ddp", None)
    assert_same_weights(on_two(run, tmp_path / "ours", options), wanted)
    assert_same_weights(on_two(run, tmp_path / "resumed", options, tmp_path / "ours/state"), wanted)
    assert_same_weights(on_two(run, tmp_path / "ddp-resumed", None, tmp_path / "ours/state"), wanted)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours").state_dict()
    torch.testing.assert_close(saved, load_file(tmp_path / "ddp/model.safetensors"), rtol=0, atol=2e-5)


def wrapped_and_unwrapped(is_ours):
    """Only a call of the prepared model broadcasts buffers, so the ranks' statistics differ until then."""
    ours = autopar.huggingface.Accelerator
    accelerator = ours(cpu=True, options=OPTIONS) if is_ours else accelerate.Accelerator(cpu=True)
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 2))
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))

    def train(steps):
        for step in range(steps):
            accelerator.backward(model.train()(own_rows(step)).square().mean())
            optimizer.step(), optimizer.zero_grad()

    train(1)
    with torch.no_grad():
        found = [accelerator.gather(x.eval()(own_rows())).tolist() for x in (accelerator.unwrap_model(model), model)]
    with Join([model]):
        train(1 + accelerator.process_index)
    return [found, weights(model.module)]


def test_the_prepared_model_and_the_unwrapped_one_are_ddp_and_its_module(on_two):
    assert_same_weights(on_two(wrapped_and_unwrapped, True), on_two(wrapped_and_unwrapped, False))
