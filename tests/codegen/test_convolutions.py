"""Convolutions that oneDNN gets wrong with the channels last are not given to it so."""

import pytest
import torch
from torch import nn

from tests.models import Lambda
from tests.parity import assert_same_step, pair


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_a_strided_shortcut_from_few_channels_does_not_corrupt_the_heap(backend):
    def forward(m, x):
        return m.shortcut(x.permute(0, 3, 1, 2) if m.permutes else x.permute(0, 3, 1, 2).contiguous())

    compiled, plain = pair(Lambda(forward, shortcut=nn.Conv2d(3, 64, 1, 2, bias=False), permutes=True), backend=backend)
    plain.permutes = False  # it would crash too
    for _ in range(3):
        assert_same_step(compiled, plain, torch.randn(32, 10, 10, 3))
