"""A compiled model that the script drops is freed, whatever its trace has hung on autograd's graph."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.models import Lambda, llama, text
from tests.parity import loss_of, pair


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, owner):
        ctx.owner = owner
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.owner.gain * gradient, None


def hooked(m, x):
    (h := m.a(x)).register_hook(lambda gradient: gradient * m.gain)
    return h.tanh().sum()


def looped(m, x):
    for _ in range(8):
        x = m.a(x).tanh()
    return x.sum()


FORWARDS = {
    "a hook": hooked,
    "a custom backward": lambda m, x: Reversal.apply(m.a(x), m).tanh().sum(),
    "a checkpoint": lambda m, x: checkpoint(lambda x: m.a(x).tanh(), x, use_reentrant=False).sum(),
    "an inner gradient": lambda m, x: torch.autograd.grad(m.a(x).tanh().sum(), m.a.bias, create_graph=True)[0].sum(),
    "a guard": lambda m, x: h.sum() if (h := m.a(x)).square().sum() > 0 else -h.sum(),
    "a plain function": lambda m, x: m.a(x).tanh().sum() * float(m.a(x).detach().numpy().std()),
    "activations": lambda m, x: (h := m.a(x), h.tanh().sum()),
    "a loop": looped,
}


@pytest.mark.parametrize("kind", [*FORWARDS, "repeated blocks"])
def test_a_dropped_model_is_freed(kind):
    def trained():
        is_small = kind in FORWARDS
        model = Lambda(FORWARDS[kind], a=nn.Linear(4, 4), gain=2.0) if is_small else llama(num_hidden_layers=4)
        compiled, _ = pair(model)
        loss_of(compiled(torch.randn(2, 4)) if is_small else compiled(**text())).backward()
        assert compiled.plan
        return [weakref.ref(x) for x in (*compiled.modules(), *compiled.parameters())]

    references = trained()
    while gc.collect():
        pass
    assert not any(reference() is not None for reference in references)


@pytest.mark.parametrize("kind", ["a guard", "a loop", "a language model"])
def test_a_calls_result_is_freed_without_a_collection(kind):
    is_small = kind in FORWARDS
    compiled, _ = pair(Lambda(FORWARDS[kind], a=nn.Linear(4, 4)) if is_small else llama(num_hidden_layers=1))
    gc.disable()
    try:
        for _ in range(2):  # the first is traced
            loss = weakref.ref(compiled(torch.randn(2, 4)) if is_small else compiled(**text()).loss)
            assert loss() is None
    finally:
        gc.enable()
