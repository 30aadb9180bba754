"""A model on a GPU, compiled and plain."""

import contextlib
import copy
import logging
from unittest import mock

import torch

import autopar
from tests.models import VOCAB, text
from tests.parity import assert_same_state, loss_of

BF16 = {"precision": "bf16", "tolerance": 0.05}


def on_gpu(batch):
    return {name: x.cuda() for name, x in batch.items()}


def dense(rows=4, length=128):
    return dict.fromkeys(("input_ids", "labels"), torch.randint(3, VOCAB, (rows, length), device="cuda"))


def padded(batch=4, length=48):
    return on_gpu(text(batch, length))


def pair(model, mesh=None, **options):
    """With the default back end and the GPU's own rates."""
    with torch.no_grad():
        for parameter in model.cuda().parameters():
            parameter.add_(0.02 * torch.randn_like(parameter))
    return autopar.compile(copy.deepcopy(model), mesh, **options), model


@contextlib.contextmanager
def no_fallbacks():
    """A kernel that fails or is wrong only causes a warning, and another takes its place."""
    with mock.patch.object(logging.getLogger("autopar"), "warning") as warning:
        yield
    texts = [call.args[0] % call.args[1:] for call in warning.call_args_list]
    assert not (faults := [text for text in texts if "outputs are None" not in text]), faults


def trains(build, draw=padded, mesh=None, steps=2, tolerance=None, **options):
    """Returns the compiled model."""
    compiled, plain = pair(build(), mesh, **options)
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9) for model in (compiled, plain)]
    for _ in range(steps):
        batch = draw()
        with no_fallbacks():
            (ours := loss_of(compiled(**batch))).backward()
        with torch.autocast("cuda", torch.bfloat16, enabled="precision" in options):
            theirs = loss_of(plain(**batch))
        theirs.backward()
        torch.testing.assert_close(ours, theirs, rtol=tolerance or 1e-4, atol=0)
        assert_same_state(compiled, plain, tolerance)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return compiled
