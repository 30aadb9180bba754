"""Under DDP each rank has tensors of its own. What makes them differ gives DDP's numbers, or an error on all ranks."""

import contextlib
import copy
import gc
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import autopar
from autopar.distributed.world import all_hosts
from tests.ddp_twins import HARDWARE, Net, as_data, own_rows, same_as_ddp, train
from tests.test_ddp import gradients


def buffers_that_are_not_broadcast(wrap):
    found = []
    for arguments in ({"broadcast_buffers": False}, {"init_sync": False, "broadcast_buffers": False}, {}):
        norm = nn.BatchNorm1d(8).eval()
        norm.running_mean += dist.get_rank()
        found.append(wrap(norm, **arguments).module.running_mean)
    return found


def rows_that_each_rank_renormalizes(wrap):
    with torch.no_grad():
        return wrap(nn.Embedding(6, 8, max_norm=1.0))(torch.tensor([0, 2]) + dist.get_rank())


def a_perturbation_that_is_undone(wrap):
    model = wrap(Net())
    torch.manual_seed(dist.get_rank())
    weight, noise = model.module.a.weight, torch.randn(15, 8) / 10
    weight.data.add_(noise)
    with torch.no_grad():
        out = model(own_rows())
    weight.data.sub_(noise)
    return out, train(model, steps=2)


def a_pass_at_each_ranks_own_weights(wrap):
    """As SAM's second."""
    model = wrap(Net())
    weight, optimizer = model.module.a.weight, torch.optim.SGD(model.parameters(), 0.1)
    for step in range(2):
        before = weight.data.clone()
        weight.data.add_(own_rows(step, 15))
        model(own_rows(step)).square().mean().backward()
        weight.data = before
        optimizer.step()
    return model.state_dict()


def own_values_that_the_script_reduces(wrap):
    model = wrap(Net())
    model.module.b.bias.data = own_rows().mean(0)
    dist.all_reduce(model.module.b.bias.data)

    def add_noise(model, _):
        dist.all_reduce(model.module.b.bias.grad.add_(own_rows(9)[0]))

    return train(model, steps=2, after_backward=add_noise)


def own_weights_that_are_wrapped_again(wrap):
    module = wrap(Net()).module
    torch.manual_seed(dist.get_rank())
    module.b.reset_parameters()
    return train(wrap(module), steps=1)


def copies_that_each_rank_trains(wrap):
    model = wrap(Net())
    scaled = model.module.a.weight.detach().clone().mul_(own_rows().abs().mean())
    return own_rows() @ scaled.t(), train(copy.deepcopy(model.module), steps=2), train(copy.deepcopy(model), steps=1)


class Checkpointed(Net):
    """Each of its gradients is made in a nested pass. The barrier keeps it out of the graph."""

    def forward(self, x):
        dist.barrier()
        hidden = checkpoint(lambda x: self.norm(self.a(x)), x.clone().requires_grad_(), use_reentrant=True)
        return checkpoint(self.b, hidden, use_reentrant=True)


def a_copy_in_the_models_optimizer(wrap):
    model = wrap(Net())
    both = nn.Sequential(model, copy.deepcopy(model.module))
    return train(both, steps=2)


def a_flat_vector_and_steps_by_hand(wrap):
    model, seen = wrap(Net()), []
    flat = nn.utils.parameters_to_vector(model.parameters()).detach()
    nn.utils.vector_to_parameters(flat, model.parameters())
    for step in range(2):
        model(own_rows(step)).square().mean().backward()
        seen.append(flat.clone())
        for x in model.parameters():
            x.data.sub_(x.grad, alpha=0.1)
    return seen


def own_values_after_a_step_that_raises(wrap):
    model = wrap(Net())
    optimizer = torch.optim.Adam(model.parameters())
    optimizer.param_groups[0]["betas"] = None
    model(own_rows()).sum().backward()
    pytest.raises(TypeError, optimizer.step)
    model(own_rows()).sum().backward()
    return model.module.a.weight.detach().clone().add_(own_rows(0, 15))


def nested_passes(wrap):
    return train(wrap(Checkpointed()), steps=2)


def a_call_that_syncs_and_one_that_does_not(wrap):
    model = wrap(Net())
    first = model(own_rows())
    with model.no_sync():
        second = model(own_rows(1))
    (first * second).mean().backward()
    return gradients(model)


def one_rank_drops_the_averages(wrap):
    model = wrap(Net())
    for step in range(3):
        model(own_rows(step)).square().mean().backward()
        if dist.get_rank() == 1 and step < 2:
            model.zero_grad(set_to_none=bool(step))
    return gradients(model)


def gradients_in_a_flat_buffer(wrap):
    parameters = list((model := wrap(Net())).parameters())
    flat, optimizer = torch.zeros(sum(x.numel() for x in parameters)), torch.optim.SGD(parameters, 0.1)
    for x, part in zip(parameters, flat.split([x.numel() for x in parameters]), strict=True):
        x.grad = part.view(x.shape)
    for step in range(2):
        flat.zero_()
        model(own_rows(step)).square().mean().backward()
        flat.div_(flat.norm())
        optimizer.step()
    return flat, parameters


