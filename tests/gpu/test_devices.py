"""A model that goes by its tensors' devices, beside plain PyTorch on the GPU."""

import copy
import functools

import numpy as np
import pytest
import torch
from torch import nn

import autopar
from tests.models import Lambda


def traced(m, x, lengths):
    with torch.autocast(x.device.type, torch.bfloat16, enabled=x.is_cuda):
        out = m.a(x.to(m.a.weight.device)) * (2 if lengths.is_cpu else 3)
    return out, out.to(torch.device("cpu")), lengths + 1


def plain(m, x, lengths):
    np.asarray(lengths)
    return traced(m, x, lengths)


def uncompiled(m, x, lengths):
    x.data_ptr()
    return traced(m, x, lengths)


def compiled_beside_twin(forward):
    torch.manual_seed(0)
    twin = Lambda(forward, a=nn.Linear(8, 8)).cuda()
    return autopar.compile(copy.deepcopy(twin), hardware="h100", backend="eager"), twin


@pytest.mark.parametrize("forward", [traced, plain, uncompiled])
def test_each_tensor_lies_where_it_would(forward):
    (compiled, twin), inputs = compiled_beside_twin(forward), (torch.randn(4, 8).cuda(), torch.arange(4))
    torch.testing.assert_close(compiled(*inputs), twin(*inputs))


@pytest.mark.parametrize("hindrance", [len, np.asarray, torch.Tensor.data_ptr])
def test_an_input_on_the_host_goes_to_the_gpu_where_it_meets_a_weight(hindrance):
    (compiled, twin), x = compiled_beside_twin(lambda m, x: (hindrance(x), m.a(x) + x)[1]), torch.randn(4, 8)
    torch.testing.assert_close(compiled(x), twin.a(x.cuda()) + x.cuda())


def test_a_memoized_mask_is_kept_on_the_gpu():
    mask = functools.cache(lambda size, device: torch.ones(size, size, device=device).tril())
    compiled, twin = compiled_beside_twin(lambda m, x: m.a(x) @ mask(8, x.device))
    for x in torch.randn(3, 4, 8).cuda():
        torch.testing.assert_close(compiled(x), twin(x))
    assert mask.cache_info().currsize == 1 and mask(8, x.device).sum() == 36
