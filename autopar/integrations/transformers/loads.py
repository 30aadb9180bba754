"""Counting the tokens that each expert gets."""

from typing import Any

import torch
from torch import Tensor, nn

from autopar.errors import UsageError


class ExpertLoads:
    """Counts over the whole batch, in training mode. Make it on all ranks; any one of them may `read` it alone.

    The counts are buffers that the compiled graph updates, so counting makes the host wait for nothing.
    """

    def __init__(self, model: nn.Module) -> None:
        self._layers: dict[str, Any] = {name: x for name, x in model.named_modules() if hasattr(x, "is_concatenated")}
        if not self._layers:
            raise UsageError(f"{type(model).__name__} has none of transformers' layers of experts")
        for layer in (layer for layer in self._layers.values() if not hasattr(layer, "tokens_seen")):
            device = "cpu" if layer.down_proj.is_meta else layer.down_proj.device
            counts = torch.zeros(layer.down_proj.size(0) + 1, dtype=torch.long, device=device)
            layer.register_buffer("tokens_seen", counts, persistent=False)
            layer.register_forward_pre_hook(_count, with_kwargs=True)
        self._before = self._totals()

    def read(self) -> dict[str, Tensor]:
        """For each layer, each expert's number of tokens since the last read."""
        before, self._before = self._before, self._totals()
        return {name: counts - before[name] for name, counts in self._before.items()}

    def _totals(self) -> dict[str, Tensor]:
        """The last count is of the choices that name no expert."""
        return {name: layer.tokens_seen[:-1].to("cpu", copy=True) for name, layer in self._layers.items()}


def _count(layer: Any, args: Any, kwargs: Any) -> None:
    if layer.training:
        given = (x for x in (*args, *kwargs.values()) if isinstance(x, Tensor))
        choices = next(x for x in given if not x.is_floating_point()).flatten().long()
        layer.tokens_seen += torch.zeros_like(layer.tokens_seen).scatter_add(0, choices, torch.ones_like(choices))
