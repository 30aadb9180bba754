"""One rank may read, save and evaluate by itself, whatever the others do meanwhile."""

import copy
import gc
import io
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from torch import nn

import autopar
from autopar.distributed import deputy
from tests.ddp_twins import HARDWARE, Net, as_data, same_as_ddp, train
from tests.models import Stack, llama

X = torch.linspace(-2, 2, 48).view(6, 8).sin()


def through_a_file(item):
    torch.save(item, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def save(model, optimizer):
    return through_a_file([model.state_dict(), optimizer.state_dict()["state"], list(model.parameters())])


def save_narrow_copies(model, _):
    return safetensors.torch.load(safetensors.torch.save({k: x.cpu().half() for k, x in model.state_dict().items()}))


def log(model, _):
    pairs = [(p.detach(), p.grad) for p in model.parameters()]
    return [(p.norm().item(), (g / (p.abs() + 1)).square().sum(), g.std(), p.flatten()[:2].tolist()) for p, g in pairs]


@torch.no_grad()
def evaluate(model, _):
    return [model.eval()(X[:rows]) for rows in (5, 3, 5)]


@torch.no_grad()
def swap_by_copying(model, _):
    stored = [p.detach().cpu().clone() for p in model.parameters()]
    for p in model.parameters():
        p.mul_(0.5).add_(0.1)
    found = evaluate(model, _)
    for p, own in zip(model.parameters(), stored, strict=True):
        p.data.copy_(own)
    return found


@torch.no_grad()
def swap_by_assigning(model, _):
    stored = [p.data for p in model.parameters()]
    for p in model.parameters():
        p.data = p.data.tanh()
    found = evaluate(model, _)
    for p, own in zip(model.parameters(), stored, strict=True):
        p.data = own
    return found


def swap_through_files(model, _):
    stored = through_a_file(model.state_dict())
    model.load_state_dict({name: x * 2 for name, x in stored.items()})
    found = evaluate(model, _)
    model.load_state_dict(stored)
    return found


def keep_an_average(model, _):
    """The copy exists on this rank only, and outlives the weights that it was made of."""
    inner = getattr(model, "module", model)
    if "average" not in vars(model):
        vars(model)["average"] = {name: p.detach().clone() for name, p in inner.named_parameters()}
    for name, p in inner.named_parameters():
        model.average[name].lerp_(p.detach(), 0.3)
    return model.average


def swap_vectors(model, _):
    vector = nn.utils.parameters_to_vector(model.parameters()).detach()
    nn.utils.vector_to_parameters(vector * 2, model.parameters())
    found = evaluate(model, None)
    nn.utils.vector_to_parameters(vector, model.parameters())
    return found


@torch.inference_mode()
def save_in_inference_mode(model, optimizer):
    weight = next(model.parameters())
    return save(model, optimizer), weight.to("cpu", torch.half), weight.t().reshape(-1), weight[0, 1].item()


def save_as_torchscript(model, _):
    torch.jit.save(torch.jit.trace(model, X, check_trace=False), file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))(X)


WORK = [
    save,
    save_narrow_copies,
    log,
    evaluate,
    swap_by_copying,
    swap_by_assigning,
    swap_through_files,
    keep_an_average,
]
MORE_WORK = [swap_vectors, save_in_inference_mode, save_as_torchscript]


def by_one(work, waits, rank=0):
    def hook(model, optimizer):
        found = None
        if dist.get_rank() == rank:
            time.sleep(0.01)  # so that the others get as far ahead as they can
            found = as_data(work(model, optimizer))
        if waits:
            dist.barrier()
        return found

    return hook


def under_ddp(wrap, work, waits):
    def unwrapped(model, optimizer):
        return work(model.module, optimizer)

    model = wrap(Net())
    return train(model, after_backward=by_one(log, waits, 1), after_step=by_one(unwrapped, waits))


@pytest.mark.parametrize("waits", [True, False])
@pytest.mark.parametrize("work", WORK + MORE_WORK)
def test_under_ddp_it_gives_ddps_result(two, work, waits):
    two.run(same_as_ddp, under_ddp, work, waits, strategy="fsdp")


