"""`autopar.DistributedDataParallel` gives the numbers of torch's class, with whole state and with sharded."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
from torch import nn

import autopar
from tests.ddp_twins import HARDWARE, Net, as_data, own_rows, same_as_ddp, train
from tests.models import llama, text


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters()}


class Images(Net):
    def forward(self, images):
        return torch.stack([Net.forward(self, image).mean(0) for image in images])


def lists_of_unequal_lengths(wrap):
    rank = dist.get_rank()
    return train(wrap(Images()), draw=lambda step: [[own_rows(step, 3 + i + rank) for i in range(2 + rank)]])


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(5))

    def forward(self, x, order):
        for index in order:
            x = self.layers[index](x).tanh()
        return x


def layers_in_another_order_on_each_rank(wrap):
    """No rank uses the last, so weight decay must leave that alone."""
    orders = [(0, 1, 2), (3, 2, 0, 1), (1,)]
    model = wrap(Branches(), find_unused_parameters=True)
    return train(model, draw=lambda step: [own_rows(step), orders[(step + dist.get_rank()) % 3]])


def batch_norm_by_rank(wrap):
    model = wrap(nn.Sequential(nn.Linear(8, 6, bias=False), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 2)))
    return train(model), model.eval()(own_rows())


class Contrastive(Net):
    def forward(self, x):
        h = self.a(x)
        return self.b(
            self.norm(h @ torch.cat(differentiable.all_gather(h)).t() @ torch.cat(differentiable.all_gather(h)))
        )


def collectives_in_both_passes(wrap):
    return train(wrap(Contrastive()))


def accumulation(wrap, passes=lambda: 2):
    model = wrap(Net())
    for discards in (True, False):
        with model.no_sync():
            for index in range(2 if discards else passes()):
                model(own_rows(index)).square().mean().backward()
        if discards:
            model.zero_grad()
    model(own_rows(7, 3)).square().mean().backward()
    model(own_rows(8)).sum().backward()
    return nn.utils.clip_grad_norm_(model.parameters(), 0.1), gradients(model)


def a_last_pass_in_the_steps_closure(wrap):
    """As Lightning accumulates."""
    model = wrap(Net())
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for step in range(2):
        with model.no_sync():
            model(own_rows(step)).square().mean().backward()
        optimizer.step(lambda: model(own_rows(7)).square().mean().backward())
        optimizer.zero_grad()
    return model.state_dict()


def unequal_accumulation(wrap):
    return accumulation(wrap, passes=dist.get_rank)


def hooks_and_a_penalty(wrap):
    """A hook sees the rank's own gradient, as does `autograd.grad`."""
    model, seen = wrap(Net()), []
    model.module.a.weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
    model.module.b.bias.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
    loss = model(own_rows()).square().mean() + model.module.b.weight.abs().sum() * dist.get_rank()
    own = torch.autograd.grad(loss, model.module.norm.weight, retain_graph=True)
    loss.backward()
    return own, seen, gradients(model)


class Shifted(Net):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Parameter(torch.ones(4, 8)), nn.Parameter(torch.ones(4, 8))

    def forward(self, x):
        return super().forward(x + self.first + self.second)


def one_gradient_for_an_input_and_two_weights(wrap):
    model, x = wrap(Shifted()), own_rows().requires_grad_()
    model(x.clone()).square().mean().backward()  # with a leaf, the call would run uncompiled
    return x.grad, gradients(model)


def a_gradient_penalty(wrap):
    model, x = wrap(Net()), own_rows().requires_grad_()
    (slope,) = torch.autograd.grad((out := model(x)).sum(), x, create_graph=True)
    (out.mean() + slope.square().mean()).backward()
    return gradients(model)


def several_models_and_one_optimizer(wrap):
    return train(nn.Sequential(*(wrap(nn.Linear(8, 8)) for _ in range(4))), steps=2)


def gradients_that_the_script_reduces(wrap):
    model = wrap(Net())
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with model.no_sync():
        model(own_rows()).square().mean().backward()
    for p in model.parameters():
        dist.all_reduce(p.grad)
        p.grad /= dist.get_world_size()
    optimizer.step()
    return model.state_dict()


def fewer_batches_on_one_rank(wrap, divides_by_all=True):
    model = wrap(nn.Sequential(nn.Linear(8, 6, bias=False), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 2)))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with model.join(divide_by_initial_world_size=divides_by_all):
        for step in range(1 + 2 * dist.get_rank()):
            model(own_rows(step)).square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step(), optimizer.zero_grad()
    return model.state_dict()


def fewer_batches_and_a_mean_over_the_rest(wrap):
    return fewer_batches_on_one_rank(wrap, divides_by_all=False)


