"""Memory that a parameter shares with another tensor stays shared, or an error says that it cannot."""

import copy
import io
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

import autopar
from tests.models import Lambda
from tests.parity import SLOW_CHIPS, assert_trains_alike, whole

OPTIONS = {"backend": "eager", "hardware": SLOW_CHIPS, "strategy": "fsdp"}


def tied():
    torch.manual_seed(0)
    model = Lambda(
        lambda m, x: m.up(m.down(x).tanh()) + m.other(x) * m.target, down=nn.Linear(8, 4), up=nn.Linear(4, 8)
    )
    model.other, model.up.weight = nn.Linear(8, 8), nn.Parameter(model.down.weight.t())
    model.target = model.up.bias.detach()
    return model, [model.other.weight.detach()[1:, 2], model.state_dict()["other.weight"]]


def follows():
    (model, ours), (plain, theirs) = tied(), tied()
    compiled = autopar.compile(model, **OPTIONS)
    assert_trains_alike(compiled, plain, lambda: {"x": torch.randn(4, 8)}, steps=3)
    torch.testing.assert_close(list(map(whole, ours)), theirs)
    assert compiled.other.weight.placements[0].is_shard()
    assert len({p.data_ptr() for p in (compiled.other.weight, compiled.other.bias, ours[1])}) == 2


def test_views_from_before_compile_follow_the_weights(two):
    two.run(follows)


def assigned():
    found = []
    for is_compiled in (True, False):
        torch.manual_seed(0)
        model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)), torch.randn(2, 4)
        array = model[2].weight.detach().numpy()
        model = autopar.compile(model, **OPTIONS) if is_compiled else model
        model[0].weight.data = given = torch.randn(4, 4)
        nn.utils.vector_to_parameters(vector := torch.randn(20), model[1].parameters())
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(2):
            model(x).square().mean().backward()
            optimizer.step()
            given.mul_(0.5)
        found.append([whole(given).clone(), whole(model[0].weight).clone(), vector.clone(), torch.tensor(array)])
        model[1].weight.data.mul_(2)
        model(x)
        found[-1].append(vector)
    torch.testing.assert_close(*found)


def held_as_arrays():
    found = []
    for is_compiled in (True, False):
        torch.manual_seed(0)
        model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.randn(2, 4)
        model = autopar.compile(model, **OPTIONS, example_args=x) if is_compiled else model
        arrays = [model[0].weight.detach().numpy(), model[1].weight.data[1].numpy()[1:]]
        arrays += [model[1].weight.detach().numpy()] if dist.get_rank() == 0 else []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(2):
            model(x).square().mean().backward()
            optimizer.step()
        model[0].weight.data.mul_(2)
        model(x)
        found.append([torch.tensor(array) for array in arrays])
    torch.testing.assert_close(*found)

    model = autopar.compile(model, **OPTIONS, example_args=x)
    for use in (lambda: model(x), lambda: torch.save(model.state_dict(), io.BytesIO())):
        with warnings.catch_warnings(action="ignore"):  # torch's own, that the array is read-only
            torch.from_numpy(model[0].weight.detach().numpy()).neg_()
        with pytest.raises(autopar.UsageError, match="through `torch.from_numpy`"):
            use()


def test_a_parameters_array_follows_training_and_refuses_a_write_through_torch(two):
    two.run(held_as_arrays)


def test_memory_that_a_plain_parameter_would_share_follows_training(two):
    two.run(assigned)


