"""What is compiled when shapes change, and that a fault of the compiler is never taken for a reason."""

import itertools
import logging
import pkgutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import autopar
from autopar.passes.strided import without_strides
from tests.models import Lambda
from tests.parity import assert_same_step, pair


def linear(forward=lambda m, x: m.f(x).square().mean()):
    return Lambda(forward, f=nn.Linear(8, 8).double())


def batch(rows, length):
    return torch.randn(rows, length, 8, dtype=torch.float64)


def verifier_failing_at_symbols(is_faulty=True):
    """Static graphs get through, so a silent recompilation would succeed."""

    def faults(schedule):
        return iter(["an injected fault"] if is_faulty and schedule.graph.symbols else [])

    return mock.patch("autopar.schedule.verify._faults", faults)


def a_fault_of_the_verifier(second, faulty_ranks):
    compiled, plain = pair(linear(), strategy="ddp")
    assert_same_step(compiled, plain, batch(4, 5))
    is_faulty = dist.get_rank() in faulty_ranks
    kind = AssertionError if is_faulty else autopar.AutoparError
    with verifier_failing_at_symbols(is_faulty), pytest.raises(kind, match="an injected fault"):
        compiled(batch(*second))
    assert_same_step(compiled, plain, batch(*second))


@pytest.mark.parametrize(("second", "faulty_ranks"), [((4, 9), {0, 1}), ((4, 9), {1}), ((7, 5), {0})])
def test_a_fault_of_the_verifier_reaches_the_caller_on_every_rank(two, second, faulty_ranks):
    two.run(a_fault_of_the_verifier, second, faulty_ranks)


def test_a_fault_of_the_verifier_reaches_the_caller_where_sizes_depend_on_values():
    compiled = pair(linear(lambda m, x: m.f(x[x[:, 0, 0] > 0]).sum()))[0]
    with verifier_failing_at_symbols(), pytest.raises(AssertionError, match="an injected fault"):
        for positive in (3, 4, 5):
            compiled(batch(7, 2).abs() * torch.where(torch.arange(7) < positive, 1, -1)[:, None, None])


@pytest.mark.parametrize("step", ["tracing.lift", "tracing.run_passes", "planning.reuse", "driver.lower"])
def test_a_fault_in_any_step_reaches_the_caller(step):
    compiled = pair(linear())[0]
    compiled(batch(4, 5))
    target = f"autopar.compiler.{step}"
    original, calls = pkgutil.resolve_name(target), itertools.count()

    def faulty(*args):
        """Only for the symbolic graph. The call's own trace comes before that, and a static program would after it."""
        if next(calls) == int(step.startswith("tracing")):
            raise TypeError("an injected fault")
        return original(*args)

    with mock.patch(target, faulty), pytest.raises(TypeError, match="an injected fault"):
        compiled(batch(4, 9))


def test_a_rewrite_that_torch_cannot_trace_with_symbols_is_a_stated_reason(caplog):
    """As Longformer's `as_strided` is. Here `numpy` makes torch raise."""

    def rewrite(traced, x, *args):
        if isinstance(x.numel(), torch.SymInt):
            x.numpy()
        return without_strides(traced, x, *args)

    compiled, plain = pair(linear(lambda m, x: m.f(x).as_strided((4, 8), (8, 1)).sum()))
    with mock.patch("autopar.passes.lift.without_strides", rewrite), caplog.at_level(logging.INFO, "autopar"):
        for length in (5, 9):
            assert_same_step(compiled, plain, batch(4, length))
    assert "a program of its own: PyTorch cannot trace" in caplog.text


def a_new_parameter_and_new_rows():
    compiled, plain = pair(linear(), strategy="fsdp")
    for rows in (4, 7):
        assert_same_step(compiled, plain, batch(rows, 5))
    for model in (compiled, plain):
        torch.manual_seed(0)
        model.f = nn.Linear(8, 6).double()
    assert_same_step(compiled, plain, batch(5, 5))


def test_ranks_go_on_with_rows_of_their_own_after_a_parameter_has_changed_its_shape(two):
    two.run(a_new_parameter_and_new_rows)


def is_an_int(size):
    """Neither its class nor its public attributes would tell, as a symbol passes for an int."""
    return not hasattr(size, "__dict__")


def insists_on_an_int(m, x):
    if x.sum() > -1e9 and not is_an_int(x.size(1)):
        raise TypeError("the length must be an int")
    return m.f(x).sum()


@pytest.mark.parametrize(
    ("forward", "options", "second", "reason"),
    [
        (lambda m, x: m.f(x).sum() * is_an_int(x.size(1)), {}, (4, 9), "other work when its lengths are symbols"),
        (insists_on_an_int, {}, (4, 9), "the length must be an int"),
        (lambda m, x: m.f(x).sum(), {}, (4, 1), "too small to be symbols"),
        (lambda m, x: m.f(x).sum(), {"microbatches": 2}, (6, 5), "need a fixed number of rows"),
    ],
)
def test_a_shape_gets_a_program_of_its_own_for_a_stated_reason(caplog, forward, options, second, reason):
    compiled, plain = pair(linear(forward), **options)
    with caplog.at_level(logging.INFO, "autopar"):
        assert_same_step(compiled, plain, batch(4, 5))
        assert "a program of its own" not in caplog.text
        assert_same_step(compiled, plain, batch(*second))
    assert any("a program of its own" in message and reason in message for message in caplog.messages)