def under_a_plan(mesh, options):
    found = []
    for is_compiled in (False, True):
        torch.manual_seed(0)
        model = (
            autopar.compile(Stack(), mesh, backend="eager", hardware=HARDWARE, **options) if is_compiled else Stack()
        )
        hooks = [by_one(work, index % 2, index % dist.get_world_size()) for index, work in enumerate(WORK)]

        def all_work(*both, hooks=hooks):
            return [hook(*both) for hook in hooks]

        found.append(as_data(train(model, 2, after_step=all_work, draw=lambda _: [X])))
    torch.testing.assert_close(found[1], found[0], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    "options", [{"strategy": "tp"}, {"stages": 2, "microbatches": 2}, {"strategy": "ddp", "accumulate": 2}]
)
def test_it_holds_under_each_plan(two, options):
    two.run(under_a_plan, None, options)


def test_it_holds_with_offload(two, tmp_path):
    two.run(under_a_plan, None, {"strategy": "fsdp", "offload": "parameters", "offload_to": tmp_path})


@pytest.mark.parametrize("strategy", ["fsdp", "tp"])
def test_it_holds_on_two_axes(four, strategy):
    four.run(under_a_plan, (2, 2), {"strategy": strategy})


def others_overwrite_what_it_saves(wrap):
    model = wrap(Net())
    averages = [[p.detach().clone() for p in model.parameters()] for _ in range(2)]

    def update(average):
        for mean, p in zip(average, model.parameters(), strict=True):
            mean.lerp_(p.detach(), 0.5)

    def after_step(*both):
        update(averages[0])
        saved = by_one(lambda *_: through_a_file(averages), waits=False)(*both)
        update(averages[1])
        for p in model.parameters():
            saved = [saved, by_one(lambda *_, p=p: p.grad.abs().max(), waits=False)(*both)]
            p.grad.zero_()
        return saved

    return train(model, after_step=after_step), averages


def test_a_rank_that_runs_ahead_never_mixes_two_steps(three):
    three.run(same_as_ddp, others_overwrite_what_it_saves, strategy="fsdp")


def others_drop_what_it_keeps(wrap):
    model, kept = wrap(Net()), []

    def keep(item):
        kept.extend([item] * (dist.get_rank() == 0))

    first = copy.deepcopy(model.state_dict())
    train(model, steps=1)
    keep(first)
    del first
    train(model, after_backward=lambda *_: keep(model.module.a.weight.grad))
    found = by_one(lambda *_: through_a_file(kept), waits=True)(model, None)
    train(model, after_step=lambda *_: keep(copy.deepcopy(model.state_dict())))
    return found, through_a_file(kept)


def saves_in_a_thread(wrap):
    saves = []

    def start(model, _):
        copies = {name: x.cpu().clone() for name, x in model.state_dict().items()}
        saves.append(pool.submit(lambda: [through_a_file({n: x.half() for n, x in copies.items()}) for _ in range(3)]))

    with ThreadPoolExecutor() as pool:
        return train(wrap(Net()), after_step=by_one(start, waits=False)), [x.result() for x in saves]


def narrows_the_model_and_trains_another(wrap):
    model = wrap(Net())
    found = by_one(lambda *_: through_a_file(model.half().state_dict()), waits=False)(model, None)
    return found, train(wrap(Net()), steps=1)


@pytest.mark.parametrize("script", [others_drop_what_it_keeps, saves_in_a_thread, narrows_the_model_and_trains_another])
def test_what_it_keeps_outlasts_the_step(two, script):
    two.run(same_as_ddp, script, strategy="fsdp")


def dropped_by_one_after_the_other():
    model = sharded_net()
    kept = model.a.weight.detach().clone()
    part = weakref.ref(kept.share)
    for rank in range(2):
        train(model, steps=1, draw=lambda _: [X])
        assert part().local.numel() < model.a.weight.numel()
        kept = None if dist.get_rank() == rank else kept
    model(X)
    assert part() is None


def test_a_copy_stays_sharded_until_the_last_rank_drops_it(two):
    two.run(dropped_by_one_after_the_other)