def cut_up():
    found = []
    for wrap in (lambda m: autopar.compile(m, **OPTIONS), lambda m: m):
        torch.manual_seed(0)
        model, x = wrap(nn.Sequential(nn.Linear(4, 4, False), nn.Linear(4, 4, False))), torch.randn(2, 4)
        model(x)
        first = model[0].weight.data
        model[0].weight, model[1].weight = nn.Parameter(first[:2]), nn.Parameter(first[2:].t())
        parameters = list(model.parameters())
        model(x).sum().backward()
        torch.optim.SGD(parameters, 1).step()
        found.append([whole(t).tolist() for p in parameters for t in (p, p.grad)] + model(x).tolist())
    torch.testing.assert_close(*found)
    compiled = autopar.compile(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), **OPTIONS)
    compiled[1].weight = nn.Parameter(compiled[0].weight.data.t())
    with pytest.raises(autopar.UsageError, match="1.weight is a view of a sharded tensor"):
        compiled(x)


def test_new_parameters_may_be_views_of_one_that_has_gone(two):
    two.run(cut_up)


def refusals():
    compiled, x = autopar.compile(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), **OPTIONS), torch.randn(2, 4)
    with pytest.raises(autopar.UsageError, match="a view of 0.weight"):
        compiled[1].weight.data = compiled[0].weight.data.t()
    nn.utils.vector_to_parameters(vector := torch.randn(40), compiled.parameters())
    compiled(x)
    vector += 1
    with pytest.raises(autopar.UsageError, match="changed a tensor whose memory 0.weight had"):
        compiled(x)


def test_memory_that_comes_to_be_shared_later_is_refused(two):
    two.run(refusals)


def test_so_are_offloading_and_the_meta_device(tmp_path):
    with pytest.raises(autopar.UsageError, match="shares memory with .* cannot be offloaded"):
        autopar.compile(tied()[0], offload="parameters", offload_to=tmp_path)
    with torch.device("meta"), pytest.raises(autopar.UsageError, match="down.weight shares memory with up.weight"):
        autopar.compile(tied()[0])


def prior(layer):
    layer.bias.data.fill_(-4)


class Detector(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 4))
        prior(self[0])


class RepeatingDetector(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 4))
        self.reset_parameters()

    def reset_parameters(self):
        prior(self[0])


def test_initialization_through_data_on_the_meta_device_is_repeated_or_refused():
    with torch.device("meta"):
        forgetting, repeating = Detector(), RepeatingDetector()
    with pytest.raises(autopar.UsageError, match=r"uses `.data` at .*test_aliases.py"):
        autopar.compile(forgetting)
    assert autopar.compile(repeating)[0].bias.tolist() == [-4] * 4


class Sampler(nn.Linear):
    def generate(self, x):
        self.weight.data.clamp_(-0.1, 0.1)
        return self(x).log_softmax(-1)[:, 0]


def generates():
    compiled, plain, x = autopar.compile(Sampler(4, 4), **OPTIONS), Sampler(4, 4), torch.randn(2, 4)
    compiled.load_state_dict(plain.state_dict())
    for model in (compiled, plain):
        (model(x).detach().sum() + model.generate(x).sum()).backward()
    torch.testing.assert_close([whole(compiled.weight), whole(compiled.weight.grad)], [plain.weight, plain.weight.grad])


def test_a_models_own_generate_keeps_its_gradients_and_its_writes(two):
    two.run(generates)


def taken_before(wrap):
    """Lists, keys and hooks' handles from before `compile`, also of a layer that is frozen then."""
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 4)), torch.randn(2, 4)
    old, entry = list(model.parameters()), model.state_dict()["0.bias"]
    masks, handle = {p: torch.rand_like(p) for p in old[::2]}, old[-1].register_hook(torch.zeros_like)
    model, optimizer = wrap(model), torch.optim.SGD(old, 0.1, momentum=0.9)
    for _ in range(2):
        model(x).square().sum().backward()
        for p in (p for p in model.parameters() if p in masks and p.requires_grad):
            p.grad.mul_(masks[p])
        optimizer.step()
        handle.remove()
        entry.mul_(0.5)
        old[0].requires_grad, old[2].data = True, old[2].data * 2
    found = [*model.parameters(), *copy.deepcopy(old), optimizer.state[old[0]]["momentum_buffer"]]
    return [whole(p).tolist() for p in found]


