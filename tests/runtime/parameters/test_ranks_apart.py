"""What ranks do each by itself to parameters gives a plain model's result, or an error on all of them."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

import autopar
from tests.parity import assert_same_step, pair


def stepped(strategy):
    compiled, plain = pair(nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6)), strategy=strategy)
    assert_same_step(compiled, plain, x := torch.randn(4, 6))
    return compiled, plain, x


def by_rows(model):
    for p in model.parameters():
        own = slice(3 * dist.get_rank(), 3 * dist.get_rank() + 3)
        dist.all_gather_into_tensor(p, p[own].sub_(0.1 * p.grad[own]).clone())


def by_parameter(model):
    for index, p in enumerate(model.parameters()):
        if index % 2 == dist.get_rank():
            p.sub_(0.1 * p.grad)
        dist.broadcast(p, index % 2)


def by_torchs_zero(model):
    ZeroRedundancyOptimizer(list(model.parameters()), torch.optim.SGD, lr=0.1).step()


def as_muon_does(model):
    weights = [model[0].weight, model[2].weight]
    own = weights[dist.get_rank()]
    own.sub_(own.grad @ torch.eye(6))
    dist.all_gather(weights, own)


def averaging(model):
    model[0].weight.add_(torch.full((6, 6), float(dist.get_rank())))
    dist.all_reduce(model[0].weight)


def summing_rows(model):
    buffer = torch.zeros_like(model[0].weight)
    buffer[dist.get_rank()] = 1
    dist.all_reduce(buffer)


def on_one_rank(model):
    if dist.get_rank() == 0:
        model[0].weight.data.mul_(2)


def gradient_on_one_rank(model):
    model[0].weight.grad.mul_(1 + dist.get_rank())
    torch.optim.SGD(model.parameters(), 0.1).step()


def sharing_out():
    right = {"ddp": (by_rows, by_parameter, as_muon_does, by_torchs_zero)}
    right["fsdp"] = right["ddp"][:-1]
    never = (averaging, summing_rows, on_one_rank, gradient_on_one_rank)
    for strategy, updates in right.items():
        compiled, plain, x = stepped(strategy)
        for update in updates:
            with torch.no_grad():
                update(compiled), update(plain)
            assert_same_step(compiled, plain, x)
        for update in (each for each in (*right["ddp"], *never) if each not in updates):
            with pytest.raises(autopar.UsageError, match="ranks"):
                torch.no_grad()(update)(compiled)
                compiled(x)
            compiled.load_state_dict(plain.state_dict())
            compiled.zero_grad(), plain.zero_grad()
            assert_same_step(compiled, plain, x)


def test_an_update_that_the_ranks_share_out_is_right_or_refused(two):
    two.run(sharing_out)