def a_language_model(wrap):
    model = wrap(llama())
    torch.manual_seed(dist.get_rank())
    out = model(**text())
    out.loss.backward()
    return out.loss, out.logits, gradients(model)


def a_model_that_torch_has_compiled(wrap):
    return train(wrap(torch.compile(Net(), backend="eager")), steps=2)


def copies_and_files(wrap):
    model = wrap(Net())
    train(model, steps=1)
    average, file = copy.deepcopy(model.module), io.BytesIO()
    torch.save(model.module, file)
    stored = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert type(stored) is Net and type(stored.a.weight) is nn.Parameter
    return average(own_rows()), stored(own_rows()), copy.deepcopy(model).state_dict()


class Rows(nn.Embedding):
    def __init__(self):
        super().__init__(6, 4, sparse=True)

    def forward(self, rows):
        dist.barrier()
        return super().forward(rows)


def sparse_rows_with_no_gradient(wrap):
    """SparseAdam moves a row that was looked up, also by a zero. The barrier keeps the lookup out of the graph."""
    model = wrap(Rows())
    optimizer = torch.optim.SparseAdam(model.parameters(), 0.1)
    for weight in (1.0, 0.0):
        (model(torch.tensor([dist.get_rank(), 3])) * weight).sum().backward()
        optimizer.step(), optimizer.zero_grad()
    return model.state_dict()


SCRIPTS = [
    sparse_rows_with_no_gradient,
    lists_of_unequal_lengths,
    layers_in_another_order_on_each_rank,
    batch_norm_by_rank,
    collectives_in_both_passes,
    accumulation,
    unequal_accumulation,
    a_last_pass_in_the_steps_closure,
    hooks_and_a_penalty,
    one_gradient_for_an_input_and_two_weights,
    a_gradient_penalty,
    several_models_and_one_optimizer,
    gradients_that_the_script_reduces,
    fewer_batches_on_one_rank,
    fewer_batches_and_a_mean_over_the_rest,
    a_model_that_torch_has_compiled,
    copies_and_files,
]
SMALL_BUCKETS = 2**15


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_gives_ddps_numbers(two, script, strategy):
    two.run(same_as_ddp, script, strategy=strategy)


@pytest.mark.parametrize("script", [layers_in_another_order_on_each_rank, unequal_accumulation])
def test_ranks_reduce_in_the_middle_of_different_passes(three, script):
    three.run(same_as_ddp, script, strategy="fsdp", memory=SMALL_BUCKETS)


def test_a_language_model_gives_ddps_numbers(two):
    two.run(same_as_ddp, a_language_model, strategy="fsdp")


@pytest.mark.parametrize("offload", ["optimizer", "all"])
def test_shards_can_be_offloaded(two, offload, tmp_path):
    two.run(same_as_ddp, batch_norm_by_rank, strategy="fsdp", offload=offload, offload_to=tmp_path)


def held_under(cap):
    tower = nn.Sequential(*(nn.Linear(256, 256) for _ in range(16)))
    model = autopar.DistributedDataParallel(tower, backend="eager", hardware=HARDWARE, memory=cap)
    model(torch.ones(2, 256)).sum().backward()
    assert model.module is tower and isinstance(model, nn.parallel.DistributedDataParallel)
    assert model.plan.peak_memory <= model.plan.predicted.memory_cap == cap
    return sum(p.grad.to_local().numel() for p in tower.parameters()) / sum(p.numel() for p in tower.parameters())


def test_the_cap_decides_whether_the_state_is_sharded(two):
    assert two.run(held_under, 40 * 2**20) == [1, 1]
    assert two.run(held_under, 12 * 2**20) == [0.5, 0.5]


def under_the_cap_that_is_named(rows):
    def step(cap):
        tower = nn.Sequential(*(nn.Linear(64, 64) for _ in range(4)))
        model = autopar.DistributedDataParallel(tower, backend="eager", hardware=HARDWARE, memory=cap)
        model(torch.ones(rows, 64)).sum().backward()
        return model

    with pytest.raises(autopar.InfeasibleError, match="this rank's call needs") as caught:
        step(1000)
    cap = caught.value.min_memory
    assert f"memory={cap}" in str(caught.value)
    model = step(cap)
    assert 0.9 * cap < model.plan.peak_memory <= cap
    return next(model.parameters()).to_local().numel() / 64**2


@pytest.mark.parametrize(("rows", "share"), [(8, 0.5), (1024, 1)])
def test_the_cap_that_an_error_names_fits_though_it_has_larger_buckets_or_whole_state(two, rows, share):
    assert two.run(under_the_cap_that_is_named, rows) == [share, share]