def accumulates_after_a_swap(wrap, then_all_load):
    model = wrap(Net())
    stored, optimizer = through_a_file(model.state_dict()), torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        by_one(swap_through_files, waits=True)(model.module, None)
        if then_all_load:
            model.load_state_dict(stored)
        with model.no_sync():
            model(X + dist.get_rank()).sum().backward()
        model(X).sum().backward()
        optimizer.step(), optimizer.zero_grad()
    return model.state_dict()


@pytest.mark.parametrize("then_all_load", [False, True])
def test_the_pass_after_a_swap_may_be_under_no_sync(two, then_all_load):
    two.run(same_as_ddp, accumulates_after_a_swap, then_all_load, strategy="fsdp")


def loads_and_broadcasts(wrap):
    model = wrap(Net())
    if dist.get_rank() == 0:
        model.module.load_state_dict(Net().state_dict())
    for p in model.parameters():
        dist.broadcast(p.data, 0)
    return train(model, 1)


def test_weights_that_one_rank_loads_can_be_broadcast(two):
    two.run(same_as_ddp, loads_and_broadcasts, strategy="fsdp")


def saves_and_generates(folder):
    plain, prompt = llama().eval(), torch.tensor([[5, 6, 7]])
    model = autopar.compile(copy.deepcopy(plain), backend="eager", hardware=HARDWARE, strategy="fsdp")
    model(input_ids=torch.cat([prompt, prompt]))
    if dist.get_rank() == 0:
        assert torch.equal(model.generate(prompt, max_new_tokens=4), plain.generate(prompt, max_new_tokens=4))
        model.save_pretrained(folder)
        stored = transformers.AutoModelForCausalLM.from_pretrained(folder)
        torch.testing.assert_close(stored.state_dict(), plain.state_dict(), rtol=0, atol=0)
    dist.barrier()


def test_it_generates_and_saves_a_language_model(two, tmp_path):
    two.run(saves_and_generates, tmp_path)


def sharded_net():
    model = autopar.compile(Net(), backend="eager", hardware=HARDWARE, strategy="fsdp")
    model(X).sum().backward()
    return model


def others_poll(path):
    model, deputy.GRACE = sharded_net(), 0.2
    try:
        if dist.get_rank() == 0:
            torch.save(model.state_dict(), path.with_suffix(".part"))
            path.with_suffix(".part").rename(path)
        while not path.exists():
            time.sleep(0.01)
    finally:
        deputy.GRACE = 10.0
    torch.testing.assert_close(torch.load(path), as_data(model.state_dict()), rtol=0, atol=0)


def test_the_others_may_poll_for_its_file(two, tmp_path):
    two.run(others_poll, tmp_path / "model.pt")


def cannot_work():
    model = sharded_net()
    if dist.get_rank() == 0:
        with pytest.raises(
            autopar.UsageError, match=r"rank 1 is waiting in a collective of the script's at .*test_alone"
        ):
            model(X)
    dist.barrier()
    kept = model.a.weight.detach().clone()
    if dist.get_rank() == 1:
        model.a.weight.data.mul_(2)
    for _ in range(2):
        with pytest.raises(autopar.UsageError, match=r"ranks 0 and 1 have not done the same to a\.weight"):
            model(X)
    model.a.weight.data.copy_(kept)
    model(X)
    assert model.a.weight.to_local().numel() < kept.numel()


def test_what_cannot_work_fails_at_once(two):
    two.run(cannot_work)


def memory_goes_with_the_model():

    model = sharded_net()
    part = weakref.ref(model.a.weight.share)
    del model
    gc.collect()
    deadline = time.monotonic() + 20
    while part() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert part() is None


def test_a_model_that_all_ranks_drop_is_freed(two):
    two.run(memory_goes_with_the_model)


def reads_a_large_output():
    model = autopar.compile(plain := nn.Linear(8, 2**18), backend="eager", hardware=HARDWARE, strategy="ddp")
    out = model(X)
    if dist.get_rank() == 0:
        torch.testing.assert_close(out[5], plain(X)[5])
    dist.barrier()
    out.square().mean().backward()
    return float(model.weight.grad.norm())


def test_it_reads_an_output_that_stays_sharded(two):
    assert len(set(two.run(reads_a_large_output))) == 1
