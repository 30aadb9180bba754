"""The formulas for what an operator allocates inside one call cover what it really takes."""

import pytest
import torch

from autopar.analysis.rules import scratch
from autopar.cli.measure import rise_in_memory

aten = torch.ops.aten


@pytest.mark.parametrize("form", [torch.contiguous_format, torch.channels_last])
def test_a_convolution_with_a_large_weight(form):
    weight, image = torch.randn(768, 768, 3, 3), torch.randn(4, 768, 4, 4).contiguous(memory_format=form)
    settings = ([1, 1], [1, 1], [1, 1], False, [0, 0], 1)

    def forward():
        return aten.convolution(image, weight, None, *settings)

    def backward():
        return aten.convolution_backward(image, image, weight, None, *settings, [True, True, False])

    forward(), backward()  # so that their code is in memory
    noise = weight.nbytes // 4
    assert rise_in_memory(forward) <= scratch.convolution("cpu", image, image, weight) + image.nbytes + noise
    results = image.nbytes + weight.nbytes
    assert (
        rise_in_memory(backward)
        <= scratch.convolution_backward("cpu", None, image, image, weight, [1]) + results + noise
    )