def predicts_its_waits():
    model = autopar.DistributedDataParallel(Net(), backend="eager", hardware=HARDWARE, strategy="fsdp")
    train(model, steps=5)
    time = model.plan.predicted.time
    assert "offload" not in time
    assert autopar.metrics(model).predicted_waiting_time == pytest.approx(time["communication"])
    assert time["communication"] > 0


def test_gathers_and_reductions_are_predicted_as_communication(two):
    two.run(predicts_its_waits)


def resumes(path, is_unwrapped):
    def fresh(seed):
        torch.manual_seed(seed)
        model = autopar.DistributedDataParallel(Net(), backend="eager", hardware=HARDWARE, strategy="fsdp")
        return model, torch.optim.AdamW(model.parameters(), 0.01)

    def stored(model, optimizer):
        return model.module if is_unwrapped else model, optimizer

    def step(model, optimizer):
        model(own_rows()).square().mean().backward()
        optimizer.step(), optimizer.zero_grad()
        return model(own_rows())

    step(*(first := fresh(0)))
    autopar.save(path, *stored(*first))
    autopar.load(path, *stored(*(second := fresh(1))))
    torch.testing.assert_close(step(*second), step(*first), rtol=0, atol=0)


@pytest.mark.parametrize("is_unwrapped", [False, True])
def test_autopars_checkpoints_take_it(two, tmp_path, is_unwrapped):
    two.run(resumes, tmp_path / "run", is_unwrapped)


def resumes_with_heads_of_its_own(path):
    def build():
        body = autopar.DistributedDataParallel(Net(), backend="eager", hardware=HARDWARE, strategy="fsdp")
        average = copy.deepcopy(body.module.norm).requires_grad_(False)
        torch.manual_seed(dist.get_rank())
        model = nn.Sequential(body, nn.Linear(8, 3 + dist.get_rank()))
        return nn.ModuleList([model, average]), torch.optim.Adam(model.parameters())

    everything, optimizer = build()
    everything[0](own_rows()).square().mean().backward()
    optimizer.step()
    everything[1].weight.add_(own_rows(0, 15)[:, 0])
    autopar.save(path, everything, optimizer)
    autopar.load(path, *(again := build()))
    found, expected = (as_data([x.state_dict(), y.state_dict()["state"]]) for x, y in (again, (everything, optimizer)))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_each_rank_gets_back_its_own_weights_and_their_moments(two, tmp_path):
    two.run(resumes_with_heads_of_its_own, tmp_path)


def draws_after_resuming(path):
    model = autopar.DistributedDataParallel(Net(), backend="eager", hardware=HARDWARE)
    torch.manual_seed(1 + dist.get_rank())
    autopar.load(path, model.module)
    return torch.rand(()).item()


def test_ranks_that_are_seeded_apart_stay_so_on_resuming_from_fewer(two, tmp_path):
    autopar.save(tmp_path, Net())
    first, second = two.run(draws_after_resuming, tmp_path)
    assert first == torch.rand(()).item() != second


def mistakes():
    options = {"backend": "eager", "hardware": HARDWARE}
    with pytest.raises(autopar.UsageError, match="does not take strategy='tp'"):
        autopar.DistributedDataParallel(Net(), strategy="tp", **options)
    with pytest.raises(autopar.UsageError, match="unknown option 'memroy'"):
        autopar.DistributedDataParallel(Net(), memroy="1GiB", **options)
    model = autopar.DistributedDataParallel(Net(), **options)
    with pytest.raises(autopar.UsageError, match="communication hook"):
        model.register_comm_hook(None, print)
    model.module(own_rows()).sum().backward()
    with pytest.raises(autopar.UsageError, match="would drift apart"):
        torch.optim.SGD(model.parameters(), 0.1).step()


def test_mistakes_are_named(two):
    two.run(mistakes)


def reads_between_passes():
    model = autopar.DistributedDataParallel(Net(), backend="eager", hardware=HARDWARE, strategy="fsdp")
    optimizer, weight = torch.optim.SGD(model.parameters(), 0.1), model.module.a.weight
    with model.no_sync():
        model(own_rows()).sum().backward()
    weight.grad.div_(2)
    for use in (weight.grad.norm, weight.grad.full_tensor, lambda: weight + weight.grad[0], optimizer.step):
        with pytest.raises(autopar.UsageError, match=r"gradient of a\.weight after a backward pass that does not sync"):
            use()
    model(own_rows()).sum().backward()
    return float(weight.grad.norm())


def test_sharded_gradients_do_not_pass_for_a_ranks_own(two):
    assert len(set(two.run(reads_between_passes))) == 1
