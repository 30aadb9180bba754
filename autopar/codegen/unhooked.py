"""The modules that a program is made of. They are no part of the model, so the hooks on all modules pass them by."""

from typing import Any

from torch import fx, nn


class Unhooked(nn.Module):
    """A module whose call is its `forward` and nothing else."""

    def __call__(self, *args: Any) -> Any:
        return self.forward(*args)


class UnhookedGraph(Unhooked, fx.GraphModule):
    """The same for a graph."""
