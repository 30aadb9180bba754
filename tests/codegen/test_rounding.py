"""Values of 16 bits whose last bit decides a result are rounded as PyTorch rounds them."""

import copy

import pytest
import torch
from torch import nn
from torch._inductor import config

import autopar
from autopar.codegen.peephole import fusion
from tests.models import Lambda


def casts(device):
    def forward(m, x):
        positions = torch.arange(1000, 1000 + len(x), device=x.device).bfloat16().float()[:, None]
        return (x - x.bfloat16().float()) * 256 + positions % 8 + (x.half() * 60000).isinf() + m.linear.bias

    compiled = autopar.compile(model := Lambda(forward, linear=nn.Linear(8, 8)).to(device), inference=True)
    for x in torch.randn(5, 8).to(device), torch.randn(7, 8).to(device):
        torch.testing.assert_close(compiled(x), model(x))


def a_maximum_that_backward_computes_again(device):
    plain = Lambda(lambda m, x: (x * m.linear.bias + 0.25).amax(1), linear=nn.Linear(8, 8)).to(device, torch.bfloat16)
    compiled = autopar.compile(copy.deepcopy(plain), backend="inductor", recompute="full")
    x = torch.randn(2, 5, 8).to(device, torch.bfloat16)
    for each in compiled, plain:
        each(x).sum().backward()
    torch.testing.assert_close(compiled.linear.bias.grad, plain.linear.bias.grad)


def a_value_in_two_groups(device):
    def forward(m, x):
        return (scores := x * 1.25 + m.linear.bias) >= scores.topk(2).values[:, -1:]

    model = Lambda(forward, linear=nn.Linear(8, 8)).to(device, torch.bfloat16)
    x = torch.randn(64, 8).to(device, torch.bfloat16)
    assert torch.equal(autopar.compile(model, inference=True)(x), model(x))


CASES = [casts, a_maximum_that_backward_computes_again, a_value_in_two_groups]


@pytest.mark.parametrize("case", CASES)
def test_on_a_cpu(case):
    case("cpu")


@pytest.mark.skipif(torch.__version__ < "2.14", reason="earlier C++ cannot stand in for Triton here")
@pytest.mark.parametrize("case", CASES)
def test_in_the_groups_that_a_gpu_gets(case, monkeypatch):
    is_compiled = fusion._is_compiled
    monkeypatch.setattr(fusion, "_is_compiled", lambda group, _: is_compiled(group, "cuda"))
    case("cpu")


def test_a_cast_reaches_inductors_generator_at_changing_sizes():
    dtypes = []

    def note(graph):
        dtypes.extend(node.meta["val"].dtype for node in graph.nodes if node.op == "call_function")

    with config.patch(post_grad_custom_post_pass=note):
        autopar._torch.AnySizes(lambda x: [x - x.bfloat16().float()], is_exact=True)([torch.randn(4, 8)], [[0]])
    assert torch.bfloat16 in dtypes
