"""The short way through `make_fx` gives the graph that torch's own way gives."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from autopar import _torch, ops
from autopar._torch import fake_cache, quick_nodes, tracing


def layer(x, w):
    y = F.layer_norm(F.gelu(x @ w), (8,)).view(2, 2, 8).transpose(0, 1)
    first, second = y.chunk(2, -1)
    out = torch.cat([first.float(), second.exp()], -1).to(torch.float16).sum((0, 2), keepdim=True)
    return [out, *torch.autograd.grad(out, [x, w], ops.tangent(0, list(out.shape), out.dtype))]


def writes_and_constants(x, w):
    y = x.detach() * torch.tensor(2.0).exp() + torch.arange(8) + torch.ones(4, 1) + torch.ones(4, 1)
    y[1:].add_(w[0].detach())
    return [y.t_(), y * (torch.tensor([3]) + 1).item()]


def changed_in_place(x, w):
    y, z = x.detach() * 2, w.detach().t().clone()
    return [y.unsqueeze_(0).mul_(2), y[0] @ z.relu_(), z.set_(y), z + 1, torch.add(y, 1, out=x.detach().new_empty(0))]


def special_tensors(x, w):
    z = torch.complex(x, x).conj()
    with torch.inference_mode():
        inferred = x[1:] + 1
    return [z[1:], z.imag[1:], inferred[1:], inferred + 1]


def described(function):
    mode = _torch.fake_mode()
    fakes = [_torch.FakeMaker(mode).like(torch.ones(shape, requires_grad=True)) for shape in ((4, 8), (8, 8))]
    fakes[1].scripts_own = 1
    module, storages, values = _torch.trace(function, fakes), {}, []
    for node in module.graph.nodes:
        for x in filter(torch.is_tensor, torch.utils._pytree.tree_leaves(node.meta.get("val"))):
            storage = storages.setdefault(_torch.storage_id(x), len(storages))
            bits = x.requires_grad, x.is_conj(), x.is_neg(), x.is_inference(), hasattr(x, "scripts_own")
            values.append((node.name, x.shape, x.stride(), x.storage_offset(), x.dtype, storage, bits))
    return module.code, values


@pytest.mark.parametrize("function", [layer, writes_and_constants, changed_in_place, special_tensors])
def test_the_graph_is_torchs_own(function):
    forgetting = mock.patch.object(fake_cache, "_depends_only_on_arguments", return_value=False)
    with mock.patch.object(tracing, "make_nodes_quickly"), forgetting:
        wanted = described(function)
    with mock.patch.object(quick_nodes, "call_on_fakes", wraps=quick_nodes.call_on_fakes) as quick:
        assert described(function) == wanted
        assert described(function) == wanted  # now with remembered results
    assert quick.called
