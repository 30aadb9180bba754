"""Code that a script replaces between calls, or puts around one, counts as it does in plain PyTorch."""

import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.overrides import TorchFunctionMode, has_torch_function
from torch.utils._python_dispatch import TorchDispatchMode

from tests.frontend.test_boundary import compare, net, rows, stepped


def test_a_function_of_torchs_that_a_layer_calls():
    def script(model):
        first = stepped(model, rows())
        with mock.patch.object(F, "gelu", lambda x, **_: x.relu()):
            second = stepped(model, rows())
        return first, second, stepped(model, rows())

    compare(lambda m, x: m.act(net(m, x)), script, act=nn.GELU())


@pytest.mark.parametrize("name", ["__code__", "__defaults__"])
def test_a_function_that_is_reloaded_in_place(name):
    def scaled(x, factor=2):
        return x * factor

    def script(model):
        first, old = stepped(model, rows()), getattr(scaled, name)
        setattr(scaled, name, getattr(lambda x, factor=3: x + factor, name))
        second = stepped(model, rows())
        setattr(scaled, name, old)
        return first, second

    compare(lambda m, x: scaled(net(m, x)), script)


def test_a_weak_reference_to_a_tensor():
    def script(model):
        found = []
        for scale in (torch.full((4,), 2.0), torch.full((4,), 3.0)):
            model.scale = weakref.ref(scale)
            found.append(stepped(model, rows()))
        return found

    compare(lambda m, x: net(m, x) * m.scale(), script, compiles=False)


class Rounding(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        return result + (result.round() - result).detach() if func is F.linear else result


class RoundingResults(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        return result.round() if func is torch.ops.aten.addmm.default else result


class RoundingInPlace(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func is torch.ops.aten.addmm.default:
            result.round_()
        return result


class RoundingOperands(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.addmm.default:
            args = [x.round() for x in args]
        return func(*args, **kwargs or {})


class Counting(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.count += "mm" in op.__name__
        return result


@pytest.mark.parametrize(
    ("context", "compiles"),
    [
        *((mode, False) for mode in (Rounding, RoundingResults, RoundingInPlace, RoundingOperands)),
        (lambda: saved_tensors_hooks(torch.sign, lambda x: x), False),
        (save_on_cpu, True),
        (Counting, True),
    ],
)
def test_a_context_around_a_call(context, compiles, caplog):
    def script(model):
        first = stepped(model, rows())
        with context():
            out = model(rows())
        return first, out, torch.autograd.grad(out.sum(), model.b.weight)

    compare(net, script)
    assert ("runs uncompiled" in caplog.text) != compiles


def test_the_traces_own_mode_does_not_show():
    compare(lambda m, x: net(m, x) * (1 + has_torch_function((x,))), lambda m: stepped(m, rows()), compiles=False)
