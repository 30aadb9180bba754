"""A script that was written for one device, and that each rank runs."""

import copy
import io
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn, optim

import autopar
from tests.parity import SLOW_CHIPS, assert_same_state, pair, whole

X = torch.linspace(-2, 2, 48).view(6, 8).sin()


def decorated(method):
    return lambda self, *args: method(self, *args)


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)

    def encode(self, x):
        return self.up(x).tanh()

    @decorated
    def decode(self, batch):
        return [self.down(z) for z in batch["codes"]]

    def forward(self, x):
        return self.down(self.encode(x))

    def sample(self, x):
        return self.up(self(self(x)))

    @torch.no_grad()
    def denoised(self, x):
        for _ in range(50):
            x = self.down(self.up(x).tanh())
        return x

    def scaled(self, x):
        return 2 * x

    def seeded(self, x):
        torch.manual_seed(3)
        return self.up(x) + torch.randn(16)


def is_sharded(x):
    return x.to_local().numel() < x.numel()


def assert_same_weights(compiled, plain):
    torch.testing.assert_close({n: whole(p) for n, p in compiled.named_parameters()}, dict(plain.named_parameters()))


def assert_same_use(compiled, plain, use):
    losses = [use(model).square().mean() for model in (compiled, plain)]
    torch.testing.assert_close(*losses)
    for loss in losses:
        loss.backward()
    assert_same_state(compiled, plain)


def no_seed():
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(dist.get_rank())
    model = autopar.compile(Autoencoder(), backend="eager", hardware=SLOW_CHIPS)
    for x in torch.utils.data.DataLoader(X, 2, shuffle=True):
        (loss := model(x + torch.randn(8) + random.random() + np.random.rand()).sum()).backward()
    return loss.item()


def test_without_a_seed(two):
    assert len(set(two.run(no_seed))) == 1


def methods():
    compiled, plain = pair(Autoencoder(), strategy="fsdp", memory="1GiB")
    if dist.get_rank() == 0:
        assert torch.equal(compiled.scaled(X), 2 * X)
    torch.testing.assert_close(compiled.denoised(X), plain.denoised(X))
    assert compiled.plan is None
    assert_same_use(compiled, plain, lambda model: model.encode(X))
    assert compiled.plan.options.memory == 2**30 and is_sharded(compiled.up.weight)
    assert_same_use(compiled, plain, lambda model: model.decode({"codes": [model.encode(X)]})[0])
    assert list(compiled.plan.inputs) != ["x"]
    assert_same_use(compiled, plain, lambda model: model.seeded(X))
    assert_same_use(compiled, plain, lambda model: model.sample(X))


def test_methods_that_bypass_forward_get_plans(two):
    two.run(methods)


def method_then_forward(**options):
    """The first plan has no cause to shard `down`, and its backward pass comes after the second plan."""
    compiled, plain = pair(Autoencoder(), **options)
    alone, _ = pair(Autoencoder(), **options)
    alone(X)
    for _ in range(2):
        assert_same_use(compiled, plain, lambda model: model.encode(X[:2]).sum() + model(X))
        for model in (compiled, plain):
            optim.SGD(model.parameters(), 0.01).step()
    assert compiled.plan.parameters == alone.plan.parameters


def test_forward_is_planned_as_if_no_method_had_come_before(two):
    two.run(method_then_forward)
    two.run(method_then_forward, microbatches=2)


def test_a_method_keeps_to_the_cap():
    with pytest.raises(autopar.InfeasibleError):
        autopar.compile(Autoencoder(), memory=100, backend="eager").encode(X)


