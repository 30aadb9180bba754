"""A fault on one rank is one clear error on every rank, after which the ranks are still in step."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import autopar
from tests.models import Lambda, Stack


def compiled(model=None, mesh=None, **options):
    return autopar.compile(model or Stack(), mesh, **{"backend": "eager"} | options)


def after_a_good_step():
    model = compiled()
    model(torch.ones(4, 8))
    return model


FAULTS = {
    "different batches": lambda rank: after_a_good_step()(torch.full((4, 8), float(rank))),
    "rank 1 has .*6, 8": lambda rank: after_a_good_step()(torch.ones(4 + 2 * rank, 8)),
    "rank 1 has .*eval": lambda rank: compiled(Stack(dropout=0.5)).train(rank == 0)(torch.ones(4, 8)),
    r"up.weight is float32\[16, 8\] on rank 0": lambda rank: compiled(Stack(hidden=16 + rank)),
    "the option strategy": lambda rank: compiled(strategy=("ddp", "fsdp")[rank]),
    "strategy must be one of": lambda rank: compiled(strategy=("ddp", "zero")[rank]),
    "cannot be traced": lambda rank: compiled(Lambda(lambda m, x: x.view(3 if rank else 2)))(torch.ones(2)),
    "no plan fits": lambda rank: compiled(memory=100)(torch.ones(4, 8)),
    "4 devices, but the world size is 2": lambda rank: compiled(mesh=(2, 2)),
    "meta device": lambda rank: compiled(nn.Linear(2, 2, device=("cpu", "meta")[rank])),
}


def fails(message):
    with pytest.raises(autopar.AutoparError, match=message):
        FAULTS[message](dist.get_rank())
    after_a_good_step()


@pytest.mark.parametrize("message", FAULTS)
def test_every_rank_raises(two, message):
    two.run(fails, message)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"memroy": 1}, "did you mean 'memory'"),
        ({"memory": "lots"}, "70GiB"),
        ({"mesh": (0,)}, "positive whole sizes"),
        ({"mesh": 2}, "torchrun --nproc-per-node 2"),
        ({"hardware": "h900"}, "h100"),
        ({"optimizer": "lion"}, "bytes per parameter"),
        ({"example_kwargs": [1]}, "a dict"),
        ({"plan": 3}, "a path"),
    ],
)
def test_bad_options_are_explained(options, message):
    with pytest.raises(autopar.UsageError, match=message):
        compiled(**options)
