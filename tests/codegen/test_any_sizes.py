from unittest import mock

import torch

from autopar._torch import AnySizes


def function(x, y, count):
    return [(x.sum(0) + y) / count, x.exp().T]


def test_a_call_with_known_sizes_skips_dynamo_and_reads_its_own_tensors():
    kernels = AnySizes(function)
    with mock.patch.object(kernels, "_compiled", wraps=kernels._compiled) as dynamo:
        for rows, count in [(5, 7), (5, 7), (9, 7), (5, 8), (9, 7), (5, 7)]:
            tensors = [torch.randn(rows, 3), torch.randn(3)]
            torch.testing.assert_close(kernels(tensors, [[0], []], [count], vary=True), function(*tensors, count))
    assert dynamo.call_count == 3