def averages():
    compiled, plain = pair(Autoencoder(), strategy="fsdp")
    copies = [copy.deepcopy(model).requires_grad_(False) for model in (compiled, plain)]
    shadows = [p.detach().clone() for p in compiled.parameters()]
    own = copy.deepcopy(compiled) if dist.get_rank() == 0 else None
    start = copy.deepcopy(plain)
    assert_same_use(compiled, plain, lambda model: model(X))
    for group in (copies[0].parameters(), shadows):
        assert [x.placements for x in group] == [p.placements for p in compiled.parameters()]
    for average, model in zip(copies, (compiled, plain), strict=True):
        optim.SGD(model.parameters(), 1.0).step()
        for mean, p in zip(average.parameters(), model.parameters(), strict=True):
            mean.lerp_(p.detach(), 0.1)
    torch.testing.assert_close(copies[0](X), copies[1](X))
    assert [x.placements for x in copies[0].parameters()] == [p.placements for p in compiled.parameters()]
    assert is_sharded(copies[0].up.weight)
    if own is not None:
        assert_same_weights(own, start)


def test_a_copy_from_before_the_first_call_is_sharded_like_its_source(two):
    two.run(averages)


def pickled():
    tied = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8))
    tied[2].weight = tied[0].weight
    compiled, plain = pair(tied, strategy="fsdp")
    assert_same_use(compiled, plain, lambda model: model(X) + X)
    torch.save(compiled, file := io.BytesIO())
    assert b"autopar" not in file.getvalue()
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert type(loaded) is nn.Sequential and loaded[2].weight is loaded[0].weight
    assert {type(p) for p in loaded.parameters()} == {nn.Parameter}
    torch.testing.assert_close(loaded.state_dict(), plain.state_dict())


def test_a_saved_model_opens_as_the_plain_one(two):
    two.run(pickled)


class Ranker(nn.Module):
    """In the second batch, row 2's gradients cancel, and row 1's is zero. SparseAdam still moves both."""

    def __init__(self):
        super().__init__()
        self.items, self.bags = nn.Embedding(12, 4, padding_idx=-1, sparse=True), nn.EmbeddingBag(12, 4, sparse=True)

    def forward(self, ids, weights):
        scores = (self.items(ids[:, 0]) - self.items(ids[:, 1])) * self.bags(ids)
        return (scores.sum(1).sigmoid() * weights).sum()


BATCHES = [
    (torch.tensor([[1, 2], [3, 11], [4, 5], [6, 3]]), torch.ones(4)),
    (torch.tensor([[2, 2], [1, 7], [8, 11], [3, 9]]), torch.tensor([1.0, 0, 1, 1])),
    (torch.tensor([[0, 9], [9, 7], [5, 0], [4, 7]]), torch.ones(4)),
]


def sparse(**options):
    for make in (lambda x: optim.SparseAdam(list(x), 0.1), lambda x: optim.SGD(x, 0.1, momentum=0.9)):
        models = pair(Ranker(), **options)
        for model in models:
            optimizer = make(model.parameters())
            for batch in BATCHES:
                optimizer.zero_grad()
                model(*batch).backward()
                optimizer.step()
        assert_same_weights(*models)
        for ours, theirs in zip(*(model.parameters() for model in models), strict=True):
            torch.testing.assert_close(whole(ours.grad), theirs.grad.to_dense())


def sparse_under_ddp():
    """Each rank has half of the rows, and the gradients are averaged."""
    plain = Ranker()
    ours = autopar.DistributedDataParallel(copy.deepcopy(plain), strategy="fsdp", backend="eager", hardware=SLOW_CHIPS)
    optimizers = [optim.SparseAdam(list(model.parameters()), 0.1) for model in (ours, plain)]
    for batch in BATCHES:
        ours(*(x.chunk(2)[dist.get_rank()] for x in batch)).backward()
        (plain(*batch) / 2).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(ours.module, plain)


def test_sparse_embeddings_under_ddp(two):
    two.run(sparse_under_ddp)


def test_sparse_embeddings_on_one_rank():
    sparse()


@pytest.mark.parametrize("strategy", ["fsdp", "auto"])
def test_sparse_embeddings(two, strategy):
    two.run(sparse, strategy=strategy)
