"""Any optimizer gives one device's result on sharded parameters, and its work on whole matrices is shared out."""

import copy
import io
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.distributed.tensor import DTensor
from torch.utils.flop_counter import FlopCounterMode

import autopar
from tests.parity import whole

HARDWARE = autopar.Hardware(flops=1e6, memory=2**36, memory_bandwidth=1e12, link_bandwidth=1e15, link_latency=0)


class Matrices(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @property
    def parameters(self):
        return [p for group in self.param_groups for p in group["params"] if p.grad is not None]

    def step(self, closure=None):
        loss = closure() if closure else None
        with torch.no_grad():
            self.update()
        return loss


class Orthogonal(Matrices):
    """Muon's iteration in full precision, with momentum alone for vectors. It writes to the gradients."""

    def update(self):
        for p in self.parameters:
            momentum = self.state[p].setdefault("momentum", torch.zeros_like(p))
            x = p.grad.add_(momentum.mul_(0.9).add_(p.grad))
            if p.ndim > 1:
                x = x.view(len(x), -1)
                x = x / x.norm(dim=(0, 1), keepdim=True)
                for _ in range(3):
                    x = 1.5 * x - 0.5 * x @ x.mT @ x
            p.data = p.data - 0.1 * x.reshape(p.shape)


class Shampoo(Matrices):
    """Its preconditioners are made as plain tensors, and lie in a list."""

    def update(self):
        for p in (p for p in self.parameters if p.ndim == 2):
            if not self.state[p]:
                self.state[p]["factors"] = [torch.eye(size, dtype=p.dtype) for size in p.shape]
            left, right = self.state[p]["factors"]
            left += p.grad @ p.grad.T
            right.addmm_(p.grad.T, p.grad)
            roots = [(q * values**-0.25) @ q.T for values, q in map(torch.linalg.eigh, (left, right))]
            p -= 0.1 * roots[0] @ p.grad @ roots[1]


class Grafted(Matrices):
    """Each update depends on a norm across all parameters, on a value that Python reads, and on random numbers."""

    def update(self):
        updates = [p.grad @ p.grad.T @ p.grad if p.ndim == 2 else p.grad for p in self.parameters]
        norm = torch.stack(torch._foreach_norm(updates)).norm()
        for p, update in zip(self.parameters, updates, strict=True):
            trust = float(p.norm()) if update.abs().max() > 1e-3 else 1.0
            along = (update.flatten()[None] @ p.flatten()[:, None]).squeeze_()
            p.sub_(update / norm * trust + 1e-3 * (along + torch.randn_like(update)), alpha=0.1)


class Buffered(Matrices):
    """It fills buffers of its own, one of which has a view, and has another formula for a `DTensor`."""

    def update(self):
        for p in (p for p in self.parameters if p.ndim == 2):
            momentum = self.state[p].setdefault("momentum", torch.zeros_like(p)).add_(p.grad)
            rate = 0.2 if any(isinstance(x, DTensor) for x in (p, p.grad, momentum, momentum * 2)) else 0.1
            x = momentum / momentum.norm(dim=(0, 1), keepdim=True)
            square, cube = torch.zeros(len(x), len(x), dtype=x.dtype), torch.empty(x.shape, dtype=x.dtype)
            torch.addmm(square, x, x.T, out=square)
            torch.mm(square, x, out=cube)
            first = (sums := torch.empty(len(x), dtype=x.dtype))[0]
            torch.sum(cube, 1, out=sums)
            p.sub_(cube + first, alpha=rate)


class Compiled(Matrices):
    """Part of it is under `torch.compile`, and it transposes in place."""

    cubed = staticmethod(torch.compile(lambda x: x @ x.T @ x, fullgraph=True, backend="eager"))

    def update(self):
        for p in (p for p in self.parameters if p.ndim == 2):
            x = (p.grad.transpose_(0, 0) / p.grad.norm()).t_()
            p.sub_(self.cubed(x).transpose_(0, 1)[None].squeeze_(0), alpha=0.1)


OPTIMIZERS = {"orthogonal": Orthogonal, "shampoo": Shampoo, "grafted": Grafted, "adafactor": optim.Adafactor}
OPTIMIZERS |= {"buffered": Buffered, "compiled": Compiled}


def network():
    return nn.Sequential(nn.Linear(8, 13), nn.Tanh(), nn.Linear(13, 16), nn.Tanh(), nn.Linear(16, 4)).double()


def trained(model, optimizer, steps, x, has_closure=False):
    def closure():
        optimizer.zero_grad()
        (loss := model(x).square().sum()).backward()
        return loss

    for step in range(steps):
        torch.manual_seed(step)
        optimizer.step(closure) if has_closure else (closure(), optimizer.step())


def results(model, optimizer):
    state = torch.utils._pytree.tree_map_only(torch.Tensor, whole, optimizer.state_dict()["state"])
    return [whole(x) for p in model.parameters() for x in (p, p.grad)], state


def compare(names, mesh=None, has_closure=False, **options):
    for name in names:
        torch.manual_seed(0)
        plain, x, found = network(), torch.randn(12, 8, dtype=torch.float64), []
        model = autopar.compile(copy.deepcopy(plain), mesh, hardware=HARDWARE, backend="eager", **options)
        for each in (model, plain):
            trained(each, optimizer := OPTIMIZERS[name](each.parameters()), 3, x, has_closure)
            found.append(results(each, optimizer))
        torch.testing.assert_close(*found, msg=lambda text, name=name: f"{name}: {text}")
        assert all(isinstance(x, DTensor) for p in model.parameters() for x in (p, p.grad))


def test_the_result_does_not_depend_on_the_sharding(two):
    two.run(compare, list(OPTIMIZERS), strategy="fsdp")


@pytest.mark.parametrize(
    "options",
    [
        {"strategy": "ddp", "accumulate": 2},
        {"strategy": "tp", "has_closure": True, "pin": {"0.weight": "S1/2"}},
        {"stages": 2},
    ],
    ids=str,
)
def test_other_layouts_give_the_same(two, options):
    two.run(compare, ["orthogonal", "shampoo"], **options)


def test_a_mesh_of_two_axes_gives_the_same(four):
    pin = {"0.weight": "S0,S1", "2.weight": "R,S0", "4.weight": "S1,S1"}
    four.run(compare, ["orthogonal", "shampoo"], (2, 2), pin=pin)


def with_a_compiled_step(make):
    plain, found = network(), []
    for model in (autopar.compile(copy.deepcopy(plain), strategy="fsdp", hardware=HARDWARE, backend="eager"), plain):
        optimizer = make(model[2].parameters())
        step = optimizer.step if model is plain else torch.compile(optimizer.step, backend="eager")
        for _ in range(2):
            model(torch.ones(2, 8, dtype=torch.float64)).square().sum().backward()
            step()
        found.append([whole(p) for p in model.parameters()])
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("make", [optim.AdamW, Orthogonal])
def test_the_step_may_be_given_to_torch_compile(two, make):
    two.run(with_a_compiled_step, make)


def shares_of_the_work(make):
    """This rank's share of the FLOPs of the first step and of the second, and of the bytes of the state."""
    plain, found = nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(4))), []
    for model in (autopar.compile(copy.deepcopy(plain), strategy="fsdp", hardware=HARDWARE, backend="eager"), plain):
        optimizer, counts = make(model.parameters()), []
        for _ in range(2):
            model(torch.ones(2, 16)).sum().backward()
            with FlopCounterMode(display=False) as counter:
                optimizer.step()
            counts.append(counter.get_total_flops())
        state = [x for x in torch.utils._pytree.tree_leaves(list(optimizer.state.values())) if torch.is_tensor(x)]
        found.append([*counts, sum(getattr(x, "to_local", lambda x=x: x)().nbytes for x in state)])
    return [ours / theirs for ours, theirs in zip(*found, strict=True)]


