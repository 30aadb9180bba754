"""What Inductor is given, and what it makes of it."""

import copy
import os
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autopar
from autopar import _torch
from autopar.codegen.peephole.fusion import hidden_bytes
from tests.models import Lambda, Stack
from tests.parity import assert_same_step, pair


@pytest.fixture
def groups():
    """Each group that is compiled, with Inductor's result."""
    found, compile_boxed = [], _torch.compile_boxed

    def spy(module, inputs):
        found.append((module, compile_boxed(module, inputs)))
        return found[-1][1]

    with mock.patch.object(_torch, "compile_boxed", spy):
        yield found


CHAINS = {
    "bias and gelu": (lambda m, x: F.gelu(m.linear(x)), {"add", "gelu"}),
    "bias, dropout and add": (lambda m, x: x + F.dropout(m.linear(x), 0.1), {"add", "ge", "mul"}),
    "masked softmax": (lambda m, x: (x @ x.T).masked_fill(x[:, 0] > 0, -1e9).softmax(-1), {"masked_fill", "_softmax"}),
}


@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_is_one_kernel(name, groups):
    forward, wanted = CHAINS[name]
    autopar.compile(Lambda(forward, linear=nn.Linear(32, 32)), inference=True)(torch.randn(64, 32))
    ((module, compiled),) = groups
    assert wanted <= {node.target.overloadpacket.__name__ for node in module.graph.nodes if node.op == "call_function"}
    assert compiled.source_code.count("async_compile.cpp_pybinding(") == 1


def test_inductor_allocates_what_was_simulated_and_repeats_are_compiled_once(groups):
    compiled, plain = pair(Stack(64, 256, depth=4), backend="inductor", recompute="full")
    assert_same_step(compiled, plain, torch.randn(128, 64))
    assert 0 < len(groups) <= 5
    for module, result in groups:
        planned = sum(node.meta["val"].nbytes for node in module.graph.output_node().args[0])
        assert planned <= _torch.bytes_allocated_by(result) <= planned + hidden_bytes(module.graph, "cpu")
    # No group holds a matmul, so a recomputed one cannot be merged with its original, or moved.
    assert not any("mm" in module.code for module, _ in groups)


def test_a_group_that_would_pass_the_cap_is_reported(caplog):
    model = autopar.compile(Lambda(CHAINS["bias and gelu"][0], linear=nn.Linear(32, 32)), inference=True, memory="1MB")
    with mock.patch.object(_torch, "bytes_allocated_by", return_value=2 * 10**6):
        model(torch.randn(64, 32))
    assert "may pass the cap" in caplog.text


def test_on_a_cpu_a_pointwise_convolution_is_a_matmul_and_a_lone_gelu_is_compiled():
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.GELU(), nn.Conv2d(8, 4, 1, bias=False), nn.Conv2d(4, 4, 1, stride=2))
    with mock.patch.multiple(_torch, compile_boxed=lambda m, _: lambda xs: m(*xs), bytes_allocated_by=lambda _: 0):
        compiled, plain = pair(model, backend="inductor")
        assert_same_step(compiled, plain, torch.randn(2, 3, 5, 6))
    calls = [(type(graph).__name__, str(node.target)) for graph in compiled.graphs for node in graph.graph.nodes]
    assert [name for _, name in calls if "conv" in name] == [
        "aten.convolution.default",
        "aten.convolution_backward.default",
    ]
    assert {where for where, name in calls if "gelu" in name} == {"Fused"}


def test_the_ranks_of_a_machine_each_compile_a_share_of_the_groups_ahead(monkeypatch):
    def compiled_by(rank):
        monkeypatch.setenv("LOCAL_RANK", str(rank))
        compile_boxed = mock.Mock(side_effect=lambda module, _: lambda inputs: module(*inputs))
        with mock.patch.multiple(_torch, compile_boxed=compile_boxed, bytes_allocated_by=lambda _: 0):
            plain, x = Stack(64, 256, depth=2), torch.randn(128, 64)
            compiled = autopar.compile(copy.deepcopy(plain), example_args=x, recompute="full")
            count = compile_boxed.call_count
            assert_same_step(compiled, plain, x)
        codes = [call.args[0].code for call in compile_boxed.call_args_list]
        return codes[:count], codes

    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with mock.patch.dict(os.environ):
        (first, everything), (second, _) = map(compiled_by, range(2))
    assert first and second and sorted(first + second) == sorted(everything)
