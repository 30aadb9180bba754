"""Comparing a compiled model with plain PyTorch: outputs, raw gradients and buffers, under SGD."""

import contextlib
import copy

import torch

import autopar
from autopar.analysis.rules import table
from autopar.frontend.structure import split

SLOW_CHIPS = autopar.Hardware(flops=1e6, memory=2**36, memory_bandwidth=1e9, link_bandwidth=1e15, link_latency=0.0)
"""Makes the solver split everything, however small the model."""


@contextlib.contextmanager
def rules_restored():
    before = dict(table.OPERATORS)
    try:
        yield
    finally:
        table.OPERATORS.clear()
        table.OPERATORS.update(before)
        table.find_rule.cache_clear()


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def pair(model, mesh=None, **options):
    """The model compiled, and a plain copy. Zero biases would hide one that is added once per rank."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.02 * torch.randn_like(parameter))
    options = {"backend": "eager", "optimizer": "sgd", "hardware": SLOW_CHIPS} | options
    return autopar.compile(copy.deepcopy(model), mesh, **options), model


def loss_of(output):
    if isinstance(output, dict) and "loss" in output:
        return output["loss"]
    tensors = [tensor for tensor in split(output)[1] if tensor.requires_grad]
    return sum((t * torch.linspace(-1, 2, t.numel()).to(t).view(t.shape)).square().mean() for t in tensors)


def assert_same_state(compiled, plain, tolerance=None):
    gradients = {name: whole(p.grad) for name, p in compiled.named_parameters()}
    wanted = {name: p.grad for name, p in plain.named_parameters()}
    assert {n: g is None for n, g in gradients.items()} == {n: g is None for n, g in wanted.items()}
    present = {name: gradient for name, gradient in wanted.items() if gradient is not None}
    for name, gradient in present.items():
        scale = max(gradient.norm(), 1e-3 * max(g.norm() for g in present.values()))  # some are zero but for rounding
        limit = tolerance or (1e-9 if gradient.dtype == torch.float64 else 1e-3)
        assert (gradients[name] - gradient).norm() <= limit * scale, name
    close = {"rtol": tolerance, "atol": tolerance} if tolerance else {}
    torch.testing.assert_close(dict(compiled.named_buffers()), dict(plain.named_buffers()), **close)


def assert_same_step(compiled, plain, *args, **kwargs):
    losses = [loss_of(model(*args, **kwargs)) for model in (compiled, plain)]
    torch.testing.assert_close(*losses)
    for loss in losses:
        loss.backward()
    assert_same_state(compiled, plain)


def assert_trains_alike(compiled, plain, draw, steps=2):
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.01) for model in (compiled, plain)]
    for _ in range(steps):
        assert_same_step(compiled, plain, **draw())
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
