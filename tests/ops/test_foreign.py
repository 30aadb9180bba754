"""Another library's operator with no rule may do more than compute its results."""

import torch
from torch import nn

import autopar
from tests.frontend.test_reach import model, net, same, train
from tests.parity import SLOW_CHIPS

SEEN = []


@torch.library.custom_op("test_foreign::noisy", mutates_args=())
def noisy(x: torch.Tensor) -> torch.Tensor:
    return x + torch.randn_like(x)


noisy.register_fake(torch.empty_like)
noisy.register_autograd(lambda _, grad: grad)


@torch.library.custom_op("test_foreign::note", mutates_args=())
def note(x: torch.Tensor) -> None:
    SEEN.append(x.sum().item())


note.register_fake(lambda x: None)


def test_one_that_draws_is_not_recomputed():
    found = []
    for options in (None, {"recompute": "full"}):
        torch.manual_seed(0)
        m = nn.Sequential(*(model(lambda m, x: net(m, noisy(x)).repeat(1, 2)) for _ in range(3)))
        found.append(train(autopar.compile(m, backend="eager", hardware=SLOW_CHIPS, **options) if options else m, 1))
    torch.testing.assert_close(*found)


def test_one_that_returns_nothing_runs():
    def script(wrap):
        SEEN.clear()
        return train(wrap(model(lambda m, x: note(x) or net(m, x))), 2), list(SEEN)

    same(script, compiles=False)