def a_hook_that_clips_the_accumulated_gradient(wrap):
    def clip(x):
        x.grad.clamp_(-0.05, 0.05)

    (model := wrap(Net())).module.b.weight.register_post_accumulate_grad_hook(clip)
    for step in range(4):
        with contextlib.nullcontext() if step % 2 else model.no_sync():
            model(own_rows(step)).square().mean().backward()
    return gradients(model)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize(
    "script",
    [
        buffers_that_are_not_broadcast,
        rows_that_each_rank_renormalizes,
        a_perturbation_that_is_undone,
        a_pass_at_each_ranks_own_weights,
        own_values_that_the_script_reduces,
        own_weights_that_are_wrapped_again,
        copies_that_each_rank_trains,
        a_copy_in_the_models_optimizer,
        a_flat_vector_and_steps_by_hand,
        own_values_after_a_step_that_raises,
        nested_passes,
        a_call_that_syncs_and_one_that_does_not,
        one_rank_drops_the_averages,
        gradients_in_a_flat_buffer,
        a_hook_that_clips_the_accumulated_gradient,
    ],
)
def test_a_script_gives_ddps_numbers(two, script, strategy):
    two.run(same_as_ddp, script, strategy=strategy)


def a_pass_through_the_module_alone(wrap):
    model = wrap(Net())
    model(own_rows()).square().mean().backward()
    model.zero_grad()
    model.module(own_rows(1)).square().mean().backward()
    return gradients(model)


def test_a_pass_after_the_one_that_synced_keeps_each_ranks_gradient(two):
    two.run(same_as_ddp, a_pass_through_the_module_alone, strategy="ddp")


def gradients_that_are_held_across_no_sync(wrap):
    model, held, seen = wrap(Net()), [], []
    for step in range(2):
        with model.no_sync():
            model(own_rows(step)).square().mean().backward()
        held = held or [x.grad for x in model.parameters()]
        model(own_rows(step + 2)).square().mean().backward()
        seen.append(as_data(held))
        model.zero_grad(set_to_none=False)
    return seen


def test_a_gradient_that_the_script_holds_gets_the_average(two):
    two.run(same_as_ddp, gradients_that_are_held_across_no_sync, strategy="ddp")


def unequal_from_the_start():
    torch.manual_seed(dist.get_rank())
    with pytest.raises(autopar.UsageError, match="init_sync=False"):
        autopar.DistributedDataParallel(Net(), init_sync=False, backend="eager", hardware=HARDWARE)


def test_weights_that_differ_and_are_not_to_be_broadcast_are_refused(two):
    two.run(unequal_from_the_start)


def sharded():
    return autopar.DistributedDataParallel(Net(), backend="eager", hardware=HARDWARE, strategy="fsdp")


def refusals():
    def after_an_own_pass():
        with (model := sharded()).no_sync():
            model(own_rows()).sum().backward()
        return model, model.module.a.weight.grad

    with pytest.raises(autopar.UsageError, match="does not sync"):
        dist.all_reduce(after_an_own_pass()[1], dist.ReduceOp.MAX)
    with pytest.raises(autopar.UsageError, match="in different ways"):
        dist.all_reduce(after_an_own_pass()[1].mul_(1 + dist.get_rank()))
    model, _ = after_an_own_pass()
    if dist.get_rank():
        model.zero_grad()
    with pytest.raises(autopar.UsageError, match="in different ways"):
        model(own_rows()).sum().backward()

    (model := sharded()).module.b.bias.data.copy_(own_rows().mean(0))
    with pytest.raises(autopar.UsageError, match=r"have not done the same to b\.bias"):
        train(model, steps=1)

    (model := sharded())(own_rows()).sum().backward()
    with pytest.raises(autopar.UsageError, match="another setting of the optimizer"):
        torch.optim.SGD(model.parameters(), weight_decay=0.1 * dist.get_rank()).step()

    other, net = nn.Linear(8, 15).requires_grad_(False), Net()
    net.a.weight = other.weight
    model = autopar.DistributedDataParallel(net, backend="eager", hardware=HARDWARE, strategy="fsdp")
    model(own_rows()).sum().backward()
    other.weight.data.mul_(2)
    with pytest.raises(autopar.UsageError, match="another model had it too"):
        model(own_rows())


def test_what_sharded_state_cannot_hold_is_refused(two):
    two.run(refusals)


def two_passes_after_two_calls():
    model, plain = sharded(), Net()
    plain.load_state_dict({name: x.full_tensor() for name, x in model.module.state_dict().items()})
    for loss in [model(own_rows(step)).square().mean() for step in range(2)]:
        loss.backward()
    for step in range(2):
        (plain(own_rows(step)).square().mean() / 2).backward()
    dist.all_reduce(plain.a.weight.grad)
    torch.testing.assert_close(model.module.a.weight.grad.full_tensor(), plain.a.weight.grad)


def test_each_pass_through_a_call_that_syncs_is_averaged(two):
    two.run(two_passes_after_two_calls)


def collected_during_a_sync():
    models, world = [sharded()], all_hosts()
    train(models[0], steps=1)
    group, dropped = world.control_group, weakref.ref(models[0])
    all_reduce = group.tree.all_reduce

    def collecting(*args):
        models.clear()
        gc.collect()
        return all_reduce(*args)

    with mock.patch.object(group.tree, "all_reduce", collecting):
        assert world.gather(world.rank) == [0, 1]
    gc.collect()
    assert dropped() is None


def test_a_dropped_model_may_be_collected_during_a_sync(two):
    two.run(collected_during_a_sync)
