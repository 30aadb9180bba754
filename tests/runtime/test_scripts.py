"""What scripts do to a model besides calling it gives the plain model's result."""

import copy
import functools

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from torch import nn, optim

import autopar
from tests.models import VOCAB, Stack, llama, one_layer, text
from tests.parity import assert_same_state, assert_same_step, pair, whole

X = torch.linspace(-2, 2, 48).view(6, 8).sin()


def same_weights(compiled, plain):
    torch.testing.assert_close({n: whole(p) for n, p in compiled.named_parameters()}, dict(plain.named_parameters()))


def by_hand(model):
    for p in model.parameters():
        p.data = p.data - 0.1 * p.grad


def swap_in_an_average(model):
    for p in model.parameters():
        backup, p.data = p.data, p.data * 0.5
        p.data = backup + p.data


def new_head(model):
    model.blocks[1].down = nn.Linear(16, 8)
    model.blocks.append(nn.Linear(8, 3))


def plain_gradients(model):
    for p in model.parameters():
        p.grad = torch.randn(p.shape)
    optim.AdamW(model.parameters(), lr=0.1).step()


def penalty(model):
    (model(X).square().mean() + sum(p.abs().sum() for p in model.parameters()) * 0.01).backward()


def replace_forward(model):
    layer = model.blocks[0].up
    layer.forward = lambda x, inner=layer.forward: inner(x) * 2


def copy_into_a_plain_model(model):
    other = Stack()
    for ours, theirs in zip(model.parameters(), other.parameters(), strict=True):
        if hasattr(ours, "full_tensor"):
            with pytest.raises(autopar.UsageError, match="full_tensor"):
                theirs.data = ours.data.clone()
        theirs.data.lerp_(ours.data, 0.5)
    model.load_state_dict(other.state_dict())


def stepping(kind, **settings):
    def change(model):
        optimizer = kind(model.parameters(), lr=0.01, **settings)
        for _ in range(2):
            optimizer.step(lambda: (optimizer.zero_grad(), (loss := model(X).square().mean()).backward(), loss)[2])
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))

    return change


CHANGES = {
    "sgd by hand": by_hand,
    "an average": swap_in_an_average,
    "init": lambda model: model.apply(lambda m: hasattr(m, "reset_parameters") and m.reset_parameters()),
    "a plain state_dict": lambda model: model.load_state_dict(Stack().state_dict()),
    "a vector": lambda m: nn.utils.vector_to_parameters(
        nn.utils.parameters_to_vector(m.parameters()) / 2, m.parameters()
    ),
    "a new head": new_head,
    "plain gradients": plain_gradients,
    "a penalty": penalty,
    "a submodule": lambda model: model.blocks[0](X).square().mean().backward(),
    "another forward": replace_forward,
    "a plain model": copy_into_a_plain_model,
    "clipping": lambda model: (
        nn.utils.clip_grad_value_(model.parameters(), 0.02),
        nn.utils.clip_grad_norm_(model.parameters(), 0.01),
    ),
    "there and back": lambda model: model.double().float().to("cpu"),
    "momentum": stepping(optim.SGD, momentum=0.9),
    "fused SGD": stepping(optim.SGD, momentum=0.9, fused=True),
    "Adagrad": stepping(optim.Adagrad),
    "a subclass": stepping(type("Mine", (optim.RMSprop,), {}), foreach=True, eps=1e-3),
    "Adafactor": stepping(optim.Adafactor),
    "L-BFGS": stepping(optim.LBFGS, max_iter=2),
}


def changes(name):
    compiled, plain = pair(Stack(), strategy="fsdp")
    assert_same_step(compiled, plain, X)
    for model in (compiled, plain):
        torch.manual_seed(1)
        CHANGES[name](model)
    same_weights(compiled, plain)
    assert_same_step(compiled, plain, X)
    assert all(p.to_local().numel() < p.numel() for p in compiled.parameters())


@pytest.mark.parametrize("name", CHANGES)
def test_a_change(two, name):
    two.run(changes, name)


def own_rows():
    compiled, plain = pair(Stack(), strategy="fsdp", batch="local")
    rows, weight = X.chunk(2)[dist.get_rank()], compiled.blocks[0].up.weight
    (compiled(rows).square().mean() + compiled.blocks[1](rows).mean() + weight.norm() * rows.sum()).backward()
    (plain(X).square().mean() + plain.blocks[1](X).mean() + plain.blocks[0].up.weight.norm() * X.sum() / 2).backward()
    assert_same_state(compiled, plain)


def test_with_own_rows_gradients_from_outside_the_graph_are_averaged_too(two):
    two.run(own_rows)


def copies():
    compiled, plain = pair(Stack(), strategy="fsdp")
    early, state = copy.deepcopy(compiled), compiled.state_dict()
    assert_same_step(torch.compile(compiled, backend="aot_eager"), torch.compile(plain, backend="eager"), X)
    late = [copy.deepcopy(compiled) for _ in range(1 + dist.get_rank())][0]  # it takes no other rank
    reference = copy.deepcopy(plain)
    for model in (compiled, plain):
        optim.SGD(model.parameters(), lr=1).step()
    torch.testing.assert_close({name: whole(x) for name, x in state.items()}, plain.state_dict())
    for twin in (early, late):
        reference.zero_grad()
        assert_same_step(twin, reference, X)


def test_copies_are_independent_and_a_state_dict_is_not(two):
    two.run(copies)


def pretrained(folder):
    compiled, plain = pair(llama(num_hidden_layers=1, tie_word_embeddings=True), strategy="fsdp")
    assert_same_step(compiled, plain, **text())
    for model in (compiled, plain):
        torch.manual_seed(1)
        model.zero_grad()
        model.resize_token_embeddings(VOCAB + 4, mean_resizing=False)
    assert_same_step(compiled, plain, **text())
    compiled.save_pretrained(folder)
    torch.testing.assert_close(
        transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict(), plain.state_dict()
    )
    stored = safetensors.torch.load(safetensors.torch.save(compiled.model.state_dict()))
    torch.testing.assert_close(stored, plain.model.state_dict())
    with pytest.raises(autopar.UsageError, match="DistributedDataParallel"):
        nn.parallel.DistributedDataParallel(nn.Sequential(compiled))


def test_resizing_and_saving_a_pretrained_model(two, tmp_path):
    two.run(pretrained, tmp_path)


def quantized(path):
    state = one_layer().state_dict()
    state |= {"lm_head.weight": state["lm_head.weight"].to(torch.int8), "lm_head.SCB": torch.ones(())}
    safetensors.torch.save_file(state, path)
    with torch.device("meta"):
        model = one_layer()
    return functools.partial(autopar.compile, model, weights=path)


def test_weights_in_an_unknown_format_are_refused(tmp_path):
    with pytest.raises(autopar.UsageError, match="lm_head.weight is quantized"):
        quantized(tmp_path / "model.safetensors")()
