"""Writes on one rank that no version counter shows."""

import pytest
import torch
import torch.distributed as dist

import autopar
from tests.frontend.test_reach import compiled, model, net, train


def _written_on_one_rank():
    m = model(lambda m, x: net(m, x * m.scale))
    m.register_buffer("scale", torch.ones(8))
    train(m := compiled(m), 3, lambda m, step: m.scale.data.fill_(step))
    m.scale.data.fill_(dist.get_rank())
    with pytest.raises(autopar.UsageError, match="tensor scale differs"):
        train(m, 1)


def test_a_buffer_that_one_rank_writes_through_data_is_found(two):
    two.run(_written_on_one_rank)
