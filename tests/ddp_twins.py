"""Running a script that was written for DDP twice, with torch's class and with autopar's, and comparing the results."""

import torch
import torch.distributed as dist
from torch import nn

import autopar
from tests.parity import whole

HARDWARE = autopar.Hardware(flops=1e9, memory=2**34, memory_bandwidth=1e11, link_bandwidth=1e10, link_latency=1e-6)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.norm, self.b = nn.Linear(8, 15), nn.LayerNorm(15), nn.Linear(15, 8)

    def forward(self, x):
        return self.b(self.norm(self.a(x)).tanh())


def as_data(item):
    if isinstance(item, dict):
        return {key: as_data(x) for key, x in item.items() if not isinstance(x, str)}
    if isinstance(item, list | tuple):
        return [as_data(x) for x in item]
    return whole(item).detach().clone() if isinstance(item, torch.Tensor) else item


def same_as_ddp(script, *args, **options):
    """`script(wrap, *args)` gets a function that wraps a model. It returns tensors and numbers, in any containers."""

    def ours(model, **arguments):
        return autopar.DistributedDataParallel(model, **arguments, backend="eager", hardware=HARDWARE, **options)

    found = []
    for wrap in (nn.parallel.DistributedDataParallel, ours):
        torch.manual_seed(0)
        found.append(as_data(script(wrap, *args)))
        dist.barrier()
    torch.testing.assert_close(found[1], found[0], rtol=1e-4, atol=1e-5)


def own_rows(step=0, rows=4):
    return torch.randn(rows, 8, generator=torch.Generator().manual_seed(10 * step + dist.get_rank()))


def train(model, steps=3, after_backward=None, after_step=None, draw=lambda step: [own_rows(step)]):
    """What the hooks return is compared too."""
    optimizer, seen = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=0.1), []
    for step in range(steps):
        out = model.train()(*draw(step))
        out.square().mean().backward()
        seen += [out, after_backward and as_data(after_backward(model, optimizer))]
        optimizer.step()
        seen.append(after_step and as_data(after_step(model, optimizer)))
        optimizer.zero_grad()
    return seen, model.state_dict()
