"""Under DDP a script may hold and hook a rank's own gradients, also while the ranks make unequal numbers of passes."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import autopar
from tests.ddp_twins import HARDWARE, Net, as_data, own_rows, same_as_ddp
from tests.test_ddp import gradients


def backward(model, step, syncs=True):
    with contextlib.nullcontext() if syncs else model.no_sync():
        model(own_rows(step)).square().mean().backward()


def clip(x):
    x.grad.clamp_(-0.02, 0.02)


def hooks_that_keep_and_read_gradients(wrap):
    model, kept, norms = wrap(Net()), {}, []

    def keep(x):
        kept[id(x)] = x.grad.flatten()
        if len(kept) == 6:
            norms.append(sum(each.grad.norm() for each in model.parameters()))

    for x in model.parameters():
        x.register_post_accumulate_grad_hook(keep)
    backward(model, 0)
    return norms, [kept[id(x)] for x in model.parameters()]


def a_hook_on_the_node_that_stores(wrap):
    node = torch.autograd.graph.get_gradient_edge((model := wrap(Net())).module.b.weight).node
    node.register_prehook(lambda own: (own[0].clamp(-0.02, 0.02),))
    backward(model, 0)
    return gradients(model)


def one_ranks_hook_and_unequal_passes(wrap):
    model = wrap(Net())
    if dist.get_rank():
        model.module.b.weight.register_post_accumulate_grad_hook(clip)
    for step in range(1 + 2 * dist.get_rank()):
        backward(model, step, syncs=False)
    backward(model, 5)
    return gradients(model)


def averages_that_are_held_beside_a_hook(wrap):
    (model := wrap(Net())).module.b.weight.register_post_accumulate_grad_hook(clip)
    backward(model, 0)
    held = [x.grad for x in model.parameters()]
    backward(model, 1, syncs=False)
    backward(model, 2)
    assert [type(x.grad) for x in model.parameters()] == [type(held[0])] * 6
    return held


def buffers_that_stay_the_gradients(wrap):
    parameters = list((model := wrap(Net())).parameters())
    optimizer, held = torch.optim.SGD(parameters, 0.1), [torch.zeros(x.shape) for x in parameters]
    for x, gradient in zip(parameters, held, strict=True):
        x.grad = gradient
    for step in range(2):
        backward(model, step, syncs=False)
        for gradient in held:
            dist.all_reduce(gradient)
        optimizer.step()
        torch._foreach_zero_(held)
    return parameters


def an_uncompiled_call_that_syncs_and_one_that_does_not(wrap):
    first = (model := wrap(Net()))(own_rows().requires_grad_())
    with model.no_sync():
        second = model(own_rows(1).requires_grad_())
    (first * second).mean().backward()
    return gradients(model)


def a_rank_runs_out_while_it_accumulates(wrap):
    (model := wrap(Net())).module.b.weight.register_post_accumulate_grad_hook(clip)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for uses_no_sync in True, False:
        with model.join():
            for step in range(3 + 3 * dist.get_rank() - (not uses_no_sync)):
                backward(model, step, syncs=step % 2 or not uses_no_sync)
                if step % 2:
                    optimizer.step()
                    optimizer.zero_grad(set_to_none=False)
    return list(model.parameters())


def own_parameters_and_a_reset_under_join(wrap):
    model, scale = wrap(Net()), torch.nn.Parameter(torch.ones(8))
    optimizer = torch.optim.SGD([*model.parameters(), scale], 0.1, momentum=0.9)
    with model.join():
        for step in range(1 + 3 * dist.get_rank()):
            optimizer.zero_grad()
            (model(own_rows(step)) * scale).square().mean().backward()
            if step == 2:
                optimizer.state.clear()
            optimizer.step(lambda: None)
    return scale, list(model.parameters())


def step_hooks_of_one_rank(wrap):
    model, seen = wrap(Net()), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    if dist.get_rank() == 0:
        optimizer.register_step_pre_hook(lambda *_: seen.append(as_data(model.state_dict())))
        optimizer.register_step_post_hook(lambda *_: seen.append(as_data(optimizer.state_dict()["state"])))
    for step in range(2):
        backward(model, step)
        optimizer.step()
    return seen


def joins_that_are_disabled_broken_off_and_reused(wrap):
    model = wrap(Net())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def epoch(join, steps):
        with join:
            for step in range(steps):
                optimizer.zero_grad()
                backward(model, step)
                optimizer.step()
        return as_data(model.module.a.weight.detach().clone().mul_(torch.tensor(1.0 + dist.get_rank())))

    join = model.join()
    seen = [epoch(join, 1 + dist.get_rank()), epoch(join, 2 - dist.get_rank()), epoch(model.join(enable=False), 1)]
    with pytest.raises(RuntimeError, match="exhausted"):
        epoch(model.join(throw_on_early_termination=True), 1 + dist.get_rank())
    return seen, epoch(model.join(enable=False), 1)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize(
    "script",
    [
        hooks_that_keep_and_read_gradients,
        a_hook_on_the_node_that_stores,
        one_ranks_hook_and_unequal_passes,
        averages_that_are_held_beside_a_hook,
        buffers_that_stay_the_gradients,
        an_uncompiled_call_that_syncs_and_one_that_does_not,
        a_rank_runs_out_while_it_accumulates,
        own_parameters_and_a_reset_under_join,
        step_hooks_of_one_rank,
        joins_that_are_disabled_broken_off_and_reused,
    ],
)
def test_a_script_gives_ddps_numbers(two, script, strategy):
    two.run(same_as_ddp, script, strategy=strategy)


def sharded():
    torch.manual_seed(0)
    return autopar.DistributedDataParallel(Net(), backend="eager", hardware=HARDWARE, strategy="fsdp")


def passes_that_raise():
    found = []
    for fails in False, True:
        backward(model := sharded(), 0, syncs=False)
        with mock.patch("autopar.runtime.execution._backward", side_effect=torch.OutOfMemoryError):
            if fails:
                pytest.raises(torch.OutOfMemoryError, backward, model, 1, syncs=False)
        backward(model, 2)
        found.append(as_data(gradients(model)))
    torch.testing.assert_close(*found)
    (rows := torch.nn.Linear(8, 8)(own_rows())).register_hook(lambda _: 1 / 0)
    pytest.raises(ZeroDivisionError, model(rows).sum().backward)
    with pytest.raises(autopar.UsageError, match="They are lost"):
        backward(model, 3)


def test_a_pass_that_raises_does_not_quietly_lose_earlier_gradients(two):
    two.run(passes_that_raise)


def one_rank_tries_again():
    model = sharded()
    backward(model, 0)
    expected, model.runner.averager._bucket = as_data(gradients(model)), 1
    model.zero_grad()
    if dist.get_rank() == 0:
        (rows := own_rows().requires_grad_().clone()).register_hook(lambda _: 1 / 0)
        pytest.raises(ZeroDivisionError, model(rows).sum().backward)
        model.zero_grad()
    with pytest.raises(autopar.UsageError, match="has raised on some ranks"):
        backward(model, 0)
    backward(model, 0)
    torch.testing.assert_close(as_data(gradients(model)), expected)


def test_a_rank_that_repeats_a_pass_alone_does_not_drop_the_others_gradients(two):
    two.run(one_rank_tries_again)


def reads_a_gradient_in_the_pass():
    model, seen = sharded(), []
    (rows := own_rows().requires_grad_().clone()).register_hook(lambda _: seen.append(model.module.b.weight.grad))
    model(rows).sum().backward()
    with pytest.raises(autopar.UsageError, match="before its backward pass has ended"):
        seen[0].norm()


def test_a_gradient_that_is_being_averaged_does_not_pass_for_none(two):
    two.run(reads_a_gradient_in_the_pass)


def steps_by_a_variable():
    optimizer, step = torch.optim.SGD((model := sharded()).parameters(), 0.1), 0
    optimizer.register_step_pre_hook(lambda *_: model.module.b.weight.grad.mul_(step) is None or None)
    with pytest.raises(autopar.UsageError, match="has not repeated"), model.join():
        for step in range(1 + dist.get_rank()):
            backward(model, step)
            optimizer.step()


def test_a_rank_that_has_run_out_does_not_step_by_stale_variables(two):
    two.run(steps_by_a_variable)