def what_was_taken_before():
    torch.testing.assert_close(taken_before(lambda m: autopar.compile(m, **OPTIONS)), taken_before(lambda m: m))
    shared = nn.Linear(4, 4).requires_grad_(False)
    (other := nn.Linear(4, 4)).weight, wanted = shared.weight, shared.weight.clone()
    old, compiled = list(shared.parameters()), autopar.compile(shared, **OPTIONS)
    assert type(other.weight) is nn.Parameter and torch.equal(other.weight, wanted)
    with pytest.raises(ValueError, match="more than one parameter group"):
        torch.optim.SGD([{"params": old}, {"params": [p for p in compiled.parameters() if p.ndim == 1]}])


def test_what_the_script_took_before_compile_stands_for_the_new_parameters(two):
    two.run(what_was_taken_before)


def changes_a_frozen_parameter_of_two_models():
    for compiles_both in (False, True):
        first, second, x = nn.Linear(4, 4), nn.Linear(4, 4), torch.ones(2, 4)
        second.weight = first.weight.requires_grad_(False)
        first = autopar.compile(first, **OPTIONS)
        second = autopar.compile(second, **OPTIONS) if compiles_both else second
        for model in (first, second):
            nn.init.constant_(model.weight, 2)
        first(x), second(x)
        first.weight.fill_(3)
        with pytest.raises(autopar.UsageError, match="weight was frozen and another model had it too"):
            (second if compiles_both else first)(x)
        with pytest.raises(autopar.UsageError, match="weight was frozen and another model had it too"):
            second(x)
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    second.weight = first.weight.requires_grad_(False)
    first = autopar.compile(first, **OPTIONS)
    first(x), second.weight.data.sum(), first(x), second.weight.data.mul_(2)
    with pytest.raises(autopar.UsageError, match="weight was frozen and another model had it too"):
        first(x)
    first.weight.mul_(2)
    torch.testing.assert_close(second(x) - second.bias, first(x) - first.bias)
    assert type(second.weight) is nn.Parameter


def test_a_frozen_parameter_that_two_models_have_must_stay_equal(two):
    two.run(changes_a_frozen_parameter_of_two_models)


class OnSphere(nn.Parameter):
    def __init__(self, *_):
        self.radius = 2.0

    def project(self):
        self.mul_(self.radius / self.norm())


class Doubling(nn.Parameter):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs or {})
        return result * 2 if func is nn.functional.linear else result


class Projecting(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        super().step()
        for x in self.param_groups[0]["params"]:
            if isinstance(x, OnSphere):
                x.project()


def with_a_subclass(kind):
    found = []
    for wrap in (lambda m: autopar.compile(m, **OPTIONS), lambda m: m):
        torch.manual_seed(0)
        layer = nn.Linear(8, 8)
        layer.weight = kind(layer.weight.detach().clone())
        optimizer = Projecting((model := wrap(layer)).parameters(), lr=0.1)
        for _ in range(2):
            model(torch.randn(4, 8)).square().mean().backward()
            optimizer.step()
        Projecting((twin := copy.deepcopy(model)).parameters(), lr=0.1).step()
        assert isinstance(twin.weight, kind) and not isinstance(model.weight.detach(), nn.Parameter)
        found.append([whole(x).detach() for x in (*model.parameters(), *twin.parameters())])
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("kind", [OnSphere, Doubling])
def test_a_sharded_parameter_keeps_its_class(two, kind):
    two.run(with_a_subclass, kind)


class Traced(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return super().__torch_function__(func, types, args, kwargs)


def with_a_tensors_subclass():
    layer = nn.Linear(8, 8)
    layer.weight = nn.Parameter(layer.weight.detach().as_subclass(Traced))
    with pytest.raises(autopar.UsageError, match="would lose its own operators"):
        autopar.compile(layer, **OPTIONS)


def test_a_parameter_that_would_lose_its_operators_is_refused(two):
    two.run(with_a_tensors_subclass)