def test_each_rank_does_its_share_of_the_work_and_holds_its_share_of_the_state(two):
    for first, second, state in two.run(shares_of_the_work, optim.Muon):
        assert first < 0.55 and second == state == 0.5
    for _, second, state in two.run(shares_of_the_work, Shampoo):
        assert second < 0.65 and state == 0.5  # each rank's counter sees the products of the gradients themselves


def timms_muon(parameters):
    from timm.optim import Muon

    return Muon(parameters)


def test_work_in_an_optimizers_own_buffers_is_shared_out_too(two):
    pytest.importorskip("timm")
    assert [second for _, second, _ in two.run(shares_of_the_work, timms_muon)] == [0.5, 0.5]


def eight_bits(parameters):
    return pytest.importorskip("torchao.optim").AdamW8bit(parameters, 1e-2)


def wide():
    """The first matrix is quantized on one device, and half of it would not be."""
    return nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 192))


@torch.compiler.set_stance("force_eager")
def resumed(make, build, folder, loads, **options):
    """The weights after four steps. Unless it `loads` those, the first two are saved."""
    torch.manual_seed(0)
    model = build()
    x = torch.randn(12, model[0].in_features, dtype=model[0].weight.dtype)
    model = autopar.compile(model, hardware=HARDWARE, backend="eager", **options) if options else model
    optimizer = make(model.parameters())
    if loads:
        autopar.load(folder, model, optimizer)
    else:
        trained(model, optimizer, 2, x)
        autopar.save(folder, model, optimizer)
        torch.save(optimizer.state_dict(), file := io.BytesIO())
        (optimizer := make(model.parameters())).load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    trained(model, optimizer, 2, x)
    return [whole(p).detach() for p in model.parameters()]


@pytest.mark.parametrize(("make", "build"), [(Orthogonal, network), (Shampoo, network), (eight_bits, wide)])
def test_a_run_resumes_on_another_mesh(two, make, build, tmp_path):
    run = partial(resumed, make, build)
    options = {"strategy": "fsdp"}
    wanted, close = run(tmp_path / "plain", False), partial(torch.testing.assert_close, rtol=1e-3, atol=1e-4)
    close(two.run(run, tmp_path / "two", False, **options)[1], wanted)
    close(run(tmp_path / "two", True), wanted)
    close(two.run(run, tmp_path / "plain", True, **options)[1], wanted)


def test_an_8_bit_optimizer_steps_offloaded_parameters(tmp_path):
    wanted = resumed(eight_bits, wide, tmp_path / "plain", False)
    found = resumed(eight_bits, wide, tmp_path / "run", False, offload="parameters", offload_to=tmp_path)
    torch.testing.assert_close(found, wanted)


def stepping_apart():
    class Apart(Matrices):
        def update(self):
            updates = [p.grad @ p.grad.T @ p.grad for p in self.parameters]
            self.parameters[rank].sub_(updates[rank])

    rank, plain = torch.distributed.get_rank(), nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(2)))
    model = autopar.compile(plain, strategy="fsdp", hardware=HARDWARE, backend="eager")
    model(torch.ones(2, 4)).sum().backward()
    with pytest.raises(autopar.UsageError, match="have not written to the same parameters"):
        Apart(model.parameters()).step()


def test_ranks_that_step_different_parameters_are_refused(two):
    two.run(stepping_apart)
